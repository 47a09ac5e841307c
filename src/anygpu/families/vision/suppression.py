"""Goes through boxes in a given order, and keeps each that overlaps no kept one by more than a threshold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.families.vision.regions import WORD
from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import uint32
from anygpu.lang.jumps import escapable
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, call, in_any_lane, lane_numbers, literal, maximum, minimum, where


class Candidates(NamedTuple):
    #: For each box x1, y1, x2 and y2.
    corners: Pointer
    order: Pointer
    length: Value
    threshold: Value

    def box(self, rank: Value) -> list[Value]:
        """Its corners and its area."""
        start = self.corners + self.order[rank].to(rank.dtype) * 4
        x1, y1, x2, y2 = (start[corner] for corner in range(4))
        return [x1, y1, x2, y2, (x2 - x1) * (y2 - y1)]

    def overlap(self, one: Sequence[Value], other: Sequence[Value]) -> Value:
        width, height = (maximum(minimum(one[i + 2], other[i + 2]) - maximum(one[i], other[i]), 0) for i in (0, 1))
        shared = width * height
        return shared / (one[4] + other[4] - shared) > self.threshold


class Kept(NamedTuple):
    places: Pointer
    length: Pointer


def in_turn(boxes: Candidates, kept: Kept, held: Pointer, lanes: range) -> None:
    """For one core. `held` gets the kept boxes in runs of one vector, with each of their five numbers side by side."""
    width, count = len(lanes), Variable(literal(0, boxes.length.dtype), "count")
    for rank in loop(0, boxes.length, name="rank"):
        box, found = boxes.box(rank), count.get()
        with escapable() as drop:
            for first in loop(0, found, width, name="first", unroll=1):
                others = [held.load(first * 5 + number * width, width) for number in range(5)]
                with when(in_any_lane(boxes.overlap(others, box))):
                    drop()
            lane = found % width
            # A box also fills the later lanes of its run, so that no lane needs a mask.
            is_free, run = lane_numbers(width, lane.dtype) >= lane, held + (found - lane) * 5
            for number, value in enumerate(box):
                run.store(number * width, where(is_free, value, run.load(number * width, width, valid=lane > 0)))
            kept.places[found] = boxes.order[rank].to(kept.places.dtype)
            count.set(found + 1)
    kept.length[0] = count.get().to(kept.length.dtype)


def mark_overlaps(word: Value, rank: Value, boxes: Candidates, marks: Pointer, words: Value) -> None:
    """Sets a bit for each later box that this one overlaps. Rows beyond the last box repeat it."""
    with when(word >= rank // WORD):
        box, bits = boxes.box(minimum(rank, boxes.length - 1)), Variable(literal(0, uint32), "bits")
        for other in loop(word * WORD, minimum((word + 1) * WORD, boxes.length), name="other"):
            overlaps = boxes.overlap(box, boxes.box(other)) & (other > rank)
            bits.set(bits.get() | (overlaps.to(uint32) << (other % WORD).to(uint32)))
        marks[rank * words + word] = bits.get()


def sweep(boxes: Candidates, marks: Pointer, words: Value, dropped: Pointer, kept: Kept) -> None:
    """For one workgroup. Each turn settles a word of boxes, and adds what those overlap to the later words."""
    me, one = thread_id().to(words.dtype), literal(1, uint32)
    count = Variable(literal(0, words.dtype), "count")
    for word in loop(me, words, group_size(), name="word"):
        dropped[word] = 0
    for word in loop(0, words, name="word", never_empty=True):
        barrier(orders_global=True)
        rows, present = marks + word * WORD * words, minimum(boxes.length - word * WORD, WORD)
        alive = Variable(~dropped[word] & (0xFFFFFFFF >> (WORD - present).to(uint32)), "alive")

        def marked_by(bit: Value, column: Value, rows: Pointer = rows, alive: Variable = alive) -> Value:
            # No load depends on another, so a GPU waits for all of them at once.
            return where(((alive.get() >> bit.to(uint32)) & 1).differs(0), rows[bit * words + column], 0)

        for bit in loop(0, literal(WORD, words.dtype), name="bit", unroll=WORD):
            alive.set(alive.get() & ~marked_by(bit, word))
        for later in loop(word + 1 + me, words, group_size(), name="later", unroll=1):
            bits = Variable(dropped[later], "bits")
            for bit in loop(0, literal(WORD, words.dtype), name="bit", unroll=WORD):
                bits.set(bits.get() | marked_by(bit, later))
            dropped[later] = bits.get()
        for bit in loop(me, present, group_size(), name="bit", unroll=1):
            own = one << bit.to(uint32)
            with when((alive.get() & own).differs(0)):
                place = count.get() + call("popcount", alive.get() & (own - 1)).to(words.dtype)
                kept.places[place] = boxes.order[word * WORD + bit].to(kept.places.dtype)
        count.set(count.get() + call("popcount", alive.get()).to(words.dtype))
    with when(me.equals(0)):
        kept.length[0] = count.get().to(kept.length.dtype)

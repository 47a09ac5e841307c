"""One pass of a GPU's radix sort, which orders each row by one byte of its keys and keeps equal bytes in their order.

A row is cut into tiles, one for each workgroup. The first kernel counts each tile's bytes. Running totals of those
counts then tell the second where each tile's entries belong, so no workgroup waits for another.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from anygpu.families.scan.workgroup import totals_before
from anygpu.families.sort.kernel import BUCKETS, Entries
from anygpu.lang.control import barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import int32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, literal, minimum, where

#: A work-item's entries. An odd count keeps neighbouring work-items in different banks, and 256 of them fill 30 KB.
OWN = 15
#: A work-item's 16 counters take the halves of 8 words. The ninth makes the count odd.
_COUNTER_WORDS = 9
_HALF = 0xFFFF


class Pass(NamedTuple):
    length: Value
    tiles_per_row: Value
    #: The lowest bit of the byte.
    shift: Value


class _Tile(NamedTuple):
    """This workgroup's part of a pass."""

    whole: Pass
    row: Value
    number: Value
    #: From this work-item's first slot on: the entries, and how many of the tile's there are.
    entries: Entries
    left: Value

    @classmethod
    def of(cls, source: Entries, whole: Pass) -> _Tile:
        group, size = group_id().to(whole.length.dtype), OWN * group_size()
        row, number = group // whole.tiles_per_row, group % whole.tiles_per_row
        left = minimum(whole.length - number * size, size).to(int32) - thread_id()
        return cls(whole, row, number, source.after(row * whole.length + number * size).after(thread_id()), left)

    def bytes(self) -> list[Value]:
        """Those of the keys in this work-item's slots. Slots beyond the end have the highest, and so stay last."""
        keys = [self.entries.key(step, self.left > step) for step in _steps()]
        found = [(key >> self.whole.shift.to(key.dtype)).to(int32) & (BUCKETS - 1) for key in keys]
        return [where(self.left > step, byte, BUCKETS - 1) for step, byte in zip(_steps(), found, strict=True)]

    def counts_of(self, counts: Pointer, byte: Value) -> Pointer:
        """A byte's counts in the tiles of this row."""
        return counts + (self.row * BUCKETS + byte.to(self.row.dtype)) * self.whole.tiles_per_row


def _steps() -> range:
    """From a work-item's first slot to each of those that it reads and writes, side by side with the others."""
    return range(0, OWN * group_size(), group_size())


def _own_bytes() -> list[Value]:
    share = BUCKETS // group_size()
    return [thread_id() * share + step for step in range(share)]


def count_bytes(source: Entries, counts: Pointer, whole: Pass) -> None:
    """Counts how often each byte occurs in one tile. `counts` is indexed by row, byte and tile."""
    tile, own_counts = _Tile.of(source, whole), array("local", int32, BUCKETS, "counts")
    for byte in _own_bytes():
        own_counts[byte] = 0
    barrier()
    for step, byte in zip(_steps(), tile.bytes(), strict=True):
        with when(tile.left > step):
            own_counts.increment(byte)
    barrier()
    for byte in _own_bytes():
        tile.counts_of(counts, byte)[tile.number] = own_counts[byte]


def _find_moves(tile: _Tile, running_counts: Pointer, moves: Pointer, cells: Pointer) -> None:
    """Finds, for each byte, what leads from an entry's place in the sorted tile to its place in the row."""
    earlier, elsewhere = [], []
    for byte in _own_bytes():
        counts = tile.counts_of(running_counts, byte)
        earlier.append(counts.load(tile.number - 1, valid=tile.number > 0))
        elsewhere.append(counts[tile.whole.tiles_per_row - 1] - counts[tile.number] + earlier[-1])
    *lower, total = itertools.accumulate(elsewhere, initial=literal(0, int32))
    before, _ = totals_before(operator.add, literal(0, int32), total, cells)
    for byte, equal, own_lower in zip(_own_bytes(), earlier, lower, strict=True):
        moves[byte] = before + own_lower + equal


def _sort_by_four_bits(words: Pointer, shift: Value, counters: Pointer, cells: Pointer) -> None:
    """Sorts the tile's words by the bits from `shift` on, and keeps the order of equal ones.

    Each work-item counts the digits of neighbouring words in counters of its own. Running totals over all counters,
    digit by digit, then give each its first place. Digits from 8 on use the upper halves of the words.
    """
    thread, size = thread_id(), group_size()

    def own_words() -> list[Value]:
        return [words[thread * OWN + step] for step in range(OWN)]

    def counter(word: Value) -> tuple[Value, Value]:
        return (word >> shift & 7) * size + thread, (word >> shift & 8) << 1

    for row in range(_COUNTER_WORDS):
        counters[row * size + thread] = 0
    seen = []
    for at, half in map(counter, own_words()):
        seen.append(counters[at])
        counters[at] = seen[-1] + (1 << half)
    barrier()
    raked = [thread * _COUNTER_WORDS + step for step in range(_COUNTER_WORDS)]
    *firsts, total = itertools.accumulate([counters[at] for at in raked], initial=literal(0, int32))
    before, whole = totals_before(operator.add, literal(0, int32), total, cells)
    for at, first in zip(raked, firsts, strict=True):
        counters[at] = before + ((whole & _HALF) << 16) + first
    # Reading them again spares the registers that would hold each word and its counter.
    own = own_words()
    barrier()
    pairs = zip(map(counter, own), seen, strict=True)
    for word, place in zip(own, [(counters[at] + equal) >> half & _HALF for (at, half), equal in pairs], strict=True):
        words[place] = word
    barrier()


def distribute(source: Entries, target: Entries, running_counts: Pointer, whole: Pass) -> None:
    """Moves one tile's entries to their places. It sorts them first, so that neighbours write side by side.

    What it sorts are words of a byte and a slot, which are narrower than the entries.
    """
    tile, size = _Tile.of(source, whole), OWN * group_size()
    words, moves = array("local", int32, 2 * size, "words"), array("local", int32, BUCKETS, "moves")
    counters, cells = words + size, words + (size + _COUNTER_WORDS * group_size())
    slots = [thread_id() + step for step in _steps()]
    for slot, byte in zip(slots, tile.bytes(), strict=True):
        words[slot] = byte << 16 | slot
    _find_moves(tile, running_counts, moves, cells)
    for shift in loop(16, 24, 4, name="shift", unroll=1, never_empty=True):
        _sort_by_four_bits(words, shift, counters, cells)
    ordered = [words[slot] for slot in slots]
    for old, new in zip(tile.entries.planes, target.after(tile.row * whole.length).planes, strict=True):
        width = old.dtype.size // int32.size
        values = [old.load(step, valid=tile.left > step) for step in _steps()]
        barrier()
        for slot, value in zip(slots, values, strict=True):
            words.store(slot * width, value.view(int32), aligned=True)
        barrier()
        for step, slot, word in zip(_steps(), slots, ordered, strict=True):
            with when(tile.left > step):
                new[moves[word >> 16] + slot] = words.load((word & _HALF) * width, width, aligned=True).view(new.dtype)

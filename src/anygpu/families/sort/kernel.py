"""Sorts the rows of a matrix: first tile by tile, then by merging neighbouring runs.

An entry is an unsigned key with its place in the row. No two entries of a row are equal, so every method here gives the
one stable order.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from anygpu.families.items import Lanes, Tiling, bisect
from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import DType, bool_, int32, int64, uint32, uint64
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Int, Value, as_value, literal, maximum, minimum, where

BUCKETS = 256
#: The entries that a workgroup sorts in local memory. With 64-bit keys, they fill 24 KB.
TILE = 2048
#: A work-item of the network holds 2 to this power entries, and so makes as many steps without local memory.
_HELD_BITS = 3
_HELD = 1 << _HELD_BITS
#: The comparisons that sort those in twos, then in fours, then all.
_FIRST_LEVELS = (
    ((0, 1), (2, 3), (4, 5), (6, 7)),
    ((0, 2), (1, 3), (4, 6), (5, 7), (1, 2), (5, 6)),
    ((0, 4), (1, 5), (2, 6), (3, 7), (2, 4), (3, 5), (1, 2), (3, 4), (5, 6)),
)
_BITONIC_STEPS = tuple((low, low + gap) for gap in (4, 2, 1) for low in range(_HELD) if not low & gap)

Entry = tuple[Value, ...]


def ascending_key(x: Value) -> Value:
    """Unsigned numbers in the order of `x`. Both zeros get one key, and every NaN the same key above infinity."""
    if x.dtype is bool_ or x.dtype.size < 4:
        x = x.to(int32 if x.dtype.kind == "signed" else uint32)
    bits, sign = x.view(x.dtype.bits), 1 << 8 * x.dtype.size - 1
    if not x.dtype.is_float:
        return bits ^ sign if x.dtype.kind == "signed" else bits
    # Arithmetic keeps the low bits of half-precision numbers zero, which spares the radix sort two passes.
    magnitude = bits & (sign - 1)
    return where(x.differs(x), 0xFFFF << 8 * x.dtype.size - 16, where(x < 0, sign - magnitude, sign + magnitude))


def descending_key(x: Value) -> Value:
    return ~ascending_key(x)


def keyed_value(key: Value, dtype: DType, descending: bool) -> Value:
    """The number of this dtype that has the key. Zeros have lost their sign, and NaNs their bits."""
    key, sign = ~key if descending else key, 1 << 8 * key.dtype.size - 1
    if dtype.is_float:
        return where(key < sign, (sign - key) | sign, key - sign).view(dtype)
    return ((key ^ sign).view(int64 if key.dtype is uint64 else int32) if dtype.kind == "signed" else key).to(dtype)


def packed(key: Value, place: Value) -> Value:
    return key.to(uint64) << 32 | place.to(uint64)


def packed_key(entry: Value) -> Value:
    return (entry >> 32).to(uint32)


def packed_place(entry: Value) -> Value:
    return entry.to(uint32).view(int32)


class Entries(NamedTuple):
    """Entries in memory: one plane of `packed` ones for 32-bit keys; otherwise the keys, then the places."""

    planes: tuple[Pointer, ...]

    def after(self, count: Int) -> Entries:
        return Entries(tuple(plane + count for plane in self.planes))

    def unless(self, condition: Value, other: Entries) -> Entries:
        pairs = zip(self.planes, other.planes, strict=True)
        return Entries(tuple(ours.unless(condition, theirs) for ours, theirs in pairs))

    def get(self, at: Int, valid: Value | bool = True) -> Entry:
        return tuple(plane.load(at, valid=valid) for plane in self.planes)

    def put(self, at: Int, entry: Entry) -> None:
        for plane, value in zip(self.planes, entry, strict=True):
            plane[at] = value

    def key(self, at: Int, valid: Value | bool = True) -> Value:
        first = self.planes[0].load(at, valid=valid)
        return packed_key(first) if len(self.planes) == 1 else first

    def place(self, at: Int) -> Value:
        return packed_place(self.planes[0][at]) if len(self.planes) == 1 else self.planes[1][at]


def _precedes(first: Entry, second: Entry) -> Value:
    is_less = first[0] < second[0]
    return is_less if len(first) == 1 else is_less | (first[0].equals(second[0]) & (first[1] < second[1]))


def _choose(condition: Value, if_true: Entry, if_false: Entry) -> Entry:
    return tuple(where(condition, *pair) for pair in zip(if_true, if_false, strict=True))


def _meet() -> None:
    if group_size() > 1:
        barrier()


def _cell(slot: Value) -> Value:
    """A slot's place in local memory, such that neighbouring work-items meet different banks in every step.

    The place of two slots' exclusive or is the exclusive or of their places.
    """
    return slot if group_size() == 1 else slot ^ (slot >> _HELD_BITS & 15)


def _held_cells(used: Value, low_bit: Int) -> Iterator[list[Value]]:
    """A loop over this work-item's sets of cells, whose slots differ only in the three bits from `low_bit` on."""
    distance = as_value(1 << low_bit)
    for number in loop(thread_id(), used >> _HELD_BITS, group_size(), name="number", unroll=1):
        cells = [_cell((number & -distance) << _HELD_BITS | number & (distance - 1))]
        for step in [_cell(distance << bit) for bit in range(_HELD_BITS)]:
            cells += [cell ^ step for cell in cells]
        yield cells


def _compare(held: list[Entry], pairs: Iterable[tuple[int, int]], is_due: Value | bool = True) -> None:
    for low, high in pairs:
        first, second = held[low], held[high]
        swaps = _precedes(second, first) & is_due
        held[low], held[high] = _choose(swaps, second, first), _choose(swaps, first, second)


def by_network(source: Entries, target: Entries, tiling: Tiling) -> None:
    """Sorts each run by Batcher's bitonic network, three steps at a time."""
    cells = Entries(tuple(array("local", plane.dtype, TILE, "cells") for plane in source.planes))
    used, levels = (tiling.used_slots().to(int32) + (_HELD - 1)) & -_HELD, tiling.bits.to(int32)
    locate = tiling.locator()
    for slot in loop(thread_id(), used, group_size(), name="slot"):
        address, exists = locate(slot)
        last = tuple(literal(plane.dtype.highest, plane.dtype) for plane in source.planes)
        cells.put(_cell(slot), _choose(exists, source.get(address, exists), last))
    _meet()
    for own in _held_cells(used, 0):
        held = [cells.get(cell) for cell in own]
        for done_levels, pairs in enumerate(_FIRST_LEVELS):
            _compare(held, pairs, levels > done_levels)
        for cell, entry in zip(own, held, strict=True):
            cells.put(cell, entry)
    _meet()
    for level in loop(_HELD_BITS, levels, name="level", unroll=1):
        for done in loop(0, level + 1, _HELD_BITS, name="done", unroll=1, never_empty=True):
            # The last three steps may repeat earlier ones, which changes nothing.
            low_bit = maximum(level + 1 - done - _HELD_BITS, 0)
            # A level starts by reading the second run backwards, so that every comparison sorts upwards. What stays
            # backwards in the cells that were read is as good for the later steps.
            mirror = where(done.equals(0), (1 << level) - 1, 0)
            flips = _cell(mirror), _cell(mirror & ((1 << low_bit) - 1))
            for own in _held_cells(used, low_bit):
                old, new = (own[: _HELD // 2] + [cell ^ flip for cell in own[_HELD // 2 :]] for flip in flips)
                held = [cells.get(cell) for cell in old]
                _compare(held, _BITONIC_STEPS)
                for cell, entry in zip(new, held, strict=True):
                    cells.put(cell, entry)
            _meet()
    for slot in loop(thread_id(), used, group_size(), name="slot"):
        address, exists = locate(slot)
        with when(exists):
            target.put(address, cells.get(_cell(slot)))


def by_radix(row: Value, number: Value, source: Entries, target: Entries, length: Value, run: Value) -> None:
    """A CPU sorts one run byte by byte, from the lowest, and skips bytes in which all keys agree. Spoils `source`."""
    start = row * length + number * run
    source, target, count = source.after(start), target.after(start), minimum(run, length - number * run).to(int32)
    digits = 4 * len(source.planes)
    counts = array("local", int32, digits * BUCKETS, "counts")

    def bucket(key: Value, digit: Int) -> Value:
        return (key >> as_value(digit * 8).to(key.dtype) & (BUCKETS - 1)).to(int32) + digit * BUCKETS

    for i in loop(0, digits * BUCKETS):
        counts[i] = 0
    for i in loop(0, count):
        key = source.key(i)
        for at in (bucket(key, digit) for digit in range(digits)):
            counts[at] += 1
    is_in_target = Variable(False)
    for digit in loop(0, digits, name="digit", unroll=1):
        old, new = source.unless(is_in_target.get(), target), target.unless(is_in_target.get(), source)
        with when(counts[bucket(old.key(0), digit)] < count):
            before = Variable(0, "before")
            for at in loop(digit * BUCKETS, (digit + 1) * BUCKETS):
                here = counts[at]
                counts[at] = before.get()
                before.set(before.get() + here)
            for i in loop(0, count):
                entry, at = old.get(i), bucket(old.key(i), digit)
                place = counts[at]
                counts[at] = place + 1
                new.put(place, entry)
            is_in_target.set(~is_in_target.get())
    with when(~is_in_target.get()):
        for i in loop(0, count):
            target.put(i, source.get(i))


def merge(row: Value, number: Value, source: Entries, target: Entries, length: Value, run: Value, share: Value) -> None:
    """Makes `share` entries of two runs' merger. A search finds how many before them come from the first run."""
    pair_start = number * share // (2 * run) * (2 * run)
    source, target = source.after(row * length + pair_start), target.after(row * length + pair_start)
    middle, end = minimum(run, length - pair_start), minimum(2 * run, length - pair_start)
    start = number * share - pair_start

    def from_first_run(made: Value, least: Int, most: Value) -> Value:
        return bisect(
            maximum(made - (end - middle), least),
            minimum(minimum(made, middle), most),
            lambda taken: _precedes(source.get(taken), source.get(middle + made - taken - 1)),
        )

    # Neighbours first make one search in common, which leaves each a short one among entries that the cache holds.
    common = start & -TILE
    least = from_first_run(common, 0, middle)
    left = Variable(from_first_run(start, least, least + (start - common)), "left")
    for made in loop(start, minimum(start + share, end), name="made"):
        right = middle + made - left.get()
        first, second = source.get(minimum(left.get(), end - 1)), source.get(minimum(right, end - 1))
        takes_first = (right >= end) | ((left.get() < middle) & _precedes(first, second))
        target.put(made, _choose(takes_first, first, second))
        left.set(left.get() + takes_first.to(left.dtype))


def search(
    row: Value,
    item: Value,
    sequences: Pointer,
    length: Value,
    values: Pointer,
    lanes: Lanes,
    places: Pointer,
    right: bool,
) -> None:
    """Bisects a row's sequence for one vector of values."""
    value, sequence = lanes.load(values + row * lanes.length, item), sequences + row * length

    def is_before(place: Value) -> Value:
        return ~(sequence.gather(place) > value if right else sequence.gather(place) >= value)

    found = bisect(literal(0, length.dtype), length, is_before, lanes.width)
    lanes.store(places + row * lanes.length, item, found.to(places.dtype))

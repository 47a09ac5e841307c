"""What kernels share that are written for one item at a time: their loop, vectors, tiles and bisection."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from anygpu.lang.control import Variable, group_id, group_size, loop, thread_id
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, call, lane_numbers, minimum, where
from anygpu.lang.view import Axis


def own_items(items: Axis, share: Value) -> Iterator[list[Value]]:
    """A loop over the indices of this work-item's items. Each workgroup takes `share` of them."""
    start = group_id().to(share.dtype) * share
    stop = start + minimum(share, items.size - start)
    if group_size() > 1:
        for item in loop(start + thread_id().to(share.dtype), stop, group_size(), name="item"):
            yield items.digits(item)
        return
    for run in items.runs(start, stop):
        for last in loop(run.first, run.stop, name="item"):
            yield [*run.outer_digits, last]


def each_item(body: Callable[..., None], items: Axis, share: Value, *arguments: Any) -> None:
    for index in own_items(items, share):
        body(*index, *arguments)


class Lanes(NamedTuple):
    """A dimension of `length` elements, of which an item takes one vector. Only CPUs may read beyond its end."""

    length: Value
    numbers: range

    @property
    def width(self) -> int:
        return len(self.numbers)

    def places(self, item: Value) -> Value:
        """The element of each of an item's lanes. Lanes beyond the end repeat the last one."""
        if self.width == 1:
            return item
        return minimum(item * self.width + lane_numbers(self.width, item.dtype), self.length - 1)

    def load(self, line: Pointer, item: Value) -> Value:
        return line.load(item * self.width, self.width)

    def store(self, line: Pointer, item: Value, value: Value) -> None:
        line.store(item * self.width, value.spread(self.width), count=self.length - item * self.width)


class Tiling(NamedTuple):
    """Rows in runs of 2^`bits` slots. A workgroup takes as many as fill a tile: several rows, or part of one."""

    row_count: Value
    length: Value
    runs_per_row: Value
    bits: Value
    #: Those of a tile.
    slots: range

    def first_run(self) -> Value:
        return group_id().to(self.bits.dtype) << (self.slots[-1].bit_length() - self.bits)

    def used_slots(self) -> Value:
        return minimum(self.row_count * self.runs_per_row - self.first_run(), len(self.slots) >> self.bits) << self.bits

    def locator(self) -> Callable[[Value], tuple[Value, Value]]:
        """A function from a slot of the tile to its element's address, and to whether there is one."""
        first_row = self.first_run() // self.runs_per_row
        first_place = (self.first_run() - first_row * self.runs_per_row) << self.bits

        def locate(slot: Value) -> tuple[Value, Value]:
            slot = slot.to(self.bits.dtype)
            row, place = first_row + (slot >> self.bits), first_place + (slot & ((1 << self.bits) - 1))
            exists = (row < self.row_count) & (place < self.length)
            return where(exists, row, 0) * self.length + place, exists

        return locate


def bisect(start: Value, stop: Value, is_before: Callable[[Value], Value], width: int = 1) -> Value:
    """The first place from `start` on where `is_before` fails, or `stop`. It is asked only about places in between.

    All lanes take the same number of steps, with no branch.
    """
    length = stop - start
    low, high = Variable(start.spread(width), "low"), Variable(stop.spread(width), "high")
    for _ in loop(0, 8 * length.dtype.size - call("clz", length), name="halving"):
        middle = low.get() + ((high.get() - low.get()) >> 1)
        goes_on = is_before(minimum(middle, stop - 1)) & (middle < high.get())
        low.set(where(goes_on, middle + 1, low.get()))
        high.set(where(goes_on, high.get(), middle))
    return low.get()

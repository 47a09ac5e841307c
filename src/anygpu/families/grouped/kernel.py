"""The grouped products: each workgroup looks up its block in the offsets, and runs the one matrix product on it.

A view's batch is the group's number. Whatever the offsets hold, every block lies within the operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.families.matmul.kernel import Grid, Output, OutputBlock, ProductSchedule, multiply_block
from anygpu.lang.control import Variable, group_id, group_size, loop, thread_id, when
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, maximum, minimum, where
from anygpu.lang.view import Span, View


class Offsets(NamedTuple):
    """Where each group ends, along an axis of this `length`. What remains after the last is group `group_count`."""

    ends: Pointer
    group_count: Value
    length: Value
    #: The binary digits of `group_count`.
    digits: Value
    #: Where bad offsets are reported, and as what.
    fault: Pointer
    complaint: Value

    def start(self, group: Value) -> Value:
        end_before = self.ends[minimum(maximum(group - 1, 0), self.group_count - 1)]
        inside = minimum(maximum(end_before, 0), self.length)
        return where(group > self.group_count, self.length, where(group > 0, inside, 0))

    def span(self, group: Value) -> Span:
        return Span(self.start(group), self.start(group + 1))

    def check(self) -> None:
        with when(group_id().equals(0)):
            for group in loop(thread_id(), self.group_count, group_size(), name="group", unroll=1):
                end = self.ends[group]
                with when((end < self.start(group)) | (end > self.length)):
                    self.fault[0] = self.complaint


def slot_count(rows: int, groups: int, block_rows: int) -> int:
    """How many blocks of rows there can be at most."""
    return min(rows, rows // block_rows + groups + 1)


def _first_slot(start: Value, group: Value, block_rows: Int) -> Value:
    """Either bound leaves each group enough slots for its blocks, and neither needs a sum over the earlier groups."""
    return minimum(start, start // block_rows + group)


def _group_of(slot: Value, offsets: Offsets, block_rows: Int) -> Value:
    """The last group whose first slot is not beyond this one, by bisection."""
    found = Variable(0, "found")
    for digit in loop(0, offsets.digits, name="digit", unroll=1):
        later = minimum(found.get() + (as_value(1) << (offsets.digits - 1 - digit)), offsets.group_count)
        found.set(where(_first_slot(offsets.start(later), later, block_rows) <= slot, later, found.get()))
    return found.get()


def _multiply_or_zero(
    schedule: ProductSchedule, block: OutputBlock, a: View, b: View, output: Output, has_terms: Value
) -> None:
    """Streams take no empty depth. So a block without terms sums the first one, and stores zeros instead."""

    def epilogue(digits: list[Value], width: int, count: Int) -> Callable[[Sequence[Value]], Value]:
        finish = output.epilogue(digits, width, count)
        return lambda sums: finish([where(has_terms, each, 0) for each in sums])

    depth = Span(where(has_terms, block.depth.start, 0), where(has_terms, block.depth.stop, 1))
    multiply_block(schedule, block._replace(depth=depth), a, b, output._replace(epilogue=epilogue))


def grouped_rows_matmul(
    schedule: ProductSchedule, grid: Grid, a: View, b: View, output: Output, offsets: Offsets, block_rows: Int
) -> None:
    """Each group of `a`'s rows has a matrix of its own in `b`. The grid's rows are slots, some of which stay empty."""
    offsets.check()
    block = grid.block(output, a.depth.axis.size)
    slot = block.rows.start
    group = _group_of(slot, offsets, block_rows)
    start, stop = offsets.span(group)
    place = slot - _first_slot(start, group, block_rows)
    with when((stop > start) & (place <= (stop - start - 1) // block_rows)):
        first = start + place * block_rows
        rows = Span(first, first + minimum(stop - first, block_rows))
        block = block._replace(batch=minimum(group, offsets.group_count - 1), rows=rows)
        _multiply_or_zero(schedule, block, a, b, output, group < offsets.group_count)


def grouped_depth_matmul(
    schedule: ProductSchedule, grid: Grid, a: View, b: View, output: Output, offsets: Offsets
) -> None:
    """Each group of the summed axis has a result of its own."""
    offsets.check()
    block = grid.block(output, a.depth.axis.size)
    depth = offsets.span(block.batch)
    _multiply_or_zero(schedule, block._replace(depth=depth), a, b, output, depth.stop > depth.start)

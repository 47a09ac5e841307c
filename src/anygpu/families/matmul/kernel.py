"""The one matrix product: C = A · Bᵀ over views, finished by an epilogue.

Strides, batches and convolution are in the views. What differs between devices is in the schedule. The summed axis
must not be empty, and every axis must be shorter than 2³¹.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from anygpu.families.matmul import absent_terms
from anygpu.lang.arguments import Divisor, Parameter
from anygpu.lang.control import group_id
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Int, Value, minimum
from anygpu.lang.view import Axis, Span, View


class Epilogue(Protocol):
    def __call__(self, digits: list[Value], width: int, count: Int) -> Callable[[Sequence[Value]], Value]:
        """Load what `count` neighbours in a row need. `digits` are the split's number, then the batch's, row's and
        column's.

        The function that it returns takes their sums, maybe followed by evidence. It stores the results, and says
        whether any of them fails its check.
        """


class Output(NamedTuple):
    batch: Axis
    rows: Axis
    columns: Axis
    #: On GPUs, how many neighbours the epilogue takes at once. They never straddle two runs of the columns.
    width: int
    epilogue: Epilogue
    #: Whether an element beyond an operand's bounds is no term, rather than a zero.
    omits_absent: bool = False

    def digits(self, block: OutputBlock, row: Int, column: Int) -> list[Value]:
        return [block.split, *self.batch.digits(block.batch), *self.rows.digits(row), *self.columns.digits(column)]


class OutputBlock(NamedTuple):
    """One workgroup's part of the problem."""

    split: Value
    batch: Value
    rows: Span
    columns: Span
    depth: Span


class Grid(NamedTuple):
    """How the problem is cut into blocks. With several splits, each sums its own stretch of the depth."""

    block_rows: Int
    block_columns: Int
    split_depth: Value
    row_blocks: Divisor
    column_blocks: Divisor
    batches: Divisor
    #: Consecutive workgroups go down this many row blocks before they move right, so that they share cache lines.
    band: int

    @classmethod
    def of(cls, shape: Shape, blocks: BlockSizes, *, baked: bool, band: int) -> Grid:
        rows, columns = (size if baked else Parameter(size) for size in (blocks.rows, blocks.columns))
        counts = (Divisor.of(count) for count in (*blocks.counts(shape), shape.batch))
        return cls(rows, columns, Parameter(blocks.depth), *counts, band)  # type: ignore[call-arg, arg-type]

    def block(self, output: Output, depth: Value, number: Value | None = None) -> OutputBlock:
        """The block with this number, which by default is the workgroup's."""
        rest, column = self.column_blocks.divide(group_id() if number is None else number)
        rest, row = self.row_blocks.divide(rest)
        split, batch = self.batches.divide(rest)
        if self.band > 1:
            first = row // self.band * self.band
            within = (row - first) * self.column_blocks.value + column
            height = minimum(self.row_blocks.value - first, self.band)
            row, column = first + within % height, within // height

        def span(number: Value, length: Int, total: Value) -> Span:
            return Span(number * length, number * length + minimum(length, total - number * length))

        return OutputBlock(
            split,
            batch,
            span(row, self.block_rows, output.rows.size),
            span(column, self.block_columns, output.columns.size),
            span(split, self.split_depth, depth),
        )


class Shape(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int


class BlockSizes(NamedTuple):
    """The most that one workgroup takes of each axis."""

    rows: int
    columns: int
    depth: int
    #: The blocks that a workgroup takes side by side, if each of its work-items has its own.
    in_a_group: int = 1

    def counts(self, shape: Shape) -> tuple[int, int]:
        return -(-shape.rows // self.rows), -(-shape.columns // self.columns)

    def splits(self, shape: Shape) -> int:
        return -(-shape.depth // self.depth)

    def groups(self, shape: Shape) -> int:
        row_blocks, column_blocks = self.counts(shape)
        return -(-self.splits(shape) * shape.batch * row_blocks * column_blocks // self.in_a_group)


#: From a row, a column, a count of neighbours and their sums, to the sums without absent terms.
Mend = Callable[[Value, Value, Value, Value], Value]


class Accumulator(Protocol):
    def add_product(self, a: Any, b: Any) -> None:
        """Takes a slice of each operand, as the schedule's stream yields them: in tiles, or in registers."""

    def write(self, output: Output, mend: Mend | None) -> Value:
        """Hands the sums to the epilogue. Returns whether any that this work-item stored fails its check."""


class BlockSchedule(Protocol):
    def accumulator(self, block: OutputBlock, dtype: DType) -> Accumulator: ...

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Sequence[Any]]]: ...


class ProductSchedule(BlockSchedule, Protocol):
    @property
    def group_size(self) -> int: ...

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid: ...


def multiply_block(schedule: BlockSchedule, block: OutputBlock, a: View, b: View, output: Output) -> Value:
    sums = schedule.accumulator(block, a.pointer.dtype.computed_as)
    a, b = a.of_batch(block.batch), b.of_batch(block.batch)
    for _, (a_tile, b_tile) in schedule.stream(a, b, block):
        sums.add_product(a_tile, b_tile)
    mend = functools.partial(absent_terms.mended, a, b, block.depth) if output.omits_absent else None
    return sums.write(output, mend)


def matmul(schedule: ProductSchedule, grid: Grid, a: View, b: View, output: Output) -> None:
    multiply_block(schedule, grid.block(output, a.depth.axis.size), a, b, output)

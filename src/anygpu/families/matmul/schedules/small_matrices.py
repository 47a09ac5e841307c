"""The GPU schedule for a batch of small matrices: each work-item computes a block of its own, straight from memory.

A workgroup then covers many matrices, where staging would give it one and leave most of its tile empty.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.lang.arguments import Parameter
from anygpu.lang.control import Variable, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.streams.direct import DepthShare, Elements, LaneReader
from anygpu.lang.values import Value, as_value, literal, minimum, multiply_add, vector, where
from anygpu.lang.view import Span, View

#: The rows and the columns of a block, and the length of a slice.
SIDE = 4


class _BlockForEachItem(NamedTuple):
    grid: Grid
    blocks: Value

    def block(self, output: Output, depth: Value) -> OutputBlock:
        """Work-items beyond the last block get one without rows."""
        number = group_id() * group_size() + thread_id()
        block = self.grid.block(output, depth, minimum(number, self.blocks - 1))
        return block._replace(rows=Span(block.rows.start, where(number < self.blocks, block.rows.stop, 0)))


@dataclass(frozen=True)
class SmallMatricesSchedule:
    group_size: int

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        count = blocks._replace(in_a_group=1).groups(shape)
        return cast(Grid, _BlockForEachItem(Grid.of(shape, blocks, baked=True, band=1), Parameter(count)))

    def accumulator(self, block: OutputBlock, dtype: DType) -> _OwnSums:
        return _OwnSums(block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Sequence[Elements]]]:
        everything, dtype = DepthShare(0, 1, SIDE, SIDE), a.pointer.dtype.computed_as
        readers = (
            LaneReader(a, block.rows.start, SIDE, everything),
            LaneReader(b, block.columns.start, SIDE, everything),
        )
        for k in loop(*block.depth, SIDE, name="k", unroll=1):
            fetched = [reader.fetch(k, block.depth.stop) for reader in readers]
            yield k, [reader.elements(each, dtype) for reader, each in zip(readers, fetched, strict=True)]


class _OwnSums:
    def __init__(self, block: OutputBlock, dtype: DType) -> None:
        self._block = block
        self._rows = [Variable(literal(0, dtype, SIDE), "sums") for _ in range(SIDE)]

    def add_product(self, a: Elements, b: Elements) -> None:
        for k in range(SIDE):
            across = vector([line[k] for line in b])
            for line, sums in zip(a, self._rows, strict=True):
                sums.set(multiply_add(line[k], across, sums.get()))

    def write(self, output: Output, mend: Mend | None) -> Value:
        """Each turn takes the first row and moves the others up, so that the epilogue is not compiled for each."""
        block, width = self._block, min(output.width, SIDE)
        for row in loop(*block.rows, name="row", unroll=1):
            sums = self._rows[0].get()
            for start in range(0, SIDE, width):
                column = block.columns.start + start
                with when(column < block.columns.stop):
                    finish = output.epilogue(output.digits(block, row, column), width, block.columns.stop - column)
                    finish([sums[start : start + width]])
            for upper, lower in zip(self._rows, self._rows[1:], strict=False):
                upper.set(lower.get())
        return as_value(False)

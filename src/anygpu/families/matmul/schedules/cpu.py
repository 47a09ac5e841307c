"""The matmul schedule for CPUs: one work-item, packed panels, and a block of vector registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anygpu.families.matmul.absent_terms import has_nan
from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.lang.atoms import x86
from anygpu.lang.atoms.atom import Atom, fma
from anygpu.lang.control import Variable, free_registers, loop, otherwise, when
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer, array
from anygpu.lang.streams import Slices
from anygpu.lang.streams.packed import Panel, packed_stream, padded_pitch
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, as_value, lane_numbers, literal, maximum, where
from anygpu.lang.view import View


@dataclass(frozen=True)
class CpuSchedule:
    #: Elements in a vector register.
    width: int
    #: The block that stays in registers: rows, by vectors in a row.
    register_rows: int
    register_vectors: int
    #: The largest block of one work-item, and the depth of a packed panel. Smaller blocks use the same program.
    most_rows: int
    most_columns: int
    panel_depth: int

    def __post_init__(self) -> None:
        if self.most_rows % self.register_rows or self.most_columns % self.register_columns:
            raise ValueError("the largest block must hold a whole number of register blocks")

    @property
    def register_columns(self) -> int:
        return self.register_vectors * self.width

    @property
    def row_multiple(self) -> int:
        """Blocks of such a height waste no arithmetic."""
        return 2 if self.register_rows == 6 else self.register_rows

    @property
    def group_size(self) -> int:
        return 1

    def atom(self, dtype: DType) -> Atom:
        return fma(dtype, 1, self.width)

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        return Grid.of(shape, blocks, baked=False, band=1)

    def accumulator(self, block: OutputBlock, dtype: DType) -> PanelSums:
        return PanelSums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Slices:
        # Equal panels: a short last one would cost a whole pass over the sums.
        length = block.depth.length
        panels = (length + (self.panel_depth - 1)) // self.panel_depth
        step = ((length + panels - 1) // panels + (self.width - 1)) & -self.width
        # `a` is only ever read one number at a time, so it stays the way round that it lies in memory.
        left = Panel(a, block.rows, self.most_rows, self.width, row_major=a.depth_is_fast)
        right = Panel(b, block.columns, self.most_columns, self.width, row_major=False)
        return packed_stream((left, right), block.depth, step, most_step=self.panel_depth)


@dataclass(frozen=True)
class PairedCpuSchedule(CpuSchedule):
    """For bfloat16, where one instruction multiplies two elements of the depth."""

    emulated: bool = False

    def atom(self, dtype: DType) -> Atom:
        return x86.bfloat16_dots(self.width, self.emulated)

    def stream(self, a: View, b: View, block: OutputBlock) -> Slices:
        for k, (left, right) in super().stream(a, b, block):
            yield k, [self._folded(left, block.rows.length), self._folded(right, block.columns.length)]

    def _folded(self, panel: Tile, rows: Value) -> Tile:
        """Pairs the second half of the panel's depth with the first, in place: that needs no shuffles."""
        width, depth = self.width, as_value(panel.columns)
        half = (depth + 1) >> 1
        lines, length = (rows, half) if panel.row_major else (half, rows)
        for line in loop(0, lines, name="line"):
            first = panel.pointer + line * panel.pitch
            for at in loop(0, length, width):
                k = at + lane_numbers(width) if panel.row_major else line
                second = where(k + half < depth, first.load(at + panel.index(0, half), width), 0)
                first.store(at, x86.pair(first.load(at, width, aligned=True), second), aligned=True)
        return replace(panel, columns=half)


class PanelSums:
    """A block's sums, in private memory. Each panel is summed from zero and then added, which also limits error."""

    def __init__(self, schedule: CpuSchedule, block: OutputBlock, dtype: DType) -> None:
        self._schedule, self._block, self._dtype = schedule, block, dtype
        self._pitch = padded_pitch(schedule.most_columns, schedule.width)
        self._sums = array("private", dtype, schedule.most_rows * self._pitch, "sums")
        self._is_empty = Variable(True, "is_empty")

    def add_product(self, a: Tile, b: Tile) -> None:
        rows, height = self._block.rows.length, self._schedule.register_rows
        stretches: list[tuple[Int, Value, int]] = [(0, rows, height)]
        if self._schedule.row_multiple < height:
            # Sixes would pad 32 channels by an eighth. With up to two fours they make any even number.
            even = (rows + 1) & -2
            border = maximum(even - 4 * (even % 3), 0)
            stretches = [(0, border, 6), (border, rows, 4)]
        # Columns outermost: their slice of `b` stays in the first-level cache while `a` streams past.
        for column in loop(0, self._block.columns.length, self._schedule.register_columns, name="column"):
            for first, stop, height in stretches:
                for row in loop(first, stop, height, name="row"):
                    self._add_registers(
                        a.at(row, 0), b.at(column, 0), self._sums + (row * self._pitch + column), height
                    )
        self._is_empty.set(False)

    def _add_registers(self, a: Tile, b: Tile, corner: Pointer, height: int) -> None:
        width = self._schedule.width
        grid = Layout(elements=(Digit(self._schedule.register_vectors, columns=1), Digit(height, rows=1)))
        free_registers()
        for down in range(height):
            corner.prefetch(down * self._pitch)
        product = RegisterTile(self._schedule.atom(self._dtype), grid, self._dtype, unroll=2)
        product.add_product(a, b)
        places = [down * self._pitch + across for down, across in product.layout.register_offsets()]
        with when(self._is_empty.get()):
            for place, register in zip(places, product.registers, strict=True):
                corner.store(place, register.get(), aligned=True)
        with otherwise():
            for place, register in zip(places, product.registers, strict=True):
                corner.store(place, corner.load(place, width, aligned=True) + register.get(), aligned=True)

    def _vectors(self) -> Iterator[tuple[Value, Value, Pointer]]:
        (rows, columns), width = (self._block.rows, self._block.columns), self._schedule.width
        for row in loop(0, rows.length, name="row"):
            for column in loop(0, columns.length, width, name="column"):
                yield rows.start + row, columns.start + column, self._sums + (row * self._pitch + column)

    def _mend(self, mend: Mend) -> None:
        """One test of the whole block, since a branch in the epilogue's loop slows it down."""
        width = self._schedule.width
        seen = Variable(literal(0, self._dtype, width), "seen")
        for _, _, sums in self._vectors():
            seen.set(seen.get() + sums.load(0, width, aligned=True))
        with when(has_nan(seen.get())):
            for row, column, sums in self._vectors():
                count = self._block.columns.stop - column
                sums.store(0, mend(row, column, count, sums.load(0, width, aligned=True)), aligned=True)

    def write(self, output: Output, mend: Mend | None) -> Value:
        block, width = self._block, self._schedule.width
        if mend:
            self._mend(mend)
        batch_digits = output.batch.digits(block.batch)
        for run in output.columns.runs(*block.columns):
            for row in loop(*block.rows, name="row"):
                line = self._sums + ((row - block.rows.start) * self._pitch + (run.base - block.columns.start))
                digits = [block.split, *batch_digits, *output.rows.digits(row), *run.outer_digits]
                for column in loop(run.first, run.stop, width, name="column"):
                    output.epilogue([*digits, column], width, run.stop - column)([line.load(column, width)])
        return as_value(False)

"""Tiles: small matrices in fast memory, and in the registers of a workgroup."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from anygpu.lang.control import Variable, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, literal, vector

if TYPE_CHECKING:
    from anygpu.lang.atoms.atom import Atom


@dataclass(frozen=True)
class Tile:
    """A matrix in local or private memory. Whoever makes one keeps its lines aligned for the vectors read from it.

    An operand's rows are its outer axis and its columns the summed one, for both sides of a product.
    """

    pointer: Pointer
    columns: Int
    pitch: int
    row_major: bool

    def index(self, row: Int, column: Int) -> Int:
        return row * self.pitch + column if self.row_major else column * self.pitch + row

    def at(self, row: Int, column: Int) -> Tile:
        return replace(self, pointer=self.pointer + self.index(row, column))

    def _vector_step(self, layout: Layout) -> int:
        """The distance in memory between the elements of one register."""
        row, column = layout.element_offset(1) if layout.width > 1 else (0, 0)
        return row * self.pitch + column if self.row_major else column * self.pitch + row

    def load(self, layout: Layout) -> list[Value]:
        """This lane's registers of the matrix at the tile's corner."""
        mine, step = self.at(*layout.lane_offset(thread_id())).pointer, self._vector_step(layout)
        starts = [self.index(*offset) for offset in layout.register_offsets()]
        if step <= 1:
            return [mine.load(start, layout.width, aligned=True) for start in starts]
        return [vector([mine[start + lane * step] for lane in range(layout.width)]) for start in starts]

    def store(self, row: Int, column: Int, register: Value, layout: Layout) -> None:
        start, step = self.index(row, column), self._vector_step(layout)
        if step <= 1:
            self.pointer.store(start, register, aligned=True)
        else:
            for lane in range(register.width):
                self.pointer[start + lane * step] = register[lane]


class RegisterTile:
    """A sum of products, held in registers: one copy of `atom` at each element of `grid`."""

    def __init__(self, atom: Atom, grid: Layout, dtype: DType, unroll: int | None) -> None:
        self._atom, self._grid, self._unroll = atom, grid, unroll
        self.layout = atom.c.repeated(grid)
        zero = literal(0, dtype, self.layout.width)
        self.registers = [Variable(zero, "sum") for _ in range(self.layout.register_count)]

    def add_product(self, a: Tile, b: Tile) -> None:
        """Add a · bᵀ."""
        atom = self._atom
        grids = self._grid.rows_only(), self._grid.transposed().rows_only()
        for k in loop(0, a.columns, atom.depth, name="k", unroll=self._unroll):
            a_fragments, b_fragments = (
                self._fragments(tile.at(0, k), layout, grid)
                for tile, layout, grid in zip((a, b), (atom.a, atom.b), grids, strict=True)
            )
            count = atom.c.register_count
            for copy, (row, column) in enumerate(self._grid.register_offsets()):
                atom.issue(a_fragments[row], b_fragments[column], self.registers[copy * count : (copy + 1) * count])

    def _fragments(self, tile: Tile, layout: Layout, grid: Layout) -> dict[int, list[Value]]:
        registers, count = self._atom.load(tile, layout.repeated(grid)), layout.register_count
        offsets = grid.register_offsets()
        return {row: registers[copy * count : (copy + 1) * count] for copy, (row, _) in enumerate(offsets)}

    def store_rows(self, tile: Tile, first_row: Int, row_count: int) -> None:
        """Write `row_count` rows, from `first_row` on, to the top of `tile`."""
        lane_row, lane_column = self.layout.lane_offset(thread_id())
        by_row: dict[int, list[tuple[int, Variable]]] = {}
        for (row, column), register in zip(self.layout.register_offsets(), self.registers, strict=True):
            by_row.setdefault(row, []).append((column, register))
        for row, registers in by_row.items():
            target = lane_row + row - first_row
            with when((target >= 0) & (target < row_count)):
                for column, register in registers:
                    tile.store(target, lane_column + column, register.get(), self.layout)

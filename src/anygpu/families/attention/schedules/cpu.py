"""Attention on CPUs: one work-item, whose vectors run down the rows that it owns.

A row's maximum and total then need no step across lanes, and the other side is only ever read a number at a time, so
it needs no transposing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from anygpu.families.attention.block import Cell, Combine, Route, Visit
from anygpu.families.attention.operands import SUMMARY_SIZE
from anygpu.families.elementwise import special
from anygpu.lang.atoms.atom import fma
from anygpu.lang.control import free_registers, loop
from anygpu.lang.dtypes import float32
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import array
from anygpu.lang.streams.packed import Panel, pack_abreast, transposed
from anygpu.lang.streams.rows import Matrix
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, as_value, lane_numbers, literal, minimum, vector
from anygpu.lang.view import Span


@dataclass(frozen=True)
class VectorSchedule:
    #: Elements in a vector register, and how many vectors of rows a work-item owns.
    width: int
    vectors: int
    #: The columns of a sheet that a product keeps in registers.
    register_columns: int
    chunk: int
    overlaps = False

    @property
    def group_size(self) -> int:
        return 1

    @property
    def rows(self) -> int:
        return self.vectors * self.width

    @property
    def step(self) -> int:
        return self.chunk

    def block(self, first_row: Value) -> _Block:
        return _Block(self, first_row)


class _Sheet:
    """In private memory, column after column."""

    def __init__(self, schedule: VectorSchedule, columns: Int, most_columns: int) -> None:
        self._schedule = schedule
        self.tile = Tile(
            array("private", float32, most_columns * schedule.rows, "sheet"), columns, schedule.rows, False
        )

    def cells(self) -> Iterator[Cell]:
        # Two columns a turn, which share their random bits.
        for first in loop(0, self.tile.columns, 2, name="column"):
            for column in (first, first + 1):
                for row in range(self._schedule.vectors):
                    yield Cell(row, column, self.tile.index(row * self._schedule.width, column), 0, column)

    def __getitem__(self, cell: Cell) -> Value:
        return self.tile.pointer.load(cell.place, self._schedule.width, aligned=True)

    def __setitem__(self, cell: Cell, value: Value) -> None:
        self.tile.pointer.store(cell.place, value, aligned=True)


class _Block:
    def __init__(self, schedule: VectorSchedule, first_row: Value) -> None:
        self._schedule, self._first_row, self._width = schedule, first_row, schedule.width
        self.rows = [first_row + row + lane_numbers(self._width) for row in range(0, schedule.rows, self._width)]

    def hold(self, matrix: Matrix) -> Tile:
        width, held = self._width, _Sheet(self._schedule, matrix.size, matrix.size).tile
        for row in loop(0, self._schedule.rows, width, name="row"):
            for column in loop(0, matrix.size, width, name="column"):
                square = [matrix.load(self._first_row + row + line, column, width) for line in range(width)]
                for line, down in enumerate(transposed(square)):
                    held.pointer.store(held.index(row, column + line), down, aligned=True)
        return held

    def _panel(self, matrix: Matrix) -> Panel:
        """Its tiles hold a row of the matrix in each column."""
        whole = Span(as_value(0), as_value(matrix.size))
        return Panel(matrix.transposed_view(), whole, matrix.size, min(self._width, matrix.size), row_major=False)

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, list[Tile]]]:
        chunk, multiple = self._schedule.chunk, self._schedule.register_columns
        panels = [self._panel(matrix) for matrix in matrices]
        for position in loop(*route.positions(), chunk, name="position"):
            visit = route.visit(position)
            padded = minimum(route.span.stop - visit.start + (multiple - 1) & -multiple, chunk)
            yield visit, pack_abreast(panels, Span(visit.start, visit.start + padded), chunk)

    def _products(self, scalars: Tile, count: Int, vectors: Tile, length: int) -> Iterator[tuple[Int, Int, Value]]:
        """Each vector of scalars · vectorsᵀ, after its row and column. The tiles have `count` and `length` rows."""
        schedule, width = self._schedule, self._width
        across = next(most for most in range(schedule.vectors + 1, 0, -1) if length // width % most == 0)
        grid = Layout(elements=(Digit(across, columns=1), Digit(schedule.register_columns, rows=1)))
        for left in loop(0, length, across * width, name="left"):
            for top in loop(0, count, schedule.register_columns, name="top"):
                free_registers()
                product = RegisterTile(fma(float32, 1, width), grid, float32, unroll=4)
                product.add_product(scalars.at(top, 0), vectors.at(left, 0))
                for (row, column), register in zip(product.layout.register_offsets(), product.registers, strict=True):
                    yield top + row, left + column, register.get()

    def dots(self, held: Tile, chunk: Tile) -> _Sheet:
        sheet, other = _Sheet(self._schedule, chunk.columns, self._schedule.chunk), chunk.transposed(held.columns)
        for column, row, product in self._products(other, chunk.columns, held, self._schedule.rows):
            sheet.tile.pointer.store(sheet.tile.index(row, column), product, aligned=True)
        return sheet

    def wait(self, sheet: _Sheet) -> None:
        """Products finish at once."""

    def zeros(self, size: int) -> _Sheet:
        sheet = _Sheet(self._schedule, size, size)
        for cell in sheet.cells():
            sheet[cell] = literal(0, float32, self._width)
        return sheet

    def add_product(self, sums: _Sheet, weights: _Sheet, chunk: Tile) -> None:
        memory = sums.tile.pointer
        for column, row, product in self._products(chunk, sums.tile.columns, weights.tile, self._schedule.rows):
            place = sums.tile.index(row, column)
            memory.store(place, memory.load(place, self._width, aligned=True) + product, aligned=True)

    def adder(self, matrix: Matrix) -> Callable[[Matrix, Value, _Sheet], None]:
        count = self._row_count(matrix)
        own = self._panel(matrix).pack(Span(self._first_row, self._first_row + count), self._schedule.rows)

        def add(target: Matrix, start: Value, weights: _Sheet) -> None:
            turned = weights.tile.transposed(count)
            for row, column, product in self._products(turned, weights.tile.columns, own, matrix.size):
                # Rows past the end are the caller's padding.
                address = target.address(start + row, column)
                target.pointer.store(address, target.pointer.load(address, self._width) + product)

        return add

    def row_of(self, chunk: Tile, row: Int) -> Value:
        return chunk.pointer.load(chunk.index(0, row), SUMMARY_SIZE, aligned=True)

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        return parts

    def exp2(self, exponent: Value) -> Value:
        return special.exp2(exponent)

    def _row_count(self, matrix: Matrix) -> Value:
        return minimum(matrix.rows - self._first_row, self._schedule.rows)

    def write(self, matrix: Matrix, sums: _Sheet) -> None:
        width, tile, count = self._width, sums.tile, self._row_count(matrix)
        square = array("private", float32, width * width, "square")
        for row in loop(0, count, width, name="row"):
            for column in loop(0, matrix.size, width, name="column"):
                downs = [tile.pointer.load(tile.index(row, column + i), width, aligned=True) for i in range(width)]
                for line, along in enumerate(transposed(downs)):
                    square.store(line * width, along, aligned=True)
                for i in loop(0, minimum(count - row, width), name="line"):
                    matrix.store(self._first_row + row + i, column, square.load(i * width, width, aligned=True))

    def write_columns(self, matrix: Matrix, *columns: list[Value]) -> None:
        tile = _Sheet(self._schedule, len(columns), len(columns)).tile
        for column, parts in enumerate(columns):
            for position, part in enumerate(parts):
                tile.pointer.store(tile.index(position * self._width, column), part, aligned=True)
        for row in loop(0, self._row_count(matrix), name="row"):
            entries = [tile.pointer[tile.index(row, column)] for column in range(len(columns))]
            matrix.store(self._first_row + row, 0, vector(entries))

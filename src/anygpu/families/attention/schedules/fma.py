"""Attention on any GPU. Products pass through local memory in slices, so that every head size fits in 32 KB."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.families.attention.block import Combine, RegisterSheet, Route, Visit
from anygpu.families.attention.operands import SIZE_MULTIPLE
from anygpu.lang.atoms.atom import fma
from anygpu.lang.control import barrier, loop, thread_id, when
from anygpu.lang.dtypes import float32
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import scratch
from anygpu.lang.streams.rows import Matrix, RowCopier, unbuffered_stream
from anygpu.lang.streams.staged import STAGES, Staging, ViewCopier, buffered_stream
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, as_value, call, lane_numbers, vector
from anygpu.lang.view import Span

_WIDTH = 4
#: The work-items that share an owned row.
_SIDE = 16
_CHUNK = _SIDE * _WIDTH
#: What the weights leave of 32 KB, in numbers, to a power of two.
_SLICE_ELEMENTS = 2048


@dataclass(frozen=True)
class FmaSchedule:
    """A smaller workgroup owns fewer rows. Each work-item holds as many sums, and adds them up in the same order."""

    group_size: int
    chunk = step = _CHUNK
    overlaps = False

    @property
    def rows(self) -> int:
        return self.group_size // _SIDE * _WIDTH

    @property
    def lanes(self) -> Layout:
        """Across the owned rows, and down the other side. Any 32 neighbours read few distinct vectors."""
        across = self.group_size // _SIDE
        near = min(across, 8)
        digits = Digit(near, columns=1), Digit(4, rows=1), Digit(across // near, columns=near), Digit(4, rows=4)
        return Layout(lanes=digits)

    def block(self, first_row: Value) -> _Block:
        return _Block(self, first_row)


class _Rows(NamedTuple):
    """Rows that stay in global memory until a product needs them."""

    matrix: Matrix
    first: Value


class _Sheet(RegisterSheet):
    """Computed as its transpose, which turns the atom's vectors down the owned rows."""

    def __init__(self, lanes: Layout, columns: int, depth: int) -> None:
        self.run = math.gcd(columns // _SIDE, _WIDTH)
        grid = Layout(lanes.lanes, (Digit(columns // _SIDE // self.run, rows=_SIDE),))
        self.transpose = RegisterTile(fma(float32, self.run, _WIDTH), grid, float32, unroll=depth)
        super().__init__(self.transpose.layout.transposed(), self.transpose.registers)


class _Block:
    def __init__(self, schedule: FmaSchedule, first_row: Value) -> None:
        self._first_row, self._height, self._lanes = first_row, schedule.rows, schedule.lanes
        self._member, across = self._lanes.lane_offset(thread_id())
        self._lane_row = across * _WIDTH
        self.rows = [first_row + self._lane_row + lane_numbers(_WIDTH)]

    def hold(self, matrix: Matrix) -> _Rows:
        return _Rows(matrix, self._first_row)

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, list[_Rows]]]:
        for position in loop(*route.positions(), _CHUNK, name="position"):
            visit = route.visit(position)
            yield visit, [_Rows(matrix, visit.start) for matrix in matrices]

    def dots(self, held: _Rows, chunk: _Rows) -> _Sheet:
        sheet = _Sheet(self._lanes, _CHUNK, SIZE_MULTIPLE)
        copiers = [
            ViewCopier(rows.matrix.view(), rows.first, Staging(count, SIZE_MULTIPLE, float32, row_major=False))
            for rows, count in ((chunk, _CHUNK), (held, self._height))
        ]
        along = Span(as_value(0), as_value(held.matrix.size))
        for _, (other, own) in buffered_stream(copiers, along, SIZE_MULTIPLE):
            sheet.transpose.add_product(other, own)
        return sheet

    def wait(self, sheet: _Sheet) -> None:
        """Products finish at once."""

    def zeros(self, size: int) -> _Sheet:
        return _Sheet(self._lanes, size, depth=8)

    def add_product(self, sums: _Sheet, weights: _Sheet, chunk: _Rows) -> None:
        matrix = chunk.matrix
        depth = min(_CHUNK, 1 << (_SLICE_ELEMENTS // matrix.size).bit_length() - 1)
        copier = RowCopier(matrix, Staging(depth, matrix.size, float32, row_major=True))
        own = Staging(self._height, _CHUNK, float32, row_major=False).tile_at(copier.staging.byte_count)
        for cell in weights.cells():
            own.store(self._lane_row, cell.column, weights[cell], weights.layout)
        # The stream's barriers cover the weights too.
        for first, (other,) in unbuffered_stream(copier, chunk.first, _CHUNK):
            sums.transpose.add_product(other.transposed(depth), own.at(0, first))

    def row_of(self, chunk: _Rows, row: Int) -> Value:
        return chunk.matrix.load(chunk.first + row, 0, chunk.matrix.size)

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        cells = scratch(STAGES, float32, _SIDE * self._height)
        meeting = Tile(cells, _SIDE, self._height, row_major=False).at(self._lane_row, 0)
        meeting.pointer.store(meeting.index(0, self._member), parts[0], aligned=True)
        barrier()
        found = [meeting.pointer.load(meeting.index(0, member), _WIDTH, aligned=True) for member in range(_SIDE)]
        combined = functools.reduce(combine, found)
        # The next product overwrites the meeting place.
        barrier()
        return [combined]

    def exp2(self, exponent: Value) -> Value:
        return call("exp2", exponent)

    def write(self, matrix: Matrix, sums: _Sheet) -> None:
        cells = list(sums.cells())
        for lane in range(_WIDTH):
            row = self.rows[0][lane]
            with when(row < matrix.rows):
                for first in range(0, len(cells), sums.run):
                    run = vector([sums[cell][lane] for cell in cells[first : first + sums.run]])
                    matrix.store(row, cells[first].column, run)

    def write_columns(self, matrix: Matrix, *columns: list[Value]) -> None:
        for lane in range(_WIDTH):
            row = self.rows[0][lane]
            with when((row < matrix.rows) & as_value(self._member).equals(0)):
                matrix.store(row, 0, vector([column[0][lane] for column in columns]))

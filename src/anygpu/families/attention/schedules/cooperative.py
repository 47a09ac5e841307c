"""The schedule of `matrix.py` on cooperative matrices, whose lane layout is unknown.

Each team owns whole rows, and a few lines of local memory. Scores pass through those into a layout that suits the
softmax, where a row belongs to as few lanes as possible, and weights pass back the same way. That takes no barrier for
the workgroup. The sums stay in their fragments until the end.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from anygpu.families.attention.block import Combine, OpaqueSheet, RegisterSheet, Route
from anygpu.families.attention.operands import SIZE_MULTIPLE
from anygpu.families.attention.schedules.matrix import MatrixSchedule, WarpBlock
from anygpu.lang.atoms.cooperative import CooperativeAtom
from anygpu.lang.control import Variable, thread_id, when
from anygpu.lang.dtypes import DType, float32, uint8
from anygpu.lang.fragments import Fragment
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import scratch
from anygpu.lang.streams import Slices
from anygpu.lang.streams.rows import Matrix
from anygpu.lang.streams.staged import VECTOR_BYTES, buffered_stream
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value, call, encode_half, vector

#: Of a team's line for each of its rows. The last vector spreads the lines over the banks.
_LINE_BYTES = 9 * VECTOR_BYTES
#: From a step along the summed axis to a team's left operands there, from the top down.
_Operands = Callable[[int], list[Fragment]]


@dataclass(frozen=True)
class CooperativeSchedule(MatrixSchedule):
    def __post_init__(self) -> None:
        if self.chunk % SIZE_MULTIPLE or self.stage_rows % self.chunk:
            raise ValueError("a stage must hold whole chunks, and a chunk whole atoms")

    def local_bytes(self, held: Sequence[int]) -> int:
        return super().local_bytes(held) + self.rows * _LINE_BYTES

    def block(self, first_row: Value) -> WarpBlock:
        return _Block(self, first_row)


@dataclass
class _Sums(OpaqueSheet):
    block: _Block
    size: int
    #: By the row and the column of their corners, within the team's part.
    fragments: dict[tuple[int, int], Fragment]

    def scale_rows(self, factors: list[Value]) -> None:
        spread = self.block.spread(factors)
        for (top, _), fragment in self.fragments.items():
            fragment.set(fragment.get() * spread[top])


class _Block(WarpBlock):
    def __init__(self, schedule: CooperativeSchedule, first_row: Value) -> None:
        self._schedule, self._first_row, self._unit = schedule, first_row, cast(CooperativeAtom, schedule.atom)
        (height, self._breadth), lanes = self._unit.c.shape, self._unit.c.lane_count
        self._taken_bytes = schedule.streamed_bytes(with_summaries=schedule.by_key)
        self._tops = range(0, team_rows := schedule.repeats * height, height)
        self._team_row = thread_id() // lanes * team_rows
        # Neighbouring lanes take neighbouring rows, and so meet different banks.
        down = min(team_rows, lanes)
        self._members, self._offsets = lanes // down, range(0, team_rows, down)
        self._run = min(SIZE_MULTIPLE // self._members, 8)
        self._lanes = (
            Digit(down, rows=1),
            Digit(self._members, columns=self._run),
            Digit(schedule.warps, rows=team_rows),
        )
        self._lane_row, self._lane_column = Layout(self._lanes).lane_offset(thread_id())
        self.rows = [first_row + self._lane_row + offset for offset in self._offsets]

    def _lines(self, dtype: DType) -> tuple[Tile, Tile]:
        """From the team's corner, and from this lane's first element."""
        memory = scratch("lines", uint8, self._schedule.rows * _LINE_BYTES).view(dtype)
        tile = Tile(memory, (_LINE_BYTES - VECTOR_BYTES) // dtype.size, _LINE_BYTES // dtype.size, row_major=True)
        return tile.at(self._team_row, 0), tile.at(self._lane_row, self._lane_column)

    @staticmethod
    def _strips(size: int, dtype: DType) -> list[range]:
        """As many columns at a time as the lines hold."""
        most = (_LINE_BYTES - VECTOR_BYTES) // dtype.size
        return [range(first, min(first + most, size)) for first in range(0, size, most)]

    def _vectors(self, strip: range, dtype: DType) -> Iterator[tuple[int, range]]:
        """The offsets of this lane's accesses to a strip: each one's row, and its columns."""
        width = min(self._run, VECTOR_BYTES // dtype.size)
        for row, start in itertools.product(self._offsets, strip[:: self._run * self._members]):
            yield from ((row, range(first, first + width)) for first in range(start, start + self._run, width))

    def _to_operands(self, size: int, stored: Callable[[int, range], Value]) -> _Operands:
        """`stored` gives this lane's elements at some offsets, as the atom's tiles hold them."""
        atom, operands = self._unit, {}
        team, mine = self._lines(atom.operand)
        for strip in self._strips(size, atom.operand):
            for row, columns in self._vectors(strip, atom.operand):
                mine.pointer.store(mine.index(row, columns.start - strip.start), stored(row, columns), aligned=True)
            atom.meet()
            for k in strip[:: atom.depth]:
                operands[k] = [atom.fragment("a", team.at(top, k - strip.start)) for top in self._tops]
            # The lines' next user overwrites them.
            atom.meet()
        return operands.__getitem__

    def _to_cells(self, sums: _Sums) -> dict[tuple[int, int], Value]:
        """This lane's elements, by their offsets."""
        team, mine = self._lines(float32)
        cells: dict[tuple[int, int], Value] = {}
        for strip in self._strips(sums.size, float32):
            for top, edge in itertools.product(self._tops, strip[:: self._breadth]):
                sums.fragments[top, edge].store(team.at(top, edge - strip.start))
            self._unit.meet()
            for row, columns in self._vectors(strip, float32):
                found = mine.pointer.load(mine.index(row, columns.start - strip.start), len(columns), aligned=True)
                cells |= {(row, column): found[lane] for lane, column in enumerate(columns)}
            # The lines' next user overwrites them.
            self._unit.meet()
        return cells

    def spread(self, factors: list[Value]) -> dict[int, Value]:
        """For the fragments of sums that start at each row, the factor of each element that this lane holds."""
        (team, mine), of_row = self._lines(float32), dict(zip(self._offsets, factors, strict=True))
        for row, columns in self._vectors(range(SIZE_MULTIPLE), float32):
            mine.pointer.store(mine.index(row, columns.start), of_row[row].spread(len(columns)), aligned=True)
        self._unit.meet()
        spread = {top: self._unit.fragment("sums", team.at(top, 0)).get() for top in self._tops}
        self._unit.meet()
        return spread

    def hold(self, matrix: Matrix) -> Any:
        atom = self._unit
        if not self._schedule.holds_in_registers:
            tile = self._held_tile(matrix).at(self._team_row, 0)
            return lambda k: [atom.fragment("a", tile.at(top, k)) for top in self._tops]
        bits = matrix._replace(pointer=matrix.pointer.view(atom.operand))
        first = self._first_row + self._lane_row
        return self._to_operands(
            matrix.size, lambda row, columns: bits.load(first + row, self._lane_column + columns.start, len(columns))
        )

    def _stages(self, copiers: Sequence[Any], route: Route) -> Slices:
        span = route.positions()
        with when(span.start < span.stop):
            yield from buffered_stream(copiers, span, route.step, buffers=self._schedule.stages)

    def zeros(self, size: int) -> Any:
        corners = itertools.product(self._tops, range(0, size, self._breadth))
        return _Sums(self, size, {corner: self._unit.fragment("sums") for corner in corners})

    def _add(self, sums: _Sums, left: _Operands, right: Tile) -> None:
        """sums += left · rightᵀ"""
        for k in range(0, cast(int, right.columns), self._unit.depth):
            operands = left(k)
            for edge in range(0, sums.size, self._breadth):
                b = self._unit.fragment("b", right.at(edge, k))
                for top, a in zip(self._tops, operands, strict=True):
                    sums.fragments[top, edge].add_product(a, b)

    def dots(self, held: Any, chunk: Tile) -> RegisterSheet:
        scores = self.zeros(size := self._schedule.chunk)
        self._add(scores, held, chunk)
        cells, step = self._to_cells(scores), self._run * self._members
        rows = Digit(len(self._offsets), rows=self._offsets.step)
        layout = Layout(self._lanes, (Digit(self._run, columns=1), Digit(size // step, columns=step), rows))
        return RegisterSheet(layout, [Variable(cells[place], "score") for place in layout.register_offsets()])

    def add_product(self, sums: Any, weights: RegisterSheet, chunk: Tile) -> None:
        dtype, size = self._schedule.dtype, self._schedule.chunk

        def rounded(row: int, columns: range) -> Value:
            numbers = vector([weights.registers[row, column].get() for column in columns])
            return encode_half(numbers, dtype) if dtype.is_half else numbers

        self._add(sums, self._to_operands(size, rounded), chunk.transposed(size))

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        if self._members == 1:
            return parts
        # Lanes share a row only where each has a single one.
        (part,), (_, mine) = parts, self._lines(float32)
        line, member = mine.pointer + -cast(Value, self._lane_column), self._lane_column // self._run
        line[member] = part
        self._unit.meet()
        found = line.load(0, self._members, aligned=self._members <= 4)
        self._unit.meet()
        return [functools.reduce(combine, (found[member] for member in range(self._members)))]

    def exp2(self, exponent: Value) -> Value:
        return call("native_exp2", exponent)

    def write(self, matrix: Matrix, sums: Any) -> None:
        cells = self._to_cells(sums)
        for row, columns in self._vectors(range(sums.size), matrix.pointer.dtype):
            with when((number := self.rows[self._offsets.index(row)]) < matrix.rows):
                matrix.store(number, self._lane_column + columns.start, vector([cells[row, at] for at in columns]))

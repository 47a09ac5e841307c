"""The GPU schedule for a large matrix times a few vectors, whose time goes into reading the matrix once.

The matrix goes from memory straight into registers. A workgroup takes only a few of its lines and divides their depth
among its teams, so that even a small matrix fills the device in one launch. The teams' sums meet in local memory, in a
fixed order.

An atom does not care which lines and which stretch of the depth it is given, as long as both operands agree on the
latter. So each lane supplies whatever it can load as whole vectors, and only the results are put back in order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.control import Variable, barrier, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer, array
from anygpu.lang.streams.direct import ComputingReader, DepthShare, Elements, LaneReader, ScaledElements, fetched_ahead
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value, fold_lanes, literal, multiply_add, vector
from anygpu.lang.view import View

#: The most partial sums that lie in local memory at once.
_SLAB = 4096

_Way = Literal["rows", "columns"]


def _moving(digits: Sequence[Digit], way: _Way) -> list[tuple[int, int]]:
    """The extent and the step of each digit that moves this way."""
    return [(digit.extent, getattr(digit, way)) for digit in digits if getattr(digit, way) and digit.extent > 1]


def _count(digits: Sequence[Digit], way: _Way) -> int:
    return math.prod(extent for extent, _ in _moving(digits, way))


def _rank[Number: (int, Int)](coordinate: Number, digits: Sequence[Digit], way: _Way) -> Number:
    """What these digits contribute to a coordinate, numbered without gaps."""
    rank = coordinate * 0
    for extent, step in reversed(_moving(digits, way)):
        rank = rank * extent + coordinate // step % extent
    return rank


def _line_at(slot: Value, operand: Layout, per_lane: int) -> Value:
    """Which line of the block a row or column of the atoms' sums belongs to."""
    per_atom, lanes = _count(operand.elements, "rows"), _count(operand.lanes, "rows")
    team, copy = slot // (per_lane * lanes), slot % (per_lane * lanes) // (per_atom * lanes)
    lane, element = (_rank(slot, digits, "rows") for digits in (operand.lanes, operand.elements))
    return (team * lanes + lane) * per_lane + copy * per_atom + element


def _fragment(elements: Elements, operand: Layout, copy: int, turn: int) -> list[Value]:
    """A lane's registers for one copy of the atom, in one turn along the depth."""
    digits, chosen = operand.elements, []
    for row, column in map(operand.element_offset, range(operand.element_count)):
        line = elements[copy * _count(digits, "rows") + _rank(row, digits, "rows")]
        chosen.append(line[turn * _count(digits, "columns") + _rank(column, digits, "columns")])
    return [vector(chosen[start : start + operand.width]) for start in range(0, len(chosen), operand.width)]


@dataclass(frozen=True)
class FewVectorsSchedule:
    #: Its `a` takes the matrix and its `b` the vectors. Both must divide the depth among the lanes alike.
    atom: Atom
    #: Whether the matrix's lines are the result's rows, and whether they are contiguous.
    lines_are_rows: bool
    depth_is_fast: bool
    #: The teams that share a block's lines, and those that share its depth.
    line_teams: int
    depth_teams: int
    #: What one lane holds at a time: lines, vectors, and elements of each.
    lane_lines: int
    lane_vectors: int
    lane_depth: int

    @property
    def lines(self) -> int:
        return self.line_teams * _count(self.atom.a.lanes, "rows") * self.lane_lines

    @property
    def vectors(self) -> int:
        return _count(self.atom.b.lanes, "rows") * self.lane_vectors

    @property
    def depth(self) -> int:
        """The length of a slice."""
        return self.depth_teams * _count(self.atom.a.lanes, "columns") * self.lane_depth

    @property
    def shape(self) -> tuple[int, int]:
        return self.swapped(self.lines, self.vectors)

    @property
    def group_size(self) -> int:
        return self.line_teams * self.depth_teams * self.atom.c.lane_count

    def swapped[Side](self, first: Side, second: Side) -> tuple[Side, Side]:
        """From the rows' and the columns' to the matrix's and the vectors', or back."""
        return (first, second) if self.lines_are_rows else (second, first)

    def teams(self, line_step: int, depth_step: int) -> tuple[Digit, ...]:
        """The digits of a team's number. Neighbouring teams read neighbouring memory."""
        digits = Digit(self.line_teams, rows=line_step), Digit(self.depth_teams, columns=depth_step)
        return digits[::-1] if self.depth_is_fast else digits

    def own_team(self) -> tuple[Int, Int]:
        return Layout(self.teams(1, 1)).lane_offset(thread_id() // self.atom.c.lane_count)

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        # Workgroups with the same lines are neighbours, so that only one of them reads those from memory.
        return Grid.of(shape, blocks, baked=True, band=1 if self.lines_are_rows else 8)

    def accumulator(self, block: OutputBlock, dtype: DType) -> _TeamSums:
        return _TeamSums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Sequence[Elements]]]:
        atom, (line_team, depth_team) = self.atom, self.own_team()
        (matrix, vectors), (own_lines, own_vectors) = self.swapped(a, b), self.swapped(block.rows, block.columns)

        def lane(team: Int, operand: Layout, way: _Way) -> Int:
            row, column = operand.lane_offset(thread_id())
            return team * _count(operand.lanes, way) + _rank(row if way == "rows" else column, operand.lanes, way)

        run = min(self.lane_depth, (matrix if matrix.depth_is_fast else vectors).alignment)
        if matrix.prologue and matrix.depth_is_fast:
            run = min(self.lane_depth, matrix.prologue.period)
        share = DepthShare(lane(depth_team, atom.a, "columns"), self.depth // self.lane_depth, self.lane_depth, run)
        first_line = own_lines.start + lane(line_team, atom.a, "rows") * self.lane_lines
        first_vector = own_vectors.start + lane(0, atom.b, "rows") * self.lane_vectors
        of_matrix = (ComputingReader if matrix.prologue else LaneReader)(matrix, first_line, self.lane_lines, share)
        of_vectors = LaneReader(vectors, first_vector, self.lane_vectors, share)
        for k, fetched in fetched_ahead(of_matrix, block.depth, self.depth):
            # The vectors come from the caches, so they need no head start.
            factors = of_vectors.elements(of_vectors.fetch(k, block.depth.stop), atom.operand)
            yield k, self.swapped(of_matrix.elements(fetched, atom.operand), factors)


class _TeamSums:
    """Each team's sums over its share of the depth, with a row for each line and a column for each vector."""

    def __init__(self, schedule: FewVectorsSchedule, block: OutputBlock, dtype: DType) -> None:
        self._schedule, self._block, self._dtype, atom = schedule, block, dtype, schedule.atom
        down = schedule.lane_lines // _count(atom.a.elements, "rows")
        across = schedule.lane_vectors // _count(atom.b.elements, "rows")
        self._copies = Layout(schedule.teams(down, 0), (Digit(down, rows=1), Digit(across, columns=1)))
        self._sums = atom.sums(self._copies, dtype, None)

    def add_product(self, a: Elements, b: Elements) -> None:
        atom, (matrix, vectors) = self._schedule.atom, self._schedule.swapped(a, b)
        count, sums = atom.c.register_count, self._sums.registers
        if isinstance(matrix, ScaledElements):
            sums = [Variable(literal(0, self._dtype), "unscaled") for _ in sums]
        for turn in range(self._schedule.lane_depth // _count(atom.a.elements, "columns")):
            for copy, (row, column) in enumerate(self._copies.register_offsets()):
                fragments = _fragment(matrix, atom.a, row, turn), _fragment(vectors, atom.b, column, turn)
                atom.issue(*fragments, sums[copy * count : (copy + 1) * count])
        if isinstance(matrix, ScaledElements):
            for total, part, (row, _) in zip(self._sums.registers, sums, self._copies.register_offsets(), strict=True):
                total.set(multiply_add(part.get(), matrix.scales[row], total.get()))

    def write(self, output: Output, mend: Mend | None) -> Value:
        """Adds up the teams' sums, a band of lines at a time, with one work-item for each result."""
        schedule, block, atom = self._schedule, self._block, self._schedule.atom
        band = min(schedule.lines, _SLAB // (schedule.vectors * schedule.depth_teams))
        # The padding spreads the lanes of a team, and then the teams, over the banks.
        pitch = band + 4 * (atom.c.lane_count > 1)
        team_pitch = schedule.vectors * pitch + 1
        slab = array("local", self._dtype, schedule.depth_teams * team_pitch, "partial_sums")
        own = Tile(slab + schedule.own_team()[1] * team_pitch, schedule.vectors, pitch, row_major=False)
        is_whole = band == schedule.lines
        for first in [0] if is_whole else loop(0, schedule.lines, band, name="band", unroll=1, never_empty=True):
            self._sums.store_rows(own, first, band)
            barrier()
            for cell in loop(thread_id(), band * schedule.vectors, schedule.group_size, name="cell", unroll=1):
                down, across = schedule.swapped(
                    _line_at(first + cell % band, atom.a, schedule.lane_lines),
                    _line_at(cell // band, atom.b, schedule.lane_vectors),
                )
                with when((down < block.rows.length) & (across < block.columns.length)):
                    digits = output.digits(block, block.rows.start + down, block.columns.start + across)
                    finish = output.epilogue(digits, 1, 1)
                    finish([self._total(slab + own.index(cell % band, cell // band), team_pitch)])
            if not is_whole:
                # The next band overwrites the slab.
                barrier()
        return as_value(False)

    def _total(self, parts: Pointer, apart: int) -> Value:
        teams = self._schedule.depth_teams
        together = min(teams, 8)
        totals = Variable(literal(0, self._dtype, together), "totals")
        for team in loop(0, teams, together, name="team"):
            totals.set(totals.get() + vector([parts[(team + each) * apart] for each in range(together)]))
        return fold_lanes(totals.get(), Value.__add__)

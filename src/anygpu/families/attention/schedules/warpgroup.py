"""Attention on Hopper's `wgmma`.

Left operands and results lie in registers just as they do for `mma.sync`. The streamed side stays in local memory,
swizzled, and four warps share each read of it.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from anygpu.families.attention.block import RegisterSheet, Route, Total, Visit
from anygpu.families.attention.schedules.matrix import MatrixSchedule, WarpBlock
from anygpu.families.matmul import three_pieces
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.hopper import WarpgroupAtom
from anygpu.lang.control import Variable, assembly, loop, thread_id
from anygpu.lang.dtypes import uint32
from anygpu.lang.streams.rows import Matrix, RowCopier
from anygpu.lang.streams.staged import Ring
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value, fold_lanes, literal, multiply_add, where


@dataclass(frozen=True)
class WarpgroupSchedule(MatrixSchedule):
    atom: WarpgroupAtom

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size % self.atom.c.lane_count or self.repeats > 1:
            raise ValueError("wgmma needs whole groups of four warps, each with 64 rows")

    @property
    def warp_atom(self) -> Atom:
        return self.atom.in_each_warp

    def block(self, first_row: Value) -> WarpBlock:
        return _Block(self, first_row)


@dataclass(frozen=True)
class OverlappingSchedule(WarpgroupSchedule):
    """Each warpgroup works on its scores while its own products run, so that several can share one stream in step.

    That halves the traffic from the cache, against workgroups of 64 rows.
    """

    overlaps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pieces > 1 or self.stage_rows > self.chunk or self.lead < 1:
            raise ValueError("overlapping needs half precision, one chunk to a stage, and a stage to load ahead")

    @property
    def lead(self) -> int:
        """How many chunks are on their way. A block of queries keeps the last one for its late product."""
        return self.stages - (1 if self.by_key else 2)

    def block(self, first_row: Value) -> WarpBlock:
        return _OverlappingBlock(self, first_row)


class _Block(WarpBlock):
    def __init__(self, schedule: WarpgroupSchedule, first_row: Value) -> None:
        super().__init__(schedule, first_row)
        self._unit = schedule.atom
        self._running: list[RegisterSheet] = []

    def hold(self, matrix: Matrix) -> Callable[[int], Any]:
        """For each step along a row and its pieces, the left operand: in registers or as a tile."""
        if self._schedule.holds_in_registers:
            fragments, size = super().hold(matrix), matrix.size // self._schedule.pieces
            return lambda k: fragments(k % size)[0][k // size]
        team_row = thread_id() // self._unit.c.lane_count * self._unit.c.shape[0]
        return functools.partial(self._held_tile(matrix).at, team_row)

    def wait(self, sheet: RegisterSheet | None = None) -> None:
        """Without a sheet, for all products."""
        if sheet is None or sheet in self._running:
            count = len(self._running) if sheet is None else self._running.index(sheet) + 1
            done, self._running = self._running[:count], self._running[count:]
            if done:
                self._unit.wait(len(self._running), [register for each in done for register in each.registers.values()])

    def _start(self, sums: RegisterSheet, steps: list[tuple[Any, Tile]], *, afresh: bool) -> None:
        """Each step has a left operand and a right one."""
        registers = list(sums.registers.values())
        with self._unit.group(registers):
            for number, (left, right) in enumerate(steps):
                self._unit.multiply(left, right, registers, accumulates=number > 0 or not afresh)
        self._running.append(sums)

    def dots(self, held: Callable[[int], Any], chunk: Tile) -> RegisterSheet:
        assert isinstance(chunk.columns, int)
        sheet, size = self.zeros(self._schedule.chunk), chunk.columns // self._schedule.pieces
        order = itertools.product(self._schedule.terms, range(0, size, self._unit.depth))
        steps = [(held(own * size + k), chunk.at(0, other * size + k)) for (own, other), k in order]
        self._start(sheet, steps, afresh=True)
        return sheet

    def add_product(self, sums: RegisterSheet, weights: RegisterSheet, chunk: Tile) -> None:
        schedule, size, turned = self._schedule, sums.layout.shape[1], chunk.transposed(self._schedule.chunk)
        left = {k: self._as_operand(weights, k)[0] for k in range(0, schedule.chunk, self._unit.depth)}
        steps = [(left[k][own], turned.at(other * size, k)) for own, other in schedule.terms for k in left]
        if schedule.pieces == 1:
            self._start(sums, steps, afresh=False)
            return
        # Matrix units truncate as they accumulate, so each chunk starts from zero and is added outside them.
        self._start(part := self.zeros(size), steps, afresh=True)
        self.wait()
        for place, total in sums.registers.items():
            total.set(multiply_add(part.registers[place].get(), 1 / three_pieces.LIFT, total.get()))


def _keep_order(length: Value) -> None:
    """A loop that runs once. ptxas moves nothing across it, and would else hoist a wait above what hides it."""
    assembly("{ .reg .pred never; setp.lt.s32 never, %0, 0; again: pmevent 1; @never bra.uni again; }", length)


class _Ring(Ring):
    """The stages of an overlapping block's stream."""

    def __init__(self, schedule: OverlappingSchedule, route: Route, matrices: tuple[Matrix, ...]) -> None:
        self._schedule, self.route, self.positions = schedule, route, route.positions()
        self._copiers = [RowCopier(matrix, schedule.staging(schedule.chunk, matrix.size)) for matrix in matrices]
        self.rows = matrices[0].rows
        super().__init__([copier.staging for copier in self._copiers], schedule.stages)

    def __getitem__(self, ahead: int) -> list[Tile]:
        return super().__getitem__(ahead % self._schedule.stages)

    def fill(self, ahead: int, position: Value) -> None:
        """Past the route's end, zeros arrive: a branch would come between products that are running."""
        exists = position < self.positions.stop
        start = self.route.visit(position, exists=exists).start
        for copier, tile in zip(self._copiers, self[ahead], strict=True):
            copier.start(self._schedule.copy, where(exists, start, copier.matrix.rows), self.positions.stop, tile)

    def receive(self, groups_left: int) -> None:
        """Waits until every lane's part of a stage has arrived, and every lane has left the one to be filled next."""
        self._schedule.copy.wait(groups_left)
        self.hand_over()


class _OverlappingBlock(_Block):
    _schedule: OverlappingSchedule

    def __init__(self, schedule: OverlappingSchedule, first_row: Value) -> None:
        super().__init__(schedule, first_row)
        #: The turn's position, until the copies that it owes have started.
        self._unfilled: Value | None = None

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, list[Tile]]]:
        schedule = self._schedule
        self.ring = ring = _Ring(schedule, route, matrices)
        if not schedule.by_key:
            # The first turn's late product multiplies zeros.
            ring.fill(-1, ring.positions.stop)
        for ahead in range(schedule.lead):
            ring.fill(ahead, ring.positions.start + ahead * route.step)
            schedule.copy.commit()
        return self._turns(ring)

    def _turns(self, ring: _Ring) -> Iterator[tuple[Visit, list[Tile]]]:
        for position in loop(*ring.positions, ring.route.step, name="position", unroll=1):
            visit = ring.route.visit(position)
            ring.receive(self._schedule.lead - 1)
            self._unfilled, self.tiles = position, ring[0]
            yield visit, self.tiles
            self.wait()
            ring.advance()
        ring.receive(0)

    def wait(self, sheet: RegisterSheet | None = None) -> None:
        """A turn's copies start here, where the warps would otherwise idle."""
        if (position := self._unfilled) is not None:
            lead, self._unfilled = self._schedule.lead, None
            self.ring.fill(lead, position + lead * self._schedule.step)
            self._schedule.copy.commit()
        elif sheet in self._running and not self._unit.emulated:
            _keep_order(self.ring.rows)
        super().wait(sheet)

    def late_total(self, size: int) -> Total:
        return _LateTotal(self, size)

    def row_dots(self, first: Matrix, second: Matrix) -> list[Value]:
        # Four lanes share a row.
        width, parts = math.gcd(first.size // 4, 8), []
        for row in self.rows:
            columns = [thread_id() % 4 * width + start for start in range(0, first.size, 4 * width)]
            products = (first.load(row, column, width) * second.load(row, column, width) for column in columns)
            parts.append(fold_lanes(functools.reduce(operator.add, products), operator.add))
        return self.across(parts, operator.add)


class _LateTotal(Total):
    """Keeps a turn's weights, and multiplies them by that turn's chunk while the next scores are worked on."""

    _block: _OverlappingBlock
    sums: RegisterSheet

    def __init__(self, block: _OverlappingBlock, size: int) -> None:
        super().__init__(block, size)
        schedule = block._schedule
        self._words = {
            k: [Variable(literal(0, uint32), "weights") for _ in range(schedule.warp_atom.a.register_count)]
            for k in range(0, schedule.chunk, schedule.atom.depth)
        }

    def _start(self) -> None:
        block = self._block
        turned = block.ring[-1][self._operand].transposed(block._schedule.chunk)
        steps = [([word.get() for word in words], turned.at(0, k)) for k, words in self._words.items()]
        block._start(self.sums, steps, afresh=False)

    def catch_up(self, chunk: Tile) -> None:
        self._operand = self._block.tiles.index(chunk)
        self._start()

    def add(self, weights: RegisterSheet, chunk: Tile) -> None:
        for k, words in self._words.items():
            for word, packed in zip(words, self._block._as_operand(weights, k)[0][0], strict=True):
                word.set(packed)

    def finished(self) -> RegisterSheet:
        self._start()
        self._block.wait()
        return self.sums

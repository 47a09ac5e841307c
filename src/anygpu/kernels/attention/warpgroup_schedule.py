"""Attention on Hopper's `wgmma`, in half precision.

Left operands and results lie in registers just as they do for `mma.sync`. The streamed side stays in local memory,
swizzled, and four warps share each read of it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from anygpu.kernels.attention.block import RegisterSheet
from anygpu.kernels.attention.matrix_schedule import MatrixSchedule, WarpBlock
from anygpu.kernels.attention.operands import Matrix
from anygpu.lang.atoms.hopper import SwizzledStaging, SwizzledTile, wgmma
from anygpu.lang.control import Variable, thread_id
from anygpu.lang.dtypes import uint8, uint16
from anygpu.lang.memory import scratch
from anygpu.lang.streams.staged import STAGES
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value
from anygpu.lang.view import Span


@dataclass(frozen=True)
class WarpgroupSchedule(MatrixSchedule):
    fewest_warps = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warps % self.fewest_warps or self.pieces > 1 or self.repeats > 1:
            raise ValueError("wgmma needs whole groups of four warps, each with 64 rows of one piece")

    @staticmethod
    def serves(size: int) -> bool:
        """Whether rows of this head size fill whole swizzled lines."""
        return size == 32 or size % 64 == 0

    def block(self, first_row: Value) -> WarpBlock:
        return _Block(self, first_row)


class _Block(WarpBlock):
    def __init__(self, schedule: WarpgroupSchedule, first_row: Value) -> None:
        super().__init__(schedule, first_row)
        self._unit = wgmma(schedule.dtype, schedule.lanes.emulated)
        self._stagings: list[SwizzledStaging] = []
        self._running: list[Variable] = []

    def _stage(self, matrix: Matrix, rows: int) -> Tile:
        if not matrix.pointer.dtype.is_half:
            return super()._stage(matrix, rows)
        start = sum(staging.byte_count for staging in self._stagings)
        self._stagings.append(staging := SwizzledStaging(rows, matrix.size, uint16, True, emulated=self._unit.emulated))
        return staging.tile(scratch(STAGES, uint8, start + staging.byte_count, alignment=staging.alignment) + start)

    def _hand_over(self) -> None:
        self._stagings[0].publish()
        super()._hand_over()

    def hold(self, matrix: Matrix) -> Callable[[int], Any]:
        """For each step along the summed axis, the left operand: in registers or as a tile."""
        if self._schedule.holds_in_registers:
            fragments = super().hold(matrix)
            return lambda k: fragments(k)[0][0]
        tile = self._stage(matrix, self._schedule.rows)
        self._start_copy(matrix, self._first_row, self._schedule.rows, tile)
        return functools.partial(tile.at, thread_id() // self._unit.c.lane_count * self._unit.c.shape[0])

    def stream(self, span: Span, *matrices: Matrix) -> Iterator[tuple[Value, list[Tile]]]:
        for turn in super().stream(span, *matrices):
            yield turn
            # The chunk is refilled next.
            self.wait()

    def wait(self) -> None:
        self._unit.wait(0, self._running)
        self._running = []

    def _start(self, sums: RegisterSheet, left: list[Any], right: Tile, *, afresh: bool) -> None:
        """`left` has the operand of each step along the summed axis."""
        assert isinstance(right, SwizzledTile)
        registers = list(sums.registers.values())
        self._unit.fence(registers)
        for step, operand in enumerate(left):
            accumulates = step > 0 or not afresh
            self._unit.multiply(operand, right.at(0, step * self._unit.depth), registers, accumulates=accumulates)
        self._unit.commit()
        self._running += registers

    def dots(self, held: Callable[[int], Any], chunk: Tile) -> RegisterSheet:
        assert isinstance(chunk.columns, int)
        sheet = self.zeros(self._schedule.chunk)
        self._start(sheet, [held(k) for k in range(0, chunk.columns, self._unit.depth)], chunk, afresh=True)
        return sheet

    def add_product(self, sums: RegisterSheet, weights: RegisterSheet, chunk: Tile) -> None:
        left = [self._as_operand(weights, k)[0][0] for k in range(0, self._schedule.chunk, self._unit.depth)]
        self._start(sums, left, replace(chunk, row_major=False), afresh=False)

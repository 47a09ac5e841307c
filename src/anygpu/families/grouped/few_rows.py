"""The CPU schedule for groups of a few rows, whose time goes into reading each matrix once. Nothing is packed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anygpu.families.matmul import matvec
from anygpu.families.matmul.kernel import OutputBlock
from anygpu.families.matmul.matvec import Lines
from anygpu.families.matmul.schedules.cpu import CpuSchedule, PanelSums
from anygpu.lang.dtypes import DType, int64
from anygpu.lang.values import Int, Value, as_value
from anygpu.lang.view import Direction, Span, View


def _wide(number: Int) -> Value:
    return as_value(number).to(int64)


def _lines(view: View, outer: Span, across: Direction, count: Value) -> Lines:
    corner = view.origin[0] + view.outer.offset(outer.start)[0]
    return Lines(view.pointer, _wide(corner), _wide(across.steps[0][0]), _wide(count))


@dataclass(frozen=True)
class FewRowsSchedule(CpuSchedule):
    """For plain matrices with contiguous lines, which in `a` run along the depth. The depth is a single slice."""

    def accumulator(self, block: OutputBlock, dtype: DType) -> PanelSums:
        return _LineSums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Any]]:
        yield block.depth.start, (a, b)


class _LineSums(PanelSums):
    def add_product(self, a: Any, b: Any) -> None:
        block, schedule = self._block, self._schedule
        lines, along = (block.columns, block.depth) if b.depth_is_fast else (block.depth, block.columns)
        matrix = _lines(b, block.columns, b.outer if b.depth_is_fast else b.depth, lines.length)
        vectors = _lines(a, block.rows, a.outer, block.rows.length)
        length, zero = _wide(along.length), _wide(0)
        problem = matvec.Problem(matrix, length, matrix.line_count, vectors, schedule.register_rows, schedule.width)
        sums = Lines(self._sums, zero, _wide(self._pitch), vectors.line_count)
        if b.depth_is_fast:
            matvec.dot_share(problem, sums, zero)
        else:
            matvec.sum_share(problem, sums, zero, Span(zero, length))

"""A computed matrix times a few vectors, on CPUs, where the time goes into unpacking the matrix once.

The vectors come as float32, with their elements in the order of the prologue's lanes.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from anygpu.families.matmul.matvec import Lines
from anygpu.lang.control import Variable, group_id, loop
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.computed import Place, Prologue, Reading
from anygpu.lang.values import Value, fold_lanes, literal, minimum, multiply_add


class Pass(NamedTuple):
    """What one turn of the innermost loop takes: lines, vectors, and elements of each."""

    lines: int
    vectors: int
    run: int

    @classmethod
    def of(cls, vectors: int, prologue: Prologue) -> Pass:
        """Lines share the loads of the vectors, as far as sixteen registers allow."""
        lines, height, run = (2, 1, 128) if vectors == 1 else (2, 2, 64) if vectors == 2 else (1, 4, 64)
        return cls(lines, height, max(min(run, prologue.period), prologue.width * prologue.lane_step))


def _add_run(readings: list[Reading], vectors: list[Pointer], totals: list[list[Variable]]) -> None:
    """A scale that several registers share multiplies only their sum."""
    width, registers = totals[0][0].width, zip(*(reading.factored() for reading in readings), strict=True)
    for scales, block in itertools.groupby(enumerate(registers), lambda each: [scale for _, scale in each[1]]):
        sums: dict[Variable, Value] = {}
        for number, of_lines in block:
            for vector, row in zip(vectors, totals, strict=True):
                factors = vector.load(number * width, width)
                for (entries, _), total in zip(of_lines, row, strict=True):
                    sums[total] = multiply_add(entries, factors, sums[total]) if total in sums else entries * factors
        for row in totals:
            for total, scale in zip(row, scales, strict=True):
                total.set(total.get() + sums[total] if scale is None else multiply_add(sums[total], scale, total.get()))


def dot_computed_lines(
    prologue: Prologue, line_count: Value, length: Value, share: Value, vectors: Lines, sums: Lines, each: Pass
) -> None:
    """sums[v][l] is vector v's dot product with line l. The last line and the last vector repeat to fill a pass."""
    tables, start = prologue.tabulate(), group_id().to(share.dtype) * share
    stop = minimum(start + share, line_count)
    apart = (stop - start + (each.lines - 1)) // each.lines
    for line in loop(start, start + apart, name="line"):
        lines = [minimum(line + stream * apart, stop - 1) for stream in range(each.lines)]
        for first in loop(0, vectors.line_count, each.vectors, name="vector"):
            numbers = [minimum(first + number, vectors.line_count - 1) for number in range(each.vectors)]
            zero = literal(0, sums.pointer.dtype, prologue.width)
            totals = [[Variable(zero, "total") for _ in lines] for _ in numbers]
            for at in loop(0, length, each.run, unroll=1):
                readings = [prologue.reading(Place(0, one, at), each.run, tables) for one in lines]
                _add_run(readings, [vectors.line(number) + at for number in numbers], totals)
            for number, row in zip(numbers, totals, strict=True):
                for one, total in zip(lines, row, strict=True):
                    sums.line(number)[one] = fold_lanes(total.get(), Value.__add__)

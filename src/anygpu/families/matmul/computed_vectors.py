"""A computed matrix times a few vectors, on CPUs, where the time goes into unpacking the matrix once.

The vectors come as float32, with their elements in the order of the prologue's lanes.
"""

from __future__ import annotations

import functools
import itertools
import operator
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
    chains: int


def _add_run(readings: list[Reading], vectors: list[Pointer], totals: list[list[Variable]], chains: int) -> None:
    """A scale that several registers share multiplies only their sum."""
    width, registers = totals[0][0].width, zip(*(reading.factored() for reading in readings), strict=True)
    for scales, block in itertools.groupby(enumerate(registers), lambda each: [scale for _, scale in each[1]]):
        sums: list[list[dict[int, Value]]] = [[{} for _ in readings] for _ in vectors]
        for number, of_lines in block:
            for vector, row in zip(vectors, sums, strict=True):
                factors, chain = vector.load(number * width, width), number % chains
                for (entries, _), own in zip(of_lines, row, strict=True):
                    own[chain] = multiply_add(entries, factors, own[chain]) if chain in own else entries * factors
        for row, parts in zip(totals, sums, strict=True):
            for total, own, scale in zip(row, parts, scales, strict=True):
                part = functools.reduce(operator.add, own.values())
                total.set(total.get() + part if scale is None else multiply_add(part, scale, total.get()))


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
                _add_run(readings, [vectors.line(number) + at for number in numbers], totals, each.chains)
            for number, row in zip(numbers, totals, strict=True):
                for one, total in zip(lines, row, strict=True):
                    sums.line(number)[one] = fold_lanes(total.get(), Value.__add__)

"""A computed matrix times a few vectors, on CPUs, where the time goes into unpacking the matrix once.

The vectors come as float32, with their elements in the order of the prologue's lanes.
"""

from __future__ import annotations

import functools
import itertools
import operator

from anygpu.families.matmul.matvec import Lines
from anygpu.lang.control import Variable, group_id, loop
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.computed import Place, Prologue, Reading
from anygpu.lang.values import Value, fold_lanes, literal, minimum, multiply_add

#: A core overlaps about this many chains of multiply-adds.
_CHAINS = 2


def _add_cell(reading: Reading, vectors: list[Pointer], totals: list[Variable]) -> None:
    """A scale that several registers share multiplies only their sum."""
    chains, width = max(_CHAINS // len(vectors), 1), totals[0].width
    for scale, block in itertools.groupby(enumerate(reading.factored()), lambda each: each[1].scale):
        sums: list[dict[int, Value]] = [{} for _ in vectors]
        for number, (entries, _) in block:
            for vector, own in zip(vectors, sums, strict=True):
                factors, chain = vector.load(number * width, width), number % chains
                own[chain] = multiply_add(entries, factors, own[chain]) if chain in own else entries * factors
        for total, own in zip(totals, sums, strict=True):
            part = functools.reduce(operator.add, own.values())
            total.set(total.get() + part if scale is None else multiply_add(part, scale, total.get()))


def dot_computed_lines(
    prologue: Prologue, line_count: Value, length: Value, share: Value, vectors: Lines, height: int, sums: Lines
) -> None:
    """sums[v][l] is vector v's dot product with line l. A pass over a line serves `height` vectors."""
    tables, start = prologue.tabulate(), group_id().to(share.dtype) * share
    for line in loop(start, minimum(start + share, line_count), name="line"):
        for first in loop(0, vectors.line_count, height, name="vector"):
            numbers = [minimum(first + each, vectors.line_count - 1) for each in range(height)]
            totals = [Variable(literal(0, sums.pointer.dtype, prologue.width), "total") for _ in numbers]
            for at in loop(0, length, prologue.period, unroll=1):
                reading = prologue.reading(Place(0, line, at), prologue.period, tables)
                _add_cell(reading, [vectors.line(number) + at for number in numbers], totals)
            for number, total in zip(numbers, totals, strict=True):
                sums.line(number)[line] = fold_lanes(total.get(), Value.__add__)

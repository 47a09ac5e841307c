"""A large matrix times a few vectors, on CPUs, where the time goes into reading the matrix once.

The matrix is a list of contiguous lines. A workgroup reads its share of them as a few long streams, which is what
prefetchers serve best. Lines may be read up to a vector beyond their end.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu.lang.arguments import Divisor
from anygpu.lang.control import Variable, group_id, loop, when
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, fold_lanes, lane_numbers, literal, minimum, multiply_add, where
from anygpu.lang.view import Span

STREAMS = 4
_PREFETCH_BYTES = 17 * 64


class Lines(NamedTuple):
    pointer: Pointer
    origin: Value
    stride: Value
    line_count: Value

    def line(self, number: Value) -> Pointer:
        return self.pointer + (self.origin + number * self.stride)


class Problem(NamedTuple):
    matrix: Lines
    #: The elements of one of its lines.
    length: Value
    #: The lines of one workgroup.
    share: Value
    vectors: Lines
    #: How many vectors a pass over some lines serves, and the lanes of a register.
    height: int
    width: int

    def passes(self, group: Value) -> Iterator[tuple[list[Value], list[Value]]]:
        """The numbers of the lines and the vectors to multiply next. The last vector repeats to fill a pass."""
        start = group * self.share
        stop = minimum(start + self.share, self.matrix.line_count)
        apart = (stop - start) // STREAMS
        for streams, first, last in ((STREAMS, start, start + apart), (1, start + STREAMS * apart, stop)):
            for line in loop(first, last, name="line"):
                for vector in loop(0, self.vectors.line_count, self.height, name="vector"):
                    numbers = [minimum(vector + each, self.vectors.line_count - 1) for each in range(self.height)]
                    yield [line + stream * apart for stream in range(streams)], numbers

    def read(self, line: Pointer, at: Value) -> Value:
        line.prefetch(at + _PREFETCH_BYTES // line.dtype.size)
        return line.load(at, self.width)


def dot_lines(problem: Problem, sums: Lines) -> None:
    """sums[v][l] is vector v's dot product with line l."""
    dot_share(problem, sums, group_id().to(problem.length.dtype))


def dot_share(problem: Problem, sums: Lines, part: Value) -> None:
    width, length = problem.width, problem.length
    whole = length & -width
    for lines, vectors in problem.passes(part):
        of_matrix, of_vectors = [problem.matrix.line(n) for n in lines], [problem.vectors.line(n) for n in vectors]
        totals = [[Variable(literal(0, sums.pointer.dtype, width), "total") for _ in lines] for _ in vectors]

        def include(at: Value, is_live: Value | bool) -> None:
            entries = [where(is_live, problem.read(line, at), 0) for line in of_matrix]  # noqa: B023
            for vector, row in zip(of_vectors, totals, strict=True):  # noqa: B023
                factor = where(is_live, vector.load(at, width), 0)
                for entry, total in zip(entries, row, strict=True):
                    total.set(multiply_add(entry, factor, total.get()))

        for at in loop(0, whole, width):
            include(at, True)
        with when(whole < length):
            include(whole, lane_numbers(width, length.dtype) < length - whole)
        for vector, row in zip(vectors, totals, strict=True):
            for line, total in zip(lines, row, strict=True):
                sums.line(vector)[line] = fold_lanes(total.get(), Value.__add__)


def sum_lines(problem: Problem, sums: Lines, pieces: Divisor, piece_length: Value) -> None:
    """sums[p · vectors + v] is the sum of share p's lines, each times its entry in vector v.

    Workgroups also divide the lines into pieces. Pieces and the lines of `sums` come in whole registers.
    """
    part, piece = (each.to(problem.length.dtype) for each in pieces.divide(group_id()))
    start = piece * piece_length
    sum_share(problem, sums, part, Span(start, minimum(start + piece_length, problem.length)))


def sum_share(problem: Problem, sums: Lines, part: Value, piece: Span) -> None:
    width, count, (start, stop) = problem.width, problem.vectors.line_count, piece
    for vector in loop(0, count, name="vector"):
        for at in loop(start, stop, width):
            sums.line(part * count + vector).store(at, literal(0, sums.pointer.dtype, width))
    for lines, vectors in problem.passes(part):
        of_matrix, of_sums = [problem.matrix.line(n) for n in lines], [sums.line(part * count + n) for n in vectors]
        factors = [[problem.vectors.line(vector)[line] for line in lines] for vector in vectors]
        for at in loop(start, stop, width):
            entries = [problem.read(line, at) for line in of_matrix]
            # All are read first, since a repeated vector writes the same sums twice.
            totals = [each.load(at, width) for each in of_sums]
            for target, total, row in zip(of_sums, totals, factors, strict=True):
                for entry, factor in zip(entries, row, strict=True):
                    total = multiply_add(entry, factor, total)
                target.store(at, total)

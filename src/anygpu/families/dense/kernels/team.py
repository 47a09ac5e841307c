"""How work is spread over a device, so that the algorithms need not know.

A team shares the rows of a column. On a GPU it is a workgroup, with a row for each work-item. On a CPU it is one
work-item, which takes rows in vectors and needs no barriers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running
from anygpu.families.dense.kernels.matrices import Matrices, Rows
from anygpu.lang.control import barrier, loop, thread_id, when
from anygpu.lang.dtypes import int32
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.values import Int, Value, as_value, fold_lanes, maximum, where

#: A reduction's first round leaves this many partial results of each value.
_PARTIALS = 16
#: At most this many bytes of each work-item go through local memory at once.
REDUCED_BYTES = 64

Candidate = tuple[Value, Value]
Combine = Callable[[Value, Value], Value]


def _better(first: Candidate, second: Candidate) -> Candidate:
    """The candidate of the larger size, and of equal ones that of the lower row."""
    wins = (second[0] > first[0]) | (second[0].equals(first[0]) & (second[1] < first[1]))
    return where(wins, second[0], first[0]), where(wins, second[1], first[1])


class Holding(NamedTuple):
    """A GPU's workgroup that keeps whole columns in registers, of which each work-item has some `rows`."""

    size: int
    rows: int
    columns: int

    def own_rows(self) -> list[Value]:
        return [thread_id() + turn * self.size for turn in range(self.rows)]


class Team(NamedTuple):
    size: int
    #: Elements in a vector.
    width: int
    #: Columns of up to this many rows can be staged in local memory. With none, the work stays where it lies.
    staged_rows: int = 0

    @property
    def member(self) -> Value:
        return thread_id() if self.size > 1 else as_value(0)

    def each(self, start: Int, stop: Int) -> Iterator[Value]:
        return loop(self.member + start, stop, self.size)

    def share(self, start: Int, stop: Int) -> Iterator[Rows]:
        """A loop over this member's rows. With vectors, its body is traced again for the ragged end."""
        if self.width == 1:
            yield from map(Rows, self.each(start, stop))
            return
        rest = maximum(as_value(stop) - start, 0) & (self.width - 1)
        for first in loop(start, stop - rest, self.width, unroll=1):
            yield Rows(first, self.width)
        with when(rest > 0):
            yield Rows(stop - rest, self.width, rest)

    def sync(self) -> None:
        if self.size > 1:
            barrier(orders_global=True)

    def leader(self) -> AbstractContextManager[None]:
        return when(self.size == 1 or self.member.equals(0))

    def sums(self, zero: Element, count: int) -> list[Running]:
        return [Running(zero, self.width) for _ in range(count)]

    def totals(self, sums: Sequence[Running]) -> list[Element]:
        """Adds up these sums over the whole team, and gives each member the totals. It is a `sync` too."""
        elements = [each.get() for each in sums]
        values = [fold_lanes(part, operator.add) for element in elements for part in element.parts]
        if self.size > 1:
            step = REDUCED_BYTES // values[0].dtype.size
            values = [total for at in range(0, len(values), step) for total in self._fold(values[at : at + step])]
        parts = len(elements[0].parts)
        return [Element(*values[at : at + parts]) for at in range(0, len(values), parts)]

    def fold(self, value: Value, combine: Combine) -> Value:
        """Combines all lanes of all members, and gives each member the result."""
        own = fold_lanes(value, combine)
        return own if self.size == 1 else self._fold([own], combine)[0]

    def _fold(self, values: Sequence[Value], combine: Combine = operator.add) -> list[Value]:
        dtype, count, member = values[0].dtype, len(values), self.member
        # The padding spreads different values' partial results over the banks.
        pitch = self.size + _PARTIALS
        given, totals = scratch("given", dtype, count * pitch), scratch("totals", dtype, count)

        def add(line: Pointer, places: range) -> Value:
            return functools.reduce(combine, (line[place] for place in places))

        for position, value in enumerate(values):
            given[member + position * pitch] = value
        self.sync()
        for task in self.each(0, count * _PARTIALS):
            line = given + (task // _PARTIALS * pitch + task % _PARTIALS)
            line[0] = add(line, range(0, self.size, _PARTIALS))
        self.sync()
        with when(member < count):
            totals[member] = add(given + member * pitch, range(_PARTIALS))
        self.sync()
        return [totals[position] for position in range(count)]

    def row_of_largest(self, size: Value, row: Value) -> Value:
        """The row with the largest size, where each lane of each member brings a candidate."""
        while (half := size.width // 2) > 0:
            size, row = _better((size[:half], row[:half]), (size[half:], row[half:]))
        if self.size == 1:
            return row
        sizes, rows, member = scratch("sizes", size.dtype, self.size), scratch("rows", int32, self.size), self.member
        sizes[member], rows[member] = size, row
        for takers, stop in ((_PARTIALS, self.size), (1, _PARTIALS)):
            self.sync()
            with when(member < takers):
                found = ((sizes[member + at], rows[member + at]) for at in range(0, stop, takers))
                sizes[member], rows[member] = functools.reduce(_better, found)
        self.sync()
        return rows[0]

    def copy(
        self,
        target: Matrices,
        source: Matrices,
        rows: Int,
        columns: Int,
        change: Callable[[Element, Value, Value], Element] = lambda element, row, column: element,
    ) -> None:
        # A GPU's work-item wants many loads in flight, and a CPU wants to follow memory.
        if self.size > 1:
            places = ((i, j) for i in self.share(0, rows) for j in loop(0, columns, unroll=8))
        else:
            places = ((i, j) for j in loop(0, columns) for i in self.share(0, rows))
        for i, j in places:
            target.store(i, j, change(source.load(i, j), i.numbers, j))

    @contextmanager
    def staging(self, matrix: Matrices, rows: Int, columns: Int, most_columns: int) -> Iterator[Matrices]:
        """The matrix in the fastest memory that holds it. The block must end with a `sync`."""
        if not self.staged_rows:
            yield matrix
            return
        staged = matrix.scratch("local", self.staged_rows, most_columns)
        self.copy(staged, matrix, rows, columns)
        self.sync()
        yield staged
        self.copy(matrix, staged, rows, columns)

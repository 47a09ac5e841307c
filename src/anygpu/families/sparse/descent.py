"""An iteration of conjugate gradients on a GPU in two launches, for one real right-hand side.

Each kernel leaves a partial sum for each workgroup, and every workgroup of the other adds those up for itself. The
product makes each element of the new direction where it needs it, so that it does not wait for a pass that stores them.

All memory starts as zeros, but for the residual. The first `descend` then only finds its norm.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running
from anygpu.families.dense.kernels.team import Team
from anygpu.families.sparse.statuses import BAD_MATRIX, BAD_PRECONDITIONER, CONVERGED, RUNNING
from anygpu.lang.control import Variable, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, call, literal, multiply_add, where

#: The rows of the vectors. Two take turns at being the direction.
SOLUTION, RESIDUAL, _IMAGE, _DIRECTION, _, VECTORS = range(6)
#: The numbers that `turn` leaves for the host and for `descend`, then those that `descend` leaves for `turn`.
STATUS, STEPS, SQUARES, _ALIGNMENT, _NEXT_STATUS, _NEXT_STEPS, _LAST_ALIGNMENT, _LENGTH, NUMBERS = range(9)
#: The rows of the partial sums.
_CURVATURES, _SQUARES, _ALIGNMENTS, SUMS = range(4)
#: A work-item's rows, and a row's entries, whose loads are in flight together.
ROWS, _BUNCH = 4, 8

Vector = Callable[[Value, Value | bool], Value]


class Banded(NamedTuple):
    """Row d of `values` holds each row's entry that lies `offsets[d]` beside the diagonal, or zero."""

    values: Pointer
    offsets: tuple[Value, ...]

    @property
    def rows_at_once(self) -> int:
        return 2 if len(self.offsets) <= _BUNCH else 1

    def times(self, vector: Vector, row: Value, size: Value) -> Value:
        terms = (
            self.values[size * band + row] * vector(call("clamp", row + offset, 0, size - 1), True)
            for band, offset in enumerate(self.offsets)
        )
        return functools.reduce(operator.add, terms)


class Compressed(NamedTuple):
    """Rows so short that a work-item takes a whole one."""

    values: Pointer
    starts: Pointer
    columns: Pointer

    @property
    def rows_at_once(self) -> int:
        return 1

    def times(self, vector: Vector, row: Value, size: Value) -> Value:
        total, stop = Variable(literal(0, self.values.dtype), "sum"), self.starts[row + 1]
        for first in loop(self.starts[row], stop, _BUNCH, name="entry", unroll=1):
            entries = [(first + step, first + step < stop) for step in range(_BUNCH)]
            found = [[each.load(at, valid=exists) for at, exists in entries] for each in (self.values, self.columns)]
            terms = [value * vector(column, exists) for value, column, (_, exists) in zip(*found, entries, strict=True)]
            total.set(functools.reduce(operator.add, terms, total.get()))
        return total.get()


class Iteration(NamedTuple):
    vectors: Pointer
    #: The numbers, and after them the partial sums.
    state: Pointer
    #: The factors of a diagonal preconditioner.
    scaling: Pointer | None
    size: Value
    groups: Value

    def vector(self, number: Int) -> Pointer:
        return self.vectors + as_value(number).to(int64) * self.size.to(int64)

    def preconditioned(self, residual: Value, row: Value, exists: Value | bool = True) -> Value:
        return residual if self.scaling is None else self.scaling.load(row, valid=exists) * residual

    def own_rows(self, count: int, is_due: Value) -> Iterator[list[tuple[Value, Value]]]:
        """A loop over `count` rows at a time, each with whether it exists. The first stands in for the others."""
        start, stop = group_id() * (count * group_size()) + thread_id(), where(is_due, self.size, 0)
        for first in loop(start, stop, self.groups * (count * group_size()), name="row", unroll=1):
            rows = [first + turn * group_size() for turn in range(count)]
            yield [(where(row < stop, row, first), row < stop) for row in rows]

    def sums(self, count: int) -> list[Running]:
        return [Running(Element(literal(0, self.state.dtype))) for _ in range(count)]

    def totals(self, *rows: int) -> list[Value]:
        team, sums = Team(group_size(), 1), self.sums(len(rows))
        for group in team.each(0, self.groups):
            for row, total in zip(rows, sums, strict=True):
                total.set(total.get() + Element(self.state[NUMBERS + row * self.groups + group]))
        return [total.real for total in team.totals(sums)]

    def leave(self, sums: dict[int, Running], numbers: dict[int, Value], is_due: Value) -> None:
        totals = Team(group_size(), 1).totals(list(sums.values()))
        with when(thread_id().equals(0) & is_due):
            for row, total in zip(sums, totals, strict=True):
                self.state[NUMBERS + row * self.groups + group_id()] = total.real
        with when((thread_id() | group_id()).equals(0)):
            for place, number in numbers.items():
                self.state[place] = number.to(self.state.dtype)


def _is_positive(number: Value) -> Value:
    return (number > 0) & (number < float("inf"))


def _add_product(total: Running, factors: Sequence[Value]) -> None:
    total.add_product(*map(Element, factors))


def descend(own: Iteration) -> None:
    """Finds the step along the direction, and the residual after it."""
    status, steps, alignment = own.state[STATUS].to(int32), own.state[STEPS], own.state[_ALIGNMENT]
    residuals, images, length = own.vector(RESIDUAL), own.vector(_IMAGE), alignment / own.totals(_CURVATURES)[0]
    is_new, moves = status.equals(0) & steps.equals(0), status.equals(RUNNING) & _is_positive(length)
    length, (squares, alignments) = where(moves, length, 0), own.sums(2)
    for rows in own.own_rows(ROWS, is_new | moves):
        found = [multiply_add(-length, images[row], residuals[row]) for row, _ in rows]
        scaled = [own.preconditioned(residual, row) for residual, (row, _) in zip(found, rows, strict=True)]
        for (row, exists), residual, z in zip(rows, found, scaled, strict=True):
            with when(exists):
                residuals[row] = residual
                _add_product(squares, (residual, residual))
                _add_product(alignments, (residual, z))
    status = where(is_new | moves, RUNNING, where(status.equals(RUNNING), BAD_MATRIX, status))
    steps += moves.to(steps.dtype)
    numbers = {_NEXT_STATUS: status, _NEXT_STEPS: steps, _LAST_ALIGNMENT: alignment, _LENGTH: length}
    own.leave({_SQUARES: squares, _ALIGNMENTS: alignments}, numbers, is_new | moves)


def turn(own: Iteration, matrix: Banded | Compressed, limit: Value) -> None:
    """Takes that step, and finds the next direction and its image, unless the squares are within the `limit`."""
    status, steps, last = own.state[_NEXT_STATUS].to(int32), own.state[_NEXT_STEPS], own.state[_LAST_ALIGNMENT]
    length, parity, is_due = own.state[_LENGTH], steps.to(int32) & 1, status.equals(RUNNING)
    squares, alignment = own.totals(_SQUARES, _ALIGNMENTS)
    weight, length = where(steps > 0, alignment / last, 0), where(squares < float("inf"), length, 0)
    solutions, residuals, images = map(own.vector, (SOLUTION, RESIDUAL, _IMAGE))
    old, new, (curvatures,) = own.vector(_DIRECTION + parity), own.vector(_DIRECTION + 1 - parity), own.sums(1)

    def direction(row: Value, exists: Value | bool) -> Value:
        z = own.preconditioned(residuals.load(row, valid=exists), row, exists)
        return multiply_add(weight, old.load(row, valid=exists), z)

    for rows in own.own_rows(matrix.rows_at_once, is_due):
        found = [
            (
                multiply_add(length, old[row], solutions[row]),
                direction(row, True),
                matrix.times(direction, row, own.size),
            )
            for row, _ in rows
        ]
        for (row, exists), (solution, element, image) in zip(rows, found, strict=True):
            with when(exists):
                solutions[row], new[row], images[row] = solution, element, image
                _add_product(curvatures, (element, image))
    failure = BAD_MATRIX if own.scaling is None else BAD_PRECONDITIONER
    verdict = where(squares <= limit, CONVERGED, where(_is_positive(alignment), RUNNING, failure))
    numbers = {STATUS: where(is_due, verdict, status), STEPS: steps, SQUARES: squares, _ALIGNMENT: alignment}
    own.leave({_CURVATURES: curvatures}, numbers, is_due)

"""Forward substitution with a small lower triangle, and the Cholesky factor of a small block.

An upper triangle is a lower one with negative steps. The diagonal comes apart from the triangle, so that a block of
Householder reflectors can pass their factors in its place.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running
from anygpu.families.dense.kernels.matrices import Matrices, Rows
from anygpu.families.dense.kernels.team import Team
from anygpu.families.dense.kernels.transfer import move_tile
from anygpu.lang.arguments import Divisor
from anygpu.lang.control import Variable, barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.values import Value, as_value, call, minimum, where

#: On a GPU, this many work-items share the rows of one right-hand side.
SIDE_LANES = 16
#: A CPU keeps this many vector registers of right-hand sides.
REGISTERS = 8
#: The columns of a triangle whose loads a GPU's work-item has in flight together.
_BUNCH = 4


class Diagonal(enum.IntEnum):
    IS_ONE = 0
    DIVIDES = 1
    MULTIPLIES = 2


class System(NamedTuple):
    triangle: Matrices
    diagonal: Matrices
    role: Value
    #: The right-hand sides, which become the solutions.
    sides: Matrices
    size: Value
    side_count: Value
    #: A matrix's right-hand sides are cut into `shares`, each of `share` columns, for as many workgroups.
    shares: Divisor
    share: Value

    def own_share(self) -> System:
        batch, part = self.shares.divide(group_id())
        return self._replace(
            triangle=self.triangle.of(batch),
            diagonal=self.diagonal.of(batch),
            sides=self.sides.of(batch).at(0, part * self.share),
            side_count=minimum(self.share, self.side_count - part * self.share),
        )

    def diagonal_at(self, row: Value) -> Element:
        return self.diagonal.load(row).unless(self.role.equals(int(Diagonal.IS_ONE)), 1)

    def finish(self, remainder: Running, diagonal: Element) -> Element:
        with when(self.role.equals(int(Diagonal.DIVIDES))):
            remainder.set(remainder.get() / diagonal)
        with when(self.role.equals(int(Diagonal.MULTIPLIES))):
            remainder.set(remainder.get() * diagonal)
        return remainder.get()


def _stage_triangle(own: System, most_rows: int, side: Value, lane: Value) -> Matrices:
    """A copy in local memory, with the diagonal in its place, and the identity beyond the system's size."""
    triangle, sides = own.sides.scratch("local", most_rows, most_rows), group_size() // SIDE_LANES
    bunch = min(_BUNCH * sides, most_rows)
    for first in loop(side, most_rows, bunch, name="first", unroll=1):
        places = [(lane + i, first + j) for j in range(0, bunch, sides) for i in range(0, most_rows, SIDE_LANES)]
        found = [own.triangle.load(i, j, (j < i) & (i < own.size)) for i, j in places]
        for (i, j), element in zip(places, found, strict=True):
            with when(i.differs(j)):
                triangle.store(i, j, element)
    row = thread_id()
    with when(row < most_rows):
        triangle.store(row, row, own.diagonal_at(minimum(row, own.size - 1)).unless(row >= own.size, 1))
    return triangle


def substitute_in_local_memory(system: System, most_rows: int) -> None:
    """Each work-item holds a few neighbouring rows of one side. It solves those in its turn, for the later ones."""
    own, held = system.own_share(), most_rows // SIDE_LANES
    side, lane = thread_id() // SIDE_LANES, thread_id() % SIDE_LANES
    top = lane * held
    exists = [(top + i < own.size) & (side < own.side_count) for i in range(held)]
    x = [Running(own.sides.load(top + i, side, exists[i])) for i in range(held)]
    triangle = _stage_triangle(own, most_rows, side, lane)
    solved = own.sides.scratch("local", most_rows + SIDE_LANES, group_size() // SIDE_LANES).at(0, side)
    barrier()
    for first in loop(0, own.size, held, name="first", unroll=1, never_empty=True):
        block = [triangle.load_run(top, first + k, held) for k in range(held)]
        with when(top.equals(first)):
            for k, column in enumerate(block):
                known = own.finish(x[k], column[k])
                for i in range(k + 1, held):
                    x[i].set(x[i].get().minus_product(column[i], known))
            solved.store_run(top, 0, [each.get() for each in x])
        barrier()
        with when(top > first):
            for column, known in zip(block, solved.load_run(first, 0, held), strict=True):
                for each, factor in zip(x, column, strict=True):
                    each.set(each.get().minus_product(factor, known))
    for i, each in enumerate(x):
        with when(exists[i]):
            own.sides.store(top + i, side, each.get())


def substitute_in_registers(system: System, most_rows: int, team: Team) -> None:
    own = system.own_share()
    size, vectors = own.size, REGISTERS // own.sides.parts
    lanes = [Rows(as_value(vector * team.width), team.width) for vector in range(vectors)]
    rows = own.sides.scratch("private", most_rows, most_rows)
    x = own.sides.scratch("private", vectors * team.width, most_rows)
    for k in loop(0, size, name="k"):
        rows.store(k, k, own.diagonal_at(k))
        for i in loop(k + 1, size, unroll=1):
            rows.store(k, i, own.triangle.load(i, k))
    for first in loop(0, own.side_count, vectors * team.width, name="side"):
        sides, count = own.sides.at(0, first), minimum(own.side_count - first, vectors * team.width)
        move_tile(team, x, sides.T, count, size, inward=True)
        for i in loop(0, size):
            remainders = [Running(x.load(lane, i)) for lane in lanes]
            for k in loop(0, i, name="k", unroll=1):
                factor = -rows.load(k, i)
                for lane, remainder in zip(lanes, remainders, strict=True):
                    remainder.add_product(factor, x.load(lane, k))
            for lane, remainder in zip(lanes, remainders, strict=True):
                x.store(lane, i, own.finish(remainder, rows.load(i, i)))
        move_tile(team, x, sides.T, count, size, inward=False)


def cholesky_block(
    team: Team, most_rows: int, a: Matrices, info: Matrices, first: Value, size: Value, spoiled_rows: Value
) -> None:
    """Factor the diagonal block that starts at `first`, and clear it above the diagonal, with `spoiled_rows` more."""
    block, failure = a.of(group_id()).at(first, first), Variable(0, "failure")
    with team.staging(block, size, size, most_rows) as work:
        for j in loop(0, size, name="j", never_empty=True):
            for i in team.share(j, size):
                remainder = Running(work.load(i, j))
                for k in loop(0, j, name="k", unroll=4):
                    remainder.add_product(work.load(i, k), -work.load(j, k).conjugate())
                work.store(i, j, remainder.get())
            team.sync()
            square = work.load(j, j).real
            failure.set(where(failure.get().equals(0) & ~(square > 0), first + j + 1, failure.get()))
            root = call("sqrt", square)
            team.sync()
            for i in team.share(j, size):
                work.store(i, j, (work.load(i, j) / root).unless(i.numbers.equals(j), root))
            team.sync()
    team.sync()
    for j in loop(0, size, name="j"):
        for i in team.share(-spoiled_rows, j):
            block.store(i, j, a.zero)
    with team.leader():
        report = info.of(group_id())
        with when(first.equals(0) | report.get(0).equals(0)):
            report.put(0, 0, failure.get())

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


def substitute_in_local_memory(system: System, most_rows: int) -> None:
    own = system.own_share()
    size, side, lane = own.size, thread_id() // SIDE_LANES, thread_id() % SIDE_LANES
    sides = group_size() // SIDE_LANES
    triangle = own.sides.scratch("local", most_rows + 1, most_rows)
    x = own.sides.scratch("local", most_rows + SIDE_LANES, sides).at(0, side)
    for i in loop(lane, size, SIDE_LANES):
        x.store(i, 0, own.sides.load(i, minimum(side, own.side_count - 1)))
        for j in loop(side, i, sides):
            triangle.store(i, j, own.triangle.load(i, j))
        with when(side.equals(0)):
            triangle.store(i, i, own.diagonal_at(i))
    barrier(orders_global=True)
    for k in loop(0, size, name="k", never_empty=True):
        solved = own.finish(Running(x.load(k)), triangle.load(k, k))
        for i in loop(k + 1 + lane, size, SIDE_LANES):
            x.store(i, 0, x.load(i).minus_product(triangle.load(i, k), solved))
        with when(lane.equals(0) & (side < own.side_count)):
            own.sides.store(k, side, solved)
        barrier()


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

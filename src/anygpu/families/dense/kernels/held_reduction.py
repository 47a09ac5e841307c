"""The tridiagonal reduction on a GPU, with a step's head and sweep in one.

Each workgroup makes the reflector for itself, and holds a few whole columns in registers. So a step waits for memory
once, and for nothing but the step before.
"""

from __future__ import annotations

from anygpu.families.dense.kernels.elements import Element, Running
from anygpu.families.dense.kernels.householder import Reflector
from anygpu.families.dense.kernels.reduction import Tridiagonal
from anygpu.families.dense.kernels.team import Holding, Team
from anygpu.families.dense.kernels.turns import Turns
from anygpu.lang.arguments import Divisor
from anygpu.lang.control import group_id, thread_id, when
from anygpu.lang.values import Value, where


def _step(holding: Holding, reduction: Tridiagonal, j: Value, part: Value) -> None:
    """Applies reflector j and makes the next. The columns of `work` take turns at holding a · v."""
    together, a, (v, taus), diagonal, couplings, work, size = reduction
    team, tau, rows = Team(holding.size, 1), taus.load(j), [j + row for row in holding.own_rows()]
    columns = [j, *(j + 1 + part * together + offset for offset in range(together))]
    down, across = ([(v.load(i, j, i < size), work.load(i, j & 1, i < size)) for i in each] for each in (rows, columns))
    # Column j, which this step does not write, stands in for any beyond the matrix.
    old = [[a.load(i, where(column < size, column, j), i < size) for i in rows] for column in columns]
    overlap = Running(a.zero)
    for own_v, product in down:
        overlap.add_product(own_v.conjugate(), product)
    correction = team.totals([overlap])[0].real * tau.squared_magnitude() * 0.5
    down, across = ([(own_v, tau * p - own_v * correction) for own_v, p in each] for each in (down, across))
    source, *later = (
        [
            element.minus_product(own_v, by_w.conjugate()).minus_product(w, by_v.conjugate())
            for element, (own_v, w) in zip(line, down, strict=True)
        ]
        for line, (by_v, by_w) in zip(old, across, strict=True)
    )
    for column, line in zip(columns[1:], later, strict=True):
        for i, element in zip(rows, line, strict=True):
            with when((i < size) & (column < size)):
                a.store(i, column, element)
    # The products with the reflector's tail are taken before that is scaled, along with its norm.
    holds_head, tail = thread_id().equals(1), [source[0].unless(thread_id() < 2, 0), *source[1:]]
    sums = team.sums(a.zero, 1 + together)
    for total, line in zip(sums, (tail, *later), strict=True):
        for element, factor in zip(line, tail, strict=True):
            total.add_product(element.conjugate(), factor)
    head, squares, *products = team.totals([Running(source[0].unless(~holds_head, 0)), *sums])
    reflector = Reflector.of(head, squares.real)
    for column, line, product in zip(columns[1:], later, products, strict=True):
        with when(holds_head & (column < size)):
            work.store(column, ~j & 1, line[0].conjugate().plus_product(reflector.scale, product))
    with when(part.equals(0)):
        for i, element in zip(rows, tail, strict=True):
            with when((j < i) & (i < size)):
                v.store(i, j + 1, (element * reflector.scale).unless(i.equals(j + 1), 1))
        with team.leader():
            diagonal.put(j, 0, source[0].real)
            with when(j + 1 < size):
                taus.store(j + 1, 0, reflector.tau)
                couplings.store(j + 1, 0, Element(reflector.beta))


def tridiagonal_step(holding: Holding, reduction: Tridiagonal, j: Value, parts: Divisor) -> None:
    batch, part = parts.divide(group_id())
    _step(holding, reduction.of(batch), j, part)


def tridiagonal_steps(
    holding: Holding, reduction: Tridiagonal, first: Value, parts: Divisor, turns: Turns, groups: Divisor
) -> None:
    with turns.own_turn(groups) as (step, group):
        batch, part = parts.divide(group)
        _step(holding, reduction.of(batch), first + step, part)

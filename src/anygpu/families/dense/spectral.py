"""The stages of eigh and svd: reduction by reflectors, and the eigenproblem of a tridiagonal matrix."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from anygpu.compiler.index import ceil_div
from anygpu.families.dense.block_products import multiply
from anygpu.families.dense.builder import STEP, Builder, Matrix
from anygpu.families.dense.kernels import jacobi, reduction, secular, sturm
from anygpu.families.dense.kernels.held_reduction import tridiagonal_step, tridiagonal_steps
from anygpu.families.dense.kernels.reduction import Bidiagonal, Reduction, Reflectors, Tridiagonal
from anygpu.families.dense.kernels.team import Holding
from anygpu.families.dense.kernels.turns import COUNTERS, Turns, clear_counters
from anygpu.lang.arguments import Divisor, Parameter
from anygpu.lang.dtypes import int32


def _reduce(builder: Builder, method: Reduction, a: Matrix, writes: list[Matrix]) -> int:
    sizes, step = builder.sizes, Parameter(STEP)
    parts = sizes.sweeps(a.batch, a.rows)
    if not sizes.on_gpu and parts == 1:
        builder.launch(reduction.whole_reduction, sizes.lone, method, groups=a.batch, size=1, writes=writes)
        return 1
    team = sizes.team(a.rows)
    builder.launch(reduction.reduction_head, team, method, step, groups=a.batch, size=team.size, writes=writes)
    team, groups = sizes.team(a.rows // 4), a.batch * parts
    arguments = team, method, step, Divisor.of(parts)
    builder.launch(reduction.reduction_sweep, *arguments, groups=groups, size=team.size, writes=writes)
    if sizes.on_gpu and isinstance(method, Bidiagonal):
        shape = a.batch, sizes.slices(a.batch, a.rows), a.rows
        builder.for_each(shape, a.rows, reduction.sum_rows, method, step, writes=writes)
    return a.rows


def _reduce_in_registers(
    builder: Builder, holding: Holding, method: Tridiagonal, a: Matrix, writes: list[Matrix]
) -> None:
    steps = builder.sizes.steps_in_turn(a.batch * ceil_div(a.rows, holding.columns))
    counters, launch = builder.empty(1, COUNTERS, a.rows, int32), functools.partial(builder.launch, size=holding.size)
    if steps > 1:
        builder.for_each([a.rows], 1, clear_counters, counters, writes=[counters])
    for first in range(0, a.rows, steps):
        parts = max(ceil_div(a.rows - first - 1, holding.columns), 1)
        arguments, groups = (holding, method, Parameter(first), Divisor.of(parts)), a.batch * parts
        if steps == 1:
            launch(tridiagonal_step, *arguments, groups=groups, writes=writes)
        else:
            own = counters[:, first : first + steps]
            turns = Turns(own.by_columns(), builder.sizes.capabilities.emulated), Divisor.of(groups)
            launch(tridiagonal_steps, *arguments, *turns, groups=groups * own.columns, writes=[*writes, own])


def tridiagonalise(
    builder: Builder, a: Matrix, v: Matrix, tau: Matrix, diagonal: Matrix, couplings: Matrix, work: Matrix
) -> int:
    """Reduces to a = Q · T · Qᴴ, and says how often its launches must run. See `Tridiagonal`."""
    reflectors, others = Reflectors(v.by_columns(), tau.by_columns()), (diagonal, couplings, work)
    arguments: tuple[Any, ...] = a.by_columns(), reflectors, *(each.by_columns() for each in others), Parameter(a.rows)
    if holding := builder.sizes.held_reduction(a.rows):
        _reduce_in_registers(builder, holding, Tridiagonal(holding.columns, *arguments), a, [a, v, tau, *others])
        return 1
    return _reduce(builder, Tridiagonal(builder.sizes.swept, *arguments), a, [a, v, tau, *others])


def bidiagonalise(
    builder: Builder,
    a: Matrix,
    u: Matrix,
    left_tau: Matrix,
    v: Matrix,
    right_tau: Matrix,
    couplings: Matrix,
    work: Matrix,
) -> int:
    """Reduces to a = Q · B · Pᴴ, and says how often its launches must run. See `Bidiagonal`."""
    left, right = (Reflectors(each.by_columns(), tau.by_columns()) for each, tau in ((u, left_tau), (v, right_tau)))
    numbers = Parameter(a.rows), Parameter(builder.sizes.slices(a.batch, a.rows))
    matrices = a.by_columns(), left, right, couplings.by_columns(), work.by_columns()
    method = Bidiagonal(builder.sizes.swept, *matrices, *numbers)
    return _reduce(builder, method, a, [a, u, left_tau, v, right_tau, couplings, work])


def rotate_to_diagonal(builder: Builder, a: Matrix, vectors: Matrix, values: Matrix, hermitian: bool) -> None:
    written = a, vectors, values
    builder.for_each([a.batch], 256 * a.rows**2, jacobi.jacobi, hermitian, *written, Parameter(a.rows), writes=written)


def tridiagonal_values(builder: Builder, diagonal: Matrix, couplings: Matrix, values: Matrix) -> None:
    """As many of the largest eigenvalues as `values` holds, in ascending order."""
    # A CPU hides the latency of its divisions behind a second register.
    width = 1 if builder.sizes.on_gpu else min(2 * builder.sizes.lone.width, 16)
    size, shape = diagonal.rows, (values.batch, -(-values.rows // width))
    arguments = width, values, diagonal, couplings, Parameter(size), Parameter(size - values.rows)
    builder.for_each(shape, 1024 * size, sturm.bisect_values, *arguments, writes=[values])


def tridiagonal_vectors(builder: Builder, diagonal: Matrix, couplings: Matrix, values: Matrix, vectors: Matrix) -> None:
    """All eigenvalues in ascending order, and as many of the last eigenvectors as `vectors` holds."""
    batch, size, sizes = values.batch, values.rows, builder.sizes
    numbers, integers = builder.empty(batch, size, secular.NUMBERS), builder.empty(batch, size, secular.INTEGERS, int32)
    q, each_slot = builder.empty(batch, size, 1), (batch, size)
    builder.for_each(each_slot, 8, secular.tear, values, q, diagonal, couplings, Parameter(size), writes=[values, q])
    for depth in reversed(range(max(size - 1, 1).bit_length())):
        state = numbers.by_columns(), integers.by_columns()
        widest = -(-size >> depth)
        team = sizes.merging_team(batch * size, widest)
        lone = secular.Level(sizes.lone, *state, Parameter(size), Parameter(depth))
        level = lone._replace(team=team)
        by_teams = functools.partial(builder.for_each, team_size=team.size)
        merged = builder.empty(batch, size, widest) if depth else vectors
        # Where a GPU's work-items make a column each, neighbours make neighbouring columns.
        by_rows = sizes.on_gpu and team.size == 1
        u = builder.empty(batch, merged.columns, size).T if by_rows else builder.empty(batch, size, merged.columns)
        skipped = Parameter(widest - merged.columns)
        halves = secular.Halves(*(each.by_columns() for each in (values, q, couplings)))
        arguments: tuple[Any, ...] = lone, halves
        # A GPU's work-item would take longer to sort a wide merge than another launch does.
        is_sorted, written = team.size > 1, [numbers, integers]
        if is_sorted:
            builder.for_each(each_slot, 64, secular.sort_poles, *arguments, writes=written)
        builder.for_each((batch, 1 << depth), 256 * widest, secular.deflate, *arguments, is_sorted, writes=written)
        by_teams(each_slot, 32 * widest + 1024, secular.find_roots, level, writes=[numbers])
        by_teams(each_slot, 16 * widest, secular.find_exact_weights, level, writes=[numbers])
        arguments = level, values, u.strided(), skipped
        by_teams(each_slot, 64 * widest, secular.form_vectors, *arguments, writes=[values, u])
        if widest <= (256 if sizes.on_gpu else 32):
            arguments = lone, merged, q, u.strided(), skipped
            builder.for_each(merged.T.shape, 16 * widest, secular.multiply_halves, *arguments, writes=[merged])
        else:
            bounds = [half * size >> depth + 1 for half in range((2 << depth) + 1)]
            for half, (start, stop) in enumerate(itertools.pairwise(bounds)):
                columns = slice(bounds[(half | 1) + 1] - bounds[half & ~1])
                multiply(builder, merged[start:stop, columns], q[start:stop, : stop - start], u[start:stop, columns])
        q = merged

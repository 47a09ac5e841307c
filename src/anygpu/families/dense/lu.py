"""LU with partial pivoting, and what solves with it."""

from __future__ import annotations

import itertools

from anygpu.compiler.index import ceil_div
from anygpu.families.dense.block_products import subtract_product
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.dense.kernels.elimination import EliminationPanel, Pivoting, exchange_rows
from anygpu.families.dense.kernels.held_strips import MOVES, Strip, eliminate_strip, moved_columns
from anygpu.families.dense.kernels.team import Holding
from anygpu.families.dense.kernels.triangular import Diagonal
from anygpu.families.dense.panels import add_panel
from anygpu.families.dense.settings import WIDEST_HELD
from anygpu.families.dense.triangular import halved, solve_triangular
from anygpu.lang.arguments import Divisor, Parameter
from anygpu.lang.dtypes import int32


def permute(
    builder: Builder, a: Matrix, pivots: Matrix, start: int = 0, stop: int | None = None, undo: bool = False
) -> None:
    """Exchange rows as those pivots say, or in the opposite order."""
    stop = pivots.rows if stop is None else stop
    numbers = map(Parameter, (stop - 1 if undo else start, stop - start, -1 if undo else 1))
    arguments = a.strided(), pivots, *numbers
    builder.for_each((a.batch, a.columns), 16 * (stop - start), exchange_rows, *arguments, writes=[a])


def _factor_held_panel(
    builder: Builder, holding: Holding, a: Matrix, pivots: Matrix, info: Matrix, start: int, stop: int
) -> None:
    """Factors the columns from `start` to `stop`, and exchanges the rows of all the others."""
    written = a, pivots, builder.empty(a.batch, stop + WIDEST_HELD, MOVES, int32), info
    for earlier, first in itertools.pairwise([start, *range(start, stop, holding.columns), stop]):
        others = a.columns - (stop - earlier) if first > earlier else 0
        groups = ceil_div(stop - first, holding.columns) + ceil_div(others, moved_columns(holding))
        numbers = map(Parameter, (a.rows, a.columns, earlier, first, stop))
        strip = Strip(*(each.by_columns() for each in written), *numbers, Divisor.of(a.batch))  # type: ignore[arg-type, call-arg]
        builder.launch(eliminate_strip, holding, strip, groups=a.batch * groups, size=holding.size, writes=written)


def lu_factor(builder: Builder, a: Matrix, pivots: Matrix, info: Matrix, pivoting: Pivoting) -> None:
    sizes, steps = builder.sizes, min(a.rows, a.columns)
    width = sizes.panel(a.batch, a.rows)

    def exchange(start: int, stop: int, columns: slice) -> None:
        if pivoting == "rows":
            permute(builder, a[:, columns], pivots, start, stop)

    def update(start: int, stop: int, end: int) -> None:
        """Applies the factored columns from `start` to `stop` to the later ones up to `end`, whose rows have moved."""
        done, later = slice(start, stop), slice(stop, end)
        solve_triangular(builder, a[done, done], a[done, later], upper=False, role=Diagonal.IS_ONE)
        subtract_product(builder, a[stop:, later], a[stop:, done], a[done, later])

    def factor(start: int, stop: int) -> None:
        if stop - start <= width:
            panel, matrices = a[start:, start:stop], (each.by_columns() for each in (a, pivots, info))
            numbers = map(Parameter, (start, panel.rows, panel.columns))
            method = EliminationPanel(sizes.strip, sizes.together(a.batch), pivoting, *matrices, *numbers)  # type: ignore[arg-type]
            add_panel(builder, method, panel, [a, pivots, info])
            return
        middle = start + halved(stop - start, width)
        factor(start, middle)
        exchange(start, middle, slice(middle, stop))
        update(start, middle, stop)
        factor(middle, stop)
        exchange(middle, stop, slice(start, middle))

    start = 0
    while start < steps:
        if pivoting == "rows" and (holding := sizes.holding(a.rows - start)):
            stop = min(start + sizes.held_panel(a.batch, holding), steps)
            _factor_held_panel(builder, holding, a, pivots, info, start, stop)
        else:
            # Halving throughout gives the largest products, but a GPU's work-item would exchange long runs alone.
            stop = min(start + sizes.block, steps) if sizes.on_gpu else steps
            factor(start, stop)
            exchange(start, stop, slice(start))
            exchange(start, stop, slice(stop, None))
        update(start, stop, a.columns)
        start = stop


def lu_solve(
    builder: Builder, factors: Matrix, pivots: Matrix, sides: Matrix, transposed: bool, conjugated: bool
) -> None:
    """Replace `sides` by the solutions for the factored matrix, which may be transposed and conjugated."""
    factors = factors.conjugate() if conjugated else factors
    if transposed:
        solve_triangular(builder, factors.T, sides, upper=False)
        solve_triangular(builder, factors.T, sides, upper=True, role=Diagonal.IS_ONE)
        permute(builder, sides, pivots, undo=True)
    else:
        permute(builder, sides, pivots)
        solve_triangular(builder, factors, sides, upper=False, role=Diagonal.IS_ONE)
        solve_triangular(builder, factors, sides, upper=True)

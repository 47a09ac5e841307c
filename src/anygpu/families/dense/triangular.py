"""Triangular systems, halved until one kernel can take a block, and the Cholesky factor."""

from __future__ import annotations

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import group_size
from anygpu.families.dense.block_products import subtract_product
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.dense.copies import copy
from anygpu.families.dense.kernels import triangular
from anygpu.families.dense.kernels.cholesky import TileColumn, Tiling, cholesky_tiles, place_diagonal_tiles
from anygpu.families.dense.kernels.team import Team
from anygpu.families.dense.kernels.triangular import REGISTERS, SIDE_LANES, Diagonal, System
from anygpu.families.dense.settings import CPU_GRAIN
from anygpu.lang.arguments import Divisor, Parameter


def halved(size: int, unit: int) -> int:
    """About half, in whole units."""
    return -(-size // (2 * unit)) * unit


def _substitute(builder: Builder, triangle: Matrix, diagonal: Matrix, role: Diagonal, sides: Matrix) -> None:
    sizes = builder.sizes
    if sizes.on_gpu:
        share = group_size(sizes.capabilities) // SIDE_LANES
    else:
        lanes, busy = REGISTERS // sizes.parts * sizes.lone.width, sizes.capabilities.compute_units
        wanted = min(-(-busy // sides.batch), 1 + sides.rows**2 * sides.columns // (16 * CPU_GRAIN))
        share = -(-sides.columns // (wanted * lanes)) * lanes
    shares = -(-sides.columns // share)
    matrices = triangle.strided(), diagonal.strided(), Parameter(int(role)), sides.strided()
    system = System(*matrices, Parameter(sides.rows), Parameter(sides.columns), Divisor.of(shares), Parameter(share))
    groups = sides.batch * shares
    if sizes.on_gpu:
        kernel = triangular.substitute_in_local_memory
        builder.launch(kernel, system, sizes.triangle, groups=groups, size=share * SIDE_LANES, writes=[sides])
    else:
        arguments = system, sizes.triangle, sizes.lone
        builder.launch(triangular.substitute_in_registers, *arguments, groups=groups, size=1, writes=[sides])


def solve_triangular(
    builder: Builder,
    triangle: Matrix,
    sides: Matrix,
    upper: bool,
    role: Diagonal = Diagonal.DIVIDES,
    diagonal: Matrix | None = None,
) -> None:
    """Replace `sides` by the solutions. Only the triangle is read, and its diagonal may come from elsewhere."""
    if sides.is_empty:
        return
    diagonal = diagonal or triangle.diagonal()
    if triangle.rows <= builder.sizes.triangle:
        order = slice(None, None, -1 if upper else 1)
        _substitute(builder, triangle[order, order], diagonal[order], role, sides[order])
        return
    middle = halved(triangle.rows, builder.sizes.triangle)
    early, late = (slice(middle), slice(middle, None))[:: -1 if upper else 1]
    solve_triangular(builder, triangle[early, early], sides[early], upper, role, diagonal[early])
    subtract_product(builder, sides[late], triangle[late, early], sides[early])
    solve_triangular(builder, triangle[late, late], sides[late], upper, role, diagonal[late])


def _factor_tile_column(
    builder: Builder, tiling: Tiling, a: Matrix, diagonal: Matrix, info: Matrix, above: int, pending: int
) -> None:
    down, across = (ceil_div(each, tiling.side) for each in (a.rows, a.columns))
    factoring, run = max(down - 1, 1), down - across // 2 + 1
    groups = factoring + (across // 2 * run if pending else 0)
    shape, others = map(Parameter, (a.rows, a.columns, pending)), (diagonal.by_columns(), info.by_columns())
    numbering = Parameter(above), Divisor.of(a.batch), Parameter(factoring), Divisor.of(run)
    job = TileColumn(a.by_columns(), *shape, *others, *numbering)  # type: ignore[arg-type, call-arg]
    written = [a, diagonal, info]
    builder.launch(cholesky_tiles, tiling, job, groups=a.batch * groups, size=tiling.lanes**2, writes=written)


def _cholesky_in_tiles(builder: Builder, tiling: Tiling, a: Matrix, info: Matrix) -> None:
    side, block = tiling.side, builder.sizes.tiled_columns(a.batch, a.rows)
    # The last two columns of tiles have one workgroup each to factor them, which can store in place.
    aside = builder.empty(a.batch, max(ceil_div(a.rows, side) - 2, 0) * side, side)
    for start in range(0, a.rows, block):
        own = slice(start, start + block)
        if start:
            subtract_product(builder, a[start:, own], a[start:, :start], a[own, :start].H)
            copy(builder, a[own, own], a[own, own], "lower")
        for first in range(a.rows)[own][::side]:
            rest = a[first:, first : own.stop]
            diagonal = aside[first:] if first < aside.rows else rest
            _factor_tile_column(builder, tiling, rest, diagonal, info, first, pending=side * (first > start))
    builder.for_each(aside.T.shape, 1, place_diagonal_tiles, side, a, aside, writes=[a])


def cholesky(builder: Builder, a: Matrix, info: Matrix) -> None:
    """Factors `a`, which is zero above its diagonal. `info` gets the order of the first minor that is not positive.

    Each block of columns takes its whole update when its turn comes, in one deep product. That spoils the block above
    its diagonal, which is cleared again.
    """
    if tiling := builder.sizes.tiling(a.rows):
        _cholesky_in_tiles(builder, tiling, a, info)
        return
    most, block = builder.sizes.triangle, builder.sizes.block
    team = Team(64, 1, most + 1) if builder.sizes.on_gpu else builder.sizes.lone
    for start in range(0, a.rows, block):
        stop = min(start + block, a.rows)
        subtract_product(builder, a[start:, start:stop], a[start:, :start], a[start:stop, :start].H)
        for first in range(start, stop, most):
            last = min(first + most, stop)
            own, earlier = slice(first, last), slice(start, first)
            subtract_product(builder, a[first:, own], a[first:, earlier], a[own, earlier].H)
            numbers = map(Parameter, (first, last - first, first - start))
            arguments = team, most, a, info, *numbers
            builder.launch(triangular.cholesky_block, *arguments, groups=a.batch, size=team.size, writes=[a, info])
            solve_triangular(builder, a[own, own].conjugate(), a[last:, own].T, upper=False)

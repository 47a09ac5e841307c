"""Triangular systems, halved until one kernel can take a block, and the Cholesky factor."""

from __future__ import annotations

from anygpu.compiler.loop_settings import group_size
from anygpu.families.dense.block_products import subtract_product
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.dense.kernels import triangular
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


def cholesky(builder: Builder, a: Matrix, info: Matrix) -> None:
    """Factors `a`, which is zero above its diagonal. `info` gets the order of the first minor that is not positive.

    Each block of columns takes its whole update when its turn comes, in one deep product. That spoils the block above
    its diagonal, which the kernel clears again.
    """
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

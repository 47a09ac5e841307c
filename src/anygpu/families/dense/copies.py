"""Copies of matrices and of their triangles, and the scales of their columns."""

from __future__ import annotations

from typing import Literal

from anygpu.compiler.combines import MAXIMUM
from anygpu.compiler.loop_settings import group_size
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.dense.kernels import transfer
from anygpu.families.dense.kernels.elements import absolute, power_of_two
from anygpu.families.dense.kernels.transfer import CPU_TILE, GPU_TILE, Option, Transfer
from anygpu.lang.arguments import Divisor, Parameter
from anygpu.lang.dtypes import int32

Part = Literal["all", "lower", "upper", "unit lower", "identity"]

_FAR = int(int32.highest)
_BANDS = {"all": (-_FAR, _FAR), "lower": (0, _FAR), "upper": (-_FAR, 0), "unit lower": (1, _FAR), "identity": (_FAR, 0)}


def copy(
    builder: Builder,
    target: Matrix,
    source: Matrix,
    part: Part = "all",
    *,
    times: Matrix | None = None,
    over: Matrix | None = None,
    keeps_rest: bool = False,
) -> None:
    """Copies as much of the source as the target holds, with zeros outside `part`. Scales must be powers of two."""
    asked = times, over, part in ("unit lower", "identity"), keeps_rest
    options = sum(option for option, value in zip(Option, asked, strict=True) if value)
    scales = times or over or Matrix(target.storage, 0, (1, 1, 1), (0, 1, 0))
    numbers = map(Parameter, (target.rows, target.columns, *_BANDS[part], options))
    job, sizes = Transfer(target.by_columns(), source.strided(), scales.by_columns(), *numbers), builder.sizes
    side = GPU_TILE if sizes.on_gpu else CPU_TILE
    across, down = -(-target.columns // side), -(-target.rows // side)
    if sizes.on_gpu:
        tiles, groups = (Divisor.of(across), Divisor.of(down)), target.batch * across * down
        size = group_size(sizes.capabilities)
        builder.launch(transfer.transfer_in_local_memory, job, tiles, groups=groups, size=size, writes=[target])
    else:
        cost = min(target.rows, side) * min(target.columns, side)
        kernel = transfer.transfer_in_registers
        builder.for_each((target.batch, across, down), cost, kernel, sizes.lone, job, writes=[target])


def fill_identity(builder: Builder, target: Matrix) -> None:
    copy(builder, target, target, "identity")


def column_scales(builder: Builder, a: Matrix) -> Matrix:
    """For each column, the power of two just below its largest real or imaginary part."""
    graph, strides = builder.graph, (*(stride * a.parts for stride in a.strides), 1)
    parts = graph.placed(a.storage, (*a.shape, a.parts), strides, a.offset * a.parts)
    largest = graph.reduce(MAXIMUM, graph.map(absolute, builder.dtype, parts), [1, 3], keepdim=False)
    scales = graph.empty((a.batch, a.columns), builder.dtype)
    graph.write(scales, graph.map(power_of_two, builder.dtype, largest))
    return Matrix(graph.place(scales).storage, 0, (a.batch, a.columns, 1), (a.columns, 1, 0))

"""Interpolation and adaptive average pooling, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import laid_out_like, memory_format_of, meta_result, primitive
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.backend.private.dispatcher import Operator
from anygpu.compiler.expressions import Apply, Constant, position_of
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine
from anygpu.families.sampling import build, resampling
from anygpu.lang.dtypes import float32, int64
from anygpu.lang.values import Value

_SMALL_IMAGE_SIDES = 128


def _lower_resampled(
    call: Call, x: Node, dim: int, length: int, name: str, step: float, shift: float, transposed: bool, dtype: Any
) -> Node:
    result = call.empty(call.result)
    build.resample(x, result, dim, name, step, shift, transposed=transposed)
    return result


@primitive(_lower_resampled)
def _resampled(
    x: Tensor, dim: int, length: int, name: str, step: float, shift: float, transposed: bool, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :]), dtype=dtype)


def _step(inputs: int, outputs: int, scale: float | None) -> float:
    return 1 / scale if scale and scale > 0 else inputs / outputs


def _nearest_scales(
    inputs: Sequence[int], outputs: Sequence[int], scales: Sequence[float | None]
) -> list[float | None]:
    """The scales that the CPU uses: in small images, none along an axis whose length stays or doubles."""
    is_small = len(outputs) == 2 and sum(outputs) <= _SMALL_IMAGE_SIDES
    along = zip_longest(inputs[-len(outputs) :], outputs, scales)
    return [None if is_small and wanted in (has, 2 * has) else scale for has, wanted, scale in along]


def _resample(
    x: Tensor, like: Tensor, name: str, scales: Sequence[float | None], shift: float, transposed: bool
) -> Tensor:
    """Brings the last dimensions, one for each of `scales`, to the sizes that `like` has."""
    if not (x.numel() and like.numel()):
        return laid_out_like(x.new_zeros(like.shape), like)
    order = sorted(range(x.ndim), key=lambda dim: -like.stride()[dim])
    dims = dict(zip(range(x.ndim - len(scales), x.ndim), scales, strict=True))
    # Vectors serve the fastest dimension worst, so it goes while the tensor is smallest.
    turns = sorted(dims, reverse=like.numel() > x.numel())
    result, wide = x.permute(order), torch.promote_types(x.dtype, torch.float32)
    result = result if x.is_floating_point() else result.to(wide)
    for dim in turns:
        inputs, outputs = (like.size(dim), x.size(dim)) if transposed else (x.size(dim), like.size(dim))
        if shift or name == "nearest":
            step = _step(inputs, outputs, dims[dim])
        else:
            step = (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0
        if inputs != outputs or (step != 1 and name not in ("linear", "smooth linear", "smooth cubic")):
            dtype = x.dtype if dim == turns[-1] and x.is_floating_point() else wide
            edge = 0.5 if name.startswith("smooth") else shift
            result = _resampled(result, order.index(dim), like.size(dim), name, step, edge, transposed, dtype)
    result = result if x.is_floating_point() else result.round().clamp(0, 255)
    return laid_out_like(result.permute([order.index(dim) for dim in range(x.ndim)]).to(x.dtype), like)


def _interpolate(op: Operator, name: str, x: Tensor, sizes: Sequence[int], *rest: Any) -> Tensor:
    """Interpolates, or gives the gradient. `rest` is its input's size, `align_corners` unless nearest, and scales."""
    like, settings = meta_result(op, x, sizes, *rest), list(rest)
    require(x.is_floating_point() or x.dtype == torch.uint8)
    transposed = "backward" in op.name() and bool(settings.pop(0))
    shift = 0.5 * ("exact" in op.name() if name == "nearest" else not settings.pop(0))
    if name == "nearest" and not shift:
        settings = _nearest_scales(like.shape, sizes, settings)
    if transposed:
        like = meta_result(aten.empty_like.default, like, memory_format=memory_format_of(x))
    return _resample(x, like, name, [scale for _, scale in zip_longest(sizes, settings)], shift, transposed)


def _nearest_source(output: Value, inputs: Value, step: Value, shift: Value) -> Value:
    scale = resampling.Scale(inputs, inputs, step, shift)
    return scale.whole(scale.centre(output))


def _nearest(shift: float, call: Call, x: Node, sizes: Sequence[int], *scales: float | None) -> Node:
    """Upsamples to the nearest neighbour, as a plain gather."""
    graph, first = call.graph, x.rank - len(sizes)
    scales = scales if shift else tuple(_nearest_scales(x.shape, sizes, scales))
    steps = {
        dim: _step(x.shape[dim], size, scale) for dim, (size, scale) in enumerate(zip_longest(sizes, scales), first)
    }

    def source(dim: int, output: Affine) -> Affine:
        numbers = Constant(steps[dim], float32), Constant(shift, float32)
        return Affine.of(Apply(_nearest_source, int64, position_of(output), position_of(x.shape[dim]), *numbers))

    def along(node: Node, dims: Sequence[int]) -> Node:
        graph.realize(node)
        shape = [call.shape[dim] if dim in dims else size for dim, size in enumerate(node.shape)]
        return graph.reindex(
            node, shape, lambda index: [source(dim, at) if dim in dims else at for dim, at in enumerate(index)]
        )

    *outer, last = steps
    if graph.capabilities.parallel_groups or x.strides[last] != 1 or not any(steps[dim] < 1 for dim in outer):
        return along(x, [*steps])
    # A CPU gathers each row once, and then copies it.
    return along(along(x, [last]), outer)


_BOTH_WAYS = {
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "smooth linear",
    "_upsample_bicubic2d_aa": "smooth cubic",
    "_upsample_lanczos2d_aa": "smooth lanczos",
}
_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in "123"]
for _name in _NEAREST:
    lowers(getattr(aten, _name).default)(functools.partial(_nearest, 0.5 * ("exact" in _name)))
_BACKWARDS = dict.fromkeys(_NEAREST, "nearest")
_FILTERS = _BOTH_WAYS | {f"{name}_backward": kind for name, kind in (_BOTH_WAYS | _BACKWARDS).items()}
for _name, _filter in _FILTERS.items():
    # Lanczos is newer than the oldest PyTorch that is supported.
    if hasattr(aten, _name):
        _op = getattr(aten, _name).default
        decomposes(_op)(functools.partial(_interpolate, _op, _filter))


def _adaptive_average(op: Operator, x: Tensor, sizes: Sequence[int]) -> Tensor:
    like, rank = meta_result(op, x, sizes), len(sizes)
    require(x.is_floating_point() and all(x.shape[-rank:]))
    if like.numel() and not any(has % wanted for has, wanted in zip(x.shape[-rank:], sizes, strict=True)):
        window = [has // wanted for has, wanted in zip(x.shape[-rank:], sizes, strict=True)]
        return aten.avg_pool2d(x, window) if rank == 2 else aten.avg_pool3d(x, window)
    return _resample(x, like, "area", [None] * rank, 0.5, False)


def _adaptive_average_backward(op: Operator, rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    require(gradient.shape[:-rank] == x.shape[:-rank])
    return _resample(gradient, meta_result(op, gradient, x), "area", [None] * rank, 0.5, True)


for _rank in (2, 3):
    _op, _backward = (getattr(aten, f"_adaptive_avg_pool{_rank}d{suffix}").default for suffix in ("", "_backward"))
    decomposes(_op)(functools.partial(_adaptive_average, _op))
    decomposes(_backward)(functools.partial(_adaptive_average_backward, _backward, _rank))

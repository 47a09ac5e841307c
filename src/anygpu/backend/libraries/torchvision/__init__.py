"""Serves the compiled operators of torchvision, once the program has imported that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend import fallback
from anygpu.backend.libraries.torchvision import deformation, overlaps, regions
from anygpu.backend.library import KEY, library
from anygpu.backend.operators.autocast import AUTOCAST_KEY, in_dtype
from anygpu.backend.operators.table import decomposes
from anygpu.backend.private.dispatcher import Operator
from anygpu.startup.imports import after_import

_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "roi_align": regions.align,
    "_roi_align_backward": regions.align_backward,
    "roi_pool": regions.pool,
    "_roi_pool_backward": regions.pool_backward,
    "ps_roi_align": regions.align_by_position,
    "_ps_roi_align_backward": regions.align_by_position_backward,
    "ps_roi_pool": regions.pool_by_position,
    "_ps_roi_pool_backward": regions.pool_by_position_backward,
    "deform_conv2d": deformation.convolve,
    "_deform_conv2d_backward": deformation.convolve_backward,
    "box_iou_rotated": overlaps.of_rotated_boxes,
}
_IN_FLOAT32 = "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"


def _in_float32_and_back(op: Operator, x: torch.Tensor, *args: Any) -> Any:
    """What torchvision does under CUDA's autocast, but that indices stay integers."""
    result = in_dtype(torch.float32, op, x, *args)
    return (result[0].to(x.dtype), result[1]) if isinstance(result, tuple) else result.to(x.dtype)


def _register() -> None:
    # A torchvision that was built for another PyTorch has no operators, and older releases lack some.
    names = [name for name in ("nms", *_DECOMPOSITIONS) if hasattr(torch.ops.torchvision, name)]
    kernels = library("torchvision")
    for name in names:
        op = getattr(torch.ops.torchvision, name).default
        if name == "nms":
            kernels.impl(op, fallback.as_last_resort(op, functools.partial(overlaps.suppress, op)), KEY)
            kernels.impl(op, functools.partial(in_dtype, torch.float32, op), AUTOCAST_KEY)
        else:
            decomposes(op)(_DECOMPOSITIONS[name])
        if name in _IN_FLOAT32:
            kernels.impl(op, functools.partial(_in_float32_and_back, op), AUTOCAST_KEY)


def register() -> None:
    # Not the package itself: importing it may be what imports PyTorch and anygpu, before it has any operator.
    once = functools.cache(_register)
    after_import("torchvision.ops", lambda _: once())

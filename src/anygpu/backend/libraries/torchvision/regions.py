"""`roi_align`, `roi_pool` and their position-sensitive forms, with the arguments of torchvision's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.libraries.torchvision.channels import padded
from anygpu.backend.operators.own_operators import primitive
from anygpu.backend.operators.table import Call, require
from anygpu.compiler.graph import Node
from anygpu.families.vision import build
from anygpu.families.vision.build import Pooling
from anygpu.families.vision.regions import LARGEST, MEAN, SAMPLED


def _lower_pooled(call: Call, images: Node, boxes: Node, bins: Sequence[int], *pooling: Any) -> list[Node]:
    results = [call.empty(each) for each in call.result]
    build.pool(images, boxes, Pooling(*pooling), results[0], results[1] if results[1:] else None)
    return results


@primitive(_lower_pooled)
def _pooled_boxes(
    images: Tensor,
    boxes: Tensor,
    bins: list[int],
    method: str,
    by_position: bool,
    scale: float,
    samples: int,
    from_edges: bool,
) -> list[Tensor]:
    shape, dtypes = (boxes.size(0), *bins, images.size(-1)), [images.dtype] + [torch.int32] * (method == LARGEST)
    return [images.new_empty(shape, dtype=dtype) for dtype in dtypes]


def _lower_gradient(
    call: Call, gradient: Node, boxes: Node, places: Node | None, shape: Sequence[int], *pooling: Any
) -> Node:
    result = call.empty(call.result)
    build.image_gradient(gradient, boxes, places, Pooling(*pooling), result)
    return result


@primitive(_lower_gradient)
def _pooled_boxes_gradient(
    gradient: Tensor,
    boxes: Tensor,
    places: Tensor | None,
    shape: list[int],
    method: str,
    by_position: bool,
    scale: float,
    samples: int,
    from_edges: bool,
) -> Tensor:
    return gradient.new_empty(*shape, gradient.size(-1))


def _planes(x: Tensor, boxes: Tensor, bins: Sequence[int], channels: int, pooling: Pooling) -> int:
    """Checks a call, and says over how many planes an image's channels are spread."""
    require(x.ndim == 4 and boxes.ndim == 2 and boxes.size(1) == 5)
    require(x.is_floating_point() and x.dtype == boxes.dtype and min(bins) >= pooling.by_position)
    planes = bins[0] * bins[1] if pooling.by_position else 1
    require(channels % planes == 0)
    return planes


def _forward(x: Tensor, boxes: Tensor, bins: list[int], pooling: Pooling) -> tuple[Tensor, Tensor]:
    """The result, and the pixel or the channel from which each of its elements comes."""
    planes = _planes(x, boxes, bins, x.size(1), pooling)
    channels = x.size(1) // planes
    shape = boxes.size(0), channels, *bins
    if 0 in shape:
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)
    require(x.numel(), "for empty images")
    images = padded(x.unflatten(1, (channels, planes)).movedim(1, -1))
    output, *places = (
        each[..., :channels].movedim(-1, 1).contiguous() for each in _pooled_boxes(images, boxes, bins, *pooling)
    )
    if pooling.by_position:
        places = [
            torch.arange(x.size(1), dtype=torch.int32, device=x.device).view(shape[1:]).expand(shape).contiguous()
        ]
    return output, places[0] if places else output


def _backward(
    gradient: Tensor, boxes: Tensor, places: Tensor | None, bins: list[int], shape: Sequence[int], pooling: Pooling
) -> Tensor:
    images, channels, height, width = shape
    planes = _planes(gradient, boxes, bins, channels, pooling)
    require(gradient.shape == (boxes.size(0), channels // planes, *bins))
    require(places is None or (places.shape == gradient.shape and places.dtype == torch.int32))
    if 0 in (*gradient.shape, *shape):
        return gradient.new_zeros(shape)
    given = padded(gradient.movedim(1, -1)), boxes, None if places is None else padded(places.movedim(1, -1))
    result: Tensor = _pooled_boxes_gradient(*given, [images, planes, height, width], *pooling)
    return result[..., : channels // planes].movedim(-1, 1).contiguous().view(shape)


def align(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, samples: int, aligned: bool) -> Tensor:
    return _forward(x, boxes, [rows, columns], Pooling(SAMPLED, False, scale, samples, aligned))[0]


def align_backward(gradient: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, *others: Any) -> Tensor:
    *shape, samples, aligned = others
    return _backward(gradient, boxes, None, [rows, columns], shape, Pooling(SAMPLED, False, scale, samples, aligned))


def pool(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return _forward(x, boxes, [rows, columns], Pooling(LARGEST, False, scale, 0, False))


def pool_backward(
    gradient: Tensor, boxes: Tensor, places: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    return _backward(gradient, boxes, places, [rows, columns], shape, Pooling(LARGEST, False, scale, 0, False))


def align_by_position(
    x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int, samples: int
) -> tuple[Tensor, Tensor]:
    return _forward(x, boxes, [rows, columns], Pooling(SAMPLED, True, scale, samples, True))


def align_by_position_backward(
    gradient: Tensor, boxes: Tensor, _: Tensor, scale: float, rows: int, columns: int, samples: int, *shape: int
) -> Tensor:
    return _backward(gradient, boxes, None, [rows, columns], shape, Pooling(SAMPLED, True, scale, samples, True))


def pool_by_position(x: Tensor, boxes: Tensor, scale: float, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return _forward(x, boxes, [rows, columns], Pooling(MEAN, True, scale, 0, False))


def pool_by_position_backward(
    gradient: Tensor, boxes: Tensor, _: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    return _backward(gradient, boxes, None, [rows, columns], shape, Pooling(MEAN, True, scale, 0, False))

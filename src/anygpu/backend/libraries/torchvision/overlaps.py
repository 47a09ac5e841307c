"""`nms`, and the intersection over union of rotated boxes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anygpu.backend import fallback, planning
from anygpu.backend.fusing import fused
from anygpu.backend.operators.own_operators import primitive, widened
from anygpu.backend.operators.table import Call, require
from anygpu.backend.private.dispatcher import Operator
from anygpu.compiler.graph import Node
from anygpu.families.launching import flattened
from anygpu.families.sort.build import order, sort_keys
from anygpu.families.vision import build

#: A box with less area overlaps nothing.
_LEAST_AREA = 1e-14


def _lower_kept_boxes(call: Call, boxes: Node, scores: Node, threshold: float) -> tuple[Node, Node]:
    places, count = map(call.empty, call.result)
    ranking = order(sort_keys(flattened(scores, 1, scores.size), descending=True))
    build.suppress(boxes, ranking, threshold, places, count)
    return places, count


@primitive(_lower_kept_boxes)
def _kept_boxes(boxes: Tensor, scores: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(scores.shape, dtype=torch.int64), boxes.new_empty((), dtype=torch.int64)


@fused
def _suppressed(boxes: Tensor, scores: Tensor, threshold: float) -> list[Tensor]:
    return list(_kept_boxes(boxes, scores, threshold))


def suppress(op: Operator, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Waits for the device, to learn how many boxes are kept."""
    device = planning.device_of(op, (boxes, scores), {})
    if not (boxes.shape[1:] == (4,) and scores.shape == boxes.shape[:1] and boxes.is_floating_point()):
        return fallback.run_on_cpu(op, (boxes, scores, threshold), {}, device, "for these boxes")
    if not boxes.numel():
        return boxes.new_empty(0, dtype=torch.int64)
    places, count = _suppressed(boxes, scores, threshold)
    return places.resize_(int(count))


def _mean_clamped(first: Tensor, last: Tensor, limit: Tensor) -> Tensor:
    """The mean of y, clamped to ±`limit`, as it runs evenly from `first` to `last`."""
    a, b = first.clamp(-limit, limit), last.clamp(-limit, limit)
    length = last - first
    inside = (b - a) / length * (a + b) / 2
    return torch.where(a == b, a, inside + (a - first) / length * a + (last - b) / length * b)


def of_rotated_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Boxes are a centre, a width, a height and degrees.

    Where the first box lies upright around the origin, the shared area is the integral of y dx around the second, with
    both clamped to the first. Unlike a list of crossings, that has no special case for edges that coincide.
    """
    require(first.ndim == second.ndim == 2 and first.size(1) == second.size(1) == 5)
    require(first.is_floating_point() and first.dtype == second.dtype)
    x, y, width, height, degrees = widened(first)[:, None, None].unbind(-1)
    other_x, other_y, other_width, other_height, other_degrees = widened(second)[:, None].unbind(-1)
    angle, turn = degrees * (math.pi / 180), (other_degrees - degrees) * (math.pi / 180)
    centre_x = (other_x - x) * angle.cos() - (other_y - y) * angle.sin()
    centre_y = (other_x - x) * angle.sin() + (other_y - y) * angle.cos()

    def corner(number: Tensor) -> tuple[Tensor, Tensor]:
        along, up = other_width * (((number + 1) & 2) - 1) / 2, other_height * (1 - (number & 2)) / 2
        return centre_x + along * turn.cos() + up * turn.sin(), centre_y - along * turn.sin() + up * turn.cos()

    edges = torch.arange(4, dtype=torch.int32, device=first.device)
    (x1, y1), (x2, y2) = corner(edges), corner(edges + 1)
    left, right = x1.clamp(-width / 2, width / 2), x2.clamp(-width / 2, width / 2)
    heights = (y1 + (y2 - y1) * ((end - x1) / (x2 - x1)) for end in (left, right))
    strips = torch.where(left == right, 0, (right - left) * _mean_clamped(next(heights), next(heights), height / 2))
    shared, area, other_area = strips.sum(-1).abs(), (width * height)[..., 0], (other_width * other_height)[..., 0]
    is_empty = (area < _LEAST_AREA) | (other_area < _LEAST_AREA)
    return torch.where(is_empty, 0, shared / (area + other_area - shared)).float().contiguous()

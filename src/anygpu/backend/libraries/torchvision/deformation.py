"""`deform_conv2d`: a kernel unfolds the images into columns, and matrix products do the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygpu.backend.libraries.torchvision.channels import padded
from anygpu.backend.operators.own_operators import primitive, stored
from anygpu.backend.operators.scattering import summed_lines
from anygpu.backend.operators.table import Call, require
from anygpu.compiler.graph import Node
from anygpu.families.vision import build

#: A batch goes in pieces whose columns have at most this many elements, or in single images.
_MOST_COLUMN_ELEMENTS = 1 << 26


def _lower_columns(
    call: Call, images: Node, offsets: Node, masks: Node | None, steps: Sequence[int], taps: Sequence[int]
) -> Node:
    columns = call.empty(call.result)
    build.unfold(images, offsets, masks, steps, columns)
    return columns


@primitive(_lower_columns)
def _deformed_columns(
    images: Tensor, offsets: Tensor, masks: Tensor | None, steps: list[int], taps: list[int]
) -> Tensor:
    return images.new_empty(images.size(0), *offsets.shape[2:], *taps, *images.shape[3:])


def _lower_tap_gradients(
    call: Call, of_columns: Node, images: Node, offsets: Node, masks: Node | None, steps: Sequence[int]
) -> list[Node]:
    results = [call.empty(each) for each in call.result]
    build.tap_gradients(of_columns, images, offsets, masks, steps, results)
    return results


@primitive(_lower_tap_gradients)
def _deformed_tap_gradients(
    of_columns: Tensor, images: Tensor, offsets: Tensor, masks: Tensor | None, steps: list[int]
) -> list[Tensor]:
    (count, planes, *points), corners = offsets.shape, (images.size(0), math.prod(of_columns.shape[1:-1]), 4)
    return [
        offsets.new_empty(offsets.shape),
        offsets.new_empty(count, planes // 2, *points),
        offsets.new_empty(corners, dtype=torch.int32),
        offsets.new_empty(corners, dtype=torch.promote_types(offsets.dtype, torch.float32)),
    ]


class _Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    offsets: Tensor
    masks: Tensor | None
    #: Both strides, both paddings and both dilations.
    steps: list[int]
    groups: int
    offset_groups: int

    def pieces(self) -> list[slice]:
        of_image = math.prod((self.x.size(1), *self.weight.shape[2:], *self.offsets.shape[2:]))
        size = max(_MOST_COLUMN_ELEMENTS // of_image, 1)
        return [slice(first, first + size) for first in range(0, self.x.size(0), size)]

    def operands(self, piece: slice) -> tuple[Any, ...]:
        images = padded(self.x[piece].movedim(1, -1).unflatten(-1, (self.offset_groups, -1)))
        return images, self.offsets[piece], None if self.masks is None else self.masks[piece], self.steps

    def columns(self, operands: tuple[Any, ...]) -> Tensor:
        """For each group, a row for each output pixel."""
        channels, taps = self.x.size(1), self.weight.shape[2:]
        columns: Tensor = _deformed_columns(*operands, list(taps))[..., : channels // self.offset_groups]
        return columns.reshape(-1, math.prod(taps), self.groups, channels // self.groups).movedim(2, 0).flatten(2)

    def matrices(self) -> Tensor:
        """For each group, a row for each output channel."""
        return stored(
            self.weight.movedim(1, -1).reshape(self.groups, self.weight.size(0) // self.groups, -1).contiguous()
        )


def _checked(x: Tensor, weight: Tensor, offsets: Tensor, masks: Tensor, bias: Tensor, *settings: Any) -> _Convolution:
    *steps, groups, offset_groups, has_masks = settings
    require(x.is_floating_point() and x.ndim == weight.ndim == 4 and min(*steps[:2], *steps[4:], *weight.shape) > 0)
    require(all(each.dtype == x.dtype for each in (weight, offsets, *[masks] * has_masks)) and min(steps) >= 0)
    require(weight.size(1) * groups == x.size(1) and weight.size(0) % groups == x.size(1) % offset_groups == 0)
    points = [
        (pixels + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for pixels, taps, stride, padding, dilation in zip(
            x.shape[2:], weight.shape[2:], steps[:2], steps[2:4], steps[4:], strict=True
        )
    ]
    planes = offset_groups * math.prod(weight.shape[2:])
    require(min(points) > 0 and offsets.shape == (x.size(0), 2 * planes, *points) and bias.shape == weight.shape[:1])
    require(not has_masks or masks.shape == (x.size(0), planes, *points))
    return _Convolution(x, weight, offsets, masks if has_masks else None, steps, groups, offset_groups)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return (pieces[0] if len(pieces) == 1 else torch.cat(list(pieces))).contiguous()


def convolve(x: Tensor, weight: Tensor, offsets: Tensor, masks: Tensor, bias: Tensor, *settings: Any) -> Tensor:
    layer, points = _checked(x, weight, offsets, masks, bias, *settings), offsets.shape[2:]
    if not x.size(0):
        return x.new_empty(0, weight.size(0), *points)
    matrices = layer.matrices()
    products = (torch.bmm(matrices, layer.columns(layer.operands(piece)).mT) for piece in layer.pieces())
    return _joined([each.view(weight.size(0), -1, *points).transpose(0, 1) + bias[:, None, None] for each in products])


def _piece_backward(layer: _Convolution, matrices: Tensor, piece: slice, gradient: Tensor) -> list[Tensor]:
    """The gradients of the matrices, and of these images, offsets and masks."""
    operands, (_, channels, height, width), taps = layer.operands(piece), layer.x.shape, layer.weight.shape[2:]
    count, groups = gradient.size(0), layer.offset_groups
    lines = gradient.transpose(0, 1).reshape(layer.groups, matrices.size(1), -1)
    of_matrices = torch.bmm(lines, layer.columns(operands))
    of_columns = torch.bmm(lines.mT, matrices).unflatten(2, (math.prod(taps), -1)).movedim(0, 2)
    of_columns = padded(of_columns.reshape(count, *gradient.shape[2:], *taps, groups, channels // groups))
    of_offsets, of_masks, pixels, weights = _deformed_tap_gradients(of_columns, *operands)
    sources = torch.arange(pixels.size(1), dtype=pixels.dtype, device=pixels.device)[:, None].expand(pixels.shape)
    terms = of_columns.flatten(1, -2), pixels.flatten(1)
    sums = summed_lines(*terms, height * width * groups, sources.flatten(1), weights.flatten(1))
    of_images = sums[..., : channels // groups].reshape(count, height, width, channels).movedim(-1, 1)
    return [of_matrices, of_images.to(gradient.dtype), of_offsets, of_masks]


def convolve_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, offsets: Tensor, masks: Tensor, bias: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    layer = _checked(x, weight, offsets, masks, bias, *settings)
    require(gradient.shape == (x.size(0), weight.size(0), *offsets.shape[2:]) and gradient.dtype == x.dtype)
    if not x.size(0):
        return tuple(each.new_zeros(each.shape) for each in (x, weight, offsets, masks, bias))
    matrices = layer.matrices()
    pieces = [_piece_backward(layer, matrices, piece, gradient[piece]) for piece in layer.pieces()]
    of_matrices, of_images, of_offsets, of_masks = zip(*pieces, strict=True)
    of_weight = sum(of_matrices[1:], of_matrices[0]).view(weight.size(0), *weight.shape[2:], -1).movedim(-1, 1)
    of_mask = masks.new_zeros(masks.shape) if layer.masks is None else _joined(of_masks)
    return _joined(of_images), of_weight.contiguous(), _joined(of_offsets), of_mask, gradient.sum((0, 2, 3))

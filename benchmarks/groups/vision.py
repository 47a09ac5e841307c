"""torchvision's compiled operators, at the sizes that detectors have for an image of 800 by 1,216 pixels."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torchvision import ops

from benchmarks.inputs import normal
from benchmarks.row import Case, Row


def _boxes(count: int) -> Tensor:
    """With sides of 100 to 250 pixels, which a feature pyramid pools at a stride of 8."""
    centres = normal(count, 2, seed=1).erf().add(1) / 2 * torch.tensor([1216, 800])
    sides = normal(count, 2, seed=2).erf() * 75 + 175
    return torch.cat([centres - sides / 2, centres + sides / 2], 1).round()


def _suppression_row(count: int, threshold: float) -> Row:
    def prepare(device: torch.device) -> Case:
        boxes, scores = _boxes(count).to(device), normal(count, device=device)
        return Case(lambda: ops.nms(boxes, scores, threshold))

    return Row(f"nms of {count} boxes at {threshold}", prepare, "ms")


def _rows(
    name: str, function: Callable[..., Tensor], inputs: Callable[[], list[Tensor]], trained: int
) -> Iterator[Row]:
    """Forward, and then with the gradients of the first `trained` inputs."""

    def forward(device: torch.device) -> Case:
        given = [each.to(device) for each in inputs()]
        return Case(lambda: function(*given))

    def both_ways(device: torch.device) -> Case:
        given = [each.to(device).requires_grad_(number < trained) for number, each in enumerate(inputs())]
        upstream = normal(*function(*given).shape, seed=3, device=device)
        return Case(lambda: torch.autograd.grad(function(*given), given[:trained], upstream))

    yield Row(name, forward, "ms", tolerance=1e-4)
    yield Row(f"{name}, forward and backward", both_ways, "ms", tolerance=1e-4)


def _features_and_boxes() -> list[Tensor]:
    return [normal(1, 256, 100, 152), torch.cat([torch.zeros(512, 1), _boxes(512)], 1)]


def _deformed(x: Tensor, offsets: Tensor, weight: Tensor, mask: Tensor) -> Tensor:
    return ops.deform_conv2d(x, offsets, weight, padding=1, mask=mask)


def _deformed_inputs() -> list[Tensor]:
    shapes = (1, 256, 50, 76), (1, 18, 50, 76), (256, 256, 3, 3), (1, 9, 50, 76)
    return [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def rows(large: bool) -> Iterator[Row]:
    """The same rows serve beside CUDA."""
    yield _suppression_row(1000, 0.5)
    yield _suppression_row(5000, 0.7)
    yield from _rows("roi_align", lambda *given: ops.roi_align(*given, 7, 1 / 8, 2), _features_and_boxes, 1)
    yield from _rows("roi_pool", lambda *given: ops.roi_pool(*given, 7, 1 / 8), _features_and_boxes, 1)
    yield from _rows("deform_conv2d", _deformed, _deformed_inputs, 4)

"""Layers of ResNet-50 in float32. A backward run gives the gradients of both the images and the weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.inputs import normal
from benchmarks.row import Case, Row


class _Layer(NamedTuple):
    inputs: int
    outputs: int
    window: int
    stride: int
    side: int


_LAYERS = (
    _Layer(inputs=3, outputs=64, window=7, stride=2, side=224),
    _Layer(inputs=64, outputs=64, window=3, stride=1, side=56),
    _Layer(inputs=64, outputs=256, window=1, stride=1, side=56),
    _Layer(inputs=128, outputs=128, window=3, stride=2, side=56),
    _Layer(inputs=1024, outputs=256, window=1, stride=1, side=14),
    _Layer(inputs=512, outputs=512, window=3, stride=1, side=7),
)


def _row(layer: _Layer, batch: int, backward: bool) -> Row:
    inputs, outputs, window, stride, side = layer

    def prepare(device: torch.device) -> Case:
        images = normal(batch, inputs, side, side).to(device).requires_grad_(backward)
        weights = normal(outputs, inputs, window, window, seed=1).to(device).requires_grad_(backward)

        def forward() -> torch.Tensor:
            return functional.conv2d(images, weights, stride=stride, padding=window // 2)

        if not backward:
            return Case(forward)
        output = forward()
        gradient = normal(*output.shape, seed=2).to(device)
        return Case(lambda: torch.autograd.grad(output, (images, weights), gradient, retain_graph=True))

    return Row(
        f"{window}x{window}/{stride} {inputs}-{outputs} at {side} {'backward' if backward else 'forward'}",
        prepare,
        "TFLOP/s",
        work=(4 if backward else 2) * batch * inputs * outputs * (window * side // stride) ** 2,
        # A weight's gradient sums up to 800,000 terms, and the peers' Winograd forms round more than plain sums.
        tolerance=1e-4,
    )


def rows(large: bool) -> Iterator[Row]:
    for layer in _LAYERS:
        for backward in (False, True):
            yield _row(layer, 64 if large else 8, backward)

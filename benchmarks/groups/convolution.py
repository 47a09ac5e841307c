"""Layers of ResNet-50 and of MobileNet. Each run is the forward pass and the gradients of images and weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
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
    groups: int = 1

    def operations(self, batch: int) -> int:
        return 2 * batch * self.inputs // self.groups * self.outputs * (self.window * self.side // self.stride) ** 2

    @property
    def needs_input_gradient(self) -> bool:
        return self.inputs > 3


_SINGLE_LAYERS = (
    _Layer(inputs=3, outputs=64, window=7, stride=2, side=224),
    _Layer(inputs=64, outputs=64, window=3, stride=1, side=56),
    _Layer(inputs=64, outputs=256, window=1, stride=1, side=56),
    _Layer(inputs=128, outputs=128, window=3, stride=2, side=56),
    _Layer(inputs=1024, outputs=256, window=1, stride=1, side=14),
    _Layer(inputs=512, outputs=512, window=3, stride=1, side=7),
    _Layer(inputs=144, outputs=144, window=3, stride=1, side=56, groups=144),
    _Layer(inputs=192, outputs=192, window=3, stride=2, side=28, groups=192),
    _Layer(inputs=576, outputs=576, window=3, stride=1, side=14, groups=576),
)


def _resnet50() -> Counter[_Layer]:
    layers, inputs, side = [_SINGLE_LAYERS[0]], 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [_Layer(inputs, 4 * width, 1, stride, side)] * (block == 0)
            layers += [_Layer(inputs, width, 1, 1, side), _Layer(width, width, 3, stride, side)]
            inputs, side = 4 * width, side // stride
            layers.append(_Layer(width, inputs, 1, 1, side))
    return Counter(layers)


def _row(
    name: str,
    layers: Mapping[_Layer, int],
    batch: int,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.contiguous_format,
) -> Row:
    def prepare(device: torch.device) -> Case:
        def tensor(*shape: int, seed: int) -> torch.Tensor:
            return normal(*shape, seed=seed, dtype=dtype, device=device).contiguous(memory_format=layout)

        operands = {
            layer: (
                tensor(batch, layer.inputs, layer.side, layer.side, seed=0).requires_grad_(layer.needs_input_gradient),
                tensor(layer.outputs, layer.inputs // layer.groups, *[layer.window] * 2, seed=1).requires_grad_(),
                tensor(batch, layer.outputs, *[layer.side // layer.stride] * 2, seed=2) / 16,
            )
            for layer in layers
        }

        def run() -> list[torch.Tensor]:
            results = {}
            for layer in Counter(layers).elements():
                images, weights, gradient = operands[layer]
                output = functional.conv2d(images, weights, None, layer.stride, layer.window // 2, 1, layer.groups)
                found = torch.autograd.grad(output, (weights, images)[: 1 + images.requires_grad], gradient)
                results[layer] = output.detach(), *found
            return [each[-1:] for tensors in results.values() for each in tensors]

        return Case(run)

    work = sum(count * layer.operations(batch) * (2 + layer.needs_input_gradient) for layer, count in layers.items())
    # A weight's gradient sums up to 1,600,000 terms, and the peers' Winograd forms round more than plain sums.
    return Row(name, prepare, "TFLOP/s", work=work, tolerance=1e-4 if dtype is torch.float32 else 4e-3)


def rows(large: bool) -> Iterator[Row]:
    batch = 128 if large else 8
    for layer in _SINGLE_LAYERS:
        channels = f"depthwise {layer.groups}" if layer.groups > 1 else f"{layer.inputs}-{layer.outputs}"
        yield _row(f"{layer.window}x{layer.window}/{layer.stride} {channels} at {layer.side}", {layer: 1}, batch)
    yield _row("resnet-50 float32", _resnet50(), batch)
    yield _row("resnet-50 float32 channels last", _resnet50(), batch, layout=torch.channels_last)
    if large:
        yield _row("resnet-50 float16", _resnet50(), batch, torch.float16)
        yield _row("resnet-50 float16 channels last", _resnet50(), batch, torch.float16, torch.channels_last)

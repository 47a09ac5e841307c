"""Attention and a recurrent layer. Each run is a forward pass and the gradients of its inputs."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import functional

from benchmarks.inputs import normal
from benchmarks.row import Case, Row

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def _attention(shape: tuple[int, int, int, int], dtype: torch.dtype, is_causal: bool) -> Row:
    def prepare(device: torch.device) -> Case:
        *operands, gradient = (normal(*shape, seed=seed, dtype=dtype).to(device) for seed in range(4))
        query, key, value = (operand.requires_grad_() for operand in operands)

        def run() -> tuple[torch.Tensor, ...]:
            output = functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
            return output.detach(), *torch.autograd.grad(output, operands, gradient)

        return Case(run)

    name = f"{'causal' if is_causal else 'full'} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    return Row(name, prepare, "ms", tolerance=_TOLERANCES[dtype])


def _lstm(steps: int, batch: int, size: int) -> Row:
    def prepare(device: torch.device) -> Case:
        torch.manual_seed(0)
        layers = torch.nn.LSTM(size, size, num_layers=2).to(device)
        inputs, gradient = (normal(steps, batch, size, seed=seed).to(device) for seed in range(2))
        return Case(lambda: torch.autograd.grad(layers(inputs)[0], list(layers.parameters()), gradient))

    return Row(f"LSTM 2x{size}, {steps} steps of {batch}", prepare, "ms", tolerance=1e-4)


def rows(large: bool) -> Iterator[Row]:
    if large:
        for dtype in _TOLERANCES:
            yield _attention((8, 16, 2048, 64), dtype, is_causal=True)
        yield _attention((8, 8, 2048, 128), torch.float16, is_causal=True)
        yield _lstm(128, 64, 512)
        return
    for shape in ((2, 8, 1024, 64), (4, 12, 128, 64)):
        for is_causal in (True, False):
            yield _attention(shape, torch.float32, is_causal)
    yield _lstm(32, 32, 256)

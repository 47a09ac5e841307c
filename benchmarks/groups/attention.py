"""Attention and a recurrent layer. Each run is a forward pass and the gradients of its inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from benchmarks.inputs import normal
from benchmarks.row import Case, Row

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


#: From the batch size and the length to a boolean mask, as transformers makes them.
_MASKS: dict[str, Callable[[int, int], torch.Tensor]] = {
    "causal mask": lambda batch, length: torch.ones(batch, 1, length, length, dtype=torch.bool).tril(),
    "window of 256": lambda batch, length: torch.ones(1, 1, length, length, dtype=torch.bool).tril().triu(-255),
    "padding": lambda batch, length: (
        torch.arange(length) < torch.linspace(length, length // 2, batch).view(-1, 1, 1, 1)
    ),
}


def _attention(shape: tuple[int, int, int, int], dtype: torch.dtype, kind: str, dropout: float = 0) -> Row:
    """`kind` is "full", "causal" or the name of a mask."""

    def prepare(device: torch.device) -> Case:
        *operands, gradient = (normal(*shape, seed=seed, dtype=dtype).to(device) for seed in range(4))
        query, key, value = (operand.requires_grad_() for operand in operands)
        mask = _MASKS[kind](shape[0], shape[2]).to(device) if kind in _MASKS else None

        def run() -> tuple[torch.Tensor, ...]:
            output = functional.scaled_dot_product_attention(query, key, value, mask, dropout, kind == "causal")
            return output.detach(), *torch.autograd.grad(output, operands, gradient)

        def identity_error(_: torch.Tensor) -> float:
            """Peers drop different weights. But whichever they are, output · gradient is value · its gradient."""
            output, *_gradients, of_value = run()
            pairs = (output, gradient), (value.detach(), of_value)
            ours, theirs = ((left.cpu().double() * right.cpu().double()).sum((2, 3)) for left, right in pairs)
            return float((ours - theirs).norm() / theirs.norm())

        return Case(run, identity_error if dropout else None)

    name = f"{kind} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}{' dropout' * bool(dropout)}"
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
            yield _attention((8, 16, 2048, 64), dtype, "causal")
        yield _attention((8, 8, 2048, 128), torch.float16, "causal")
        for kind in _MASKS:
            yield _attention((8, 16, 2048, 64), torch.bfloat16, kind)
        yield _attention((8, 16, 2048, 64), torch.bfloat16, "causal", dropout=0.1)
        yield _attention((2, 1, 4096, 512), torch.float16, "full")
        yield _lstm(128, 64, 512)
        return
    for shape in ((2, 8, 1024, 64), (4, 12, 128, 64)):
        for kind in ("causal", "full"):
            yield _attention(shape, torch.float32, kind)
    for kind in _MASKS:
        yield _attention((2, 8, 1024, 64), torch.float32, kind)
    yield _attention((2, 8, 1024, 64), torch.float32, "causal", dropout=0.1)
    yield _lstm(32, 32, 256)

"""Attention and a recurrent layer. A run is a forward pass and, unless its name says otherwise, the gradients."""

from __future__ import annotations

import functools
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


def _passes(output: torch.Tensor, operands: list[torch.Tensor], gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return output.detach(), *(torch.autograd.grad(output, operands, gradient) if output.requires_grad else ())


def _attention(
    shape: tuple[int, int, int, int], dtype: torch.dtype, kind: str, dropout: float = 0, *, trains: bool = True
) -> Row:
    """`kind` is "full", "causal" or the name of a mask."""

    def prepare(device: torch.device) -> Case:
        *operands, gradient = (normal(*shape, seed=seed, dtype=dtype).to(device) for seed in range(4))
        query, key, value = (operand.requires_grad_(trains) for operand in operands)
        mask = _MASKS[kind](shape[0], shape[2]).to(device) if kind in _MASKS else None

        def run() -> tuple[torch.Tensor, ...]:
            output = functional.scaled_dot_product_attention(query, key, value, mask, dropout, kind == "causal")
            return _passes(output, operands, gradient)

        def identity_error(_: torch.Tensor) -> float:
            """Peers drop different weights. But whichever they are, output · gradient is value · its gradient."""
            output, *_gradients, of_value = run()
            pairs = (output, gradient), (value.detach(), of_value)
            ours, theirs = ((left.cpu().double() * right.cpu().double()).sum((2, 3)) for left, right in pairs)
            return float((ours - theirs).norm() / theirs.norm())

        return Case(run, identity_error if dropout else None)

    name = f"{kind} {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}{' dropout' * bool(dropout)}"
    return Row(name + " forward" * (not trains), prepare, "ms", tolerance=_TOLERANCES[dtype])


def _flex(shape: tuple[int, int, int, int], dtype: torch.dtype, kind: str, *, trains: bool) -> Row:
    """`flex_attention`, compiled. It has no backward pass on PyTorch's CPU, which trains with a stored mask instead."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def window(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query - key < 256)

    def capped(score: torch.Tensor, b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
        return 30 * torch.tanh(score / 30)

    def prepare(device: torch.device) -> Case:
        *operands, gradient = (normal(*shape, seed=seed, dtype=dtype).to(device) for seed in range(4))
        operands = [operand.requires_grad_(trains) for operand in operands]
        blocks = create_block_mask(window, None, None, shape[2], shape[2], device=device)
        score = capped if kind == "capped window" else None
        attend = functools.partial(torch.compile(flex_attention, dynamic=False), score_mod=score, block_mask=blocks)
        if trains and device.type == "cpu":
            mask = _MASKS["window of 256"](shape[0], shape[2])
            attend = functools.partial(functional.scaled_dot_product_attention, attn_mask=mask)
        return Case(lambda: _passes(attend(*operands), operands, gradient))

    name = f"flex {kind} of 256 {'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    return Row(name + " forward" * (not trains), prepare, "ms", tolerance=_TOLERANCES[dtype])


def _lstm(steps: int, batch: int, size: int) -> Row:
    def prepare(device: torch.device) -> Case:
        torch.manual_seed(0)
        layers = torch.nn.LSTM(size, size, num_layers=2).to(device)
        inputs, gradient = (normal(steps, batch, size, seed=seed).to(device) for seed in range(2))
        return Case(lambda: torch.autograd.grad(layers(inputs)[0], list(layers.parameters()), gradient))

    return Row(f"LSTM 2x{size}, {steps} steps of {batch}", prepare, "ms", tolerance=1e-4)


def _windows(shape: tuple[int, int, int, int], dtype: torch.dtype) -> Iterator[Row]:
    """Beside full attention of the same shape."""
    for trains in (False, True):
        yield _attention(shape, dtype, "full", trains=trains)
        yield _flex(shape, dtype, "window", trains=trains)
    yield _flex(shape, dtype, "capped window", trains=False)


def rows(large: bool) -> Iterator[Row]:
    if large:
        for dtype in _TOLERANCES:
            yield _attention((8, 16, 2048, 64), dtype, "causal")
        yield _attention((8, 8, 2048, 128), torch.float16, "causal")
        for kind in _MASKS:
            yield _attention((8, 16, 2048, 64), torch.bfloat16, kind)
        yield _attention((8, 16, 2048, 64), torch.bfloat16, "causal", dropout=0.1)
        yield _attention((2, 1, 4096, 512), torch.float16, "full")
        yield from _windows((4, 16, 4096, 64), torch.bfloat16)
        yield _lstm(128, 64, 512)
        return
    for shape in ((2, 8, 1024, 64), (4, 12, 128, 64)):
        for kind in ("causal", "full"):
            yield _attention(shape, torch.float32, kind)
    for kind in _MASKS:
        yield _attention((2, 8, 1024, 64), torch.float32, kind)
    yield _attention((2, 8, 1024, 64), torch.float32, "causal", dropout=0.1)
    yield from _windows((1, 4, 4096, 64), torch.float32)
    yield _lstm(32, 32, 256)

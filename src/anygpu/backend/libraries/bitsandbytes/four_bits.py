"""nf4 and fp4: two codes to a byte, the first in the high half.

A product expands its weights within its own operator, so that they are computed as they are loaded.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.libraries.bitsandbytes import blocks
from anygpu.backend.libraries.bitsandbytes.gradients import FUNCTIONS, needs_only_input_gradient, operator
from anygpu.backend.operators.matmul.quantised import linear_by
from anygpu.backend.patches.registry import IMPORT, wrap
from anygpu.backend.private import dispatcher

#: With double quantisation the scales are codes too, in blocks of this size.
_NESTED_SIZE = 256


@functools.cache
def _table(kind: str, device: torch.device) -> Tensor:
    return importlib.import_module("bitsandbytes.functional").get_4bit_type(kind, "cpu").float().to(device)


@functools.cache
def _sorted_table(kind: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """And the code of each entry."""
    values, codes = _table(kind, torch.device("cpu")).sort(stable=True)
    return values.to(device), codes.to(device, torch.uint8)


def _weights(packed: Tensor, scales: Tensor, table: Tensor, size: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    pairs = blocks.in_blocks(packed.reshape(-1).view(torch.uint8)[: -(-math.prod(shape) // 2)], size // 2)
    halves = [(table[codes.int()].float() * scales.view(-1, 1)).to(dtype) for codes in (pairs >> 4, pairs & 15)]
    return blocks.from_blocks(torch.stack(halves, 2), shape)


def _scales(scales: Tensor, codes: Tensor | None, table: Tensor | None, offset: Tensor | None) -> Tensor:
    """Undoes double quantisation, where there are `codes`."""
    if codes is None or table is None or offset is None:
        return scales
    return table[codes.int()] * scales.view(-1, 1).expand(-1, _NESTED_SIZE).reshape(-1)[: codes.numel()] + offset


@fused
def _quantize_4bit(x: Tensor, values: Tensor, codes: Tensor, size: int, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    places, scales = blocks.encoded(blocks.in_blocks(x, size).float(), values)
    pairs = codes[places.int()].view(-1, size // 2, 2)
    packed = blocks.from_blocks(pairs[..., 0] << 4 | pairs[..., 1], [-(-x.numel() // 2)])
    return blocks.in_blocks(packed, storage.itemsize).view(storage), scales


_dequantize_4bit = fused(_weights)


def _product_4bit(
    x: Tensor,
    packed: Tensor,
    shape: list[int],
    scales: Tensor,
    size: int,
    table: Tensor,
    bias: Tensor | None = None,
    scale_codes: Tensor | None = None,
    scale_table: Tensor | None = None,
    scale_offset: Tensor | None = None,
) -> Tensor:
    scales = _scales(scales, scale_codes, scale_table, scale_offset)

    def weights(dtype: torch.dtype) -> Tensor:
        # Where the weights are not rounded, the table is, as on CUDA. In bfloat16 it takes half the look-ups.
        entries = table.to(x.dtype) if x.dtype == torch.bfloat16 != dtype else table
        return _weights(packed, scales, entries, size, shape, dtype)

    return linear_by(x, weights, bias)


_linear_4bit = fused(_product_4bit)


def _linear(*arguments: Any) -> Tensor:
    """Forward-mode AD sees only separate operators, and would silently drop the tangent of a fused one."""
    return (_product_4bit if dispatcher.is_transformed() else _linear_4bit)(*arguments)


def quantize(x: Tensor, size: int, kind: str, storage: torch.dtype) -> tuple[Tensor, Tensor]:
    return _quantize_4bit(x, *_sorted_table(kind, x.device), size, storage)


def dequantize(packed: Tensor, scales: Tensor, size: int, kind: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    return _dequantize_4bit(packed, scales, _table(kind, packed.device), size, shape, dtype)


def linear(x: Tensor, packed: Tensor, shape: list[int], scales: Tensor, size: int, kind: str, *rest: Any) -> Tensor:
    return _linear(x, packed, shape, scales, size, _table(kind, packed.device), *rest)


def linear_by_table(x: Tensor, packed: Tensor, shape: list[int], scales: Tensor, table: Tensor, size: int) -> Tensor:
    return _linear(x, packed, shape, scales, size, table)


@operator
def _linear_4bit_backward(
    upstream: Tensor,
    packed: Tensor,
    shape: list[int],
    size: int,
    table: Tensor,
    dtype: torch.dtype,
    scales: Tensor,
    scale_codes: Tensor | None = None,
    scale_table: Tensor | None = None,
    scale_offset: Tensor | None = None,
) -> Tensor:
    scales = _scales(scales, scale_codes, scale_table, scale_offset)
    return upstream @ _weights(packed, scales, table, size, shape, dtype).to(upstream.dtype)


@wrap(f"{FUNCTIONS}.MatMul4Bit", "backward", IMPORT, after=FUNCTIONS, optional=True)
def _backward(theirs: Callable[..., Any], ctx: Any, upstream: Tensor) -> Any:
    """Multiplies by the 4-bit weights as they lie. The original expands them in memory first."""
    if not needs_only_input_gradient(ctx, upstream):
        return theirs(ctx, upstream)
    state = ctx.state
    scales = (state.state2.absmax, state.absmax, state.state2.code, state.offset) if state.nested else (state.absmax,)
    weights = ctx.tensors[1], list(state.shape), state.blocksize, state.code, state.dtype, *scales
    return _linear_4bit_backward(upstream, *weights), None, None, None, None

"""LLM.int8: rows scaled to ±127, without the columns that hold outliers. The library multiplies those apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.libraries.bitsandbytes.gradients import FUNCTIONS, needs_only_input_gradient, operator
from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import stored
from anygpu.backend.patches.registry import IMPORT, wrap

_LARGEST = 127.0


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.size(-1))


@fused
def _quantize_int8(x: Tensor, threshold: float, dim: int) -> list[Tensor]:
    """The integers, and the largest magnitudes along `dim`. With a threshold, also which columns have outliers."""
    rows, marks = _matrix(x), []
    if threshold > 0:
        is_outlier = rows.abs() >= threshold
        rows, marks = torch.where(is_outlier, 0, rows), [stored(is_outlier.any(0))]
    largest = stored(rows.abs().amax(dim, keepdim=True).float())
    integers = (rows * torch.where(largest > 0, _LARGEST / largest, 0)).round().int().to(torch.int8)
    if marks and dim == 1:
        integers = torch.where(marks[0], 0, integers)
    return [integers.view(x.shape), largest.view(-1), *marks]


def quantize_rows(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    integers, largest, *marks = _quantize_int8(x, threshold, 1)
    return integers, largest, marks[0].nonzero().view(-1) if marks else None


def quantize_both_ways(x: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_rows, of_rows, outlier_columns = quantize_rows(x, threshold)
    by_columns, of_columns, *_ = _quantize_int8(x, threshold, 0)
    return by_rows, by_columns, of_rows, of_columns, outlier_columns


def _product_int8(x: Tensor, weights: Tensor) -> Tensor:
    return aten._int_mm(_matrix(x), weights.t()).view(*x.shape[:-1], weights.size(0))


def _scaled_product_int8(
    x: Tensor,
    weights: Tensor,
    of_rows: Tensor,
    of_columns: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    result = _product_int8(_matrix(x), weights) * (of_rows.view(-1, 1) * of_columns.view(1, -1)) * _LARGEST**-2
    return (result if bias is None else result + bias).to(dtype or torch.float16).view(*x.shape[:-1], weights.size(0))


product, scaled_product = fused(_product_int8), fused(_scaled_product_int8)


@operator
def _linear_int8_backward(upstream: Tensor, weights: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    return upstream.to(dtype) @ (weights * (largest.view(-1, 1) * (1 / _LARGEST))).to(dtype)


@wrap(f"{FUNCTIONS}.MatMul8bitLt", "backward", IMPORT, after=FUNCTIONS, optional=True)
def _backward(theirs: Callable[..., Any], ctx: Any, upstream: Tensor) -> Any:
    """Multiplies by the 8-bit weights as they lie. The original expands them in memory first."""
    if not needs_only_input_gradient(ctx, upstream):
        return theirs(ctx, upstream)
    return _linear_int8_backward(upstream, ctx.state.CB, ctx.state.SCB, ctx.dtype_A), None, None, None, None

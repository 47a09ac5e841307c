"""Attention from plain products, served whole. It is for sequences that are too short for a CPU's fused kernel.

The operands have four dimensions. As in PyTorch's composite, half precision is computed in float32.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import whole
from anygpu.backend.device.gradients import wanted_gradients
from anygpu.backend.fusing import fused
from anygpu.backend.library import aten
from anygpu.backend.operators.attention.fused import empty_rows
from anygpu.backend.operators.matmul.matrices import product
from anygpu.backend.operators.own_operators import primitive, widened
from anygpu.backend.private import dispatcher


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    copies = query.size(1) // shared.size(1)
    return widened(shared)[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = widened(query) @ _for_each_head(key, query).mT * scale
    if mask is not None:
        scores = scores + (torch.where(mask, 0.0, -math.inf).to(scores.dtype) if mask.dtype == torch.bool else mask)
    if is_causal:
        rows, columns = (torch.arange(length, device=query.device) for length in scores.shape[2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    return aten._safe_softmax(scores, -1)


@primitive(lambda call, like, a, b: product(call, a, b))
def _product_in_rows(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    rows = empty_rows(like, b.size(3))
    return a.new_empty_strided(rows.shape, rows.stride())


def _product_like(like: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with the dtype and the heads of `like`. In a trace it also has the layout that fused attention gives."""
    if (copies := a.size(1) // like.size(1)) > 1:
        total = (a @ b).reshape(*like.shape[:2], copies, *like.shape[2:]).sum(2)
        return empty_rows(like, like.size(3)).copy_(total) if like.is_meta else total.to(like.dtype)
    return (_product_in_rows(like, a, b) if like.is_meta else a @ b).to(like.dtype)


@fused
def _short_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, keeps_weights: bool
) -> list[Tensor]:
    weights = _weights(query, key, mask, is_causal, scale)
    return [_product_like(query, weights, _for_each_head(value, query)), *[weights] * keeps_weights]


def _short_attention_backward(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, weights: Tensor, scale: float, wanted: list[bool]
) -> list[Tensor]:
    upstream, gradients = widened(upstream), []
    if wanted[0] or wanted[1]:
        for_weights = upstream @ _for_each_head(value, query).mT
        for_scores = aten._softmax_backward_data(for_weights, weights, -1, weights.dtype) * scale
    if wanted[0]:
        gradients.append(_product_like(query, for_scores, _for_each_head(key, query)))
    if wanted[1]:
        gradients.append(_product_like(key, for_scores.transpose(2, 3), widened(query)))
    if wanted[2]:
        gradients.append(_product_like(value, weights.mT, upstream))
    return gradients


_fused_backward = fused(_short_attention_backward)


class ShortAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
        output, weights = _short_attention(query, key, value, mask, options[0], options[1], True)
        ctx.save_for_backward(query, key, value, mask, weights)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 6
        query, key, value, mask, weights = ctx.saved_tensors
        wanted, backward = list(wanted_gradients(ctx)[:3]), _fused_backward
        if not dispatcher.is_plain_gradient(upstream):
            # Autograd may be recording, and does not know where the saved weights came from.
            weights, backward = _weights(query, key, mask, *ctx.options), _short_attention_backward
        found = iter(backward(upstream, query, key, value, weights, ctx.options[1], wanted))
        return *(next(found) if each else None for each in wanted), None, None, None


_record = whole.recorder(ShortAttention)


def attend(
    operands: Sequence[Tensor], mask: Tensor | None, is_causal: bool, scale: float, *, is_trained: bool
) -> Tensor:
    query, key, value = operands
    if is_trained:
        return _record(query, key, value, mask, is_causal, scale)
    return _short_attention(query, key, value, mask, is_causal, scale, False)[0]

"""The attention operator that PyTorch names after the CPU, which programs that were exported there call directly.

PyTorch's decomposition gives the attention weights in place of each row's log-sum-exp, and none gives the gradients.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import laid_out_like, meta_result, widened
from anygpu.backend.operators.table import decomposes, require

_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _require_valid(query: Tensor, key: Tensor, value: Tensor, dropout: float, mask: Tensor | None) -> None:
    require(query.is_floating_point() and query.dtype == key.dtype == value.dtype and not dropout)
    require(query.ndim == key.ndim == 4 and key.shape == value.shape and query.numel() and key.numel())
    require(query.shape[::3] == key.shape[::3] and query.size(1) % key.size(1) == 0)
    require(mask is None or (mask.ndim in (2, 4) and mask.dtype in (query.dtype, torch.float32)))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return widened(shared)[:, :, None].expand(-1, -1, query.size(1) // shared.size(1), -1, -1).flatten(1, 2)


def _scale(query: Tensor, given: float | None) -> float:
    return query.size(-1) ** -0.5 if given is None else given


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None) -> Tensor:
    scores = widened(query) @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask.expand_as(scores)


@decomposes(_FORWARD)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp. Both are zero for a row that is wholly masked."""
    _require_valid(query, key, value, dropout, attn_mask)
    scores = _scores(query, key, is_causal, attn_mask, scale)
    totals = scores.logsumexp(-1)
    results = aten._safe_softmax(scores, -1) @ _for_each_head(value, query), totals.masked_fill(totals.isneginf(), 0)
    pairs = zip(results, meta_result(_FORWARD, query, key, value), strict=True)
    return tuple(laid_out_like(result.to(like.dtype), like) for result, like in pairs)


@decomposes(_BACKWARD)
def _backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    _require_valid(query, key, value, dropout, attn_mask)
    require(upstream.shape == output.shape == query.shape and totals.shape == query.shape[:3])
    layouts = meta_result(_BACKWARD, upstream, query, key, value, output, totals, dropout, is_causal)
    weights = (_scores(query, key, is_causal, attn_mask, scale) - totals[..., None]).exp()
    upstream = widened(upstream)
    of_weights = upstream @ _for_each_head(value, query).mT
    of_scores = weights * (of_weights - (upstream * output).sum(-1, keepdim=True)) * _scale(query, scale)
    by_head = of_scores @ _for_each_head(key, query), of_scores.mT @ widened(query), weights.mT @ upstream
    return tuple(
        laid_out_like(gradient.unflatten(1, (like.size(1), -1)).sum(2).to(like.dtype), like)
        for gradient, like in zip(by_head, layouts, strict=True)
    )

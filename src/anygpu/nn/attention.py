"""Multi-head attention with fewer projections, after arXiv 2403.01643.

Inputs are (batch, length, embed_dim), or lack the batch. Masks mean what they do to `torch.nn.MultiheadAttention`:
True hides, and a float is added to the score.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

#: Additive masks hide with -inf, the dtype's lowest number, -1e9 or -1e4, which bfloat16 rounds to -9984.
_HIDING_SCORE = -9000.0


def _hides(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask <= _HIDING_SCORE


def _joined(first: Tensor, second: Tensor) -> Tensor:
    if first.dtype == torch.bool:
        first, second = second, first
    if first.dtype == torch.bool:
        return first | second
    return torch.where(second, -math.inf, first) if second.dtype == torch.bool else first + second


def _future(query: Tensor, key: Tensor) -> Tensor:
    return torch.ones(query.shape[1], key.shape[1], dtype=torch.bool, device=query.device).triu(1)


class _Attention(nn.Module):
    """Projects the queries and the output. A subclass may also change the keys or the values."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"embed_dim ({embed_dim}) must be a positive multiple of num_heads ({num_heads})")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.q_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"

    def _square_layer(self, size: int) -> nn.Linear:
        like = self.q_proj
        return nn.Linear(size, size, like.bias is not None, like.weight.device, like.weight.dtype)

    def _heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.num_heads, self.embed_dim // self.num_heads)).transpose(1, 2)

    def _keys(self, key: Tensor) -> Tensor:
        return self._heads(key)

    def _values(self, value: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
        return self._heads(value)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """`key` defaults to `query`, and `value` to `key`. The result has the query's shape.

        `key_padding_mask` is (batch, keys). `attn_mask` is (queries, keys), (batch * num_heads, queries, keys), or has
        four dimensions that broadcast to (batch, num_heads, queries, keys). `is_causal` needs no mask beside it.
        """
        key = query if key is None else key
        value = key if value is None else value
        self._check_tokens(query, key, value)
        shape, padding = query.shape, key_padding_mask
        if padding is not None:
            _check_mask("key_padding_mask", padding, padding.shape == key.shape[:-1], f"{tuple(key.shape[:-1])}")
        if query.ndim == 2:
            query, key, value, padding = query[None], key[None], value[None], None if padding is None else padding[None]
        mask = None if attn_mask is None else self._broadcastable(attn_mask, query, key)
        if is_causal and mask is not None:
            mask, is_causal = _joined(mask, _future(query, key)), False
        values = self._values(value, mask, padding, is_causal)
        queries = self._heads(self.q_proj(query))
        # Not every device takes a mask together with `is_causal`.
        if padding is not None:
            others = [mask] if mask is not None else [_future(query, key)] if is_causal else []
            mask, is_causal = functools.reduce(_joined, others, padding[:, None, None]), False
        if mask is not None:
            mask = ~mask if mask.dtype == torch.bool else mask.to(queries.dtype)
        dropout = self.dropout if self.training else 0.0
        heads = functional.scaled_dot_product_attention(queries, self._keys(key), values, mask, dropout, is_causal)
        return self.out_proj(heads.transpose(1, 2).reshape(shape))

    def _check_tokens(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        are_tokens = query.ndim == key.ndim in (2, 3) and query.shape[-1] == key.shape[-1] == self.embed_dim
        if not (are_tokens and key.shape == value.shape and query.shape[:-2] == key.shape[:-2]):
            shapes = ", ".join(str(tuple(tokens.shape)) for tokens in (query, key, value))
            raise ValueError(
                f"query, key and value must be (batch, length, {self.embed_dim}) or (length, {self.embed_dim}), with "
                f"one batch size, and as many values as keys; they are {shapes}"
            )

    def _broadcastable(self, mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
        whole = batch, heads, queries, keys = query.shape[0], self.num_heads, query.shape[1], key.shape[1]
        broadcasts = mask.ndim == 4 and all(have in (1, want) for have, want in zip(mask.shape, whole, strict=True))
        fits = broadcasts or mask.shape in ((queries, keys), (batch * heads, queries, keys))
        _check_mask("attn_mask", mask, fits, f"{(queries, keys)}, {(batch * heads, queries, keys)} or {whole}")
        return mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask


def _check_mask(name: str, mask: Tensor, fits: bool, shapes: str) -> None:
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise TypeError(f"{name} must be boolean, with True for what is hidden, or floating point; it is {mask.dtype}")
    if not fits:
        raise ValueError(f"{name} must have the shape {shapes}, not {tuple(mask.shape)}")


class EfficientAttention(_Attention):
    """Each head takes its slice of the keys and of the values as they are: 2 (d² + d) parameters."""


class OptimisedAttention(_Attention):
    """Each head takes its slice of the values as it is: 3 (d² + d) parameters."""

    def __init__(self, embed_dim: int, num_heads: int, **options: Any) -> None:
        super().__init__(embed_dim, num_heads, **options)
        self.k_proj = self._square_layer(embed_dim)

    def _keys(self, key: Tensor) -> Tensor:
        return self._heads(self.k_proj(key))


class SuperAttention(_Attention):
    """Efficient attention whose values are first mixed across positions: 2 (d² + d) + L² + L parameters.

    A shorter sequence uses the top left corner of the mixing matrix. What a mask hides stays out of the mixing too.
    """

    def __init__(self, embed_dim: int, num_heads: int, context_length: int, **options: Any) -> None:
        super().__init__(embed_dim, num_heads, **options)
        if context_length < 1:
            raise ValueError(f"context_length must be at least 1, not {context_length}")
        self.context_length = context_length
        self.alignment = self._square_layer(context_length)

    def _values(self, value: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
        length = value.shape[1]
        if length > self.context_length:
            raise ValueError(
                f"the sequence has {length} keys, but this SuperAttention has context_length={self.context_length}; "
                "shorten the sequence, or build the layer with a longer context"
            )
        weight = self.alignment.weight[:length, :length]
        if padding is not None:
            value = value.masked_fill(_hides(padding)[..., None], 0)
        if is_causal:
            weight = weight.tril()
        if mask is not None:
            # Position j may not draw on position m if some query sees j and must not see m.
            hidden = _hides(mask).expand(*mask.shape[:-1], length).to(weight.dtype)
            weight = torch.where((1 - hidden).mT @ hidden > 0, 0, weight)
        mixed = self._heads(weight @ value) if weight.ndim == 2 else weight @ self._heads(value)
        return mixed if self.alignment.bias is None else mixed + self.alignment.bias[:length, None].to(mixed.dtype)

"""Attention in which each query sees one range of keys, as under a window or in packed sequences.

The ranges become a mask function and lists of blocks, and ALiBi a score function, so nothing is stored for each pair.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygpu.backend.operators.attention import fused
from anygpu.backend.operators.own_operators import primitive
from anygpu.backend.operators.table import Call, require
from anygpu.compiler import combines
from anygpu.compiler.expressions import Apply, Expr, Position, cast, computed_index
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index, ceil_div
from anygpu.families.attention import build as attention
from anygpu.families.attention.functions import KEY, Function, Functions, Pair
from anygpu.families.attention.masks import BlockLists
from anygpu.lang.dtypes import DType, bool_, float32, int32
from anygpu.lang.values import Value, maximum, minimum

_BLOCK = 128


class Ranges(NamedTuple):
    """By batch, head and query. Each may be broadcast."""

    #: The first key that is seen, and the one after the last, as int32.
    low: Tensor
    high: Tensor
    #: Each score loses its slope, a float32, for each step from this key.
    own: Tensor
    slopes: Tensor | None

    def as_mask(self, key_count: int, bias: Tensor | None) -> Tensor:
        """With an entry for each pair."""
        keys = torch.arange(key_count, device=self.low.device)
        if self.slopes is not None:
            bias = (0 if bias is None else bias) - self.slopes[..., None] * (self.own[..., None] - keys).abs()
        is_seen = (keys >= self.low[..., None]) & (keys < self.high[..., None])
        return is_seen if bias is None else torch.where(is_seen, bias, -math.inf)


def _block_of(key: Value, rounding: Value) -> Value:
    return (maximum(key, 0) + rounding) // _BLOCK


def _lists(low: Node, high: Node, across: int) -> Iterator[Node]:
    """As `BlockLists` has them. The partial blocks include the full ones, which overrule them."""
    graph, (batch, heads, queries) = low.graph, low.shape
    rows = batch, heads, ceil_div(queries, _BLOCK)

    def query_at(index: Index) -> Index:
        return *index[:2], computed_index(minimum, index[2] * _BLOCK + index[3], queries - 1)

    def block(keys: Node, *, is_upper: bool) -> Node:
        """For each block of queries, the greatest of the keys rounded up, or the least rounded down."""
        combine, rounding = (combines.MAXIMUM, _BLOCK - 1) if is_upper else (combines.MINIMUM, 0)
        bound = graph.reduce(combine, graph.reindex(keys, (*rows, _BLOCK), query_at), [3], keepdim=False)
        return graph.map(_block_of, int32, bound, graph.constant(rounding, int32))

    for is_full in (False, True):
        first, shape = block(low, is_upper=is_full), (*rows, across)
        yield graph.map(Value.__sub__, int32, block(high, is_upper=not is_full), first)
        firsts = graph.reindex(first, shape, lambda index: index[:3])
        yield graph.map(Value.__add__, int32, firsts, graph.places_along(shape, 3, int32))


def _is_within(key: Value, low: Value, high: Value) -> Value:
    return (key >= low) & (key < high)


def _sloped(score: Value, slope: Value, key: Value, own: Value) -> Value:
    return score - slope * maximum(key - own, own - key).to(float32)


def _options(call: Call, operands: Sequence[Node], arguments: Sequence[Any]) -> attention.Options:
    (query, key, value), (low, high, own, slopes, seed, dropout, scale) = operands, arguments
    checked = fused.checked_options(query, key, value, (None, seed, dropout, False, scale))
    shape = *query.shape[:3], key.shape[2]
    require(low.shape == high.shape and low.shape[2:] == shape[2:3])
    pair, across = Pair(shape), ceil_div(shape[KEY], _BLOCK)

    def of_query(node: Node, dtype: DType = int32) -> Expr:
        require(node.dtype is dtype and node.rank == 3)
        require(all(extent in (1, whole) for extent, whole in zip(node.shape, shape, strict=False)))
        call.graph.realize(node)
        return node.at([at if extent > 1 else Affine() for at, extent in zip(pair.index, node.shape, strict=False)])

    column = cast(Position(pair.index[KEY]), int32)
    mask = Function(Apply(_is_within, bool_, column, of_query(low), of_query(high)))
    score = slopes and Function(Apply(_sloped, float32, pair.score, of_query(slopes, float32), column, of_query(own)))
    blocks = BlockLists((_BLOCK, _BLOCK), across, tuple(_lists(low, high, across)))
    return checked._replace(functions=Functions(pair, score, mask, blocks))


def _lower_forward(call: Call, query: Node, key: Node, value: Node, *arguments: Any) -> tuple[Node, Node]:
    return fused.add_forward(call, (query, key, value), _options(call, (query, key, value), arguments))


@primitive(_lower_forward)
def attention_in_ranges(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    low: Tensor,
    high: Tensor,
    own: Tensor,
    slopes: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Gives what `anygpu::attention` does."""
    return fused.forward_shapes(query, key, value)


def _lower_backward(call: Call, *arguments: Any) -> list[Node]:
    return fused.add_backward(call, arguments[:6], _options(call, arguments[1:4], arguments[6:]))


@primitive(_lower_backward)
def attention_in_ranges_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    softmax: Tensor,
    low: Tensor,
    high: Tensor,
    own: Tensor,
    slopes: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return fused.backward_shapes(upstream, query, key, value)


for _op in (attention_in_ranges, attention_in_ranges_backward):
    torch.library.impl(_op.name(), "cpu", fused.refuse)

"""The operators `anygpu::flex_attention` and its backward, with their lowerings.

`blocks` are a `BlockMask`'s lists, or empty. As in PyTorch's operator, each row's log-sum-exp and its peak are in units
of log 2.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import torch

from anygpu.backend.library import NAME
from anygpu.backend.operators.attention import fused
from anygpu.backend.operators.attention.flex.programs import PROGRAMS, lowered
from anygpu.backend.operators.table import Call, lowers, require
from anygpu.backend.tracing import Tracer
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, ceil_div
from anygpu.families.attention import build as attention
from anygpu.families.attention.functions import Function, Functions, Pair
from anygpu.families.attention.masks import BlockLists
from anygpu.families.attention.passes import LOWEST
from anygpu.lang.dtypes import float32
from anygpu.lang.values import Value, where

OPERANDS = "Tensor query, Tensor key, Tensor value"
OPTIONS = "Tensor[] blocks, SymInt[] block_size, Tensor[] captured, SymInt[] numbers, int program, float scale"
SAVED = f"Tensor upstream, Tensor? of_totals, {OPERANDS}, Tensor output, Tensor softmax"
torch.library.define(
    f"{NAME}::flex_attention",
    f"({OPERANDS}, {OPTIONS}) -> (Tensor output, Tensor softmax, Tensor totals, Tensor peaks)",
)
torch.library.define(f"{NAME}::flex_attention_backward", f"({SAVED}, {OPTIONS}) -> (Tensor, Tensor, Tensor)")
FORWARD, BACKWARD = torch.ops.anygpu.flex_attention.default, torch.ops.anygpu.flex_attention_backward.default


@torch.library.register_fake(FORWARD)
def _forward_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
    by_row = (query.new_empty((*query.shape[:3], *more), dtype=torch.float32) for more in ([2], [], []))
    return fused.empty_rows(query, value.shape[3]), *by_row


@torch.library.register_fake(BACKWARD)
def _backward_shapes(upstream: torch.Tensor, of_totals: torch.Tensor | None, *arguments: Any) -> Any:
    return fused.backward_shapes(upstream, *arguments)


for _op in (FORWARD, BACKWARD):
    torch.library.impl(_op.name(), "cpu", fused.refuse)


def _block_lists(blocks: Sequence[Node], size: Sequence[int], shape: Sequence[int]) -> BlockLists:
    rows = blocks[0].shape
    require(len(blocks) in (2, 4) and len(rows) == 3 and rows[2] >= ceil_div(shape[2], size[0]))
    require(all(extent in (1, whole) for extent, whole in zip(rows[:2], shape, strict=False)))
    require(all(each.shape[:3] == rows and each.rank == 3 + place % 2 for place, each in enumerate(blocks)))
    return BlockLists((size[0], size[1]), ceil_div(shape[3], size[1]), tuple(blocks))


def _options(call: Call, operands: Sequence[Node], options: Sequence[Any], group: int = 1) -> attention.Options:
    """With a `group` above one, the rows are the heads that share a key head, each with one query."""
    blocks, block_size, _, numbers, number, scale = options
    query, key, value = operands
    fused.checked_options(query, key, value, (None, None, 0, False, 1))
    program, shape = PROGRAMS[number], (*query.shape[:3], key.shape[2])
    pair, captured = Pair(shape), (*call.meta_args[-4], *numbers)
    batch, head, row, column = pair.index
    index = (batch, head * group + row, Affine(), column) if group > 1 else pair.index
    score, mask = (
        module and lowered(module, cast(Tracer, call.tracer), pair, index, captured)
        for module in ((call.op is BACKWARD and program.with_slope) or program.score, program.mask)
    )
    if score is None and not 0 < scale < math.inf:
        # Without a function, the kernels find each row's peak before they scale.
        score = Function(pair.score)
    lists = _block_lists(blocks, (block_size[0] * group, block_size[1]), shape) if blocks else None
    return attention.Options(None, None, 0, False, scale, Functions(pair, score, mask, lists))


def _regrouped(node: Node, heads: int) -> Node:
    """Moves heads into the rows, or back out of them."""
    place, (batch, old_heads, rows, size) = node.graph.realize(node), node.shape
    step, new_rows = place.strides[2 if rows > 1 else 1], old_heads * rows // heads
    strides = place.strides[0], step * new_rows, step, place.strides[3]
    return node.graph.placed(place.storage, (batch, heads, new_rows, size), strides, place.offset)


def _scaled_peak(peak: Value, to_exponent: Value) -> Value:
    return where(peak.equals(LOWEST), -math.inf, peak * to_exponent)


@lowers(FORWARD, meta=_forward_shapes)
def _forward(call: Call, query: Node, key: Node, value: Node, *options: Any) -> tuple[Node, ...]:
    graph, like, blocks, heads = call.graph, call.empty(call.result[0]), options[0], query.shape[1]
    # In decoding, heads that share their keys become the rows of one block, which reads those once.
    group = heads // key.shape[1] if query.shape[2] == 1 and all(each.shape[1] == 1 for each in blocks) else 1
    if group > 1:
        query, like = _regrouped(query, key.shape[1]), _regrouped(like, key.shape[1])
    checked = _options(call, (query, key, value), options, group)
    output, softmax = attention.attend(query, key, value, checked, like, fused.proven(query, value, checked))
    if group > 1:
        output, softmax = _regrouped(output, heads), _regrouped(softmax, heads)
    peaks, totals = (graph.reindex(softmax, softmax.shape[:3], lambda at, n=n: (*at, Affine((), n))) for n in (0, 1))  # type: ignore[misc]
    peaks = graph.map(_scaled_peak, float32, peaks, graph.constant(checked.to_exponent, float32))
    return output, softmax, graph.map(Value.__add__, float32, peaks, totals), peaks


@lowers(BACKWARD, meta=_backward_shapes)
def _backward(call: Call, upstream: Node, of_totals: Node | None, *arguments: Any) -> list[Node]:
    checked, graph = _options(call, arguments[:3], arguments[5:]), call.graph
    if of_totals:
        require(of_totals.dtype is float32)
        of_totals = graph.map(Value.__mul__, float32, of_totals, graph.constant(math.log2(math.e), float32))
    return fused.add_backward(call, (upstream, *arguments[:5]), checked, of_totals)

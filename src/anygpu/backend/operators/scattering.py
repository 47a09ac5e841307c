"""Sums and other reductions into places that a tensor names: embeddings' gradients, bags, segments and histograms."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.checks import checked
from anygpu.backend.operators.own_operators import primitive, widened
from anygpu.backend.operators.table import Call, decomposes, require
from anygpu.compiler.combines import SUM
from anygpu.compiler.graph import Node
from anygpu.compiler.instructions import index_type
from anygpu.families.scatter.lines import combine_lines
from anygpu.lang.values import Value, where
from anygpu.lang.view import is_below


def _line_offset(row: Value, count: Value, length: Value, start: Value) -> Value:
    return where(is_below(row, count), start + row.to(start.dtype) * length, -1)


def _lower_summed_lines(
    call: Call, values: Node, rows: Node, count: int, sources: Node | None = None, weights: Node | None = None
) -> Node:
    graph, length, dtype = call.graph, values.shape[2], index_type(call.result.numel())
    sums = graph.copy(graph.constant(0, call.dtype, call.shape))
    starts = graph.element_numbers(rows.shape, dtype, (count * length, 0))
    offsets = graph.map(_line_offset, dtype, rows, call.node(count, rows.dtype), call.node(length, dtype), starts)
    weights = weights and call.node(weights, call.dtype)
    storage = graph.realize(sums).storage
    combine_lines(storage, [(length, 1)], offsets, values, SUM, spacing=length, sources=sources, weights=weights)
    return graph.placed(storage, sums.shape, sums.strides)


@primitive(_lower_summed_lines)
def summed_lines(
    values: Tensor, rows: Tensor, count: int, sources: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """`count` lines for each batch `b`, in float32 at least. To line `rows[b, e]`, if it exists, is added
    `values[b, e]`, or `values[b, sources[b, e]] * weights[b, e]`. The caller vouches for `sources`.
    """
    shape = values.size(0), count, values.size(2)
    return values.new_empty(shape, dtype=torch.promote_types(values.dtype, torch.float32))


def occurrences(rows: Tensor, count: int) -> Tensor:
    return summed_lines(rows.new_ones((1, rows.size(0), 1), dtype=torch.float32), rows[None], count).flatten()


@decomposes(aten.embedding_dense_backward.default)
def _embedding_backward(gradient: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    require(gradient.is_floating_point() and gradient.shape[:-1] == indices.shape)
    rows = indices.masked_fill(indices == padding, -1).flatten()
    sums = summed_lines(gradient.reshape(1, rows.size(0), gradient.size(-1)), rows[None], count)[0]
    return (sums / occurrences(rows, count).clamp_min(1)[:, None] if by_frequency else sums).to(gradient.dtype)


@kernel(aten.embedding_renorm_.default)
def _embedding_renorm(table: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Scales the named rows down to `max_norm`. An index that repeats writes the same row again."""
    rows = table[indices.flatten()]
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    renormed = torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)
    return table.index_put_([indices.flatten()], renormed)


@decomposes(aten.take.default)
def _take(x: Tensor, indices: Tensor) -> Tensor:
    require(indices.dtype == torch.int64)
    return aten.index(x.flatten(), [indices]).contiguous()


@decomposes(aten.put.default)
def _put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require(indices.dtype == torch.int64 and indices.numel() == source.numel())
    flat = x.flatten().index_put([indices.flatten()], source.flatten(), accumulate)
    return torch.empty_like(x).copy_(flat.view(x.shape))


@decomposes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, **options: bool) -> Tensor:
    require(reduce in ("prod", "mean", "amax", "amin") and indices.ndim <= 1 and x.ndim == source.ndim)
    lines, source = torch.atleast_1d(x).movedim(dim, -1), torch.atleast_1d(source).movedim(dim, -1)
    require(source.shape == (*lines.shape[:-1], indices.numel()))
    spread = indices.flatten().expand(source.shape).movedim(-1, dim)
    return torch.atleast_1d(x).scatter_reduce(dim, spread, source.movedim(-1, dim), reduce, **options).view(x.shape)


def _segment_numbers(data: Tensor, lengths: Tensor | None, offsets: Tensor | None, axis: int) -> tuple[Tensor, int]:
    """For each element its segment, and the segments' count, which is also the number of elements in none."""
    bounds = offsets if lengths is None else torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    assert bounds is not None
    require(data.is_floating_point() and axis == bounds.ndim - 1 and bounds.shape[:-1] == data.shape[:axis])
    count = bounds.size(-1) - 1
    places = torch.arange(data.size(axis), device=data.device).expand(data.shape[: axis + 1])
    numbers = torch.searchsorted(bounds, places, right=True) - 1
    return numbers.masked_fill(numbers < 0, count)[(..., *[None] * (data.ndim - axis - 1))].expand(data.shape), count


_SEGMENT_REDUCTIONS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def _by_segment(data: Tensor, numbers: Tensor, count: int, axis: int, reduce: str, initial: Any = None) -> Tensor:
    """Reduces each segment, and one more for the elements that lie in none."""
    how, identity = _SEGMENT_REDUCTIONS[reduce]
    shape = *data.shape[:axis], count + 1, *data.shape[axis + 1 :]
    return data.new_full(shape, identity if initial is None else initial).scatter_reduce_(axis, numbers, data, how)


@decomposes(aten.segment_reduce.default)
def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    require(indices is None)
    reduce, axis = reduce.removeprefix("a"), axis % data.ndim
    if lengths is not None and not unsafe:
        covers = (lengths >= 0) & (lengths.sum(-1, keepdim=True) == data.size(axis))
        lengths = checked(
            lengths, covers, "segment_reduce: lengths must not be negative, and must sum to the data's size"
        )
    segments = *_segment_numbers(data, lengths, offsets, axis), axis
    totals = _by_segment(data, *segments, reduce, initial)
    if reduce == "mean":
        sizes = _by_segment(torch.ones_like(data, dtype=torch.int32), *segments, "sum")
        totals = totals / (sizes if initial is None else sizes.clamp_min(1))
    return totals.narrow(axis, 0, segments[1]).clone()


@decomposes(aten._segment_reduce_backward.default)
def _segment_reduce_backward(
    gradient: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Any = None,
) -> Tensor:
    reduce, axis = reduce.removeprefix("a"), axis % data.ndim
    numbers, count = _segment_numbers(data, lengths, offsets, axis)

    def of_segment(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.movedim(axis, -1), (0, 1)).movedim(-1, axis).gather(axis, numbers)

    def over_segment(values: Tensor, how: str = "sum", start: Any = None) -> Tensor:
        return _by_segment(values, numbers, count, axis, how, start).gather(axis, numbers)

    gradient = of_segment(gradient)
    if reduce == "sum":
        return gradient
    if reduce == "prod":
        # The product of the others, without dividing by zero.
        is_zero = (data == 0).int()
        factors = data.masked_fill(data == 0, 1)
        return gradient * over_segment(factors, "prod", initial) / factors * (over_segment(is_zero) == is_zero)
    shares = (
        torch.ones_like(data, dtype=torch.bool) if reduce == "mean" else (data == of_segment(output)) | data.isnan()
    )
    return torch.where(shares, gradient / over_segment(shares.int()), 0)


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """Counts into bins over a range that is settled already."""
    require(bins > 0 and -math.inf < low < high < math.inf and not (x.is_complex() or x.dtype == torch.bool))
    if x.is_floating_point():
        wide = widened(x.flatten())
        numbers = ((wide - low) * bins / (high - low)).clamp_max(bins - 1)
    else:
        # As on CUDA, the bounds of integers are whole and the arithmetic is exact.
        wide, low, high = x.flatten().long(), int(low), int(high)
        require(low < high)
        numbers = ((wide - low) * bins // (high - low)).clamp_max(bins - 1)
    places = torch.where((wide >= low) & (wide <= high), numbers, bins).int()
    ones = torch.ones_like(places, dtype=torch.int64)
    return ones.new_zeros(bins + 1).index_add_(0, places, ones)[:bins].to(x.dtype)

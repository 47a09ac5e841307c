"""Sorting, selection and searching. NaN is the largest value, and equal values keep their order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import laid_out_like, primitive
from anygpu.backend.operators.table import Call, decomposes, require
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.families.elementwise import random
from anygpu.families.sort.build import search, smallest, sort_keys, sorted_rows
from anygpu.lang.dtypes import int32, uint32


def _lower_first_places(call: Call, x: Node, count: int, descending: bool) -> Node:
    if not call.result.numel():
        return call.empty(call.result)
    return smallest(sort_keys(x, descending), count)


@primitive(_lower_first_places)
def _first_places(x: Tensor, count: int, descending: bool) -> Tensor:
    return x.new_empty((x.size(0), count), dtype=torch.int64)


def _lower_sorted_rows(call: Call, x: Node, descending: bool) -> tuple[Node, ...]:
    return sorted_rows(x, descending) if x.size else tuple(map(call.empty, call.result))


@primitive(_lower_sorted_rows)
def _sorted_rows(x: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


def _as_rows(x: Tensor, dim: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The lines along `dim` as the rows of a matrix, and what arranges a result for each row as those lines are."""
    require(not x.is_complex())
    lines = torch.atleast_1d(x).movedim(dim, -1)
    *outer, length = lines.shape
    require(length <= int32.highest, "for rows of 2³¹ elements")

    def as_lines(rows: Tensor) -> Tensor:
        return rows.view(*outer, rows.size(1)).movedim(-1, dim)

    return lines.reshape(math.prod(outer), length), as_lines


def first_places(x: Tensor, dim: int, count: int | None = None, descending: bool = False) -> Tensor:
    """The indices along `dim` of the first `count` elements in sorted order: by default, of all."""
    rows, as_lines = _as_rows(x, dim)
    places = as_lines(_first_places(rows, rows.size(1) if count is None else count, descending))
    return places if x.ndim else places.sum()


@decomposes(aten.sort.stable)
def _sort(x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    (rows, as_lines), like = _as_rows(x, dim), torch.empty_like(x)
    values, places = (laid_out_like(as_lines(each).view(x.shape), like) for each in _sorted_rows(rows, descending))
    return values, places


@decomposes(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    require(0 <= k <= torch.atleast_1d(x).size(dim) and x.dtype != torch.bool)
    places = first_places(x, dim, k, largest).contiguous()
    return x.gather(dim, places), places


def _picked(x: Tensor, dim: int, places: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The elements at `places`, which has one index for each line, and those places."""
    values = x.gather(dim, places)
    return (values, places.contiguous()) if keepdim else (values.squeeze(dim), places.squeeze(dim).contiguous())


def _length(x: Tensor, dim: int) -> int:
    length = torch.atleast_1d(x).size(dim)
    require(length)
    return length


@decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    require(1 <= k <= _length(x, dim) and x.dtype != torch.bool)
    places = first_places(x, dim, k)
    return _picked(x, dim, places.narrow(dim, k - 1, 1) if x.ndim else places, keepdim)


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool) -> tuple[Tensor, Tensor]:
    require(x.dtype != torch.bool)
    length, numbers = _length(x, dim), (~x.isnan()).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp_min(0) >> 1
    # The first NaN follows the numbers.
    rank = rank if skips_nan else torch.where(numbers < length, numbers, rank)
    return _picked(x, dim, first_places(x, dim).gather(dim, rank), keepdim)


def _median_of_all(x: Tensor, *, skips_nan: bool) -> Tensor:
    if not x.numel():
        return x.new_full((), math.nan)
    return _median(x.flatten(), 0, skips_nan=skips_nan)[0]


for _packet in (aten.median, aten.nanmedian):
    decomposes(_packet.dim)(functools.partial(_median, skips_nan=_packet is aten.nanmedian))
    decomposes(_packet.default)(functools.partial(_median_of_all, skips_nan=_packet is aten.nanmedian))


def _positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, to be broadcast."""
    return torch.arange(x.size(dim), device=x.device).view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The commonest value, found at the end of the first of the longest runs in sorted order."""
    _length(x, dim)
    ordered, places = x.sort(dim)
    if x.ndim:
        at = _positions(x, dim)
        starts_a_run = ordered != ordered.gather(dim, (at - 1).clamp_min(0).expand_as(x))
        lengths = at - (at * starts_a_run).cummax(dim).values
        places = places.gather(dim, lengths.argmax(dim, keepdim=True))
    return _picked(x, dim, places, keepdim)


@primitive(lambda call, sequences, values, right, dtype: search(sequences, values, call.dtype, right))
def _search(sequences: Tensor, values: Tensor, right: bool, dtype: torch.dtype) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


@decomposes(aten.searchsorted)
def _searchsorted(
    sequences: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    common = torch.result_type(sequences, values)
    values = values if isinstance(values, Tensor) else sequences.new_zeros((), dtype=common) + values
    require(side in (None, "right") or (side == "left" and not right))
    require(sequences.ndim == 1 or (sequences.ndim and values.ndim and sequences.shape[:-1] == values.shape[:-1]))
    require(common != torch.bool and not common.is_complex)
    if sorter is not None:
        require(sorter.shape == sequences.shape and sorter.dtype == torch.int64)
        sequences = sequences.gather(-1, sorter)
    rows = math.prod(sequences.shape[:-1])
    matrices = sequences.reshape(rows, sequences.size(-1)), values.reshape(rows, values.numel() // max(rows, 1))
    dtype = torch.int32 if out_int32 else torch.int64
    places = _search(*(each.to(common) for each in matrices), right or side == "right", dtype)
    return places.view(values.shape)


@decomposes(aten.bucketize)
def _bucketize(values: Any, boundaries: Tensor, **options: bool) -> Tensor:
    require(boundaries.ndim == 1)
    return _searchsorted(boundaries, values, **options)  # type: ignore[arg-type]


def _lower_shuffled(call: Call, like: Node) -> Node:
    sizes = (call.node(size, uint32) for size in (like.size, math.isqrt(like.size)))
    numbers = call.graph.element_numbers(call.shape, uint32)
    return call.graph.map(random.shuffled, uint32, numbers, call.tracer.seed(), *sizes, cost=32 * EXPENSIVE)


@primitive(_lower_shuffled)
def _shuffled(like: Tensor) -> Tensor:
    return torch.empty_like(like)


@decomposes(aten.randperm)
def _randperm(count: int, *, dtype: torch.dtype | None = torch.int64, **_: Any) -> Tensor:
    """A random permutation. A short one sorts keys of 63 bits, since ties would favour the identity."""
    dtype = dtype or torch.int64
    require(0 <= count <= (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max) + 1)
    keys = torch.empty(count, dtype=torch.int64, device="meta")
    return (_shuffled(keys) if 1 << 16 <= count <= 1 << 31 else first_places(keys.random_(), 0)).to(dtype)

"""Operators that count values, and wait for the device to learn a size or a range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import eager
from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.checks import checked
from anygpu.backend.operators.own_operators import fused, widened

Distinct = tuple[Tensor, Tensor, Tensor]
_WRONG_SIZE = "repeat_interleave: output_size is not the sum of the repeats"


@fused
def _run_starts(lines: Tensor) -> Tensor:
    """For each line of a matrix, whether it differs from the one before it."""
    return torch.nn.functional.pad((lines[1:] != lines[:-1]).any(1), (1, 0), value=True)[: len(lines)]


def _distinct(lines: Tensor, order: Tensor | None, wants_inverse: bool, wants_counts: bool) -> Distinct:
    """The first line of each run of equal ones. `order` tells where each line stood before it was sorted."""
    starts_a_run = _run_starts(lines)
    starts = starts_a_run.nonzero().flatten()
    inverse, counts = starts.new_empty(0), starts.new_empty(0)
    if wants_inverse:
        numbers = starts_a_run.cumsum(0) - 1
        inverse = numbers if order is None else torch.empty_like(numbers).scatter_(0, order, numbers)
    if wants_counts:
        counts = starts.diff(append=starts.new_full((1,), len(lines)))
    return lines.index_select(0, starts), inverse, counts


def _distinct_elements(x: Tensor, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Distinct:
    elements, order = x.flatten().sort() if sorts else (x.flatten(), None)
    values, inverse, counts = _distinct(elements[:, None], order, wants_inverse, wants_counts)
    return values.flatten(), inverse.view(x.shape) if wants_inverse else inverse, counts


def _lexical_order(lines: Tensor) -> Tensor:
    """The order that sorts the lines. It ranks each column, then pairs of neighbours by their ranks, and so on."""
    keys = lines.t()
    while len(keys) > 1:
        ordered, order = keys.sort()
        steps = torch.nn.functional.pad(ordered[:, 1:] != ordered[:, :-1], (1, 0))
        ranks = torch.empty_like(order).scatter_(1, order, steps.cumsum(1))
        ranks = torch.nn.functional.pad(ranks, (0, 0, 0, len(ranks) % 2))
        keys = ranks[::2] * len(lines) + ranks[1::2]
    return keys[0].argsort()


def _distinct_slices(x: Tensor, dim: int, sorts: bool) -> Distinct:
    # Raises as PyTorch does where there is no such dimension.
    x.size(dim)
    slices = x.movedim(dim, 0)
    if 0 in slices.shape[1:]:
        raise RuntimeError("There are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    lines = slices.reshape(len(slices), math.prod(slices.shape[1:]))
    order = _lexical_order(lines) if sorts and len(lines) else None
    values, inverse, counts = _distinct(lines if order is None else lines[order], order, True, True)
    return values.view(len(values), *slices.shape[1:]).movedim(0, dim), inverse, counts


@kernel(aten._unique2.default)
def _unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Distinct:
    return _distinct_elements(x, True, return_inverse, return_counts)


@kernel(aten._unique.default)
def _unique_without_counts(*args: Any) -> tuple[Tensor, Tensor]:
    return _unique(*args)[:2]


@kernel(aten.unique_dim.default)
def _unique_slices(x: Tensor, dim: int, *_: bool) -> Distinct:
    return _distinct_slices(x, dim, True)


@kernel(aten.unique_dim_consecutive.default)
def _consecutive_slices(x: Tensor, dim: int, *_: bool) -> Distinct:
    return _distinct_slices(x, dim, False)


@kernel(aten.unique_consecutive.default)
def _consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Distinct:
    if dim is None or (dim == 0 and x.ndim == 1):
        return _distinct_elements(x, False, return_inverse, return_counts)
    return _distinct_slices(x, dim, False)


def _extremes(x: Tensor) -> list[Any]:
    return torch.stack(x.aminmax()).tolist()


@fused
def _checked_ends(repeats: Tensor, ends: Tensor, size: int) -> Tensor:
    return checked(checked(ends, ends[-1:] == size, _WRONG_SIZE), repeats >= 0, "repeats can not be negative")


@kernel(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """Each index as often as `repeats` says. With `output_size` the device makes the checks, and nothing waits."""
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("repeat_interleave only accepts a 1D vector of int32 or int64 as repeats")
    if output_size and not len(repeats):
        raise RuntimeError(_WRONG_SIZE)
    ends = repeats.cumsum(0)
    if output_size is not None:
        ends = _checked_ends(repeats, ends, output_size)
    else:
        least, output_size = torch.stack([repeats.min(), ends[-1]]).tolist() if len(repeats) else (0, 0)
        if least < 0:
            raise RuntimeError("repeats can not be negative")
    places = torch.arange(output_size, device=repeats.device)
    return torch.searchsorted(ends, places, right=True, out_int32=repeats.dtype == torch.int32)


@kernel(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    is_integral = not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)
    least, most = _extremes(x) if x.ndim == 1 and is_integral else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = x.new_ones((), dtype=torch.int64).expand(x.shape)
    elif weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, x.long(), weights)


def _require_range(name: str, low: float, high: float) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise RuntimeError(f"torch.{name}: range of [{low:g}, {high:g}] is not finite")
    if low > high:
        raise RuntimeError(f"torch.{name}: max must be larger than min")


@kernel(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    if not x.is_floating_point():
        low, high = int(low), int(high)
    if low == high and x.numel():
        low, high = _extremes(x)
    _require_range("histc", low, high)
    return eager.run(aten.histc.default, x, bins, *((low - 1, high + 1) if low == high else (low, high)))


@kernel(aten._histogramdd_bin_edges.default)
def _bin_edges(points: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: Any) -> list[Tensor]:
    if points.ndim < 2 or len(bins) != points.size(-1):
        raise RuntimeError("histogramdd: The size of bins must be equal to the innermost dimension of the input.")
    if range is not None and len(range) != 2 * len(bins):
        raise RuntimeError(f"torch.histogramdd: range should have {2 * len(bins)} elements, but got {len(range)}")
    edges = []
    for dim, count in enumerate(bins):
        low, high = range[2 * dim : 2 * dim + 2] if range else _extremes(points[..., dim]) if points.numel() else (0, 1)
        _require_range("histogramdd", low, high)
        margin = 0.5 * (low == high)
        edges.append(torch.linspace(low - margin, high + margin, count + 1, dtype=points.dtype, device=points.device))
    return edges


@fused
def _binned(points: Tensor, edges: list[Tensor], weights: Tensor, density: bool) -> Tensor:
    shape = [len(each) - 1 for each in edges]
    places, inside = weights.new_zeros((), dtype=torch.int64), weights.new_ones((), dtype=torch.bool)
    for x, bounds, count in zip(points.unbind(1), edges, shape, strict=True):
        places = places * count + (torch.searchsorted(bounds, x, right=True) - 1).clamp(0, count - 1)
        inside = inside & (x >= bounds[0]) & (x <= bounds[-1])
    weights = widened(torch.where(inside, weights, 0))
    totals = weights.new_zeros(math.prod(shape)).index_add_(0, places, weights).view(shape)
    if density:
        totals = totals / totals.sum()
        for dim, bounds in enumerate(edges):
            totals = totals / bounds.diff().view(-1, *itertools.repeat(1, len(shape) - dim - 1))
    return totals.to(points.dtype)


@kernel(aten._histogramdd_from_bin_tensors.default)
def _histogram_in(
    points: Tensor, edges: list[Tensor], *, weight: Tensor | None = None, density: bool = False
) -> Tensor:
    if points.ndim < 2 or len(edges) != points.size(-1) or any(each.ndim != 1 or len(each) < 2 for each in edges):
        raise RuntimeError("torch.histogramdd: expected one sequence of at least two bin edges for each dimension")
    weights = points.new_ones(()).expand(points.shape[:-1]) if weight is None else weight
    if weights.numel() * len(edges) != points.numel() or any(each.dtype != points.dtype for each in (*edges, weights)):
        raise RuntimeError("torch.histogramdd: weights and bins must have the input's dtype, and each point one weight")
    return _binned(points.flatten(0, -2), edges, weights.flatten(), density)


@kernel(aten._histogramdd_from_bin_cts.default)
def _histogram_over(
    points: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **options: Any
) -> Tensor:
    return _histogram_in(points, _bin_edges(points, bins, range=range), **options)


@kernel(aten.histogram.bins_tensor, aten.histogram.bin_ct)
def _histogram(
    x: Tensor, bins: Tensor | int = 100, *, range: Sequence[float] | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    points = x.reshape(-1, 1)
    edges = [bins.clone()] if isinstance(bins, Tensor) else _bin_edges(points, [bins], range=range)
    return _histogram_in(points, edges, **options), edges[0]

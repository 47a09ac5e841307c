"""Quantisation-aware training: rounding to a grid of integers and back, and the observer that fits the grid."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.checks import checked
from anygpu.backend.operators.own_operators import stored, widened
from anygpu.backend.operators.table import decomposes, require

#: The observer's least scale, and its scale for a range of nothing but zero.
_LEAST_SCALE, _SCALE_OF_ZEROS = 6.1e-5, 0.1
_OUTSIDE = "`zero_point` must be between `quant_min` and `quant_max`"


def _on_grid(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The nearest point of the grid, counted from `zero`, and whether the grid reaches that far.

    As on the CPU, a zero point that is a float is added before the rounding, which decides ties.
    """
    require(x.is_floating_point() and low <= high)
    steps = widened(x) * scale.float().reciprocal()
    point = (steps + zero).round() if zero.is_floating_point() else steps.round() + zero
    return torch.where(point >= low, point.clamp_max(high), low) - zero, (point >= low) & (point <= high)


def _rounded(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    steps, is_inside = _on_grid(x, scale, zero, low, high)
    return (steps.float() * scale.float()).to(x.dtype), is_inside


def _one(value: Tensor) -> Tensor:
    require(value.numel() == 1)
    return value.reshape(())


def _along(axis: int, x: Tensor, values: Tensor) -> Tensor:
    require(0 <= axis < x.ndim and values.shape == (x.size(axis),))
    return values.view(-1, *[1] * (x.ndim - 1 - axis))


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _by_numbers(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    require(low <= zero <= high)
    return _rounded(x, x.new_full((), scale, dtype=torch.float32), x.new_full((), zero, dtype=torch.int64), low, high)


def _rounded_if(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    (result, is_inside), is_off = _rounded(x, scale, zero.int(), low, high), _one(enabled) == 0
    return torch.where(is_off, x, result), is_inside | is_off


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _by_tensors(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _rounded_if(x, _one(scale), _one(zero), enabled, low, high)


@decomposes(aten.fake_quantize_per_channel_affine_cachemask.default)
def _by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    require(scale.dtype in (torch.float32, torch.bfloat16) and zero.dtype in (torch.int32, torch.float32, torch.half))
    zero = zero if zero.is_floating_point() else checked(zero, (zero >= low) & (zero <= high), _OUTSIDE)
    return _rounded(x, _along(axis, x, scale), _along(axis, x, zero), low, high)


def _whole(zero: Tensor, low: int, high: int) -> Tensor:
    return zero.round().clamp(low, high).int()


@decomposes(aten._fake_quantize_learnable_per_tensor_affine.default)
def _learned(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float = 1.0) -> Tensor:
    return _rounded(x, _one(scale), _whole(_one(zero), low, high), low, high)[0]


@decomposes(aten._fake_quantize_learnable_per_channel_affine.default)
def _learned_by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, *_: float) -> Tensor:
    return _rounded(x, _along(axis, x, scale), _along(axis, x, _whole(zero, low, high)), low, high)[0]


def _gradients(
    upstream: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For the input, and each element's part of those for the scale and the zero point."""
    require(upstream.shape == x.shape)
    steps, is_inside = _on_grid(x, scale, zero, low, high)
    weights, scale = upstream.float() * factor, scale.float()
    for_scale = torch.where(is_inside, (steps * scale - x) * scale.reciprocal(), steps)
    return upstream * is_inside, weights * for_scale, torch.where(is_inside, 0, -weights * scale)


@decomposes(aten._fake_quantize_learnable_per_tensor_affine_backward.default)
def _learned_backward(
    upstream: Tensor, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, factor: float = 1.0
) -> tuple[Tensor, ...]:
    # Unlike the forward pass, the CPU's kernel rounds the zero point by truncation.
    zero = (_one(zero) + 0.5).clamp(low, high).trunc().float()
    for_x, *parts = _gradients(upstream, x, _one(scale), zero, low, high, factor)
    return for_x, *(each.sum().view(1) for each in parts)


@decomposes(aten._fake_quantize_learnable_per_channel_affine_backward.default)
def _learned_by_channel_backward(
    upstream: Tensor, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, factor: float = 1.0
) -> tuple[Tensor, ...]:
    grid = _along(axis, x, scale), _along(axis, x, _whole(zero, low, high).float())
    for_x, *parts = _gradients(upstream, x, *grid, low, high, factor)
    return for_x, *(each.sum_to_size(grid[0].shape).view(-1) for each in parts)


def _fitted(least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of a grid that covers a range, and zero."""
    least, most, count = least.clamp_max(0), most.clamp_min(0), high - low
    scale = (most - least) / count
    zero = low - least / scale
    if is_symmetric:
        has_both_signs = (least < 0) & (most > 0)
        below, above = count // 2 + 1, count // 2
        wider = torch.maximum(-least / below, most / above) * ((below + above) / count)
        scale, zero = torch.where(has_both_signs, wider, scale), torch.where(has_both_signs, (low + high) / 2, zero)
    is_empty = scale.reciprocal().isinf()
    zero = torch.where(is_empty, low if abs(low) < abs(high) else high, zero)
    return torch.where(is_empty, _SCALE_OF_ZEROS, scale.clamp_min(_LEAST_SCALE)), _whole(zero, low, high)


def _observe(
    state: list[Tensor], x: Tensor, switches: list[Tensor], weight: float, grid: list[int], is_symmetric: bool
) -> None:
    """Moves the running range towards that of `x`, and fits the scale and the zero point. Each has a switch."""
    least, most, scale, zero = state
    observes, fits = (_one(each) != 0 for each in switches)
    rows, ends = x.reshape(least.numel(), -1), []
    for running, present in ((least, rows.amin(1)), (most, rows.amax(1))):
        present = present.to(running.dtype).view(running.shape)
        moved = torch.where(running.isinf(), present, running + weight * (present - running))
        ends.append(stored(torch.where(observes, moved, running)))
        running.copy_(ends[-1])
    for target, value in zip((scale, zero), _fitted(ends[0], ends[1], grid[0], grid[1], is_symmetric), strict=True):
        target.copy_(torch.where(fits, value.view(target.shape), target))


_fused_observe, _fused_rounded_if = fused(_observe, ("state",)), fused(_rounded_if)


@kernel(aten._fused_moving_avg_obs_fq_helper.default)
def _observe_and_round(
    x: Tensor,
    observes: Tensor,
    enabled: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    weight: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool = False,
    is_symmetric: bool = False,
) -> tuple[Tensor, Tensor]:
    if by_channel and (axis != 0 or not x.ndim):
        raise RuntimeError("Per-channel FakeQuant in fused_moving_avg_obs_fake_quant is only supported on axis == 0")
    if by_channel and not least.numel():
        for each in (least, most, scale, zero):
            each.resize_(x.size(axis))
        least.fill_(math.inf)
        most.fill_(-math.inf)
    _fused_observe([least, most, scale, zero], x, [observes, enabled], weight, [low, high], is_symmetric)
    scale, zero = (_along(axis, x, each) if by_channel else each.view(()) for each in (scale, zero))
    return _fused_rounded_if(x, scale, zero, enabled, low, high)

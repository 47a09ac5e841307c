"""The parts of `SyncBatchNorm` between its collectives. PyTorch has them for GPUs alone.

Channels are the second axis. Statistics of half precision are float32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import widened
from anygpu.backend.operators.table import decomposes


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along(x: Tensor, by_channel: Tensor) -> Tensor:
    return by_channel.reshape(x.shape[1], *[1] * (x.ndim - 2))


def _scale(x: Tensor, inverse_deviation: Tensor, weight: Tensor | None) -> Tensor:
    return _along(x, inverse_deviation if weight is None else inverse_deviation * weight)


@decomposes(aten.batch_norm_stats)
def _own_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(x), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


@decomposes(aten.batch_norm_gather_stats_with_counts)
def _joint_statistics(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Joins the ranks' statistics, a row from each. The variance is that within the ranks plus that between them."""
    means, counts = widened(means), widened(counts).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    within = (widened(inverse_deviations).square().reciprocal() - eps).clamp_min(0)
    squares = ((within + (means - mean).square()) * counts).sum(0)
    for running, present in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.copy_(widened(running) * (1 - momentum) + present * momentum)
    return mean, (squares / total + eps).rsqrt()


@decomposes(aten.batch_norm_gather_stats)
def _joint_statistics_of_equal_ranks(x: Tensor, means: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return aten.batch_norm_gather_stats_with_counts(
        x, means, *args[:-1], widened(means).new_full(means.shape[:1], args[-1])
    )


@decomposes(aten.batch_norm_elemt)
def _normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_deviation: Tensor, eps: float
) -> Tensor:
    result = (widened(x) - _along(x, mean)) * _scale(x, inverse_deviation, weight)
    return (result if bias is None else result + _along(x, bias)).to(x.dtype)


@decomposes(aten.batch_norm_backward_reduce)
def _own_sums(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    """The two sums that the ranks add up, and this rank's gradients of the weight and the bias."""
    plain = widened(gradient).sum(_other_axes(x))
    centred = (widened(gradient) * (widened(x) - _along(x, mean))).sum(_other_axes(x))
    dtype = (plain if weight is None else weight).dtype
    return plain, centred, (centred * inverse_deviation).to(dtype), plain.to(dtype, copy=True)


@decomposes(aten.batch_norm_backward_elemt)
def _input_gradient(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    through_variance = (widened(x) - _along(x, mean)) * _along(x, inverse_deviation.square() * centred_sum / total)
    projected = widened(gradient) - _along(x, plain_sum / total) - through_variance
    return (projected * _scale(x, inverse_deviation, weight)).to(x.dtype)

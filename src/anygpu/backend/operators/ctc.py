"""Connectionist temporal classification. The lengths are checked on the host, as they are for CUDA.

`ctc_loss` is served whole where it can be: its lengths then go to the device once, and the sums from both ends are made
side by side. PyTorch's own two operators serve the other calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import whole
from anygpu.backend.fusing import fused
from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.losses import MEAN, NONE
from anygpu.backend.operators.own_operators import primitive, widened
from anygpu.backend.operators.table import Call
from anygpu.backend.private import dispatcher
from anygpu.compiler.graph import Node
from anygpu.families.ctc.build import sum_paths
from anygpu.lang.ir import KernelError

Lengths = Tensor | Sequence[int]
_INDEX_DTYPES = torch.int32, torch.int64


def _lower_path_sums(call: Call, emissions: Node, labels: Node, layout: Node, backwards: list[bool]) -> list[Node]:
    sums = [call.empty(result) for result in call.result]
    sum_paths(emissions, labels, layout, sums, backwards)
    return sums


@primitive(_lower_path_sums)
def _path_sums(emissions: Tensor, labels: Tensor, layout: Tensor, backwards: list[bool]) -> list[Tensor]:
    return [emissions.new_empty(emissions.shape) for _ in backwards]


def _labels(targets: Tensor, layout: Tensor, longest: int, blank: int) -> Tensor:
    """Each state's label. `layout` has a sequence's steps, states and first target."""
    if not longest:
        return layout.new_full((layout.size(0), 1), blank)
    states = torch.arange(2 * longest + 1, device=layout.device)
    is_target = (states & 1 == 1) & (states < layout[:, 1:2])
    chosen = targets.flatten()[torch.where(is_target, layout[:, 2:] + (states >> 1), 0)]
    return torch.where(is_target, chosen.long(), blank)


def _emissions(scores: Tensor, labels: Tensor) -> Tensor:
    """Each state's score at each step."""
    return widened(scores.transpose(0, 1).gather(2, labels[:, None].expand(-1, scores.size(0), -1)))


def _losses(sums: Tensor, layout: Tensor) -> Tensor:
    steps, states = layout[:, :1], layout[:, 1:2]
    last = sums.gather(1, (steps - 1).clamp_min(0)[:, None].expand(-1, 1, sums.size(2)))[:, 0]
    ends = last.masked_fill(torch.arange(sums.size(2), device=sums.device) < states - 2, -math.inf)
    return -ends.logsumexp(1).masked_fill(((steps == 0) & (states == 1))[:, 0], 0)


def _gradient(
    upstream: Tensor,
    scores: Tensor,
    labels: Tensor,
    layout: Tensor,
    losses: Tensor,
    through: Tensor,
    zero_infinity: bool,
) -> Tensor:
    """`through` adds the sums from both ends, and so has each emission twice."""
    occupancy = (through - _emissions(scores, labels) + losses[:, None, None]).exp()
    occupancy = occupancy.masked_fill(through == -math.inf, 0)
    by_class = occupancy.new_zeros(scores.shape)
    by_class.transpose(0, 1).scatter_add_(2, labels[:, None].expand(occupancy.shape), occupancy)
    result = (scores.exp() - by_class) * upstream[:, None]
    result = result.masked_fill((losses == math.inf)[:, None], 0 if zero_infinity else math.nan)
    is_beyond = torch.arange(scores.size(0), device=scores.device)[:, None] >= layout[:, 0]
    return result.masked_fill(is_beyond[..., None], 0).to(scores.dtype)


@fused
def _ctc_forward(scores: Tensor, targets: Tensor, layout: Tensor, longest: int, blank: int) -> tuple[Tensor, Tensor]:
    labels = _labels(targets, layout, longest, blank)
    (sums,) = _path_sums(_emissions(scores, labels), labels, layout, [False])
    return _losses(sums, layout).to(scores.dtype), sums


@fused
def _ctc_backward(
    gradient: Tensor,
    scores: Tensor,
    targets: Tensor,
    layout: Tensor,
    losses: Tensor,
    sums: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    labels = _labels(targets, layout, sums.size(2) // 2, blank)
    (from_the_end,) = _path_sums(_emissions(scores, labels), labels, layout, [True])
    return _gradient(gradient, scores, labels, layout, losses, sums + from_the_end, zero_infinity)


def _listed(lengths: Lengths) -> list[int]:
    return lengths.flatten().tolist() if isinstance(lengths, Tensor) else list(lengths)


def _layout(scores: Tensor, targets: Tensor, *lengths: Lengths) -> tuple[Tensor, int]:
    """Checks the lengths. Gives them as the `layout` that `_labels` takes, and the longest target's length."""
    steps, sizes = map(_listed, lengths)
    if scores.ndim != 3 or targets.ndim not in (1, 2) or not scores.numel():
        raise RuntimeError("ctc_loss expects log_probs of 3 dimensions that is not empty, and targets of 1 or 2")
    for name, given, most in (("input", steps, len(scores)), ("target", sizes, targets.size(-1))):
        if len(given) != scores.size(1):
            raise RuntimeError(f"{name}_lengths must be of size batch_size")
        if not 0 <= min(given) <= max(given) <= most:
            raise RuntimeError(f"Expected {name}_lengths to have values from 0 to {most}, but got {given}")
    starts = list(itertools.accumulate(sizes if targets.ndim == 1 else [targets.size(1)] * len(sizes), initial=0))
    if starts[-1] != targets.numel():
        raise RuntimeError(f"Expected targets to have {starts[-1]} elements, but got {targets.numel()}")
    rows = [(count, 2 * size + 1, start) for count, size, start in zip(steps, sizes, starts, strict=False)]
    return torch.tensor(rows, device="cpu").to(scores.device), max(sizes)


@kernel(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def _loss(
    scores: Tensor, targets: Tensor, steps: Lengths, sizes: Lengths, blank: int = 0, zero_infinity: bool = False
) -> tuple[Tensor, Tensor]:
    layout, longest = _layout(scores, targets, steps, sizes)
    if not 0 <= blank < scores.size(2):
        raise RuntimeError("blank must be in label range")
    return _ctc_forward(scores, targets.to(scores.device), layout, longest, blank)


@kernel(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def _loss_backward(
    gradient: Tensor,
    scores: Tensor,
    targets: Tensor,
    steps: Lengths,
    sizes: Lengths,
    losses: Tensor,
    sums: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    layout = _layout(scores, targets, steps, sizes)[0]
    return _ctc_backward(gradient, scores, targets.to(scores.device), layout, losses, sums, blank, zero_infinity)


def _weighted(values: Tensor, layout: Tensor, reduction: int) -> Tensor:
    """A value for each sequence, times what its loss counts for in the result."""
    if reduction == MEAN:
        return values / ((layout[:, 1] >> 1).clamp_min(1) * layout.size(0))
    return values.expand(layout.size(0))


@fused
def _ctc_whole(
    scores: Tensor, targets: Tensor, layout: Tensor, longest: int, blank: int, reduction: int, zero_infinity: bool
) -> list[Tensor]:
    labels = _labels(targets, layout, longest, blank)
    sums = _path_sums(_emissions(scores, labels), labels, layout, [False, True])
    losses = _losses(sums[0], layout)
    counted = _weighted(losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses, layout, reduction)
    return [counted.clone() if reduction == NONE else counted.sum(), labels, losses, *sums]


@fused
def _ctc_whole_backward(
    upstream: Tensor,
    scores: Tensor,
    layout: Tensor,
    labels: Tensor,
    losses: Tensor,
    sums: list[Tensor],
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    weighted = _weighted(upstream, layout, reduction)
    return _gradient(weighted, scores, labels, layout, losses, sums[0] + sums[1], zero_infinity)


class CtcLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, targets: Tensor, lengths: list[list[int]], options: tuple[Any, ...]
    ) -> Tensor:
        layout, longest = _layout(scores, targets, *lengths)
        loss, *saved = _ctc_whole(scores, targets, layout, longest, *options)
        ctx.save_for_backward(scores, targets, layout, *saved)
        ctx.lengths, ctx.options = lengths, options
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (scores, targets, layout, labels, losses, *sums), (blank, reduction, zeroes) = ctx.saved_tensors, ctx.options
        if dispatcher.is_plain_gradient(upstream):
            gradient = _ctc_whole_backward(upstream, scores, layout, labels, losses, sums, reduction, zeroes)
        else:
            weighted = _weighted(upstream, layout, reduction)
            gradient = aten._ctc_loss_backward(weighted, scores, targets, *ctx.lengths, losses, sums[0], blank, zeroes)
        return gradient, None, None, None


_record = whole.recorder(CtcLoss)


@whole.serves(aten.ctc_loss.IntList)
@whole.serves(aten.ctc_loss.Tensor)
def _serve(
    scores: Tensor,
    targets: Tensor,
    steps: Lengths,
    sizes: Lengths,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor | None:
    if not (scores.requires_grad and torch.is_grad_enabled() and scores.dtype in (torch.float32, torch.float64)):
        return None
    if scores.ndim != 3 or not 0 <= blank < scores.size(2) or reduction not in range(3):
        return None
    tensors = [each for each in (targets, steps, sizes) if isinstance(each, Tensor)]
    if any(each.dtype not in _INDEX_DTYPES or each.device != scores.device for each in tensors):
        return None
    try:
        return _record(scores, targets, [_listed(steps), _listed(sizes)], (blank, reduction, zero_infinity))
    except KernelError:
        # PyTorch's parts can run on the CPU.
        return None

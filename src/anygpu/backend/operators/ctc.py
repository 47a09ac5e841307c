"""Connectionist temporal classification. The lengths are checked on the host, as they are for CUDA."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anygpu.backend.library import aten, kernel
from anygpu.backend.operators.own_operators import fused, primitive, widened
from anygpu.backend.operators.table import Call
from anygpu.compiler.graph import Node
from anygpu.families.ctc.build import sum_paths

Lengths = Tensor | Sequence[int]


def _lower_path_sums(call: Call, emissions: Node, labels: Node, lengths: Node, backwards: bool) -> Node:
    sums = call.empty(call.result)
    sum_paths(emissions, labels, lengths, sums, backwards=backwards)
    return sums


@primitive(_lower_path_sums)
def _path_sums(emissions: Tensor, labels: Tensor, lengths: Tensor, backwards: bool) -> Tensor:
    return emissions.new_empty(emissions.shape)


def _lattice(scores: Tensor, targets: Tensor, layout: Tensor, longest: int, blank: int) -> tuple[Tensor, Tensor]:
    """Each state's score at each step, and its label. `layout` has a sequence's steps, states and first target."""
    states = torch.arange(2 * longest + 1, device=scores.device)
    is_target = (states & 1 == 1) & (states < layout[:, 1:2])
    padded = torch.nn.functional.pad(targets.flatten().long(), (1, 0), value=blank)
    labels = padded[torch.where(is_target, layout[:, 2:] + (states >> 1) + 1, 0)]
    emissions = scores.transpose(0, 1).gather(2, labels[:, None].expand(-1, len(scores), -1))
    return widened(emissions), labels


@fused
def _ctc_forward(scores: Tensor, targets: Tensor, layout: Tensor, longest: int, blank: int) -> tuple[Tensor, Tensor]:
    emissions, labels = _lattice(scores, targets, layout, longest, blank)
    sums, steps, states = _path_sums(emissions, labels.int(), layout[:, :2], False), layout[:, :1], layout[:, 1:2]
    last = sums.gather(1, (steps - 1).clamp_min(0)[:, None].expand(-1, 1, sums.size(2)))[:, 0]
    ends = last.masked_fill(torch.arange(sums.size(2), device=sums.device) < states - 2, -math.inf)
    losses = -ends.logsumexp(1).masked_fill(((steps == 0) & (states == 1))[:, 0], 0)
    return losses.to(scores.dtype), sums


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
    emissions, labels = _lattice(scores, targets, layout, sums.size(2) // 2, blank)
    through = sums + _path_sums(emissions, labels.int(), layout[:, :2], True)
    occupancy = (through - emissions + losses[:, None, None]).exp().masked_fill(through == -math.inf, 0)
    by_class = occupancy.new_zeros(scores.shape)
    by_class.transpose(0, 1).scatter_add_(2, labels[:, None].expand(occupancy.shape), occupancy)
    result = (scores.exp() - by_class) * gradient[:, None]
    result = result.masked_fill((losses == math.inf)[:, None], 0 if zero_infinity else math.nan)
    is_beyond = torch.arange(len(scores), device=scores.device)[:, None] >= layout[:, 0]
    return result.masked_fill(is_beyond[..., None], 0).to(scores.dtype)


def _layout(scores: Tensor, targets: Tensor, *lengths: Lengths) -> tuple[Tensor, int]:
    """Checks the lengths. Gives them as the `layout` that `_lattice` takes, and the longest target's length."""
    steps, sizes = (each.flatten().tolist() if isinstance(each, Tensor) else list(each) for each in lengths)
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

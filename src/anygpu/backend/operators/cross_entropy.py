"""`cross_entropy` of class labels, served whole. The gradient of the logarithms then never reaches memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anygpu.backend import whole
from anygpu.backend.fusing import fused
from anygpu.backend.library import NAME, aten
from anygpu.backend.operators.losses import MEAN
from anygpu.backend.private import dispatcher


@fused
def _cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, dtype: torch.dtype
) -> list[Tensor]:
    logarithms = aten._log_softmax(logits, 1, False)
    loss, total = aten.nll_loss_forward(logarithms.to(dtype), labels, weight, reduction, ignored)
    return [loss, logarithms, total]


def _through_softmax(upstream: Tensor, logarithms: Tensor) -> Tensor:
    return aten._log_softmax_backward_data(upstream, logarithms, 1, logarithms.dtype)


def _cross_entropy_backward(
    upstream: Tensor,
    logarithms: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    total: Tensor,
    reduction: int,
    ignored: int,
) -> Tensor:
    found = aten.nll_loss_backward(upstream, logarithms.to(total.dtype), labels, weight, reduction, ignored, total)
    return _through_softmax(found.to(logarithms.dtype), logarithms)


_fused_backward = fused(_cross_entropy_backward)


class CrossEntropy(torch.autograd.Function):
    """The logarithms are a second result, so that second derivatives pass through them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, weight: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
        loss, logarithms, total = _cross_entropy(logits, labels, weight, *options)
        ctx.save_for_backward(logarithms, labels, weight, total)
        ctx.set_materialize_grads(False)
        ctx.options = options[:2]
        return loss, logarithms

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, for_logarithms: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, gradient = ctx.saved_tensors, None
        if upstream is not None:
            backward = _fused_backward if dispatcher.is_plain_gradient(upstream) else _cross_entropy_backward
            gradient = backward(upstream, *saved, *ctx.options)
        if for_logarithms is not None:
            other = _through_softmax(for_logarithms, saved[0])
            gradient = other if gradient is None else gradient + other
        return gradient, None, None, None, None, None


_record = whole.recorder(CrossEntropy)


@whole.serves(aten.cross_entropy_loss.default)
def _serve(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor | None:
    if smoothing or labels.dtype is not torch.int64 or logits.ndim != 2 or labels.shape != logits.shape[:1]:
        return None
    dtype = logits.dtype
    if not (dtype.is_floating_point and logits.requires_grad and torch.is_grad_enabled()):
        return None
    if dtype is not torch.float64 and torch.is_autocast_enabled(NAME):
        dtype = torch.float32
    if weight is not None and (weight.dtype is not dtype or weight.requires_grad):
        return None
    return _record(logits, labels, weight, reduction, ignored, dtype)[0]

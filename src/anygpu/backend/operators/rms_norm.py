"""`rms_norm` served whole. PyTorch's composite is six calls, and twice as many for its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anygpu.backend import whole
from anygpu.backend.device.gradients import wanted_gradients
from anygpu.backend.fusing import fused
from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import widened
from anygpu.backend.private import dispatcher

_OP = aten.rms_norm.default


@fused
def _rms_norm(x: Tensor, weight: Tensor | None, shape: list[int], eps: float) -> Tensor:
    return _OP(x, shape, weight, eps)


def _rms_norm_backward(
    upstream: Tensor, x: Tensor, weight: Tensor | None, rank: int, eps: float, wanted: list[bool]
) -> list[Tensor]:
    dims, wide, upstream = list(range(x.ndim - rank, x.ndim)), widened(x), widened(upstream)
    factor = ((wide * wide).mean(dims, keepdim=True) + eps).rsqrt()
    unit, weighted = wide * factor, upstream if weight is None else upstream * weight
    gradients = []
    if wanted[0]:
        gradients.append(factor * (weighted - unit * (weighted * unit).mean(dims, keepdim=True)))
    if wanted[1]:
        gradients.append((upstream * unit).sum(list(range(x.ndim - rank))) if x.ndim > rank else upstream * unit)
    return [each.to(x.dtype) for each in gradients]


_fused_backward = fused(_rms_norm_backward)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: list[int], eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.numbers = len(shape), eps
        return _rms_norm(x, weight, shape, eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        (x, weight), (rank, eps), wanted = ctx.saved_tensors, ctx.numbers, list(wanted_gradients(ctx)[:2])
        backward = _fused_backward if dispatcher.is_plain_gradient(upstream) else _rms_norm_backward
        found = backward(upstream, x, weight, rank, eps, wanted)
        return found[0] if wanted[0] else None, found[-1] if wanted[1] else None, None, None


_record = whole.recorder(RmsNorm)
_DEFAULT_EPS = {
    dtype: torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


@whole.serves(_OP, dispatcher.parts(_OP))
def _serve(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor | None:
    if x.dtype not in _DEFAULT_EPS or (weight is not None and weight.dtype is not x.dtype):
        return None
    is_trained = (x.requires_grad or (weight is not None and weight.requires_grad)) and torch.is_grad_enabled()
    return (_record if is_trained else _rms_norm)(x, weight, shape, _DEFAULT_EPS[x.dtype] if eps is None else eps)

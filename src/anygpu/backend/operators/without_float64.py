"""Operators for which PyTorch makes float64 tensors on the way, served where the device has no float64."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import variants
from anygpu.backend.device import devices
from anygpu.backend.library import KEY, NAME, aten, kernel
from anygpu.backend.operators.own_operators import meta_result, widened
from anygpu.backend.operators.table import amends
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

_AUTOGRAD = "Autograd" + KEY


def lacks_float64(device: torch.device) -> bool:
    return device.type == NAME and not devices.opened(device).capabilities.float64


class _Narrowing(dispatcher.DispatchMode):
    """Gives float32 to whatever asks for float64."""

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return op(*args, **kwargs | {"dtype": torch.float32} if kwargs.get("dtype") is torch.float64 else kwargs)


def _with_narrow_tolerances(usual: Any, a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's composite, with its tolerances in the precision of the singular values that they are compared with."""
    if not lacks_float64(a.device):
        return usual(a, *args, **kwargs)
    with _Narrowing():
        result = usual(a, *args, **kwargs)
    # Under any mode, `matrix_rank` gives a new tensor and leaves `out` unwritten.
    out = kwargs.get("out", result)
    return result if out is result else out.copy_(result)


for _op in (*variants.overloads(aten.linalg_pinv), *variants.overloads(aten.linalg_matrix_rank)):
    _keys = (KEY,) if dispatcher.takes_backend_kernel(_op) else (KEY, _AUTOGRAD)
    kernel(_op, keys=_keys)(functools.partial(_with_narrow_tolerances, dispatcher.composite(_op)))


def _renorm(op: Operator, usual: Callable[..., Tensor], x: Tensor, power: float, dim: int, limit: float) -> Tensor:
    """`renorm` in parts that autograd differentiates, since PyTorch's formula takes the norms in float64."""
    is_differentiated = (x.requires_grad and torch.is_grad_enabled()) or dispatcher.is_transformed()
    is_valid = x.ndim > 1 and -x.ndim <= dim < x.ndim and power > 0 and limit >= 0
    is_valid = is_valid and (x.is_floating_point() or x.is_complex())
    if not (is_differentiated and is_valid and lacks_float64(x.device)):
        return usual(x, power, dim, limit)
    source = widened(x.clone() if variants.is_in_place(op) else x)
    others = [each for each in range(x.ndim) if each != dim % x.ndim]
    norms = torch.linalg.vector_norm(source, power, others, keepdim=True)
    is_long = norms > limit
    result = source * torch.where(is_long, limit / (torch.where(is_long, norms, 1) + 1e-7), 1)
    return x.copy_(result) if variants.is_in_place(op) else result.to(x.dtype).contiguous()


for _op in (aten.renorm.default, aten.renorm_.default):
    kernel(_op, keys=(_AUTOGRAD,))(functools.partial(_renorm, _op, dispatcher.autograd_kernel(_op)))


def _triangle_indices(is_lower: bool, theirs: Any, rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    """Searches the rows' running lengths, where PyTorch's decomposition takes square roots in float64."""
    if not (options.get("device") and lacks_float64(options["device"])):
        return theirs(rows, columns, offset, **options)
    like = meta_result(theirs, rows, columns, offset, dtype=options.get("dtype") or torch.int64, device="meta")
    if not like.numel():
        return torch.zeros(like.shape, dtype=like.dtype, device="meta")
    edges = (torch.arange(rows, device="meta") + (offset + is_lower)).clamp(0, columns)
    stops, numbers = (edges if is_lower else columns - edges).cumsum(0), torch.arange(like.size(1), device="meta")
    row = torch.searchsorted(stops, numbers, right=True)
    column = numbers - stops[row] + (edges[row] if is_lower else columns)
    return torch.stack((row, column)).to(like.dtype)


amends(aten.tril_indices.default)(functools.partial(_triangle_indices, True))
amends(aten.triu_indices.default)(functools.partial(_triangle_indices, False))

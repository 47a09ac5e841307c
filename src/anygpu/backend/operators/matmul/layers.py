"""`linear`, `addmm` and `matmul` served whole; and under autocast these and convolutions, together with their casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import eager, whole
from anygpu.backend.device.gradients import wanted_gradients
from anygpu.backend.fusing import fused
from anygpu.backend.library import aten
from anygpu.backend.operators import autocast
from anygpu.backend.operators.own_operators import stored
from anygpu.backend.private import dispatcher

Options = list[int] | None
Gradients = Sequence[Tensor | None]

_CAST_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_is_recording = torch.is_grad_enabled


class _Kind:
    """A product of `a` and `b`, plus a bias. `product` and `gradients` are functions of PyTorch's operators.

    With `is_grads_batched`, a gradient has only the basic views: `t` and `reshape`, but not `T` or `flatten`.
    """

    def __init__(
        self,
        name: str,
        product: Callable[..., Tensor],
        gradients: Callable[..., Gradients],
        *,
        keeps_both: bool = False,
    ) -> None:
        def forward(a: Tensor, b: Tensor, bias: Tensor | None, options: list[int] | None) -> Tensor:
            return product(a, b, bias, options)

        def with_casts(
            a: Tensor, b: Tensor, bias: Tensor | None, options: list[int] | None, dtype: torch.dtype
        ) -> list[Tensor]:
            """The result, and then each operand that had to be cast."""
            left, right = (each if each.dtype == dtype else stored(each.to(dtype)) for each in (a, b))
            casts = [cast for cast, operand in ((left, a), (right, b)) if cast is not operand]
            return [product(left, right, None if bias is None else bias.to(dtype), options), *casts]

        def backward(
            upstream: Tensor,
            a: Tensor | None,
            b: Tensor | None,
            options: list[int] | None,
            for_a: torch.dtype | None,
            for_b: torch.dtype | None,
            for_bias: torch.dtype | None,
        ) -> list[Tensor]:
            """The gradients for which a dtype is given."""
            dtypes = for_a, for_b, for_bias
            found = gradients(upstream, a, b, options, [dtype is not None for dtype in dtypes])
            return [each.to(dtype) for each, dtype in zip(found, dtypes, strict=True) if each is not None]

        forward.__name__, with_casts.__name__, backward.__name__ = name, f"{name}_with_casts", f"{name}_backward"
        self.forward, self.with_casts = fused(forward), fused(with_casts)
        self.backward, self.backward_in_parts = fused(backward), backward
        #: Whether an operand's gradient needs that operand too, and not only the other.
        self.keeps_both = keeps_both


def _rows(x: Tensor) -> Tensor:
    """As a matrix. If that takes a copy, a trace makes only one, however many products read it."""
    if x.is_meta and x.ndim > 2 and not x.is_contiguous():
        x = stored(x.contiguous())
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.size(-1))


def _times_matrix(a: Tensor, b: Tensor, bias: Tensor | None, _: Options) -> Tensor:
    result = torch.mm(_rows(a), b) if bias is None else torch.addmm(bias, _rows(a), b)
    return result.view(*a.shape[:-1], b.size(1))


def _product_like(operand: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Column by column if the operand lies so, as on the CPU. Autograd would otherwise copy a weight's gradient."""
    is_by_columns = operand is not None and operand.ndim == 2 and operand.stride() == (1, operand.size(0))
    return torch.mm(right.t(), left.t()).t() if is_by_columns else torch.mm(left, right)


def _matrix_gradients(
    upstream: Tensor, a: Any, b: Any, _: Options, wanted: list[bool], *, is_transposed: bool = False
) -> Gradients:
    rows = _rows(upstream)
    for_a = for_b = None
    if wanted[0]:
        for_a = _product_like(a, rows, b if is_transposed else b.T)
        for_a = for_a.reshape(*upstream.shape[:-1], for_a.size(1))
    if wanted[1]:
        for_b = _product_like(b, rows.t(), _rows(a)) if is_transposed else _product_like(b, _rows(a).T, rows)
    return for_a, for_b, rows.sum(0) if wanted[2] else None


def _batched_gradients(upstream: Tensor, a: Any, b: Any, _: Options, wanted: list[bool]) -> Gradients:
    return upstream @ b.mT if wanted[0] else None, a.mT @ upstream if wanted[1] else None, None


def _geometry(options: list[int]) -> tuple[Any, ...]:
    """The arguments of `convolution` after its tensors, from the groups, strides, paddings and dilations in a row."""
    rank = len(options) // 3
    return *(options[start : start + rank] for start in range(1, len(options), rank)), False, [0] * rank, options[0]


_MATRIX = _Kind("matmul", _times_matrix, _matrix_gradients)
_LINEAR = _Kind(
    "linear",
    lambda a, b, *others: _times_matrix(a, b.T, *others),
    functools.partial(_matrix_gradients, is_transposed=True),
)
_BATCHED = _Kind("batched_matmul", lambda a, b, *_: a @ b, _batched_gradients)
_CONVOLUTION = _Kind(
    "convolution",
    lambda a, b, bias, options: aten.convolution.default(a, b, bias, *_geometry(options)),
    lambda upstream, a, b, options, wanted: aten.convolution_backward.default(
        upstream, a, b, b.shape[:1], *_geometry(options), wanted
    ),
    keeps_both=True,
)


class Product(torch.autograd.Function):
    """With a `dtype`, the casts of `a` and `b` are further results, so that second derivatives pass through them."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, kind: _Kind, options: Options, dtype: torch.dtype | None
    ) -> tuple[Tensor, ...]:
        dtypes = a.dtype, b.dtype, None if bias is None else bias.dtype
        ctx.call = kind, options, dtype, dtypes
        if dtype is None:
            results = [kind.forward(a, b, bias, options)]
        elif dtypes[1] is dtype:
            results = kind.with_casts(a, b, bias, options, dtype)
        elif (known := autocast.weights.detached(b, dtype)) is None:
            results = kind.with_casts(a, b, bias, options, dtype)
            autocast.weights.keep_detached(b, results[-1])
            b = results[-1]
        else:
            b = known.detach()
            results = [*kind.with_casts(a, b, bias, options, dtype), b]
        if dtype is not None and dtypes[0] is not dtype:
            a = results[1]
        needs = ctx.needs_input_grad
        ctx.save_for_backward(a if needs[1] or kind.keeps_both else None, b if needs[0] or kind.keeps_both else None)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *for_casts: Tensor | None) -> tuple[Tensor | None, ...]:
        kind, options, dtype, dtypes = ctx.call
        wanted = wanted_gradients(ctx)
        asked = dtypes[0] if wanted[0] else None, dtypes[1] if wanted[1] else None, dtypes[2] if wanted[2] else None
        gradients: list[Any] = [None] * 6
        if upstream is not None:
            backward = kind.backward if dispatcher.is_plain_gradient(upstream) else kind.backward_in_parts
            found = backward(upstream, *ctx.saved_tensors, options, *asked)
            for position in (2, 1, 0):
                if wanted[position]:
                    gradients[position] = found.pop()
        for position, gradient in enumerate(for_casts, dtypes[0] is dtype):
            if gradient is not None and wanted[position]:
                gradient, other = gradient.to(dtypes[position]), gradients[position]
                gradients[position] = gradient if other is None else other + gradient
        return tuple(gradients)


_record = whole.recorder(Product)


def _is_trained(a: Tensor, b: Tensor, bias: Tensor | None = None) -> bool:
    return (b.requires_grad or a.requires_grad or (bias is not None and bias.requires_grad)) and _is_recording()


def _served(
    kind: _Kind, dtype: torch.dtype | None, a: Tensor, b: Tensor, bias: Tensor | None, options: Options = None
) -> Tensor | None:
    if dtype is not None:
        # Without gradients, weights are cast once and for all. Only the second operand's cast is kept here.
        are_cast = a.dtype in _CAST_DTYPES and b.dtype in _CAST_DTYPES and (bias is None or bias.dtype in _CAST_DTYPES)
        suits = are_cast and _is_trained(a, b, bias) and not autocast.is_weight(a)
        return _record(a, b, bias, kind, options, dtype)[0] if suits else None
    if not a.is_floating_point():
        return None
    if _is_trained(a, b, bias):
        return _record(a, b, bias, kind, options, None)[0]
    return kind.forward(a, b, bias, options)


def _by_matrix(kind: _Kind, dtype: torch.dtype | None, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
    if b.ndim != 2 or (bias is not None and bias.ndim != 1):
        return None
    # PyTorch's parts keep the copy that makes a matrix of `a`, and know the layout of a `b` that they do not keep.
    has_rows = a.ndim == 2 or (a.ndim > 2 and a.is_contiguous())
    return _served(kind, dtype, a, b, bias) if has_rows and (b.is_contiguous() or _suits_any_layout(a, b)) else None


def _suits_any_layout(a: Tensor, b: Tensor) -> bool:
    return a.requires_grad or not _is_trained(a, b)


def _linear(dtype: torch.dtype | None, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _by_matrix(_LINEAR, dtype, x, weight, bias)


_plain_mm, _plain_addmm = eager.kernel_for(aten.mm.default), eager.kernel_for(aten.addmm.default)


def _addmm(dtype: torch.dtype | None, bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor | None:
    if dtype is None and not _is_trained(a, b, bias):
        return _plain_addmm(bias, a, b, **factors)
    return None if factors or a.ndim != 2 else _by_matrix(_MATRIX, dtype, a, b, bias)


def _matmul(dtype: torch.dtype | None, a: Tensor, b: Tensor) -> Tensor | None:
    if dtype is None and a.ndim == 2 == b.ndim and not _is_trained(a, b):
        return _plain_mm(a, b)
    if b.ndim <= 2:
        return _by_matrix(_MATRIX, dtype, a, b, None)
    return _served(_BATCHED, dtype, a, b, None) if a.shape[:-2] == b.shape[:-2] else None


def _convolution(
    rank: int, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None, *given: Any
) -> Tensor | None:
    defaults: list[Any] = [[1] * rank, [0] * rank, [1] * rank, 1]
    *lists, groups = list(given) + defaults[len(given) :]
    if not x.ndim == weight.ndim == rank + 2 or any(len(each) != rank for each in lists):
        return None
    return _served(_CONVOLUTION, dtype, x, weight, bias, [groups, *lists[0], *lists[1], *lists[2]])


_SERVERS: dict[Any, Callable[..., Tensor | None]]
_SERVERS = {aten.linear.default: _linear, aten.addmm.default: _addmm, aten.matmul.default: _matmul}
for _op, _server in _SERVERS.items():
    whole.serves(_op, None if _op is aten.addmm.default else dispatcher.parts(_op))(functools.partial(_server, None))
whole.WITH_CASTS.update(_SERVERS)
whole.WITH_CASTS.update({getattr(aten, f"conv{n}d").default: functools.partial(_convolution, n) for n in (1, 2, 3)})

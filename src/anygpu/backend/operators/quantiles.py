"""Quantiles. PyTorch's composite finds their ranks in float64, so a device that lacks it finds them in integers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import variants
from anygpu.backend.library import KEY, aten, kernel
from anygpu.backend.operators.own_operators import fused
from anygpu.backend.operators.without_float64 import lacks_float64
from anygpu.backend.outputs import resize
from anygpu.backend.private.dispatcher import composite

_INTERPOLATIONS = "linear", "lower", "higher", "midpoint", "nearest"


@fused
def _quantile_ranks(shares: Tensor, last: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The integers below, above and nearest to `shares * last`, and its fraction. The product is exact."""
    mantissa, exponent = torch.frexp(shares.clamp(0, 1).nan_to_num())
    product, shift = (mantissa * 2**24).long() * last, (24 - exponent.long()).clamp_max(62)
    below = product >> shift
    rest, half = product - (below << shift), torch.ones_like(shift) << (shift - 1)
    nearest = below + (rest + (below & 1) > half)
    return below, below + (rest > 0), nearest, rest.float() * (exponent - 24.0).exp2()


def _of_rows(rows: Tensor, shares: Tensor, interpolation: str, skips_nan: bool) -> Tensor:
    """Each share's quantile of each row, along the last dimension."""
    last = (~rows.isnan()).sum(-1, keepdim=True) - 1
    if not skips_nan:
        # NaN is sorted to the end.
        shares, last = torch.where(last < rows.size(-1) - 1, 1, shares), torch.full_like(last, rows.size(-1) - 1)
    last, ordered = last.clamp_min(0), rows.sort().values
    below, above, nearest, fraction = _quantile_ranks(shares.detach(), last)
    if interpolation in (picks := {"lower": below, "higher": above, "nearest": nearest}):
        return ordered.gather(-1, picks[interpolation])
    # The second term is zero, and carries the derivative by the shares.
    weight = fraction + (shares - shares.detach()) * last if interpolation == "linear" else 0.5
    return ordered.gather(-1, below).lerp(ordered.gather(-1, above), weight)


def _is_valid(x: Tensor, shares: Tensor | float, interpolation: str, out: Tensor | None) -> bool:
    tensors = (each for each in (x, shares, out) if isinstance(each, Tensor))
    are_alike = all((each.dtype, each.device) == (torch.float32, x.device) for each in tensors)
    shares_suit = shares.ndim <= 1 if isinstance(shares, Tensor) else 0 <= shares <= 1
    return are_alike and shares_suit and x.numel() > 0 and interpolation in _INTERPOLATIONS


def _quantile(
    usual: Any,
    skips_nan: bool,
    x: Tensor,
    shares: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    **options: Any,
) -> Tensor:
    if isinstance(shares, Tensor):
        # PyTorch checks these only on the CPU.
        aten._assert_async.msg(((shares >= 0) & (shares <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    interpolation, out = options.get("interpolation", "linear"), options.get("out")
    if not (lacks_float64(x.device) and _is_valid(x, shares, interpolation, out)):
        return usual(x, shares, dim, keepdim, **options)
    shares = shares if isinstance(shares, Tensor) else x.new_full((), shares)
    rows = x.flatten() if dim is None else torch.atleast_1d(x).movedim(dim, -1)
    kept = [1 if dim is None or each == dim % x.ndim else size for each, size in enumerate(x.shape)]
    result = _of_rows(rows, shares, interpolation, skips_nan).movedim(-1, 0)
    result = result.reshape((*shares.shape, *(kept if keepdim else rows.shape[:-1])))
    if out is None:
        return result
    resize(out, result, (x, shares))
    return out.copy_(result)


for _packet in (aten.quantile, aten.nanquantile):
    for _op in variants.overloads(_packet):
        _served = functools.partial(_quantile, composite(_op), _packet is aten.nanquantile)
        kernel(_op, keys=(KEY, "Autograd" + KEY))(_served)

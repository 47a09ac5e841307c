"""Decompositions where PyTorch has none, or one that would be slow here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators.checks import checked
from anygpu.backend.operators.creation import prims
from anygpu.backend.operators.table import amends, decomposes, require, use_cpp_composite

# The Python forms of these gather through index tensors, where the C++ forms copy into a view.
use_cpp_composite(aten.slice_backward, aten.select_backward, aten.diagonal_backward)
# For complex numbers, the Python forms of these lead back to themselves.
use_cpp_composite(aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
# The Python forms of these add up the mean twice.
use_cpp_composite(aten.var_mean.default, aten.var_mean.dim)
# These are `empty` and a random fill, which then fuse.
use_cpp_composite(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.randint, aten.randint_like)


def _with_copy_into(view: Any) -> Any:
    def scattered(x: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = x.clone()
        target = view(result, *args, **kwargs)
        require(target.shape == source.shape)
        target.copy_(source)
        return result

    return scattered


decomposes(aten.slice_scatter)(_with_copy_into(aten.slice))
decomposes(aten.select_scatter)(_with_copy_into(aten.select))
decomposes(aten.diagonal_scatter)(_with_copy_into(aten.diagonal))
decomposes(aten._unsafe_index_put)(aten.index_put)


@amends(aten.repeat.default)
def _repeat(theirs: Callable[..., torch.Tensor], x: torch.Tensor, repeats: Sequence[int]) -> torch.Tensor:
    """Gives a contiguous result, as the CPU does. PyTorch's decomposition keeps the input's order of dimensions."""
    return theirs(x.contiguous(), repeats)


@decomposes(prims.var)
def _variance(x: torch.Tensor, dims: list[int] | None, correction: float | None = 1, **_: Any) -> torch.Tensor:
    return torch.var(x, dims, correction=correction)


@decomposes(aten.native_dropout)
def _dropout(x: torch.Tensor, probability: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Drops by a boolean mask. PyTorch's own draws in the input's dtype, and half precision is too coarse for that."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    require(x.is_floating_point())
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - probability)
    return x * kept * (0.0 if probability == 1 else 1 / (1 - probability)), kept


@decomposes(aten._masked_scale.default)
def _masked_scale(x: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    return x * mask * scale


@decomposes(aten._efficientzerotensor)
def _zeros(shape: Sequence[int], **options: Any) -> torch.Tensor:
    return torch.zeros(shape, dtype=options.get("dtype"), device="meta")


@decomposes(aten.angle.default)
def _angle(x: torch.Tensor) -> torch.Tensor:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(gradient: torch.Tensor, x: torch.Tensor, threshold: float) -> torch.Tensor:
    return torch.where(x.abs() <= threshold, 0, gradient)


@decomposes(aten.rrelu_with_noise.default)
def _rrelu(
    x: torch.Tensor, noise: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any
) -> torch.Tensor:
    require(x.is_floating_point() and noise.shape == x.shape)
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.where(x <= 0, torch.empty_like(x).uniform_(lower, upper), 1)
    noise.copy_(slopes)
    return x * slopes


@decomposes(aten._weight_norm_interface_backward.default)
def _weight_norm_backward(
    gradient: torch.Tensor, direction: torch.Tensor, length: torch.Tensor, norms: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor]:
    unit, others = direction / norms, [each for each in range(direction.ndim) if each != dim]
    along = (gradient * unit).sum(others, keepdim=True) if others else gradient * unit
    return (length / norms * (gradient - unit * along)).to(direction.dtype), along.to(length.dtype)


@decomposes(aten.geometric.default)
def _geometric(x: torch.Tensor, probability: float, **_: Any) -> torch.Tensor:
    require(0 < probability < 1 and not x.is_complex())
    waits = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32)).exponential_()
    return (waits / -math.log1p(-probability)).ceil().to(x.dtype)


@amends(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(
    theirs: Callable[..., Any], x: torch.Tensor, places: torch.Tensor, size: Sequence[int], *args: Any
) -> torch.Tensor:
    """PyTorch's decomposition with the indices checked, since a bad one would reach into another channel."""
    is_inside = (places >= 0) & (places < math.prod(size))
    return theirs(x, checked(places * is_inside, is_inside, "max_unpool found an invalid max index"), size, *args)


@amends(aten.celu.default)
def _celu(theirs: Callable[..., Any], x: torch.Tensor, alpha: float = 1.0) -> torch.Tensor:
    require(alpha != 0)
    return theirs(x, alpha)

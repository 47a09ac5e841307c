"""The optimizers, with their moments in float32 or as 8-bit codes. A parameter's step is one operator.

A paged optimizer keeps the moments of large parameters on the host. They visit the device for their own step.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.libraries.bitsandbytes import blocks
from anygpu.backend.library import is_ours
from anygpu.backend.operators.own_operators import stored
from anygpu.backend.patches.registry import IMPORT, wrap

_BLOCK = 256
#: The library pages only parameters of this many elements or more.
_LEAST_PAGED = 100_000
_RULES = {name: name for name in ("adam", "ademamix", "momentum", "lion", "rmsprop", "adagrad")}
_RULES |= {"lamb": "adam", "lars": "momentum"}
_BASE, _ADEMAMIX = "bitsandbytes.optim.optimizer", "bitsandbytes.optim.ademamix"


class _Factors(NamedTuple):
    """Tensors on the host without dimensions, so that new values find the same plan."""

    gradient_scale: Tensor
    #: Weight decay either adds this much of the parameter to the gradient, or keeps only a part of the parameter.
    decay: Tensor
    kept: Tensor
    size: Tensor
    eps: Tensor
    #: For AdEMAMix, the weight of the slow mean.
    alpha: Tensor
    #: For each of three averages, the weights of the past and of the new sample.
    past1: Tensor
    new1: Tensor
    past2: Tensor
    new2: Tensor
    past3: Tensor
    new3: Tensor


@functools.lru_cache(maxsize=16)
def _factors(
    rule: str,
    betas: tuple[float, float, float],
    alpha: float,
    eps: float,
    decay: float,
    step: int,
    rate: float,
    gradient_scale: float,
) -> list[Tensor]:
    size, shrinking = rate, (0.0, 1 - rate * decay) if rule in ("adam", "ademamix", "lion") else (decay, 1.0)
    if rule in ("adam", "ademamix"):
        # The corrections for the averages' start at zero move into the other factors.
        of_mean, of_root = 1 - betas[0] ** step, math.sqrt(1 - betas[1] ** step)
        size, eps, alpha = rate * of_root / of_mean, eps * of_root, alpha * of_mean
    weights = [weight for beta in betas for weight in (beta, 1 - beta)]
    if rule in ("momentum", "adagrad"):
        weights[:2] = (1.0 if rule == "adagrad" else betas[0] * (step > 1)), 1.0
    numbers = gradient_scale, *shrinking, size, eps, alpha, *weights
    return list(torch.tensor(numbers, dtype=torch.float32, device="cpu").unbind())


def _advanced(rule: str, k: _Factors, p: Tensor, g: Tensor, moments: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The direction against which the parameter moves, and the new moments."""
    g = g * k.gradient_scale
    if rule == "lion":
        return stored((moments[0] * k.past1 + g * k.new1).sign()), [stored(moments[0] * k.past2 + g * k.new2)]
    if rule in ("adam", "ademamix"):
        mean, square = stored(moments[0] * k.past1 + g * k.new1), stored(moments[-1] * k.past2 + k.new2 * g * g)
        if rule == "adam":
            return mean / (square.sqrt() + k.eps), [mean, square]
        slow = stored(moments[1] * k.past3 + g * k.new3)
        return (mean + k.alpha * slow) / (square.sqrt() + k.eps), [mean, slow, square]
    g = g + p * k.decay
    moment = stored(moments[0] * k.past1 + (g if rule == "momentum" else k.new1 * g * g))
    return moment if rule == "momentum" else g / (moment.sqrt() + k.eps), [moment]


def _each(rule: str, states: Sequence[Tensor]) -> list[Tensor]:
    """AdEMAMix keeps its two means in one tensor."""
    return [states[0][0], states[0][1], states[1]] if rule == "ademamix" else list(states)


def _update_32bit(
    p: Tensor,
    states: list[Tensor],
    norm: Tensor | None,
    g: Tensor,
    rule: str,
    factors: list[Tensor],
    limit: Tensor | None,
) -> None:
    k, moments, old = _Factors(*factors), _each(rule, states), p.float()
    direction, new = _advanced(rule, k, old, g.float(), moments)
    size = k.size
    if limit is not None:
        length = torch.linalg.vector_norm(direction)
        size = size * torch.where(length > limit, limit / length, 1)
        if norm is not None:
            norm.copy_(length)
    p.copy_(old * k.kept - direction * size)
    for moment, value in zip(moments, new, strict=True):
        moment.copy_(value)


def _update_8bit(
    p: Tensor,
    states: list[Tensor],
    scales: list[Tensor],
    tables: list[Tensor],
    g: Tensor,
    rule: str,
    factors: list[Tensor],
) -> None:
    k, tables = _Factors(*factors), tables[:1] + tables if rule == "ademamix" else tables
    places = list(zip(_each(rule, states), _each(rule, scales), tables, strict=True))
    moments = [blocks.dequantize_blocks(*place, _BLOCK, torch.float32) for place in places]
    direction, new = _advanced(rule, k, p.float(), g.float(), moments)
    p.copy_(p.float() * k.kept - direction * k.size)
    for (codes, scale, table), value in zip(places, new, strict=True):
        new_codes, new_scale = blocks.quantize_blocks(value, table, _BLOCK)
        codes.copy_(new_codes)
        scale.copy_(new_scale)


_fused_32bit = fused(_update_32bit, ("p", "states", "norm"))
_fused_8bit = fused(_update_8bit, ("p", "states", "scales"))


def _rule_of(name: str, skips_zeros: bool) -> str:
    if skips_zeros:
        raise NotImplementedError("anygpu does not serve skip_zeros=True in the optimizers of bitsandbytes")
    if name not in _RULES:
        raise NotImplementedError(f"anygpu does not serve the optimizer {name!r} of bitsandbytes")
    return _RULES[name]


def _given(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


@contextlib.contextmanager
def _paged_in(states: list[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    visitors = [state.to(device) if state.is_cpu else state for state in states]
    yield visitors
    for state, visitor in zip(states, visitors, strict=True):
        if visitor is not state:
            state.copy_(visitor)


def step_32bit(name: str, g: Tensor, p: Tensor, first: Tensor, second: Tensor | None, *rest: Any) -> None:
    norm, largest_ratio, length, beta1, beta2, beta3, alpha, eps, decay, step, rate, scale, *skips_zeros = rest
    rule = _rule_of(name, any(skips_zeros))
    factors = _factors(rule, (beta1, beta2, beta3), alpha, eps, decay, step, rate, scale)
    is_limited = largest_ratio > 0 and rule in ("adam", "momentum", "rmsprop")
    limit = torch.tensor(largest_ratio * length, dtype=torch.float32, device="cpu") if is_limited else None
    with _paged_in(_given(first, second), p.device) as states:
        _fused_32bit(p, states, norm, g, rule, factors, limit)


def step_8bit(name: str, g: Tensor, p: Tensor, first: Tensor, second: Tensor | None, *rest: Any) -> None:
    beta1, beta2, beta3, alpha, eps, step, rate, table1, table2, scales1, scales2, decay, scale, *skips_zeros = rest
    rule = _rule_of(name, any(skips_zeros))
    factors = _factors(rule, (beta1, beta2, beta3), alpha, eps, decay, step, rate, scale)
    with _paged_in(_given(first, second), p.device) as states:
        _fused_8bit(p, states, _given(scales1, scales2), _given(table1, table2), g, rule, factors)


@wrap(f"{_ADEMAMIX}.AdEMAMix", "_get_state_double_buffer", IMPORT, after=_ADEMAMIX, optional=True)
@wrap(f"{_BASE}.Optimizer8bit", "get_state_buffer", IMPORT, after=_BASE, optional=True)
def _new_moments(
    theirs: Callable[..., Tensor], optimizer: Any, p: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Keeps a paged optimizer's large moments on the host. The original needs CUDA's managed memory."""
    if not (is_ours(p) and optimizer.is_paged):
        return theirs(optimizer, p, dtype)
    shape = p.shape if theirs.__name__ == "get_state_buffer" else (2, *p.shape)
    moments: Any = torch.zeros(shape, dtype=dtype, device="cpu" if p.numel() >= _LEAST_PAGED else p.device)
    if moments.is_cpu:
        moments.is_paged = True
    return moments


@wrap(f"{_BASE}.Optimizer8bit", "prefetch_state", IMPORT, after=_BASE, optional=True)
def _prefetch(theirs: Callable[..., None], optimizer: Any, p: Tensor) -> None:
    """Leaves it to the step to fetch paged moments. The original calls CUDA."""
    if not is_ours(p):
        theirs(optimizer, p)

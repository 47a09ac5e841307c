"""Distributions that are sampled by rejection, and draws from given weights. Each attempt has a stream of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.checks import checked, required
from anygpu.backend.operators.own_operators import widened
from anygpu.backend.operators.special.gamma import log_poisson
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.compiler.combines import is_not_negative
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.instructions import index_type
from anygpu.families.elementwise import random
from anygpu.lang.control import Variable, loop, when
from anygpu.lang.dtypes import bool_, float64, uint64
from anygpu.lang.jumps import escapable
from anygpu.lang.values import Int, Value, as_value, call, in_any_lane, literal, unify, where

#: Each attempt succeeds more than half the time. The bound is for lanes that hold no valid parameter.
_MOST_ATTEMPTS = 64
#: Below this mean, counts are found by adding up probabilities.
_SMALL_MEAN = 10
_STREAM_SPACING = 0x9E3779B97F4A7C15


def _stream(seed: Value, number: Int) -> Value:
    return seed + as_value(number).to(uint64) * _STREAM_SPACING


def _first_accepted(is_wanted: Value, like: Value, attempt: Callable[[Value], tuple[Value, Value]]) -> Value:
    """Repeats `attempt` until each wanted lane accepts its candidate. It may use two streams from the number given."""
    result, is_open = Variable(literal(math.nan, like.dtype, like.width), "result"), Variable(is_wanted, "is_open")
    with escapable() as leave:
        for turn in loop(1, _MOST_ATTEMPTS, name="attempt", unroll=1):
            with when(~in_any_lane(is_open.get())):
                leave()
            candidate, is_accepted = attempt(2 * turn)
            result.set(where(is_open.get(), candidate, result.get()))
            is_open.set(is_open.get() & ~is_accepted)
    return result.get()


def _gamma(number: Value, seed: Value, shape: Value) -> Value:
    """A gamma variable, by Marsaglia and Tsang, "A simple method for generating gamma variables" (2000)."""
    shape, dtype = shape.spread(max(number.width, shape.width)), shape.dtype
    d = where(shape < 1, shape + 1, shape) - 1 / 3

    def attempt(stream: Value) -> tuple[Value, Value]:
        x = random.normal(number, _stream(seed, stream), dtype)
        u = random.uniform(number, _stream(seed, stream + 1), dtype)
        # The test is written in v - 1, since with v itself it cancels for a large shape.
        t = x * call("rsqrt", 9 * d)
        growth = t * (3 + t * (3 + t))
        return d * (1 + growth), (t > -1) & (call("log", 1 - u) < 0.5 * x * x + d * (3 * call("log1p", t) - growth))

    boost = call("exp", call("log", 1 - random.uniform(number, seed, dtype)) / shape)
    sample = _first_accepted(shape >= 0, shape, attempt) * where(shape < 1, where(shape > 0, boost, 0), 1)
    smallest = 2.0 ** (-1022 if dtype is float64 else -126)
    return where(sample < smallest, smallest, sample)


def _by_inversion(u: Value, is_wanted: Value, first: Value, ratio: Callable[[Value], Value]) -> Value:
    """Counts until the probabilities add up to `u`. `first` is that of 0, and `ratio(k)` that of k over k - 1's."""
    rest, term = Variable(where(is_wanted, u - first, -1), "rest"), Variable(first, "term")
    count = Variable(literal(0, u.dtype, first.width), "count")
    with escapable() as leave:
        for k in loop(1, 8 * _SMALL_MEAN, name="k", unroll=1):
            with when(~in_any_lane(rest.get() >= 0)):
                leave()
            term.set(term.get() * ratio(k.to(u.dtype)))
            # Rounding can leave the sum of all terms below u.
            goes_on = (rest.get() >= 0) & (term.get() > 2.0 ** (-56 if u.dtype is float64 else -27))
            count.set(count.get() + goes_on.to(u.dtype))
            rest.set(where(goes_on, rest.get() - term.get(), -1))
    return count.get()


def _by_transformed_rejection(
    number: Value,
    seed: Value,
    is_wanted: Value,
    hat: tuple[Value, Value, Value, Value],
    log_density: Callable[[Value], Value],
) -> Value:
    """A large count, by Hörmann's PTRS and BTRS (1993). The hat has a spread a and b, a centre, and a height."""
    a, b, centre, height = hat

    def attempt(stream: Value) -> tuple[Value, Value]:
        u, v = (random.uniform(number, _stream(seed, stream + each), a.dtype) for each in range(2))
        edge = 0.5 - call("fabs", u - 0.5)
        k = call("floor", (2 * a / edge + b) * (u - 0.5) + centre)
        return k, (k >= 0) & (call("log", (1 - v) * height / (a / (edge * edge) + b)) <= log_density(k))

    return _first_accepted(is_wanted, a, attempt)


def _poisson(number: Value, seed: Value, rate: Value) -> Value:
    rate = rate.spread(max(number.width, rate.width))
    u = random.uniform(number, seed, rate.dtype)
    small = _by_inversion(u, rate < _SMALL_MEAN, call("exp", -rate), lambda k: rate / k)
    b = 0.931 + 2.53 * call("sqrt", rate)
    hat = 0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4)
    large = _by_transformed_rejection(number, seed, rate >= _SMALL_MEAN, hat, lambda k: log_poisson(k, rate))
    return where((rate >= 0) & (rate < _SMALL_MEAN), small, large)


def _binomial(number: Value, seed: Value, trials: Value, probability: Value) -> Value:
    trials, probability, _ = unify(trials, probability, literal(0, trials.dtype, number.width))
    is_mirrored = probability > 0.5
    p = where(is_mirrored, 1 - probability, probability)
    mean, first = trials * p, call("exp", trials * call("log1p", -p))
    u = random.uniform(number, seed, p.dtype)
    small = _by_inversion(u, mean < _SMALL_MEAN, first, lambda k: (trials - k + 1) / k * (p / (1 - p)))

    def log_weight(k: Value) -> Value:
        return where(k <= trials, log_poisson(k, mean) + log_poisson(trials - k, trials - mean), -math.inf)

    deviation = call("sqrt", mean * (1 - p))
    b, peak = 1.15 + 2.53 * deviation, log_weight(call("floor", mean + p))
    hat = 0.0248 * b + 0.01 * p - 0.0873, b, mean + 0.5, (2.83 + 5.1 / b) * deviation
    large = _by_transformed_rejection(number, seed, mean >= _SMALL_MEAN, hat, lambda k: log_weight(k) - peak)
    count = where(mean < _SMALL_MEAN, small, large)
    return where(trials <= 0, 0, where(is_mirrored, trials - count, count))


def _broadcast_meta(*args: Any, **_: Any) -> Tensor:
    tensors = [each for each in args if isinstance(each, Tensor)]
    require(all(each.is_floating_point() and each.dtype == args[0].dtype for each in tensors))
    return args[0].new_empty(torch.broadcast_shapes(*(each.shape for each in tensors)))


def _lower_sampler(op: Any, sampler: Callable[..., Value], if_negative: str = "") -> None:
    def lower(lowering: Call, *args: Any, **_: Any) -> Node:
        graph, shape = lowering.graph, lowering.shape
        numbers = graph.element_numbers(shape, index_type(math.prod(shape)))
        parameters = [each for each in args if isinstance(each, Node)]
        if if_negative:
            parameters = [required(each, graph.map(is_not_negative, bool_, each), if_negative) for each in parameters]
        dtype = lowering.dtype.computed_as
        return graph.map(sampler, dtype, numbers, lowering.tracer.seed(), *parameters, cost=32 * EXPENSIVE)

    lowers(op, meta=_broadcast_meta)(lower)


_lower_sampler(aten._standard_gamma.default, _gamma)
_lower_sampler(aten.poisson.default, _poisson, "invalid Poisson rate, expected rate to be non-negative")
_lower_sampler(aten.binomial.default, _binomial)


@decomposes(aten._sample_dirichlet.default)
def _dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    require(concentration.is_floating_point())
    gammas = aten._standard_gamma(widened(concentration))
    limits = torch.finfo(concentration.dtype)
    return (gammas / gammas.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2).to(concentration.dtype)


_NO_DISTRIBUTION = (
    "invalid multinomial distribution: probability tensor contains either `inf`, `nan` or element < 0, "
    "or a row of zeros"
)


@decomposes(aten.multinomial)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    require(weights.ndim in (1, 2) and weights.is_floating_point() and count > 0 and 0 < weights.size(-1) <= 1 << 24)
    wide = widened(weights)
    wide = checked(wide, (wide >= 0) & (wide < torch.inf) & (wide.amax(-1, keepdim=True) > 0), _NO_DISTRIBUTION)
    if replacement and count > 1:
        # Sums in blocks can step by a rounding error where a weight is zero. A running maximum of the others cannot.
        bounds = torch.where(wide > 0, wide.cumsum(-1), 0).cummax(-1).values
        draws = 1 - wide.new_empty(*weights.shape[:-1], count).uniform_()
        return torch.searchsorted(bounds / bounds[..., -1:], draws)
    require(count <= weights.size(-1))
    # Of exponential waiting times with these rates, the shortest falls to each with just the wanted probability.
    speeds = wide / torch.empty_like(wide).exponential_()
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices

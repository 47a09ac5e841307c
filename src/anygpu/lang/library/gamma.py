"""The error function and the gamma function."""

from __future__ import annotations

import functools
import math

from anygpu.lang.control import Variable, loop, when
from anygpu.lang.dtypes import int32
from anygpu.lang.library.exponential import exp_of_pair
from anygpu.lang.library.floats import (
    by_precision,
    exact_product,
    is_finite,
    is_odd,
    polynomial,
    rarely,
    roughly_divided,
    signed_as,
    size,
)
from anygpu.lang.library.table import defines
from anygpu.lang.values import Value, call, literal, multiply_add, where

#: B₂ to B₁₆.
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
_ONE_LESS_EULERS_CONSTANT = 0.42278433509846713
#: Stirling's series serves from here on.
_LARGE = 10


def _erf_near_zero(x: Value) -> Value:
    terms = range(by_precision(x, 10, 18), -1, -1)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    series[-1] -= 1
    return multiply_add(polynomial(series, x * x), x, x)


def _erfc_tail(x: Value) -> Value:
    """From 1/2 on: the trapezoidal rule for its integral, with Chiarella and Reichel's term for the poles."""
    step, count = by_precision(x, (0.625, 7), (0.5, 13))
    x = where(x > 30, 30, x)
    (square, error), total = exact_product(x, x), literal(0, x.dtype)
    for node in (step * n for n in range(count, 0, -1)):
        total += roughly_divided(math.exp(-node * node), square + node * node)
    total = (total * x + 0.5 / x) * (2 * step / math.pi)
    poles = where(x < math.pi / step, 2 / call("expm1", x * (2 * math.pi / step)), 0)
    return total * exp_of_pair(-square, -error) - poles


@defines("erf")
def erf(x: Value) -> Value:
    return where(size(x) < 1, signed_as(x, _erf_near_zero(x)), signed_as(x, 1 - _erfc_tail(size(x))))


@defines("erfc")
def erfc(x: Value) -> Value:
    tail = _erfc_tail(size(x))
    return where(size(x) < 0.5, 1 - _erf_near_zero(x), where(x < 0, 2 - tail, tail))


@functools.cache
def _zeta_less_one(s: int) -> float:
    """By Euler and Maclaurin's formula."""
    n, terms = 30, enumerate(_BERNOULLI, 1)
    tail = [b / math.factorial(2 * k) * math.perm(s + 2 * k - 2, 2 * k - 1) * n ** (1 - s - 2 * k) for k, b in terms]
    return math.fsum([*(k**-s for k in range(2, n)), n ** (1 - s) / (s - 1), n**-s / 2, *tail])


def _lgamma_near_two(offset: Value) -> Value:
    series = [(-1) ** k * _zeta_less_one(k) / k for k in range(by_precision(offset, 13, 28), 1, -1)]
    return offset * polynomial([*series, _ONE_LESS_EULERS_CONSTANT], offset)


def _lgamma_of_positive(x: Value) -> Value:
    whole = call("rint", x)
    offset = x - whole
    factors = where(whole < 1, x * (x + 1), where(whole < 2, x, 1))
    for n in range(2, _LARGE):
        factors = where(whole > n, factors * (offset + n), factors)
    logarithm = call("log", where(x < _LARGE, factors, x))
    small = _lgamma_near_two(offset) + where(whole < 2, -logarithm, logarithm)
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)][::-1]
    correction = polynomial(series, 1 / (x * x)) / x + (math.log(2 * math.pi) - 1) / 2
    return where(x < _LARGE, small, multiply_add(x - 0.5, logarithm - 1, correction))


@defines("lgamma")
def lgamma(x: Value) -> Value:
    positive = _lgamma_of_positive(size(x))

    def reflected() -> Value:
        return call("log", math.pi / size(x * call("sinpi", x))) - positive

    result = rarely(x < -(2.0**-60), reflected, positive)
    return where(is_finite(x), where((x <= 0) & call("floor", x).equals(x), math.inf, result), size(x))


@defines("tgamma")
def tgamma(x: Value) -> Value:
    """By the recurrence from near 2, since the exponential of a large `lgamma` would magnify its error."""
    whole = call("rint", x)
    offset, steps = x - whole, call("clamp", whole, -200, 200).to(int32)
    result = Variable(call("exp", _lgamma_near_two(offset)), "result")
    for n in loop(2, steps):
        result.set(result.get() * (offset + n.to(x.dtype)))
    for n in loop(-1, 1 - steps):
        result.set(result.get() / (offset - n.to(x.dtype)))
    # Beyond the last step the result has underflowed, but its sign still alternates.
    with when((whole < -200) & is_odd(whole)):
        result.set(-result.get())
    special = where(x.equals(0), signed_as(x, math.inf), where(x > 0, x, math.nan))
    return where(is_finite(x) & ((x > 0) | offset.differs(0)), result.get(), special)

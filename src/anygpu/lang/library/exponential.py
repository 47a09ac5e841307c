"""Exponentials, logarithms, powers and the hyperbolic functions."""

from __future__ import annotations

import math
from decimal import Context
from fractions import Fraction

from anygpu.lang.dtypes import int32
from anygpu.lang.library.floats import (
    Pair,
    by_precision,
    exact_product,
    exact_sum,
    format_of,
    fused,
    has_sign,
    in_pieces,
    is_finite,
    is_nan,
    is_odd,
    polynomial,
    power_of_two,
    roughly_divided,
    signed_as,
    size,
    taken_apart,
)
from anygpu.lang.library.table import defines
from anygpu.lang.values import Operand, Value, call, literal, multiply_add, where

_LN2, _LN10 = (Fraction(Context(prec=50).ln(base)) for base in (2, 10))


def _ln2(x: Value) -> list[float]:
    """In two pieces, the first of which can be multiplied by any exponent exactly."""
    return in_pieces(_LN2, x, spare_bits=by_precision(x, 9, 12))


def _limited(x: Value, in_octaves: float = 1.0) -> Value:
    """Cuts off what overflows or underflows in any case. NaN stays."""
    fraction_bits, bias, _ = format_of(x)
    limit = (bias + fraction_bits + 4) * in_octaves
    return where(size(x) > limit, signed_as(x, limit), x)


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """The whole number nearest to a small product, as float and as int32. GPUs are slow at `floor` and conversions."""
    fraction_bits, _, word = format_of(x)
    shift = literal(1.5 * 2.0**fraction_bits, x.dtype)
    shifted = multiply_add(x, factor, shift)
    return shifted - shift, (shifted.view(word) - shift.view(word)).to(int32)


def _reduced(x: Value, low: Operand) -> tuple[Value, Value, Value]:
    """n, r and a small s such that the exponential of x + low is 2ⁿ (1 + r + s)."""
    (whole, exponent), (first, second) = _nearest(x, 1 / math.log(2)), _ln2(x)
    head, tail = multiply_add(whole, -first, x), multiply_add(whole, -second, low)
    rest = head + tail
    series = [1 / math.factorial(n) for n in range(by_precision(x, 8, 14), 1, -1)]
    return exponent, head, multiply_add(polynomial(series, rest), rest * rest, tail)


def _scaled(x: Value, exponent: Value) -> Value:
    half = exponent >> 1
    return x * power_of_two(half, x) * power_of_two(exponent - half, x)


def exp_of_pair(x: Value, low: Value) -> Value:
    """Rounds only once to speak of, so that powers which fit the type come out exactly."""
    limited = _limited(x, math.log(2))
    exponent, head, tail = _reduced(limited, where(limited.equals(x), low, 0))
    total = 1 + head
    return _scaled(total + ((1 - total) + head + tail), exponent)


@defines("exp", "native_exp", "half_exp")
def exp(x: Value) -> Value:
    exponent, head, tail = _reduced(_limited(x, math.log(2)), 0)
    return _scaled(1 + (head + tail), exponent)


@defines("exp2", "half_exp2", "native_exp2")
def exp2(x: Value) -> Value:
    x = _limited(x)
    whole, exponent = _nearest(x, 1)
    series = [float(_LN2**n / math.factorial(n)) for n in range(by_precision(x, 7, 13), -1, -1)]
    return _scaled(polynomial(series, x - whole), exponent)


@defines("exp10", "native_exp10", "half_exp10")
def exp10(x: Value) -> Value:
    first, second = in_pieces(_LN10, x)
    high, low = exact_product(x, first)
    return exp_of_pair(high, multiply_add(x, second, low))


@defines("expm1")
def expm1(x: Value) -> Value:
    exponent, head, tail = _reduced(_limited(x, math.log(2)), 0)
    scale = power_of_two(call("clamp", exponent, -60, 60), x)
    near = multiply_add(tail, scale, multiply_add(head, scale, scale - 1))
    return where(x.equals(0), x, where(exponent > 60, _scaled(1 + (head + tail), exponent), near))


def _log_near_one(x: Value) -> tuple[Value, Value]:
    """x is 2ⁿ m. Gives n, and the logarithm of m as 2 atanh((m - 1) / (m + 1))."""
    significand, exponent = taken_apart(x, math.sqrt(0.5))
    excess = significand - 1
    ratio = roughly_divided(excess, significand + 1)
    square, half_square = ratio * ratio, 0.5 * excess * excess
    series = square * polynomial([2 / n for n in range(by_precision(x, 9, 21), 1, -2)], square)
    return exponent.to(x.dtype), excess - (half_square - ratio * (half_square + series))


def _or_special(x: Value, logarithm: Value) -> Value:
    return where((x > 0) & (x < math.inf), logarithm, where(x.equals(0), -math.inf, where(x < 0, math.nan, x)))


@defines("log", "native_log", "half_log")
def log(x: Value) -> Value:
    (whole, rest), (first, second) = _log_near_one(x), _ln2(x)
    return _or_special(x, multiply_add(whole, first, multiply_add(whole, second, rest)))


@defines("log2", "native_log2", "half_log2")
def log2(x: Value) -> Value:
    whole, rest = _log_near_one(x)
    return _or_special(x, multiply_add(rest, float(1 / _LN2), whole))


@defines("log10", "native_log10", "half_log10")
def log10(x: Value) -> Value:
    return _or_special(x, _product(_wide_log(x), in_pieces(1 / _LN10, x), rounded=True)[0])


@defines("log1p")
def log1p(x: Value) -> Value:
    total, error = exact_sum(x, 1)
    logarithm = call("log", total)
    corrected = where((total > 0) & (total < 2.0**60), logarithm + roughly_divided(error, total), logarithm)
    return where(total.equals(1), x, corrected)


def _product(a: Pair, b: Pair | list[float], *, rounded: bool = False) -> Pair:
    high, low = exact_product(a[0], b[0])
    low += multiply_add(a[0], b[1], a[1] * b[0])
    return exact_sum(high, low) if rounded else (high, low)


def _wide_log(x: Value) -> Pair:
    """The logarithm of a positive finite number, with some ten bits more than its type holds."""
    significand, exponent = taken_apart(x, math.sqrt(0.5))
    excess, (divisor, divisor_low) = significand - 1, exact_sum(significand, 1)
    high = roughly_divided(excess, divisor)
    ratio = high, roughly_divided(fused(-high, divisor, excess) - high * divisor_low, divisor)
    square = _product(ratio, ratio, rounded=True)
    first, second = in_pieces(Fraction(2, 3), x)
    later = square[0] * polynomial([2 / n for n in range(by_precision(x, 13, 25), 3, -2)], square[0])
    factor, factor_low = exact_sum(later, first)
    series = _product(_product(square, ratio), (factor, factor_low + second))
    whole, (first, second) = exponent.to(x.dtype), _ln2(x)
    near, near_error = exact_sum(2 * high, series[0])
    total, error = exact_sum(whole * first, near)
    return exact_sum(total, multiply_add(whole, second, error + near_error + (2 * ratio[1] + series[1])))


@defines("pow")
def power(x: Value, y: Value) -> Value:
    base, is_whole = size(x), call("floor", y).equals(y)
    high, low = _wide_log(base)
    product, error = exact_product(high, y)
    result = exp_of_pair(product, multiply_add(low, y, error))
    extreme = where((base < 1) ^ (y < 0), 0, call("fabs", y) * math.inf)
    result = where(base.equals(1), 1, where((base > 0) & is_finite(x) & is_finite(y), result, extreme))
    result = where(has_sign(x) & is_whole & is_odd(y), -result, result)
    has_no_value = is_nan(x) | is_nan(y) | ((x < 0) & is_finite(x) & ~is_whole)
    return where(y.equals(0) | x.equals(1), 1, where(has_no_value, math.nan, result))


@defines("powr", "native_powr", "half_powr")
def power_of_positive(x: Value, y: Value) -> Value:
    return where(is_nan(y * call("log", x)), math.nan, call("pow", size(x), y))


@defines("cbrt")
def cbrt(x: Value) -> Value:
    significand, exponent = taken_apart(size(x))
    third = (exponent + 1200) // 3 - 400
    scaled = significand * power_of_two(exponent - 3 * third, x)
    rough = call("exp2", call("log2", scaled) * (1 / 3))
    square, error = exact_product(rough, rough)
    root = rough - roughly_divided(fused(square, rough, -scaled) + error * rough, 3 * square)
    return where(is_finite(x) & x.differs(0), signed_as(x, root * power_of_two(third, x)), x)


def _half_exp(x: Value) -> Value:
    """Does not overflow before its result does."""
    exponent, head, tail = _reduced(_limited(x, math.log(2)), 0)
    return _scaled(1 + (head + tail), exponent - 1)


@defines("sinh")
def sinh(x: Value) -> Value:
    grown = call("expm1", size(x))
    return signed_as(x, where(size(x) > 20, _half_exp(size(x)), 0.5 * (grown + grown / (grown + 1))))


@defines("cosh")
def cosh(x: Value) -> Value:
    half = _half_exp(size(x))
    return half + 0.25 / half


@defines("tanh")
def tanh(x: Value) -> Value:
    grown = call("expm1", 2 * size(x))
    return signed_as(x, where(size(x) > 20, 1, grown / (grown + 2)))


def _log_of_twice_or(x: Value, excess: Value) -> Value:
    """log(2x) for a huge x, and else log(1 + excess)."""
    is_huge = x > 2.0**30
    return where(is_huge, call("log", x) + math.log(2), call("log1p", excess))


@defines("asinh")
def asinh(x: Value) -> Value:
    square = x * x
    return signed_as(x, _log_of_twice_or(size(x), size(x) + square / (1 + call("sqrt", 1 + square))))


@defines("acosh")
def acosh(x: Value) -> Value:
    excess = x - 1
    return where(x < 1, math.nan, _log_of_twice_or(x, excess + call("sqrt", excess * (x + 1))))


@defines("atanh")
def atanh(x: Value) -> Value:
    return signed_as(x, 0.5 * call("log1p", where(size(x) > 1, math.nan, 2 * size(x) / (1 - size(x)))))

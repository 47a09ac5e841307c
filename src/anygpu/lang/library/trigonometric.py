"""The circular functions and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from anygpu.lang.control import Variable, when
from anygpu.lang.dtypes import int32, int64, uint64
from anygpu.lang.library.floats import (
    by_precision,
    format_of,
    fused,
    has_sign,
    in_pieces,
    is_finite,
    is_nan,
    polynomial,
    signed_as,
    size,
    taken_apart,
)
from anygpu.lang.library.table import defines
from anygpu.lang.values import Value, call, literal, multiply_add, where

#: Enough to place the largest float64 within its turn.
_BITS = 1280


def _arccotangent(n: int) -> int:
    """In units of 2 to the minus `_BITS`."""
    return sum((-1) ** k * ((1 << _BITS) // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(_BITS // 4))


#: By Machin's formula.
_PI = Fraction(16 * _arccotangent(5) - 4 * _arccotangent(239), 1 << _BITS)

defines("degrees")(lambda x: x * (180 / math.pi))
defines("radians")(lambda x: x * (math.pi / 180))
defines("asinpi")(lambda x: call("asin", x) / math.pi)
defines("acospi")(lambda x: call("acos", x) / math.pi)
defines("atanpi")(lambda x: call("atan", x) / math.pi)
defines("atan2pi")(lambda y, x: call("atan2", y, x) / math.pi)
defines("atan")(lambda x: call("atan2", x, 1))
defines("asin")(lambda x: call("atan2", x, call("sqrt", (1 - x) * (1 + x))))
defines("acos")(lambda x: call("atan2", call("sqrt", (1 - x) * (1 + x)), x))
defines("tanpi")(lambda x: call("sinpi", x) / call("cospi", x))


def _far_quarters(x: Value) -> tuple[Value, Value]:
    """`_quarters` by Payne and Hanek's method: the significand times the 192 bits of 1 / 2π that matter."""
    fraction_bits, bias, _ = format_of(x)
    significand, exponent = taken_apart(x)
    digits, position = (significand * 2.0**fraction_bits).to(uint64), exponent - fraction_bits + 64
    table = [int(2 ** (64 * n) / (2 * _PI)) % 2**64 for n in range((bias - fraction_bits) // 64 + 5)]
    words = [literal(word, uint64) for word in table[:4]]
    for start in range(1, len(table) - 3):
        is_chosen = (position >> 6).equals(start)
        words = [where(is_chosen, new, old) for new, old in zip(table[start:], words, strict=False)]
    shift = (position & 63).to(uint64)
    first, second, third = ((words[n] << shift) | (words[n + 1] >> 1 >> (63 - shift)) for n in range(3))
    carried = call("mul_hi", digits, third)
    low = digits * second + carried
    turns = digits * first + call("mul_hi", digits, second) + (low < carried).to(uint64) + (low >> 63)
    quarters = (turns + 2**61) >> 62
    high, low = (turns - (quarters << 62)).view(int64), low.view(int64)
    rounded = high.to(x.dtype)
    rest = multiply_add(low.to(x.dtype), 2.0**-64, (high - rounded.to(int64)).to(x.dtype))
    unit, unit_low = in_pieces(_PI / 2**63, x)
    return quarters.to(int32), fused(rounded, unit, multiply_add(rest, unit, rounded * unit_low))


def _quarters(x: Value) -> tuple[Value, Value]:
    """The nearest count of quarter turns in a number that is not negative, and the angle that is left."""
    whole, near = call("floor", multiply_add(x, 2 / math.pi, 0.5)), x
    for piece in in_pieces(_PI / 2, x, 3):
        near = fused(whole, -piece, near)
    quarters, angle = Variable(whole.to(int32), "quarters"), Variable(where(is_finite(x), near, math.nan), "angle")
    with when((x > by_precision(x, 2.0**15, 2.0**30)) & is_finite(x)):
        for variable, value in zip((quarters, angle), _far_quarters(x), strict=True):
            variable.set(value)
    return quarters.get(), angle.get()


def _sine(quarters: Value, angle: Value) -> Value:
    square, last = angle * angle, by_precision(angle, 9, 17)
    odd, even = ([(-1) ** (n // 2) / math.factorial(n) for n in range(top, 1, -2)] for top in (last, last + 1))
    sine = multiply_add(polynomial(odd, square) * square, angle, angle)
    result = where((quarters & 1).equals(0), sine, polynomial([*even, 1], square))
    return where((quarters & 2).equals(0), result, -result)


def _as_odd_function(x: Value, of_size: Value) -> Value:
    return where(has_sign(x), -of_size, of_size)


@defines("sin", "native_sin", "half_sin")
def sin(x: Value) -> Value:
    return _as_odd_function(x, _sine(*_quarters(size(x))))


@defines("cos", "native_cos", "half_cos")
def cos(x: Value) -> Value:
    quarters, angle = _quarters(size(x))
    return _sine(quarters + 1, angle)


@defines("tan", "native_tan", "half_tan")
def tan(x: Value) -> Value:
    quarters, angle = _quarters(size(x))
    return _as_odd_function(x, _sine(quarters, angle) / _sine(quarters + 1, angle))


def _sine_of_half_turns(x: Value, more_quarters: int) -> Value:
    within = x - 2 * call("floor", x * 0.5)
    whole = call("rint", 2 * within)
    result = _sine(whole.to(int32) + more_quarters, (within - 0.5 * whole) * math.pi)
    return where(result.equals(0), 0, result)


defines("sinpi")(lambda x: _as_odd_function(x, _sine_of_half_turns(size(x), 0)))
defines("cospi")(lambda x: _sine_of_half_turns(size(x), 1))


@defines("atan2")
def atan2(y: Value, x: Value) -> Value:
    is_steep = size(y) > size(x)
    small, large = where(is_steep, size(x), size(y)), where(is_steep, size(y), size(x))
    slope = where(small.equals(large), (small > 0).to(x.dtype), small / large)
    is_turned = slope > 0.5
    slope = where(is_turned, (slope - 1) / (slope + 1), slope)
    square = slope * slope
    series = polynomial([(-1) ** (n // 2) / n for n in range(by_precision(x, 23, 51), 1, -2)], square)
    angle, eighths = multiply_add(series * square, slope, slope), is_turned.to(x.dtype)
    for is_mirrored, about in ((is_steep, 2), (has_sign(x), 4)):
        angle, eighths = where(is_mirrored, -angle, angle), where(is_mirrored, about - eighths, eighths)
    first, second = in_pieces(_PI / 4, x, spare_bits=2)
    result = multiply_add(eighths, first, multiply_add(eighths, second, angle))
    return where(is_nan(x) | is_nan(y), math.nan, signed_as(y, result))

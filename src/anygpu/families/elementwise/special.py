"""Special functions that drivers lack, or compute slowly or inexactly. Most are polynomials without branches."""

from __future__ import annotations

import math
from fractions import Fraction

from anygpu.lang.dtypes import float32, float64, int32, int64
from anygpu.lang.library.floats import polynomial
from anygpu.lang.values import Value, call, multiply_add, where

# Minimax fits, highest power first: of erf(x) / x - 1 in x² up to 1, and of log2(erfc(x)) in x from 1 to 4.
_ERF_NEAR_ZERO = (7.85378888e-5, -8.01017371e-4, 5.18832565e-3, -0.026853811, 0.112835851, -0.376126258, 0.128379166)
_ERF_TAIL = (
    -3.12873824e-5,
    6.36712201e-4,
    -6.06589218e-3,
    0.0363678031,
    -0.156414904,
    -0.913543239,
    -1.62963717,
    2.71279863e-4,
)
# Of 2 to the x, from -1/2 to 1/2.
_EXP2 = (1.53533614e-4, 1.33988756e-3, 9.61843737e-3, 0.0555033247, 0.240226479, 0.693147203, 1.0)
#: Adding this rounds a float32 to a whole number, and leaves that number's biased exponent in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
#: `sine` serves arguments below this. Their quarter turns times a number of 11 bits are exact.
SINE_RANGE = 2.0**13
_SINE, _COSINE = ([(-1) ** (n // 2) / math.factorial(n) for n in range(last, 1, -2)] for last in (9, 10))
# Taylor series: of log2((1 + t) / (1 - t)) / t in t², and of 2 to the x.
_LOG2_SERIES = [2 / math.log(2) / n for n in range(11, 0, -2)]
_EXP2_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(8, -1, -1)]
_BITS_OF_ROOT_HALF = 0x3F3504F3


def _quarter_turn() -> list[float]:
    """π/2 as a sum of four numbers of 11 bits and the rest. The sine of the rounded π is its rounding error."""
    rest, parts = (Fraction(math.pi) + Fraction(math.sin(math.pi))) / 2, []
    for bits in (10, 21, 32, 43):
        parts.append(round(rest * 2**bits) / 2**bits)
        rest -= Fraction(parts[-1])
    return [*parts, float(rest)]


def erf(x: Value) -> Value:
    """The error function, within 2 ulp in float32, at a fifth of the cost of PoCL's."""
    if x.dtype is not float32:
        return call("erf", x)
    size = call("fabs", x)
    near_zero = multiply_add(polynomial(_ERF_NEAR_ZERO, x * x), x, x)
    tail = 1 - call("exp2", polynomial(_ERF_TAIL, where(size > 4, 4, size)))
    return where(size < 1, near_zero, call("copysign", tail, x))


def exp2(x: Value) -> Value:
    """2 to the x, for float32 up to 127, within 2 ulp. Results below 2⁻¹²⁶ may be zero."""
    x = where(x < -127, -127, x)
    rounded = x + _ROUNDER
    return polynomial(_EXP2, x - (rounded - _ROUNDER)) * (rounded.view(int32) << 23).view(float32)


def tanh(x: Value) -> Value:
    """Saturates at exactly 1. PoCL's built-in stops short, which leaves saturated units a gradient."""
    saturated = 19.1 if x.dtype is float64 else 9.02
    return where(call("fabs", x) > saturated, call("copysign", 1, x), call("tanh", x))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + call("exp", -x))


def sine(x: Value, quarters: int = 0) -> Value:
    """sin(x + quarters · π/2) for float32 within `SINE_RANGE`. Within 3 ulp, at a third of the cost of PoCL's."""
    rounded = multiply_add(x, 2 / math.pi, 1.5 * 2**23)
    turns, quadrant, angle = rounded - 1.5 * 2**23, rounded.view(int32) + quarters, x
    for part in _quarter_turn():
        angle = multiply_add(turns, -part, angle)
    square = angle * angle
    odd = where(x.equals(0), x, multiply_add(polynomial(_SINE, square) * square, angle, angle))
    result = where((quadrant & 1).equals(0), odd, polynomial([*_COSINE, 1], square))
    return (result.view(int32) ^ (quadrant >> 1 << 31)).view(float32)


def _wide_log2(size: Value) -> Value:
    is_subnormal = size < 2.0**-126
    bits = where(is_subnormal, size * 2.0**24, size).view(int32)
    octave = (bits - _BITS_OF_ROOT_HALF) >> 23
    near_one = (bits - (octave << 23)).view(float32).to(float64)
    whole = where(is_subnormal, octave - 24, octave).to(float32)
    whole = where((size > 0) & (size < math.inf), whole, (size - 1) * math.inf)
    t = (near_one - 1) / (near_one + 1)
    return multiply_add(polynomial(_LOG2_SERIES, t * t), t, whole.to(float64))


def power(base: Value, exponent: Value) -> Value:
    """A power of float32 numbers, within 1 ulp. It works in double precision, for devices where that is cheap."""
    size, rounder = call("fabs", base), 1.5 * 2**52 + 1023
    x = _wide_log2(size) * exponent.to(float64)
    x = where(x < -200, -200, where(x > 200, 200, x))
    rounded = x + rounder
    result = polynomial(_EXP2_SERIES, x - (rounded - rounder)) * (rounded.view(int64) << 52).view(float64)
    result = where(size.equals(1), 1, result.to(float32))
    whole, half = call("rint", exponent), exponent * 0.5
    result = where(exponent.equals(whole) & half.differs(call("rint", half)), call("copysign", result, base), result)
    has_no_value = (base < 0) & (size < math.inf) & exponent.differs(whole)
    return where(exponent.equals(0), 1, where(has_no_value, math.nan, result))

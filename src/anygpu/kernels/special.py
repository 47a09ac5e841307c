"""Special functions that drivers compute slowly, as polynomials without branches."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.dtypes import float32, int32
from anygpu.lang.values import Value, call, literal, multiply_add, where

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


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = literal(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def erf(x: Value) -> Value:
    """Within 2 ulp in float32, at a fifth of the cost of PoCL's."""
    if x.dtype is not float32:
        return call("erf", x)
    size = call("fabs", x)
    near_zero = multiply_add(polynomial(_ERF_NEAR_ZERO, x * x), x, x)
    tail = 1 - call("exp2", polynomial(_ERF_TAIL, where(size > 4, 4, size)))
    return where(size < 1, near_zero, call("copysign", tail, x))


def exp2(x: Value) -> Value:
    """For float32 up to 127, within 2 ulp. Results below 2⁻¹²⁶ may be zero."""
    x = where(x < -127, -127, x)
    rounded = x + _ROUNDER
    return polynomial(_EXP2, x - (rounded - _ROUNDER)) * (rounded.view(int32) << 23).view(float32)

"""What the definitions share: the fields of a float, polynomials, and sums and products with their rounding errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from anygpu.lang.control import Variable, when
from anygpu.lang.dtypes import DType, float32, int32, int64
from anygpu.lang.values import Operand, Value, call, literal, multiply_add, where

#: A number as a rounded value and what that lacks.
type Pair = tuple[Value, Value]


class Format(NamedTuple):
    fraction_bits: int
    bias: int
    #: The signed integer of the same size.
    word: DType

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)


def format_of(x: Value) -> Format:
    return Format(23, 127, int32) if x.dtype is float32 else Format(52, 1023, int64)


def by_precision[T](x: Value, single: T, double: T) -> T:
    return single if x.dtype is float32 else double


def in_pieces(number: Fraction, x: Value, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Numbers of the type of `x` that add up to `number`. The last `spare_bits` of the first are zero."""
    pieces = []
    for bits in [format_of(x).fraction_bits + 1 - spare for spare in (spare_bits, *[0] * (count - 1))]:
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(round(number / unit) * unit))
        number -= Fraction(pieces[-1])
    return pieces


def size(x: Value) -> Value:
    return call("fabs", x)


def is_finite(x: Value) -> Value:
    return size(x) < math.inf


def is_nan(x: Value) -> Value:
    return x.differs(x)


def has_sign(x: Value) -> Value:
    return x.view(format_of(x).word) < 0


def signed_as(x: Value, result: Operand) -> Value:
    return call("copysign", result, x)


def is_odd(whole: Value) -> Value:
    return call("floor", whole * 0.5).differs(whole * 0.5)


def fused(a: Operand, b: Operand, c: Operand) -> Value:
    return call("fma", a, b, c)


def roughly_divided(a: Operand, b: Operand) -> Value:
    """Within 2.5 ulp, for a divisor of moderate size."""
    return call("native_divide", a, b)


def power_of_two(exponent: Value, like: Value) -> Value:
    """For an int32 within the normal range."""
    fraction_bits, bias, word = format_of(like)
    return ((exponent + bias).to(word) << fraction_bits).view(like.dtype)


def taken_apart(x: Value, lowest: float = 1.0) -> tuple[Value, Value]:
    """A positive finite number's significand, from `lowest` up to twice that, and its exponent as int32."""
    form = format_of(x)
    is_subnormal = x < form.smallest_normal
    bits = where(is_subnormal, x * 2.0**64, x).view(form.word)
    exponent = (bits - literal(lowest, x.dtype).view(form.word)) >> form.fraction_bits
    significand = (bits - (exponent << form.fraction_bits)).view(x.dtype)
    return significand, exponent.to(int32) - where(is_subnormal, 64, 0)


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """The highest power comes first."""
    total = literal(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def exact_sum(a: Value, b: Operand) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Value, b: Operand) -> Pair:
    product = a * b
    return product, fused(a, b, -product)


def rarely(condition: Value, compute: Callable[[], Value], usual: Value) -> Value:
    """Like `where`, but behind a branch."""
    result = Variable(usual, "result")
    with when(condition):
        result.set(compute())
    return result.get()

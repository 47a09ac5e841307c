"""Element-wise functions in the kernel language, with the results of PyTorch's CPU kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable

from anygpu.compiler.combines import add, larger, multiply, smaller, subtract
from anygpu.families.elementwise import special
from anygpu.lang.control import Variable, loop, when
from anygpu.lang.dtypes import bool_, float32, float64, int32
from anygpu.lang.values import Value, call, in_any_lane, literal, multiply_add, vector, where


@functools.cache
def builtin(name: str, *, identity_on_integers: bool = False) -> Callable[..., Value]:
    return lambda *values: values[0] if identity_on_integers and not values[0].dtype.is_float else call(name, *values)


def unchanged(x: Value) -> Value:
    return x


def negate(x: Value) -> Value:
    return -x if x.dtype.is_float else subtract(literal(0, x.dtype), x)


def absolute(x: Value) -> Value:
    return call("fabs", x) if x.dtype.is_float else where(x < 0, negate(x), x) if x.dtype.kind == "signed" else x


def sign(x: Value) -> Value:
    return x if x.dtype is bool_ else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def sign_bit(x: Value) -> Value:
    if x.dtype is bool_:
        # A true lane has all its bits set, and so would count as negative.
        x = x.to(int32)
    return (x.view(x.dtype.bits) >> (8 * x.dtype.size - 1)).differs(0) if x.dtype.is_float else x < 0


def trigonometric(name: str) -> Callable[[Value], Value]:
    """sin, cos or tan. The driver gets large arguments apart: in PoCL's vectors one from 2²³ on spoils the others."""

    def function(x: Value) -> Value:
        if x.width == 1 and x.dtype is float64:
            return call(name, x)
        is_ours = x.dtype is float32 and name != "tan"
        is_large = call("fabs", x) >= (special.SINE_RANGE if is_ours else 2.0**23)
        result = Variable(special.sine(x, int(name == "cos")) if is_ours else call(name, where(is_large, 0, x)))
        with when(in_any_lane(is_large)):
            is_huge = call("fabs", x) >= 2.0**23
            large = where(is_huge, call(name, x), call(name, where(is_huge, 0, x))) if is_ours else call(name, x)
            result.set(where(is_large, large, result.get()))
        return result.get()

    return function


def reciprocal(x: Value) -> Value:
    return 1 / x


def relu(x: Value) -> Value:
    return where(x < 0, 0, x)


def is_nan(x: Value) -> Value:
    return x.differs(x)


def scaled_sum(x: Value, y: Value, alpha: Value) -> Value:
    return add(x, multiply(y, alpha))


def scaled_difference(x: Value, y: Value, alpha: Value) -> Value:
    return subtract(x, multiply(y, alpha))


def add_product(x: Value, y: Value, z: Value, factor: Value) -> Value:
    return add(x, multiply(multiply(factor, y), z))


def add_quotient(x: Value, y: Value, z: Value, factor: Value) -> Value:
    return x + factor * y / z


def interpolate(start: Value, end: Value, weight: Value) -> Value:
    """Interpolates from the nearer end, so that both ends are exact."""
    near_start = call("fabs", weight) < 0.5
    return multiply_add(where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


def clamp(x: Value, low: Value, high: Value) -> Value:
    return smaller(larger(x, low), high)


def _with_separate_lanes(name: str, x: Value, y: Value) -> Value:
    """Calls a built-in lane by lane in float64, where PoCL's vectors can make `pow` wrong and `fmod` hang."""
    if x.dtype is not float64:
        return call(name, x, y)
    return vector([call(name, x[lane], y[lane]) for lane in range(max(x.width, y.width))])


def _safe_divisor(y: Value) -> Value:
    """`y`, with 1 for 0 and -1. Dividing by zero, or the lowest integer by -1, would kill the process on a CPU."""
    return where(y.equals(0) | (y.equals(-1) if y.dtype.kind == "signed" else False), 1, y)


def truncated_quotient(x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return call("trunc", x / y)
    quotient = x // _safe_divisor(y)
    return where(y.equals(-1), negate(x), quotient) if y.dtype.kind == "signed" else quotient


def truncated_remainder(x: Value, y: Value) -> Value:
    return _with_separate_lanes("fmod", x, y) if x.dtype.is_float else x % _safe_divisor(y)


def _rounds_the_other_way(remainder: Value, y: Value) -> Value:
    return remainder.differs(0) & ((remainder < 0) ^ (y < 0))


def floored_remainder(x: Value, y: Value) -> Value:
    remainder = truncated_remainder(x, y)
    return where(_rounds_the_other_way(remainder, y), remainder + y, remainder)


def floored_quotient(x: Value, y: Value) -> Value:
    remainder = truncated_remainder(x, y)
    correction = _rounds_the_other_way(remainder, y).to(x.dtype)
    if not x.dtype.is_float:
        return truncated_quotient(x, y) - correction
    # As Python does it: flooring the rounded quotient can be off by one.
    nearly_whole = (x - remainder) / y - correction
    floor = call("floor", nearly_whole)
    whole = where(nearly_whole - floor > 0.5, floor + 1, floor)
    return where(y.equals(0), x / y, where(nearly_whole.equals(0), call("copysign", 0, x / y), whole))


def power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_float:
        return _with_separate_lanes("pow", base, exponent)
    width = max(base.width, exponent.width)
    result, square = Variable(literal(1, base.dtype, width)), Variable(base.spread(width))
    for bit in loop(0, 8 * base.dtype.size):
        is_set = ((exponent >> bit.to(exponent.dtype)) & 1).differs(0)
        result.set(where(is_set, multiply(result.get(), square.get()), result.get()))
        square.set(multiply(square.get(), square.get()))
    return where((exponent < 0) & absolute(base).differs(1), 0, result.get())


#: The exponents that PyTorch also computes without `pow`.
POWERS: dict[float, Callable[[Value], Value]] = {
    1: unchanged,
    2: lambda x: multiply(x, x),
    3: lambda x: multiply(multiply(x, x), x),
    0.5: builtin("sqrt"),
    -0.5: builtin("rsqrt"),
    -1: reciprocal,
    -2: lambda x: 1 / (x * x),
}

"""Functions whose result is exact or rounded once: division, roots, remainders, roundings and conversions."""

from __future__ import annotations

import math

from anygpu.lang import jumps
from anygpu.lang.control import Variable, when
from anygpu.lang.dtypes import DType, float32, float64, int32, uint16, uint32, uint64
from anygpu.lang.library.floats import (
    by_precision,
    exact_sum,
    format_of,
    fused,
    is_finite,
    is_nan,
    power_of_two,
    roughly_divided,
    signed_as,
    size,
    taken_apart,
)
from anygpu.lang.library.table import CONVERSIONS, defines
from anygpu.lang.values import Value, call, literal, maximum, minimum, multiply_add, where

defines("mad")(multiply_add)
defines("fdim")(lambda x, y: where(x <= y, 0, x - y))
defines("step")(lambda edge, x: (~(x < edge)).to(x.dtype))
defines("mix")(lambda x, y, share: multiply_add(y - x, share, x))
defines("sign")(lambda x: where(size(x) > 0, signed_as(x, 1), where(is_nan(x), 0, x)))
defines("fmin")(lambda x, y: where((y < x) | is_nan(x), y, x))
defines("fmax")(lambda x, y: where((y > x) | is_nan(x), y, x))
defines("minmag")(lambda x, y: where(size(x) < size(y), x, where(size(y) < size(x), y, call("fmin", x, y))))
defines("maxmag")(lambda x, y: where(size(x) > size(y), x, where(size(y) > size(x), y, call("fmax", x, y))))
defines("min")(lambda x, y: where(y < x, y, x))
defines("max")(lambda x, y: where(x < y, y, x))
defines("native_recip", "half_recip")(lambda x: roughly_divided(1, x))
defines("half_divide")(roughly_divided)
defines("half_sqrt")(lambda x: call("native_sqrt", x))
defines("half_rsqrt")(lambda x: call("native_rsqrt", x))


@defines("clamp")
def clamp(x: Value, low: Value, high: Value) -> Value:
    prefix = "f" * x.dtype.is_float
    return call(f"{prefix}min", call(f"{prefix}max", x, low), high)


@defines("smoothstep")
def smoothstep(low: Value, high: Value, x: Value) -> Value:
    share = call("clamp", (x - low) / (high - low), 0, 1)
    return share * share * (3 - 2 * share)


@defines("copysign")
def copysign(x: Value, y: Value) -> Value:
    word = format_of(x).word
    return ((x.view(word) & word.highest) | (y.view(word) & word.lowest)).view(x.dtype)


@defines("fma")
def unfused_fma(a: Value, b: Value, c: Value) -> Value:
    """For a device that would round the product. Within an ulp, and exact if the result fits its type."""
    fraction_bits, _, word = format_of(a)
    cut = fraction_bits // 2 + 1

    def halves(x: Value) -> tuple[Value, Value]:
        high = ((x.view(word) + (1 << cut - 1)) & -(1 << cut)).view(x.dtype)
        return high, x - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = exact_sum(product, c)
    error = sum_error + product_error
    return where(is_finite(error) & error.differs(0), total + error, total)


def divide(a: Value, b: Value) -> Value:
    """The operator `/`: a product with the reciprocal, corrected by its remainder.

    Both operands are scaled if the reciprocal or the remainder would leave the normal range.
    """
    form = format_of(a)
    huge, lift = 2.0 ** (form.bias - 27), 2.0 ** (2 * form.fraction_bits + 10)
    is_tiny = (minimum(size(a), size(b)) < form.smallest_normal * lift) & (size(b) < huge / lift)
    scale = where(size(b) > huge, 2.0**-28, where(is_tiny, literal(lift, a.dtype), 1))
    a, b = a * scale, b * scale
    reciprocal = roughly_divided(1, b)
    rough = a * reciprocal
    rest = fused(-rough, b, a)
    corrected = multiply_add(rest, reciprocal, rough)
    return where(is_finite(corrected) & rest.differs(0), corrected, rough)


def _raised_if_tiny(x: Value) -> tuple[Value, Value]:
    is_tiny = x < format_of(x).smallest_normal * 2.0**64
    return where(is_tiny, x * 2.0**80, x), is_tiny


@defines("sqrt")
def sqrt(x: Value) -> Value:
    scaled, is_tiny = _raised_if_tiny(x)
    rough = call("native_sqrt", scaled)
    root = multiply_add(fused(-rough, rough, scaled), roughly_divided(0.5, rough), rough)
    root = where(is_tiny, root * 2.0**-40, root)
    return where((x > 0) & (x < math.inf), root, where(x < 0, math.nan, x))


@defines("rsqrt")
def rsqrt(x: Value) -> Value:
    if x.dtype is float64:
        return 1 / call("sqrt", x)
    scaled, is_tiny = _raised_if_tiny(x)
    root = call("native_rsqrt", scaled)
    return where(x > 0, where(is_tiny, root * 2.0**40, root), where(x.equals(0), signed_as(x, math.inf), math.nan))


@defines("hypot")
def hypot(x: Value, y: Value) -> Value:
    larger, far = call("fmax", size(x), size(y)), by_precision(x, 2.0**50, 2.0**450)
    shift = by_precision(x, 2.0**90, 2.0**700)
    scale = where(larger > far, 1 / shift, where(larger < 1 / far, literal(shift, x.dtype), 1))
    x, y = x * scale, y * scale
    return where(larger.equals(math.inf), larger, call("sqrt", multiply_add(x, x, y * y)) / scale)


@defines("trunc")
def trunc(x: Value) -> Value:
    """lavapipe's own leaves a float64 above 2²⁴ as it is."""
    return signed_as(x, call("floor", size(x)))


@defines("rint")
def rint(x: Value) -> Value:
    below = call("floor", size(x))
    part, half = size(x) - below, below * 0.5
    goes_up = (part > 0.5) | (part.equals(0.5) & call("floor", half).differs(half))
    return signed_as(x, where(goes_up, below + 1, below))


@defines("round")
def round_(x: Value) -> Value:
    below = call("floor", size(x))
    return signed_as(x, where(size(x) - below >= 0.5, below + 1, below))


@defines("ldexp")
def ldexp(x: Value, exponent: Value) -> Value:
    """In three factors, the odd one first, so that only the last can round."""
    most = format_of(x).bias - 1
    left, steps = call("clamp", exponent.to(int32), -3 * most, 3 * most), []
    for _ in range(3):
        steps.append(call("clamp", left, -most, most))
        left -= steps[-1]
    for step in reversed(steps):
        x *= power_of_two(step, x)
    return x


@defines("logb")
def logb(x: Value) -> Value:
    return where(x.equals(0), -math.inf, where(is_finite(x), taken_apart(size(x))[1].to(x.dtype), size(x)))


@defines("ilogb")
def ilogb(x: Value) -> Value:
    return where(x.equals(0), int32.lowest, where(is_finite(x), taken_apart(size(x))[1], int32.highest))


@defines("nextafter")
def nextafter(x: Value, toward: Value) -> Value:
    word = format_of(x).word
    moved = x.view(word) + where((x < toward) ^ (x < 0), literal(1, word), -1)
    moved = where(x.equals(0), (toward.view(word) & word.lowest) | 1, moved)
    return where(is_nan(x) | is_nan(toward), math.nan, where(x.equals(toward), toward, moved.view(x.dtype)))


@defines("fmod")
def fmod(x: Value, y: Value) -> Value:
    """Long division of the significands, in as many bits at a time as 64 leave room for."""
    fraction_bits, result = format_of(x).fraction_bits, Variable(x, "result")
    has_value = is_finite(x) & (size(y) > 0)
    with when(has_value & (size(x) >= size(y))):
        (top, top_exponent), (bottom, exponent) = taken_apart(size(x)), taken_apart(size(y))
        dividend, divisor = ((each * 2.0**fraction_bits).to(uint64) for each in (top, bottom))
        rest, left = Variable(dividend, "rest"), Variable(top_exponent - exponent, "left")
        with jumps.escapable() as leave, jumps.forever():
            step = minimum(left.get(), 63 - fraction_bits)
            rest.set((rest.get() << step.to(uint64)) % divisor)
            left.set(left.get() - step)
            with when(left.get().equals(0)):
                leave()
        result.set(signed_as(x, ldexp(rest.get().to(x.dtype), exponent - fraction_bits)))
    return where(has_value, result.get(), math.nan)


@defines("remainder")
def remainder(x: Value, y: Value) -> Value:
    period = size(y)
    rest = call("fmod", size(x), 2 * period)
    once = rest - period
    rest = where(2 * rest > period, where(2 * once >= period, once - period, once), rest)
    return rest * signed_as(x, 1)


@defines("convert_saturating", table=CONVERSIONS)
def convert_saturating(dtype: DType, x: Value) -> Value:
    inside = where(x >= float(dtype.highest + 1), dtype.highest, x.to(dtype))
    return where(is_nan(x), 0, where(x <= float(dtype.lowest), dtype.lowest, inside))


@defines("convert_to_nearest", table=CONVERSIONS)
def convert_to_nearest(dtype: DType, x: Value) -> Value:
    return (x if dtype.is_float else call("rint", x)).to(dtype)


@defines("convert_toward_zero", table=CONVERSIONS)
def convert_toward_zero(dtype: DType, x: Value) -> Value:
    nearest = x.to(dtype)
    if not dtype.is_float:
        return nearest
    return where(size(nearest.to(x.dtype)) > size(x), call("nextafter", nearest, 0), nearest)


def float_to_half(x: Value) -> Value:
    """Ties to even. A device's own conversion may truncate, and may flush small results."""
    bits = x.view(uint32)
    rest = bits & 0x7FFFFFFF
    normal = minimum((maximum(rest, 112 << 23) - (112 << 23) + 0xFFF + ((rest >> 13) & 1)) >> 13, 0x7C00)
    # The last place of 0.5 is worth as much as that of a subnormal float16.
    subnormal = (rest.view(float32) + 0.5).view(uint32) - (126 << 23)
    half = where(rest > 255 << 23, 0x7E00, where(rest < 113 << 23, subnormal, normal))
    return (half | ((bits >> 16) & 0x8000)).to(uint16)

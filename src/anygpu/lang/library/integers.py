"""Functions of integers and of bits."""

from __future__ import annotations

from anygpu.lang.dtypes import int64, uint64
from anygpu.lang.library.table import defines
from anygpu.lang.values import Value, call, literal, maximum, minimum, where

defines("abs")(lambda x: where(x < 0, -x, x))
defines("abs_diff")(lambda x, y: maximum(x, y) - minimum(x, y))
defines("hadd")(lambda x, y: (x & y) + ((x ^ y) >> 1))
defines("rhadd")(lambda x, y: (x | y) - ((x ^ y) >> 1))
defines("mul24")(lambda x, y: x * y)
defines("mad24")(lambda x, y, z: x * y + z)
defines("mad_hi")(lambda x, y, z: call("mul_hi", x, y) + z)


def _bit_count(x: Value) -> int:
    return 8 * x.dtype.size


@defines("bitselect")
def bitselect(x: Value, y: Value, mask: Value) -> Value:
    first, second, chosen = (each.view(x.dtype.bits) for each in (x, y, mask))
    return (first ^ ((first ^ second) & chosen)).view(x.dtype)


@defines("rotate")
def rotate(x: Value, count: Value) -> Value:
    bits, left, last = x.view(x.dtype.bits), count.view(x.dtype.bits), _bit_count(x) - 1
    return ((bits << (left & last)) | (bits >> (-left & last))).view(x.dtype)


@defines("popcount")
def popcount(x: Value) -> Value:
    bits = x.view(x.dtype.bits)
    ones = int(bits.dtype.highest)
    bits -= (bits >> 1) & ones // 3
    bits = (bits & ones // 5) + ((bits >> 2) & ones // 5)
    bits = (bits + (bits >> 4)) & ones // 17
    return (bits * (ones // 255) >> _bit_count(x) - 8).view(x.dtype)


@defines("clz")
def clz(x: Value) -> Value:
    bits = x.view(x.dtype.bits)
    for power in range(_bit_count(x).bit_length() - 1):
        bits |= bits >> (1 << power)
    return popcount(~bits).view(x.dtype)


@defines("mul_hi")
def mul_hi(x: Value, y: Value) -> Value:
    is_signed = x.dtype.kind == "signed"
    if x.dtype.size < 8:
        wide = int64 if is_signed else uint64
        return (x.to(wide) * y.to(wide) >> _bit_count(x)).to(x.dtype)
    (x_high, x_low), (y_high, y_low) = ((each.view(uint64) >> 32, each.view(uint64) & 2**32 - 1) for each in (x, y))
    first = x_high * y_low + (x_low * y_low >> 32)
    second = x_low * y_high + (first & 2**32 - 1)
    high = (x_high * y_high + (first >> 32) + (second >> 32)).view(x.dtype)
    return high - ((x >> 63) & y) - ((y >> 63) & x) if is_signed else high


def _limit_on_side_of(x: Value) -> Value:
    return where(x < 0, literal(x.dtype.lowest, x.dtype), x.dtype.highest)


@defines("add_sat")
def add_sat(x: Value, y: Value) -> Value:
    total = x + y
    overflows = (x ^ total) & (y ^ total) < 0 if x.dtype.kind == "signed" else total < x
    return where(overflows, _limit_on_side_of(x), total)


@defines("sub_sat")
def sub_sat(x: Value, y: Value) -> Value:
    if x.dtype.kind != "signed":
        return maximum(x, y) - y
    return where((x ^ y) & (x ^ (x - y)) < 0, _limit_on_side_of(x), x - y)


@defines("mad_sat")
def mad_sat(x: Value, y: Value, z: Value) -> Value:
    def extension(low: Value) -> Value:
        return -(low < 0).to(low.dtype)

    low = x * y + z
    carry = low.view(x.dtype.bits) < z.view(x.dtype.bits)
    high = call("mul_hi", x, y) + extension(z) + carry.to(x.dtype)
    return where(high.equals(extension(low)), low, _limit_on_side_of(high))

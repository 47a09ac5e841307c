"""Conversions between float32 and the 8-bit floats. They round as PyTorch's CPU does."""

from __future__ import annotations

from anygpu.lang.dtypes import Float8, float8_e4m3fn, float8_e5m2, float16, float32, int8, int16, uint8, uint16, uint32
from anygpu.lang.values import Value, decode_half, literal, minimum, where

_INFINITY, _NAN, _HALF = 0x7F800000, 0x7FC00000, 1 << 22


def decode(stored: Value, dtype: Float8) -> Value:
    # The two common formats are read as float16, which most chips widen in one instruction.
    if dtype is float8_e5m2:
        return decode_half(stored.to(uint16) << 8, float16)
    if dtype is float8_e4m3fn:
        half = stored.view(int8).to(int16).view(uint16) << 7 & 0xBF80
        # Only NaN's code carries into the exponent's first bit.
        return decode_half(half | half + 0x80 & 0x4000, float16) * 2.0 ** (15 - dtype.bias)
    code = stored.to(uint32)
    if not dtype.fraction_bits:
        # The least power of two is subnormal in float32.
        return where(code.equals(0xFF), _NAN, where(code.equals(0), _HALF, code << 23)).view(float32)
    normal = (((code & 0x7F) << 23 - dtype.fraction_bits) + (127 - dtype.bias << 23)).view(float32)
    # A subnormal code has gained a leading one. Only for those is the correction the lesser number.
    bits = minimum(normal.view(uint32), (normal + normal - 2.0 ** (1 - dtype.bias)).view(uint32))
    return (where(code.equals(0x80), _NAN, bits) | (code & 0x80) << 24).view(float32)


def encode(value: Value, dtype: Float8) -> Value:
    """The 8 bits nearest to a float32, ties to even."""
    bits = value.view(uint32)
    magnitude = bits & 0x7FFFFFFF
    if not dtype.fraction_bits:
        rounded = (magnitude + where(magnitude < 1 << 23, literal(_HALF // 2, uint32), _HALF)) >> 23
        return minimum(rounded, 0xFF).to(uint8)
    dropped = 23 - dtype.fraction_bits
    normal = (magnitude - (127 - dtype.bias << 23) + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1)) >> dropped
    # Added to a number whose last place is the least subnormal one, the value is rounded by the hardware.
    exponent = dropped + 1 - dtype.bias
    subnormal = (magnitude.view(float32) + 2.0**exponent).view(uint32) - (127 + exponent << 23)
    code = minimum(where(magnitude < 128 - dtype.bias << 23, subnormal, normal), dtype.overflow)
    sign = bits >> 24 & 0x80
    if dtype.overflow == 0x80:
        return where(code.equals(0), 0, code | sign).to(uint8)
    return (where(magnitude > _INFINITY, 0x7F, code) | sign).to(uint8)

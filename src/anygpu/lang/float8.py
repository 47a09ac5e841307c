"""Conversions between float32 and the 8-bit floats, in plain arithmetic. They round as PyTorch's CPU does."""

from __future__ import annotations

from anygpu.lang.dtypes import Float8, float32, uint8, uint32
from anygpu.lang.values import Value, literal, minimum, where

_INFINITY, _NAN, _HALF = 0x7F800000, 0x7FC00000, 1 << 22


def decode(stored: Value, dtype: Float8) -> Value:
    code = stored.to(uint32)
    if not dtype.fraction_bits:
        # The least power of two is subnormal in float32.
        return where(code.equals(0xFF), _NAN, where(code.equals(0), _HALF, code << 23)).view(float32)
    magnitude = code & 0x7F
    shifted = magnitude << 23 - dtype.fraction_bits
    normal = (shifted + (127 - dtype.bias << 23)).view(float32)
    # A subnormal code has gained a leading one. Only for those is the correction the lesser number.
    bits = minimum(normal.view(uint32), (normal + normal - 2.0 ** (1 - dtype.bias)).view(uint32))
    if dtype.overflow == 0x7C:
        bits = where(magnitude >= dtype.overflow, shifted | _INFINITY, bits)
    else:
        bits = where(code.equals(0x80) if dtype.overflow == 0x80 else magnitude.equals(0x7F), _NAN, bits)
    return (bits | (code & 0x80) << 24).view(float32)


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

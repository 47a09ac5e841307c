"""Element-wise operators on the digits and bits of numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.own_operators import widened
from anygpu.backend.operators.pointwise import apply
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.compiler.expressions import Combine, baked
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.lang import values
from anygpu.lang.control import Variable, when
from anygpu.lang.dtypes import DType, float32, float64, int32, int64, uint32, uint64
from anygpu.lang.jumps import escapable, forever
from anygpu.lang.values import Value, decode_half, encode_half, in_any_lane, literal, where

_XOR = Combine(operator.xor, lambda dtype: 0)


@decomposes(aten.fmax.default)
def _fmax(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(*_without_lone_nan(x, y))


@decomposes(aten.fmin.default)
def _fmin(x: Tensor, y: Tensor) -> Tensor:
    return torch.minimum(*_without_lone_nan(x, y))


def _without_lone_nan(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y)


@decomposes(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    require(x.is_floating_point())
    wide, scale = widened(x), 10.0 ** min(abs(decimals), 308)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


def _next_after(x: Value, towards: Value, dtype: DType) -> Value:
    x, towards = values.unify(x, towards)
    half, sign = dtype.is_half, 1 << 8 * dtype.size - 1
    bits = encode_half(x, dtype) if half else x.view(dtype.bits)
    moved = where((towards > x) ^ (x < 0), bits + 1, bits - 1)
    moved = where(x.equals(0), where(towards < 0, values.literal(sign + 1, bits.dtype), 1), moved)
    result = decode_half(moved, dtype) if half else moved.view(x.dtype)
    return where(x.equals(towards), towards, where((x < towards) | (x > towards), result, math.nan))


@lowers(aten.nextafter.default)
def _nextafter(call: Call, x: Node, towards: Node) -> Node:
    require(x.dtype.is_float or towards.dtype.is_float)
    operands = call.node(x, call.dtype), call.node(towards, call.dtype)
    return call.graph.map(baked(_next_after, dtype=call.dtype), call.dtype, *operands)


def _split(x: Value) -> tuple[Value, Value]:
    """A mantissa from ½ up to 1 and an exponent; for zero, infinity and NaN, the number itself and zero."""
    digits, bias = (52, 1022) if x.dtype is float64 else (23, 126)
    given, field = x.view(x.dtype.bits), 2 * bias + 3
    # By their bits, since some chips take subnormal operands for zero.
    size = given & (1 << 8 * x.dtype.size - 1) - 1
    is_subnormal = size < 1 << digits
    bits = where(is_subnormal, size.to(x.dtype).view(size.dtype) | given ^ size, given)
    exponent = (bits >> digits & field).to(int32) - where(is_subnormal, 2 * bias + digits, bias)
    mantissa = (bits & ~values.literal(field << digits, bits.dtype) | bias << digits).view(x.dtype)
    is_plain = size.differs(0) & (size < field << digits)
    return where(is_plain, mantissa, x), where(is_plain, exponent, 0)


def _mantissa(x: Value) -> Value:
    return _split(x)[0]


def _exponent(x: Value) -> Value:
    return _split(x)[1]


@lowers(aten.frexp.Tensor)
def _frexp(call: Call, x: Node) -> tuple[Node, Node]:
    require(x.dtype.is_float)
    return call.graph.map(_mantissa, x.dtype, x), call.graph.map(_exponent, int32, x)


def _greatest_divisor(x: Value, y: Value) -> Value:
    first, second = (Variable(functions.absolute(each).view(each.dtype.bits)) for each in values.unify(x, y))
    with escapable() as leave, forever():
        is_open = second.get().differs(0)
        with when(~in_any_lane(is_open)):
            leave()
        remainder = functions.truncated_remainder(first.get(), second.get())
        first.set(where(is_open, second.get(), first.get()))
        second.set(remainder)
    return first.get().view(x.dtype)


@lowers(aten.gcd.default)
def _gcd(call: Call, x: Node, y: Node) -> Node:
    require(call.dtype.kind in ("signed", "unsigned"))
    return apply(call, _greatest_divisor, x, y, cost=8 * EXPENSIVE)


def _bits_as_float64(x: Value) -> Value:
    """The bits that a float32 would have as a float64, which the device may lack."""
    bits = x.view(uint32)
    magnitude = bits & 0x7FFFFFFF
    # A subnormal number's bits count multiples of 2⁻¹⁴⁹, and that count is a normal number.
    is_subnormal = magnitude < 1 << 23
    normal = where(is_subnormal, magnitude.to(float32).view(uint32), magnitude)
    offset = where(is_subnormal, literal(1023 - 127 - 149, uint32), literal(1023 - 127, uint32))
    offset = where(magnitude >= 0xFF << 23, 2047 - 255, where(magnitude.equals(0), 0, offset))
    quieted = where(magnitude > 0xFF << 23, normal | 1 << 22, normal)
    return ((bits >> 31).to(uint64) << 63) + (quieted.to(uint64) << 29) + (offset.to(uint64) << 52)


def _hashed_bits(x: Value) -> Value:
    return x.to(float64 if x.dtype.is_float else int64).view(uint64)


@lowers(aten.hash_tensor.default)
def _hash(call: Call, x: Node, dim: Sequence[int] = (), keepdim: bool = False, mode: int = 0) -> Node:
    require(mode == 0)
    dims = [each % x.rank for each in dim] if dim and x.rank else range(x.rank)
    if x.dtype.is_float and not call.graph.capabilities.float64:
        bits = call.graph.map(_bits_as_float64, uint64, call.node(x, float32))
    else:
        bits = call.graph.map(_hashed_bits, uint64, x)
    return call.graph.reduce(_XOR, bits, dims, keepdim=keepdim)

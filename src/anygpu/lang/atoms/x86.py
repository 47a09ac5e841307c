"""AVX-512's `vdpbf16ps`, which adds two products of bfloat16 numbers to each float32 lane, and its plain twin."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from anygpu.lang.atoms.atom import Atom, fma
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import float32, uint32
from anygpu.lang.values import Value, call, multiply_add, multiply_matrices, where

_NAME = "vdpbf16ps"
_HIGH_HALF = 0xFFFF0000


def pair(first: Value, second: Value) -> Value:
    """Two bfloat16 numbers, given as float32, in the bits of one float32."""
    return (first.view(uint32) >> 16 | second.view(uint32) & _HIGH_HALF).view(float32)


def _flushed(number: Value) -> Value:
    return where(call("fabs", number) < 2.0**-126, 0, number)


def _twin(a: Value, b: Value, sums: Value) -> Value:
    """The upper halves come first. Each sum is rounded, and subnormal numbers count as zero."""
    words = a.view(uint32), b.view(uint32)
    for halves in ([word & _HIGH_HALF for word in words], [word << 16 for word in words]):
        left, right = (_flushed(half.view(float32)) for half in halves)
        sums = _flushed(multiply_add(left, right, sums))
    return sums


@functools.cache
def bfloat16_dots(width: int, emulated: bool) -> Atom:
    """Lies as FMA on one row does, but each element of its operands is a `pair`."""
    multiply = _twin if emulated else functools.partial(multiply_matrices, _NAME)

    def issue(a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
        c[0].set(multiply(a[0].spread(width), b[0], c[0].get()))

    return replace(fma(float32, 1, width), name=_NAME, issue=issue)

"""Splits a float32 into three bfloat16 pieces that add up to it exactly, for products and for attention.

The pieces of a tiny number would underflow. Each way to split guards against that: `of_operand` marks the number, and
`of_weights` scales it out of danger.
"""

from __future__ import annotations

from collections.abc import Callable

from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.dtypes import bfloat16, float32, uint16, uint32
from anygpu.lang.values import Value, call, fold_lanes, minimum, vector, where

#: The pairs of two operands' pieces whose products matter in float32, the smallest first.
TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
#: From here up, a number's last bit is worth 2⁻¹²⁵ or more, and so no piece is subnormal.
_SMALLEST, _SMALLEST_BITS = 2.0**-102, 127 - 102 << 23
#: Makes the last bit of every float32 worth as much.
LIFT = 2.0**24


def underflows(x: Value) -> Value:
    return x.differs(0) & (call("fabs", x) < _SMALLEST)


def _split(x: Value, rounded: Callable[[Value], Value], widened: Callable[[Value], Value]) -> tuple[list[Value], Value]:
    """The bits of the first two pieces, and the third as float32."""
    pieces = []
    for _ in range(2):
        pieces.append(rounded(x))
        x -= widened(pieces[-1])
    return pieces, x


def of_operand(x: Value) -> list[Value]:
    """Each piece's 16 bits. A number that `underflows` becomes NaN, and its products need FMA."""
    guarded = where(underflows(x), float("nan"), x)
    pieces, last = _split(guarded, lambda x: (x.view(uint32) + 0x8000) & 0xFFFF0000, lambda bits: bits.view(float32))
    return [(piece >> 16).to(uint16) for piece in (*pieces, last.view(uint32))]


def of_vector(x: Value, lanes: Lanes) -> list[Value]:
    """Like `of_operand` in half the instructions, but it marks only the first lane, for any that `underflows`."""
    if x.width == 1:
        return of_operand(x)
    # Doubling drops the sign, and then only zero wraps around.
    least = fold_lanes(x.view(uint32) * 2 - 1, minimum)
    first = where(least < 2 * _SMALLEST_BITS - 1, float("nan"), x[0])
    pairs = [vector([x[lane] if lane else first, x[lane + 1]]) for lane in range(0, x.width, 2)]
    pieces = zip(*(_in_words(pair, lanes) for pair in pairs), strict=True)
    return [vector(words).view(uint16) for words in pieces]


def of_weights(pair: Value, lanes: Lanes) -> list[Value]:
    """Each piece of `LIFT` times two numbers, in one word. Tiny weights are too common to be sent to FMA."""
    return _in_words(pair * LIFT, lanes)


def _in_words(pair: Value, lanes: Lanes) -> list[Value]:
    words, last = _split(
        pair,
        lambda x: lanes.pack(x, bfloat16),
        lambda word: vector([word << 16, word & 0xFFFF0000]).view(float32),
    )
    return [*words, lanes.pack(last, bfloat16)]

"""The functions in `intrinsics.ACROSS_LANES`, which take whole vectors."""

from __future__ import annotations

import operator

from anygpu.lang.library.table import defines
from anygpu.lang.values import Value, call, fold_lanes, literal, vector, where


def _has_top_bit(x: Value) -> Value:
    return (x >> 8 * x.dtype.size - 1).differs(0)


defines("any")(lambda x: _has_top_bit(fold_lanes(x, operator.or_)))
defines("all")(lambda x: _has_top_bit(fold_lanes(x, operator.and_)))
defines("select")(lambda x, y, mask: where(mask.differs(0) if mask.width == 1 else _has_top_bit(mask), y, x))
defines("dot")(lambda x, y: fold_lanes(x * y, operator.add))
defines("distance", "fast_distance")(lambda x, y: length(x - y))


@defines("length", "fast_length")
def length(x: Value) -> Value:
    return fold_lanes(call("fabs", x), lambda first, second: call("hypot", first, second))


@defines("normalize", "fast_normalize")
def normalize(x: Value) -> Value:
    norm = length(x)
    return where(norm.equals(0), x, x / norm)


@defines("cross")
def cross(x: Value, y: Value) -> Value:
    ahead, behind = (1, 2, 0, 3), (2, 0, 1, 3)
    product = x[ahead] * y[behind] - x[behind] * y[ahead]
    return vector([product[:2], product[2], literal(0, x.dtype)])


@defines("shuffle", "shuffle2")
def shuffle(*operands: Value) -> Value:
    *sources, mask = operands
    lanes = [source[lane] for source in sources for lane in range(source.width)]
    wanted, result = mask & len(lanes) - 1, lanes[0].spread(mask.width)
    for number, lane in enumerate(lanes[1:], 1):
        result = where(wanted.equals(number), lane, result)
    return result

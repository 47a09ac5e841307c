"""The ways to reduce, and the element-wise functions that the compiler knows.

As in PyTorch, NaN wins every maximum and minimum, and integers wrap around.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from anygpu.compiler.expressions import Combine
from anygpu.lang.dtypes import bool_
from anygpu.lang.values import Value, where
from anygpu.lang.view import is_below

Binary = Callable[[Value, Value], Value]


def _arithmetic(operation: Binary, on_bool: Binary) -> Binary:
    def function(first: Value, second: Value) -> Value:
        dtype = first.dtype
        if dtype is bool_:
            return on_bool(first, second)
        if dtype.kind == "signed":
            # Overflow of signed integers is undefined in C.
            return operation(first.view(dtype.bits), second.view(dtype.bits)).view(dtype)
        return operation(first, second)

    return function


add = _arithmetic(operator.add, operator.or_)
subtract = _arithmetic(operator.sub, operator.xor)
multiply = _arithmetic(operator.mul, operator.and_)


def _extreme(beats: Binary, on_bool: Binary) -> Binary:
    def function(first: Value, second: Value) -> Value:
        if first.dtype is bool_:
            return on_bool(first, second)
        # In this form CPUs have one instruction for it, which keeps a NaN in `first`.
        winner = where(beats(second, first), second, first)
        return where(second.differs(second), second, winner) if first.dtype.is_float else winner

    return function


larger = _extreme(operator.gt, operator.or_)
smaller = _extreme(operator.lt, operator.and_)

SUM = Combine(add, lambda dtype: 0)
PRODUCT = Combine(multiply, lambda dtype: 1)
MAXIMUM = Combine(larger, lambda dtype: dtype.lowest)
MINIMUM = Combine(smaller, lambda dtype: dtype.highest)


def is_not_negative(x: Value) -> Value:
    return x >= 0


def shift_left(x: Value, count: Value) -> Value:
    return where(is_below(count, 8 * x.dtype.size), x << (count & (8 * x.dtype.size - 1)), 0)


def shift_right(x: Value, count: Value) -> Value:
    last = 8 * x.dtype.size - 1
    return where(is_below(count, last + 1), x >> (count & last), x >> last if x.dtype.kind == "signed" else 0)


def _needs_counts(first: Value, second: Value) -> Value:
    raise AssertionError("moments cannot be combined without their counts, so their reductions must not be split")


#: The mean of floats, and the sum of their squared distances from it. Both come from one pass; see `totals.Moments`.
MEAN, SPREAD = (Combine(_needs_counts, lambda dtype: 0) for _ in range(2))

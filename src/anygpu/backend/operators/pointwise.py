"""Element-wise operators. Activations, their gradients and losses come from PyTorch's decompositions of these."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.checks import required
from anygpu.backend.operators.scalars import Limits
from anygpu.backend.operators.table import Call, Operand, dtype_of, lowers, require, torch_dtype
from anygpu.compiler import combines
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.families.elementwise import special
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import DType, bool_, float32
from anygpu.lang.values import Value, where


def _computed(call: Call, operand: Operand, common: DType) -> Node:
    """An operand in the type that is computed in. Tensors are rounded to `common` first; scalars are not."""
    is_scalar = not isinstance(operand, Node) or (operand.rank == 0 and operand.dtype.is_float)
    return call.node(operand if is_scalar else call.node(operand, common), common.computed_as)


def apply(call: Call, function: Callable[..., Value], *operands: Operand, cost: int = 1) -> Node:
    nodes = (_computed(call, operand, call.dtype) for operand in operands)
    return call.graph.map(function, call.dtype.computed_as, *nodes, cost=cost)


def _plain(target: Any, function: Callable[..., Value], cost: int = 1, *, on_bool: bool = True) -> None:
    def lower(call: Call, *operands: Operand) -> Node:
        require(on_bool or call.dtype is not bool_)
        return apply(call, function, *operands, cost=cost)

    lowers(target, late_floats=True)(lower)


_BUILTINS = """acos acosh asin asinh atan atan2 atanh cosh erfc exp exp2 expm1 hypot lgamma log log10 log1p log2
    rsqrt sinh sqrt"""
for _name in _BUILTINS.split():
    _plain(getattr(aten, _name), functions.builtin(_name), EXPENSIVE)
for _target, _name in {aten.ceil: "ceil", aten.floor: "floor", aten.trunc: "trunc", aten.round.default: "rint"}.items():
    _plain(_target, functions.builtin(_name, identity_on_integers=True), on_bool=False)
_function: Any
for _target, _function in {
    aten.abs: functions.absolute,
    aten.mul: combines.multiply,
    aten.maximum: combines.larger,
    aten.minimum: combines.smaller,
    aten.copysign: functions.builtin("copysign"),
    aten.sign: functions.sign,
    aten.sgn: functions.sign,
    aten.bitwise_and: operator.and_,
    aten.bitwise_or: operator.or_,
    aten.bitwise_xor: operator.xor,
    aten.bitwise_not: operator.invert,
}.items():
    _plain(_target, _function)
for _target, _function in {
    aten.neg: functions.negate,
    aten.relu: functions.relu,
    aten.lerp: functions.interpolate,
    aten.bitwise_left_shift: combines.shift_left,
    aten.bitwise_right_shift: combines.shift_right,
    aten.__lshift__: combines.shift_left,
    aten.__rshift__: combines.shift_right,
}.items():
    _plain(_target, _function, on_bool=False)
for _name in ("sin", "cos", "tan"):
    _plain(getattr(aten, _name), functions.trigonometric(_name), EXPENSIVE)
_plain(aten.tanh, special.tanh, EXPENSIVE)
_plain(aten.reciprocal, functions.reciprocal, EXPENSIVE)
_plain(aten.erf, special.erf, EXPENSIVE)
_plain(aten.sigmoid, special.sigmoid, EXPENSIVE)


def _comparison(target: Any, function: Callable[[Value, Value], Value]) -> None:
    def lower(call: Call, first: Operand, second: Operand) -> Node:
        common = dtype_of(torch.result_type(*call.meta_args))
        if common is bool_:
            common = dtype_of(torch.uint8)
        return call.graph.map(function, bool_, call.node(first, common), call.node(second, common))

    lowers(target, late_floats=True)(lower)


_comparison(aten.eq, Value.equals)
_comparison(aten.ne, Value.differs)
for _name in ("lt", "le", "gt", "ge"):
    _comparison(getattr(aten, _name), getattr(operator, _name))


@lowers(aten.isnan)
def _isnan(call: Call, x: Node) -> Node:
    return call.graph.map(functions.is_nan, bool_, x)


@lowers(aten.signbit)
def _signbit(call: Call, x: Node) -> Node:
    return call.graph.map(functions.sign_bit, bool_, x)


def _is_one(alpha: Operand) -> bool:
    return not isinstance(alpha, Late | Node) and alpha == 1


def _fits(call: Call, factor: Operand) -> bool:
    if isinstance(factor, bool):
        return call.dtype is bool_
    return call.dtype.is_float or not isinstance(factor, float | Late)


@lowers(aten.add, late_floats=True)
def _add(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    require(_fits(call, alpha))
    return apply(call, combines.add, x, y) if _is_one(alpha) else apply(call, functions.scaled_sum, x, y, alpha)


@lowers(aten.sub, late_floats=True)
def _sub(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    require(_fits(call, alpha) and not any(getattr(each, "dtype", type(each)) in (bool_, bool) for each in (x, y)))
    if _is_one(alpha):
        return apply(call, combines.subtract, x, y)
    return apply(call, functions.scaled_difference, x, y, alpha)


@lowers(aten.rsub, late_floats=True)
def _rsub(call: Call, x: Operand, y: Operand, alpha: Operand = 1) -> Node:
    return _sub(call, y, x, alpha)


@lowers(aten.addcmul, late_floats=True)
def _addcmul(call: Call, x: Node, y: Node, z: Node, value: Operand = 1) -> Node:
    return apply(call, functions.add_product, x, y, z, value)


@lowers(aten.addcdiv, late_floats=True)
def _addcdiv(call: Call, x: Node, y: Node, z: Node, value: Operand = 1) -> Node:
    require(y.dtype.is_float or z.dtype.is_float)
    return apply(call, functions.add_quotient, x, y, z, value, cost=EXPENSIVE)


def _division(call: Call, function: Callable[..., Value], x: Operand, y: Operand) -> Node:
    require(call.dtype is not bool_)
    if not call.dtype.is_float:
        divisor = call.node(y, call.dtype)
        y = required(divisor, call.node(divisor, bool_), "ZeroDivisionError: an integer was divided by zero")
    return apply(call, function, x, y, cost=EXPENSIVE)


_DIVISIONS = {None: operator.truediv, "trunc": functions.truncated_quotient, "floor": functions.floored_quotient}


@lowers(aten.div, late_floats=True)
def _div(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None and call.dtype.is_half and isinstance(y, Node) and not y.dtype.is_float:
        # Integer divisors are counts, as in the gradient of a maximum, and may lie beyond the range of float16.
        operands = _computed(call, x, call.dtype), call.node(y, float32)
        return call.graph.map(operator.truediv, float32, *operands, cost=EXPENSIVE)
    return _division(call, _DIVISIONS[rounding_mode], x, y)


@lowers(aten.floor_divide, late_floats=True)
def _floor_divide(call: Call, x: Operand, y: Operand) -> Node:
    return _division(call, functions.floored_quotient, x, y)


@lowers(aten.remainder, aten.fmod, late_floats=True)
def _remainder(call: Call, x: Operand, y: Operand) -> Node:
    """Either remainder. As on the CPU, even scalars are rounded to the dtype first: it magnifies the difference."""
    function = functions.truncated_remainder if call.op.overloadpacket is aten.fmod else functions.floored_remainder
    return _division(call, function, call.node(x, call.dtype), call.node(y, call.dtype))


@lowers(aten.pow)
def _pow(call: Call, base: Operand, exponent: Operand) -> Node:
    require(call.dtype is not bool_)
    if isinstance(exponent, int | float):
        require(call.dtype.is_float or exponent >= 0)
        if exponent in functions.POWERS:
            return apply(call, functions.POWERS[exponent], base, cost=1 if exponent >= 1 else EXPENSIVE)
    device = call.graph.capabilities
    is_widened = call.dtype.computed_as is float32 and device.float64 and not device.parallel_groups
    return apply(call, special.power if is_widened else functions.power, base, exponent, cost=EXPENSIVE)


def _within_range(bound: Operand | None, dtype: DType) -> Operand | None:
    return min(max(bound, dtype.lowest), dtype.highest) if isinstance(bound, int) else bound


@lowers(aten.clamp, aten.clamp_min, late_floats=True)
def _clamp(call: Call, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    min, max = _within_range(min, call.dtype), _within_range(max, call.dtype)
    if min is not None and max is not None:
        return apply(call, functions.clamp, x, min, max)
    bound = max if min is None else min
    assert bound is not None
    return apply(call, combines.smaller if min is None else combines.larger, x, bound)


@lowers(aten.clamp_max, late_floats=True)
def _clamp_max(call: Call, x: Node, bound: Operand) -> Node:
    return _clamp(call, x, None, bound)


@lowers(aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf, aten.where.Scalar)
def _where(call: Call, condition: Node, if_true: Operand, if_false: Operand) -> Node:
    choices = call.node(if_true, call.dtype), call.node(if_false, call.dtype)
    return call.graph.map(where, call.dtype, call.node(condition, bool_), *choices)


def _fits_between(x: Value, lowest: Value, highest: Value) -> Value:
    return (x >= lowest) & (x <= highest)


def _fits_as_float(x: Value, lowest: Value, highest: Value) -> Value:
    return _fits_between(x, lowest, highest) | ~(functions.absolute(x) < math.inf)


def _as_a_number(call: Call, value: Node) -> Node:
    """A tensor's one element, with a fault if it does not fit the result: PyTorch converts it as it does a number."""
    require(value.rank == 0)
    if bool_ in (call.dtype, value.dtype):
        return value
    held, wanted = (Limits.of(torch_dtype(dtype)) for dtype in (value.dtype, call.dtype))
    if wanted.admit(held.lowest) and wanted.admit(held.highest):
        return value
    lowest = wanted.lowest if value.dtype.is_float else min(wanted.lowest, -wanted.highest)
    ends = max(lowest, held.lowest), min(wanted.highest, held.highest)
    bounds = (call.node(end, value.dtype.computed_as) for end in ends)
    fits = _fits_as_float if call.dtype.is_float and value.dtype.is_float else _fits_between
    holds = call.graph.map(fits, bool_, value, *bounds)
    return required(value, holds, f"value cannot be converted to type {call.dtype} without overflow")


@lowers(aten.masked_fill)
def _masked_fill(call: Call, x: Node, mask: Node, value: Operand) -> Node:
    require(mask.dtype is bool_)
    return _where(call, mask, _as_a_number(call, value) if isinstance(value, Node) else value, x)


def _unless_above(x: Value, threshold: Value, value: Value) -> Value:
    return where(x <= threshold, value, x)


@lowers(aten.threshold.default, meta=lambda x, *_: torch.empty_like(x))
def _threshold(call: Call, x: Node, threshold: Operand, value: Operand) -> Node:
    """Thresholds in the input's dtype. PyTorch's decomposition takes integers through floats if a number is one."""
    require(call.dtype is not bool_)
    return apply(call, _unless_above, x, threshold, value)

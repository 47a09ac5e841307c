"""Evenly spaced numbers, their powers, and Kaiser's window. The ends may be numbers or tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.instructions import index_type
from anygpu.lang import values
from anygpu.lang.dtypes import DType, Number, bool_, float32, float64, int64
from anygpu.lang.values import Value, multiply_add, where

End = Node | Number
_LINSPACES_OF_TENSORS = aten.linspace.Tensor_Tensor, aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor


def _like_result(start: Any, end: Any, count: int, *_: float, dtype: torch.dtype | None = None, **__: Any) -> Tensor:
    require(not any(isinstance(each, Tensor) and each.ndim for each in (start, end)))
    return torch.empty(count, dtype=dtype, device="meta")


def _converted(call: Call, end: End) -> End:
    """An end as the result's kind of number. For integers it loses its fraction, as on the CPU."""
    require(call.dtype is not bool_)
    if isinstance(end, Node):
        return call.node(end, call.dtype)
    require(call.dtype.is_float or math.isfinite(end))
    return call.dtype.convert(end)


def _step(start: Value, end: Value, last: Value) -> Value:
    return (end - start) / last


def _nearer_end(number: Value, last: Value, start: Value, end: Value) -> tuple[Value, Value]:
    """The end that an element is counted from, and its number of steps from there."""
    is_early = number < (last + 1) >> 1
    steps = where(is_early, number, number - last).to(start.dtype)
    return where(is_early, start, end), steps


def _from_the_nearer_end(number: Value, last: Value, start: Value, end: Value, step: Value) -> Value:
    origin, steps = _nearer_end(number, last, start, end)
    return multiply_add(step, steps, origin)


def _line(call: Call, start: End, end: End, dtype: DType) -> list[Node]:
    """Each element's number, the last one's, the two ends and the step."""
    graph, last = call.graph, call.shape[0] - 1
    numbers, ends = graph.element_numbers(call.shape, index_type(last + 1)), [call.node(e, dtype) for e in (start, end)]
    if isinstance(start, Node) or isinstance(end, Node):
        step = graph.map(_step, dtype, *ends, call.node(last, dtype))
    else:
        step = call.node((end - start) / last, dtype)
    return [numbers, call.node(last, numbers.dtype), *ends, step]


def _spaced(call: Call, start: End, end: End, dtype: DType) -> Node:
    if call.shape[0] <= 1:
        return call.graph.broadcast(call.node(start, dtype), call.shape)
    return call.graph.map(_from_the_nearer_end, dtype, *_line(call, start, end, dtype))


def _spaced_exactly(number: Value, last: Value, start: Value, step: Value, remainder: Value) -> Value:
    """An evenly spaced integer, rounded towards zero. Each step is longer than `step` by `remainder / last`."""
    below = functions.scaled_sum(start, number, step) + number * remainder // last
    return below + ((below < 0) & (number * remainder % last).differs(0)).to(int64)


def _spaced_exactly_between(number: Value, last: Value, start: Value, end: Value) -> Value:
    remainder = functions.floored_remainder(end - start, last)
    return _spaced_exactly(number, last, start, (end - start - remainder) // last, remainder)


@lowers(aten.linspace, meta=_like_result)
def _linspace(call: Call, start: End, end: End, count: int, **kwargs: Any) -> Node:
    """Evenly spaced numbers. Integers are spaced in float64, as on the CPU, or exactly where the device lacks that."""
    graph, last, start, end = call.graph, count - 1, _converted(call, start), _converted(call, end)
    if count <= 1:
        return _spaced(call, start, end, call.dtype)
    if call.dtype.is_float or graph.capabilities.float64:
        return _spaced(call, start, end, call.dtype.computed_as if call.dtype.is_float else float64)
    function: Callable[..., Value]
    if isinstance(start, Node) or isinstance(end, Node):
        function, rest = _spaced_exactly_between, [end]
    else:
        function, rest = _spaced_exactly, [*divmod(end - start, last)]
    whole = (call.node(each, int64) for each in (last, start, *rest))
    return graph.map(function, int64, graph.element_numbers(call.shape), *whole, cost=EXPENSIVE)


def _coarse(x: Value) -> Value:
    """The nearest multiple of 2⁻⁸. Differences of these are exact."""
    return values.call("rint", x * 256) / 256


def _spaced_power(
    number: Value, last: Value, start: Value, end: Value, step: Value, base: Value, logarithm: Value, excess: Value
) -> Value:
    """A power whose exponent is kept in two parts, since the power would magnify its rounding up to 88 times.

    `excess` is the logarithm of the true base over the rounded one.
    """
    (origin, steps), length = _nearer_end(number, last, start, end), last.to(step.dtype)
    coarse = _coarse(multiply_add(step, steps, origin))
    step_error = values.call("fma", -step, length, end - start) / length
    fine = values.call("fma", step, steps, _coarse(origin) - coarse) + (origin - _coarse(origin) + step_error * steps)
    return functions.power(base, coarse) * values.call("exp", fine * logarithm + coarse * excess)


@lowers(aten.logspace, meta=_like_result)
def _logspace(call: Call, start: End, end: End, count: int, base: float = 10.0, **kwargs: Any) -> Node:
    graph, has_float64 = call.graph, call.graph.capabilities.float64
    require(call.dtype is not bool_)
    require(call.dtype.is_float or has_float64, "whole powers need float64")
    if count == 1 and not isinstance(start, Node) and not has_float64 and base > 0:
        require(start * math.log2(base) < 1024, "its result overflows")
        return _spaced(call, base**start, end, float32)
    # The CPU keeps the fraction of a lone exponent.
    start, end = (_converted(call, start), _converted(call, end)) if count > 1 else (start, end)
    if not has_float64 and count > 1 and 2.0**-126 <= base <= 2.0**127:
        excess = math.log(base / float(np.float32(base)))
        of_base = (call.node(each, float32) for each in (base, math.log(base), excess))
        return graph.map(_spaced_power, float32, *_line(call, start, end, float32), *of_base, cost=2 * EXPENSIVE)
    dtype = float64 if has_float64 else float32
    return graph.map(functions.power, dtype, call.node(base, dtype), _spaced(call, start, end, dtype), cost=EXPENSIVE)


@decomposes(*_LINSPACES_OF_TENSORS)
def _complex_linspace(start: Any, end: Any, count: int, *, dtype: Any = None, **_: Any) -> Tensor:
    """Spaces each part alone. PyTorch's decomposition drops the imaginary part of a tensor."""
    dtype = dtype or torch.get_default_dtype().to_complex()
    require(dtype.is_complex)
    first, last = (
        each.to(dtype) if isinstance(each, Tensor) else torch.full((), each, dtype=dtype, device="meta")
        for each in (start, end)
    )
    pairs = (first.real, last.real), (first.imag, last.imag)
    return torch.complex(*(torch.linspace(*pair, count, dtype=dtype.to_real(), device="meta") for pair in pairs))


@decomposes(aten.logspace)
def _complex_logspace(start: Any, end: Any, count: int, base: float = 10.0, *, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype().to_complex()
    require(dtype.is_complex)
    return torch.pow(base, torch.linspace(start, end, count, dtype=dtype, device="meta"))


@decomposes(aten.kaiser_window)
def _kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, *, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    require(length >= 0 and dtype.is_floating_point)
    if length <= 1:
        return torch.ones(length, dtype=dtype, device="meta")
    span, at = length - (not periodic), torch.arange(length, device="meta")
    wide = torch.promote_types(dtype, torch.float32)
    # The height of a semicircle, from integers, so that nothing cancels near its ends.
    heights = (at * (span - at)).to(wide).sqrt() * (2 * beta / span)
    return (heights.i0() / heights.new_full((), beta).i0()).to(dtype)

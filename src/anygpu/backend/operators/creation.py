"""Operators that fill, count and copy."""

from __future__ import annotations

from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.table import Call, Operand, lowers, require
from anygpu.compiler.graph import Node
from anygpu.lang.dtypes import Number, float64, int64

prims: Any = torch.ops.prims


#: The operators that give their input's values, and those that fill with zeros, with ones, and with a given number.
COPIES = aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.alias_copy, prims.convert_element_type, prims.clone
ZEROS = aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten.zero_
ONES = aten.ones, aten.ones_like, aten.new_ones
FILLS = aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill, aten.fill_
#: Inside a decomposition, zeros serve these as well as any unspecified values.
EMPTIES = aten.empty, aten.empty_strided, aten.empty_like, aten.empty_permuted, aten.new_empty, aten.new_empty_strided


def _filled(call: Call, value: Operand) -> Node:
    require(not isinstance(value, Node) or value.rank == 0)
    return call.graph.broadcast(call.node(value, call.dtype), call.shape)


lowers(*ZEROS, *EMPTIES)(lambda call, *args, **kwargs: _filled(call, 0))
lowers(*ONES)(lambda call, *args, **kwargs: _filled(call, 1))
lowers(*FILLS)(lambda call, *args, **kwargs: _filled(call, args[-1]))


@lowers(aten.arange)
def _arange(call: Call, *bounds: Number, **kwargs: Any) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if all(isinstance(number, int) for number in (start, step)) or not call.dtype.is_float:
        dtype = int64
    else:
        dtype = float64 if call.graph.capabilities.float64 else call.dtype.computed_as
    numbers = call.graph.element_numbers(call.shape, dtype)
    return call.graph.map(functions.scaled_sum, dtype, call.node(start, dtype), numbers, call.node(step, dtype))


@lowers(*COPIES)
def _same_values(call: Call, x: Node, *args: Any, **kwargs: Any) -> Node:
    return x


def _copy_meta(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    source.expand(target.shape)
    return target


@lowers(aten.copy_.default, aten.copy.default, meta=_copy_meta)
def _copy(call: Call, target: Node, source: Node, non_blocking: bool = False) -> Node:
    return source

"""Finds the operand of a product that is best computed as it is loaded, as quantised weights are."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.compiler.expressions import Apply, Cast, Load
from anygpu.compiler.index import Var
from anygpu.compiler.prologue import as_if_stored, recipe_of
from anygpu.families.matmul.operands import Axes, Operand
from anygpu.families.matmul.packing import Factor
from anygpu.lang.dtypes import float32
from anygpu.runtime.findings import COMPUTED_OPERANDS


class Computed(NamedTuple):
    operand: Operand
    #: Whether it moves with the rows, and whether its neighbours lie along the depth.
    is_left: bool
    depth_is_fast: bool


def found_in(a: Factor, b: Factor, axes: Axes) -> Computed | None:
    """The larger, if both could be. The axes hold no variable of extent one."""
    graph = a.node.graph
    if a.bounded or b.bounded or max(map(len, axes)) > 1 or not graph.computes_operands:
        return None
    if COMPUTED_OPERANDS in graph.capabilities.turned_off:
        return None
    batch, rows, columns, depth = (group[0] if group else Var(1) for group in axes)
    for factor, lines in sorted([(b, columns), (a, rows)], key=lambda side: -side[1].extent):
        if lines.extent > 1 < depth.extent and (found := recipe_of(factor.node, factor.index, batch, lines, depth)):
            recipe, fast = found
            place = as_if_stored(factor.node.dtype, batch, lines if fast is depth else depth, fast)
            return Computed(Operand(*place, recipe=recipe), lines is rows, fast is depth)
    return None


def unwidened(factor: Factor) -> Operand:
    """The operand; in half precision if it is only that, widened. That spares a launch."""
    match factor.node.at(factor.index):
        case Apply(function=function, operands=(Load(inputs=()) as load,)) if function == Cast(float32):
            if load.dtype.is_half and load.dtype is load.storage.dtype:
                return Operand(load.storage, load.form)
    return factor.operand()

"""Finds the operand of a product that is best computed as it is loaded, as quantised weights are."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.compiler import loop_settings
from anygpu.compiler.expressions import Apply, Cast, Load
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import Var, ceil_div, index_of, volume
from anygpu.compiler.prologue import LEAST_ELEMENTS, as_if_stored, may_be_packed, prologue_of, recipe_of
from anygpu.compiler.steps import Handwritten
from anygpu.families.matmul.operands import Axes, Operand
from anygpu.families.matmul.packing import Factor
from anygpu.lang.arguments import Buffer, Divisor, Parameter
from anygpu.lang.control import group_id, group_size, thread_id, when
from anygpu.lang.dtypes import float32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.computed import Place, Prologue
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Value, minimum, vector
from anygpu.runtime.findings import COMPUTED_OPERANDS

#: The keys in `Graph.shared` which say that a product could take such an operand, and that one does.
TAKES_PROLOGUE, HAS_PROLOGUE = "takes a prologue", "has a prologue"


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
    if a.node.dtype.computed_as is not float32 or COMPUTED_OPERANDS in graph.capabilities.turned_off:
        return None
    batch, rows, columns, depth = (group[0] if group else Var(1) for group in axes)

    def is_large(lines: Var) -> bool:
        return volume((lines, depth)) >= LEAST_ELEMENTS and 1 not in (lines.extent, depth.extent)

    if not (is_large(columns) or is_large(rows)):
        return None
    graph.shared[TAKES_PROLOGUE] = True
    sides = [
        (factor, lines) for factor, lines in ((b, columns), (a, rows)) if may_be_packed(factor.node) and is_large(lines)
    ]
    for factor, lines in sorted(sides, key=lambda side: -side[1].extent):
        if found := recipe_of(factor.node, factor.index, batch, lines, depth):
            recipe, fast = found
            graph.shared[HAS_PROLOGUE] = True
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


def expand_panel(prologue: Prologue, panel: Pointer, corner: Place, runs: Divisor, total: Value, width: int) -> None:
    """Each work-item computes `width` neighbours of a part of the matrix."""
    number = group_id() * group_size() + thread_id()
    line, run = runs.divide(minimum(number, total - 1))
    reading = prologue.reading(Place(0, corner.line + line, corner.start + run * width), width)
    reading.take(reading.fetch())
    with when(number < total):
        if panel.dtype.is_half:
            bits = panel.dtype.bits
            panel.view(bits).store(number * width, vector(reading.halves(panel.dtype)).view(bits), aligned=True)
        else:
            panel.store(number * width, vector(reading.scalars()), aligned=True)


def expanded(graph: Graph, matrix: Computed, first: int, lines: Var, depth: Var) -> Factor:
    """On a GPU, puts some of the matrix's lines into memory, the same way round."""
    recipe, dtype = matrix.operand.recipe, matrix.operand.storage.dtype
    assert recipe
    order = (lines, depth) if matrix.depth_is_fast else (depth, lines)
    panel, width = graph.empty([each.extent for each in order], dtype), min(recipe.period, VECTOR_BYTES // dtype.size)
    storage, size, total = graph.place(panel).storage, loop_settings.group_size(graph.capabilities), panel.size // width
    corner = Place(0, *map(Parameter, (first, 0) if matrix.depth_is_fast else (0, first)))
    arguments = Buffer(storage, dtype), corner, Divisor.of(order[1].extent // width), Parameter(total), width
    call = KernelCall(expand_panel, (prologue_of(recipe, graph.capabilities), *arguments), ceil_div(total, size), size)
    graph.add(Handwritten(call, (storage,)))
    return Factor(panel, index_of(order))

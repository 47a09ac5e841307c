"""Adds writes through an index to a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anygpu.compiler.combines import PRODUCT, SUM
from anygpu.compiler.expressions import Apply, Combine, Expr, Load, Position, cast, masked, walk
from anygpu.compiler.graph import Node, Placement
from anygpu.compiler.index import (
    Affine,
    Index,
    Var,
    ceil_div,
    coalesce,
    dense_strides,
    in_memory_order,
    index_of,
    variables,
    volume,
)
from anygpu.compiler.instructions import index_type
from anygpu.compiler.loop_settings import group_size
from anygpu.compiler.steps import Loop, Step, Store
from anygpu.families.launching import flattened, permuted
from anygpu.families.scatter import fixed_point
from anygpu.families.scatter.lines import SHARED_LINE, combine_lines, sum_into_slots
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32, int16
from anygpu.lang.formulas import gcd
from anygpu.runtime.findings import LOCAL_ATOMICS

#: Up to this many elements may meet in a place that holds half precision.
_MOST_ROUNDINGS = 8
#: A target of up to this many times the values' size is cheaper to convert whole.
_WIDENED_WHOLE = 2
#: Fewer entries leave a workgroup idle. One alone takes longer over more than the whole device takes to sort them.
_ENTRIES_A_GROUP = 128, 1 << 15
#: Each window of slots reads all entries, and clears all its slots.
_MOST_WINDOWS, _MOST_SLOTS_AN_ENTRY = 8, 8

Destination = Callable[[Index], tuple[Index, Expr | None]]


def _scatter_lines(
    target: Placement, values: Node, destination: Destination, dims: Sequence[Sequence[int]], combine: Combine
) -> None:
    """Scatters line by line. `dims` sorts those of `values` into the batch, the colliding entries, and a line."""
    graph, (batch, colliding, line) = values.graph, dims
    order = [*batch, *colliding, *line]

    def unordered(index: Index) -> Index:
        entries = dict(zip(order, index, strict=False))
        return tuple(entries.get(dim, Affine()) for dim in range(values.rank))

    def offset(index: Index) -> Expr:
        place, mask = destination(unordered(index))
        return masked(cast(Position(target.address(place)), dtype), mask, -1)

    dtype, shape = index_type(target.storage.length), [values.shape[dim] for dim in order]
    sizes = [math.prod(values.shape[dim] for dim in each) for each in dims]
    offsets = flattened(Node(graph, shape[: len(batch) + len(colliding)], dtype, offset), *sizes[:2])
    loop_variables = variables(values.shape)
    address = target.address(destination(index_of(loop_variables))[0])
    along_line = [loop_variables[dim] for dim in line]
    spacing = gcd(address.constant, *(step for term, step in address.terms if term not in along_line))
    loops = [(extent, address.coefficient(last)) for last, extent in coalesce(along_line, [address])]
    lines = flattened(permuted(values, order), *sizes)
    combine_lines(target.storage, loops, offsets, lines, combine, spacing=spacing)


def _goes_in_fixed_point(batches: int, entries: int, slots: int, capabilities: Capabilities) -> bool:
    if not capabilities.parallel_groups or LOCAL_ATOMICS in capabilities.turned_off:
        return False
    fewest, most = _ENTRIES_A_GROUP
    fits = fewest <= entries <= (fixed_point.MOST_TERMS if batches >= capabilities.compute_units else most)
    return fits and ceil_div(slots, fixed_point.WINDOW) <= _MOST_WINDOWS and slots <= _MOST_SLOTS_AN_ENTRY * entries


def _summed_in_fixed_point(
    target: Node, values: Node, destination: Destination, batch: Sequence[int], colliding: Sequence[int]
) -> bool:
    """Adds single elements into a float32 target, if they choose their places along one dimension, and that pays."""
    graph, place, loop_variables = target.graph, target.placement, variables(values.shape)
    assert place is not None
    index, own = destination(index_of(loop_variables))[0], [loop_variables[dim] for dim in batch]
    chosen = [dim for dim, entry in enumerate(index) if any(term not in own for term, _ in entry.terms)]
    sizes = volume(own), values.size // volume(own)
    if len(chosen) != 1 or not _goes_in_fixed_point(*sizes, target.shape[chosen[0]], graph.capabilities):
        return False
    (dim,), order = chosen, [*batch, *colliding]

    def slot(at: Index) -> Expr:
        goal, mask = destination(at)
        return masked(cast(Position(goal[dim]), int16), mask, -1)

    start = place.address([*index[:dim], Affine(), *index[dim + 1 :]])
    loops = [(extent, start.coefficient(last)) for last, extent in coalesce(own, [start])]
    shape, strides = zip(*loops, (target.shape[dim], place.strides[dim]), strict=True)
    planes = Node(graph, values.shape, int16, slot), graph.cast(values, float32)
    slots, terms = (flattened(permuted(each, order), *sizes) for each in planes)
    sum_into_slots(Placement(place.storage, start.constant, strides), shape, slots, terms)
    return True


def _goes_by_lines(rows: int, entries: int, line: int, capabilities: Capabilities) -> bool:
    """Whether a scatter that combines takes `combine_lines`. Otherwise each row visits its entries in order."""
    if not capabilities.parallel_groups:
        return line >= SHARED_LINE
    return entries > 16 and rows < capabilities.compute_units * group_size(capabilities) * 4


def _line_dims(loop_variables: Sequence[Var], address: Affine, mask: Expr | None, on_gpu: bool) -> list[int]:
    """The dimensions along which the computed part of the address stays the same. On CPUs, those contiguous too."""
    forms = (expr.form for expr in walk(mask, *Position(address).inputs) if isinstance(expr, Position))
    varying = {term for form in forms for term, _ in form.terms}
    steady = (each for each in loop_variables if address.coefficient(each) and each not in varying)
    free = in_memory_order(steady, address)
    while free and not on_gpu and (len(coalesce(free, [address])) > 1 or address.coefficient(free[-1]) != 1):
        free = free[1:]
    return [loop_variables.index(variable) for variable in free]


def _scatter_widened(
    target: Node, values: Node, destination: Destination, colliding: Sequence[int], combine: Combine
) -> None:
    """Scatters through float32, since half-precision totals stop growing. Of a large target, only what is named."""
    graph = target.graph

    def named(node: Node) -> Node:
        return Node(graph, values.shape, node.dtype, lambda index: node.at(*destination(index)), [node])

    def now(node: Node) -> Node:
        return graph.view(node, node.shape, node.strides, 0)

    is_whole = target.size <= _WIDENED_WHOLE * values.size
    wide = graph.empty(target.shape, float32, dense_strides(target.shape, target.strides))
    if is_whole:
        graph.write(wide, now(target), overwrites=False)
    else:
        scatter(wide, named(now(target)), destination, colliding, None)
    scatter(wide, graph.cast(values, float32), destination, colliding, combine)
    if is_whole:
        graph.write(target, now(wide))
    else:
        scatter(target, named(now(wide)), destination, colliding, None)


def scatter(
    target: Node,
    values: Node,
    destination: Destination,
    colliding: Sequence[int],
    combine: Combine | None,
    *,
    widens: bool = True,
) -> None:
    """Write each element of `values` into the placed node `target`, or combine it with what is there.

    `destination` gives an element's index in `target`, and whether to write it. Elements can meet only if they differ
    in the `colliding` dimensions. Results are the same on every run. Totals in half precision are formed in float32
    if it `widens`; a caller who knows that few elements meet can spare that.
    """
    graph, on_gpu = target.graph, target.graph.capabilities.parallel_groups
    assert target.placement is not None
    if values.size == 0:
        return
    loop_variables = variables(values.shape)
    index, mask = destination(index_of(loop_variables))
    storage, address = target.placement.storage, target.placement.address(index)
    in_order = [loop_variables[dim] for dim in colliding if values.shape[dim] > 1] if combine else []
    rows = in_memory_order((variable for variable in loop_variables if variable not in in_order), address)
    if combine and combine in (SUM, PRODUCT) and widens and target.dtype.is_half and volume(in_order) > _MOST_ROUNDINGS:
        _scatter_widened(target, values, destination, colliding, combine)
        return
    if combine and in_order:
        line = _line_dims(loop_variables, address, mask, on_gpu)
        length = math.prod(values.shape[dim] for dim in line)
        if _goes_by_lines(volume(rows), volume(in_order), length, graph.capabilities):
            batch = [dim for dim in range(values.rank) if dim not in (*colliding, *line)]
            may_be_fixed = combine is SUM and target.dtype is float32 and length == 1
            if not (may_be_fixed and _summed_in_fixed_point(target, values, destination, batch + line, colliding)):
                _scatter_lines(target.placement, values, destination, (batch, colliding, line), combine)
            return
    value = values.at(index_of(loop_variables))
    if storage in Step(store=Store(storage, address, value, mask)).reads:
        # The indices or the values lie in the target.
        graph.set_aside(storage)
        scatter(target, values, destination, colliding, combine, widens=widens)
        return
    if combine:
        dtype = target.dtype.computed_as
        value = Apply(combine.function, dtype, cast(Load(storage, address, mask), dtype), cast(value, dtype))
    store = Store(storage, address, cast(value, target.dtype), mask, overwrites=True)
    graph.add(Loop(store=store, rows=rows, columns=tuple(in_order)))

"""Adds running totals to a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.compiler.combines import MAXIMUM, larger
from anygpu.compiler.expressions import Apply, Combine, Expr, Reduce, cast, masked, within
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index, ceil_div, dense_strides, in_memory_order, index_of, variables
from anygpu.compiler.instructions import index_type
from anygpu.compiler.loop_settings import LONGEST_CHAIN, group_size
from anygpu.compiler.steps import Loop, Store
from anygpu.families.launching import flattened, launch, tiling
from anygpu.families.scan.kernel import OWN_BITS, Stretches, scan_stretches, scan_tiles, total_stretches
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.values import Value, call, where

#: With the first count of rows for each compute unit, a workgroup takes a whole row, which is then read only once.
#: Fewer rows are cut into the second count of stretches.
_ROWS_A_UNIT, _STRETCHES_A_UNIT = 4, 16
#: Bounds the roundings that a total meets as it is carried from tile to tile.
_MOST_TILES = 256


def _block_length(rows: int, length: int, capabilities: Capabilities) -> int:
    """The elements that one work-item totals in a row."""
    if capabilities.parallel_groups and rows < capabilities.compute_units * group_size(capabilities):
        return length if length <= 256 else 64
    return length if length <= LONGEST_CHAIN else 1024


def _replaced(index: Sequence[Affine], dim: int, entries: Sequence[Affine], count: int = 1) -> Index:
    return (*index[:dim], *entries, *index[dim + count :])


def _in_workgroups(combine: Combine, node: Node, length: int) -> Node:
    """Running totals along contiguous rows, on a GPU."""
    graph, rows, units = node.graph, node.size // length, node.graph.capabilities.compute_units
    result, tile = graph.empty(node.shape, node.dtype.computed_as), group_size(graph.capabilities) << OWN_BITS
    if length <= tile:
        tiles, groups = tiling(rows, length, tile)
        launch(scan_tiles, (*combine, node, result, tiles), [result], groups)
        return result
    wanted = 1 if rows >= _ROWS_A_UNIT * units else ceil_div(_STRETCHES_A_UNIT * units, rows)
    span = tile * min(ceil_div(length, tile * wanted), _MOST_TILES)
    per_row, node, totals = ceil_div(length, span), flattened(node), None
    stretches = Stretches(length, span, per_row, rows * per_row)  # type: ignore[arg-type]
    if per_row > 1:
        totals = graph.empty((rows, per_row), result.dtype)
        launch(total_stretches, (*combine, node, totals, stretches), [totals], rows * per_row)
    launch(scan_stretches, (*combine, node, totals, result, stretches), [result], rows * per_row)
    return result


def scan(combine: Combine, node: Node, dim: int) -> Node:
    """Running totals along `dim`. A long axis goes in blocks, each started from the total of those before it."""
    graph, dtype, length = node.graph, node.dtype.computed_as, node.shape[dim]
    if length <= 1 or node.size == 0:
        return graph.cast(node, dtype)
    # Work-items that each walk along a contiguous row of their own would share no access to memory.
    if graph.capabilities.parallel_groups and math.prod(node.shape[dim + 1 :]) == 1 and length > 1 << OWN_BITS:
        return _in_workgroups(combine, node, length)
    block = _block_length(node.size // length, length, graph.capabilities)
    shape = (*node.shape[:dim], -(-length // block), block, *node.shape[dim + 1 :])

    def or_identity(source: Node, index: Index) -> Expr:
        mask = within(index[dim], source.shape[dim])
        return masked(cast(source.at(index, mask), dtype), mask, combine.identity(dtype))

    def unblocked(index: Index) -> Index:
        return _replaced(index, dim, [index[dim] * block + index[dim + 1]], 2)

    blocks = Node(graph, shape, dtype, lambda index: or_identity(node, unblocked(index)), [node])
    totals = scan(combine, graph.reduce(combine, blocks, [dim + 1], keepdim=False), dim) if block < length else None
    loop_variables = variables(shape)
    index = index_of(loop_variables)
    value: Expr = Reduce(combine, blocks.at(index), running=True)
    if totals:
        value = Apply(combine.function, dtype, or_identity(totals, _replaced(index, dim, [index[dim] - 1], 2)), value)
    result = graph.empty(node.shape, dtype, dense_strides(node.shape, node.strides))
    place = graph.place(result)
    address = place.address(unblocked(index))
    store = Store(place.storage, address, value, within(unblocked(index)[dim], length))
    rows = in_memory_order((v for v in loop_variables if v is not loop_variables[dim + 1]), address)
    graph.add(Loop(store=store, rows=rows, columns=(loop_variables[dim + 1],)))
    return result


def _place_if_leading(x: Value, extreme: Value, place: Value) -> Value:
    return where(x.equals(extreme) | x.differs(x), place, 0)


def running_extremes(combine: Combine, node: Node, dim: int) -> tuple[Node, Node]:
    """The running maxima or minima, and their places: as on PyTorch's CPU, that of the latest of equal values."""
    graph, dtype, extremes = node.graph, index_type(node.size), scan(combine, node, dim)
    leading = graph.map(_place_if_leading, dtype, node, extremes, graph.places_along(node.shape, dim, dtype))
    return extremes, scan(MAXIMUM, leading, dim)


def _log_add_exp(first: Value, second: Value) -> Value:
    # Equal infinities have no difference.
    gap = where(first.equals(second), 0, call("fabs", first - second))
    # This is log1p, which PoCL computes at twice the cost. The second term undoes the rounding of the sum.
    ratio = call("exp", -gap)
    total = 1 + ratio
    return larger(first, second) + (call("log", total) + (ratio - (total - 1)) / total)


LOG_SUM = Combine(_log_add_exp, lambda dtype: -math.inf)

"""The mean of some elements and the sum of their squared distances from it, which variances and norms start from."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from anygpu.compiler import loop_settings
from anygpu.compiler.combines import MEAN, SPREAD, SUM
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.index import Index, dense_strides
from anygpu.lang.values import Value

#: One pass is left to rows of this many elements, over which the rounding of its running means averages out.
_SHORTEST_ROW = 1 << 12
#: A row of fewer elements that one team takes whole is still in the cache for a second pass.
_UNCACHED_ROW = 1 << 14


def average(x: Node, dims: Sequence[int], *, keepdim: bool = True) -> Node:
    return divided(x.graph.reduce(SUM, x, dims, keepdim=keepdim), math.prod(x.shape[dim] for dim in dims))


def divided(total: Node, count: float) -> Node:
    graph, dtype = total.graph, total.dtype
    return graph.map(operator.truediv, dtype, total, graph.constant(count, dtype), cost=EXPENSIVE)


def _squared_distance(x: Value, mean: Value) -> Value:
    return (x - mean) * (x - mean)


def _spread_about(mean: Value, own_mean: Value, own_spread: Value, count: Value) -> Value:
    return own_spread + count * _squared_distance(own_mean, mean)


def _parts(x: Node, dims: Sequence[int]) -> list[int] | None:
    """Into how many equal parts to cut each dimension for a single pass; None where two passes are better."""
    capabilities, count = x.graph.capabilities, math.prod(x.shape[dim] for dim in dims)
    if not loop_settings.is_large(x.size, capabilities) or count < _SHORTEST_ROW:
        return None
    slowest_first = sorted((dim for dim in range(x.rank) if x.shape[dim] > 1), key=lambda dim: -x.strides[dim])
    wanted = loop_settings.splits(x.size // count, count, slowest_first[-1] in dims, capabilities)
    if wanted == 1 and count < _UNCACHED_ROW and slowest_first[-1] in dims:
        return None
    parts = [1] * x.rank
    for dim in (dim for dim in slowest_first if dim in dims):
        most = min(wanted // math.prod(parts), x.shape[dim])
        parts[dim] = next(number for number in range(most, 0, -1) if x.shape[dim] % number == 0)
    return parts if 2 * math.prod(parts) >= wanted else None


def moments(x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    """The mean and the spread, both with the reduced dimensions kept. Neither way cancels as a sum of squares does."""
    graph, dtype, parts = x.graph, x.dtype.computed_as, _parts(x, dims)
    if parts is None:
        mean = average(x, dims)
        return mean, graph.reduce(SUM, graph.map(_squared_distance, dtype, x, mean), dims)
    if math.prod(parts) == 1:
        return graph.reduce(MEAN, x, dims), graph.reduce(SPREAD, x, dims)
    # Each dimension counts the parts, and one more for each reduced dimension counts within them.
    lengths = {dim: x.shape[dim] // parts[dim] for dim in dims}
    outer = [parts[dim] if dim in dims else extent for dim, extent in enumerate(x.shape)]

    def source_index(index: Index) -> Index:
        within = dict(zip(dims, index[x.rank :], strict=True))
        return tuple(at * lengths[dim] + within[dim] if dim in dims else at for dim, at in enumerate(index[: x.rank]))

    cut = graph.reindex(x, (*outer, *lengths.values()), source_index)
    cut.strides = dense_strides(cut.shape, (*x.strides, *[0] * len(dims)))
    means, spreads = (graph.reduce(each, cut, range(x.rank, cut.rank), keepdim=False) for each in (MEAN, SPREAD))
    mean, count = average(means, dims), graph.constant(math.prod(lengths.values()), dtype)
    return mean, graph.reduce(SUM, graph.map(_spread_about, dtype, mean, means, spreads, count), dims)

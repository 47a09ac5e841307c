"""Sorting, selection and searching along the rows of a matrix."""

from __future__ import annotations

import math

from anygpu.compiler.combines import MINIMUM
from anygpu.compiler.expressions import Apply, Constant, Position, cast
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine
from anygpu.families.launching import flattened, for_each, lanes, launch, tiling
from anygpu.families.sort import kernel
from anygpu.lang.dtypes import DType, int32, uint32, uint64
from anygpu.lang.values import Value, where

#: Up to this length a CPU sorts faster by the network than by setting up a radix sort's counters.
_LONGEST_NETWORK = 64
#: Bounds on what a core sorts alone: worth waking it for, and within its cache.
_CPU_RUNS = 1 << 13, 1 << 20
#: The entries that a GPU's work-item merges.
_MERGE_SHARE = 8
#: Selection pays from groups of the first size on. Beyond the second, choosing the groups is a selection too.
_GROUP_SIZES = 4, 64


def sorted_entries(keys: Node) -> kernel.Entries:
    """Each row's keys with their places, in ascending order. Each plane of the result is a node in memory."""
    graph, (rows, length) = keys.graph, keys.shape
    places = graph.places_along(keys.shape, 1, int32)
    planes = [keys, places] if keys.dtype is uint64 else [graph.map(kernel.packed, uint64, keys, places)]

    def new_entries() -> tuple[list[Node], kernel.Entries]:
        nodes = [graph.empty(keys.shape, plane.dtype) for plane in planes]
        return nodes, kernel.Entries(tuple(nodes))  # type: ignore[arg-type]

    nodes, source = new_entries()
    for node, plane in zip(nodes, planes, strict=True):
        graph.write(node, plane, overwrites=False)
    if length <= 1:
        return source
    nodes, target = new_entries()
    if graph.capabilities.parallel_groups or length <= _LONGEST_NETWORK:
        (tiles, groups), run, share = tiling(rows, length, kernel.TILE), kernel.TILE, _MERGE_SHARE
        launch(kernel.by_network, (source, target, tiles), nodes, groups)
    else:
        cores_per_row = max(graph.capabilities.compute_units // max(rows, 1), 1)
        run = share = min(max(-(-length // cores_per_row), _CPU_RUNS[0]), _CPU_RUNS[1], length)
        for_each(kernel.by_radix, (rows, -(-length // run)), (source, target, length, run), nodes, cost=8 * run)
    while run < length:
        source, (nodes, target) = target, new_entries()
        for_each(kernel.merge, (rows, -(-length // share)), (source, target, length, run, share), nodes, cost=4 * share)
        run *= 2
    return target


def _leading(node: Node, count: int) -> Node:
    return node.graph.reindex(node, (node.shape[0], count), lambda index: index)


def _taken(node: Node, places: Node) -> Node:
    return Node(
        node.graph, places.shape, node.dtype, lambda at: node.at((at[0], Affine.of(places.at(at)))), [node, places]
    )


def order(keys: Node) -> Node:
    """The places of each row's keys from the smallest on, with equal keys in their own order."""
    planes: tuple[Node, ...] = sorted_entries(keys).planes  # type: ignore[assignment]
    return planes[1] if len(planes) > 1 else keys.graph.map(kernel.packed_place, int32, planes[0])


def _candidate(number: Value, group: Value, size: Value, chosen: Value, grouped: Value) -> Value:
    return where(number < chosen, group * size + (number & (size - 1)), number - chosen + grouped)


def _group_of(number: Value, bits: Value, last: Value) -> Value:
    return where(number >> bits < last, number >> bits, last)


def smallest(keys: Node, count: int) -> Node:
    """The places of each row's `count` smallest keys, in ascending order.

    Cut a row into groups: those keys all lie in the `count` groups with the smallest minima, or in the ragged end.
    So one pass finds the minima, and only they and the chosen groups are sorted.
    """
    graph, (rows, length) = keys.graph, keys.shape
    bits = min(math.isqrt(length // max(count, 1)), _GROUP_SIZES[1]).bit_length() - 1
    if count == 0 or bits < _GROUP_SIZES[0].bit_length() - 1 or length <= _LONGEST_NETWORK:
        return _leading(order(keys), count)
    size, groups = 1 << bits, length >> bits
    grouped = graph.reindex(keys, (rows, groups, size), lambda at: (at[0], at[1] * size + at[2]))
    chosen = smallest(graph.reduce(MINIMUM, grouped, [2], keepdim=False), count)

    def candidate(index: tuple[Affine, ...]) -> Apply:
        number = cast(Position(index[1]), int32)
        rank = Apply(_group_of, int32, number, Constant(bits, int32), Constant(count - 1, int32))
        sizes = (Constant(each, int32) for each in (size, count * size, groups * size))
        return Apply(_candidate, int32, number, chosen.at((index[0], Affine.of(rank))), *sizes)

    candidates = flattened(Node(graph, (rows, count * size + length % size), int32, candidate, [chosen]))
    return _taken(candidates, _leading(order(_taken(keys, candidates)), count))


def sort_keys(x: Node, descending: bool) -> Node:
    """Unsigned keys that ascend in the order wanted of `x`."""
    key = kernel.descending_key if descending else kernel.ascending_key
    return x.graph.map(key, uint64 if x.dtype.size == 8 else uint32, x)


def search(sequences: Node, values: Node, dtype: DType, right: bool) -> Node:
    """Where each value belongs in its row's sorted sequence: before the elements that equal it, or `right` of them."""
    graph, (rows, length) = values.graph, sequences.shape
    if not length:
        return graph.constant(0, dtype, values.shape)
    places, (vectors, items) = graph.empty(values.shape, dtype), lanes(graph, values.shape[1])
    for_each(kernel.search, (rows, items), (sequences, length, values, vectors, places, right), [places], cost=64)
    return places

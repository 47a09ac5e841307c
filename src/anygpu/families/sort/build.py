"""Sorting, selection and searching along the rows of a matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.compiler.combines import MINIMUM, SUM
from anygpu.compiler.expressions import Apply, Constant, Position, baked, cast
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine
from anygpu.families.launching import flattened, for_each, lanes, launch, tiling
from anygpu.families.scan.build import scan
from anygpu.families.sort import kernel, radix, settings
from anygpu.lang.dtypes import DType, bool_, int32, uint32, uint64
from anygpu.lang.values import Value, call, where

#: Up to this length a CPU sorts faster by the network than by setting up a radix sort's counters.
_LONGEST_NETWORK = 64
#: Bounds on what a core sorts alone: worth waking it for, and within its cache.
_CPU_RUNS = 1 << 13, 1 << 20
#: The entries that a GPU's work-item merges.
_MERGE_SHARE = 8
#: Selection pays from groups of the first size on. Beyond the second, choosing the groups is a selection too.
_GROUP_SIZES = 4, 64


def _planes(entries: kernel.Entries) -> tuple[Node, ...]:
    return entries.planes  # type: ignore[return-value]


def _room_for(planes: Sequence[Node]) -> kernel.Entries:
    return kernel.Entries(tuple(plane.graph.empty(plane.shape, plane.dtype) for plane in planes))  # type: ignore[misc]


def entries_of(keys: Node) -> kernel.Entries:
    """Each row's keys with their places. Each plane of the result is a node in memory."""
    graph = keys.graph
    places = graph.places_along(keys.shape, 1, int32)
    planes = [keys, places] if keys.dtype is uint64 else [graph.map(kernel.packed, uint64, keys, places)]
    entries = _room_for(planes)
    for node, plane in zip(_planes(entries), planes, strict=True):
        graph.write(node, plane, overwrites=False)
    return entries


def by_merges(source: kernel.Entries) -> kernel.Entries:
    """Sorts runs, and merges them."""
    target = _room_for(_planes(source))
    nodes = _planes(target)
    capabilities, (rows, length) = nodes[0].graph.capabilities, nodes[0].shape
    if capabilities.parallel_groups or length <= _LONGEST_NETWORK:
        (tiles, groups), run, share = tiling(rows, length, kernel.TILE), kernel.TILE, _MERGE_SHARE
        launch(kernel.by_network, (source, target, tiles), nodes, groups)
    else:
        cores_per_row = max(capabilities.compute_units // max(rows, 1), 1)
        run = share = min(max(-(-length // cores_per_row), _CPU_RUNS[0]), _CPU_RUNS[1], length)
        for_each(kernel.by_radix, (rows, -(-length // run)), (source, target, length, run), nodes, cost=8 * run)
    while run < length:
        source, target = target, _room_for(nodes)
        arguments = source, target, length, run, share
        for_each(kernel.merge, (rows, -(-length // share)), arguments, _planes(target), cost=4 * share)
        run *= 2
    return target


def by_bytes(entries: kernel.Entries, shifts: Sequence[int]) -> kernel.Entries:
    """Sorts on a GPU by the byte of the keys that starts at each of these bits in turn."""
    graph, (rows, length) = _planes(entries)[0].graph, _planes(entries)[0].shape
    tiles = -(-length // settings.radix_tile(graph.capabilities))
    for shift in shifts:
        source, entries = entries, _room_for(_planes(entries))
        counts = graph.empty((rows, kernel.BUCKETS, tiles), int32)
        whole = radix.Pass(length, tiles, shift)  # type: ignore[arg-type]
        launch(radix.count_bytes, (source, counts, whole), [counts], rows * tiles)
        launch(radix.distribute, (source, entries, scan(SUM, counts, 2), whole), _planes(entries), rows * tiles)
    return entries


def sorted_entries(keys: Node, bits: range | None = None) -> kernel.Entries:
    """`entries_of` the keys, in ascending order. The caller may know which `bits` alone decide that order."""
    entries, (rows, length), shifts = entries_of(keys), keys.shape, (bits or range(8 * keys.dtype.size))[::8]
    if length <= 1:
        return entries
    if settings.goes_by_bytes(rows, length, len(shifts), keys.graph.capabilities):
        return by_bytes(entries, shifts)
    return by_merges(entries)


def places_of(entries: kernel.Entries) -> Node:
    first, *others = _planes(entries)
    return others[0] if others else first.graph.map(kernel.packed_place, int32, first)


def _leading(node: Node, count: int) -> Node:
    return node.graph.reindex(node, (node.shape[0], count), lambda index: index)


def _taken(node: Node, places: Node) -> Node:
    return Node(
        node.graph, places.shape, node.dtype, lambda at: node.at((at[0], Affine.of(places.at(at)))), [node, places]
    )


def order(keys: Node) -> Node:
    """The places of each row's keys from the smallest on, with equal keys in their own order."""
    return places_of(sorted_entries(keys))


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


def _is_zero_or_nan(x: Value) -> Value:
    return ~(call("fabs", x) > 0)


def sorted_rows(x: Node, descending: bool) -> tuple[Node, Node]:
    """Each row's elements in order, and their places. A GPU makes them from the keys, which spares scattered reads."""
    graph, dtype, entries = x.graph, x.dtype.computed_as, sorted_entries(sort_keys(x, descending))
    places, (keys, *others) = places_of(entries), _planes(entries)
    graph.realize(x)
    if not graph.capabilities.parallel_groups:
        return _taken(x, places), places
    keys = keys if others else graph.map(kernel.packed_key, uint32, keys)
    values = graph.map(baked(kernel.keyed_value, dtype=dtype, descending=descending), dtype, keys)

    def element(at: tuple[Affine, ...]) -> Apply:
        is_lost = Apply(_is_zero_or_nan, bool_, values.at(at))
        return Apply(
            where, dtype, is_lost, cast(x.at((at[0], Affine.of(places.at(at))), is_lost), dtype), values.at(at)
        )

    return Node(graph, x.shape, dtype, element, [x, values, places]) if dtype.is_float else values, places


def search(sequences: Node, values: Node, dtype: DType, right: bool) -> Node:
    """Where each value belongs in its row's sorted sequence: before the elements that equal it, or `right` of them."""
    graph, (rows, length) = values.graph, sequences.shape
    if not length:
        return graph.constant(0, dtype, values.shape)
    places, (vectors, items) = graph.empty(values.shape, dtype), lanes(graph, values.shape[1])
    for_each(kernel.search, (rows, items), (sequences, length, values, vectors, places, right), [places], cost=64)
    return places

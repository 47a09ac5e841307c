"""Adds the kernels that combine whole lines of values into a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygpu.compiler.expressions import Combine, Storage, baked
from anygpu.compiler.graph import Node, Placement
from anygpu.compiler.index import ceil_div
from anygpu.compiler.instructions import index_type
from anygpu.families.items import Lanes
from anygpu.families.launching import flattened, for_each, lanes, launch
from anygpu.families.scatter import fixed_point
from anygpu.families.scatter.kernel import Runs, Terms, continued_runs, in_order, whole_runs
from anygpu.families.sort.build import sorted_entries
from anygpu.lang.arguments import stride_argument
from anygpu.lang.dtypes import DType
from anygpu.lang.formulas import gcd
from anygpu.lang.values import Value
from anygpu.lang.view import Axis, Direction

#: Lines from this length on repay a CPU's branch on whose they are.
SHARED_LINE = 16
_SHORTEST_CHUNK_BITS = 4
_GPU_LANES = 4


def _to_update(target: Storage, first: Node, *others: Node | None) -> Node:
    """The whole target, for a kernel that also reads these nodes."""
    if any(target in node.storages() for node in (first, *others) if node):
        first.graph.set_aside(target)
    return first.graph.placed(target, (target.length,), (1,))


def _direction(loops: Sequence[tuple[int, int]], dtype: DType) -> Direction:
    strides = tuple((stride_argument(stride, dtype),) for _, stride in loops)
    return Direction(Axis.of([extent for extent, _ in loops], dtype), strides, dtype)


def sum_into_slots(target: Placement, shape: Sequence[int], slots: Node, values: Node) -> None:
    """Adds `values[b, e]` to element `slots[b, e]` of line `b` of a float32 target, on a GPU.

    The target has this `shape`, and its lines run along the last dimension.
    """
    values, (*outer, slot_count) = flattened(values), shape
    whole = _to_update(target.storage, slots, values)
    dtype, (batches, entries) = index_type(2 * max(whole.size, values.size)), values.shape
    starts = _direction([*zip(outer, target.strides, strict=False)], dtype)
    arguments = (
        fixed_point.Scattered(slots, values, entries),  # type: ignore[arg-type]
        fixed_point.Lines(whole, target.offset, starts, slot_count, target.strides[-1]),  # type: ignore[arg-type]
    )
    groups = batches * ceil_div(slot_count, fixed_point.WINDOW)
    launch(fixed_point.sum_in_fixed_point, arguments, [whole], groups, overwrites=True, dtype=dtype)


def combine_lines(
    target: Storage,
    line: Sequence[tuple[int, int]],
    offsets: Node,
    values: Node,
    combine: Combine,
    *,
    spacing: int,
    sources: Node | None = None,
    weights: Node | None = None,
) -> None:
    """Combines `values[b, e]`, or `values[b, sources[b, e]] * weights[b, e]`, into the line at `offsets[b, e]`.

    `line` holds the extents and strides of a line in `target`; on CPUs it must be contiguous. Offsets are multiples of
    `spacing`, and those of different batches never meet.
    """
    graph, (batches, entries), (_, line_count, length) = offsets.graph, offsets.shape, values.shape
    if not (offsets.size and values.size and target.length):
        return
    values = flattened(values)
    whole = _to_update(target, offsets, values, sources, weights)
    sources, weights = (each and flattened(each) for each in (sources, weights))
    common: tuple[Any, ...] = values, sources, weights, entries, line_count
    arguments: tuple[Any, ...]
    if not graph.capabilities.parallel_groups:
        vectors = lanes(graph, length)[0] if length >= SHARED_LINE // 2 else Lanes(length, range(1))  # type: ignore[arg-type]
        owners = -(-graph.capabilities.compute_units // batches) if length >= SHARED_LINE else 1
        arguments = Terms(*common, vectors, combine.function, False), offsets, whole, owners  # type: ignore[call-arg]
        for_each(in_order, (batches, owners), arguments, [whole], cost=entries * length, overwrites=True)
        return
    *outer, (last_extent, last_stride) = line
    steps = gcd(spacing, last_extent, *(stride for _, stride in outer))
    alignment = min(target.alignment, graph.realize(values).storage.alignment)
    aligned = last_stride == 1 and steps % _GPU_LANES == 0 and alignment >= 16 >= _GPU_LANES * target.dtype.size
    width = _GPU_LANES if aligned else 1
    terms = Terms(*common, Lanes(length, range(width)), combine.function, aligned)  # type: ignore[arg-type,call-arg]
    # Chunks of about the square root keep both the longest walk over entries and that over chunks short.
    bits = max(entries.bit_length() // 2 - 1, _SHORTEST_CHUNK_BITS)
    chunks = -(-entries >> bits)
    parts = graph.empty((batches, chunks, length), target.dtype.computed_as)
    keys = graph.map(baked(Value.view, dtype=offsets.dtype.bits), offsets.dtype.bits, offsets)
    # All ones, which stand for no line, must still be the largest in the bits that are sorted.
    unit = spacing & -spacing or 1
    deciding = range(unit.bit_length() - 1, (target.length + unit - 1).bit_length())
    runs = Runs(sorted_entries(keys, deciding), bits, chunks, parts)  # type: ignore[arg-type]
    for_each(continued_runs, (batches, chunks - 1, length // width), (terms, runs), [parts])
    arguments = terms, runs, whole, _direction(line, index_type(target.length))
    for_each(whole_runs, (batches, entries, length // width), arguments, [whole], overwrites=True)

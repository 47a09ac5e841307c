"""Adds the kernels that combine whole lines of values into a target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anygpu.compiler.expressions import Combine, Storage, baked
from anygpu.compiler.graph import Node
from anygpu.compiler.instructions import index_type
from anygpu.families.items import Lanes
from anygpu.families.launching import flattened, for_each, lanes
from anygpu.families.scatter.kernel import Runs, Terms, continued_runs, in_order, whole_runs
from anygpu.families.sort.build import sorted_entries
from anygpu.lang.arguments import stride_argument
from anygpu.lang.formulas import gcd
from anygpu.lang.values import Value
from anygpu.lang.view import Axis, Direction

#: Lines from this length on repay a CPU's branch on whose they are.
SHARED_LINE = 16
_SHORTEST_CHUNK_BITS = 4
_GPU_LANES = 4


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
    if any(target in node.storages() for node in (offsets, values, sources, weights) if node):
        graph.set_aside(target)
    whole = graph.placed(target, (target.length,), (1,))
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
    runs = Runs(sorted_entries(keys), bits, chunks, parts)  # type: ignore[arg-type]
    for_each(continued_runs, (batches, chunks - 1, length // width), (terms, runs), [parts])
    dtype = index_type(target.length)
    strides = tuple((stride_argument(stride, dtype),) for _, stride in line)
    along_line = Direction(Axis.of([extent for extent, _ in line], dtype), strides, dtype)
    arguments = terms, runs, whole, along_line
    for_each(whole_runs, (batches, entries, length // width), arguments, [whole], overwrites=True)

"""Adds resampling and grid sampling to a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anygpu.compiler.graph import Node
from anygpu.compiler.instructions import index_type
from anygpu.families.launching import for_each, lanes
from anygpu.families.sampling import grid_sampling, resampling
from anygpu.families.sampling.grid_sampling import MODES, PADDINGS, Sampler
from anygpu.lang.arguments import Parameter


def resample(x: Node, result: Node, dim: int, name: str, step: float, shift: float, *, transposed: bool) -> None:
    """Fills `result`, which differs from `x` only in the length of `dim`, through the filter of this name."""
    graph, kind, precision, length = x.graph, resampling.FILTERS[name], x.dtype.computed_as, result.shape[dim]
    inputs, outputs = (length, x.shape[dim]) if transposed else (x.shape[dim], length)
    longest, places = min(kind.longest(step), inputs), index_type(max(inputs, outputs))
    planes = [graph.empty((outputs, 2), places), graph.empty((outputs, longest), precision)]
    planes += [graph.empty((inputs, 2), places)] * transposed
    table: Any = resampling.Table(*planes[:2], longest, planes[2] if transposed else None)  # type: ignore[arg-type,call-arg]
    scale = resampling.Scale(inputs, outputs, Parameter(step, precision), Parameter(shift, precision))  # type: ignore[arg-type]
    for_each(resampling.tabulate, [max(outputs, inputs * transposed)], (kind, scale, table), planes)

    outer, inner = math.prod(x.shape[:dim]), math.prod(x.shape[dim + 1 :])
    across = inner < graph.capabilities.vector_bytes // 4 and not graph.capabilities.parallel_groups
    vectors, items = lanes(graph, outer if across else inner)
    lines = resampling.Lines(x, result, x.shape[dim], length, inner, vectors, across)  # type: ignore[arg-type]
    for_each(resampling.apply, (items, length, inner) if across else (outer, length, items), (lines, table), [result])


def _sampler(x: Node, grid: Node, settings: Sequence[int]) -> tuple[tuple[int, int], Sampler]:
    """The extents of the items that a sampler runs over, and that sampler."""
    (mode, padding, aligns_corners), (points, items) = settings, lanes(x.graph, math.prod(grid.shape[1:-1]))
    margin = Parameter(0.0 if aligns_corners else 0.5, x.dtype)
    sampler = Sampler(grid, points, x.shape[:1:-1], x.shape[1], list(MODES)[mode], PADDINGS[padding], margin)  # type: ignore[arg-type]
    return (x.shape[0], items), sampler


def sample(x: Node, grid: Node, output: Node, settings: Sequence[int]) -> None:
    """`settings` are the mode, the padding and whether corners align, by PyTorch's numbers."""
    items, sampler = _sampler(x, grid, settings)
    for_each(grid_sampling.sample, items, (sampler, x, output), [output], cost=32 * x.shape[1])


def grid_gradient(gradient: Node, x: Node, grid: Node, result: Node, settings: Sequence[int]) -> None:
    items, sampler = _sampler(x, grid, settings)
    for_each(grid_sampling.grid_gradient, items, (sampler, x, gradient, result), [result], cost=32 * x.shape[1])


def list_taps(x: Node, grid: Node, places: Node, weights: Node, settings: Sequence[int]) -> None:
    items, sampler = _sampler(x, grid, settings)
    for_each(grid_sampling.list_taps, items, (sampler, places, weights), [places, weights], cost=32)

"""Adds the kernels of detectors to a graph. Channels come last, and number what `channels.padded_count` gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.compiler.graph import Node
from anygpu.families.launching import flattened, for_each, launch
from anygpu.families.vision import deformation, regions, suppression
from anygpu.families.vision.channels import Channels
from anygpu.families.vision.regions import MEAN, WORD
from anygpu.lang.arguments import FAULT, Buffer, Parameter
from anygpu.lang.dtypes import float32, int32, int64, uint32
from anygpu.runtime.errors import fault_code

_NO_SUCH_IMAGE = "rois batch index must be in [0, batch_size)"


def _record(kind: Any, *fields: Any) -> Any:
    """A kernel's record, in which nodes stand for its pointers and integers for its values."""
    return kind(*fields)


def _in_vectors(node: Node) -> Node:
    node = flattened(node)
    return node if node.graph.realize(node).storage.alignment >= 16 else node.graph.copy(node)


def _channels(node: Node) -> Any:
    return Channels.of(node.shape[-1], node.dtype, node.graph.capabilities)


class Pooling(NamedTuple):
    method: str
    by_position: bool
    scale: float
    #: Along a bin's side. Up to 0, there is about one for each pixel.
    samples: int
    #: Whether a box's coordinates count from the pixels' edges, and not from their centres.
    from_edges: bool


def _regions(images: Node, boxes: Node, bins: Node, pooling: Pooling, margin: int) -> Any:
    """`images` has the shape (image, plane, y, x, channel), and `bins` (box, row, column, channel)."""
    real, from_edges = boxes.dtype.computed_as, pooling.from_edges
    numbers = [Parameter(each, real) for each in (pooling.scale, from_edges / 2, -math.inf if from_edges else 1.0)]
    samples = Parameter(float(pooling.samples), real) if pooling.samples > 0 else None
    listed = _record(regions.Boxes, boxes, boxes.shape[0], images.shape[0], pooling.method, *numbers, samples)
    sides = [
        _record(regions.Side, pixels, count, column, pixels - margin)
        for pixels, count, column in zip(images.shape[2:4], bins.shape[1:3], (2, 1), strict=True)
    ]
    return _record(regions.Regions, listed, *sides, _channels(images), pooling.by_position)


def pool(images: Node, boxes: Node, pooling: Pooling, output: Node, places: Node | None) -> None:
    # As in torchvision, a mean never reads the last row and column, though its gradient reaches them.
    whole = _regions(images, boxes, output, pooling, int(pooling.method == MEAN))
    fault = Buffer(FAULT, int64, "fault"), Parameter(fault_code(_NO_SUCH_IMAGE), int64, "complaint")
    arguments, writes = (whole, _in_vectors(images), output, places, fault), [output, places] if places else [output]
    for_each(regions.pool, (*output.shape[:3], whole.channels.blocks), arguments, writes, cost=256)


def image_gradient(gradient: Node, boxes: Node, places: Node | None, pooling: Pooling, result: Node) -> None:
    graph, boxes, (images, planes, height, width, _) = result.graph, flattened(boxes), result.shape
    whole, count, tables = _regions(result, boxes, gradient, pooling, 0), boxes.shape[0], list[Any]()
    words = -(-count // WORD)
    for side in (whole.rows, whole.columns):
        parts = [graph.empty((images, side.pixels, words), uint32), graph.empty((count, side.pixels, 2), int32)]
        parts.append(graph.empty((count, side.pixels, side.bins), boxes.dtype.computed_as))
        tables.append(_record(regions.Table, *parts, words))
        for_each(regions.tabulate, (images, words, side.pixels), (whole.boxes, side, tables[-1]), parts, cost=256)
    arguments = whole, tuple(tables), _in_vectors(gradient), places and _in_vectors(places), result
    extents = images * planes, height, width, whole.channels.blocks
    for_each(regions.image_gradient, extents, arguments, [result], cost=256)


def _rounded_down(number: float) -> float:
    """The float32 that a float32 exceeds just when it exceeds `number`."""
    near = np.float32(min(max(number, -2.0), 2.0))
    return float(np.nextafter(near, np.float32(-np.inf)) if float(near) > number else near)


def suppress(corners: Node, order: Node, threshold: float, places: Node, count: Node) -> None:
    """Fills the first `count` of `places` with the entries of `order` that are kept. There must be a box."""
    graph, real, length = corners.graph, corners.dtype.computed_as, order.size
    limit = Parameter(_rounded_down(threshold) if real is float32 else threshold, real)
    boxes = _record(suppression.Candidates, flattened(corners), flattened(order), length, limit)
    kept, words = _record(suppression.Kept, places, count), -(-length // WORD)
    if not graph.capabilities.parallel_groups:
        held, lanes = graph.empty((words * WORD, 5), real), range(graph.capabilities.vector_bytes // real.size)
        launch(suppression.in_turn, (boxes, kept, held, lanes), [places, count, held], 1)
        return
    marks, dropped = graph.empty((words * WORD, words), uint32), graph.empty((words,), uint32)
    for_each(suppression.mark_overlaps, (words, words * WORD), (boxes, marks, words), [marks])
    launch(suppression.sweep, (boxes, marks, words, dropped, kept), [places, count, dropped], 1)


def _deformation(images: Node, offsets: Node, masks: Node | None, columns: Node, steps: Sequence[int]) -> Any:
    """`columns` has the shape (image, y, x, row, column, group, channel). `steps` has both strides, then both
    paddings, then both dilations.
    """
    windows = [
        _record(
            deformation.Window, images.shape[side], columns.shape[side], columns.shape[side + 2], *steps[side - 1 :: 2]
        )
        for side in (1, 2)
    ]
    parts = _in_vectors(images), offsets, masks, *windows, images.shape[3], _channels(images)
    return _record(deformation.Deformation, *parts)


def unfold(images: Node, offsets: Node, masks: Node | None, steps: Sequence[int], columns: Node) -> None:
    whole = _deformation(images, offsets, masks, columns, steps)
    for_each(deformation.unfold, (*columns.shape[:-1], whole.channels.blocks), (whole, columns), [columns], cost=64)


def tap_gradients(
    of_columns: Node, images: Node, offsets: Node, masks: Node | None, steps: Sequence[int], results: Sequence[Node]
) -> None:
    whole = _deformation(images, offsets, masks, of_columns, steps)
    arguments = whole, _in_vectors(of_columns), _record(deformation.TapGradients, *results)
    for_each(deformation.tap_gradients, of_columns.shape[:-1], arguments, results, cost=4 * images.shape[-1])

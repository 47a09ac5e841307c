"""Adds kernels to a graph that need loops of their own, and so are written by hand, on contiguous tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from anygpu.compiler import loop_settings
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import dense_strides, same_layout
from anygpu.compiler.instructions import index_type
from anygpu.compiler.steps import Handwritten
from anygpu.families.items import Lanes, Tiling, each_item
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall
from anygpu.lang.view import Axis


def flattened(node: Node, *shape: int) -> Node:
    """The node in row-major memory from the start of a storage, and read as `shape` if one is given."""
    graph, shape, dense = node.graph, shape or node.shape, dense_strides(node.shape)
    if not same_layout(node.shape, node.strides, dense) or graph.realize(node).offset:
        node = graph.copy(node, dense)
    return graph.placed(graph.realize(node).storage, shape, dense_strides(shape))


def permuted(node: Node, order: Sequence[int]) -> Node:
    shape = tuple(node.shape[dim] for dim in order)
    if node.placement is None:
        return node.graph.reindex(node, shape, lambda index: [index[order.index(dim)] for dim in range(node.rank)])
    place = node.graph.realize(node)
    return node.graph.placed(place.storage, shape, [place.strides[dim] for dim in order], place.offset)


def lanes(graph: Graph, length: int) -> tuple[Lanes, int]:
    """A dimension in vectors on CPUs, and how many items that makes."""
    width = 1 if graph.capabilities.parallel_groups else graph.capabilities.vector_bytes // 4
    return Lanes(length, range(width)), -(-length // width)  # type: ignore[arg-type]


def tiling(rows: int, length: int, tile: int) -> tuple[Tiling, int]:
    """Rows cut into tiles of `tile` slots, a power of two, and the number of workgroups that those take."""
    bits = (min(length, tile) - 1).bit_length()
    runs = -(-length >> bits)
    return Tiling(rows, length, runs, bits, range(tile)), -(-(rows * runs << bits) // tile)  # type: ignore[arg-type]


def _nodes(tree: Any) -> Iterator[Node]:
    if isinstance(tree, Node):
        yield tree
    for child in tree if isinstance(tree, tuple) else ():
        yield from _nodes(child)


def buffer_of(node: Node) -> Buffer:
    """The node as a kernel's argument, in row-major memory."""
    return Buffer(node.graph.realize(flattened(node)).storage, node.dtype)


def _bound(tree: Any, dtype: DType) -> Any:
    if isinstance(tree, Node):
        return buffer_of(tree)
    if isinstance(tree, tuple):
        children = [_bound(child, dtype) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
    return Parameter(tree, dtype) if tree.__class__ is int else tree


def _index_type(arguments: tuple[Any, ...], count: int = 0) -> DType:
    """A type for indices into these arguments, with room for the sum of two."""
    return index_type(2 * max(count, *(node.size for node in _nodes(arguments))))


def launch(
    kernel: Callable[..., None],
    arguments: tuple[Any, ...],
    writes: Sequence[Node],
    groups: int,
    *,
    overwrites: bool = False,
    dtype: DType | None = None,
) -> None:
    """Adds a call of `kernel`. Nodes in `arguments` become buffers, and integers parameters; a `range` is baked in."""
    graph = writes[0].graph
    if not (groups and any(node.size for node in writes)):
        return
    size = loop_settings.group_size(graph.capabilities)
    call = KernelCall(kernel, _bound(arguments, dtype or _index_type(arguments)), groups, size)
    graph.add(Handwritten(call, tuple(graph.realize(node).storage for node in writes), overwrites=overwrites))


def for_each(
    body: Callable[..., None],
    extents: Sequence[int],
    arguments: tuple[Any, ...],
    writes: Sequence[Node],
    *,
    cost: int = 8,
    overwrites: bool = False,
) -> None:
    """Runs `body(*index, *arguments)` at each index below `extents`. `cost` is about the elements that one visits."""
    count = math.prod(extents)
    if count:
        dtype = _index_type(arguments, count)
        share = loop_settings.row_share(count, count * cost, 1, False, writes[0].graph.capabilities)
        arguments = body, Axis.of(extents, dtype), share, *arguments
        launch(each_item, arguments, writes, -(-count // share), overwrites=overwrites, dtype=dtype)

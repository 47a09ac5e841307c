"""Has the backward pass expand quantised weights again as it loads them. The partitioner would save the matrix."""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from anygpu.backend.compiling import nodes
from anygpu.backend.private import compilation
from anygpu.backend.private.dispatcher import Operator
from anygpu.compiler.prologue import LEAST_ELEMENTS

_MOST_NODES = 256
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "mv"})
#: Beside views and what PyTorch tags as pointwise.
_ELEMENT_WISE = frozenset(
    {"__lshift__", "__rshift__", "_to_copy", "arange", "cat", "embedding", "gather", "index", "index_select", "stack"}
    | {"lift_fresh_copy", "repeat"}
)


def _is_element_wise(node: fx.Node) -> bool:
    is_pointwise = isinstance(node.target, Operator) and torch.Tag.pointwise in node.target.tags
    is_known = is_pointwise or nodes.is_view(node) or nodes.name_of(node) in _ELEMENT_WISE
    return node.target is operator.getitem or (is_known and not (nodes.is_random(node) or nodes.writes(node)))


def _bytes_of(node: fx.Node) -> int:
    return sum(each.numel() * each.itemsize for each in nodes.examples([node]) if torch.is_tensor(each))


def _unpacking(matrix: fx.Node) -> list[fx.Node]:
    """The nodes that compute a large matrix, element by element, from much smaller inputs that are mostly integers."""
    found, inputs = [matrix], []
    for node in found:
        if node.op != "call_function":
            inputs += [node] * nodes.is_strided(node)
        elif not _is_element_wise(node) or len(found) > _MOST_NODES:
            return []
        found += [source for source in node.all_input_nodes if source not in found]
    packed = [node for node in inputs if node.meta["val"].itemsize == 1 or not node.meta["val"].is_floating_point()]
    read, size = sum(map(_bytes_of, inputs)), matrix.meta["val"].numel()
    conditions = size >= LEAST_ELEMENTS, 16 * sum(map(_bytes_of, packed)) >= size, 5 * read <= 4 * _bytes_of(matrix)
    return [node for node in found if node.op == "call_function"] if all(map(statically_known_true, conditions)) else []


def mark_for_recomputing(joint: fx.Graph) -> None:
    for product in joint.nodes:
        if compilation.is_backward(product) and nodes.name_of(product) in _PRODUCTS:
            for node in (each for operand in product.all_input_nodes for each in _unpacking(operand)):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)

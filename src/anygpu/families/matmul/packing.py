"""Copies of a product's operands for the matrix units: in half precision, laid out so that they come in whole vectors.

A copy is as large as its tensor. Windows of a convolution stay views on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.compiler.combines import MAXIMUM, MINIMUM
from anygpu.compiler.expressions import Combine, Expr, Storage, masked, within
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Index, Shape, Var, coalesce, dense_strides, dot, index_of, variables
from anygpu.compiler.steps import Loop
from anygpu.families.matmul import compensated, splitting
from anygpu.families.matmul.operands import Operand
from anygpu.lang.dtypes import DType, float16, float32
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Value

_VECTOR = VECTOR_BYTES // float16.size


class Arrangement(NamedTuple):
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Factor:
    """`node[index]`, or zero where the index is out of range in a `bounded` dimension."""

    node: Node
    index: Index
    bounded: Sequence[int] = ()
    #: The dimension that a copy should have fastest, if not the one that is fastest now.
    channel: int | None = None
    #: As in `Operand`.
    omits: bool = False

    def _bounds(self) -> tuple[tuple[Affine, int], ...]:
        return tuple((self.index[dim], self.node.shape[dim]) for dim in self.bounded)

    def operand(self) -> Operand:
        placement = self.node.graph.realize(self.node)
        return Operand(placement.storage, placement.address(self.index), self._bounds(), omits=self.omits)

    def identity(self) -> Hashable:
        """Equal for factors with the same elements. It puts them in memory, so that copies can fuse with that."""
        placement = self.node.graph.realize(self.node)
        return placement, self.node.shape

    def arrangements(self) -> list[Arrangement]:
        """The layouts that a copy may take, the cheapest to make first."""
        shape, strides = self.node.shape, self.node.strides
        moving = [dim for dim in range(len(shape)) if shape[dim] > 1 and strides[dim]] or [0]
        fastest = min(moving, key=strides.__getitem__) if self.channel is None else self.channel
        order = [-1 if dim == fastest else stride or math.inf for dim, stride in enumerate(strides)]
        padded = tuple(
            -(-extent // _VECTOR) * _VECTOR if dim == fastest else extent for dim, extent in enumerate(shape)
        )
        return [Arrangement(shape, dense_strides(shape, strides)), Arrangement(padded, dense_strides(padded, order))]

    def arranged(self, arrangement: Arrangement, *planes: Storage) -> Operand:
        """The operand in a copy; in one yet to be made, if there are no `planes`."""
        first, *others = planes or [Storage(float16, math.prod(arrangement.shape))]
        padded = arrangement.shape != self.node.shape
        return Operand(first, dot(self.index, arrangement.strides), self._bounds(), tuple(others), padded, self.omits)


def _padded(node: Node, shape: Shape) -> Node:
    if shape == node.shape:
        return node
    (dim,) = (dim for dim in range(node.rank) if shape[dim] != node.shape[dim])

    def element(index: Index) -> Expr:
        mask = within(index[dim], node.shape[dim])
        return masked(node.at(index, mask), mask, 0)

    result = Node(node.graph, shape, node.dtype, element, [node])
    result.strides = dense_strides(shape, node.strides)
    return result


def _plane(node: Node, dtype: DType, arrangement: Arrangement) -> Storage:
    plane = node.graph.empty(arrangement.shape, dtype, arrangement.strides)
    node.graph.write(plane, node, overwrites=False)
    return node.graph.realize(plane).storage


def repacked(factor: Factor, arrangement: Arrangement, dtype: DType) -> Operand:
    graph, key = factor.node.graph, (repacked, factor.node, arrangement, dtype)
    if key not in graph.shared:
        graph.shared[key] = _plane(_padded(factor.node, arrangement.shape), dtype, arrangement)
    return factor.arranged(arrangement, graph.shared[key])


class Pieces(NamedTuple):
    """A float32 operand as two float16 planes, and for each of its rows what the epilogue needs."""

    operand: Operand
    unscale_factor: Expr
    faintness: Expr


def _split(
    node: Node, arrangement: Arrangement, summed: tuple[int, ...], tie_direction: int
) -> tuple[list[Storage], list[Node]]:
    """By generated loops, which take any layout."""
    graph, x = node.graph, _padded(node, arrangement.shape)

    def extreme(combine: Combine, function: Callable[[Value], Value]) -> Node:
        magnitudes = graph.map(function, float32, x)
        magnitudes.strides = x.strides
        return graph.reduce(combine, magnitudes, summed)

    largest, smallest = extreme(MAXIMUM, compensated.magnitude), extreme(MINIMUM, compensated.nonzero_magnitude)
    row_facts = [
        graph.copy(graph.map(compensated.unscale_factor, float32, largest)),
        graph.copy(graph.map(compensated.faintness, float32, largest, smallest)),
    ]
    scaled = graph.map(compensated.scaled, float32, x, largest)
    pieces = scaled, graph.map(compensated.low_piece, float32, scaled, graph.constant(tie_direction, float32))
    return [_plane(piece, float16, arrangement) for piece in pieces], row_facts


def _summed(factor: Factor, depth: Sequence[Var]) -> tuple[int, ...]:
    """A row has one scale, so that is shared by every dimension that the sum moves through."""
    moves = (any(entry.coefficient(variable) for variable in depth) for entry in factor.index)
    return tuple(dim for dim, is_summed in enumerate(moves) if is_summed or dim in factor.bounded)


def _as_matrix(factor: Factor, arrangement: Arrangement, summed: tuple[int, ...]) -> splitting.Matrix | None:
    """If the summed dimensions merge into one, and the others into another, in the tensor and in its copy."""
    shape, (storage, start, strides, _) = factor.node.shape, factor.node.graph.realize(factor.node)
    dims = variables(shape)
    source, copy = (dot(index_of(dims), each) for each in (strides, arrangement.strides))
    is_summed = dot(index_of(dims), [step * (dim in summed) for dim, step in enumerate(arrangement.strides)])
    order = sorted((dim for dim in dims if dim.extent > 1), key=copy.coefficient, reverse=True)
    match coalesce(order, (source, copy, is_summed)):
        case [(line, lines), (column, length)] if bool(is_summed.coefficient(line)) != is_summed.coefficient(column):
            pitch, along = copy.coefficient(line), is_summed.coefficient(column) == 1
            if source.coefficient(column) == copy.coefficient(column) == 1 and pitch % splitting.CELL == 0:
                return splitting.Matrix(storage, start, source.coefficient(line), lines, length, pitch, along)
    return None


def launch_count(factors: Sequence[tuple[Factor, Arrangement]], depth: Sequence[Var]) -> int:
    """About how many launches `split` takes."""
    return 2 if all(_as_matrix(factor, layout, _summed(factor, depth)) for factor, layout in factors) else 5


def _joins_its_producer(matrix: splitting.Matrix, graph: Graph) -> bool:
    """Whether generated loops would pack it in the kernel that computes it, which spares reading it."""
    in_rows = matrix.along and splitting.Division.of(matrix, graph.capabilities).chunks == 1
    return in_rows and any(isinstance(step, Loop) and step.store.storage is matrix.source for step in graph.steps)


def split(factors: Sequence[tuple[Factor, Arrangement]], depth: Sequence[Var]) -> list[Pieces]:
    """The pieces of a product's two operands."""
    graph, jobs, results = factors[0][0].node.graph, [], []
    for (factor, arrangement), tie_direction in zip(factors, (1, -1), strict=True):
        summed = _summed(factor, depth)
        key = split, factor.identity(), arrangement, summed, tie_direction
        if key not in graph.shared:
            if (matrix := _as_matrix(factor, arrangement, summed)) and not _joins_its_producer(matrix, graph):
                planes = [Storage(float16, math.prod(arrangement.shape)) for _ in range(2)]
                facts = [Storage(float32, matrix.scales) for _ in range(2)]
                jobs.append((matrix, splitting.Packed(*planes, *facts), tie_direction))
                shape = [1 if dim in summed else extent for dim, extent in enumerate(factor.node.shape)]
                strides = dense_strides(shape, arrangement.strides)
                graph.shared[key] = planes, [graph.placed(fact, shape, strides) for fact in facts]
            else:
                graph.shared[key] = _split(factor.node, arrangement, summed, tie_direction)
        planes, row_facts = graph.shared[key]
        row = [Affine() if dim in summed else entry for dim, entry in enumerate(factor.index)]
        results.append(Pieces(factor.arranged(arrangement, *planes), *(fact.at(row) for fact in row_facts)))
    for step in splitting.steps(jobs, graph.capabilities) if jobs else ():
        graph.add(step)
    return results

"""Adds products with a sparse matrix to a graph. All operands are contiguous, and all indices checked and int32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.loop_settings import group_size
from anygpu.compiler.steps import Handwritten
from anygpu.families.sparse import descent, settings
from anygpu.families.sparse.kernel import Product
from anygpu.lang.arguments import Buffer, Late, Parameter
from anygpu.lang.kernel import KernelCall


class Level[Indices](NamedTuple):
    """The pieces of one call of a product kernel. Each level after the first adds up the partial sums before it."""

    #: Each piece's first entry, and the end.
    starts: Indices
    #: Each piece's row of the result, or the complement of its row of partial sums. Without them, piece p is row p.
    targets: Indices | None
    #: For each workgroup, and for the end, the first piece and the first entry.
    shares: Indices
    partial_count: int


class SparseMatrix(NamedTuple):
    levels: Sequence[Level[Storage]]
    columns: Storage
    values: Storage
    is_complex: bool = False


def _buffer(storage: Storage, name: str) -> Buffer:
    return Buffer(storage, storage.dtype, name)


def product(
    graph: Graph, matrix: SparseMatrix, dense: Storage, width: int, result: Storage, *partials: Storage
) -> None:
    """Fills `result` with the matrix times `dense`, whose rows have `width` real numbers.

    Each level but the last needs room for its `partials`.
    """
    levels, columns, values, is_complex = matrix
    for level, source, sums in zip(levels, [dense, *partials], [*partials, None], strict=True):
        is_first = source is dense
        arguments = Product(
            starts=_buffer(level.starts, "starts"),
            columns=_buffer(columns, "columns") if is_first else None,
            values=_buffer(values, "values") if is_first else None,
            is_complex=is_complex and is_first,
            targets=_buffer(level.targets, "targets") if level.targets else None,
            dense=_buffer(source, "dense"),
            result=_buffer(result, "result"),
            partials=_buffer(sums, "partials") if sums else None,
            width=width,
        )
        piece_count, shares = level.starts.length - 1, _buffer(level.shares, "shares")
        call = settings.product_call(arguments, piece_count, shares, level.shares.length // 2 - 1, graph.capabilities)
        operations = 2 * columns.length * width if is_first else source.length
        graph.add(Handwritten(call, (result, sums) if sums else (result,), operations))


def sampled_product(
    graph: Graph, rows: Storage, columns: Storage, left: Storage, right: Storage, result: Storage, depth: int
) -> None:
    """Fills `result` with the entries of `left @ right.T` at these rows and columns. Both have rows of `depth`."""
    indices = _buffer(rows, "rows"), _buffer(columns, "columns")
    factors = _buffer(left, "left"), _buffer(right, "right")
    call = settings.samples_call(*indices, rows.length, factors, depth, _buffer(result, "result"), graph.capabilities)
    graph.add(Handwritten(call, (result,), 2 * rows.length * depth))


def descent_step(
    graph: Graph,
    vectors: Storage,
    state: Storage,
    matrix: Sequence[Storage],
    offsets: Sequence[int] | None,
    scaling: Storage | None,
    limit: Late | float,
) -> None:
    """An iteration of conjugate gradients. `matrix` is the bands at `offsets`, or else values, starts and columns."""
    size, arrays = vectors.length // descent.VECTORS, [_buffer(each, "matrix") for each in matrix]
    groups = settings.descent_groups(size, graph.capabilities)
    factors = _buffer(scaling, "scaling") if scaling else None
    memory = _buffer(vectors, "vectors"), _buffer(state, "state")
    own = descent.Iteration(*memory, factors, Parameter(size), Parameter(groups))
    form = descent.Compressed(*arrays) if offsets is None else descent.Banded(arrays[0], tuple(map(Parameter, offsets)))
    for kernel, arguments, operations in (
        (descent.descend, (own,), 4 * size),
        (descent.turn, (own, form, Parameter(limit, state.dtype, "limit")), 6 * size + 4 * matrix[0].length),
    ):
        call = KernelCall(kernel, arguments, groups, group_size(graph.capabilities))
        graph.add(Handwritten(call, (vectors, state), operations, overwrites=True))

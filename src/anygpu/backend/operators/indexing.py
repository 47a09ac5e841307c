"""Operators that move elements. Every index from a tensor is checked on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.table import Call, Operand, lowers, require
from anygpu.compiler.combines import MAXIMUM, MINIMUM, PRODUCT, SUM, is_not_negative
from anygpu.compiler.expressions import Apply, Checked, Combine, Expr, both, masked
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.index import Affine, Index, Shape, broadcasts_to, index_of, variables
from anygpu.families.scatter.build import scatter
from anygpu.lang.dtypes import bool_, int32, int64
from anygpu.lang.values import Value, maximum, where

#: From an index of the selection, to an index of the indexed tensor and whether that is in range.
Selection = Callable[[Index], tuple[Index, Expr | None]]


def _at_least_zero(checked: Value) -> Value:
    return maximum(checked, 0)


def _in_range(entry: Affine) -> Affine:
    """The entry, with the first element in place of a bad index."""
    terms = ((Apply(_at_least_zero, int64, t) if isinstance(t, Checked) else t, factor) for t, factor in entry.terms)
    return Affine.sum(terms, entry.constant)


def checked_index(indices: Node, at: Sequence[Affine], size: int, *, wraps: bool) -> tuple[Affine, Expr]:
    checked = Checked(indices.at(at), size, wraps=wraps)
    return Affine.of(checked), Apply(is_not_negative, bool_, checked)


def _require_indices(indices: Node, size: int) -> None:
    require(indices.dtype in (int32, int64) and (size > 0 or indices.size == 0))


def _with_a_dimension(x: Node) -> Node:
    return x if x.rank else x.graph.reindex(x, (1,), lambda index: ())


def _target(call: Call) -> Node:
    return call.tracer.target(torch.atleast_1d(call.meta_args[0]))


def _select(call: Call, x: Node, shape: Shape, selection: Selection, indices: Sequence[Node | None]) -> Node:
    # A few elements of a large result are cheaper to compute again than all of them are to store.
    if x.size < 8 * math.prod(shape) or x.size == 0 or x.plain_loads(index_of(variables(x.shape))) is None:
        call.graph.realize(x)

    def element(index: Index) -> Expr:
        source, mask = selection(index)
        return masked(x.at(source, mask) if x.placement else x.at([*map(_in_range, source)]), mask, 0)

    result = Node(call.graph, shape, x.dtype, element, [x, *filter(None, indices)], cost=EXPENSIVE * len(indices))
    return result if shape == call.shape else call.graph.reindex(result, call.shape, lambda index: (Affine(),))


def _advanced(x: Node, indices: Sequence[Node | None], *, wraps: bool = True) -> tuple[Shape, range, Selection]:
    """NumPy's advanced indexing: the selection's shape, its dimensions that the indices span, and the mapping."""
    given = {dim: entry for dim, entry in enumerate(indices) if entry is not None}
    require(given)
    for dim, entry in given.items():
        _require_indices(entry, x.shape[dim])
    spanned = tuple(torch.broadcast_shapes(*(entry.shape for entry in given.values())))
    given = {dim: x.graph.broadcast(entry, spanned) for dim, entry in given.items()}
    others = [dim for dim in range(x.rank) if dim not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    last = first + len(spanned)

    def selection(index: Index) -> tuple[Index, Expr | None]:
        entries, mask = dict(zip(others, index[:first] + index[last:], strict=True)), None
        for dim, entry in given.items():
            entries[dim], in_range = checked_index(entry, index[first:last], x.shape[dim], wraps=wraps)
            mask = both(mask, in_range)
        return tuple(entries[dim] for dim in range(x.rank)), mask

    extents = [x.shape[dim] for dim in others]
    return (*extents[:first], *spanned, *extents[first:]), range(first, last), selection


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(call: Call, x: Node, indices: Sequence[Node | None], *, wraps: bool = True) -> Node:
    shape, _, selection = _advanced(x, indices, wraps=wraps)
    return _select(call, x, shape, selection, indices)


@lowers(aten.index_select.default)
def _index_select(call: Call, x: Node, dim: int, indices: Node) -> Node:
    require(indices.rank <= 1 and (x.rank or indices.size == 1))
    x = _with_a_dimension(x)
    return _index(call, x, [None] * (dim % x.rank) + [_with_a_dimension(indices)], wraps=False)


@lowers(aten.embedding.default)
def _embedding(call: Call, table: Node, indices: Node, *args: Any) -> Node:
    return _index(call, table, [indices], wraps=False)


@lowers(aten.index_put_.default)
def _index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> None:
    require(values.dtype is x.dtype)
    shape, spanned, selection = _advanced(x, indices)
    require(broadcasts_to(values.shape, shape))
    target = call.tracer.target(call.meta_args[0])
    scatter(target, call.graph.broadcast(values, shape), selection, spanned, SUM if accumulate else None)


def _slices(x: Node, dim: int, indices: Node, values: Node) -> tuple[range, Selection]:
    require(values.dtype is x.dtype and indices.rank <= 1)
    shape, spanned, selection = _advanced(x, [None] * (dim % x.rank) + [_with_a_dimension(indices)], wraps=False)
    require(values.shape == shape)
    return spanned, selection


@lowers(aten.index_add_.default, meta=lambda x, *args, **kwargs: aten.index_add.default(x, *args, **kwargs))
def _index_add(call: Call, x: Node, dim: int, indices: Node, values: Node, alpha: Operand = 1) -> None:
    x, values = _with_a_dimension(x), _with_a_dimension(values)
    spanned, selection = _slices(x, dim, indices, values)
    if alpha != 1:
        values = call.graph.map(PRODUCT.function, x.dtype.computed_as, values, call.node(alpha, x.dtype.computed_as))
    scatter(_target(call), values, selection, spanned, SUM)


@lowers(aten.index_copy_.default)
def _index_copy(call: Call, x: Node, dim: int, indices: Node, values: Node) -> None:
    require(indices.dtype is int64)
    x, values = _with_a_dimension(x), _with_a_dimension(values)
    spanned, selection = _slices(x, dim, indices, values)
    scatter(_target(call), values, selection, spanned, None)


def _along(x: Node, dim: int, indices: Node) -> Selection:
    _require_indices(indices, x.shape[dim])

    def selection(index: Index) -> tuple[Index, Expr | None]:
        entry, in_range = checked_index(indices, index, x.shape[dim], wraps=False)
        return (*index[:dim], entry, *index[dim + 1 :]), in_range

    return selection


@lowers(aten.gather.default)
def _gather(call: Call, x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    if indices.size == 0:
        return call.empty(call.result)
    x, indices = _with_a_dimension(x), _with_a_dimension(indices)
    return _select(call, x, indices.shape, _along(x, dim % x.rank, indices), [indices])


_COMBINES = {None: None, "add": SUM, "sum": SUM, "multiply": PRODUCT, "prod": PRODUCT, "amax": MAXIMUM, "amin": MINIMUM}


def replace_at(x: Value, value: Value, place: Value, wanted: Value) -> Value:
    return where(place.equals(wanted), value, x)


@lowers(aten.scatter_)
def _scatter(call: Call, x: Node, dim: int, indices: Node, source: Operand, reduce: str | None = None) -> Node | None:
    if indices.size == 0:
        return None
    require(reduce in _COMBINES and getattr(source, "dtype", x.dtype) is x.dtype)
    graph, dim, indices = call.graph, dim % max(x.rank, 1), _with_a_dimension(indices)
    selection, is_fill = _along(_with_a_dimension(x), dim, indices), not isinstance(source, Node) and reduce is None
    if is_fill and x.rank and indices.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        # One index for each line, as in the gradient of a loss: a comparison, which fuses with its neighbours.
        wanted = Node(graph, indices.shape, int64, lambda at: Checked(indices.at(at), x.shape[dim], wraps=False))
        places = graph.places_along(x.shape, dim, int64)
        return graph.map(replace_at, x.dtype, x, call.node(source, x.dtype), places, graph.copy(wanted))
    given = call.node(source, x.dtype)
    values = given if given.shape == indices.shape else graph.reindex(given, indices.shape, lambda at: at[: given.rank])
    scatter(_target(call), values, selection, [dim], _COMBINES[reduce])
    return None


lowers(aten.scatter_add_.default)(functools.partial(_scatter, reduce="sum"))


def _mean(total: Value, count: Value) -> Value:
    divisor = maximum(count, 1)
    if total.dtype.is_float:
        return total / divisor.to(total.dtype)
    return functions.floored_quotient(total.to(int64), divisor.to(int64)).to(total.dtype)


@lowers(aten.scatter_reduce_.two)
def _scatter_reduce(
    call: Call, x: Node, dim: int, indices: Node, source: Node, reduce: str, include_self: bool = True
) -> Node | None:
    how = "sum" if reduce == "mean" else reduce
    combine: Combine | None = _COMBINES.get(how)
    require(combine and not (reduce == "mean" and x.dtype is bool_))
    assert combine is not None
    if not include_self:
        _scatter(call, x, dim, indices, call.graph.constant(combine.identity(x.dtype), x.dtype))
    _scatter(call, x, dim, indices, source, how)
    if reduce != "mean" or indices.size == 0:
        return None
    graph, lines, indices = call.graph, _with_a_dimension(x), _with_a_dimension(indices)
    counts, dim = graph.copy(graph.constant(include_self, int32, lines.shape)), dim % lines.rank
    scatter(counts, graph.constant(1, int32, indices.shape), _along(lines, dim, indices), [dim], SUM)
    counts = graph.view(counts, x.shape, counts.strides[: x.rank], 0)
    return graph.map(_mean, x.dtype.computed_as, call.tracer.target(call.meta_args[0]), counts)


@lowers(aten.flip)
def _flip(call: Call, x: Node, dims: Sequence[int]) -> Node:
    flipped = {dim % x.rank for dim in dims} if x.rank else ()

    def source(index: Index) -> list[Affine]:
        return [at * -1 + (x.shape[dim] - 1) if dim in flipped else at for dim, at in enumerate(index)]

    return call.graph.reindex(x, x.shape, source)


@lowers(aten.cat.default)
def _cat(call: Call, parts: Sequence[Node], dim: int = 0) -> Node:
    result, start = call.empty(call.result), 0
    storage, dim = call.graph.realize(result).storage, dim % result.rank
    for part in (part for part in parts if part.size):
        target = call.graph.placed(storage, part.shape, result.strides, start * result.strides[dim])
        call.graph.write(target, part, overwrites=False)
        start += part.shape[dim]
    return result

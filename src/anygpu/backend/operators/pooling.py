"""Pooling, as reductions over a view of windows. Gradients gather from the windows that cover each element."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anygpu.backend.library import aten
from anygpu.backend.operators.indexing import checked_index
from anygpu.backend.operators.table import Call, lowers, require
from anygpu.compiler.combines import MAXIMUM, MINIMUM, SUM
from anygpu.compiler.expressions import (
    Apply,
    Constant,
    Expr,
    baked,
    both,
    cast,
    computed_index,
    masked,
    position_of,
    within,
)
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index, Shape, dense_strides, dot
from anygpu.families.scatter.build import scatter
from anygpu.lang.dtypes import DType, bool_, int32, int64
from anygpu.lang.values import Value, maximum, minimum, where
from anygpu.lang.view import is_below

#: On GPUs, windows of up to this many taps are unrolled, and their shape is then part of the program.
_MOST_UNROLLED_TAPS = 9


def _clipped_length(start: Value, stop: Value, low: Value, high: Value) -> Value:
    return minimum(stop, high) - maximum(start, low)


def _quotient(dividend: Value, divisor: int) -> Value:
    """Divides by a number that is baked into the program: dividing by a parameter is many times slower."""
    return dividend // divisor


class _Sliding(NamedTuple):
    """Windows along one dimension of `size` elements."""

    size: int
    length: int
    stride: int
    padding: int
    dilation: int = 1
    counts_padding: bool = False

    def start(self, window: Affine) -> Affine:
        return window * self.stride - self.padding

    @property
    def reach(self) -> int:
        return (self.length - 1) * self.dilation + 1

    def element_count(self, window: Affine) -> Affine:
        margin, start = self.padding * self.counts_padding, self.start(window)
        return computed_index(_clipped_length, start, start + self.length, -margin, self.size + margin)

    @property
    def most_covering(self) -> int:
        return (self.length - 1) * self.dilation // self.stride + 1

    def last_covering(self, place: Affine) -> Affine:
        padded = place + self.padding
        return padded if self.stride == 1 else computed_index(baked(_quotient, divisor=self.stride), padded)


def _sliding(
    call: Call, x: Node, length: Any, stride: Any, padding: Any, dilation: Any, counts_padding: bool = False
) -> list[_Sliding]:
    rank = 3 if "3d" in call.op.name() else 2
    require(x.dtype is not bool_)
    listed = [[entry] if isinstance(entry, int) else entry for entry in (length, stride or length, padding, dilation)]
    settings = zip(x.shape[-rank:], *(list(entry) * (rank // len(entry)) for entry in listed), strict=True)
    return [_Sliding(*entries, counts_padding) for entries in settings]  # type: ignore[call-arg]


def _windows(
    x: Node,
    shape: Sequence[int],
    axes: Sequence[_Sliding],
    element: Callable[[Index, Index, Expr | None], Expr],
    dtype: Any,
) -> tuple[Node, range]:
    """A node with a dimension more for each axis's taps. `element` gets the window, the place, and if that exists."""
    rank = len(axes)

    def compute(index: Index) -> Expr:
        window, taps = index[:-rank], index[-rank:]
        places = [
            axis.start(at) + tap * axis.dilation for axis, at, tap in zip(axes, window[-rank:], taps, strict=True)
        ]
        exists = functools.reduce(both, (within(place, axis.size) for axis, place in zip(axes, places, strict=True)))
        return element(window, (*window[:-rank], *places), exists)

    x.graph.realize(x)
    node = Node(x.graph, (*shape, *(axis.length for axis in axes)), dtype, compute, [x])
    node.strides = (*dense_strides(shape, x.strides), *[0] * rank)
    return node, range(len(shape), node.rank)


def _is_unrolled(node: Node, taps: range) -> bool:
    """As a reduction, each small window would pay for a team, and for dividing its way from tap to tap."""
    count = math.prod(node.shape[dim] for dim in taps)
    return node.graph.capabilities.parallel_groups and count <= _MOST_UNROLLED_TAPS


def _each_tap(node: Node, index: Index) -> list[Expr]:
    """A window's elements, in order."""
    taps = itertools.product(*map(range, node.shape[len(index) :]))
    return [node.at((*index, *(Affine(constant=at) for at in tap))) for tap in taps]


def _stored(windows: Node, taps: range, dtype: DType, compute: Callable[[Index], Expr]) -> Node:
    """A result for each window, in memory."""
    shape, strides = windows.shape[: taps.start], windows.strides[: taps.start]
    return windows.graph.copy(Node(windows.graph, shape, dtype, compute, [windows], cost=1, like=strides))


def _window_sums(windows: Node, taps: range) -> Node:
    if not _is_unrolled(windows, taps):
        return windows.graph.reduce(SUM, windows, taps, keepdim=False)
    dtype = windows.dtype.computed_as

    def total(index: Index) -> Expr:
        terms = (cast(each, dtype) for each in _each_tap(windows, index))
        return functools.reduce(functools.partial(Apply, SUM.function, dtype), terms)

    return _stored(windows, taps, dtype, total)


def _replaces(x: Value, later: Value) -> Value:
    """Going backwards through a window, this finds what the CPU picks: the first of the largest, or the last NaN."""
    return ~(x < later) & later.equals(later)


def _largest_unrolled(x: Node, shape: Sequence[int], axes: Sequence[_Sliding], plane: Shape) -> tuple[Node, Node]:
    """Each window's maximum and its place, from one look at each element."""
    dtype, rank = x.dtype.computed_as, len(axes)
    # Fusion shares the work of both results only if they use the very same constants.
    lowest, nowhere, always = Constant(x.dtype.lowest, dtype), Constant(0, int32), Constant(True, bool_)
    values, taps = _windows(x, shape, axes, lambda _, at, exists: cast(x.at(at, exists), dtype), dtype)
    places = _windows(x, shape, axes, lambda _, at, __: cast(position_of(dot(at[-rank:], plane)), int32), int32)[0]
    present = _windows(x, shape, axes, lambda _, __, exists: exists or always, bool_)[0]

    def picked(index: Index) -> tuple[Expr, Expr]:
        largest: Expr = lowest
        chosen: Expr = nowhere
        window = zip(*(_each_tap(each, index) for each in (values, places, present)), strict=True)
        for value, place, exists in reversed(list(window)):
            wins = both(Apply(_replaces, bool_, value, largest), None if exists is always else exists)
            assert wins is not None
            largest, chosen = Apply(where, dtype, wins, value, largest), Apply(where, int32, wins, place, chosen)
        return largest, chosen

    return (
        _stored(values, taps, x.dtype, lambda index: cast(picked(index)[0], x.dtype)),
        _stored(values, taps, int64, lambda index: cast(picked(index)[1], int64)),
    )


def _rank_in_window(x: Value, largest: Value, place: Value) -> Value:
    """A rank that is least for the element that the CPU picks: the first of the largest, or the last NaN."""
    return where(x.differs(x), ~place, where(x.equals(largest), place, place.dtype.highest))


def _place_of_rank(rank: Value) -> Value:
    return where(rank < 0, ~rank, rank)


@lowers(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(
    call: Call, x: Node, length: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[Node, Node]:
    graph, shape, axes = call.graph, call.result[0].shape, _sliding(call, x, length, stride, padding, dilation)
    plane = dense_strides(x.shape[-len(axes) :])
    require(plane[0] * axes[0].size < int32.highest)
    values, taps = _windows(
        x, shape, axes, lambda _, at, exists: masked(x.at(at, exists), exists, x.dtype.lowest), x.dtype
    )
    if _is_unrolled(values, taps):
        return _largest_unrolled(x, shape, axes, plane)
    largest = graph.reduce(MAXIMUM, values, taps, keepdim=False)

    def rank(window: Index, at: Index, exists: Expr | None) -> Expr:
        place = cast(position_of(dot(at[-len(axes) :], plane)), int32)
        return masked(Apply(_rank_in_window, int32, x.at(at, exists), largest.at(window), place), exists, int32.highest)

    ranks = graph.reduce(MINIMUM, _windows(x, shape, axes, rank, int32)[0], taps, keepdim=False)
    return largest, graph.map(_place_of_rank, int32, ranks)


def _divided(value: Expr, axes: Sequence[_Sliding], window: Index, divisor: int | None) -> Expr:
    dtype = value.dtype.computed_as
    counts = [position_of(axis.element_count(at)) for axis, at in zip(axes, window[-len(axes) :], strict=True)]
    product = functools.partial(Apply, operator.mul, int64)
    count = Constant(divisor, dtype) if divisor else functools.reduce(product, counts)
    return Apply(operator.truediv, dtype, cast(value, dtype), cast(count, dtype))


@lowers(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _average_pool(
    call: Call,
    x: Node,
    length: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    require(x.dtype.is_float and divisor != 0)
    axes = _sliding(call, x, length, stride, padding, 1, counts_padding)
    values, taps = _windows(x, call.shape, axes, lambda _, at, exists: masked(x.at(at, exists), exists, 0), x.dtype)
    sums = _window_sums(values, taps)
    return Node(
        call.graph, call.shape, sums.dtype, lambda index: _divided(sums.at(index), axes, index, divisor), [sums]
    )


def _gathered(
    gradient: Node, x: Node, axes: Sequence[_Sliding], share: Callable[[Index, Index, Expr | None], Expr]
) -> Node:
    """For each element of `x`, the sum of `share(place, window, covers)` over the windows that may cover it."""
    rank = len(axes)

    def compute(index: Index) -> Expr:
        place, covers, window = index[:-rank], None, list(index[: -2 * rank])
        for axis, at, back, count in zip(axes, place[-rank:], index[-rank:], gradient.shape[-rank:], strict=True):
            window.append(axis.last_covering(at) - back)
            inside = Apply(is_below, bool_, position_of(at - axis.start(window[-1])), position_of(axis.reach))
            covers = both(covers, both(within(window[-1], count), inside))
        return masked(cast(share(place, tuple(window), covers), x.dtype.computed_as), covers, 0)

    x.graph.realize(gradient)
    shares = Node(x.graph, (*x.shape, *(axis.most_covering for axis in axes)), x.dtype.computed_as, compute, [gradient])
    shares.strides = (*x.strides, *[0] * rank)
    return _window_sums(shares, range(x.rank, shares.rank))


def _scattered_back(call: Call, gradient: Node, chosen: Node, rank: int) -> Node:
    """Adds each window's gradient to its chosen element. On a CPU that costs less than a search for each element."""
    graph, outer, size = call.graph, call.shape[:-rank], math.prod(call.shape[-rank:])
    strides = dense_strides((*outer, size), (*call.result.stride()[:-rank], call.result.stride(-1)))
    planes = graph.empty((*outer, size), call.dtype, strides)
    graph.write(planes, graph.constant(0, call.dtype), overwrites=False)

    def destination(index: Index) -> tuple[Index, Expr | None]:
        place, in_range = checked_index(chosen, index, size, wraps=False)
        return (*index[:-rank], place), in_range

    scatter(planes, gradient, destination, range(len(outer), gradient.rank), SUM, widens=False)
    within_plane = [step * strides[-1] for step in dense_strides(call.shape[-rank:])]
    return graph.view(planes, call.shape, (*strides[:-1], *within_plane), 0)


def _if_chosen(gradient: Value, chosen: Value, place: Value) -> Value:
    return where(chosen.equals(place), gradient, 0)


@lowers(aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
def _max_pool_backward(call: Call, gradient: Node, x: Node, *settings: Any) -> Node:
    length, stride, padding, dilation, _, chosen = settings
    axes = _sliding(call, x, length, stride, padding, dilation)
    if not call.graph.capabilities.parallel_groups:
        return _scattered_back(call, gradient, chosen, len(axes))
    plane = dense_strides(x.shape[-len(axes) :])

    def share(place: Index, window: Index, covers: Expr | None) -> Expr:
        number = cast(position_of(dot(place[-len(axes) :], plane)), int64)
        return Apply(_if_chosen, gradient.dtype, gradient.at(window, covers), chosen.at(window, covers), number)

    return _gathered(gradient, x, axes, share)


@lowers(aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
def _average_pool_backward(call: Call, gradient: Node, x: Node, *settings: Any) -> Node:
    length, stride, padding, _, counts_padding, divisor = settings
    axes = _sliding(call, x, length, stride, padding, 1, counts_padding)
    return _gathered(
        gradient, x, axes, lambda _, window, covers: _divided(gradient.at(window, covers), axes, window, divisor)
    )

"""Reductions and running totals. Norms, softmax and losses come from PyTorch's decompositions of these."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from anygpu.backend.library import aten
from anygpu.backend.operators.creation import prims
from anygpu.backend.operators.one_hot_sums import one_hot_sum
from anygpu.backend.operators.table import Call, lowers, require
from anygpu.compiler.combines import MAXIMUM, MINIMUM, PRODUCT, SUM
from anygpu.compiler.expressions import Combine
from anygpu.compiler.graph import Node
from anygpu.compiler.index import dense_strides
from anygpu.compiler.loop_settings import is_large
from anygpu.compiler.moments import average, divided, moments
from anygpu.families.scan.build import scan
from anygpu.lang.dtypes import bool_, int32, int64
from anygpu.lang.values import Value, where

Dims = Sequence[int] | int | None


def _dims(x: Node, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim
    return sorted({each % x.rank for each in listed}) if listed and x.rank else list(range(x.rank))


def _count(x: Node, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _total(combine: Combine, call: Call, x: Node, dim: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    x, dims = call.node(x, call.dtype), _dims(x, dim)
    may_skip_the_loop = combine is SUM and len(dims) == 1 and is_large(x.size, call.graph.capabilities)
    if may_skip_the_loop and (total := one_hot_sum(x, dims[0])):
        return _dropped(total, dims, keepdim)
    return call.graph.reduce(combine, x, dims, keepdim=keepdim)


def _extreme(combine: Combine, call: Call, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    require(_count(x, _dims(x, dim)))
    return _total(combine, call, x, dim, keepdim)


def _truth(combine: Combine, call: Call, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    dims = [] if dim == [] else _dims(x, dim)
    return call.graph.reduce(combine, call.node(x, bool_), dims, keepdim=keepdim)


lowers(aten.sum)(functools.partial(_total, SUM))
lowers(aten.prod)(functools.partial(_total, PRODUCT))
lowers(aten.amax, aten.max.default)(functools.partial(_extreme, MAXIMUM))
lowers(aten.amin, aten.min.default)(functools.partial(_extreme, MINIMUM))
lowers(aten.any)(functools.partial(_truth, MAXIMUM))
lowers(aten.all)(functools.partial(_truth, MINIMUM))


@lowers(prims.sum, prims.prod, prims.amax, prims.amin)
def _primitive(call: Call, x: Node, dims: Sequence[int] | None, output_dtype: Any = None) -> Node:
    """A reduction of `prims`, which unlike ATen's reduces nothing over an empty list."""
    combine = {"sum": SUM, "prod": PRODUCT, "amax": MAXIMUM, "amin": MINIMUM}[call.op.overloadpacket.__name__]
    return call.graph.reduce(combine, x, [] if dims == [] else _dims(x, dims), keepdim=False)


@lowers(aten.mean)
def _mean(call: Call, x: Node, dim: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    require(call.dtype.is_float)
    return average(call.node(x, call.dtype), _dims(x, dim), keepdim=keepdim)


def _dropped(node: Node, dims: Sequence[int], keepdim: bool) -> Node:
    """A result that kept its reduced dimensions, without them unless `keepdim`."""
    kept = [dim for dim in range(node.rank) if keepdim or dim not in dims]
    return node.graph.view(node, tuple(node.shape[dim] for dim in kept), tuple(node.strides[dim] for dim in kept), 0)


@lowers(aten.var_mean.correction)
def _var_mean(
    call: Call, x: Node, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> tuple[Node, Node]:
    require(x.dtype.is_float)
    dims = _dims(x, dim)
    mean, spread = moments(x, dims)
    variance = divided(
        _dropped(spread, dims, keepdim), max(_count(x, dims) - (1 if correction is None else correction), 0)
    )
    return variance, _dropped(mean, dims, keepdim)


@lowers(aten.var.correction)
def _var(call: Call, *args: Any, **kwargs: Any) -> Node:
    return _var_mean(call, *args, **kwargs)[0]


def _place_if_extreme(x: Value, extreme: Value, place: Value) -> Value:
    return where(x.equals(extreme) | x.differs(x), place, place.dtype.highest)


def _extreme_and_place(
    combine: Combine, call: Call, x: Node, dim: Dims = None, keepdim: bool = False
) -> tuple[Node, Node]:
    graph, dims = call.graph, _dims(x, dim)
    require(_count(x, dims))
    extreme = graph.reduce(combine, x, dims)
    strides = dense_strides([extent if each in dims else 1 for each, extent in enumerate(x.shape)])
    steps = tuple(stride if each in dims else 0 for each, stride in enumerate(strides))
    places = graph.element_numbers(x.shape, int32 if _count(x, dims) < int32.highest else int64, steps)
    candidates = graph.map(_place_if_extreme, places.dtype, x, extreme, places)
    return _dropped(extreme, dims, keepdim), graph.reduce(MINIMUM, candidates, dims, keepdim=keepdim)


def _place(combine: Combine, call: Call, x: Node, *args: Any, **kwargs: Any) -> Node:
    require(x.dtype is not bool_)
    return _extreme_and_place(combine, call, x, *args, **kwargs)[1]


lowers(aten.max.dim)(functools.partial(_extreme_and_place, MAXIMUM))
lowers(aten.min.dim)(functools.partial(_extreme_and_place, MINIMUM))
lowers(aten.argmax)(functools.partial(_place, MAXIMUM))
lowers(aten.argmin)(functools.partial(_place, MINIMUM))


def _running(combine: Combine, call: Call, x: Node, dim: int, **_: Any) -> Node:
    x = call.node(x, call.dtype)
    return scan(combine, x, dim % x.rank) if x.rank else x


lowers(aten.cumsum)(functools.partial(_running, SUM))
lowers(aten.cumprod)(functools.partial(_running, PRODUCT))

"""Products with weights of eight or four bits, which are computed as they are loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.matmul.matrices import choices
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.compiler import combines
from anygpu.compiler.expressions import Apply, Expr, cast
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, index_of, variables
from anygpu.compiler.steps import Store
from anygpu.families.matmul.build import add_product, store
from anygpu.families.matmul.operands import Axes
from anygpu.families.matmul.packing import Factor
from anygpu.families.matmul.settings.tilings import matrix_unit
from anygpu.lang.dtypes import DType, float16, float32, int8, int32

#: Up to this many rows, a product is bound by unpacking its weights, and gains nothing from matrix units.
_FEW_ROWS = 4
#: This many products of two bytes sum to at most 2²⁴, so float32 holds every partial sum exactly.
_EXACT_DEPTH = 1024
#: Bounds the memory for the sums of stretches that one launch makes.
_MOST_PARTIAL_SUMS = 1 << 24
_GROUP_SIZES, _INNER_TILES = (32, 64, 128, 256), (2, 4, 8)


def linear_by(x: Tensor, weights: Callable[[torch.dtype], Tensor], bias: Tensor | None = None) -> Tensor:
    """For traces. `weights` expands the matrix in a dtype: float32 for a few rows, where rounding costs most."""
    if x.numel() > _FEW_ROWS * x.size(-1) or x.itemsize > 2:
        return torch.nn.functional.linear(x, weights(x.dtype), bias)
    sums = torch.nn.functional.linear(x.float(), weights(torch.float32))
    return (sums if bias is None else sums + bias).to(x.dtype)


def _exact_sums(a: Node, b: Node, start: int, stretches: int, length: int) -> Node:
    """In int32, over `stretches` parts of the depth from `start` on."""
    graph = a.graph
    part, row, column, k = order = variables((stretches, a.shape[0], b.shape[1], length))
    partial, at = (
        graph.empty([each.extent for each in order[:3]], int32),
        Affine.of(part) * length + Affine.of(k) + start,
    )
    left, right = Factor(a, (Affine.of(row), at)), Factor(b, (at, Affine.of(column)))
    finish = functools.partial(store, partial, index_of(order[:3]))
    add_product(left, right, Axes((part,), (row,), (column,), (k,)), finish, choices(graph, a.dtype)[0])
    return graph.reduce(combines.SUM, partial, [0], keepdim=False)


def _integer_meta(a: Tensor, b: Tensor) -> Tensor:
    require(a.ndim == b.ndim == 2 and a.size(1) == b.size(0))
    return a.new_empty((a.size(0), b.size(1)), dtype=torch.int32)


@lowers(aten._int_mm.default, meta=_integer_meta)
def _integer_product(call: Call, a: Node, b: Node) -> Node:
    require(a.dtype is b.dtype is int8)
    graph, (rows, depth), columns = call.graph, a.shape, b.shape[1]
    if 0 in (rows, columns, depth):
        return graph.constant(0, int32, call.shape)
    if min(rows, columns) <= _FEW_ROWS:
        result, (row, column, k) = call.empty(call.result), variables((rows, columns, depth))
        factors = cast(a.at(index_of((row, k))), int32), cast(b.at(index_of((k, column))), int32)
        finish = functools.partial(store, result, index_of((row, column)))
        graph.reduce_over(combines.SUM, Apply(combines.multiply, int32, *factors), (row, column), (k,), finish)
        return result
    dtype: DType = float16 if matrix_unit(float16, choices(graph, float16)[0]) else float32
    a, b, (whole, rest) = graph.cast(a, dtype), graph.cast(b, dtype), divmod(depth, _EXACT_DEPTH)
    most = max(_MOST_PARTIAL_SUMS // (rows * columns), 1)
    cuts = [(first * _EXACT_DEPTH, min(most, whole - first), _EXACT_DEPTH) for first in range(0, whole, most)]
    cuts += [(depth - rest, 1, rest)] * bool(rest)
    total = _exact_sums(a, b, *cuts[0])
    for cut in cuts[1:]:
        total = graph.copy(graph.map(combines.add, int32, total, _exact_sums(a, b, *cut)))
    return total


@lowers(aten._weight_int8pack_mm.default)
def _eight_bit_product(call: Call, x: Node, weights: Node, scales: Node) -> Node:
    """Each row of the weights has a scale, which multiplies its sums."""
    require(weights.dtype is int8 and x.dtype.is_float and scales.dtype.is_float)
    require(weights.shape[1] == x.shape[1] and scales.shape == weights.shape[:1])
    result, (row, column, k) = call.empty(call.result), variables((*call.shape, x.shape[1]))

    def finish(sums: Expr) -> Store:
        scale = cast(scales.at(index_of([column])), sums.dtype)
        return store(result, index_of((row, column)), Apply(combines.multiply, sums.dtype, sums, scale))

    left, right = Factor(x, index_of((row, k))), Factor(call.graph.cast(weights, x.dtype), index_of((column, k)))
    add_product(left, right, Axes((), (row,), (column,), (k,)), finish, *choices(call.graph, x.dtype))
    return result


@decomposes(aten._convert_weight_to_int4pack.default)
def _pack_four_bits(pairs: Tensor, inner_tiles: int) -> Tensor:
    """From two codes to a byte, the first in the high half, to the layout of NVIDIA's cards: checkpoints hold that.

    A word has eight codes of one row. Four words interleave over 32 columns, two columns at a time, and each holds its
    even columns in its low half.
    """
    require(pairs.ndim == 2 and pairs.dtype == torch.uint8 and inner_tiles in _INNER_TILES)
    pairs = torch.nn.functional.pad(pairs, (0, -pairs.size(1) % (8 * inner_tiles), 0, -pairs.size(0) % 8))
    tiles = pairs.size(0) // 8, pairs.size(1) // (8 * inner_tiles)
    pairs = pairs.reshape(tiles[0], 8, tiles[1], inner_tiles // 2, 4, 4).permute(4, 0, 2, 1, 5, 3).int()
    parts = ((each >> 4 | (each & 15) << 16) << 4 * place for place, each in enumerate(pairs))
    return functools.reduce(torch.bitwise_or, parts).contiguous().view(*tiles, 32, inner_tiles // 2)


@decomposes(aten._weight_int4pack_mm.default)
def _four_bit_product(x: Tensor, words: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    require(x.ndim == 2 and x.is_floating_point() and words.ndim == 4 and words.dtype == torch.int32)
    (row_tiles, tiles, lanes, inner), depth = words.shape, x.size(1)
    require(lanes == 32 and 2 * inner in _INNER_TILES and tiles * inner * 32 == depth and group_size in _GROUP_SIZES)
    require(depth % group_size == 0 and scales_and_zeros.shape == (depth // group_size, 8 * row_tiles, 2))

    def weights(dtype: torch.dtype) -> Tensor:
        pairs = words.contiguous().view(torch.uint8).view(row_tiles, tiles, 8, 4, inner, 2, 2)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).permute(0, 2, 1, 4, 6, 7, 3, 5)
        scales, zeros = scales_and_zeros.float().permute(2, 1, 0).unsqueeze(3)
        grouped = (codes.reshape(8 * row_tiles, -1, group_size).float() - 8) * scales + zeros
        return grouped.to(dtype).reshape(8 * row_tiles, depth)

    return linear_by(x, weights)

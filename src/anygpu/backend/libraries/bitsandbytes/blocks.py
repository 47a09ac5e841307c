"""Tensors as codes: places in a table of values from -1 to 1, with one scale for each block of neighbours."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from anygpu.backend.fusing import fused
from anygpu.backend.operators.own_operators import primitive, stored
from anygpu.backend.operators.table import Call
from anygpu.compiler.expressions import Apply, Expr, Position, cast
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.index import Affine, Index
from anygpu.lang.dtypes import int64
from anygpu.lang.values import Value

#: What a block of zeros is divided by.
_LEAST_SCALE = torch.finfo(torch.float32).tiny


def _is_above(x: Value, entry: Value) -> Value:
    return (x > entry).to(int64)


def _is_nearer_second(x: Value, first: Value, second: Value) -> Value:
    return (x > (first + second) * 0.5).to(int64)


def _lower_nearest(call: Call, x: Node, table: Node) -> Node:
    call.graph.realize(table)

    def element(index: Index) -> Expr:
        value, place, intervals = x.at(index), Affine(), table.size - 1
        while half := intervals // 2:
            place += Affine.of(Apply(_is_above, int64, value, table.at([place + half]))) * half
            intervals -= half
        place += Affine.of(Apply(_is_nearer_second, int64, value, table.at([place]), table.at([place + 1])))
        return cast(Position(place), call.dtype)

    return Node(call.graph, x.shape, call.dtype, element, [x, table], cost=EXPENSIVE * table.size.bit_length())


@primitive(_lower_nearest)
def _nearest(x: Tensor, table: Tensor) -> Tensor:
    """The place of the nearest entry in a sorted table. Unlike `bucketize`, it keeps its input out of memory."""
    if table.ndim != 1 or not 2 <= table.size(0) <= 256 or table.dtype != x.dtype:
        raise ValueError(f"a code must have from 2 to 256 values of {x.dtype}, not {[*table.shape]} of {table.dtype}")
    return torch.empty_like(x, dtype=torch.uint8)


@torch.library.impl(_nearest.name(), "cpu")
def _nearest_on_cpu(x: Tensor, table: Tensor) -> Tensor:
    return torch.bucketize(x, (table[:-1] + table[1:]) / 2).to(torch.uint8)


def in_blocks(x: Tensor, size: int) -> Tensor:
    """A row for each block. Zeros fill the last."""
    flat, missing = x.reshape(-1), -x.numel() % size
    return (torch.nn.functional.pad(flat, (0, missing)) if missing else flat).view(-1, size)


def from_blocks(blocks: Tensor, shape: list[int] | torch.Size) -> Tensor:
    count = math.prod(shape)
    return (blocks if count == blocks.numel() else blocks.reshape(-1)[:count]).reshape(shape)


def encoded(blocks: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of blocks in float32, and their scales."""
    scales = stored(blocks.abs().amax(1, keepdim=True))
    return _nearest(blocks * scales.clamp_min(_LEAST_SCALE).reciprocal(), table), scales.view(-1)


def decoded(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """From codes in blocks, to blocks in float32."""
    return table[codes.int()] * scales.view(-1, 1)


def quantize_blocks(x: Tensor, table: Tensor, size: int) -> tuple[Tensor, Tensor]:
    codes, scales = encoded(in_blocks(x, size).float(), table)
    return from_blocks(codes, x.shape), scales


def dequantize_blocks(codes: Tensor, scales: Tensor, table: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return from_blocks(decoded(in_blocks(codes, size), scales, table).to(dtype), codes.shape)


quantize, dequantize = fused(quantize_blocks), fused(dequantize_blocks)

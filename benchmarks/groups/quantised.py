"""Layers with weights in nf4, with double quantisation, beside the same layers in bfloat16. Named rows x n x k.

PyTorch has no such operator, so a peer multiplies by the expanded weights in both rows. Its CPU takes float32,
since some of its products in bfloat16 are hundreds of times slower.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from anygpu.backend.libraries.bitsandbytes import four_bits
from benchmarks.groups.matmul import product_error
from benchmarks.inputs import normal
from benchmarks.row import Case, Row

_BLOCK, _NESTED_BLOCK = 64, 256


@functools.lru_cache(1)
def _weights(n: int, k: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Random codes and their scales; and the matrix that those mean."""
    generator, blocks = torch.Generator().manual_seed(0), n * k // _BLOCK
    packed, codes = (
        torch.randint(256, (size,), generator=generator, dtype=torch.uint8) for size in (n * k // 2, blocks)
    )
    table, scale_table, offset = normal(16), normal(256, seed=1), torch.tensor(0.5)
    outer = normal(blocks // _NESTED_BLOCK, seed=2)
    scales = scale_table[codes.long()] * outer.repeat_interleave(_NESTED_BLOCK) + offset
    pairs = torch.cartesian_prod(table, table)[packed.int()]
    return [packed, outer, table, codes, scale_table, offset], (pairs.view(-1, _BLOCK) * scales[:, None]).view(n, k)


def row(rows: int, n: int, k: int, *, is_packed: bool, is_backward: bool = False) -> Row:
    def prepare(device: torch.device) -> Case:
        (parts, matrix), given = _weights(n, k), normal(rows, n if is_backward else k, dtype=torch.bfloat16)
        x, matrix = given.to(device), matrix if is_backward else matrix.T
        run: Any
        if is_packed and device.type == "anygpu":
            packed, outer, table, *nested = (each.to(device) for each in parts)
            if is_backward:
                arguments = packed, [n, k], _BLOCK, table, x.dtype, outer, *nested
                run = functools.partial(four_bits._linear_4bit_backward, x, *arguments)
            else:
                run = functools.partial(four_bits._linear_4bit, x, packed, [n, k], outer, _BLOCK, table, None, *nested)
        else:
            dtype = torch.float32 if device.type == "cpu" else x.dtype
            run = functools.partial(torch.mm, x.to(dtype), matrix.to(dtype).to(device))
        return Case(run, functools.partial(product_error, given, matrix))

    name = f"{'nf4' if is_packed else 'bfloat16'} {rows}x{n}x{k}{' backward' * is_backward}"
    return Row(name, prepare, "us" if rows <= 16 else "TFLOP/s", work=2 * rows * n * k, tolerance=6e-3)


def rows(large: bool) -> Iterator[Row]:
    # Even in four bits, the layer for decoding is larger than the last cache.
    decoding, layer = ((28672, 8192), (14336, 4096)) if large else ((16384, 8192), (2048, 2048))
    cases = [(count, *decoding, False) for count in ((1, 4, 16) if large else (1, 4))]
    cases += [(count, *layer, False) for count in ((128, 512, 4096) if large else (128, 512))]
    for count, n, k, is_backward in (*cases, (4096 if large else 512, *layer, True)):
        for is_packed in (False, True):
            yield row(count, n, k, is_packed=is_packed, is_backward=is_backward)

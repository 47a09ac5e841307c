"""Plain twins of NVIDIA's instructions, from the formulas of the PTX ISA and not from our layouts.

Lanes meet through local memory, so the whole workgroup must reach each twin together.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id
from anygpu.lang.dtypes import DType, float32, float64, uint16, uint32
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.values import Value, decode_half, let, literal, vector


def _warp_scratch(name: str, dtype: DType, length: int) -> Pointer:
    return scratch(name, dtype, length * group_size() // 32) + thread_id() // 32 * length


def ldmatrix(row: Pointer, transposed: bool) -> list[Value]:
    """Lanes 8i to 8i + 7 name the rows of matrix i; lane l receives elements 2 (l % 4) and the next of row l / 4."""
    lane = thread_id() % 32
    rows = _warp_scratch("rows", uint16, 32 * 8)
    rows.store(lane * 8, row.load(0, 8, aligned=True), aligned=True)
    barrier()
    words = []
    for matrix in range(4):
        cells = [(lane // 4, lane % 4 * 2 + half) for half in range(2)]
        pair = [rows[matrix * 64 + (j * 8 + i if transposed else i * 8 + j)] for i, j in cells]
        words.append(vector(pair).view(uint32))
    barrier()
    return words


def mma_m16n8k16(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """Products are exact, and their sum is cut off toward zero, as the hardware's is."""
    group, member = thread_id() % 32 // 4, thread_id() % 4
    matrix_a, matrix_b = _warp_scratch("matrix_a", float32, 16 * 16), _warp_scratch("matrix_b", float32, 16 * 8)
    for i in range(8):
        row = group if i < 2 or 4 <= i < 6 else group + 8
        column = member * 2 + (i & 1) + (8 if i >= 4 else 0)
        matrix_a[row * 16 + column] = decode_half(a[i // 2].view(uint16)[i % 2], dtype)
    for i in range(4):
        row = member * 2 + (i & 1) + (8 if i >= 2 else 0)
        matrix_b[row * 8 + group] = decode_half(b[i // 2].view(uint16)[i % 2], dtype)
    barrier()
    for i in range(4):
        row, column = group if i < 2 else group + 8, member * 2 + (i & 1)
        total = Variable(literal(0, float64))
        for k in loop(0, 16):
            total.set(total.get() + matrix_a[row * 16 + k].to(float64) * matrix_b[k * 8 + column].to(float64))
        c[i].set(let(float32, 1, "call", total.get() + c[i].get().to(float64), detail="convert_float_rtz"))
    barrier()

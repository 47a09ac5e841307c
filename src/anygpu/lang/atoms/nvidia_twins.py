"""Plain twins of NVIDIA's instructions, from the formulas of the PTX ISA and not from our layouts."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.atoms.twins import multiply, team_scratch
from anygpu.lang.control import Variable, barrier, thread_id
from anygpu.lang.dtypes import DType, float16, float32, uint16, uint32
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, call, vector, where

#: TF32 is a float32 whose last 13 bits are ignored.
_TF32_BITS = 0xFFFFE000


def ldmatrix(row: Pointer, transposed: bool, count: int = 4) -> list[Value]:
    """Lanes 8i to 8i + 7 name the rows of matrix i; lane l receives elements 2 (l % 4) and the next of row l / 4."""
    lane = thread_id() % 32
    rows = team_scratch("rows", uint16, 32, 32 * 8)
    rows.store(lane * 8, row.view(uint16).load(0, 8, aligned=True), aligned=True)
    barrier()
    words = []
    for matrix in range(count):
        cells = [(lane // 4, lane % 4 * 2 + half) for half in range(2)]
        pair = [rows[matrix * 64 + (j * 8 + i if transposed else i * 8 + j)] for i, j in cells]
        words.append(vector(pair).view(uint32))
    barrier()
    return words


def _sums_16x8(lane: Value, i: int) -> tuple[Int, Int]:
    return lane // 4 + (0 if i < 2 else 8), lane % 4 * 2 + (i & 1)


def mma_m16n8(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """m16n8k16, and m16n8k8, whose formulas are those of the other's first half."""

    def in_a(lane: Value, i: int) -> tuple[Int, Int]:
        return lane // 4 + (0 if i < 2 or 4 <= i < 6 else 8), lane % 4 * 2 + (i & 1) + (8 if i >= 4 else 0)

    def in_b(lane: Value, i: int) -> tuple[Int, Int]:
        return lane // 4, lane % 4 * 2 + (i & 1) + (8 if i >= 2 else 0)

    multiply(dtype, a, b, c, lanes=32, depth=8 * len(b), formulas=(in_a, in_b, _sums_16x8))


def round_to_tf32(number: Value) -> Value:
    """`cvt.rna`: to nearest, ties away from zero."""
    bits = number.view(uint32)
    return where(call("fabs", number) < float("inf"), (bits + 0x1000) & _TF32_BITS, bits)


def mma_tf32(a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    def in_a(lane: Value, i: int) -> tuple[Int, Int]:
        return lane // 4 + (0 if i in (0, 2) else 8), lane % 4 + (0 if i in (0, 1) else 4)

    def in_b(lane: Value, i: int) -> tuple[Int, Int]:
        return lane // 4, lane % 4 + (0 if i == 0 else 4)

    a, b = ([(word.view(uint32) & _TF32_BITS).view(float32) for word in words] for words in (a, b))
    multiply(float32, a, b, c, lanes=32, depth=8, formulas=(in_a, in_b, _sums_16x8))


def mma_m8n8k4(a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """Four separate products. Number p belongs to lanes 4p to 4p + 3 and those 16 above, and has lines 8p on."""

    def first_line(lane: Value) -> Value:
        return lane % 16 // 4 * 8

    def in_operand(lane: Value, i: int) -> tuple[Int, Int]:
        return first_line(lane) + lane % 4 + where(lane < 16, 0, 4), i

    def in_sums(lane: Value, i: int) -> tuple[Int, Int]:
        row, column = (lane & 1) + (i & 2) + where(lane < 16, 0, 4), (lane & 2) + (i & 4) + (i & 1)
        return first_line(lane) + row, first_line(lane) + column

    multiply(float16, a, b, c, lanes=32, depth=4, formulas=(in_operand, in_operand, in_sums))

"""Plain twins of AMD's instructions, from its matrix instruction calculator's formulas and not from our layouts."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.atoms.twins import multiply
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Int, Value


def wmma_rdna3(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """Each half of the wave multiplies its own copy of the operands, so copies that differ give a wrong answer."""

    def in_operand(lane: Value, i: int) -> tuple[Int, Int]:
        return lane, i

    def in_sums(lane: Value, i: int) -> tuple[Int, Int]:
        half = lane // 16
        return 16 * half + 2 * i + half, lane

    multiply(dtype, a, b, c, lanes=32, depth=16, formulas=(in_operand, in_operand, in_sums))


def wmma_rdna4(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    def in_operand(lane: Value, i: int) -> tuple[Int, Int]:
        return lane % 16, 8 * (i // 4) + 4 * (lane // 16) + i % 4

    def in_sums(lane: Value, i: int) -> tuple[Int, Int]:
        return 8 * (lane // 16) + i, lane % 16

    multiply(dtype, a, b, c, lanes=32, depth=16, formulas=(in_operand, in_operand, in_sums))


def mfma(dtype: DType, depth: int, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """In float32 the instruction is made of ordinary fused multiply-adds, which round to nearest."""

    def in_operand(lane: Value, i: int) -> tuple[Int, Int]:
        return lane % 16, depth // 4 * (lane // 16) + i

    def in_sums(lane: Value, i: int) -> tuple[Int, Int]:
        return 4 * (lane // 16) + i, lane % 16

    formulas = in_operand, in_operand, in_sums
    multiply(dtype, a, b, c, lanes=64, depth=depth, formulas=formulas, truncates=dtype.is_half)

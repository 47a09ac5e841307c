"""The plain twin of Intel's instruction, from the text of its OpenCL extension and not from our layouts."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.atoms.twins import multiply
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Int, Value


def dpas(dtype: DType, lanes: int, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """Each lane contributes an equal part of every row of a, and one column of b and of the sums."""
    part = 16 // lanes

    def in_a(lane: Value, i: int) -> tuple[Int, Int]:
        return i // part, lane * part + i % part

    def in_b(lane: Value, i: int) -> tuple[Int, Int]:
        return lane, i

    def in_sums(lane: Value, i: int) -> tuple[Int, Int]:
        return i, lane

    multiply(dtype, a, b, c, lanes=lanes, depth=16, formulas=(in_a, in_b, in_sums))

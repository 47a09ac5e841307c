"""Matrices that a team of lanes holds together, in a layout that only the driver knows.

These are Vulkan's cooperative matrices and Metal's `simdgroup_matrix`. Rows and columns are reached only through a tile
in local memory, whose corner and pitch must be multiples of 16 bytes. All lanes of a team must reach each operation
together, with the same tile.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from anygpu.lang import ir
from anygpu.lang.dtypes import DType, float32
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value, as_value, vector


class FragmentType(NamedTuple):
    """A part of sums += a · bᵀ. As in a `Tile`, the columns of both operands are the summed axis."""

    role: Literal["a", "b", "sums"]
    dtype: DType
    rows: int
    columns: int
    lanes: int

    @property
    def share(self) -> int:
        """How many elements each lane holds of a fragment of sums."""
        return self.rows * self.columns // self.lanes


def _record(
    action: ir.TeamAction, *operands: ir.Symbol, result: ir.Symbol | None = None, detail: object = None
) -> None:
    defined = () if result is None else (result,)
    ir.current_trace().emit(ir.Cooperation(action, operands, result, detail), operands, defined)


class Fragment(ir.Symbol):
    """It changes in place, as a `Variable` does. Sums start as zeros, unless they are loaded from a tile."""

    def __init__(self, kind: FragmentType, tile: Tile | None = None) -> None:
        super().__init__(kind.dtype, name=kind.role)
        self.kind = kind
        if tile:
            _record("load", tile.pointer, result=self, detail=tile)
        else:
            _record("zeros", result=self)

    def add_product(self, a: Fragment, b: Fragment, *, afresh: bool = False) -> None:
        _record("multiply", self, a, b, detail=afresh)

    def store(self, tile: Tile) -> None:
        _record("store", tile.pointer, self, detail=tile)

    def get(self) -> Value:
        """This lane's share of the sums. Their places are unknown, but the same in all fragments of a type."""
        elements = [Value(float32) for _ in range(self.kind.share)]
        for number, element in enumerate(elements):
            _record("get", self, as_value(number), result=element)
        return vector(elements)

    def set(self, share: Value) -> None:
        for number in range(self.kind.share):
            _record("set", self, as_value(number), share[number])

    @staticmethod
    def meet() -> None:
        """Wait for the team, and order its accesses to local memory."""
        _record("meet")

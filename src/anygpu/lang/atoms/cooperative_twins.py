"""The plain twin of a cooperative matrix.

Each lane holds a part of one row of the sums. It shuffles the rows, so that no kernel can come to rely on its layout.
"""

from __future__ import annotations

from anygpu.lang.control import Variable, barrier, loop, thread_id
from anygpu.lang.dtypes import float32, float64
from anygpu.lang.fragments import FragmentType
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, call_as, decode_half, literal, vector


class TwinFragment:
    """The second operand stays in its tile, which must not change until it has been multiplied."""

    def __init__(self, kind: FragmentType, tile: Tile | None = None) -> None:
        self.kind, self._tile = kind, tile
        if kind.role == "a":
            self._held = Variable(self._read([(self._row, k) for k in range(kind.columns)]), "a")
        elif kind.role == "sums":
            self._held = Variable(self._read(self._places()) if tile else literal(0, float32, kind.share), "sums")

    @property
    def _row(self) -> Value:
        return (5 * thread_id() + 3) % self.kind.rows

    def _places(self) -> list[tuple[Int, Int]]:
        kind, row = self.kind, self._row
        first, step = thread_id() % kind.lanes // kind.rows, kind.lanes // kind.rows
        return [(row, first + number * step) for number in range(kind.share)]

    def _read(self, places: list[tuple[Int, Int]]) -> Value:
        assert self._tile
        stored = vector([self._tile.pointer[self._tile.index(*place)] for place in places])
        return decode_half(stored, self.kind.dtype) if self.kind.dtype.is_half else stored

    def add_product(self, a: TwinFragment, b: TwinFragment, *, afresh: bool = False) -> None:
        """Products are exact. In half precision, their sum is cut off toward zero."""
        depth, columns = a.kind.columns, [column for _, column in self._places()]
        line = Variable(a.get(), "line")
        totals = Variable(literal(0, float64, self.kind.share) if afresh else self.get().to(float64), "totals")
        for k in loop(0, depth, name="k", unroll=1):
            terms = line.get()[0].to(float64) * b._read([(column, k) for column in columns]).to(float64)
            totals.set(totals.get() + terms)
            line.set(line.get()[[*range(1, depth), 0]])
        self.set(
            call_as(float32, "convert_toward_zero" if a.kind.dtype.is_half else "convert_to_nearest", totals.get())
        )

    def store(self, tile: Tile) -> None:
        share = self.get()
        for number, place in enumerate(self._places()):
            tile.pointer[tile.index(*place)] = share[number]

    def get(self) -> Value:
        return self._held.get()

    def set(self, share: Value) -> None:
        self._held.set(share)

    @staticmethod
    def meet() -> None:
        """Teams do not move in step here, so the whole workgroup must come."""
        barrier()

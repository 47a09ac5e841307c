"""The stream for operands that a GPU reads only once: from global memory straight into each lane's registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu.lang.control import Variable, loop
from anygpu.lang.dtypes import DType, uint32
from anygpu.lang.values import Int, Value, decode_half, minimum
from anygpu.lang.view import Span, View, moved

#: A lane's elements of an operand, by line and then along the depth.
Elements = list[list[Value]]


class DepthShare(NamedTuple):
    """A lane's `length` elements of each slice. The `lanes` take turns, with `run` neighbours each."""

    lane: Int
    lanes: int
    length: int
    run: int

    def offset(self, element: int) -> Int:
        return self.lane * self.run + (element // self.run * self.lanes * self.run + element % self.run)


class LaneReader:
    """Reads one lane's share of `count` neighbouring lines, in vectors where the view has them.

    Elements beyond the span arrive as zeros. Lines beyond the view's end repeat its last ones, and the caller must
    discard those parts of the product. The view has no bounds, and `first_line` is a multiple of `count`.
    """

    def __init__(self, view: View, first_line: Value, count: int, share: DepthShare) -> None:
        self._view, self._count, self._share = view, count, share
        self._width = min(view.alignment, share.run if view.depth_is_fast else count)
        self._down, self._along = (1, self._width) if view.depth_is_fast else (self._width, 1)
        last = (view.outer.axis.size - 1) & -self._down
        lines = (minimum(first_line + line, last) for line in range(0, count, self._down))
        self._starts = [moved(view.origin, view.outer.offset(line)) for line in lines]

    def fetch(self, k: Value, stop: Value) -> list[Value]:
        """Starts to load the slice at `k`. Half precision comes as bits, since converting would wait for the load."""
        view, dtype, registers = self._view, self._view.pointer.dtype, []
        source = view.pointer.view(dtype.bits) if dtype.is_half else view.pointer
        for element in range(0, self._share.length, self._along):
            index = k + self._share.offset(element)
            offset, inside = view.depth.offset(index), index < stop
            for start in self._starts:
                loaded = source.load(moved(start, offset)[0], self._width, aligned=True, valid=inside)
                # Compilers would give each half of a word a register of its own.
                registers.append(loaded.view(uint32) if dtype.is_half and self._width > 1 else loaded)
        return registers

    def elements(self, registers: list[Value], wanted: DType) -> Elements:
        """What was fetched, as numbers; or as the bits of half precision, if those are `wanted`."""
        dtype, down, along = self._view.pointer.dtype, self._down, self._along
        if dtype.is_half:
            registers = [register.view(dtype.bits) for register in registers]
            registers = [decode_half(bits, dtype) for bits in registers] if wanted.is_float else registers
        return [
            [
                registers[k // along * len(self._starts) + line // down][k % along + line % down]
                for k in range(self._share.length)
            ]
            for line in range(self._count)
        ]


def fetched_ahead(reader: LaneReader, span: Span, step: int) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over the span's slices, in which each is on its way while the one before is used."""
    waiting = [Variable(register, "waiting") for register in reader.fetch(*span)]
    for k in loop(*span, step, name="k", unroll=1, never_empty=True):
        following = reader.fetch(k + step, span.stop)
        yield k, [register.get() for register in waiting]
        for register, value in zip(waiting, following, strict=True):
            register.set(value)

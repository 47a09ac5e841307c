"""The stream for operands that a GPU reads only once: from global memory straight into each lane's registers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu.lang.control import Variable, loop
from anygpu.lang.dtypes import DType, float32, uint32
from anygpu.lang.streams.computed import Place, Prologue, Reading
from anygpu.lang.tables import Table
from anygpu.lang.values import Int, Value, decode_half, minimum, where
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


class ScaledElements(Elements):
    """Each line is yet to be multiplied by its scale."""

    scales: list[Value]


class ComputingReader:
    """Like a `LaneReader`, for a view with a prologue. Its registers are still packed."""

    def __init__(self, view: View, first_line: Value, count: int, share: DepthShare) -> None:
        assert view.prologue
        self._view, self._count, self._share = view, count, share
        self._prologue: Prologue = view.prologue
        self._width = min(view.prologue.period, share.run if view.depth_is_fast else count)
        self._down, self._along = (1, self._width) if view.depth_is_fast else (self._width, 1)
        last = (view.outer.axis.size - 1) & -self._down
        self._lines = [minimum(first_line + line, last) for line in range(0, count, self._down)]
        self._tables: dict[int, Table] | None = None

    def _readings(self, k: Value, stop: Value) -> Iterator[tuple[Reading, Value]]:
        for element in range(0, self._share.length, self._along):
            index = k + self._share.offset(element)
            depth = where(index < stop, index, 0)
            for line in self._lines:
                yield self._prologue.reading(Place.of(self._view, line, depth), self._width, self._tables), index < stop

    def fetch(self, k: Value, stop: Value) -> list[Value]:
        registers = [register for reading, _ in self._readings(k, stop) for register in reading.fetch()]
        if self._tables is None:
            # The first slice is on its way meanwhile.
            self._tables = self._prologue.tabulate()
        return [k, stop, *registers]

    def elements(self, registers: list[Value], wanted: DType) -> Elements:
        (k, stop, *fetched), dtype = registers, self._view.pointer.dtype
        readings = [*self._readings(k, stop)]
        each = len(fetched) // len(readings)
        readings = [(one.take(fetched[at * each :][:each]), inside) for at, (one, inside) in enumerate(readings)]
        if wanted is float32 and self._along == self._share.length and (scaled := _with_scales_apart(readings)):
            return scaled
        runs = [_scalars(reading, dtype, wanted, inside) for reading, inside in readings]
        down, along = self._down, self._along
        return [
            [
                runs[k // along * len(self._lines) + line // down][k % along + line % down]
                for k in range(self._share.length)
            ]
            for line in range(self._count)
        ]


def _scalars(reading: Reading, dtype: DType, wanted: DType, inside: Value) -> list[Value]:
    if wanted.is_float:
        return [where(inside, each, 0) for each in reading.scalars()]
    pairs = [where(inside, each, 0).view(wanted) for each in reading.halves(dtype)]
    return [pair[lane] for pair in pairs for lane in range(pair.width)]


def _with_scales_apart(readings: list[tuple[Reading, Value]]) -> ScaledElements | None:
    """If each reading is a whole line with one scale."""
    result = ScaledElements()
    result.scales = []
    for reading, inside in readings:
        values, (scale, *others) = zip(*reading.factored(), strict=True)
        if scale is None or any(other is not scale for other in others):
            return None
        result.append([*values])
        result.scales.append(where(inside, scale, 0))
    return result


def fetched_ahead(reader: LaneReader | ComputingReader, span: Span, step: int) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over the span's slices, in which each is on its way while the one before is used."""
    waiting = [Variable(register, "waiting") for register in reader.fetch(*span)]
    for k in loop(*span, step, name="k", unroll=1, never_empty=True):
        following = reader.fetch(k + step, span.stop)
        yield k, [register.get() for register in waiting]
        for register, value in zip(waiting, following, strict=True):
            register.set(value)

"""The kernels that pack float32 matrices in two pieces, both operands of a product in one launch.

A workgroup takes a strip of a matrix: it finds the extremes along the summed axis, and reads the strip again to split
it. Where that makes too few workgroups, the summed axis is cut into chunks, whose extremes an earlier launch finds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.index import ceil_div
from anygpu.compiler.instructions import index_type
from anygpu.compiler.loop_settings import group_size as size_of_groups
from anygpu.compiler.steps import Handwritten
from anygpu.families.matmul import compensated
from anygpu.lang.arguments import Buffer, Divisor, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.control import Variable, barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import float32, uint32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.values import Value, fold_lanes, literal, maximum, minimum, vector

#: The neighbours that a lane takes at once, and how many such cells it has on their way.
CELL, _IN_FLIGHT = 8, 4
#: A lane that had more cells than this would keep the rest of the device waiting.
_MOST_CELLS = 64


class Matrix(NamedTuple):
    """Contiguous lines of float32. In its pieces they lie `packed_pitch` apart, filled up to whole cells with zeros."""

    source: Storage
    start: int
    pitch: int
    lines: int
    length: int
    packed_pitch: int
    #: Whether the sum runs along the lines, so that each has a scale. Otherwise each column has.
    along: bool

    @property
    def scales(self) -> int:
        return self.lines if self.along else ceil_div(self.length, CELL) * CELL


class Packed(NamedTuple):
    """Where a matrix's pieces go, and for each of its scales what the epilogue needs."""

    high: Storage
    low: Storage
    unscale_factors: Storage
    faintness: Storage


class Division(NamedTuple):
    """How a matrix is shared out. 2 to the `across_bits` lanes of a workgroup lie side by side."""

    across_bits: int
    strips: int
    chunks: int
    #: A chunk's lines or cells.
    share: int

    @classmethod
    def of(cls, matrix: Matrix, capabilities: Capabilities) -> Division:
        size, units = size_of_groups(capabilities), capabilities.compute_units
        most_bits, cells = size.bit_length() - 1, ceil_div(matrix.length, CELL)

        def divided(bits: int, wanted_groups: int) -> Division:
            across, down = 1 << bits, size >> bits
            strips = ceil_div(matrix.lines, down) if matrix.along else ceil_div(cells, across)
            summed, turn = (cells, across * _IN_FLIGHT) if matrix.along else (matrix.lines, down * _IN_FLIGHT)
            share = ceil_div(summed, turn * ceil_div(wanted_groups, strips)) * turn
            return cls(bits, strips, ceil_div(summed, share), share)

        if matrix.along:
            bits = min(max(1, ((cells - 1) // _IN_FLIGHT).bit_length()), most_bits)
            whole, members = divided(bits, 1), 1 << bits
        else:
            # Up to a cache line of each piece, and down to one sector of the matrix.
            bits = min(3, (cells - 1).bit_length(), most_bits - 1)
            whole = divided(min(bits, max(1, 4 * cells // (3 * units)).bit_length() - 1), 1)
            members = size >> whole.across_bits
        each = whole.share // members
        lasts = each > (_MOST_CELLS if 2 * whole.strips > units else _MOST_CELLS // 4)
        return divided(bits, 4 * units) if lasts and whole.strips < 4 * units else whole


class _Sheet(NamedTuple):
    """A matrix and its division, as a kernel's arguments."""

    source: Pointer
    start: Value
    pitch: Value
    lines: Value
    length: Value
    along: bool
    aligned: bool
    across_bits: Value
    strips: Divisor
    share: Value
    chunks: Value
    #: The extremes of each chunk, if there are several.
    partial: Pointer | None

    @classmethod
    def of(cls, matrix: Matrix, division: Division, partial: Storage | None) -> _Sheet:
        source, start, pitch, lines, length = matrix[:5]
        dtype = index_type(max(source.length, lines * matrix.packed_pitch))
        return cls(
            Buffer(source, float32, "matrix"),
            Parameter(start, dtype, "start"),
            Parameter(pitch, dtype, "pitch"),
            Parameter(lines, name="lines"),
            Parameter(length, name="length"),
            matrix.along,
            source.alignment >= 16 and not (start | pitch | length) % 4,
            Parameter(division.across_bits, name="bits"),
            Divisor.of(division.strips),
            Parameter(division.share, name="share"),
            Parameter(division.chunks, name="chunks"),
            Buffer(partial, uint32, "extremes") if partial else None,
        )


class _Strip:
    """One lane's part of a workgroup's strip. Lanes that share a scale are its members."""

    def __init__(self, sheet: _Sheet, group: Value) -> None:
        self._sheet, bits = sheet, sheet.across_bits
        self.chunk, strip = sheet.strips.divide(group)
        across, down, cells = 1 << bits, group_size() >> bits, (sheet.length + (CELL - 1)) // CELL
        right, below = thread_id() & across - 1, thread_id() >> bits
        #: The line or the cell whose scales this lane has.
        self.kept = strip * down + below if sheet.along else strip * across + right
        self._kept_count, summed = (sheet.lines, cells) if sheet.along else (cells, sheet.lines)
        self._member, self._members = (right, across) if sheet.along else (below, down)
        self._exists, self._first = self.kept < self._kept_count, self.chunk * sheet.share
        self._stop = self._first + minimum(sheet.share, summed - self._first)
        self.leads = self._exists & self._member.equals(0)
        self.width = 1 if sheet.along else CELL

    def cells(self) -> Iterator[list[tuple[Value, Value, Value, Value]]]:
        """Several at a time: whether each exists, its line, its column and its elements."""
        sheet, piece = self._sheet, 4 if self._sheet.aligned else 1
        for first in loop(self._first + self._member, self._stop, _IN_FLIGHT * self._members, name="cell", unroll=1):
            cells = []
            for summed in (first + number * self._members for number in range(_IN_FLIGHT)):
                line, column = (self.kept, summed * CELL) if sheet.along else (summed, self.kept * CELL)
                exists, start = self._exists & (summed < self._stop), sheet.start + _place(line, column, sheet.pitch)
                parts = [
                    sheet.source.load(start + at, piece, aligned=True, valid=exists & (column + at < sheet.length))
                    for at in range(0, CELL, piece)
                ]
                cells.append((exists, line, column, vector(parts)))
            yield cells

    def _shared(self, keys: Variable) -> Value:
        """The largest keys among the members."""
        sheet, size, piece = self._sheet, group_size(), min(keys.width, 4)
        meeting, starts = scratch("meeting", uint32, keys.width * size), range(0, keys.width, piece)
        bits = (0, sheet.across_bits) if sheet.along else (sheet.across_bits, size.bit_length() - 1)
        for bit in loop(*bits, name="bit", unroll=1, never_empty=True):
            for at in starts:
                meeting.store(at * size + thread_id() * piece, keys.get()[at : at + piece], aligned=True)
            barrier()
            other = (thread_id() ^ 1 << bit) * piece
            theirs = vector([meeting.load(at * size + other, piece, aligned=True) for at in starts])
            keys.set(maximum(keys.get(), theirs))
            barrier()
        return keys.get()

    def measured(self) -> Value:
        """Keys: the bits of the largest magnitudes, then the negated bits of the smallest, among which zero is last."""
        keys = Variable(literal(0, uint32, 2 * self.width), "keys")
        for cells in self.cells():
            for *_, elements in cells:
                bits = elements.view(uint32) & 0x7FFFFFFF
                found = [fold_lanes(each, maximum) if self._sheet.along else each for each in (bits, 0 - bits)]
                keys.set(maximum(keys.get(), vector(found)))
        return self._shared(keys)

    def partial_place(self, chunk: Value) -> Value:
        return (chunk * self._kept_count + self.kept) * (2 * self.width)

    def gathered(self, partial: Pointer) -> Value:
        """The keys of all chunks together."""
        keys = Variable(literal(0, uint32, 2 * self.width), "keys")
        for chunk in loop(self._member, self._sheet.chunks, self._members, name="chunk"):
            found = partial.load(self.partial_place(chunk), keys.width, aligned=True, valid=self._exists)
            keys.set(maximum(keys.get(), found))
        return self._shared(keys)


def _place(line: Value, column: Value, pitch: Value) -> Value:
    return line.to(pitch.dtype) * pitch + column.to(pitch.dtype)


def _strips(sheets: Sequence[_Sheet]) -> Iterator[tuple[int, _Strip]]:
    """A branch for each sheet, which its own workgroups take."""
    group = group_id()
    for number, sheet in enumerate(sheets):
        count = sheet.strips.value * sheet.chunks
        with when(len(sheets) == 1 or (group >= 0) & (group < count)):
            yield number, _Strip(sheet, group)
        group -= count


def measure_chunks(sheets: tuple[_Sheet, ...]) -> None:
    for number, strip in _strips(sheets):
        keys, partial = strip.measured(), sheets[number].partial
        assert partial is not None
        with when(strip.leads):
            partial.store(strip.partial_place(strip.chunk), keys, aligned=True)


class _Targets(NamedTuple):
    pitch: Value
    tie_direction: Value
    high: Pointer
    low: Pointer
    unscale_factors: Pointer
    faintness: Pointer


def split_strips(sheets: tuple[_Sheet, ...], all_targets: tuple[_Targets, ...]) -> None:
    for number, strip in _strips(sheets):
        partial, targets, width = sheets[number].partial, all_targets[number], strip.width
        keys = strip.measured() if partial is None else strip.gathered(partial)
        largest, smallest = keys[:width].view(float32), (0 - keys[width:]).view(float32)
        with when(strip.leads & strip.chunk.equals(0)):
            targets.unscale_factors.store(strip.kept * width, compensated.unscale_factor(largest))
            targets.faintness.store(strip.kept * width, compensated.faintness(largest, smallest))
        for cells in strip.cells():
            for exists, line, column, elements in cells:
                scaled, place = compensated.scaled(elements, largest), _place(line, column, targets.pitch)
                with when(exists):
                    targets.high.store(place, scaled, aligned=True)
                    targets.low.store(place, compensated.low_piece(scaled, targets.tie_direction), aligned=True)


def steps(jobs: Sequence[tuple[Matrix, Packed, int]], capabilities: Capabilities) -> Iterator[Handwritten]:
    """For each matrix, its pieces with ties broken in the given direction."""
    sheets, targets, groups, partials = [], [], [], []
    # Strips of columns take longest, so they start first.
    for matrix, packed, tie_direction in sorted(jobs, key=lambda job: job[0].along):
        division = Division.of(matrix, capabilities)
        partials.append(Storage(uint32, 2 * division.chunks * matrix.scales) if division.chunks > 1 else None)
        sheets.append(_Sheet.of(matrix, division, partials[-1]))
        groups.append(division.strips * division.chunks)
        pitch = Parameter(matrix.packed_pitch, sheets[-1].pitch.dtype, "pitch")
        buffers = (Buffer(storage, storage.dtype, "packed") for storage in packed)
        targets.append(_Targets(pitch, Parameter(tie_direction, float32, "tie"), *buffers))
    size = size_of_groups(capabilities)
    if chunked := [at for at, partial in enumerate(partials) if partial]:
        call = KernelCall(
            measure_chunks, (tuple(sheets[at] for at in chunked),), sum(groups[at] for at in chunked), size
        )
        yield Handwritten(call, tuple(filter(None, partials)))
    call = KernelCall(split_strips, (tuple(sheets), tuple(targets)), sum(groups), size)
    yield Handwritten(call, tuple(storage for _, packed, _ in jobs for storage in packed))

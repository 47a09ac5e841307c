"""The streams for GPUs: a workgroup stages slices in local memory, while it multiplies earlier ones.

A stream decides when copies start and where they land. A copier knows one operand's addresses, and its `Staging`,
which comes from the atom, how a slice lies in local memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import DType, uint8
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.streams import Slices
from anygpu.lang.streams.computed import Place, Reading
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, decode_half, minimum, vector, where
from anygpu.lang.view import Span, View, moved

if TYPE_CHECKING:
    from anygpu.lang.atoms.nvidia import AsyncCopy

#: The name of the local array, which is free for other uses once a stream has ended.
STAGES = "stages"
VECTOR_BYTES = 16
#: The vectors that fill all banks of local memory.
_STORED_AT_ONCE = 8
#: Makes the planes from an operand that has only one.
Split = Callable[[Value], list[Value]]


@dataclass(frozen=True)
class Staging:
    """How one operand's slice lies in local memory."""

    rows: int
    depth: int
    dtype: DType
    row_major: bool
    planes: int = 1
    split: Split | None = None
    #: The bytes after each line, which spread the lines over the banks.
    padding: int = VECTOR_BYTES
    #: Whether neighbouring lanes skip short lines as they fill it, so that their stores meet different banks.
    skips_lines: bool = False
    alignment: ClassVar[int] = 64

    @property
    def pitch(self) -> int:
        return (self.depth if self.row_major else self.rows) + self.padding // self.dtype.size

    @property
    def plane_length(self) -> int:
        return (self.rows if self.row_major else self.depth) * self.pitch

    @property
    def byte_count(self) -> int:
        return self.planes * self.plane_length * self.dtype.size

    def tile(self, memory: Pointer) -> Tile:
        return Tile(memory.view(self.dtype), self.depth, self.pitch, self.row_major, self.plane_length)

    def tile_at(self, start: int) -> Tile:
        """A tile at byte `start` of the local array. A stream takes the beginning: `stage_bytes` for each stage."""
        return self.tile(scratch(STAGES, uint8, start + self.byte_count, alignment=self.alignment) + start)

    def publish(self) -> None:
        """Runs in each lane between its writes and the barrier that hands them over."""


class Copier(Protocol):
    """One lane's share of bringing an operand's slices into local memory."""

    @property
    def staging(self) -> Staging: ...

    def start(self, copy: AsyncCopy, k: Value, stop: Value, tile: Tile) -> None:
        """Start to copy the slice at `k`, of a span that ends at `stop`."""


class Fetcher(Protocol):
    """The same, through its registers."""

    @property
    def staging(self) -> Staging: ...

    def fetch(self, k: Value, stop: Value) -> Any: ...

    def commit(self, fetched: Any, tile: Tile) -> None: ...


def _copy_layout(view: View, staging: Staging) -> Layout:
    """Neighbouring lanes read neighbouring vectors, and each lane visits few distinct rows and columns."""
    slow, fast = (staging.rows, staging.depth) if view.depth_is_fast else (staging.depth, staging.rows)
    threads = group_size()
    width = min(view.alignment, VECTOR_BYTES // staging.dtype.size, slow * fast // threads, fast)
    across = max(min(fast // width, 32), threads // slow)
    down = threads // across
    lines: tuple[Digit, ...] = (Digit(down, rows=1),)
    if staging.skips_lines and 1 < across < _STORED_AT_ONCE <= down:
        far = Digit(_STORED_AT_ONCE // across, rows=across)
        lines = far, Digit(across, rows=1), Digit(down // _STORED_AT_ONCE, rows=_STORED_AT_ONCE)
    layout = Layout(
        lanes=(Digit(across, columns=width), *lines),
        elements=(
            Digit(width, columns=1),
            Digit(fast // width // across, columns=width * across),
            Digit(slow // down, rows=down),
        ),
        width=width,
    )
    return layout if view.depth_is_fast else layout.transposed()


class ViewCopier:
    """Copies slices of a view's summed axis. Elements beyond the span arrive as zeros.

    Rows beyond the view's end repeat its last ones, which spares a test in the loop; the caller must discard those
    parts of the product.
    """

    def __init__(self, view: View, first_row: Value, staging: Staging) -> None:
        self._view, self.staging = view, staging
        self._layout = _copy_layout(view, staging)
        self._row, self._column = self._layout.lane_offset(thread_id())
        self._offsets = self._layout.register_offsets()
        last_row = (view.outer.axis.size - 1) & -(1 if view.depth_is_fast else self._layout.width)
        self._row_positions = {
            row: moved(view.origin, view.outer.offset(minimum(first_row + self._row + row, last_row)))
            for row in dict.fromkeys(row for row, _ in self._offsets)
        }
        # Half precision travels as bits, since converting it at once would wait for the load.
        dtype = view.pointer.dtype
        self._sources = [each.view(dtype.bits) if dtype.is_half else each for each in (view.pointer, *view.more_planes)]

    def _addresses(self, k: Int, stop: Value) -> Iterator[tuple[Int, Value]]:
        columns = {column: k + self._column + column for _, column in self._offsets}
        offsets = {column: (self._view.depth.offset(index), stop > index) for column, index in columns.items()}
        for row, column in self._offsets:
            offset, inside = offsets[column]
            position = moved(self._row_positions[row], offset)
            yield position[0], inside & self._view.exists(position)

    def fetch(self, k: Int, stop: Value) -> list[list[Value]]:
        return [
            [source.load(address, self._layout.width, aligned=True, valid=valid) for source in self._sources]
            for address, valid in self._addresses(k, stop)
        ]

    def commit(self, fetched: list[list[Value]], tile: Tile) -> None:
        for offset, planes in zip(self._offsets, fetched, strict=True):
            if self.staging.split:
                planes = self.staging.split(planes[0])
            elif planes[0].dtype is not self.staging.dtype:
                planes = [decode_half(planes[0], self._view.pointer.dtype)]
            target = tile.beside((self._row, self._column), offset)
            for number, register in enumerate(planes):
                target.plane(number).store(0, 0, register, self._layout)

    def start(self, copy: AsyncCopy, k: Int, stop: Value, tile: Tile) -> None:
        for offset, (address, valid) in zip(self._offsets, self._addresses(k, stop), strict=True):
            target = tile.beside((self._row, self._column), offset)
            for number, source in enumerate(self._sources):
                copy.start(target.plane(number).pointer, source + address, valid)


class ComputedCopier:
    """Like a `ViewCopier`, for a view with a prologue. What waits in registers is still packed."""

    def __init__(self, view: View, first_row: Value, staging: Staging) -> None:
        self._view, self._first_row, self.staging = view, first_row, staging
        self._layout = _copy_layout(view, staging)
        self._lane = self._layout.lane_offset(thread_id())

    def fetch(self, k: Int, stop: Value) -> list[tuple[Reading, list[Value], Value]]:
        view, width, fetched = self._view, self._layout.width, []
        assert view.prologue
        last_row = (view.outer.axis.size - 1) & -(1 if view.depth_is_fast else width)
        for row, column in self._layout.register_offsets():
            outer, index = minimum(self._first_row + self._lane[0] + row, last_row), k + self._lane[1] + column
            reading = view.prologue.reading(Place.of(view, outer, where(stop > index, index, 0)), width)
            fetched.append((reading, reading.fetch(), stop > index))
        return fetched

    def commit(self, fetched: list[tuple[Reading, list[Value], Value]], tile: Tile) -> None:
        for offset, (reading, registers, inside) in zip(self._layout.register_offsets(), fetched, strict=True):
            reading.take(registers)
            parts = reading.scalars() if self.staging.dtype.is_float else reading.halves(self._view.pointer.dtype)
            register = vector([where(inside, part, 0) for part in parts]).view(self.staging.dtype.computed_as)
            tile.beside(self._lane, offset).store(0, 0, register, self._layout)


def stage_bytes(stagings: Sequence[Staging]) -> int:
    """The room for a slice of each operand. The first must have the strictest alignment."""
    alignment = stagings[0].alignment
    return -(-sum(staging.byte_count for staging in stagings) // alignment) * alignment


class Ring:
    """Buffers that are filled in turn, each with a slice of every operand."""

    def __init__(self, stagings: Sequence[Staging], count: int) -> None:
        self._stagings = stagings
        self._stage_bytes = stage_bytes(self._stagings)
        self._ring_bytes = count * self._stage_bytes
        self._memory = scratch(STAGES, uint8, self._ring_bytes, alignment=self._stagings[0].alignment)
        self._current = Variable(0, "stage")

    def _start_of(self, ahead: int) -> Value:
        start = self._current.get() + ahead * self._stage_bytes
        return where(start >= self._ring_bytes, start - self._ring_bytes, start) if ahead else start

    def __getitem__(self, ahead: int) -> list[Tile]:
        start = self._memory + self._start_of(ahead)
        offsets = itertools.accumulate((staging.byte_count for staging in self._stagings), initial=0)
        return [staging.tile(start + offset) for staging, offset in zip(self._stagings, offsets, strict=False)]

    def advance(self) -> None:
        self._current.set(self._start_of(1))

    def hand_over(self) -> None:
        self._stagings[0].publish()
        barrier()


def buffered_stream(copiers: Sequence[Fetcher], span: Span, step: int, *, buffers: int = 2) -> Slices:
    """For any GPU: the next slice waits in registers while this one is multiplied, then fills the next buffer.

    With each buffer beyond two, tiles stay valid for one more turn, for products that run in the background. A single
    buffer costs a second barrier in each turn. The span must not be empty.
    """
    ring = Ring([copier.staging for copier in copiers], buffers)

    def commit(fetched: list[Any]) -> None:
        for copier, registers, tile in zip(copiers, fetched, ring[0], strict=True):
            copier.commit(registers, tile)
        # Also keeps a fast lane from refilling a buffer while a slow one still reads it.
        ring.hand_over()

    commit([copier.fetch(*span) for copier in copiers])
    for k in loop(*span, step, name="k", unroll=1, never_empty=True):
        fetched = [copier.fetch(k + step, span.stop) for copier in copiers]
        yield k, ring[0]
        if buffers > 1:
            ring.advance()
        else:
            barrier()
        commit(fetched)


def asynchronous_stream(
    copiers: Sequence[Copier], span: Span, step: int, copy: AsyncCopy, *, stages: int, lag: int = 0, short: bool = False
) -> Slices:
    """Several slices are on their way at once. Operands must come in whole vectors, staged as they lie.

    If the span is `short` it may be empty, and slices beyond it are skipped. A long one spares that test in each turn.
    """
    ring, lead = Ring([copier.staging for copier in copiers], stages), stages - 1 - lag

    def start(k: Value, ahead: int) -> None:
        with when(not short or k + ahead * step < span.stop):
            for copier, tile in zip(copiers, ring[ahead], strict=True):
                copier.start(copy, k + ahead * step, span.stop, tile)
        copy.commit()

    for ahead in range(lead):
        start(span.start, ahead)
    for k in loop(*span, step, name="k", unroll=1, never_empty=not short):
        copy.wait(lead - 1)
        # Every lane's part of this slice has arrived, and every lane has left the stage that is refilled next.
        ring.hand_over()
        start(k, lead)
        yield k, ring[0]
        ring.advance()
    copy.wait(0)
    barrier()

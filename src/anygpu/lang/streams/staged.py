"""The streams for GPUs: a workgroup stages slices in local memory, while it multiplies earlier ones.

Elements beyond the summed span arrive as zeros. Rows beyond an operand's end repeat its last ones, which spares a
test in the loop; the caller must discard those parts of the product.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.lang.atoms.nvidia import AsyncCopy
from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id
from anygpu.lang.dtypes import DType, uint8
from anygpu.lang.layout import Factor, Layout
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, decode_half, minimum, where
from anygpu.lang.view import Span, View, moved

#: The name of the local array, which is free for other uses once a stream has ended.
STAGES = "stages"
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Staging:
    """How one operand's slice lies in local memory."""

    rows: int
    depth: int
    dtype: DType
    row_major: bool

    @property
    def pitch(self) -> int:
        """One vector of padding spreads the lines over the banks."""
        return (self.depth if self.row_major else self.rows) + VECTOR_BYTES // self.dtype.size

    @property
    def byte_count(self) -> int:
        return (self.rows if self.row_major else self.depth) * self.pitch * self.dtype.size

    def tile(self, memory: Pointer) -> Tile:
        return Tile(memory.view(self.dtype), self.depth, self.pitch, self.row_major)


def _copy_layout(view: View, staging: Staging) -> Layout:
    """Neighbouring lanes read neighbouring vectors, and each lane visits few distinct rows and columns."""
    slow, fast = (staging.rows, staging.depth) if view.depth_is_fast else (staging.depth, staging.rows)
    threads = group_size()
    width = min(view.alignment, VECTOR_BYTES // staging.dtype.size, slow * fast // threads, fast)
    across = max(min(fast // width, 32), threads // slow)
    down = threads // across
    layout = Layout(
        lanes=(Factor(across, columns=width), Factor(down, rows=1)),
        elements=(
            Factor(width, columns=1),
            Factor(fast // width // across, columns=width * across),
            Factor(slow // down, rows=down),
        ),
        width=width,
    )
    return layout if view.depth_is_fast else layout.transposed()


class _Copier:
    """One lane's share of bringing an operand's slices into local memory."""

    def __init__(self, view: View, first_row: Value, staging: Staging) -> None:
        self._view, self._staging = view, staging
        self._layout = _copy_layout(view, staging)
        self._row, self._column = self._layout.lane_offset(thread_id())
        self._offsets = self._layout.register_offsets()
        last_row = view.outer.axis.size - (1 if view.depth_is_fast else self._layout.width)
        self._row_positions = {
            row: moved(view.origin, view.outer.offset(minimum(first_row + self._row + row, last_row)))
            for row in dict.fromkeys(row for row, _ in self._offsets)
        }
        # Half precision travels as bits, since converting it at once would wait for the load.
        dtype = view.pointer.dtype
        self._source = view.pointer.view(dtype.bits) if dtype.is_half else view.pointer

    def _addresses(self, k: Int, stop: Value) -> Iterator[tuple[Int, Value]]:
        columns = {column: k + self._column + column for _, column in self._offsets}
        offsets = {column: (self._view.depth.offset(index), stop > index) for column, index in columns.items()}
        for row, column in self._offsets:
            offset, inside = offsets[column]
            position = moved(self._row_positions[row], offset)
            yield position[0], inside & self._view.exists(position)

    def fetch(self, k: Int, stop: Value) -> list[Value]:
        width = self._layout.width
        return [self._source.load(at, width, aligned=True, valid=valid) for at, valid in self._addresses(k, stop)]

    def commit(self, registers: list[Value], tile: Tile) -> None:
        mine = tile.at(self._row, self._column)
        for (row, column), register in zip(self._offsets, registers, strict=True):
            decodes = register.dtype is not self._staging.dtype
            mine.store(
                row, column, decode_half(register, self._view.pointer.dtype) if decodes else register, self._layout
            )

    def start(self, copy: AsyncCopy, k: Int, stop: Value, tile: Tile) -> None:
        mine = tile.at(self._row, self._column)
        for offset, (address, valid) in zip(self._offsets, self._addresses(k, stop), strict=True):
            copy.start(mine.at(*offset).pointer, self._source + address, valid)


class _Stages:
    def __init__(self, stagings: tuple[Staging, Staging], count: int) -> None:
        self._stagings = stagings
        self._stage_bytes = sum(staging.byte_count for staging in stagings)
        self._memory = scratch(STAGES, uint8, count * self._stage_bytes)

    def __getitem__(self, stage: Int) -> tuple[Tile, Tile]:
        first, second = self._stagings
        start = self._memory + stage * self._stage_bytes
        return first.tile(start), second.tile(start + first.byte_count)


def buffered_stream(
    a: View, b: View, rows: Span, columns: Span, depth: Span, *, stagings: tuple[Staging, Staging]
) -> Iterator[tuple[Tile, Tile]]:
    """For any GPU: the next slice waits in registers while this one is multiplied, then fills the other buffer."""
    copiers = _Copier(a, rows.start, stagings[0]), _Copier(b, columns.start, stagings[1])
    stages, step = _Stages(stagings, 2), stagings[0].depth

    def commit(fetched: list[list[Value]], stage: Int) -> None:
        for copier, registers, tile in zip(copiers, fetched, stages[stage], strict=True):
            copier.commit(registers, tile)
        # Also keeps a fast lane from refilling the other buffer while a slow one still reads it.
        barrier()

    commit([copier.fetch(*depth) for copier in copiers], 0)
    current = Variable(0, "stage")
    for k in loop(*depth, step, name="k"):
        fetched = [copier.fetch(k + step, depth.stop) for copier in copiers]
        yield stages[current.get()]
        current.set(1 - current.get())
        commit(fetched, current.get())


def asynchronous_stream(
    a: View,
    b: View,
    rows: Span,
    columns: Span,
    depth: Span,
    *,
    stagings: tuple[Staging, Staging],
    stage_count: int,
    copy: AsyncCopy,
) -> Iterator[tuple[Tile, Tile]]:
    """Several slices are on their way at once. Both views must come in whole vectors, staged as they lie."""
    copiers = _Copier(a, rows.start, stagings[0]), _Copier(b, columns.start, stagings[1])
    stages, step = _Stages(stagings, stage_count), stagings[0].depth

    def start(k: Int, stage: Int) -> None:
        for copier, tile in zip(copiers, stages[stage], strict=True):
            copier.start(copy, k, depth.stop, tile)
        copy.commit()

    for ahead in range(stage_count - 1):
        start(depth.start + ahead * step, ahead)
    current = Variable(0, "stage")
    for k in loop(*depth, step, name="k"):
        stage = current.get()
        copy.wait(stage_count - 2)
        # Every lane's part of this slice has arrived, and every lane has left the stage that is refilled next.
        barrier()
        start(k + (stage_count - 1) * step, where(stage.equals(0), stage_count - 1, stage - 1))
        yield stages[stage]
        current.set(where(stage.equals(stage_count - 1), 0, stage + 1))
    copy.wait(0)
    barrier()

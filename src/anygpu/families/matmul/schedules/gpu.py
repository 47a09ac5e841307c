"""The matmul schedules for GPUs: slices in local memory, sums in registers, and any atom."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia import AsyncCopy
from anygpu.lang.control import Variable, barrier, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Layout
from anygpu.lang.memory import scratch
from anygpu.lang.streams import Slices
from anygpu.lang.streams.staged import (
    STAGES,
    VECTOR_BYTES,
    ComputedCopier,
    Split,
    Staging,
    ViewCopier,
    asynchronous_stream,
    buffered_stream,
)
from anygpu.lang.tile import OverlappedTile, RegisterTile, Tile
from anygpu.lang.values import Int, Value, minimum, where
from anygpu.lang.view import View

_CELLS_IN_FLIGHT = 4


@dataclass(frozen=True)
class GpuSchedule:
    atom: Atom
    #: Where the copies of the atom lie. Its lanes are teams of the atom's lanes; its elements, one team's copies.
    copies: Layout
    #: The length of a slice along the summed axis.
    depth: int
    #: With `copy`, this many slices are staged at once, if both operands come in whole vectors. Without, at most two.
    stages: int = 2
    copy: AsyncCopy | None = None
    #: The pieces of each element.
    planes: ClassVar[int] = 1

    def __post_init__(self) -> None:
        self.atom.check(self.copies, self.depth)
        if min(self.shape) * self.depth < self.group_size:
            raise ValueError("a slice must have an element for each work-item to copy")
        if self.stages < (fewest := 1 if self.atom.is_opaque else 2 + self.atom.lag):
            raise ValueError(f"{self.atom.name} needs at least {fewest} stages")

    @property
    def shape(self) -> tuple[int, int]:
        return self.atom.c.repeated(self.copies).shape

    @property
    def group_size(self) -> int:
        return self.atom.c.lane_count * self.copies.lane_count

    def splitter(self) -> Split | None:
        """What makes the pieces, if the operands are not split already."""
        return None

    @property
    def local_bytes(self) -> int:
        """The most that staging takes, whichever way round the operands lie."""
        ways = (False, True) if self._reads_either_way else (False,)
        return self.stages * sum(max(self._staging(rows, way).byte_count for way in ways) for rows in self.shape)

    def _staging(self, rows: int, row_major: bool) -> Staging:
        return self.atom.staging(rows, self.depth, row_major, self.planes, self.splitter())

    @property
    def _reads_either_way(self) -> bool:
        """An outer product needs its vectors contiguous, so staging transposes for it. Other atoms take either."""
        return self.atom.depth > 1

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        return Grid.of(shape, blocks, baked=True, band=8)

    def registers(self, dtype: DType) -> RegisterTile:
        return self.atom.sums(self.copies, dtype, unroll=self.depth // self.atom.depth)

    def accumulator(self, block: OutputBlock, dtype: DType) -> RegisterSums:
        return RegisterSums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Slices:
        copiers: list[Any] = [
            (ComputedCopier if view.prologue else ViewCopier)(
                view, span.start, self._staging(rows, self._reads_either_way and view.depth_is_fast)
            )
            for view, span, rows in zip((a, b), (block.rows, block.columns), self.shape, strict=True)
        ]
        slices, lag = (copiers, block.depth, self.depth), self.atom.lag
        are_stored = not (a.prologue or b.prologue)
        if self.copy and are_stored and min(a.alignment, b.alignment) * self.atom.operand.size >= VECTOR_BYTES:
            return asynchronous_stream(*slices, self.copy, stages=self.stages, lag=lag)
        return buffered_stream(*slices, buffers=min(self.stages, 2 + lag))


class Overlapped(GpuSchedule):
    """For blocks so large that a compute unit has no other workgroup to run while this one is at its barrier."""

    def registers(self, dtype: DType) -> RegisterTile:
        return OverlappedTile(self.atom, self.copies, dtype, None)


class RegisterSums:
    def __init__(self, schedule: GpuSchedule, block: OutputBlock, dtype: DType) -> None:
        self._schedule, self._block, self._dtype = schedule, block, dtype
        self._sums = schedule.registers(dtype)

    def add_product(self, a: Tile, b: Tile) -> None:
        self._sums.add_product(a, b)
        self._sums.wait(1)

    def finish(self) -> list[RegisterTile]:
        """The sums, and any evidence for the epilogue's check."""
        self._sums.wait()
        return [self._sums]

    def write(self, output: Output, mend: Mend | None) -> Value:
        """Pass the sums through local memory, a band of rows at a time.

        Stores then coalesce whatever the atom's layout, and the epilogue is not compiled for each register.
        """
        schedule, block, (rows, columns) = self._schedule, self._block, self._schedule.shape
        tiles = self.finish()
        if schedule.atom.lag:
            # Another team's last product may still be reading the memory that is reused here.
            barrier()
        pitch = columns + 2 * VECTOR_BYTES // self._dtype.size
        room = schedule.local_bytes // (len(tiles) * pitch * self._dtype.size)
        band = min(rows, 1 << (max(room, tiles[0].least_rows).bit_length() - 1))
        slab = Tile(scratch(STAGES, self._dtype, len(tiles) * band * pitch), columns, pitch, True, band * pitch)
        planes, failed = [slab.plane(number) for number in range(len(tiles))], Variable(False, "failed")
        # With a single band the sums leave their registers, which then hold the loads of several cells.
        bands = [0] if band == rows else loop(0, block.rows.length, band, name="band", unroll=1, never_empty=True)
        for first_row in bands:
            for tile, plane in zip(tiles, planes, strict=True):
                tile.store_rows(plane, first_row, band)
            barrier()
            self._write_band(output, mend, planes, first_row, band, _CELLS_IN_FLIGHT if band == rows else 1, failed)
            # The next band overwrites the slab.
            barrier()
        return failed.get()

    def _write_band(
        self,
        output: Output,
        mend: Mend | None,
        planes: list[Tile],
        first_row: Int,
        band: int,
        together: int,
        failed: Variable,
    ) -> None:
        block, width, columns = self._block, output.width, self._schedule.shape[1]
        turn = self._schedule.group_size * width
        together = math.gcd(together, band * columns // turn) if turn % columns == band * columns % turn == 0 else 1

        def sums_at(line: Value, cell: Value) -> list[Value]:
            return [plane.at(line, cell % columns).pointer.load(0, width, aligned=True) for plane in planes]

        for cell in loop(thread_id() * width, band * columns, together * turn, name="cell", unroll=1):
            lines = (cell // columns + number * turn // columns for number in range(together))
            cells = ((block.rows.start + first_row + line, functools.partial(sums_at, line, cell)) for line in lines)
            finish_cells(output, block, block.columns.start + cell % columns, cells, mend, failed)


def finish_cells(
    output: Output,
    block: OutputBlock,
    column: Value,
    cells: Iterable[tuple[Value, Callable[[], list[Value]]]],
    mend: Mend | None,
    failed: Variable,
) -> None:
    """Runs the epilogue on cells of one column, each given as its row and what fetches its sums.

    A compiler must keep a load behind an earlier store, so the loads of all cells come first.
    """
    is_inside, pending = column < block.columns.stop, []
    # Cells beyond the edge load what one inside does.
    column = where(is_inside, column, block.columns.start)
    for row, fetch in cells:
        digits = output.digits(block, minimum(row, block.rows.stop - 1), column)
        pending.append((row, output.epilogue(digits, output.width, block.columns.stop - column), fetch()))
    for row, finish, sums in pending:
        with when(is_inside & (row < block.rows.stop)):
            if mend:
                sums[0] = mend(row, column, block.columns.stop - column, sums[0])
            failed.set(failed.get() | finish(sums))

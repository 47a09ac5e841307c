"""The matmul schedules for GPUs: slices in local memory, sums in registers, and any atom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anygpu.kernels.matmul import Block, Blocks, Grid, Output, Shape
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia import AsyncCopy
from anygpu.lang.control import barrier, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Layout
from anygpu.lang.memory import scratch
from anygpu.lang.streams.staged import STAGES, VECTOR_BYTES, Staging, asynchronous_stream, buffered_stream
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.view import View


@dataclass(frozen=True)
class GpuSchedule:
    atom: Atom
    #: Where the copies of the atom lie. Its lanes are teams of the atom's lanes; its elements, one team's copies.
    copies: Layout
    #: The length of a slice along the summed axis.
    depth: int
    #: With `copy`, this many slices are staged at once, if both operands come in whole vectors.
    stages: int = 2
    copy: AsyncCopy | None = None

    def __post_init__(self) -> None:
        if self.depth % self.atom.depth:
            raise ValueError(f"a slice of {self.depth} is no multiple of the depth of {self.atom.name}")
        if min(self.shape) * self.depth < self.group_size:
            raise ValueError("a slice must have an element for each work-item to copy")

    @property
    def shape(self) -> tuple[int, int]:
        return self.atom.c.repeated(self.copies).shape

    @property
    def group_size(self) -> int:
        return self.atom.c.lane_count * self.copies.lane_count

    @property
    def local_bytes(self) -> int:
        """The most that staging takes, whichever way round the operands lie."""
        ways = (False, True) if self._reads_either_way else (False,)
        slices = (
            max(Staging(rows, self.depth, self.atom.operand, way).byte_count for way in ways) for rows in self.shape
        )
        return self.stages * sum(slices)

    @property
    def _reads_either_way(self) -> bool:
        """An outer product needs its vectors contiguous, so staging transposes for it. Other atoms take either."""
        return self.atom.depth > 1

    def grid(self, shape: Shape, blocks: Blocks) -> Grid:
        return Grid.of(shape, blocks, baked=True, band=8)

    def accumulator(self, block: Block, dtype: DType) -> _RegisterSums:
        return _RegisterSums(self, block, dtype)

    def stream(self, a: View, b: View, block: Block) -> Iterator[tuple[Tile, Tile]]:
        first, second = (
            Staging(rows, self.depth, self.atom.operand, self._reads_either_way and view.depth_is_fast)
            for rows, view in zip(self.shape, (a, b), strict=True)
        )
        spans = block.rows, block.columns, block.depth
        if self.copy and min(a.alignment, b.alignment) * self.atom.operand.size >= VECTOR_BYTES:
            return asynchronous_stream(a, b, *spans, stagings=(first, second), stage_count=self.stages, copy=self.copy)
        return buffered_stream(a, b, *spans, stagings=(first, second))


class _RegisterSums(RegisterTile):
    def __init__(self, schedule: GpuSchedule, block: Block, dtype: DType) -> None:
        super().__init__(schedule.atom, schedule.copies, dtype, unroll=schedule.depth // schedule.atom.depth)
        self._schedule, self._block, self._dtype = schedule, block, dtype

    def write(self, output: Output) -> None:
        """Pass the sums through local memory, a band of rows at a time.

        Stores then coalesce whatever the atom's layout, and the epilogue is compiled once, not for each register.
        """
        block, width, (rows, columns) = self._block, output.width, self.layout.shape
        pitch = columns + 2 * VECTOR_BYTES // self._dtype.size
        room = self._schedule.local_bytes * 2 // self._schedule.stages // (pitch * self._dtype.size)
        band = min(rows, 1 << (room.bit_length() - 1))
        slab = Tile(scratch(STAGES, self._dtype, band * pitch), columns, pitch, row_major=True)
        batch_digits = output.batch.digits(block.batch)
        for first_row in loop(0, block.rows.length, band, name="band"):
            self.store_rows(slab, first_row, band)
            barrier()
            for cell in loop(thread_id() * width, band * columns, self._schedule.group_size * width, name="cell"):
                row, column = block.rows.start + first_row + cell // columns, block.columns.start + cell % columns
                with when((row < block.rows.stop) & (column < block.columns.stop)):
                    sums = slab.pointer.load(slab.index(cell // columns, cell % columns), width, aligned=True)
                    digits = [block.split, *batch_digits, *output.rows.digits(row), *output.columns.digits(column)]
                    output.epilogue(digits, sums, block.columns.stop - column)
            # The next band overwrites the slab.
            barrier()

"""The schedules in which a workgroup stays for many blocks, and copies the next one's operands while it stores.

They take plain strided matrices, in whole vectors. A block's stretch of the depth must be a multiple of a stage's,
unless it is the last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.families.matmul.schedules.gpu import GpuSchedule, RegisterSums, finish_cells
from anygpu.lang.atoms.hopper import WarpgroupAtom
from anygpu.lang.control import Variable, group_size, loop, thread_id, when
from anygpu.lang.dtypes import DType, float32
from anygpu.lang.memory import Pointer
from anygpu.lang.streams import Slices
from anygpu.lang.streams.tensor import COPYING_LANES, Job, TensorStream
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, vector
from anygpu.lang.view import View

#: A warp's sums pass through local memory in patches of this many columns, and of this many rows in all planes.
_PATCH_COLUMNS, _PATCH_ROWS = 64, 16
#: For the signals and the kernel's notes on its blocks, and what the stages' alignment wastes after them.
_SMALL_ARRAY_BYTES = 2048


@dataclass(frozen=True)
class Persistent(GpuSchedule):
    #: Each has as many teams as `copies` names.
    crews: int = 1
    #: The terms that an accumulator takes at once.
    step: ClassVar[int] = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth != 64 or not (self.emulated or self.crews * self.copies.lane_count == 2):
            raise ValueError("tensor copies need stages of 64, and two teams in all")

    @property
    def emulated(self) -> bool:
        return cast(WarpgroupAtom, self.atom).emulated

    @property
    def multiplying_lanes(self) -> int:
        return super().group_size * (1 if self.emulated else self.crews)

    @property
    def group_size(self) -> int:
        return self.multiplying_lanes + COPYING_LANES * (not self.emulated)

    @property
    def local_bytes(self) -> int:
        patches = self.multiplying_lanes // 32 * _PATCH_ROWS * _PATCH_COLUMNS * float32.size
        return super().local_bytes + patches + _SMALL_ARRAY_BYTES

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        return Grid.of(shape, blocks, baked=True, band=16)

    def open_stream(self, a: View, b: View, batches: Value, maps: Pointer) -> TensorStream:
        views = zip((a, b), self.shape, strict=True)
        operands = [(view, self._staging(rows, view.depth_is_fast)) for view, rows in views]
        return TensorStream(operands, batches, maps, stages=self.stages, crews=self.crews, emulated=self.emulated)


class PersistentPieces(Persistent, TwoPieces):
    #: As many as the bound of float32 in pieces lets the matrix units sum.
    step = 32


class Turn(NamedTuple):
    """A persistent schedule at one of its blocks, as the matmul loop sees it."""

    schedule: Persistent
    source: TensorStream
    job: Job

    def accumulator(self, block: OutputBlock, dtype: DType) -> _SumsOfWarps:
        return _SumsOfWarps(self.schedule.accumulator(block, dtype), self.source, block)

    def stream(self, a: View, b: View, block: OutputBlock) -> Slices:
        return self.source.slices(self.job, self.schedule.step)


def _in_patch(row: Int, column: Int) -> Int:
    """Fours trade places within a row, so that no bank is asked twice: for pairs of four rows, or for fours or eights
    of one.
    """
    four = column >> 2
    return row * _PATCH_COLUMNS + ((four ^ four >> 3 ^ (row & 3) << 1) << 2) + (column & 3)


class _SumsOfWarps(NamedTuple):
    """Sums that each warp stores by itself, through a patch of its own. The stages are being refilled meanwhile."""

    sums: RegisterSums
    source: TensorStream
    block: OutputBlock

    def add_product(self, a: Tile, b: Tile) -> None:
        self.sums.add_product(a, b)

    def write(self, output: Output, mend: Mend | None) -> Value:
        tiles = self.sums.finish()
        self.source.release()
        room, height = _PATCH_ROWS * _PATCH_COLUMNS, _PATCH_ROWS // len(tiles)
        patch = self.source.spare(group_size() // 32 * room * float32.size).view(float32) + thread_id() // 32 * room
        planes = [patch + number * height * _PATCH_COLUMNS for number in range(len(tiles))]
        first_row, failed = tiles[0].layout.lane_offset(thread_id() & -32)[0], Variable(False, "failed")
        for row, column in self._patches(tiles, planes, height):
            corner = self.block.rows.start + first_row + row, self.block.columns.start + column
            self._write_patch(output, mend, planes, height, corner, failed)
        return failed.get()

    def _patches(
        self, tiles: Sequence[RegisterTile], planes: Sequence[Pointer], height: int
    ) -> Iterator[tuple[Value, Value]]:
        """A loop that fills the patch and yields its corner. As a loop, it has the epilogue compiled only once."""
        offsets, lane = tiles[0].layout.register_offsets(), thread_id() % 32
        by_corner: dict[tuple[int, int], list[int]] = {}
        for register, (row, column) in itertools.islice(enumerate(offsets), 0, None, 2):
            by_corner.setdefault((row - row % height, column - column % _PATCH_COLUMNS), []).append(register)
        lane_row, lane_column = tiles[0].layout.lane_offset(lane)
        for turn in loop(0, len(by_corner), name="patch", unroll=1, never_empty=True):
            top, left = Variable(0, "top"), Variable(0, "left")
            for number, (corner, registers) in enumerate(by_corner.items()):
                with when(turn.equals(number)):
                    top.set(corner[0])
                    left.set(corner[1])
                    for (tile, plane), register in itertools.product(zip(tiles, planes, strict=True), registers):
                        row, column = offsets[register]
                        place = _in_patch(lane_row, lane_column + column % _PATCH_COLUMNS)
                        pair = vector([each.get() for each in tile.registers[register : register + 2]])
                        plane.store(place + row % height * _PATCH_COLUMNS, pair, aligned=True)
                    self.source.keep_apart(number)
            self.source.meet_warp()
            yield top.get(), left.get()
            # The next turn overwrites the patch.
            self.source.meet_warp()

    def _write_patch(
        self,
        output: Output,
        mend: Mend | None,
        planes: Sequence[Pointer],
        height: int,
        corner: tuple[Value, Value],
        failed: Variable,
    ) -> None:
        width = output.width
        across = min(32, _PATCH_COLUMNS // width)
        down, lane = 32 // across, thread_id() % 32
        together = min(height // down, 4 if width > 1 else 8)

        def sums_at(row: Value, column: Value) -> list[Value]:
            places = [_in_patch(row, column + part) for part in range(0, width, 4)]
            return [vector([plane.load(at, min(width, 4), aligned=True) for at in places]) for plane in planes]

        for column in loop(lane % across * width, _PATCH_COLUMNS, across * width, unroll=1, never_empty=True):
            for first in loop(lane // across, height, together * down, name="line", unroll=1, never_empty=True):
                lines = (first + number * down for number in range(together))
                cells = ((corner[0] + line, functools.partial(sums_at, line, column)) for line in lines)
                finish_cells(output, self.block, corner[1] + column, cells, mend, failed)

"""Hopper's `wgmma`, after the PTX ISA's "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".

Four warps multiply tiles that stay in local memory, in a swizzled layout, while they go on with other work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn, cast

from anygpu.lang.atoms import hopper_twins
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia import mma_m16n8k16
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.control import Variable, assembly, thread_id
from anygpu.lang.dtypes import DType, bfloat16, uint16, uint32, uint64
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.staged import Split, Staging
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, let

#: Starts a line that only the sm_90a target accepts. No build option selects that target, so the line passes the
#: driver's front end as a comment, and the runtime then rewrites the PTX.
HIDDEN = "//sm_90a "
#: The swizzle repeats after this many bytes, and hardware applies it to absolute addresses.
_PATTERN_BYTES = 1024
_LONGEST_LINE = 64


def hidden(template: str, *inputs: Value | Pointer, updated: Sequence[Variable] = ()) -> None:
    """Instructions for sm_90a, on one line."""
    assembly(f"\n{HIDDEN}{template}\n", *inputs, updated=updated, touches_memory=True)


@dataclass(frozen=True)
class SwizzledTile(Tile):
    """Panels of lines of `pitch` elements, 32 or 64. In each, a line's 16-byte chunks trade places by its number."""

    panel_length: int = 0

    def _oriented(self, row: Int, column: Int) -> tuple[Int, Int]:
        return (row, column) if self.row_major else (column, row)

    def index(self, row: Int, column: Int) -> Int:
        """Without the swizzle, as descriptors want it."""
        line, along = self._oriented(row, column)
        return along // self.pitch * self.panel_length + line * self.pitch + along % self.pitch

    def beside(self, lane: tuple[Int, Int], offset: tuple[int, int]) -> Tile:
        # Whole periods of the pattern become constant offsets, so that a lane keeps few addresses in registers.
        periods = self._oriented(8, self.pitch)
        rests = [step % period for step, period in zip(offset, periods, strict=True)]
        plain = self.index(lane[0] + rests[0], lane[1] + rests[1])
        swizzled = plain ^ (plain >> 3 & self.pitch - 8)
        return replace(self, pointer=self.pointer + swizzled + self.index(offset[0] - rests[0], offset[1] - rests[1]))

    def descriptor(self, address: Value) -> Value:
        leading = 16 if self.row_major else 2 * self.panel_length
        stride, mode = 16 * self.pitch, {64: 1, 32: 2}[self.pitch]
        low = (address >> 4) | (leading >> 4 << 16)
        return low.to(uint64) | (stride >> 4 << 32 | mode << 62)


@dataclass(frozen=True)
class SwizzledStaging(Staging):
    emulated: bool = False
    alignment = _PATTERN_BYTES

    @property
    def plane_length(self) -> int:
        return self.rows * self.depth

    def tile(self, memory: Pointer) -> Tile:
        lines, along = (self.rows, self.depth) if self.row_major else (self.depth, self.rows)
        pitch = math.gcd(along, _LONGEST_LINE)
        return SwizzledTile(
            memory.view(self.dtype), self.depth, pitch, self.row_major, self.plane_length, lines * pitch
        )

    def publish(self) -> None:
        """The matrix units read local memory by another route than the stores took."""
        if not self.emulated:
            assembly("fence.proxy.async.shared::cta;", touches_memory=True)


@dataclass(frozen=True)
class WarpgroupAtom(Atom):
    """64 x 64 x 16, or half as wide. Copies side by side become one wider instruction, so one team lies across."""

    element: DType = bfloat16
    emulated: bool = False
    lag = 1

    @property
    def in_each_warp(self) -> Atom:
        """The instruction whose layouts a warp's share of the sums has, and of a left operand in registers."""
        return mma_m16n8k16(self.element, self.emulated)

    def staging(self, rows: int, depth: int, row_major: bool, planes: int = 1, split: Split | None = None) -> Staging:
        return SwizzledStaging(rows, depth, self.operand, row_major, planes, split, emulated=self.emulated)

    def reads_lines_of(self, length: int) -> bool:
        return length == 32 or length % _LONGEST_LINE == 0

    def sums(self, grid: Layout, dtype: DType, unroll: int | None) -> RegisterTile:
        return _WarpgroupTile(self, grid, dtype, unroll)

    def check(self, grid: Layout, depth: int) -> None:
        if depth not in (32, 64) or any(digit.columns and digit.extent > 1 for digit in grid.lanes):
            raise ValueError(f"{self.name} needs slices of 32 or 64, and one team across")
        if self.c.repeated(grid).shape[1] not in (32, 64, 128, 192, 256):
            raise ValueError(f"{self.name} needs 32 columns, or a multiple of 64 up to 256")

    def multiply(self, a: Tile | Sequence[Value], b: Tile, sums: Sequence[Variable], *, accumulates: bool) -> None:
        """Start a product, within a `group`. Tiles come from this atom's `staging`; `a` may be four words instead."""
        address = hopper_twins.address if self.emulated else lambda pointer: let(uint32, 1, "address", pointer)
        staged, words = ([a, b], []) if isinstance(a, Tile) else ([b], list(a))
        tiles = cast(list[SwizzledTile], staged)
        descriptors = [tile.descriptor(address(tile.pointer)) for tile in tiles]
        transposed = [not tile.row_major for tile in tiles]
        if self.emulated:
            hopper_twins.wgmma(self.element, words, descriptors, transposed, sums, accumulates=accumulates)
            return
        kind, count = "bf16" if self.element is bfloat16 else "f16", len(sums)
        names = [f"%{number}" for number in range(count + len(words) + len(tiles))]
        left = f"{{{', '.join(names[count:-1])}}}" if words else names[count]
        instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{kind}.{kind}"
        flags = ", ".join(f"{flag:d}" for flag in transposed)
        operands = f"{{{', '.join(names[:count])}}}, {left}, {names[-1]}, keep, 1, 1, {flags}"
        hidden(
            f"{{ .reg .pred keep; setp.ne.b32 keep, {accumulates:d}, 0; {instruction} {operands}; }}",
            *words,
            *descriptors,
            updated=sums,
        )

    def _order(self, instruction: str, registers: Sequence[Variable] = ()) -> None:
        if not self.emulated:
            hidden(instruction, updated=registers)

    @contextmanager
    def group(self, sums: Sequence[Variable]) -> Iterator[None]:
        """The products started inside count as one for `wait`."""
        # Earlier writes to the registers must land before the matrix units use them.
        self._order("wgmma.fence.sync.aligned;", sums)
        yield
        self._order("wgmma.commit_group.sync.aligned;")

    def wait(self, pending: int, sums: Sequence[Variable]) -> None:
        self._order(f"wgmma.wait_group.sync.aligned {pending};", sums)


def _no_fragments(*operands: object) -> NoReturn:
    raise TypeError("wgmma reads its operands from local memory; use its `sums`")


@functools.cache
def wgmma(dtype: DType, emulated: bool, columns: int = 64) -> WarpgroupAtom:
    a, b = (Layout((Digit(128),), (Digit(lines, rows=1), Digit(16, columns=1))) for lines in (64, columns))
    lanes = Digit(4, columns=2), Digit(8, rows=1), Digit(4, rows=16)
    sums = Layout(lanes, (Digit(2, columns=1), Digit(2, rows=8), Digit(columns // 8, columns=8)))
    return WarpgroupAtom(
        f"wgmma.{dtype}", uint16, a, b, sums, _no_fragments, _no_fragments, dtype, emulated, lanes=Lanes(emulated)
    )


class _WarpgroupTile(RegisterTile):
    """Sums that the matrix units update in the background. They may be read only after `wait`."""

    _atom: WarpgroupAtom

    def add_product(self, a: Tile, b: Tile, *, afresh: bool = False) -> None:
        assert isinstance(a.columns, int)
        rows = sorted({row for row, _ in self._grid.register_offsets()})
        count = len(self.registers) // len(rows)
        team = a.index(64, 0) * self._grid.lane_offset(thread_id() // 128)[0]
        mine = replace(a, pointer=a.pointer + team)
        with self._atom.group(self.registers):
            for k in range(0, a.columns, self._atom.depth):
                for position, row in enumerate(rows):
                    sums = self.registers[position * count : (position + 1) * count]
                    self._atom.multiply(mine.at(64 * row, k), b.at(0, k), sums, accumulates=k > 0 or not afresh)

    def wait(self, pending: int = 0) -> None:
        self._atom.wait(pending, self.registers)

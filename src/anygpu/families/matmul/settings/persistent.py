"""The persistent schedules that a device has, and the products that repay them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from anygpu.compiler.index import ceil_div
from anygpu.families.matmul.kernel import BlockSizes, Shape
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.schedules.persistent import Persistent, PersistentPieces
from anygpu.families.matmul.settings.tilings import Tiling, copies, fits
from anygpu.lang.atoms import hopper
from anygpu.lang.atoms.hopper_copies import TENSOR_COPIES
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float16, float32, float32_pieces

#: Each with its number of crews. 192 columns fill the chip where 256 leave the last wave half empty.
_TOGETHER = (Tiling((2, 1), (1, 4), 64, 4), 1), (Tiling((2, 1), (1, 3), 64, 4), 1), (Tiling((2, 1), (1, 2), 64, 6), 1)
_IN_TURN = (Tiling((1, 1), (2, 2), 64, 6), 2), (Tiling((1, 1), (1, 4), 64, 4), 2)
_IN_PIECES = (Tiling((2, 1), (1, 2), 64, 3), 1), (Tiling((2, 1), (1, 1), 64, 4), 1)
_EMULATED, _EMULATED_IN_PIECES = ((Tiling((1, 1), (1, 2), 64, 3), 2),), ((Tiling((1, 1), (1, 1), 64, 3), 1),)
#: Products of fewer multiply-adds take about as long as making the maps and filling the stages.
_LEAST_WORK = 1 << 31
#: Crews in turn hide the epilogue, but their smaller blocks read a third more. Up to these depths the first should
#: weigh more: for a plain store, and for one that other operators have joined.
_PLAIN_DEPTH, _FUSED_DEPTH = 448, 2048
#: A panel of a computed matrix stays in Hopper's second-level cache, and holds whole blocks.
_PANEL_BYTES, _PANEL_MULTIPLE = 32 << 20, 256
#: With more vectors, several workgroups would each unpack the same weights.
_MOST_UNPACKING_ONCE = 128


def without_tensor_copies(capabilities: Capabilities) -> Capabilities:
    return replace(capabilities, instructions=capabilities.instructions - {TENSOR_COPIES})


def _available(
    kind: type[Persistent], tilings: Sequence[tuple[Tiling, int]], dtype: DType, capabilities: Capabilities
) -> list[Persistent]:
    atom = hopper.wgmma(dtype, capabilities.emulated)
    # A launch that keeps every compute unit to its end cannot be cut short for a watchdog.
    if not {TENSOR_COPIES, atom.name} <= capabilities.instructions or capabilities.has_watchdog:
        return []
    made = (
        kind(atom, copies(teams, repeats, atom.c.lane_count), depth, stages, crews=crews)
        for (teams, repeats, depth, stages), crews in tilings
    )
    return [schedule for schedule in made if fits(schedule, capabilities)]


def schedules(dtype: DType, capabilities: Capabilities) -> list[Persistent]:
    """Of those with two crews, only the first is a default."""
    return _available(Persistent, _EMULATED if capabilities.emulated else _TOGETHER + _IN_TURN, dtype, capabilities)


def in_pieces(capabilities: Capabilities) -> list[Persistent]:
    """For float32, from the largest block down."""
    tilings = _EMULATED_IN_PIECES if capabilities.emulated else _IN_PIECES
    return _available(PersistentPieces, tilings, float16, capabilities)


def offered(dtype: DType, capabilities: Capabilities) -> list[Persistent]:
    """Those of a dtype in the tuner's table."""
    return in_pieces(capabilities) if dtype is float32_pieces else schedules(dtype, capabilities)


def repays(schedule: GpuSchedule, shape: Shape, blocks: BlockSizes, capabilities: Capabilities) -> bool:
    """Whether the blocks fill most of the chip, and most of each block is wanted."""
    is_wide = 3 * min(shape.rows, shape.columns) > 2 * min(schedule.shape)
    is_large = math.prod(shape) * schedule.planes >= _LEAST_WORK
    return capabilities.emulated or (is_wide and is_large and 3 * blocks.groups(shape) > 2 * capabilities.compute_units)


def in_turn(shape: Shape, dtype: DType, capabilities: Capabilities, *, fused: bool) -> Persistent | None:
    """The schedule with two crews, if it should be faster than those with one."""
    schedule = next((each for each in schedules(dtype, capabilities) if each.crews > 1), None)
    if schedule is None or shape.depth > (_FUSED_DEPTH if fused else _PLAIN_DEPTH):
        return None
    has_turns = BlockSizes(*schedule.shape, shape.depth).groups(shape) >= 2 * capabilities.compute_units
    return schedule if has_turns else None


def panel_lines(vectors: int, lines: int, depth: int, dtype: DType, capabilities: Capabilities) -> int | None:
    """How many lines of a computed matrix to expand at a time, if its product needs memory to reach its full speed."""
    needs_memory = schedules(dtype, capabilities) or (dtype is float32 and capabilities.compensates)
    most = _PANEL_BYTES // (depth * dtype.size) // _PANEL_MULTIPLE * _PANEL_MULTIPLE
    if not (needs_memory and most and vectors > _MOST_UNPACKING_ONCE):
        return None
    return ceil_div(lines, ceil_div(lines, most) * _PANEL_MULTIPLE) * _PANEL_MULTIPLE

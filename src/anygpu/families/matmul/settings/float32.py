"""How a float32 product is computed: by FMA, or in pieces on the matrix units where that is faster."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.compiler.index import ceil_div
from anygpu.families.matmul.compensated import ThreePieces, TwoPieces
from anygpu.families.matmul.kernel import BlockSizes, Shape
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.settings import persistent
from anygpu.families.matmul.settings.choice import best_fitting, best_persistent
from anygpu.families.matmul.settings.shape_classes import shape_class
from anygpu.families.matmul.settings.space import TABLE
from anygpu.families.matmul.settings.tilings import Unit, copies, fits, is_narrow, matrix_unit, narrow_unit
from anygpu.lang.atoms.atom import fma
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import bfloat16, float16, float32, float32_pieces

#: Below this depth FMA's own error is smaller than that of the pieces.
_SHORTEST_DEPTH = 128
#: Three pieces of a deeper slice would not fit in local memory.
_SPLIT_DEPTH = 32
# Costs in multiply-adds by FMA, as on an H100: of packing one element, and of one launch for each compute unit.
_PACKING_COST = 70
_LAUNCH_COST = 1 << 20
#: What a multiply-add in two and in three pieces costs, in those of the matrix units at their peak.
_TWO_PIECES_COST, _THREE_PIECES_COST = 4, 8
#: The same for a unit of `_busy_time`, fitted to an H200's launches.
_TWO_PIECES_PACE, _THREE_PIECES_PACE = 2.6, 6
#: Emulated products have no cost to go by. From this depth on they are packed.
_EMULATED_PACKING_DEPTH = 136


class Packing(NamedTuple):
    """What it takes to pack both operands in two pieces."""

    elements: int
    launches: int


class Compensation(NamedTuple):
    blocks: BlockSizes
    #: None where packing the operands would cost more than it saves.
    two_pieces: GpuSchedule | None
    #: None where the matrix units lack bfloat16, or local memory is short.
    three_pieces: GpuSchedule | None
    plain: GpuSchedule


def _staged(unit: Unit, capabilities: Capabilities) -> Iterator[GpuSchedule]:
    return (each for tiling in unit.in_pieces if fits(each := unit.schedule(tiling, TwoPieces), capabilities))


def _three_pieces_like(schedule: GpuSchedule, capabilities: Capabilities) -> GpuSchedule | None:
    """Over the same block, by the same teams."""
    for unit in matrix_unit(bfloat16, capabilities), narrow_unit(bfloat16, capabilities):
        if unit and unit.atom.c == schedule.atom.c:
            depth, stages = (_SPLIT_DEPTH // 2, 1) if unit.atom.is_opaque else (_SPLIT_DEPTH, 2 + unit.atom.lag)
            three_pieces = ThreePieces(unit.atom, schedule.copies, depth, stages)
            return three_pieces if fits(three_pieces, capabilities) else None
    return None


def _plain_like(schedule: GpuSchedule) -> GpuSchedule:
    """FMA over the same block, by the same teams."""
    (rows, columns), threads = schedule.shape, schedule.atom.c.lane_count * schedule.copies.lane_count
    side = 4 if rows * columns >= 16 * threads else 2
    across = max(min(16, columns // side), threads * side // rows)
    teams = threads // across, across
    grid = copies(teams, (rows // side // teams[0], columns // side // across), 1)
    return GpuSchedule(fma(float32, side, side), grid, max(8, threads // min(rows, columns)))


def around(two_pieces: GpuSchedule, blocks: BlockSizes, capabilities: Capabilities) -> Compensation:
    """With the ways for the blocks that two pieces cannot serve."""
    return Compensation(blocks, two_pieces, _three_pieces_like(two_pieces, capabilities), _plain_like(two_pieces))


def _one_group_a_block(shape: Shape, capabilities: Capabilities) -> tuple[GpuSchedule, BlockSizes] | None:
    narrow = narrow_unit(float16, capabilities) if is_narrow(shape, capabilities) else None
    unit = narrow or matrix_unit(float16, capabilities)
    schedules = list(_staged(unit, capabilities)) if unit else []
    return best_fitting(schedules, shape, capabilities) if schedules else None


def default(shape: Shape, capabilities: Capabilities) -> tuple[GpuSchedule, BlockSizes] | None:
    """The schedule for two pieces, where no tuning result names one."""
    schedules = persistent.in_pieces(capabilities)
    if schedules and BlockSizes(*schedules[0].shape, shape.depth).groups(shape) >= capabilities.compute_units:
        # Local memory cannot feed the matrix units in narrower blocks, which are only for filling the chip.
        schedules = schedules[:1]
    return best_persistent(schedules, shape, capabilities) or _one_group_a_block(shape, capabilities)


def compensation(
    shape: Shape, packing: Packing | None, in_vectors: bool, capabilities: Capabilities
) -> Compensation | None:
    """None where FMA is as fast. `in_vectors` says that the operands can be read in whole vectors as they lie."""
    if not capabilities.compensates or shape.depth < _SHORTEST_DEPTH:
        return None
    if not (staged := _one_group_a_block(shape, capabilities)):
        return None
    unpacked = around(*staged, capabilities)._replace(two_pieces=None)
    allows_three = in_vectors and unpacked.three_pieces is not None
    pieces = _cheapest_pieces(shape, unpacked.blocks, packing, allows_three, capabilities)
    if pieces != 2:
        return unpacked if pieces == 3 else None
    tuned = TABLE.schedule_for(shape_class(shape, capabilities), float32_pieces, capabilities)
    chosen = best_fitting([tuned], shape, capabilities) if tuned else default(shape, capabilities) or staged
    found = around(*chosen, capabilities)
    # Stores of single pieces would narrow the cells of local memory, and slow down the first way too.
    return found._replace(three_pieces=None) if chosen[0].atom.is_opaque and not in_vectors else found


def _busy_time(shape: Shape, blocks: BlockSizes, capabilities: Capabilities) -> float:
    """The time of all compute units: in whole waves of whole blocks, with their loads and their epilogues."""
    units = capabilities.compute_units
    block = (blocks.rows * blocks.columns + 32 * (blocks.rows + blocks.columns)) * (blocks.depth + 128)
    return ceil_div(blocks.groups(shape), units) * units * block / capabilities.matrix_speedup


def _cheapest_pieces(
    shape: Shape, blocks: BlockSizes, packing: Packing | None, allows_three: bool, capabilities: Capabilities
) -> int:
    if capabilities.emulated:
        return 3 if allows_three and shape.depth < _EMULATED_PACKING_DEPTH else 2 if packing else 1
    work, launch = math.prod(shape), _LAUNCH_COST * capabilities.compute_units
    on_units = work / capabilities.matrix_speedup
    packed = _PACKING_COST * packing.elements + packing.launches * launch if packing else math.inf
    # The kernel for three takes longer to compile, which tiny products do not repay.
    if allows_three and _THREE_PIECES_COST * on_units + launch // 16 < work:
        saved = (_THREE_PIECES_PACE - _TWO_PIECES_PACE) * _busy_time(shape, blocks, capabilities)
        return 2 if packed < saved else 3
    return 2 if _TWO_PIECES_COST * on_units + packed < work else 1


def repacking_pays(shape: Shape, packed_elements: int, capabilities: Capabilities) -> bool:
    """Whether to copy half-precision operands into whole vectors, without which matrix units run at a fifth."""
    work = shape.batch * shape.rows * shape.columns * shape.depth
    cost = _PACKING_COST // 3 * packed_elements + _LAUNCH_COST * capabilities.compute_units
    return capabilities.emulated or 4 * work > cost * capabilities.matrix_speedup

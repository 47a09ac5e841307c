"""The schedule and block sizes of a matrix product: a tuning result if there is one, and else a default."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from anygpu.compiler.index import ceil_div
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule, Shape
from anygpu.families.matmul.schedules.broadcast import Broadcast
from anygpu.families.matmul.schedules.cpu import CpuSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule, Overlapped
from anygpu.families.matmul.schedules.persistent import Persistent
from anygpu.families.matmul.settings import persistent
from anygpu.families.matmul.settings.shape_classes import shape_class
from anygpu.families.matmul.settings.space import TABLE
from anygpu.families.matmul.settings.tilings import cpu_schedule, fits, is_narrow, narrow_unit, served_as, unit_for
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType

#: A split shorter than this does not repay its partial sums and the launch that adds them.
_SHORTEST_SPLIT = 512
#: Fewer multiply-adds than this are not worth waking another core.
_CPU_GRAIN = 1 << 20


def _share(length: int, parts: int, multiple: int) -> int:
    return ceil_div(ceil_div(length, parts), multiple) * multiple


def choose(shape: Shape, dtype: DType, capabilities: Capabilities) -> tuple[ProductSchedule, BlockSizes]:
    """`tfloat32` allows TF32 products of float32 operands."""
    dtype = served_as(dtype, capabilities)
    if schedule := tuned(shape, dtype, capabilities):
        return schedule, blocks_for(schedule, shape, capabilities)
    return default(shape, dtype, capabilities)


def tuned(shape: Shape, dtype: DType, capabilities: Capabilities) -> ProductSchedule | None:
    return TABLE.schedule_for(shape_class(shape, capabilities), served_as(dtype, capabilities), capabilities)


def default(shape: Shape, dtype: DType, capabilities: Capabilities) -> tuple[ProductSchedule, BlockSizes]:
    if capabilities.in_software and not capabilities.instructions:
        return Broadcast(), blocks_for(Broadcast(), shape, capabilities)
    if capabilities.parallel_groups:
        if found := best_persistent(persistent.schedules(dtype, capabilities), shape, capabilities):
            return _in_turn(shape, dtype, capabilities, fused=False) or found
        narrow = narrow_unit(dtype, capabilities) if is_narrow(shape, capabilities) else None
        schedules = [narrow.schedule(narrow.tiers[0][0])] if narrow else gpu_schedules(dtype, capabilities)
        return best_fitting(schedules, shape, capabilities)
    schedule = cpu_schedule(dtype, capabilities)
    return schedule, _cpu_blocks(schedule, shape, capabilities)


def _broadcast_blocks(schedule: Broadcast, shape: Shape, capabilities: Capabilities) -> BlockSizes:
    whole = BlockSizes(schedule.rows, schedule.columns, shape.depth)
    splits = min(capabilities.compute_units // whole.groups(shape), shape.depth // _SHORTEST_SPLIT)
    return whole._replace(depth=_share(shape.depth, max(splits, 1), schedule.depth))


def best_persistent(
    schedules: Sequence[Persistent], shape: Shape, capabilities: Capabilities
) -> tuple[GpuSchedule, BlockSizes] | None:
    """None where a workgroup for each block should be faster."""
    if not schedules:
        return None
    schedule, blocks = best_fitting([each for each in schedules if each.crews == 1] or schedules, shape, capabilities)
    return (schedule, blocks) if persistent.repays(schedule, shape, blocks, capabilities) else None


def _in_turn(
    shape: Shape, dtype: DType, capabilities: Capabilities, *, fused: bool
) -> tuple[ProductSchedule, BlockSizes] | None:
    schedule = persistent.in_turn(shape, dtype, capabilities, fused=fused)
    return (schedule, BlockSizes(*schedule.shape, shape.depth)) if schedule else None


def if_fused(
    chosen: ProductSchedule, shape: Shape, dtype: DType, capabilities: Capabilities
) -> tuple[ProductSchedule, BlockSizes] | None:
    """What is better than the `chosen` schedule under a long epilogue, if anything is."""
    return _in_turn(shape, dtype, capabilities, fused=True) if isinstance(chosen, Persistent) else None


def blocks_for(schedule: ProductSchedule, shape: Shape, capabilities: Capabilities) -> BlockSizes:
    if isinstance(schedule, CpuSchedule):
        return _cpu_blocks(schedule, shape, capabilities)
    if isinstance(schedule, Broadcast):
        return _broadcast_blocks(schedule, shape, capabilities)
    return best_fitting([cast(GpuSchedule, schedule)], shape, capabilities)[1]


def _cpu_blocks(schedule: CpuSchedule, shape: Shape, capabilities: Capabilities) -> BlockSizes:
    cores = capabilities.compute_units

    def cost(blocks: BlockSizes) -> float:
        """Products, packing and writing, in multiply-adds of the busiest core."""
        packing = 24 * (blocks.rows + blocks.columns)
        writing = (32 if blocks.depth >= shape.depth else 96) * blocks.rows * blocks.columns
        rounds = ceil_div(blocks.groups(shape), cores)
        return rounds * ((blocks.rows * blocks.columns + packing) * blocks.depth + writing)

    if math.prod(shape) < _CPU_GRAIN:
        cores = 1
    fewest_down = ceil_div(shape.rows, schedule.most_rows)
    fewest_across = ceil_div(shape.columns, schedule.most_columns)
    extra = sorted({0, 1, 2, 3, *(1 << power for power in range(cores.bit_length()))})
    candidates = [
        BlockSizes(
            _share(shape.rows, fewest_down + down, schedule.row_multiple),
            _share(shape.columns, fewest_across + across, schedule.register_columns),
            shape.depth,
        )
        for down in extra
        for across in extra
    ]
    if shape.depth >= 16 * _SHORTEST_SPLIT and candidates[0].groups(shape) < cores:
        candidates.append(candidates[0]._replace(depth=_share(shape.depth, cores, schedule.width)))
    return min(candidates, key=cost)


def gpu_schedules(dtype: DType, capabilities: Capabilities) -> list[GpuSchedule]:
    """The schedules that fit the device, from the fastest on large problems to the finest.

    The self-test proves the instructions that these need.
    """
    unit = unit_for(dtype, capabilities)
    tiers = [unit.schedule(each, Overlapped) for each in unit.overlapped], *(map(unit.schedule, t) for t in unit.tiers)
    fitting = ([each for each in tier if fits(each, capabilities)] for tier in tiers)
    return [tier[0] for tier in fitting if tier]


def best_fitting(
    schedules: Sequence[GpuSchedule], shape: Shape, capabilities: Capabilities
) -> tuple[GpuSchedule, BlockSizes]:
    """The schedule and the split of the depth under which the busiest compute unit finishes first."""
    units = capabilities.compute_units
    most_splits = shape.depth // _SHORTEST_SPLIT if shape.depth >= 2 * _SHORTEST_SPLIT else 1
    # Loading and writing weigh more beside matrix units than beside FMA.
    weight = 1 if schedules[0].atom.depth == 1 else 4 // schedules[0].planes
    # A persistent product is faster, and adding its partial sums is not.
    per_sum = 64 * weight * (5 if isinstance(schedules[0], Persistent) else 1)

    def cost(option: tuple[GpuSchedule, BlockSizes]) -> float:
        blocks = option[1]
        area, splits = blocks.rows * blocks.columns, blocks.splits(shape)
        block = (area + 16 * weight * (blocks.rows + blocks.columns)) * (blocks.depth + 32 * weight)
        adding = per_sum * splits * math.prod(shape[:3]) / units + weight * (1 << 21) if splits > 1 else 0
        return ceil_div(blocks.groups(shape), units) * block + adding

    options = []
    for schedule in schedules:
        whole = BlockSizes(*schedule.shape, shape.depth)
        # A lone warpgroup leaves its unit idle at every wait, which a second one fills if the sum is long enough.
        is_lone = schedule.atom.lag and schedule.group_size == schedule.atom.c.lane_count
        fewest = 2 if is_lone and whole.groups(shape) * shape.depth >= 16 * _SHORTEST_SPLIT * units else 1
        counts = {1, *(min(most_splits, waves * units // whole.groups(shape)) for waves in range(fewest, 5))} - {0}
        options += [(schedule, whole._replace(depth=_share(shape.depth, n, schedule.depth))) for n in sorted(counts)]
    return min(options, key=cost)

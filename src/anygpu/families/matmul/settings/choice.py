"""The schedule and block sizes of a matrix product: a tuning result if there is one, and else a default."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

from anygpu.compiler.index import ceil_div
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule, Shape
from anygpu.families.matmul.schedules.cpu import CpuSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.settings.shape_classes import shape_class
from anygpu.families.matmul.settings.space import TABLE
from anygpu.families.matmul.settings.tilings import cpu_schedule, fits, served_as, unit_for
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
    if capabilities.parallel_groups:
        return best_fitting(gpu_schedules(dtype, capabilities), shape, capabilities)
    schedule = cpu_schedule(dtype, capabilities)
    return schedule, _cpu_blocks(schedule, shape, capabilities)


def blocks_for(schedule: ProductSchedule, shape: Shape, capabilities: Capabilities) -> BlockSizes:
    if isinstance(schedule, CpuSchedule):
        return _cpu_blocks(schedule, shape, capabilities)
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
    fitting = ([each for each in map(unit.schedule, tier) if fits(each, capabilities)] for tier in unit.tiers)
    return [tier[0] for tier in fitting if tier]


def best_fitting(
    schedules: Sequence[GpuSchedule], shape: Shape, capabilities: Capabilities
) -> tuple[GpuSchedule, BlockSizes]:
    """The schedule and the split of the depth under which the busiest compute unit finishes first."""
    units = capabilities.compute_units
    most_splits = shape.depth // _SHORTEST_SPLIT if shape.depth >= 2 * _SHORTEST_SPLIT else 1
    # Loading and writing weigh more beside matrix units than beside FMA.
    weight = 1 if schedules[0].atom.depth == 1 else 4 // schedules[0].planes

    def cost(option: tuple[GpuSchedule, BlockSizes]) -> float:
        blocks = option[1]
        area, splits = blocks.rows * blocks.columns, blocks.splits(shape)
        block = (area + 16 * weight * (blocks.rows + blocks.columns)) * (blocks.depth + 32 * weight)
        adding = 64 * weight * splits * math.prod(shape[:3]) / units + weight * (1 << 21) if splits > 1 else 0
        return ceil_div(blocks.groups(shape), units) * block + adding

    options = []
    for schedule in schedules:
        whole = BlockSizes(*schedule.shape, shape.depth)
        counts = {1, *(min(most_splits, waves * units // whole.groups(shape)) for waves in (1, 2, 3, 4))} - {0}
        options += [(schedule, whole._replace(depth=_share(shape.depth, n, schedule.depth))) for n in sorted(counts)]
    return min(options, key=cost)

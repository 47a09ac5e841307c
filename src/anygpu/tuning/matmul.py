"""Default schedules and block sizes for the matrix product."""

from __future__ import annotations

import math

from anygpu.kernels.cpu_schedule import CpuSchedule
from anygpu.kernels.gpu_schedule import GpuSchedule
from anygpu.kernels.matmul import Blocks, Schedule, Shape
from anygpu.lang.atoms.atom import fma
from anygpu.lang.atoms.nvidia import AsyncCopy, mma_m16n8k16
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Factor, Layout

#: A split shorter than this does not repay its partial sums and the launch that adds them.
_SHORTEST_SPLIT = 512
#: Fewer multiply-adds than this are not worth waking another core.
_CPU_GRAIN = 1 << 20


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _share(length: int, parts: int, multiple: int) -> int:
    return _ceil(_ceil(length, parts), multiple) * multiple


def choose(shape: Shape, dtype: DType, capabilities: Capabilities) -> tuple[Schedule, Blocks]:
    return (_for_gpu if capabilities.parallel_groups else _for_cpu)(shape, dtype, capabilities)


def _for_cpu(shape: Shape, dtype: DType, capabilities: Capabilities) -> tuple[Schedule, Blocks]:
    size = dtype.computed_as.size
    # AVX-512 has 32 vector registers, and narrower units have 16.
    register_rows = 8 if capabilities.vector_bytes == 64 else 6
    rows, columns, depth = (384, 1024 // size, 256) if capabilities.private_bytes >> 20 else (96, 512 // size, 256)
    schedule = CpuSchedule(capabilities.vector_bytes // size, register_rows, 2, rows * 4 // size, columns, depth)
    cores = capabilities.compute_units

    def cost(blocks: Blocks) -> float:
        """Products, packing and writing, in multiply-adds of the busiest core."""
        packing = 24 * (blocks.rows + blocks.columns)
        writing = (32 if blocks.depth >= shape.depth else 96) * blocks.rows * blocks.columns
        return _ceil(blocks.groups(shape), cores) * ((blocks.rows * blocks.columns + packing) * blocks.depth + writing)

    if math.prod(shape) < _CPU_GRAIN:
        cores = 1
    fewest_down, fewest_across = _ceil(shape.rows, schedule.most_rows), _ceil(shape.columns, schedule.most_columns)
    extra = sorted({0, 1, 2, 3, *(1 << power for power in range(cores.bit_length()))})
    candidates = [
        Blocks(
            _share(shape.rows, fewest_down + down, schedule.register_rows),
            _share(shape.columns, fewest_across + across, schedule.register_columns),
            shape.depth,
        )
        for down in extra
        for across in extra
    ]
    if shape.depth >= 16 * _SHORTEST_SPLIT and candidates[0].groups(shape) < cores:
        candidates.append(candidates[0]._replace(depth=_share(shape.depth, cores, schedule.width)))
    return schedule, min(candidates, key=cost)


def copies(teams: tuple[int, int], repeats: tuple[int, int], team_lanes: int) -> Layout:
    """`teams` down and across, each with `repeats` copies of the atom."""
    down, across = teams
    # Single lanes are gathered 4 down by 8 across, so that 32 neighbours read few distinct vectors.
    near_down, near_across = (min(down, 4), min(across, 8)) if team_lanes == 1 else (1, 1)
    return Layout(
        lanes=(
            Factor(near_across, columns=1),
            Factor(near_down, rows=1),
            Factor(across // near_across, columns=near_across),
            Factor(down // near_down, rows=near_down),
        ),
        elements=(Factor(repeats[1], columns=across), Factor(repeats[0], rows=down)),
    )


def gpu_schedules(dtype: DType, capabilities: Capabilities) -> list[GpuSchedule]:
    """The schedules that fit the device, from the fastest on large problems to the finest."""
    if f"mma.m16n8k16.{dtype}" in capabilities.instructions:
        atom, copy = mma_m16n8k16(dtype, capabilities.emulated), AsyncCopy(capabilities.emulated)
        if capabilities.emulated:
            # Each twin has two barriers, and PoCL's compile time grows steeply with their number.
            return [GpuSchedule(atom, copies((2, 2), (1, 2), 32), 32, 3, copy)]
        tiers = [
            [
                GpuSchedule(atom, copies((2, 2), (4, 8), 32), depth, stages, copy)
                for depth, stages in ((64, 3), (32, 2))
            ],
            [
                GpuSchedule(atom, copies((2, 2), (2, 4), 32), depth, stages, copy)
                for depth, stages in ((64, 3), (32, 3))
            ],
        ]
    else:
        width = 16 // dtype.computed_as.size
        atom = fma(dtype.computed_as, width, width)
        tiers = [
            [GpuSchedule(atom, copies((16, 16), (2, 2), 1), depth) for depth in (16, 8)],
            [GpuSchedule(atom, copies((16, 16), (1, 1), 1), 16)],
        ]
    fitting = ([schedule for schedule in tier if schedule.local_bytes <= capabilities.local_bytes] for tier in tiers)
    return [tier[0] for tier in fitting if tier]


def _for_gpu(shape: Shape, dtype: DType, capabilities: Capabilities) -> tuple[Schedule, Blocks]:
    units = capabilities.compute_units
    most_splits = max(1, shape.depth // _SHORTEST_SPLIT) if shape.depth >= 4 * _SHORTEST_SPLIT else 1
    for schedule in gpu_schedules(dtype, capabilities):
        blocks = Blocks(*schedule.shape, shape.depth)
        groups = blocks.groups(shape)
        fills_blocks = 2 * shape.rows > blocks.rows and 2 * shape.columns > blocks.columns
        if fills_blocks and 4 * groups * most_splits >= 3 * units:
            break
    splits = min(most_splits, 2 * units // groups) if 4 * groups < 3 * units else 1
    return schedule, blocks._replace(depth=_share(shape.depth, splits, schedule.depth))

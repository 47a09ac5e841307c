"""Default schedules and block sizes for the matrix product."""

from __future__ import annotations

import math

from anygpu.kernels.cpu_schedule import CpuSchedule
from anygpu.kernels.gpu_schedule import GpuSchedule
from anygpu.kernels.matmul import Blocks, Schedule, Shape
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float32, tfloat32
from anygpu.tuning.tilings import fits, matrix_unit, plain_unit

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


def gpu_schedules(dtype: DType, capabilities: Capabilities) -> list[GpuSchedule]:
    """The schedules that fit the device, from the fastest on large problems to the finest.

    `tfloat32` asks for TF32 products of float32 operands, and gets float32's schedules where there are none.
    """
    unit = matrix_unit(dtype, capabilities)
    if not unit and dtype is tfloat32:
        return gpu_schedules(float32, capabilities)
    unit = unit or plain_unit(dtype)
    fitting = ([each for each in map(unit.schedule, tier) if fits(each, capabilities)] for tier in unit.tiers)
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

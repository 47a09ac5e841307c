"""The GPU schedules of products that would leave most of the usual tiles empty: few vectors, and small matrices."""

from __future__ import annotations

from dataclasses import replace

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import LONGEST_CHAIN, group_size
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule, Shape
from anygpu.families.matmul.schedules.few_vectors import FewVectorsSchedule
from anygpu.families.matmul.schedules.small_matrices import SIDE, SmallMatricesSchedule
from anygpu.families.matmul.settings.tilings import Tiling, fits, matrix_unit, served_as, unit_for
from anygpu.lang.atoms import nvidia
from anygpu.lang.atoms.atom import fma
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float32, uint8
from anygpu.runtime.findings import THIN_PRODUCTS

_MOST_VECTORS = 32
#: A smaller matrix is better off in a loop that can fuse, or in a single tile.
_LEAST_ELEMENTS, _FEWEST_LINES, _LEAST_DEPTH = 1 << 16, 64, 256
#: With fewer elements than this for each compute unit, the caches repay reading a matrix again for further vectors.
_CACHED_ELEMENTS = 1 << 16
#: An H200's unit needs about this many bytes on their way to keep the memory busy: its bandwidth times its latency.
_BYTES_IN_FLIGHT = 24 << 10
#: What memory delivers at once. Splitting a long depth is better than reading less than this of each row.
_BURST_BYTES = 64
#: A split of fewer slices does not repay the launch that adds the partial sums.
_FEWEST_SLICES = 8
#: Staged tiles of 16 and of 32 vectors by 128 lines.
_NARROW_TILINGS = {16: Tiling((4, 32), (1, 1), 16), 32: Tiling((4, 32), (2, 1), 16)}


def choose(
    shape: Shape, dtype: DType, depth_is_fast: tuple[bool, bool], capabilities: Capabilities
) -> tuple[ProductSchedule, BlockSizes] | None:
    """None unless `suits`, or if the usual tiles serve better. `depth_is_fast` tells how each operand lies."""
    dtype = served_as(dtype, capabilities)
    if not suits(shape, dtype, capabilities):
        return None
    if _are_small_matrices(shape, dtype, capabilities):
        size = min(128, group_size(capabilities))
        return SmallMatricesSchedule(size), BlockSizes(SIDE, SIDE, shape.depth, in_a_group=size)
    (vectors, lines), lines_are_rows = sorted(shape[1:3]), shape.rows > shape.columns
    way = lines_are_rows, depth_is_fast[not lines_are_rows]
    unit = matrix_unit(dtype, capabilities)
    if vectors > 1 and dtype.is_half and f"mma.m16n8k16.{dtype}" in capabilities.instructions:
        return _widest_that_fills(_on_matrix_units(vectors, dtype, way, capabilities), shape, dtype, capabilities)
    if vectors > 8 and shape.batch * lines * shape.depth >= _CACHED_ELEMENTS * capabilities.compute_units:
        # Arithmetic bounds these as much as memory does.
        return None if unit else _staged(vectors, shape, dtype, capabilities)
    return _widest_that_fills(_on_fma(vectors, dtype, way, capabilities), shape, dtype, capabilities)


def for_computed(
    shape: Shape, dtype: DType, computed_rows: bool, depth_is_fast: bool, capabilities: Capabilities
) -> tuple[ProductSchedule, BlockSizes] | None:
    """For a matrix that is computed as it is loaded. None if the usual tiles serve better."""
    vectors, lines = shape[1:3][::-1] if computed_rows else shape[1:3]
    if vectors > min(lines, _MOST_VECTORS) or _are_small_matrices(shape, dtype, capabilities):
        return None
    way, has_mma = (computed_rows, depth_is_fast), f"mma.m16n8k16.{dtype}" in capabilities.instructions
    if not suits(shape, dtype, capabilities) or (vectors > 8 and not has_mma):
        return None
    schedules = (_on_matrix_units if vectors > 1 and has_mma else _on_fma)(vectors, dtype, way, capabilities)
    if depth_is_fast and capabilities.is_real_gpu:
        # 32 codes of four bits fill a lane's widest load, and mostly have one scale.
        depth = 16 if capabilities.few_registers or schedules[0].lane_vectors > 2 else 32
        schedules = [replace(each, lane_lines=min(each.lane_lines, 4), lane_depth=depth) for each in schedules]
    return _widest_that_fills(schedules, shape, uint8, capabilities)


def suits(shape: Shape, dtype: DType, capabilities: Capabilities) -> bool:
    if not capabilities.parallel_groups or dtype.computed_as is not float32 or THIN_PRODUCTS in capabilities.turned_off:
        return False
    vectors, lines = sorted(shape[1:3])
    is_large = lines >= _FEWEST_LINES and shape.depth >= _LEAST_DEPTH and lines * shape.depth >= _LEAST_ELEMENTS
    return (is_large and vectors <= _MOST_VECTORS) or _are_small_matrices(shape, dtype, capabilities)


def least_batch(capabilities: Capabilities) -> int:
    """Of small matrices. The usual tiles finish fewer in a wave or two."""
    return max(128, 4 * capabilities.compute_units)


def _are_small_matrices(shape: Shape, dtype: DType, capabilities: Capabilities) -> bool:
    shorter, longer = sorted(shape[1:3])
    is_small = shorter > 1 and longer <= (16 if matrix_unit(dtype, capabilities) else 32) and shape.depth <= 64
    return is_small and shape.batch >= least_batch(capabilities)


def _on_fma(vectors: int, dtype: DType, way: tuple[bool, bool], capabilities: Capabilities) -> list[FewVectorsSchedule]:
    """From the most lines a workgroup to the fewest."""
    height = 1 if vectors == 1 else 4 if vectors <= 4 or capabilities.few_registers else 8
    # A lane's loads take 16 bytes, unless the sums would then leave them no registers.
    lines = 8 if dtype.is_half and not way[1] and height == 1 else 4
    depth = 8 if (height == 1 or dtype.is_half) and not capabilities.few_registers else 4
    size, atom = group_size(capabilities), fma(float32, 1, 1)
    return [FewVectorsSchedule(atom, *way, teams, size // teams, lines, height, depth) for teams in (8, 4, 2)]


def _on_matrix_units(
    vectors: int, dtype: DType, way: tuple[bool, bool], capabilities: Capabilities
) -> list[FewVectorsSchedule]:
    """From the most lines a workgroup to the fewest."""
    atom = nvidia.mma_m16n8k16(dtype, capabilities.emulated)
    teams = group_size(capabilities) // atom.c.lane_count
    if capabilities.emulated:
        # Each twin has two barriers, and PoCL's compile time grows steeply with their number.
        return [FewVectorsSchedule(atom, *way, 1, teams, 2, 1, 8)]
    eights = 1 if vectors <= 8 else 2 if vectors <= 16 else 4
    return [
        FewVectorsSchedule(atom, *way, 1, teams, lines, eights, depth) for lines, depth in ((8, 8), (4, 8), (2, 16))
    ]


def _widest_that_fills(
    schedules: list[FewVectorsSchedule], shape: Shape, dtype: DType, capabilities: Capabilities
) -> tuple[ProductSchedule, BlockSizes]:
    """More lines a workgroup read the vectors less often, and fewer keep more loads on their way."""
    # A single vector leaves registers for twice as many workgroups.
    wanted = capabilities.compute_units * _BYTES_IN_FLIGHT * (2 if schedules[0].vectors == 1 else 1)
    for schedule in schedules:
        whole = BlockSizes(*schedule.shape, shape.depth)
        in_flight = whole.groups(shape) * schedule.lines * schedule.depth * dtype.size
        slices = ceil_div(shape.depth, schedule.depth)
        is_narrow = not schedule.depth_is_fast and schedule.lines * dtype.size <= _BURST_BYTES
        if in_flight >= wanted or slices == 1 or (is_narrow and slices >= 2 * _FEWEST_SLICES):
            break
    for_speed = min(ceil_div(wanted, in_flight), slices // _FEWEST_SLICES)
    splits = max(for_speed, ceil_div(slices * schedule.lane_depth, LONGEST_CHAIN))
    return schedule, whole._replace(depth=ceil_div(slices, splits) * schedule.depth)


def _staged(
    vectors: int, shape: Shape, dtype: DType, capabilities: Capabilities
) -> tuple[ProductSchedule, BlockSizes] | None:
    tiling = _NARROW_TILINGS[16 if vectors <= 16 else 32]
    if shape.rows > shape.columns:
        tiling = tiling._replace(teams=tiling.teams[::-1], repeats=tiling.repeats[::-1])
    schedule = unit_for(dtype, capabilities).schedule(tiling)
    whole, slices = BlockSizes(*schedule.shape, shape.depth), ceil_div(shape.depth, schedule.depth)
    wanted = capabilities.compute_units * 2 * _BYTES_IN_FLIGHT // (max(schedule.shape) * schedule.depth * float32.size)
    splits = max(1, min(wanted // whole.groups(shape), slices // (2 * _FEWEST_SLICES)))
    blocks = whole._replace(depth=ceil_div(slices, splits) * schedule.depth)
    return (schedule, blocks) if fits(schedule, capabilities) else None

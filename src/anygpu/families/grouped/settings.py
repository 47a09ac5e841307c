"""The schedule and block sizes of a grouped product, as for a batch of groups that all have the average size."""

from __future__ import annotations

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import LONGEST_CHAIN
from anygpu.families.grouped.few_rows import FewRowsSchedule
from anygpu.families.matmul.build import Choice
from anygpu.families.matmul.kernel import BlockSizes, Shape
from anygpu.families.matmul.schedules.cpu import CpuSchedule
from anygpu.families.matmul.settings import choice, thin
from anygpu.families.matmul.settings.tilings import cpu_schedule, served_as
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType

#: With more in the average group, a CPU does better to pack each matrix.
_FEW_ROWS = 16
#: The block of `FewRowsSchedule`, whose sums stay in the second cache.
_FEW_ROWS_BLOCK = 16, 2048
_BLOCKS_PER_CORE = 4
_FEWEST_COLUMNS = 64
#: No product of this depth is split, and a grouped one must not be: adding the parts would take another launch.
_UNSPLIT_DEPTH = 1000


def _few_rows(shape: Shape, dtype: DType, capabilities: Capabilities) -> Choice:
    (rows, most_columns), width = _FEW_ROWS_BLOCK, capabilities.vector_bytes // dtype.computed_as.size
    parts = max(ceil_div(shape.columns, most_columns), _BLOCKS_PER_CORE * capabilities.compute_units // shape.batch)
    columns = ceil_div(ceil_div(shape.columns, parts), _FEWEST_COLUMNS) * _FEWEST_COLUMNS
    schedule = FewRowsSchedule(width, min(shape.rows, 2), 1, rows, most_columns, LONGEST_CHAIN)
    return schedule, BlockSizes(rows, columns, shape.depth)


def _tiles(shape: Shape, dtype: DType, capabilities: Capabilities) -> Choice:
    short = shape._replace(depth=min(shape.depth, _UNSPLIT_DEPTH))
    if capabilities.parallel_groups:
        return choice.best_fitting(choice.gpu_schedules(dtype, capabilities), short, capabilities)
    schedule = cpu_schedule(dtype, capabilities)
    return schedule, choice.blocks_for(schedule, short, capabilities)


def for_rows(
    whole: Shape, dtype: DType, depth_is_fast: tuple[bool, bool], has_lines: bool, capabilities: Capabilities
) -> Choice:
    """`whole` has the groups as its batch, and all their rows. `has_lines` says if `FewRowsSchedule` could serve."""
    dtype, used = served_as(dtype, capabilities), min(whole.batch, whole.rows)
    average = whole._replace(batch=used, rows=ceil_div(whole.rows, used))
    if not capabilities.parallel_groups:
        longest = LONGEST_CHAIN * (capabilities.vector_bytes // 4 if depth_is_fast[1] else 1)
        if has_lines and average.rows <= _FEW_ROWS and whole.depth <= longest:
            return _few_rows(average, dtype, capabilities)
    else:
        # A group that outgrows its block reads its matrix again, so there is room for twice the average.
        roomy = average._replace(rows=min(whole.rows, ceil_div(2 * whole.rows, whole.batch)))
        found = thin.choose(roomy, dtype, depth_is_fast, capabilities) if roomy.rows <= roomy.columns else None
        if found and found[1].in_a_group == 1:
            return found[0], found[1]._replace(depth=whole.depth)
    schedule, blocks = _tiles(average, dtype, capabilities)
    if isinstance(schedule, CpuSchedule) and blocks.rows >= average.rows:
        # A second block of a group would pack its matrix again.
        blocks = blocks._replace(rows=schedule.most_rows)
    return schedule, blocks._replace(depth=whole.depth)


def for_depth(whole: Shape, dtype: DType, capabilities: Capabilities) -> Choice:
    """`whole` has the groups as its batch, and the depth of them all."""
    average = whole._replace(depth=ceil_div(whole.depth, whole.batch))
    schedule, blocks = _tiles(average, served_as(dtype, capabilities), capabilities)
    return schedule, blocks._replace(depth=whole.depth)

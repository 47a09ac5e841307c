"""How generated loops spread over a device. All but `vector_width` and whether to split are launch parameters."""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.compiler.index import ceil_div
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.findings import LARGE_LOOPS

#: The work-items in a GPU's workgroup, where the capabilities allow as many.
FULL_GROUP_SIZE = 256
#: A team that goes down columns may have 2 to this power members, however many rows lie side by side.
_COLUMN_TEAM_BITS = 3
#: Workgroups that keep one of a GPU's compute units busy.
_GROUPS_PER_UNIT = 8
#: The same for teams that go down columns. All then run at once, and leave few partial results.
_COLUMN_GROUPS_PER_UNIT = 4
#: Less work than this, in elements, is not worth waking another core.
_CPU_GRAIN = 1 << 14
#: One accumulator adds at most this many numbers in a row, which bounds the rounding error.
LONGEST_CHAIN = 4096
#: A row of this many elements stays in a core's cache between the passes of one kernel.
_CACHED_ROW = 1 << 17


def _bits(count: int) -> int:
    """The exponent of the first power of two from `count` on."""
    return max(count - 1, 0).bit_length()


def group_size(capabilities: Capabilities) -> int:
    """The work-items in a workgroup of generated loops, and of most families' kernels: a power of two."""
    if not capabilities.parallel_groups:
        return 1
    return min(FULL_GROUP_SIZE, 1 << capabilities.group_size.bit_length() - 1)


def is_large(elements: int, capabilities: Capabilities) -> bool:
    """Whether a loop gets the longer code of `large_loops`."""
    has_them = capabilities.parallel_groups and LARGE_LOOPS not in capabilities.turned_off
    return has_them and elements >= capabilities.large_loop


def vector_width(contiguous_sizes: Sequence[int], capabilities: Capabilities) -> int:
    """The lanes of a vector. `contiguous_sizes` are the element sizes of the accesses that run along it."""
    if not capabilities.parallel_groups:
        return capabilities.vector_bytes // 4
    return min(8, 16 // max(contiguous_sizes)) if contiguous_sizes else 1


def splits(rows: int, columns: int, along_columns: bool, capabilities: Capabilities) -> int:
    """Into how many parts a reduction's columns go."""
    units = capabilities.compute_units
    if capabilities.parallel_groups:
        size = group_size(capabilities)
        rows_per_group, members = (1, size * 4) if along_columns else (size // 2, 1 << _COLUMN_TEAM_BITS)
        groups = ceil_div(rows, rows_per_group)
        wanted = units * (_GROUPS_PER_UNIT if along_columns else _COLUMN_GROUPS_PER_UNIT)
        for_speed = min(wanted // groups, columns // (8 * members)) if groups < 2 * units else 1
        # Half a workgroup can go down each column, so a second launch pays only for long ones.
        is_long = columns >= 32 * members if along_columns else columns > 4 * size
        return max(for_speed if is_long else 1, ceil_div(columns, LONGEST_CHAIN * members))
    if along_columns and rows >= 4 * units and columns <= _CACHED_ROW:
        return 1
    if along_columns:
        parts = ceil_div(columns, LONGEST_CHAIN * capabilities.vector_bytes // 4)
        return ceil_div(parts, units) * units if parts > 1 else 1
    # Going down more lines than the prefetcher follows costs more than a second pass over partial sums.
    streams_badly = columns > 64 and rows * columns > 1 << 18
    return ceil_div(columns, 32) if streams_badly or columns > LONGEST_CHAIN else 1


def split_share(column_units: int, split_count: int, along_columns: bool) -> int:
    share = ceil_div(column_units, split_count)
    return ceil_div(share, 16) * 16 if along_columns and split_count > 1 else share


def member_bits(rows: int, columns: int, along_columns: bool, split_count: int, capabilities: Capabilities) -> int:
    """The logarithm of a GPU team's size. `rows` and `columns` count vectors."""
    size = group_size(capabilities)
    most = _bits(size)
    if along_columns:
        to_fill = _bits(ceil_div(capabilities.compute_units * _GROUPS_PER_UNIT * size, rows * split_count))
        return min(most, _bits(columns), max(to_fill, 3, _bits(columns) - 2))
    to_fill = (capabilities.compute_units * _COLUMN_GROUPS_PER_UNIT * size // (rows * split_count)).bit_length() - 1
    for_accuracy = _bits(ceil_div(columns, LONGEST_CHAIN))
    # Two vectors side by side fill the smallest piece that memory delivers.
    return min(most - (rows > 1), _bits(columns), max(to_fill, for_accuracy))


def row_share(rows: int, elements: int, split_count: int, has_vectors: bool, capabilities: Capabilities) -> int:
    """The rows of one workgroup, in kernels without teams."""
    if capabilities.parallel_groups:
        return group_size(capabilities)
    groups = max(1, min(elements // _CPU_GRAIN, 4 * capabilities.compute_units) // split_count)
    multiple = 16 if has_vectors else 1
    return ceil_div(ceil_div(rows, groups), multiple) * multiple

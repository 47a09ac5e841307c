"""The choice between a GPU's two ways to sort a long row."""

from __future__ import annotations

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import group_size
from anygpu.families.sort import kernel, radix
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.findings import LOCAL_ATOMICS

#: A compute unit merges about this many entries in the time that a launch with no work takes.
_ENTRIES_A_LAUNCH = 8192


def radix_tile(capabilities: Capabilities) -> int:
    return radix.OWN * group_size(capabilities)


def goes_by_bytes(rows: int, length: int, passes: int, capabilities: Capabilities) -> bool:
    """Whether so many passes of a radix sort cost less than sorting tiles and merging them.

    The tiles cost as much as two merges. A pass costs less than one, but takes three launches, two of them short.
    """
    if not capabilities.parallel_groups or LOCAL_ATOMICS in capabilities.turned_off or length <= kernel.TILE:
        return False
    merges, tile = (ceil_div(length, kernel.TILE) - 1).bit_length(), radix_tile(capabilities)
    launches_a_place = rows / (capabilities.compute_units * _ENTRIES_A_LAUNCH)
    by_merges = 1 + merges + (2 + merges) * length * launches_a_place
    return passes * (2 + 0.75 * ceil_div(length, tile) * tile * launches_a_place) < by_merges

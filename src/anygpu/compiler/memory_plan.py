"""When each storage of a plan gets its memory and gives it up.

Launches go in stages. Temporaries that stay within a stage share one block, at offsets fixed in advance. Everything
else is taken from the allocator before the stage that first needs it, and returned after the last.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.expressions import Storage

_ALIGNMENT = 256
#: A stage ends once the storages that began or ended in it reach this share of all, and at least the size below.
_STAGES = 64
_SMALLEST_STAGE_BYTES = 1 << 20

type ByteCount = Callable[[Storage], int]


class Stage(NamedTuple):
    launches: range
    #: The temporaries that begin and end here, with their offsets in a block of `shared_bytes`.
    offsets: dict[Storage, int]
    shared_bytes: int
    #: The other storages that are first and last used here.
    first_used: list[Storage]
    last_used: list[Storage]


def byte_counts(lengths: Mapping[Storage, int]) -> dict[Storage, int]:
    return {each: -(-length * each.dtype.size // _ALIGNMENT) * _ALIGNMENT for each, length in lengths.items()}


def _packed(lives: dict[Storage, range], byte_count: ByteCount) -> tuple[dict[Storage, int], int]:
    """Offsets in one block, and its size. Largest first, each takes the lowest that nothing alive beside it covers."""
    offsets: dict[Storage, int] = {}
    for storage in sorted(lives, key=byte_count, reverse=True):
        life, offset = lives[storage], 0
        rivals = (other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop)
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + byte_count(storage) <= offsets[other]:
                break
            offset = max(offset, offsets[other] + byte_count(other))
        offsets[storage] = offset
    return offsets, max((offset + byte_count(storage) for storage, offset in offsets.items()), default=0)


def plan_memory(
    uses: Sequence[Collection[Storage]], external: Collection[Storage], byte_count: ByteCount, largest_block: int
) -> list[Stage]:
    """Cuts the launches into stages, and places their storages. `uses` has each launch's storages."""
    lives: dict[Storage, range] = {}
    for launch, storages in enumerate(uses):
        for storage in storages:
            lives[storage] = range(lives[storage].start if storage in lives else launch, launch + 1)
    enough = min(max(sum(map(byte_count, lives)) // _STAGES, _SMALLEST_STAGE_BYTES), largest_block // 2)
    stages, start, turnover = [], 0, 0
    for launch, storages in enumerate(uses):
        turnover += sum(byte_count(each) for each in storages if launch in (lives[each].start, lives[each].stop - 1))
        if turnover < enough and launch + 1 < len(uses):
            continue
        launches = range(start, launch + 1)
        here = list(dict.fromkeys(storage for each in launches for storage in uses[each]))
        local = {
            storage: lives[storage]
            for storage in here
            if storage not in external
            and byte_count(storage) < enough
            and start <= lives[storage].start
            and lives[storage].stop <= launches.stop
        }
        others = [storage for storage in here if storage not in local]
        first = [storage for storage in others if lives[storage].start >= start]
        last = [storage for storage in others if lives[storage].stop <= launches.stop]
        stages.append(Stage(launches, *_packed(local, byte_count), first, last))
        start, turnover = launch + 1, 0
    return stages

"""Running totals along contiguous rows on a GPU, a tile to a workgroup."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from anygpu.families.items import Tiling
from anygpu.lang.control import barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import Number, int32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, literal, where

#: Each work-item totals 2 to this power neighbours by itself.
OWN_BITS = 3


def _cell(slot: Value) -> Value:
    """A slot's place in local memory. A gap after every 32 keeps the work-items' stretches in different banks."""
    return slot + (slot >> 5)


def scan_tiles(
    combine: Callable[[Value, Value], Value],
    identity: Callable[..., Number],
    x: Pointer,
    carried: Pointer | None,
    result: Pointer,
    tiling: Tiling,
) -> None:
    """Makes one tile's running totals. Where rows have several runs, `carried` holds those of the whole runs."""
    dtype, thread, size, tile = result.dtype, thread_id(), group_size(), len(tiling.slots)
    cells, totals = array("local", dtype, tile + tile // 32, "cells"), array("local", dtype, 2 * size, "totals")
    nothing, locate = literal(identity(dtype), dtype), tiling.locator()
    for slot in (thread + start for start in range(0, tile, size)):
        address, exists = locate(slot)
        cells[_cell(slot)] = where(exists, x.load(address, valid=exists), nothing)
    barrier()
    own = [_cell((thread << OWN_BITS) + step) for step in range(1 << OWN_BITS)]
    running = list(itertools.accumulate((cells[cell] for cell in own), combine))
    totals[thread] = running[-1]
    barrier()
    levels = tiling.bits.to(int32) - OWN_BITS
    member = thread & ((1 << levels) - 1)
    for level in loop(0, levels, name="level", never_empty=True):
        old, new, reaches = (level & 1) * size, (~level & 1) * size, member >= 1 << level
        earlier = totals.load(old + thread - (1 << level), valid=reaches)
        totals[new + thread] = combine(where(reaches, earlier, nothing), totals[old + thread])
        barrier()
    before = where(member > 0, totals.load((levels & 1) * size + thread - 1, valid=member > 0), nothing)
    if carried is not None:
        run = tiling.first_run()
        goes_on = (run % tiling.runs_per_row) > 0
        before = combine(where(goes_on, carried.load(run - 1, valid=goes_on), nothing), before)
    for cell, total in zip(own, running, strict=True):
        cells[cell] = combine(before, total)
    barrier()
    for slot in (thread + start for start in range(0, tile, size)):
        address, exists = locate(slot)
        with when(exists):
            result[address] = cells[_cell(slot)]

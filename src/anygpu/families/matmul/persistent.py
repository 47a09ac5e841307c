"""The matrix product by workgroups that stay: each takes every so-manyth block, through the one matmul loop.

Blocks of float32 in pieces that fail their check are noted, and get their other ways once all copies have ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from anygpu.compiler.expressions import Storage
from anygpu.compiler.index import ceil_div
from anygpu.families.matmul import compensated
from anygpu.families.matmul.compensated import Way
from anygpu.families.matmul.kernel import Grid, OutputBlock, multiply_block
from anygpu.families.matmul.schedules.persistent import Persistent, Turn
from anygpu.lang.arguments import Buffer, Divisor, Parameter
from anygpu.lang.control import barrier, group_id, group_size, loop, otherwise, thread_id, when
from anygpu.lang.dtypes import uint8
from anygpu.lang.memory import Pointer, array
from anygpu.lang.streams.tensor import MAPS_BYTES, Job
from anygpu.lang.values import Value, as_value, where

#: Local memory has room for a note on this many blocks.
_MOST_TURNS = 1024
_SERVED, _HOPELESS, _FAILED = range(3)


class Tour(NamedTuple):
    blocks: Value
    groups: Divisor
    maps: Pointer

    @classmethod
    def of(cls, blocks: int, compute_units: int) -> tuple[Tour, int]:
        """And the number of workgroups."""
        groups = min(blocks, compute_units * ceil_div(blocks, compute_units * _MOST_TURNS))
        maps = Buffer(Storage(uint8, groups * MAPS_BYTES), uint8, "maps")
        return cls(Parameter(blocks, name="blocks"), Divisor.of(groups), maps), groups


def persistent_matmul(grid: Grid, tour: Tour, ways: tuple[Way, ...], tally: Pointer | None) -> None:
    """The first way has a persistent schedule. Any others, and the `tally`, are as in `compensated_matmul`."""
    way, *others = ways
    schedule = cast(Persistent, way.schedule)
    turns = tour.groups.divide(tour.blocks - 1 - group_id())[0] + 1
    notes = array("local", uint8, _MOST_TURNS, "notes") if others else None

    def block_of(turn: Value) -> OutputBlock:
        return grid.block(way.output, way.a.depth.axis.size, group_id() + turn * tour.groups.value)

    def jobs() -> Iterator[Job]:
        for turn in loop(0, turns, name="turn", unroll=1, never_empty=True):
            with when(notes is None or notes[turn].differs(_HOPELESS)):
                block = block_of(turn)
                yield Job(turn, block.batch, (block.rows.start, block.columns.start), block.depth)
            if notes is not None and schedule.emulated:
                # PoCL goes astray in a loop whose barriers may all be skipped.
                barrier()

    source = schedule.open_stream(way.a, way.b, grid.batches.value, tour.maps)
    if notes is not None:
        for turn in loop(thread_id(), turns, group_size(), name="turn", unroll=1):
            notes[turn] = where(way.is_hopeless(block_of(turn)), as_value(_HOPELESS, uint8), _SERVED)
    barrier()
    with source.copying(jobs):
        for job in source.own(jobs()):
            failed = multiply_block(Turn(schedule, source, job), block_of(job.turn), way.a, way.b, way.output)
            if notes is not None:
                with when(failed):
                    notes[job.turn] = _FAILED
        if notes is None or tally is None:
            return
        # The other ways store to the same addresses, and take over all local memory.
        barrier(orders_global=True)
        for turn in loop(0, turns, name="turn", unroll=1, never_empty=True):
            with when(notes[turn].equals(_SERVED)):
                compensated.count_block(tally, 0)
            with otherwise():
                compensated.serve_block(block_of(turn), tuple(others), tally)
            # The next block resets what this one's checks left in local memory.
            barrier()

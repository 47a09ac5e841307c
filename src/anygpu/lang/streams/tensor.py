"""The stream for chips with a copy engine: some warps only ask for copies, and the others only multiply.

A workgroup serves many blocks in turn, and the copying warps run ahead from one into the next. The two sides share no
barrier. They pass each stage back and forth by two signals: that it is full, and that it is empty again.

The multiplying warps form one *crew*, or two that take the blocks in turn, so that one multiplies while the other
stores. Where the instructions are emulated, a single crew plays every part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from anygpu.lang.atoms import hopper_copies, hopper_copy_twins
from anygpu.lang.atoms.hopper import hidden
from anygpu.lang.atoms.hopper_copies import MAP_BYTES, TensorMap
from anygpu.lang.control import Variable, among_first, barrier, group_id, group_size, loop, otherwise, thread_id, when
from anygpu.lang.dtypes import uint8
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.streams import Slices
from anygpu.lang.streams.staged import STAGES, Staging, stage_bytes
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value, where
from anygpu.lang.view import Span, View

#: A warpgroup, since only whole ones can give up registers. Each of its warps copies one plane of one operand.
COPYING_LANES = 128
#: With two warpgroups that multiply, their mean is `REGISTERS_AT_START`.
_COPYING_REGISTERS, _MULTIPLYING_REGISTERS = 40, 232
#: The global memory that each workgroup needs for its maps.
MAPS_BYTES = COPYING_LANES // 32 * MAP_BYTES


class Job(NamedTuple):
    """What one block needs of the operands."""

    #: How many blocks the workgroup has had before.
    turn: Value
    batch: Value
    #: For each operand.
    first_rows: tuple[Value, ...]
    depth: Span


class _Plane(NamedTuple):
    """One plane of an operand, as the copy engine sees it."""

    operand: int
    number: int
    tensor: TensorMap


def _planes(operand: int, view: View, staging: Staging, batches: Value) -> Iterator[_Plane]:
    fast, slow = (view.depth, view.outer) if view.depth_is_fast else (view.outer, view.depth)
    (((stride,),), ((batch_stride,),)) = slow.steps, view.batch.steps
    is_batched = isinstance(batch_stride, Value)
    extents = fast.axis.size, slow.axis.size, *[batches] * is_batched
    box = staging.tile_at(0).pitch, staging.rows if view.depth_is_fast else staging.depth
    for number, pointer in enumerate((view.pointer, *view.more_planes)):
        tensor = TensorMap(pointer + view.origin[0], extents, (stride, *[batch_stride] * is_batched), box)
        yield _Plane(operand, number, tensor)


class TensorStream:
    """Each view must be a plain strided matrix in whole vectors, or a batch of them. It is ready after a barrier."""

    def __init__(
        self,
        operands: Sequence[tuple[View, Staging]],
        batches: Value,
        maps: Pointer,
        *,
        stages: int,
        crews: int,
        emulated: bool,
    ) -> None:
        self._stagings = [staging for _, staging in operands]
        self._planes = [plane for at, each in enumerate(operands) for plane in _planes(at, *each, batches)]
        self._stages, self._crews, self._emulated, self._depth = stages, crews, emulated, self._stagings[0].depth
        self._lanes = group_size() - COPYING_LANES * (not emulated)
        self._crew_lanes = self._lanes if emulated else self._lanes // crews
        self._stage_bytes = stage_bytes(self._stagings)
        self._memory = scratch(STAGES, uint8, stages * self._stage_bytes, alignment=self._stagings[0].alignment)
        self._homes = maps + group_id() * MAPS_BYTES
        signals: Callable[[int, int], hopper_copies.Signals | hopper_copy_twins.Signals] = hopper_copies.Signals
        if emulated:
            signals = functools.partial(hopper_copy_twins.Signals, hangs=Variable(False, "hangs"))
        # A parity tells only two phases apart, so a crew must not see those that are meant for the other.
        self._full, self._empty = signals(crews * stages, len(self._planes)), signals(stages, self._crew_lanes // 32)
        self._stage, self._parities = Variable(0, "stage"), Variable(0, "parities")
        self._refilled, self._lap = Variable(0, "refilled"), Variable(1, "lap")
        for at, plane in self._copying_warps(every_lane=True) if not emulated else ():
            plane.tensor.encode(self.spare(MAPS_BYTES) + at * MAP_BYTES, self._homes + at * MAP_BYTES)

    def spare(self, byte_count: int) -> Pointer:
        """Local memory beyond the stages."""
        start = self._stages * self._stage_bytes
        return scratch(STAGES, uint8, start + byte_count) + start

    def _copying_warps(self, *, every_lane: bool) -> Iterator[tuple[int, _Plane]]:
        for at, plane in enumerate(self._planes):
            first = self._lanes + 32 * at
            with when((thread_id() & -32 if every_lane else thread_id()).equals(first)):
                yield at, plane

    def _tile(self, stage: Value, operand: int) -> Tile:
        before = sum(staging.byte_count for staging in self._stagings[:operand])
        return self._stagings[operand].tile(self._memory + (stage * self._stage_bytes + before))

    def _signal(self, job: Job, stage: Value) -> Value:
        return job.turn % self._crews * self._stages + stage if self._crews > 1 else stage

    def _following(self, stage: Value) -> Value:
        return where(stage.equals(self._stages - 1), 0, stage + 1)

    def _refill(self, job: Job, k: Value, planes: Sequence[tuple[int, _Plane]]) -> None:
        stage = self._refilled.get()
        self._empty.wait(stage, self._lap.get())
        for at, (operand, number, tensor) in planes:
            staging, tile = self._stagings[operand], self._tile(stage, operand).plane(number)
            first, signal = job.first_rows[operand], self._signal(job, stage)
            rows = range(0, staging.rows, staging.rows if staging.row_major else tile.pitch)
            self._full.announce(signal, len(rows) * tensor.box_bytes)
            for row in rows:
                corner = (*((k, first + row) if staging.row_major else (first + row, k)), job.batch)
                home, target = self._homes + at * MAP_BYTES, tile.at(row, 0).pointer
                self._full.copy(signal, tensor, home, corner[: len(tensor.extents)], target)
        self._refilled.set(self._following(stage))
        self._lap.set(where(stage.equals(self._stages - 1), self._lap.get() ^ 1, self._lap.get()))

    @contextmanager
    def copying(self, jobs: Callable[[], Iterator[Job]]) -> Iterator[None]:
        """Sends the copying warps through all jobs. Inside, the workgroup consists of the others."""
        if self._emulated:
            yield
            return
        with when(thread_id() >= self._lanes):
            hopper_copies.set_registers(_COPYING_REGISTERS, more=False)
            for mine in self._copying_warps(every_lane=False):
                for job in jobs():
                    for k in loop(*job.depth, self._depth, name="k", unroll=1, never_empty=True):
                        self._refill(job, k, [mine])
        with otherwise(), among_first(self._lanes, functools.partial(hopper_copies.meet_first, self._lanes)):
            hopper_copies.set_registers(_MULTIPLYING_REGISTERS, more=True)
            yield

    def own(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Those that fall to this lane's crew."""
        for job in jobs:
            if self._emulated or self._crews == 1:
                yield job
                continue
            with when((job.turn % self._crews).equals(thread_id() // self._crew_lanes)):
                yield job
            with otherwise():
                self._stage.set(
                    (self._stage.get() + (job.depth.length + self._depth - 1) // self._depth) % self._stages
                )

    def slices(self, job: Job, step: int) -> Slices:
        """`step` divides the depth of a stage. Tiles stay valid for one more turn, and the last until `release`."""
        start, stop = job.depth
        for k in loop(start, stop, step, name="k", unroll=1, never_empty=True):
            within: Int = (k - start) & self._depth - 1 if step < self._depth else 0
            stage, begins = self._stage.get(), as_value(within).equals(0) if step < self._depth else True
            if self._emulated:
                with when(begins):
                    self._refill(job, k, list(enumerate(self._planes)))
                barrier()
            with when(begins):
                signal = self._signal(job, stage)
                self._full.wait(signal, self._parities.get() >> signal & 1)
                self._parities.set(self._parities.get() ^ 1 << signal)
            tiles = (self._tile(stage, operand).at(0, within) for operand in range(len(self._stagings)))
            yield k, [replace(tile, columns=step) for tile in tiles]
            with when((k > start) & begins):
                self.release()
            ends = as_value(within).equals(self._depth - step) | (k + step >= stop) if step < self._depth else True
            self._stage.set(where(ends, self._following(stage), stage))

    def release(self) -> None:
        """Gives back the stage before the current one, whose products must have finished."""
        stage = self._stage.get()
        self._empty.arrive_by_warps(where(stage.equals(0), self._stages - 1, stage - 1))

    def keep_apart(self, number: int) -> None:
        """Ends a branch in its own way. The compiler would else merge like stores, at a register for each value."""
        if not self._emulated:
            hidden(f"// {number}")

    def meet_warp(self) -> None:
        """Orders a warp's accesses to local memory."""
        (barrier if self._emulated else hopper_copies.meet_warp)()

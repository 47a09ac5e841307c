"""A Plan: a graph's bound calls, and the memory of the temporaries between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from anygpu.compiler.expressions import Storage
from anygpu.compiler.memory_plan import byte_counts, plan_memory
from anygpu.compiler.scheduling import Scheduled
from anygpu.compiler.steps import storages_of
from anygpu.lang.arguments import Late
from anygpu.runtime.allocator import Allocator, MemoryBlock
from anygpu.runtime.device import Device
from anygpu.runtime.launch import BoundCalls, Launch

#: Makes `BoundCalls`, once it has seen to it that the calls can be trusted on the device.
type Bind = Callable[[Device, Sequence[Scheduled], Sequence[Hashable]], BoundCalls]
#: Hears of external storages after their last use.
type Retire = Callable[[Iterable[Storage]], object]


class Owner(Protocol):
    """Holds a storage's memory, or will once it is asked."""

    @property
    def block(self) -> MemoryBlock | None: ...

    def memory(self) -> MemoryBlock: ...


def lengths_of(scheduled: Sequence[Scheduled]) -> dict[Storage, int]:
    """Of the storages that the calls take, in the order of their first use."""
    return {storage: storage.length for call, _ in scheduled for storage in storages_of(call)}


class _Stage(NamedTuple):
    launches: list[Launch]
    #: Blocks to take first: a number to release each by, its size, and the places and offsets of what lies in it.
    taken: list[tuple[int, int, list[tuple[int, int]]]]
    released: list[int]
    #: The places in the frame of the external storages that are first used here, and of those last used here.
    first_used: list[int]
    last_used: dict[Storage, int]


class Progress:
    """How far a run in stages has come."""

    __slots__ = ("allocator", "blocks", "frame", "launch_count", "stage")
    allocator: Allocator

    def __init__(self) -> None:
        self.frame: list[Any] = []
        self.blocks: dict[int, MemoryBlock] = {}
        #: The stage that is due, and the device's count of launches before it.
        self.stage = self.launch_count = 0

    def abandon(self) -> None:
        while self.blocks:
            self.allocator.release(self.blocks.popitem()[1])
        self.frame, self.stage = [], 0


class Plan:
    """A run takes one flat list, in the order of `signature`: a number for each `Late`, and for each storage an
    `Owner` and a byte offset in its block.
    """

    __slots__ = ("_blanks", "_external", "_stages", "calls")

    def __init__(
        self,
        scheduled: Sequence[Scheduled],
        device: Device,
        signature: Sequence[Storage | Late],
        bind: Bind,
        lengths: Mapping[Storage, int] | None = None,
    ) -> None:
        """`lengths` replace those of all storages that the calls take."""
        external = {entry for entry in signature if isinstance(entry, Storage)}
        uses = [[*dict.fromkeys(storages_of(call))] for call, _ in scheduled]
        lengths = lengths or lengths_of(scheduled)
        temporaries, byte_count = [each for each in lengths if each not in external], byte_counts(lengths).__getitem__
        self.calls = bind(device, scheduled, [*temporaries, *signature])
        #: The temporaries' places in a frame, which the stages fill.
        self._blanks, places = [None, 0] * len(temporaries), self.calls.places
        self._stages = []
        for stage in plan_memory(uses, external, byte_count, device.capabilities.buffer_bytes):
            taken = [(places[s], byte_count(s), [(places[s], 0)]) for s in stage.first_used if s not in external]
            released = [places[storage] for storage in stage.last_used if storage not in external]
            if stage.offsets:
                taken.append((0, stage.shared_bytes, [(places[s], offset) for s, offset in stage.offsets.items()]))
                released.append(0)
            first_used = [places[storage] for storage in stage.first_used if storage in external]
            last_used = {storage: places[storage] for storage in stage.last_used if storage in external}
            launches = [launch for at in stage.launches for launch in self.calls.parts[at]]
            if stage.offsets:
                extents = {places[s]: range(start, start + byte_count(s)) for s, start in stage.offsets.items()}
                device.note_shared_block(launches, extents)
            self._stages.append(_Stage(launches, taken, released, first_used, last_used))
        self._external = [places[storage] for storage in signature if storage in external]

    def run(self, values: list[Any], progress: Progress | None = None, retire: Retire | None = None) -> None:
        """In a plan of several stages, an owner is asked for its memory as late as can be, and leaves `values` after
        its last use. After an error, `progress` holds what it takes to go on.
        """
        calls, stages = self.calls, self._stages
        if len(stages) > 1:
            self._run_in_stages(values, progress, retire)
            return
        frame = calls.constants + self._blanks + values
        for place in self._external:
            if (owner := frame[place]) is not None:
                block = owner.block or owner.memory()
                frame[place] = block.buffer
                frame[place + 1] += block.offset
        if not self._blanks:
            calls.device.launch(calls.launches, frame, calls.reports_faults, calls.is_brief)
            return
        blocks: dict[int, MemoryBlock] = {}
        try:
            self._launch(stages[0], frame, blocks)
        finally:
            while blocks:
                calls.device.allocator.release(blocks.popitem()[1])

    def _launch(self, stage: _Stage, frame: list[Any], blocks: dict[int, MemoryBlock]) -> None:
        calls = self.calls
        for number, size, contents in stage.taken:
            block = blocks[number] = blocks.get(number) or calls.device.allocator.allocate(size)
            for place, offset in contents:
                frame[place], frame[place + 1] = block.buffer, block.offset + offset
        # Launches that wait keep the frame, in which later stages only fill blanks.
        calls.device.launch(stage.launches, frame, calls.reports_faults, calls.is_brief)

    def _run_in_stages(self, values: list[Any], progress: Progress | None, retire: Retire | None) -> None:
        run, device = progress or Progress(), self.calls.device
        run.allocator, blocks = device.allocator, run.blocks
        # Owners stay out of the frame, which would keep them.
        run.frame = frame = run.frame or [*self.calls.constants, *self._blanks, *values]
        for place in () if run.stage else self._external:
            frame[place] = None
        try:
            for stage in self._stages[run.stage :]:
                run.launch_count = device.launch_count
                for place in stage.first_used:
                    block = values[place].block or values[place].memory()
                    frame[place], frame[place + 1] = block.buffer, block.offset + values[place + 1]
                self._launch(stage, frame, blocks)
                run.stage += 1
                for number in stage.released:
                    run.allocator.release(blocks.pop(number))
                for place in stage.last_used.values():
                    values[place] = None
                if retire:
                    retire(stage.last_used)
            run.abandon()
        finally:
            if progress is None:
                run.abandon()

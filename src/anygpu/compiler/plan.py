"""A Plan: a graph's bound calls, and the memory of the temporaries between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.memory_plan import byte_counts, plan_memory
from anygpu.compiler.scheduling import Scheduled
from anygpu.lang.arguments import Late
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.allocator import Allocator, MemoryBlock
from anygpu.runtime.device import Device
from anygpu.runtime.launch import BoundCalls, Launch

#: Makes `BoundCalls`, once it has seen to it that the calls can be trusted on the device.
type Bind = Callable[[Device, Sequence[Scheduled], Sequence[Hashable]], BoundCalls]


def storages_of(call: KernelCall) -> list[Storage]:
    return [buffer.handle for buffer in call.buffers if isinstance(buffer.handle, Storage)]


class _Stage(NamedTuple):
    launches: list[Launch]
    #: Blocks to take first: a number to release each by, its size, and the places and offsets of what lies in it.
    taken: list[tuple[int, int, list[tuple[int, int]]]]
    released: list[int]
    #: The external storages that are first and last used here, each with its place in the frame.
    first_used: list[tuple[Storage, int]]
    last_used: list[Storage]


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
    """A run takes one flat list, in the order of `signature`: a number for each `Late`, and for each storage the
    driver's buffer and a byte offset.
    """

    __slots__ = ("_blanks", "_stages", "calls", "has_stages")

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
        lengths = lengths or {storage: storage.length for each in uses for storage in each}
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
            first_used = [(storage, places[storage]) for storage in stage.first_used if storage in external]
            last_used = [storage for storage in stage.last_used if storage in external]
            launches = [launch for at in stage.launches for launch in self.calls.parts[at]]
            self._stages.append(_Stage(launches, taken, released, first_used, last_used))
        self.has_stages = len(self._stages) > 1

    @property
    def run(self) -> Callable[[list[Any]], None]:
        """The function that launches it. Without temporaries there is no need for stages."""
        return self.run_in_stages if self._blanks else self.calls.run

    def run_in_stages(
        self,
        values: list[Any],
        provide: Callable[[Storage], Sequence[Any]] | None = None,
        retire: Callable[[Storage], object] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """`provide` gives the buffer and offset of a storage whose buffer is None, when it is first needed. `retire`
        hears of each external storage after its last use. After an error, `progress` holds what it takes to go on.
        """
        calls, run = self.calls, progress or Progress()
        device, blocks = calls.device, run.blocks
        run.allocator = allocator = device.allocator
        run.frame = frame = run.frame or [*calls.constants, *self._blanks, *values]
        try:
            for launches, taken, released, first_used, last_used in self._stages[run.stage :]:
                run.launch_count = device.launch_count
                for storage, place in first_used:
                    if provide and frame[place] is None:
                        frame[place], frame[place + 1] = provide(storage)
                for number, size, contents in taken:
                    block = blocks[number] = blocks.get(number) or allocator.allocate(size)
                    for place, offset in contents:
                        frame[place], frame[place + 1] = block.buffer, block.offset + offset
                # Launches that wait keep the frame, in which later stages only fill blanks.
                device.launch(launches, frame, calls.reports_faults, calls.is_brief)
                run.stage += 1
                for number in released:
                    allocator.release(blocks.pop(number))
                if retire:
                    for storage in last_used:
                        retire(storage)
            run.abandon()
        finally:
            if progress is None:
                run.abandon()

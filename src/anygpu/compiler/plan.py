"""A Plan: a graph's bound calls, and the memory of the temporaries between them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.memory_plan import byte_count, plan_memory
from anygpu.compiler.scheduling import Scheduled, schedule
from anygpu.lang.arguments import Late
from anygpu.runtime.allocator import MemoryBlock
from anygpu.runtime.device import Device
from anygpu.runtime.launch import BoundCalls, Launch

#: Makes `BoundCalls`, once it has seen to it that the calls can be trusted on the device.
type Bind = Callable[[Device, Sequence[Scheduled], Sequence[Hashable]], BoundCalls]


class _Stage(NamedTuple):
    launches: list[Launch]
    #: Blocks to take first: a number to release each by, its size, and the places and offsets of what lies in it.
    taken: list[tuple[int, int, list[tuple[int, int]]]]
    released: list[int]
    #: The external storages that are first and last used here, each with its place in the frame.
    first_used: list[tuple[Storage, int]]
    last_used: list[Storage]


class Plan:
    """A run takes one flat list, in the order of `signature`: a number for each `Late`, and for each storage the
    driver's buffer and a byte offset.
    """

    __slots__ = ("_blanks", "_is_brief", "_stages", "calls")

    def __init__(self, graph: Graph, device: Device, signature: Sequence[Storage | Late], bind: Bind) -> None:
        external = {entry for entry in signature if isinstance(entry, Storage)}
        scheduled = schedule(graph, external)
        handles = (dict.fromkeys(buffer.handle for buffer in call.buffers) for call, _ in scheduled)
        uses = [[handle for handle in each if isinstance(handle, Storage)] for each in handles]
        temporaries = dict.fromkeys(storage for each in uses for storage in each if storage not in external)
        self.calls = bind(device, scheduled, [*temporaries, *signature])
        #: The temporaries' places in a frame, which the stages fill.
        self._blanks, places = [None, 0] * len(temporaries), self.calls.places
        self._stages = []
        for stage in plan_memory(uses, external, graph.capabilities.buffer_bytes):
            taken = [(places[s], byte_count(s), [(places[s], 0)]) for s in stage.first_used if s not in external]
            released = [places[storage] for storage in stage.last_used if storage not in external]
            if stage.offsets:
                taken.append((0, stage.shared_bytes, [(places[s], offset) for s, offset in stage.offsets.items()]))
                released.append(0)
            first_used = [(storage, places[storage]) for storage in stage.first_used if storage in external]
            last_used = [storage for storage in stage.last_used if storage in external]
            launches = [launch for at in stage.launches for launch in self.calls.parts[at]]
            self._stages.append(_Stage(launches, taken, released, first_used, last_used))
        # Launches that wait keep their frame, which a later stage would change.
        self._is_brief = self.calls.is_brief and len(self._stages) == 1

    @property
    def run(self) -> Callable[[list[Any]], None]:
        """The function that launches it. Without temporaries there is no need for stages."""
        return self.run_in_stages if self._blanks else self.calls.run

    def run_in_stages(
        self,
        values: list[Any],
        provide: Callable[[Storage], Sequence[Any]] | None = None,
        retire: Callable[[Storage], object] | None = None,
    ) -> None:
        """`provide` gives the buffer and offset of a storage whose buffer is None, when it is first needed. `retire`
        hears of each external storage after its last use.
        """
        calls = self.calls
        allocator, frame = calls.device.allocator, [*calls.constants, *self._blanks, *values]
        blocks: dict[int, MemoryBlock] = {}
        try:
            for launches, taken, released, first_used, last_used in self._stages:
                for storage, place in first_used:
                    if provide and frame[place] is None:
                        frame[place], frame[place + 1] = provide(storage)
                for number, size, contents in taken:
                    block = blocks[number] = allocator.allocate(size)
                    for place, offset in contents:
                        frame[place], frame[place + 1] = block.buffer, block.offset + offset
                calls.device.launch(launches, frame, calls.reports_faults, self._is_brief)
                for number in released:
                    allocator.release(blocks.pop(number))
                if retire:
                    for storage in last_used:
                        retire(storage)
        finally:
            for block in blocks.values():
                allocator.release(block)

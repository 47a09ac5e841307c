"""A Plan: a graph's launches, with everything bound but the memory and the late numbers of one run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeVar

from anygpu.compiler.expressions import Storage
from anygpu.compiler.fusion import Fused, fuse, in_waves, steps_of, without_dead_steps
from anygpu.compiler.graph import Graph
from anygpu.compiler.instructions import FAULT, TALLY
from anygpu.compiler.loop_calls import batch_calls, loop_call
from anygpu.compiler.product_calls import product_call
from anygpu.compiler.steps import Handwritten
from anygpu.lang.arguments import Late
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.allocator import Block
from anygpu.runtime.device import Device, Launch

Entry = TypeVar("Entry")


def kernel_calls(graph: Graph, external: Collection[Storage]) -> list[KernelCall]:
    """The calls that give the `external` storages their values."""
    capabilities = graph.capabilities
    kernels = fuse(without_dead_steps(graph.steps, external))
    users: defaultdict[Storage, set[object]] = defaultdict(set)
    for kernel in kernels:
        for step in steps_of(kernel):
            for storage in (*step.reads, *step.writes):
                users[storage].add(kernel)
    kept = {storage for storage, found in users.items() if len(found) > 1 or storage in external}
    calls = []
    for wave in in_waves(kernels):
        alike: defaultdict[Hashable, list[KernelCall]] = defaultdict(list)
        for kernel in wave:
            if isinstance(kernel, Fused):
                call = loop_call(kernel, kept, capabilities)
                alike[call.key].append(call)
            elif isinstance(kernel, Handwritten):
                calls.append(kernel.call)
            else:
                calls.append(product_call(kernel, capabilities))
        for group in alike.values():
            calls += batch_calls(group, capabilities)
    return calls


class Plan:
    """`run` takes one flat list, in the order of `signature`: a number for each `Late`, and for each storage the
    driver's buffer and a byte offset.
    """

    __slots__ = ("_constants", "_device", "_is_brief", "_launches", "_reports_faults", "_temporary_bytes")

    def __init__(self, graph: Graph, device: Device, signature: Sequence[Storage | Late]) -> None:
        external = {entry for entry in signature if isinstance(entry, Storage)}
        calls = kernel_calls(graph, external)
        handles: list[Any] = list(dict.fromkeys(buffer.handle for call in calls for buffer in call.buffers))
        temporaries = [handle for handle in handles if handle not in (FAULT, TALLY) and handle not in external]
        # The frame is the constants and then these entries, so their places count from its end.
        places: dict[Any, int] = {FAULT: 0, TALLY: 2}
        end = 0
        for entry in reversed([*signature, *temporaries]):
            end -= 2 if isinstance(entry, Storage) else 1
            places[entry] = end
        self._device = device
        self._reports_faults = FAULT in handles
        self._is_brief = not graph.capabilities.parallel_groups and all(call.groups == 1 for call in calls)
        self._temporary_bytes = [storage.length * storage.dtype.size for storage in temporaries]
        self._constants: list[Any] = [
            device.fault.buffer,
            device.fault.offset,
            device.tally.buffer,
            device.tally.offset,
        ]
        self._launches = [Launch(device.programs.kernel(call), call, places, self._constants) for call in calls]

    def run(self, values: list[Any]) -> None:
        device = self._device
        frame = self._constants + values
        if not self._temporary_bytes:
            device.launch(self._launches, frame, self._reports_faults, self._is_brief)
            return
        allocator = device.allocator
        blocks: list[Block] = []
        try:
            for byte_count in self._temporary_bytes:
                blocks.append(block := allocator.allocate(byte_count))
                frame += block.buffer, block.offset
            device.launch(self._launches, frame, self._reports_faults, self._is_brief)
        finally:
            for block in blocks:
                allocator.release(block)


class PlanCache(dict[Hashable, Entry]):
    """Plans by signature. When it is full the oldest make way; their programs stay compiled."""

    CAPACITY = 2048

    def add(self, signature: Hashable, entry: Entry) -> Entry:
        if len(self) >= self.CAPACITY:
            for oldest in list(self)[: self.CAPACITY // 4]:
                self.pop(oldest, None)
        self[signature] = entry
        return entry

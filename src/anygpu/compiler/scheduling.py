"""From a graph's steps to kernel calls in their final order, each with what a profile says about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from anygpu.compiler.effects import Hazards, without_dead_steps
from anygpu.compiler.expressions import Apply, Reduce, Storage
from anygpu.compiler.fusion import Finished, Fused, Kernel, fuse, steps_of
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import volume
from anygpu.compiler.loop_calls import batch_slots, batched_call, loop_call
from anygpu.compiler.steps import Handwritten, Loop, Producer, Step
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.profiling import Work

#: A kernel moves forward to share a launch only if that makes at most this many bytes live sooner.
_SMALL_BYTES = 1 << 18


class Scheduled(NamedTuple):
    call: KernelCall
    work: Work


def _operations(step: Step | Handwritten) -> int:
    if isinstance(step, Loop):
        return volume((*step.rows, *step.columns)) * sum(isinstance(each, Apply | Reduce) for each in step.expressions)
    assert isinstance(step, Handwritten | Producer)
    return step.operations


def _work(kernels: Sequence[Kernel], kept: Collection[Storage]) -> Work:
    """Counts each storage once for reading and once for writing, and no more of it than the loops visit."""
    steps = [step for kernel in kernels for step in steps_of(kernel)]
    moved: dict[tuple[Storage, bool], int] = {}
    made_here: set[Storage] = set()
    for step in steps:
        visits = volume((*step.rows, *step.columns)) if isinstance(step, Loop) else None
        if not step.overwrites:
            made_here.update(step.writes)
        accesses = [(each, False) for each in step.reads - made_here] + [(each, True) for each in step.writes]
        for storage, is_write in (access for access in accesses if access[0] in kept):
            whole = step.most_read(storage) if isinstance(step, Producer) and not is_write else storage.length
            moved[storage, is_write] = min(storage.length, moved.get((storage, is_write), 0) + (visits or whole))
        made_here.update(step.writes)
    byte_count = sum(count * storage.dtype.size for (storage, _), count in moved.items())
    origins = dict.fromkeys(origin for step in steps for origin in step.origins)
    return Work(" + ".join(origins), byte_count, sum(map(_operations, steps)))


def _call(kernel: Kernel, kept: Collection[Storage], capabilities: Capabilities) -> KernelCall:
    if isinstance(kernel, Fused):
        return loop_call(kernel, kept, capabilities)
    if isinstance(kernel, Finished):
        return kernel.producer.call([(each.loop.store, each.names) for each in kernel.members], kept, capabilities)
    return kernel.call


def _alike(
    kernels: Sequence[Kernel], calls: Sequence[KernelCall], kept: Collection[Storage], frees_inputs: bool
) -> Iterator[list[int]]:
    """Gathers independent loops of one program, such as an optimizer's updates, at the place of the first."""
    groups: list[list[int]] = []
    places: defaultdict[Hashable, list[int]] = defaultdict(list)
    hazards = Hazards()
    for number, (kernel, call) in enumerate(zip(kernels, calls, strict=True)):
        steps = steps_of(kernel)
        earliest = max(map(hazards.latest_conflict, steps))
        fresh = {storage for step in steps if not step.overwrites for storage in step.writes if storage in kept}
        is_light = sum(storage.length * storage.dtype.size for storage in fresh) <= _SMALL_BYTES
        earlier = places[call.key] if isinstance(kernel, Fused) else []
        first = earliest + 1 if is_light else max(earliest + 1, len(groups) - (not frees_inputs))
        place = next((at for at in earlier if at >= first), len(groups))
        if place == len(groups):
            groups.append([])
            earlier.append(place)
        groups[place].append(number)
        for step in steps:
            hazards.record(step, place)
    return iter(groups)


def _kernels(graph: Graph, external: Collection[Storage]) -> tuple[list[Kernel], set[Storage]]:
    """And the storages that reach memory."""
    kernels = fuse(without_dead_steps(graph.steps, external))
    users: defaultdict[Storage, set[object]] = defaultdict(set)
    for kernel in kernels:
        for step in steps_of(kernel):
            for storage in (*step.reads, *step.writes):
                users[storage].add(kernel)
    kept = {storage for storage, found in users.items() if len(found) > 1 or storage in external}
    kept.update(*(kernel.read_back() for kernel in kernels if isinstance(kernel, Fused)))
    return kernels, kept


def sum_orders(graph: Graph, external: Collection[Storage]) -> dict[Loop, Hashable]:
    """For each reduction that is needed, a value that is equal wherever equal elements give equal bits."""
    (kernels, kept), orders = _kernels(graph, external), dict[Loop, Hashable]()
    for kernel in kernels:
        if isinstance(kernel, Fused) and kernel.leader.reduces:
            loop_call(kernel, kept, graph.capabilities, orders)
    return orders


def schedule(graph: Graph, external: Collection[Storage]) -> list[Scheduled]:
    """The calls that give the `external` storages their values."""
    (kernels, kept), capabilities = _kernels(graph, external), graph.capabilities
    calls = [_call(kernel, kept, capabilities) for kernel in kernels]
    result = []
    for group in _alike(kernels, calls, kept, graph.frees_inputs):
        slots = batch_slots(calls[group[0]], len(group), capabilities)
        for part in (group[start : start + slots] for start in range(0, len(group), slots)):
            call = batched_call([calls[number] for number in part], slots) if slots > 1 else calls[part[0]]
            result.append(Scheduled(call, _work([kernels[number] for number in part], kept)))
    return result

"""The one way from tensors to a Plan, for eager operators, compiled regions, composites and users' kernels.

`describe` sorts a call's arguments into a key and the values of one run. For a new key, `planned` has the caller build
a graph on the storages of an `Inputs`, and make a `TensorPlan` of it. No kernel reaches a tensor's memory but through
a `TensorPlan`.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from anygpu.backend.deferring import queue
from anygpu.backend.device import devices, generators, storage
from anygpu.backend.device.storage import OFFSET_BITS, OFFSET_MASK, PLACES, SHARED, Blueprint, check_backed
from anygpu.backend.library import NAME
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.plan import Plan, Progress, Retire, lengths_of
from anygpu.compiler.scheduling import Scheduled, schedule
from anygpu.compiler.steps import storages_of
from anygpu.families import first_use
from anygpu.families.safeguards import SMALL_GROUP
from anygpu.lang.arguments import FAULT, Late
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.runtime import findings, watchdog
from anygpu.runtime.errors import Unsuitable
from anygpu.runtime.launch import BoundCalls
from anygpu.runtime.profiling import Work

_Tensor, _Parameter, _Generator = torch.Tensor, torch.nn.Parameter, torch.Generator
_BY_VALUE = frozenset({int, bool, type(None), torch.dtype})
_COMPLEX = frozenset({torch.complex32, torch.complex64, torch.complex128})
_find_place = PLACES.get


def describe(arguments: Iterable[Any], key: list[Any], values: list[Any], numbers: list[int], late: bool) -> None:
    """Sort the arguments into what selects a plan and what a plan takes.

    `numbers` gets the storage number of each tensor on the device. `late` makes floats values, and not part of the key.
    """
    for argument in arguments:
        kind = type(argument)
        if kind in _BY_VALUE:
            key += kind, argument
        elif kind is _Tensor or kind is _Parameter or issubclass(kind, _Tensor):
            address = argument.data_ptr()
            number = address >> OFFSET_BITS
            place = _find_place(number)
            if place is not None:
                if place.needs_check:
                    check_backed(argument)
                dtype, offset = argument.dtype, address & OFFSET_MASK
                is_conj = dtype in _COMPLEX and argument.is_conj()
                key += argument.shape, argument.stride(), dtype, place.device_index, offset & 15, is_conj
                values += place, offset
                numbers.append(number)
            elif argument.device.type == NAME:
                # A tensor without elements has no address, and no kernel will take it.
                key += argument.shape, argument.stride(), argument.dtype, argument.device
                values += None, 0
                numbers.append(-len(numbers) - 1)
            else:
                key += argument.shape, argument.dtype, argument.device
                if argument.is_cpu and not argument.ndim:
                    item = argument.item()
                    values += (item.real, item.imag) if type(item) is complex else (item,)
        elif kind is float:
            if late:
                key.append(kind)
                values.append(argument)
            else:
                # By its text, since 0.0 equals -0.0 and NaN equals nothing.
                key.append(argument.hex())
        elif kind is list or kind is tuple:
            key += list, len(argument)
            describe(argument, key, values, numbers, late)
        elif kind is torch.device:
            key += argument, devices.current.index
        elif kind is complex:
            key.append(repr(argument))
        else:
            key += kind, None if kind is _Generator else argument


class Inputs:
    """A new graph, and what stands in it for a call's tensors and late numbers, in the order of their values."""

    def __init__(self, device_index: int, capabilities: Capabilities, origin: str) -> None:
        self.device_index, self.graph = device_index, Graph(capabilities)
        self.graph.origin = origin
        self.storages: list[Storage] = []
        #: Where each input begins among a run's values.
        self.starts: dict[Storage | Late, int] = {}

    def add[Entry: Storage | Late](self, entry: Entry) -> Entry:
        # A storage has two values: its place, and a byte offset in that.
        self.starts[entry] = len(self.starts) + len(self.storages)
        if isinstance(entry, Storage):
            self.storages.append(entry)
        return entry

    def add_number(self) -> Late:
        return self.add(Late(len(self.starts)))

    def add_tensor(self, tensor: torch.Tensor, dtype: DType) -> Storage:
        """The memory that the tensor reaches over, as an array of `dtype`."""
        byte_count, address = storage.span(tensor.shape, tensor.stride()) * tensor.itemsize, tensor.data_ptr() | 16
        return self.add(Storage(dtype, byte_count // dtype.size, alignment=address & -address))


def planned[Result](device: devices.DeviceLike, origin: str, build: Callable[[Inputs], Result]) -> Result:
    """Calls `build`, which makes a TensorPlan; and again, with smaller or safer schedules, while that is unsuitable.

    `origin` is what a profile calls the graph's steps.
    """
    index = devices.index_of(device)
    capabilities, lost = devices.opened(index).capabilities, frozenset[str]()
    while True:
        try:
            # Two threads that are first to meet an operator each make its Python object, and PyTorch's C++ keeps a
            # pointer to the one that is then freed.
            with queue.lock():
                return build(Inputs(index, capabilities, origin))
        except Unsuitable as unsuitable:
            tried, size = capabilities, min(capabilities.group_size, unsuitable.group_size)
            whole = devices.opened(index).capabilities
            if size >= min(SMALL_GROUP, tried.group_size):
                size = size if size == tried.group_size else 1 << size.bit_length() - 1
            elif tried.instructions:
                # No workgroup will do on the matrix units, so FMA gets its turn.
                size, lost = whole.group_size, whole.instructions
            else:
                raise
            capabilities = replace(findings.without(whole, whole.turned_off | lost) if lost else whole, group_size=size)
            if capabilities == tried:
                raise


def measures(
    scheduled: Sequence[Scheduled], external: Sequence[Storage], layouts: Iterable[Sequence[Sequence[int]]]
) -> tuple[list[Any], list[Any]]:
    """A plan's structure, and the numbers that `TensorPlan.resized` takes. `layouts` are its outputs'."""
    lengths, structure, numbers = lengths_of(scheduled), list[Any](), list[Any]()
    positions = {memory: at for at, memory in enumerate(dict.fromkeys([*external, *lengths]))}
    for call, work in scheduled:
        structure.append((call.key, call.groups_may_wait, call.late, [*map(positions.get, storages_of(call))]))
        numbers += call.groups, work.bytes, work.operations, *call.numbers
    return structure, [*numbers, *lengths.values(), *(each for layout in layouts for part in layout for each in part)]


class TensorPlan:
    """Runs a graph on tensors. Each run draws the `seeds` anew, and makes a tensor for each of the `outputs`.

    Unless it `waits`, one whose kernels must be compiled or proven is not ready until `prepare` is called.
    """

    def __init__(
        self,
        inputs: Inputs,
        outputs: Mapping[Storage, Blueprint] | None = None,
        seeds: Sequence[Late] = (),
        *,
        waits: bool = True,
        is_resizable: bool = False,
    ) -> None:
        graph, outputs = inputs.graph, outputs or {}
        self.device, self.device_index = devices.opened(inputs.device_index), inputs.device_index
        self.capabilities = graph.capabilities
        self.seed_count, self.blueprints = len(seeds), [*outputs.values()]
        first = len(inputs.starts) + len(inputs.storages) + len(seeds)
        #: The positions among a run's values of its outputs' places, and of all places.
        self.results = range(first, first + 2 * len(outputs), 2)
        self.places = [*(inputs.starts[memory] for memory in inputs.storages), *self.results]
        self._external = dict.fromkeys([*inputs.storages, *outputs])
        #: The positions, among the tensors on the device, of those that it overwrites.
        self.written = {at for at, memory in enumerate(inputs.storages) if graph.is_overwritten(memory)}
        scheduled = schedule(graph, self._external)
        self._given, signature = frozenset(inputs.storages), [*inputs.starts, *seeds, *outputs]
        self._count_bytes(lengths_of(scheduled))
        self.reports_faults = any(buffer.handle == FAULT for call, _ in scheduled for buffer in call.buffers)
        bind = functools.partial(first_use.bind, graph.capabilities)
        self._make_plan: Any = functools.partial(Plan, scheduled, self.device, signature, bind)
        self._source: Any = (scheduled, signature) if is_resizable else None
        self.is_ready = False
        if waits or first_use.is_at_hand(graph.capabilities, self.device, scheduled):
            self.prepare()

    def _count_bytes(self, lengths: Mapping[Storage, int]) -> None:
        self.byte_count = sum(length * each.dtype.size for each, length in lengths.items() if each not in self._given)

    def measures(self) -> tuple[list[Any], list[Any]]:
        return measures(self._source[0], [*self._external], [each.layout[:2] for each in self.blueprints])

    def resized(self, numbers: Iterable[Any]) -> TensorPlan | None:
        """For a resizable plan that is ready. None if a watchdog would split a launch, or a proof has failed since."""
        (old, signature), capabilities, remaining = self._source, self.device.capabilities, iter(numbers)

        def take(count: int) -> list[Any]:
            return [*itertools.islice(remaining, count)]

        scheduled = []
        for call, work in old:
            groups, *amounts = take(3)
            scheduled.append(Scheduled(call.resized(groups, take(len(call.numbers))), Work(work.label, *amounts)))
        if capabilities.turned_off != self.capabilities.turned_off or any(
            watchdog.is_too_long(call, work, capabilities) for call, work in (*old, *scheduled)
        ):
            return None
        plan, lengths = copy.copy(self), {memory: next(remaining) for memory in lengths_of(old)}
        layouts = (each.layout for each in self.blueprints)
        plan.blueprints = [Blueprint(take(len(a)), take(len(b)), dtype, self.device_index) for a, b, dtype in layouts]
        plan._count_bytes(lengths)
        bind = functools.partial(BoundCalls, like=self._plan.calls)
        plan._make_plan = functools.partial(Plan, scheduled, self.device, signature, bind, lengths)
        plan.prepare()
        return plan

    def prepare(self) -> None:
        """Raises KernelError if the device cannot run it."""
        if make_plan := self._make_plan:
            self._plan = make_plan()
            self.is_ready, self._make_plan = True, None

    def draw_seeds(self, values: list[Any], generator: torch.Generator | None = None) -> None:
        """A run's values are what `describe` gathered, the seeds, and then the outputs' places."""
        if self.seed_count:
            generator = generator or generators.default(self.device_index)
            values += [generators.next_seed(generator) for _ in range(self.seed_count)]

    def run(self, values: list[Any], numbers: list[int], retire: Retire | None = None) -> list[torch.Tensor]:
        """Takes what `describe` gathered, launches at once, and returns the outputs.

        `retire` hears of inputs after their last use. They then leave `values`, so that they can be freed.
        """
        values = values if retire else values.copy()
        self.draw_seeds(values)
        leases = [blueprint.lease(values) for blueprint in self.blueprints]
        self.launch_now(values, numbers, retire)
        # The device works meanwhile.
        return [*map(Blueprint.tensor, self.blueprints, leases)]

    def overwrites_shared(self, numbers: list[int]) -> bool:
        return any(numbers[position] in SHARED for position in self.written)

    def launch_now(self, values: list[Any], numbers: list[int], retire: Retire | None = None) -> None:
        queue.flush()
        if SHARED and self.overwrites_shared(numbers):
            for position in self.written:
                storage.unshare(numbers[position])
            # Other inputs may be snapshots of those, and have moved.
            for at, number in zip(self.places, numbers, strict=False):
                values[at] = _find_place(number)
        self.launch(values, None, retire)

    def launch(self, values: list[Any], progress: Progress | None, retire: Retire | None = None) -> None:
        """With `progress`, a launch that ran out of memory can be called again, and goes on where it stopped."""
        self._plan.run(values, progress, retire)

"""The one way from tensors to a Plan, for eager operators, compiled regions, composites and users' kernels.

`describe` sorts a call's arguments into a key and the values of one run. For a new key, `planned` has the caller build
a graph on the storages of an `Inputs`, and make a `TensorPlan` of it. No kernel reaches a tensor's memory but through
`TensorPlan.run`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from anygpu.backend.device import devices, generators, storage
from anygpu.backend.device.storage import OFFSET_BITS, OFFSET_MASK, PLACES, SHARED, Blueprint, check_backed
from anygpu.backend.library import NAME
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.plan import Plan
from anygpu.families import first_use
from anygpu.families.safeguards import SMALL_GROUP
from anygpu.lang.arguments import Late
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.runtime.errors import Unsuitable

_Tensor = torch.Tensor
_Generator = torch.Generator
_find_place = PLACES.get


def describe(arguments: Iterable[Any], key: list[Any], values: list[Any], numbers: list[int], late: bool) -> None:
    """Sort the arguments into what selects a plan and what a plan takes.

    `numbers` gets the storage number of each tensor on the device. `late` makes floats values, and not part of the key.
    """
    for argument in arguments:
        kind = type(argument)
        if kind is _Tensor or isinstance(argument, _Tensor):
            address = argument.data_ptr()
            number = address >> OFFSET_BITS
            place = _find_place(number)
            if place is not None:
                if place.needs_check:
                    check_backed(argument)
                index, block = place.device_index, place.block
                key += argument.shape, argument.stride(), argument.dtype, index, address & 15, argument.is_conj()
                values += block.buffer, block.offset + (address & OFFSET_MASK)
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
        # A storage has two values: the driver's buffer and an offset.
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
    capabilities = devices.opened(index).capabilities
    while True:
        try:
            return build(Inputs(index, capabilities, origin))
        except Unsuitable as unsuitable:
            tried, size = capabilities, min(capabilities.group_size, unsuitable.group_size)
            if size < min(SMALL_GROUP, tried.group_size):
                raise
            size = size if size == tried.group_size else 1 << size.bit_length() - 1
            capabilities = replace(devices.opened(index).capabilities, group_size=size)
            if capabilities == tried:
                raise


class TensorPlan:
    """Runs a graph on tensors. Each run draws the `seeds` anew, and makes a tensor for each of the `outputs`."""

    __slots__ = ("_blueprints", "_device_index", "_outputs", "_plan", "_run", "_seeds", "_starts", "written")

    def __init__(
        self, inputs: Inputs, outputs: Mapping[Storage, Blueprint] | None = None, seeds: Sequence[Late] = ()
    ) -> None:
        self._device_index, self._seeds, self._outputs = inputs.device_index, seeds, outputs or {}
        self._blueprints = list(self._outputs.values())
        signature = [*inputs.starts, *seeds, *self._outputs]
        bind = functools.partial(first_use.bind, inputs.graph.capabilities)
        self._plan = Plan(inputs.graph, devices.opened(self._device_index), signature, bind)
        self._run, self._starts = self._plan.run, [inputs.starts[memory] for memory in inputs.storages]
        #: The positions, among the tensors on the device, of those that it overwrites.
        self.written = {at for at, memory in enumerate(inputs.storages) if inputs.graph.is_overwritten(memory)}

    def run(
        self,
        values: list[Any],
        numbers: list[int],
        generator: torch.Generator | None = None,
        retire: Callable[[Storage], object] | None = None,
    ) -> list[torch.Tensor]:
        """Takes what `describe` gathered, and returns the outputs. It appends the seeds and the outputs to `values`.

        With `retire`, outputs get their memory as late as they can, and it hears of each input after its last use.
        """
        if SHARED and self.written:
            self._unshare(values, numbers)
        if self._seeds:
            generator = generator or generators.default(self._device_index)
            values += [generators.next_seed(generator) for _ in self._seeds]
        if retire:
            return self._run_in_stages(values, retire)
        outputs = []
        for blueprint in self._blueprints:
            outputs.append(blueprint.create(values))
        self._run(values)
        return outputs

    def _unshare(self, values: list[Any], numbers: list[int]) -> None:
        """Parts the inputs that it overwrites from their snapshots. Other inputs may be such snapshots, and move."""
        shared = [numbers[position] for position in self.written if numbers[position] in SHARED]
        if not shared:
            return
        before = [*map(_find_place, numbers)]
        for number in shared:
            storage.unshare(number)
        for at, old, new in zip(self._starts, before, map(_find_place, numbers), strict=False):
            if old and new and new is not old:
                values[at], values[at + 1] = new.block.buffer, values[at + 1] - old.block.offset + new.block.offset

    def _run_in_stages(self, values: list[Any], retire: Callable[[Storage], object]) -> list[torch.Tensor]:
        made: dict[Storage, torch.Tensor] = {}

        def provide(memory: Storage) -> list[Any]:
            place: list[Any] = []
            made[memory] = self._outputs[memory].create(place)
            return place

        values += [None, 0] * len(self._outputs)
        self._plan.run_in_stages(values, provide, retire)
        # No kernel touches a tensor without elements.
        return [made[memory] if memory in made else each.create([]) for memory, each in self._outputs.items()]

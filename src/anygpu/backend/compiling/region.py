"""A stretch of an FX graph that becomes one plan, through the same lowerings as eager operators.

It is traced with the sizes of the call at hand, so symbolic shapes are plain numbers here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from anygpu.backend import aliasing
from anygpu.backend.compiling import nodes
from anygpu.backend.compiling.layouts import Layouts
from anygpu.backend.device import devices, storage
from anygpu.backend.library import aten, is_ours
from anygpu.backend.operators.table import torch_dtype
from anygpu.backend.overlap import is_dense
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_map_only
from anygpu.backend.private.memory import placed_like
from anygpu.backend.stand_ins import in_own_memory, is_worth_storing, stand_in
from anygpu.backend.tensor_plan import Inputs, TensorPlan, planned
from anygpu.backend.tracing import Tracer
from anygpu.compiler.expressions import Storage
from anygpu.lang.ir import KernelError
from anygpu.runtime.findings import FUSION

#: Gives one result, from a run's inputs and the tensors that it allocated.
Builder = Callable[[list[Any], list[Any]], Any]


class Refused(Exception):
    """The region cannot be one plan, because of `node` if that is known."""

    def __init__(self, node: fx.Node | None) -> None:
        self.node = node


class Region:
    def __init__(self, members: list[fx.Node], device: torch.device, layouts: Layouts) -> None:
        self.nodes, self.device, self.layouts = members, device, layouts
        inside = set(members)
        self.inputs = list(
            dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in inside)
        )
        self.outputs = [node for node in members if not inside.issuperset(node.users)]

    def plan(self, inputs: list[Any]) -> Routine:
        if len(self.nodes) > 1 and FUSION in devices.opened(self.device).capabilities.turned_off:
            raise Refused(None)
        try:
            return planned(self.device, "", functools.partial(self._routine, inputs))
        except (KernelError, TypeError) as error:
            raise Refused(None) from error

    def _routine(self, inputs: list[Any], stand_ins: Inputs) -> Routine:
        tracer, outputs = Tracer(stand_ins.graph), set(self.outputs)
        with dispatcher.plain_dispatch():
            metas = stand_in(tracer, stand_ins, inputs)
            values = dict(zip(self.inputs, metas, strict=True))
            for node in self.nodes:
                try:
                    values[node] = self.layouts.result(tracer, node, self._trace(tracer, node, values))
                    _place_if_worthwhile(tracer, node, values[node], node in outputs)
                except Exception as error:
                    raise Refused(node) from error
            return Routine(tracer, stand_ins, inputs, metas, [values[node] for node in self.outputs])

    def _trace(self, tracer: Tracer, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        op: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if nodes.is_arithmetic(node):
            return op(*args, **kwargs)
        tracer.graph.origin = nodes.name_of(node)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
        if op in (aten.view.default, aten._unsafe_view.default):
            # Our strides may differ from those that the graph was traced with.
            op = aten.reshape.default
        result = tracer.call(op, *self.layouts.arguments(tracer, node, args), **kwargs)
        return result if nodes.is_view(node) or nodes.writes(node) else in_own_memory(tracer, result, (args, kwargs))


def _place_if_worthwhile(tracer: Tracer, node: fx.Node, value: Any, is_output: bool) -> None:
    for tensor in dispatcher.tree_leaves(value) if is_output else [value]:
        if isinstance(tensor, torch.Tensor):
            base = tracer.base(tensor)
            # A new value for an input must exist before any input is overwritten.
            must_exist = is_output or any(nodes.updates_an_input(user) for user in node.users)
            if must_exist or (len(node.users) > 1 and is_worth_storing(base)):
                tracer.graph.place(base)


def _view(base: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if base.dtype == like.dtype:
        return base.as_strided(like.shape, like.stride(), base.storage_offset() + like.storage_offset())
    start, rest = divmod(int(base.storage_offset()) * base.itemsize, like.itemsize)
    if rest:
        raise RuntimeError(f"the storage offset {base.storage_offset()} of {base.dtype} does not suit {like.dtype}")
    return placed_like(like, base.untyped_storage(), start + int(like.storage_offset()))


class Routine:
    """A region's plan for one signature. Outputs get their memory, and inputs lose theirs, as the plan proceeds."""

    def __init__(
        self, tracer: Tracer, stand_ins: Inputs, inputs: list[Any], metas: list[Any], results: list[Any]
    ) -> None:
        self._tracer, self._index, self._input_metas = tracer, stand_ins.device_index, metas
        on_device = [position for position, value in enumerate(inputs) if is_ours(value)]
        self._inputs = dict(zip(stand_ins.storages, on_device, strict=True))
        self._freeable = dict(self._inputs)
        self._outputs: dict[Storage, int] = {}
        self._blueprints: dict[Storage, storage.Blueprint] = {}
        self._builders = [self._builder(result) for result in results]
        self._plan = TensorPlan(stand_ins, self._blueprints, tracer.seeds)
        del self._tracer, self._input_metas

    def _builder(self, result: Any) -> Builder:
        if isinstance(result, list | tuple):
            parts = [self._builder(each) for each in result]
            return lambda inputs, made: [part(inputs, made) for part in parts]
        if not isinstance(result, torch.Tensor):
            return lambda inputs, made: result
        base = self._tracer.base(result)
        memory = self._tracer.graph.place(base).storage
        if memory in self._inputs:
            position = self._inputs[memory]
            self._freeable.pop(memory, None)
            if result is self._input_metas[position]:
                return lambda inputs, made: inputs[position]
            return lambda inputs, made: _view(inputs[position], result)
        dtype = torch_dtype(memory.dtype)
        is_whole = (result.numel(), result.dtype, result.storage_offset()) == (memory.length, dtype, 0)
        is_whole = is_whole and is_dense(result)
        is_first = memory not in self._outputs
        number = self._outputs.setdefault(memory, len(self._outputs))
        if is_first:
            shape, strides = (result.shape, result.stride()) if is_whole else ((memory.length,), (1,))
            self._blueprints[memory] = storage.Blueprint(shape, strides, dtype, self._index)
        if is_first and is_whole:
            return lambda inputs, made: made[number]
        # Autograd must not take it for a view of a tensor that it has never seen.
        return lambda inputs, made: _view(made[number], result).detach()

    def would_clash(self, inputs: Sequence[Any], numbers: list[int]) -> bool:
        """Whether an input that the plan overwrites shares memory with another."""
        if not self._plan.written or len(set(numbers)) == len(numbers):
            return False
        return any(aliasing.overlapping(tuple(filter(is_ours, inputs)), self._plan.written))

    def __call__(self, inputs: list[Any], values: list[Any], numbers: list[int]) -> list[Any]:
        def retire(storages: Iterable[Storage]) -> None:
            for position in map(self._freeable.get, storages):
                if position is not None:
                    inputs[position] = None

        made = self._plan.run(values, numbers, retire)
        return [build(inputs, made) for build in self._builders]

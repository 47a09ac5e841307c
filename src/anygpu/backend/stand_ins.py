"""The edges of a trace: meta tensors that stand in for a call's arguments, and memory for its results."""

from __future__ import annotations

from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators.table import COMPLEX_DTYPES, dtype_of
from anygpu.backend.overlap import is_dense
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_map_only
from anygpu.backend.tensor_plan import Inputs
from anygpu.backend.tracing import LateFloat, Tracer
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.lang.complex_numbers import Complex


def as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def stand_in(tracer: Tracer, inputs: Inputs, value: Any, floats_are_late: bool = False) -> Any:
    """Replaces tensors and late numbers by meta stand-ins, and adds them to `inputs` in the order of `describe`."""
    if isinstance(value, list | tuple):
        return [stand_in(tracer, inputs, entry, floats_are_late) for entry in value]
    if type(value) is float and floats_are_late:
        number = LateFloat(value)
        number.late = inputs.add_number()
        return number
    if not isinstance(value, torch.Tensor):
        return value
    dtype = dtype_of(value.dtype.to_real() if value.dtype in COMPLEX_DTYPES else value.dtype)
    meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if value.is_cpu:
        parts = [tracer.graph.constant(inputs.add_number(), dtype) for _ in range(1 + value.is_complex())]
        tracer.bind(meta, Complex(*parts) if value.is_complex() else parts[0])
        return meta
    reals = tracer.sized(as_reals(meta))
    tracer.bind(meta, tracer.graph.placed(inputs.add_tensor(value, dtype), reals.shape, reals.stride()))
    return meta.conj() if value.is_conj() else meta


def output_storages(tracer: Tracer, outputs: list[torch.Tensor], taken: set[Storage]) -> list[Storage]:
    """Give each output memory of its own. Earlier nodes go first, so that later ones can take their values."""
    graph, storages = tracer.graph, {}
    for position, tensor in sorted(enumerate(outputs), key=lambda item: tracer.base(item[1]).serial):
        base, node = tracer.base(tensor), tracer.read(tensor)
        is_whole = base.size == node.size and is_dense(tensor) and tensor.storage_offset() == 0
        memory = graph.place(base).storage if is_whole else None
        if memory is None or memory in taken or memory.length != node.size:
            target = graph.empty(node.shape, node.dtype, tensor.stride())
            graph.write(target, node, overwrites=False)
            memory = graph.realize(target).storage
        taken.add(memory)
        storages[position] = memory
    return [storages[position] for position in range(len(outputs))]


def in_own_memory(tracer: Tracer, result: Any, arguments: Any) -> Any:
    """Where there is nothing to do, a decomposition may return its argument or one tensor twice. No operator does."""
    taken = {dispatcher.storage_identity(each) for each in dispatcher.tree_leaves(arguments) if torch.is_tensor(each)}

    def separated(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tracer.call(aten.clone.default, tensor) if dispatcher.storage_identity(tensor) in taken else tensor
        taken.add(dispatcher.storage_identity(tensor))
        return tensor

    return tree_map_only(torch.Tensor, separated, result)


def is_worth_storing(node: Node) -> bool:
    """For a value with several readers. Each computes a lazy one again, and fusion may spare the store of another."""
    # What is broadcast stays in the cache.
    storages = sum(8 * storage.length > node.size for storage in node.storages())
    return storages > 1 or node.weight()[0] >= EXPENSIVE * (2 - storages)

"""Makes the routine that serves one operator for one signature: usually a Plan, with its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import increment_version

from anygpu.backend import aliasing, expanded, fallback, variants
from anygpu.backend.device import devices, generators, storage
from anygpu.backend.library import KERNELS, KEY, NAME, is_ours
from anygpu.backend.operators.table import COMPLEX_DTYPES, DTYPES, PRECISION, dtype_of
from anygpu.backend.outputs import call_and_store, resize
from anygpu.backend.overlap import OverlapError, is_dense
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves, tree_map_only
from anygpu.backend.tensor_plan import Inputs, TensorPlan, planned
from anygpu.backend.tracing import LateFloat, LoweringFailed, NeedsResize, Tracer
from anygpu.compiler.expressions import Storage
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.ir import KernelError

#: Takes a call's args and kwargs, the values that `describe` gathered from them, and each tensor's storage number.
Routine = Callable[[tuple[Any, ...], dict[str, Any], list[Any], list[int]], Any]


def device_of(op: Operator, args: Any, kwargs: dict[str, Any]) -> torch.device:
    """The one device of a call. As on CUDA, a CPU tensor without dimensions may be read anywhere."""
    written = set(map(id, tree_leaves(variants.written_arguments(op, args, kwargs))))
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    found = [tensor.device for tensor in tensors if not (tensor.is_cpu and tensor.ndim == 0) or id(tensor) in written]
    if not found:
        return torch.device(NAME, devices.index_of(kwargs.get("device")))
    found += [tensor.device for tensor in tensors if is_ours(tensor)]
    if other := next((device for device in found if device != found[0]), None):
        ours = found[0] if found[0].type == NAME else other
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {found[0]} and {other}! "
            f"Move the arguments of {op.name()} with .to('{ours}')"
        )
    return found[0]


def _as_reals(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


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
    reals = _as_reals(meta)
    tracer.bind(meta, tracer.graph.placed(inputs.add_tensor(value, dtype), reals.shape, reals.stride()))
    return meta.conj() if value.is_conj() else meta


def _output_storages(tracer: Tracer, outputs: list[torch.Tensor], taken: set[Storage]) -> list[Storage]:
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


def _result_builder(op: Operator, result: Any) -> Callable[[Any, Any, list[torch.Tensor]], Any] | None:
    """What makes a call's result. None spares the usual cases a call: the one output, or else the updated argument."""
    if names := variants.outputs(op):
        return lambda args, kwargs, _: kwargs[names[0]] if len(names) == 1 else tuple(kwargs[name] for name in names)
    if not dispatcher.result_count(op):
        # Autograd learns of an update to one tensor by itself, but leaves lists to the kernel. It never sees our own.
        if variants.is_in_place(op) and op.namespace != NAME:
            return lambda args, kwargs, _: increment_version(args[0])
        return lambda args, kwargs, _: None
    if variants.is_in_place(op) or isinstance(result, torch.Tensor):
        return None
    if isinstance(result, list | tuple) and all(isinstance(entry, torch.Tensor) for entry in result):
        return lambda args, kwargs, outputs: outputs if dispatcher.result_count(op) == 1 else tuple(outputs)

    def fill_in(args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> Any:
        remaining = iter(outputs)
        return tree_map_only(torch.Tensor, lambda _: next(remaining), result)

    return fill_in


def _resize_outputs(op: Operator, layouts: dict[str, torch.Tensor], args: Any, kwargs: Any, *_: Any) -> Any:
    inputs = args, [value for name, value in kwargs.items() if name not in layouts]
    for name, layout in layouts.items():
        resize(kwargs[name], layout, inputs)
    return op(*args, **kwargs)


def _on_cpu(op: Operator, device: torch.device, obstacle: Exception) -> Routine:
    reason = fallback.reason_for(obstacle)
    return lambda args, kwargs, *_: fallback.run_on_cpu(op, args, kwargs, device, reason)


def _planned(op: Operator, tracer: Tracer, inputs: Inputs, result: Any, device: torch.device) -> Routine:
    index = device.index
    returns_arguments = variants.outputs(op) or variants.is_in_place(op)
    metas = [] if returns_arguments else [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    metas = [meta if _is_plain(meta) else tracer.call(torch.ops.aten.clone.default, meta) for meta in metas]
    blueprints = [storage.Blueprint(meta.shape, meta.stride(), meta.dtype, index) for meta in metas]
    outputs = _output_storages(tracer, [*map(_as_reals, metas)], set(inputs.storages))
    try:
        plan = TensorPlan(inputs, dict(zip(outputs, blueprints, strict=True)), tracer.seeds)
    except TypeError as needs_float64:
        # On the way to a result of another dtype.
        return _on_cpu(op, device, needs_float64)
    written, draws, build_result = plan.written, bool(tracer.seeds), _result_builder(op, result)
    limited = [(inputs.starts[late], *limits, limits.admit) for late, limits in dict.fromkeys(tracer.limits)]

    def routine(args: Any, kwargs: Any, values: list[Any], numbers: list[int]) -> Any:
        for place, lowest, highest, admit in limited:
            if not lowest <= values[place] <= highest and not admit(values[place]):
                return fallback.run_on_cpu(op, args, kwargs, device, f"with {values[place]}")
        if written and len(set(numbers)) < len(numbers):
            targets = {numbers[position] for position in written}
            shared = sum(map(targets.__contains__, numbers)) > len(targets)
            if shared and (instead := aliasing.safe_call(op, args, kwargs, written)):
                return instead()
        tensors = plan.run(values, numbers, generators.of_call(args, kwargs, index) if draws else None)
        return build_result(args, kwargs, tensors) if build_result else (tensors or args)[0]

    return routine


def _unsupported_dtype(args: Any, kwargs: Any) -> torch.dtype | None:
    known = DTYPES.keys() | COMPLEX_DTYPES
    dtypes = (getattr(leaf, "dtype", leaf) for leaf in tree_leaves((args, kwargs)))
    return next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype not in known), None)


def _is_elsewhere(asked: torch.device | None, device: torch.device) -> bool:
    return asked is not None and (asked.type != NAME or devices.index_of(asked) != device.index)


def _in_parts(op: Operator) -> Routine | None:
    """PyTorch's own composite, each of whose operators then finds its own routine."""
    parts = None if op is torch.ops.aten.copy_.default else dispatcher.composite(op)
    return parts and (lambda args, kwargs, *_: parts(*args, **kwargs))


def routine_for(op: Operator, args: Any, kwargs: dict[str, Any], floats_are_late: bool) -> Routine:
    # Lists may mix devices, and entries that have kernels with entries that have none.
    by_entry = _in_parts(op) if aliasing.works_on_lists(op) else None
    try:
        device = device_of(op, args, kwargs)
    except RuntimeError:
        if by_entry:
            return by_entry
        raise
    if update := expanded.routine_for(op, args, kwargs):
        return update
    if (_unsupported_dtype(args, kwargs) or _is_elsewhere(kwargs.get("device"), device)) and (parts := _in_parts(op)):
        # Such as `clone` or `zeros`, which need nothing but copies; or `zeros_like` with another device.
        return fallback.unless_circular(parts, _on_cpu(op, device, NotImplementedError("with this dtype")))
    functional = variants.functional(op) if variants.outputs(op) else None
    if functional and (functional, KEY) in KERNELS and not variants.is_factory(functional):
        # Such as `nonzero`, whose shape or errors depend on data.
        return lambda args, kwargs, *_: call_and_store(op, functional, device, args, kwargs)
    try:
        trace = functools.partial(_traced, op, args, kwargs, floats_are_late, by_entry)
        return planned(device, op.overloadpacket.__name__, trace)
    except KernelError as beyond_the_device:
        return _on_cpu(op, device, beyond_the_device)


def _traced(
    op: Operator, args: Any, kwargs: dict[str, Any], floats_are_late: bool, by_entry: Routine | None, inputs: Inputs
) -> Routine:
    tracer, device = Tracer(inputs.graph), torch.device(NAME, inputs.device_index)
    with dispatcher.plain_dispatch():
        try:
            metas, named = stand_in(tracer, inputs, [args, [*kwargs.values()]], floats_are_late)
            result = tracer.call(op, *metas, **dict(zip(kwargs, named, strict=True)))
        except NeedsResize as needs:
            return functools.partial(_resize_outputs, op, needs.layouts)
        except (LoweringFailed, OverlapError):
            raise
        except Exception as error:
            # Either the call is wrong, and the CPU will say how, or PyTorch's meta kernels cannot describe it.
            return by_entry or _on_cpu(op, device, error)
        routine = _planned(op, tracer, inputs, result, device)
    if PRECISION not in tracer.graph.shared:
        return routine
    routines = {tracer.graph.shared[PRECISION]: routine}

    def by_precision(args: Any, kwargs: Any, *gathered: Any) -> Any:
        precision = dispatcher.float32_precision()
        if precision not in routines:
            routines[precision] = routine_for(op, args, kwargs, floats_are_late)
        return routines[precision](args, kwargs, *gathered)

    return by_precision

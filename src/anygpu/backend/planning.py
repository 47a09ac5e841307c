"""Makes the routine that serves one operator for one signature: usually a Plan, with its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from anygpu.backend import aliasing, complex_halves, expanded, fallback, variants
from anygpu.backend.deferring import queue
from anygpu.backend.deferring.step import Step, Traits
from anygpu.backend.device import devices, generators, storage
from anygpu.backend.device.storage import SHARED
from anygpu.backend.library import KERNELS, KEY, NAME, aten, is_ours
from anygpu.backend.operators.table import COMPLEX_DTYPES, DTYPES
from anygpu.backend.outputs import call_and_store, resize
from anygpu.backend.overlap import OverlapError, is_dense
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves, tree_map_only
from anygpu.backend.stand_ins import as_reals, output_storages, stand_in
from anygpu.backend.tensor_plan import Inputs, TensorPlan, planned
from anygpu.backend.tracing import LoweringFailed, NeedsResize, Tracer
from anygpu.compiler.expressions import Storage
from anygpu.compiler.steps import Handwritten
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


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())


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

    def routine(args: Any, kwargs: Any, *_: Any) -> Any:
        if (results := complex_halves.layouts(op, args, kwargs)) is not None:
            return complex_halves.run(op, args, kwargs, results)
        return fallback.run_on_cpu(op, args, kwargs, device, reason)

    return routine


class Call(NamedTuple):
    op: Operator
    args: Any
    kwargs: dict[str, Any]
    floats_are_late: bool
    #: Whether its kernels must be ready before its routine is.
    waits: bool = False


class Outline(NamedTuple):
    """All that a routine takes from a call's trace."""

    plan: TensorPlan
    traits: Traits
    #: Each late number's position among the values, with its limits.
    limited: Sequence[tuple[int, float, float, Callable[[float], bool]]]
    build_result: Callable[[Any, Any, list[torch.Tensor]], Any] | None
    plain_results: list[Any]

    def resized(self, numbers: list[Any]) -> Outline | None:
        plan = self.traits.precision in (None, dispatcher.float32_precision()) and self.plan.resized(numbers)
        return self._replace(plan=plan) if plan else None


#: Hears of a call's outline, whose plan is then resizable.
Observer = Callable[[Outline], None]


def meta_result_of(call: Call, tracer: Tracer, inputs: Inputs) -> Any:
    """Traces the call on stand-ins for its arguments."""
    metas, named = stand_in(tracer, inputs, [call.args, [*call.kwargs.values()]], call.floats_are_late)
    return tracer.call(call.op, *metas, **dict(zip(call.kwargs, named, strict=True)))


def without_tensors(result: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(result) if not isinstance(leaf, torch.Tensor)]


def outputs_of(op: Operator, tracer: Tracer, inputs: Inputs, result: Any) -> dict[Storage, torch.Tensor]:
    """The memory of each new tensor, with its meta tensor."""
    returns_arguments = variants.outputs(op) or variants.is_in_place(op)
    metas = [] if returns_arguments else [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    metas = tracer.sized([meta if _is_plain(meta) else tracer.call(aten.clone.default, meta) for meta in metas])
    return dict(zip(output_storages(tracer, [*map(as_reals, metas)], set(inputs.storages)), metas, strict=True))


def _planned(call: Call, tracer: Tracer, inputs: Inputs, result: Any, observer: Observer | None) -> Routine:
    op, index = call.op, inputs.device_index
    metas = outputs_of(op, tracer, inputs, result).items()
    outputs = {memory: storage.Blueprint(meta.shape, meta.stride(), meta.dtype, index) for memory, meta in metas}
    # Only the caller of one of our own kernels knows what can take its place, so that must hear of a failure. And only
    # at the call is the generator at hand.
    waits = (
        call.waits
        or bool(tracer.seeds)
        or (op.namespace == NAME and any(isinstance(each, Handwritten) for each in inputs.graph.steps))
    )
    try:
        plan = TensorPlan(inputs, outputs, tracer.seeds, waits=waits, is_resizable=bool(observer))
    except TypeError as needs_float64:
        # On the way to a result of another dtype.
        return _on_cpu(op, torch.device(NAME, index), needs_float64)
    limited = [(inputs.starts[late], *limits, limits.admit) for late, limits in dict.fromkeys(tracer.limits)]
    outline = Outline(plan, Traits.of(inputs.graph), limited, _result_builder(op, result), without_tensors(result))
    if observer:
        observer(outline)
    return routine_of(call, outline)


def routine_of(call: Call, outline: Outline) -> Routine:
    (op, _, _, late, _), (plan, traits, limited, build_result, _) = call, outline
    step, index = Step(op, call.args, call.kwargs, late, plan, traits), plan.device_index
    written, draws, precision = plan.written, bool(plan.seed_count), traits.precision
    may_defer = plan.byte_count <= plan.device.allocator.largest_block
    creators, defer = [blueprint.create for blueprint in plan.blueprints], queue.add
    updates_list = aliasing.works_on_lists(op) and variants.is_in_place(op)
    #: The routines that take over after a failure, or under another float32 precision.
    successors: dict[str | None, Routine] = {}

    def routine(args: Any, kwargs: Any, values: list[Any], numbers: list[int]) -> Any:
        present = precision and dispatcher.float32_precision()
        if step.has_failed or present != precision:
            if present not in successors:
                successors[present] = routine_for(op, args, kwargs, late, waits=present == precision)
            return successors[present](args, kwargs, values, numbers)
        for place, lowest, highest, admit in limited:
            if not lowest <= values[place] <= highest and not admit(values[place]):
                return fallback.run_on_cpu(op, args, kwargs, torch.device(NAME, index), f"with {values[place]}")
        if written and len(set(numbers)) < len(numbers):
            targets = {numbers[position] for position in written}
            shared = sum(map(targets.__contains__, numbers)) > len(targets)
            if shared and (instead := aliasing.safe_call(op, args, kwargs, written)):
                return instead()
        if draws:
            plan.draw_seeds(values, generators.of_call(args, kwargs, index))
        tensors = [create(values) for create in creators]
        if (SHARED and plan.overwrites_shared(numbers)) or not (
            may_defer and defer(step, values, updates_list and args[0][0].requires_grad)
        ):
            step.launch_now(values, numbers)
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
    parts = None if op is aten.copy_.default else dispatcher.composite(op)
    return parts and (lambda args, kwargs, *_: parts(*args, **kwargs))


def routine_for(
    op: Operator,
    args: Any,
    kwargs: dict[str, Any],
    floats_are_late: bool,
    *,
    waits: bool = False,
    observer: Observer | None = None,
) -> Routine:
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
        trace = functools.partial(_traced, Call(op, args, kwargs, floats_are_late, waits), by_entry, observer)
        return planned(device, op.overloadpacket.__name__, trace)
    except KernelError as beyond_the_device:
        return _on_cpu(op, device, beyond_the_device)


def _traced(call: Call, by_entry: Routine | None, observer: Observer | None, inputs: Inputs) -> Routine:
    op = call.op
    tracer, device = Tracer(inputs.graph), torch.device(NAME, inputs.device_index)
    with dispatcher.plain_dispatch():
        try:
            result = meta_result_of(call, tracer, inputs)
        except NeedsResize as needs:
            return functools.partial(_resize_outputs, op, needs.layouts)
        except (LoweringFailed, OverlapError):
            raise
        except Exception as error:
            # Either the call is wrong, and the CPU will say how, or PyTorch's meta kernels cannot describe it.
            return by_entry or _on_cpu(op, device, error)
        return _planned(call, tracer, inputs, result, observer)

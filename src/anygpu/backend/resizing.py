"""Serves new sizes from the Plan of other sizes, where tracing and planning would give the same kernels.

Calls of an operator that differ only in sizes are one *pattern*. Once a pattern's sizes keep changing, a call is traced
a second time, with Formulas for the sizes that vary. That gives a *template*: the Plan, its numbers as formulas of the
call's, and the conditions under which those hold. A Plan from a template is the very Plan that a trace would give.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from anygpu.backend import planning
from anygpu.backend.deferring import queue
from anygpu.backend.library import is_ours
from anygpu.backend.planning import Call, Outline, Routine
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_map_only
from anygpu.backend.private.symbols import Sized, SymbolicTape, as_formula, with_symbolic_kernels
from anygpu.backend.tensor_plan import Inputs, measures
from anygpu.backend.tracing import Content, Tracer
from anygpu.compiler.graph import Node
from anygpu.compiler.plan_cache import PlanCache
from anygpu.compiler.scheduling import schedule
from anygpu.lang.formulas import Recording

#: What a template costs, in Plans. A pattern earns one with each Plan, so templates never cost much more than those.
_PRICE = 3
_MOST_PATTERNS, _MOST_TEMPLATES = 512, 16
#: Operators on longer lists have `long_lists`.
_LONGEST_SIGNATURE = 256

_log = logging.getLogger("anygpu")


class _SizingTracer(Tracer):
    def sized(self, values: Any) -> Any:
        return tree_map_only(object, _sized, values)

    def on_meta(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with with_symbolic_kernels():
            return function(*args, **kwargs)

    def read(self, tensor: torch.Tensor) -> Node:
        return super().read(Sized.of(tensor))

    def write(self, tensor: torch.Tensor, value: Content) -> None:
        super().write(Sized.of(tensor), value)

    def define(self, tensor: torch.Tensor, value: Content) -> None:
        super().define(Sized.of(tensor), value)


def _sized(value: Any) -> Any:
    return Sized.of(value) if isinstance(value, torch.Tensor) else as_formula(value)


class _Template(NamedTuple):
    outline: Outline
    recording: Recording


class _Pattern:
    def __init__(self, sizes: list[int]) -> None:
        self.first_sizes, self.varying = sizes, [False] * len(sizes)
        self.era, self.credit = queue.era(), 0
        #: The last to serve comes first.
        self.templates: list[_Template] = []

    def resized(self, sizes: list[int]) -> Outline | None:
        for template in self.templates:
            numbers = template.recording.replayed(sizes)
            if numbers is not None and (outline := template.outline.resized(numbers)):
                self.templates = [template, *(each for each in self.templates if each is not template)]
                self.credit = min(self.credit + 1, _PRICE)
                return outline
        return None

    def has_earned_template(self, sizes: list[int]) -> bool:
        """Follows a call that no template serves. The many sizes of a model's first step earn next to nothing."""
        self.varying = [was or a != b for was, a, b in zip(self.varying, sizes, self.first_sizes, strict=True)]
        self.credit += self.era != queue.era() or bool(self.templates)
        self.era = queue.era()
        return self.credit >= _PRICE


_patterns: PlanCache[_Pattern] = PlanCache(_MOST_PATTERNS)


def _with_sizes(call: Call, on_tensor: Callable[[torch.Tensor], Any], on_int: Callable[[int, bool], Any]) -> Call:
    """Maps the tensors on the device, and the ints, each with whether it may be a size."""

    def mapped(value: Any, may_be_size: bool) -> Any:
        if isinstance(value, list | tuple):
            return [mapped(each, may_be_size) for each in value]
        if type(value) is int:
            return on_int(value, may_be_size)
        return on_tensor(value) if is_ours(value) else value

    takes_sizes = dispatcher.takes_symbolic_ints(call.op)
    args = [mapped(value, takes) for value, takes in zip(call.args, takes_sizes.values(), strict=False)]
    kwargs = {name: mapped(value, takes_sizes[name]) for name, value in call.kwargs.items()}
    return call._replace(args=args, kwargs=kwargs)


def _without_sizes(signature: tuple[Any, ...]) -> Iterator[Hashable]:
    """Shapes and strides are its only tuples, and each int follows its type."""
    for previous, entry in zip((None, *signature), signature, strict=False):
        if isinstance(entry, tuple):
            yield tuple(min(number, 2) for number in entry)
        elif previous is not int:
            yield entry


def _pattern_of(call: Call, signature: tuple[Any, ...]) -> tuple[_Pattern, list[int]]:
    """And the call's sizes. Zero and one shape the code, so they are part of the pattern."""
    key, sizes = [call.op, *_without_sizes(signature)], list[int]()

    def note_int(number: int, may_be_size: bool) -> None:
        key.append(min(number, 2) if may_be_size else number)
        sizes.extend([number] * may_be_size)

    _with_sizes(call, lambda tensor: sizes.extend((*tensor.shape, *tensor.stride())), note_int)
    return _patterns.get(tuple(key)) or _patterns.add(tuple(key), _Pattern(sizes)), sizes


def _recording(call: Call, outline: Outline, tape: SymbolicTape) -> Recording:
    """Traces the call again. Its outline came first, and so has filled every cache with plain numbers."""
    formulas = iter(tape.inputs)

    def on_tensor(tensor: torch.Tensor) -> Sized:
        return Sized.of(tensor, *([next(formulas) for _ in range(tensor.ndim)] for _ in range(2)))

    plan = outline.plan
    inputs = Inputs(plan.device_index, plan.capabilities, call.op.overloadpacket.__name__)
    tracer = _SizingTracer(inputs.graph)
    call = _with_sizes(call, on_tensor, lambda number, may: next(formulas) if may else number)
    result = planning.meta_result_of(call, tracer, inputs)
    outputs = planning.outputs_of(call.op, tracer, inputs, result)
    external = [*inputs.storages, *outputs]
    layouts = [(meta.shape, meta.stride()) for meta in outputs.values()]
    structure, numbers = measures(schedule(inputs.graph, external), external, layouts)
    expected_structure, expected_numbers = plan.measures()
    # Comparing also makes a condition of each size that is baked into a kernel.
    if structure != expected_structure or planning.without_tensors(tracer.sized(result)) != outline.plain_results:
        raise ValueError("its kernels differ")
    recording = tape.finished(numbers)
    if [recording.registers[each] for each in recording.outputs] != expected_numbers:
        raise ValueError("its numbers differ")
    return recording


def _add_template(pattern: _Pattern, sizes: list[int], call: Call, outline: Outline) -> None:
    if not outline.plan.is_ready:
        return
    pattern.credit -= _PRICE
    try:
        recording = _recording(call, outline, SymbolicTape(sizes, pattern.varying))
    except Exception:
        # Not all of PyTorch takes symbolic sizes. Such a pattern is planned for each size.
        _log.debug("anygpu has no template for %s", call.op, exc_info=True)
        pattern.credit -= 20 * _PRICE
    else:
        pattern.templates = [_Template(outline, recording), *pattern.templates[: _MOST_TEMPLATES - 1]]


def routine_for(op: Operator, args: Any, kwargs: dict[str, Any], late: bool, signature: tuple[Any, ...]) -> Routine:
    if len(signature) > _LONGEST_SIGNATURE:
        return planning.routine_for(op, args, kwargs, late)
    call = Call(op, args, kwargs, late)
    pattern, sizes = _pattern_of(call, signature)
    if outline := pattern.resized(sizes):
        return planning.routine_of(call, outline)
    observer = functools.partial(_add_template, pattern, sizes, call) if pattern.has_earned_template(sizes) else None
    return planning.routine_for(op, args, kwargs, late, observer=observer)

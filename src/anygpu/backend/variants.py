"""An operator comes in variants: `add`, `add_` and `add.out`. One lowering serves them all."""

from __future__ import annotations

import functools
from typing import Any

from anygpu.backend.library import aten
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

# Their schemas do not admit that they update these arguments.
_UNDECLARED_WRITES = dict.fromkeys(
    (aten.native_batch_norm, aten.batch_norm_gather_stats, aten.batch_norm_gather_stats_with_counts),
    ("running_mean", "running_var"),
) | {aten._saturate_weight_to_fp16: ("weight",)}
# An `out` variant takes these from its output.
_FACTORY_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory"})


def overloads(packet: Any) -> list[Operator]:
    every = (getattr(packet, name) for name in packet.overloads())
    return [op for op in every if dispatcher.is_dispatched(op)]


def _inputs(op: Operator) -> list[tuple[str, str]]:
    return [(argument.name, argument.type) for argument in dispatcher.arguments(op) if not argument.is_out]


def outputs(op: Operator) -> list[str]:
    return [argument.name for argument in dispatcher.arguments(op) if argument.is_out]


@functools.cache
def is_factory(op: Operator) -> bool:
    return {name for name, _ in _inputs(op)} >= _FACTORY_OPTIONS


def _name(op: Operator) -> str:
    return op.overloadpacket.__name__


@functools.cache
def is_in_place(op: Operator) -> bool:
    return any(argument.is_written and not argument.is_out for argument in dispatcher.arguments(op)[:1])


def _twin(op: Operator, name: str) -> Operator | None:
    for other in overloads(getattr(aten, name)) if hasattr(aten, name) else ():
        inputs = [
            each for each in _inputs(other) if not (outputs(op) and is_factory(other) and each[0] in _FACTORY_OPTIONS)
        ]
        if other is not op and not outputs(other) and inputs == _inputs(op):
            return other
    return None


@functools.cache
def functional(op: Operator) -> Operator | None:
    """For an `out` or in-place variant, the one that returns a new tensor."""
    if op.namespace != "aten":
        return None
    if outputs(op):
        return _twin(op, _name(op))
    return _twin(op, _name(op).removesuffix("_")) if is_in_place(op) and _name(op).endswith("_") else None


@functools.cache
def in_place(op: Operator) -> Operator | None:
    return _twin(op, _name(op) + "_") if op.namespace == "aten" and not outputs(op) else None


def family(packet: Any) -> list[Operator]:
    name = packet.__name__.removesuffix("_")
    return [op for each in (name, name + "_") if hasattr(aten, each) for op in overloads(getattr(aten, each))]


def written_arguments(op: Operator, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    undeclared = _UNDECLARED_WRITES.get(op.overloadpacket, ())
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(dispatcher.arguments(op))
        if argument.is_written or argument.name in undeclared
    ]

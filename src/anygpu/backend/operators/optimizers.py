"""Fused optimizer steps and loss scaling. Whether to skip a step is decided on the device, so the host never waits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators import functions
from anygpu.backend.operators.table import Call, Operand, lowers, require
from anygpu.compiler.combines import MAXIMUM, larger, multiply
from anygpu.compiler.graph import EXPENSIVE, Node
from anygpu.compiler.index import Affine
from anygpu.lang import values
from anygpu.lang.dtypes import DType, bool_, float32, int32
from anygpu.lang.values import Value, where


def _no_result(*args: Any, **kwargs: Any) -> None:
    """Stands in for PyTorch's meta kernels, which would check nothing that the lowerings do not."""


def _single(call: Call, operand: Operand, dtype: DType) -> Node:
    """A number, or a tensor of one element, as a node without dimensions."""
    node = call.node(operand, dtype)
    require(node.size == 1)
    return call.graph.reindex(node, (), lambda index: [Affine()] * node.rank) if node.rank else node


class _Update(NamedTuple):
    """The step of one parameter. Tensors are read anew after each store, so no old value needs a copy."""

    call: Call
    dtype: DType
    found_inf: Node | None

    def computed(self, function: Callable[..., Value], *operands: Operand | torch.Tensor, cost: int = 1) -> Node:
        call = self.call
        nodes = (call.tracer.target(each) if isinstance(each, torch.Tensor) else each for each in operands)
        return call.graph.map(function, self.dtype, *(call.node(node, self.dtype) for node in nodes), cost=cost)

    def store(self, tensor: torch.Tensor, value: Node, if_skipped: Operand | None = None) -> None:
        if self.found_inf:
            kept = tensor if if_skipped is None else if_skipped
            value = self.computed(_unless_skipped, self.found_inf, kept, value)
        self.call.graph.write(self.call.tracer.target(tensor), value)

    def gradient(self, tensor: torch.Tensor, scale: Node | None, maximize: bool) -> Node:
        if scale:
            self.store(tensor, self.computed(Value.__truediv__, tensor, _single(self.call, scale, float32)))
        return self.computed(functions.negate if maximize else functions.unchanged, tensor)


def update_of(call: Call, tensors: list[torch.Tensor], found_inf: Node | None) -> _Update:
    first = tensors[0]
    require(all(each.shape == first.shape and each.is_floating_point() for each in tensors))
    dtype = call.tracer.target(first).dtype.computed_as
    return _Update(call, dtype, found_inf and _single(call, found_inf, float32))


def entries_of(lists: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    require(all(len(tensors) == len(lists[0]) for tensors in lists))
    return [list(entry) for entry in zip(*lists, strict=True)]


def _unless_skipped(found_inf: Value, old: Value, new: Value) -> Value:
    return where(found_inf.equals(0), new, old)


def with_decay(gradient: Value, parameter: Value, decay: Value) -> Value:
    return where(decay.equals(0), gradient, gradient + parameter * decay)


def _decayed(parameter: Value, rate: Value, decay: Value) -> Value:
    return parameter - rate * decay * parameter


def _with_momentum(buffer: Value, gradient: Value, momentum: Value, dampening: Value) -> Value:
    return momentum * buffer + (1 - dampening) * gradient


@lowers(aten._fused_sgd_, late_floats=True, meta=_no_result)
def _sgd(
    call: Call,
    *lists: list[Node],
    weight_decay: Operand,
    momentum: Operand,
    lr: Operand,
    dampening: Operand,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Node | None = None,
    found_inf: Node | None = None,
) -> None:
    for tensors in entries_of(list(call.meta_args[: 3 if lists[2] else 2])):
        parameter, gradient, *buffers = tensors
        update = update_of(call, tensors, found_inf)
        sample = update.gradient(gradient, grad_scale, maximize)
        direction = update.computed(with_decay, sample, parameter, weight_decay)
        for buffer in buffers:
            if is_first_step:
                # The buffer is uninitialised, and PyTorch counts even a skipped step as the first.
                update.store(buffer, direction, if_skipped=0)
            else:
                update.store(buffer, update.computed(_with_momentum, buffer, direction, momentum, dampening))
            ahead = (functions.scaled_sum, direction, buffer, momentum) if nesterov else (functions.unchanged, buffer)
            direction = update.computed(*ahead)
        rate = _single(call, lr, update.dtype)
        update.store(parameter, update.computed(functions.scaled_difference, parameter, direction, rate))


def _average(average: Value, sample: Value, beta: Value) -> Value:
    return functions.interpolate(average, sample, 1 - beta)


def _average_square(average: Value, sample: Value, beta: Value) -> Value:
    return beta * average + (1 - beta) * sample * sample


def _bias_correction(beta: Value, step: Value) -> Value:
    """1 - beta ** step, without the cancellation."""
    return -values.call("expm1", step * values.call("log", beta))


def _step_size(rate: Value, beta: Value, step: Value) -> Value:
    return rate / _bias_correction(beta, step)


def _spread_correction(beta: Value, step: Value) -> Value:
    return values.call("sqrt", _bias_correction(beta, step))


def adam_step(parameter: Value, mean: Value, square: Value, size: Value, correction: Value, eps: Value) -> Value:
    return parameter - size * mean / (values.call("sqrt", square) / correction + eps)


@lowers(aten._fused_adam_, aten._fused_adamw_, late_floats=True, meta=_no_result)
def _adam(
    call: Call,
    *lists: list[Node],
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    weight_decay: Operand,
    eps: Operand,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Node | None = None,
    found_inf: Node | None = None,
) -> None:
    decouples_decay = call.op.overloadpacket is aten._fused_adamw_
    require(len(lists[5]) == len(lists[0]))
    for tensors, count in zip(entries_of(list(call.meta_args[: 5 if amsgrad else 4])), lists[5], strict=True):
        parameter, gradient, mean, square = tensors[:4]
        update = update_of(call, tensors, found_inf)
        rate, step = _single(call, lr, update.dtype), _single(call, count, update.dtype)
        size = call.graph.copy(update.computed(_step_size, rate, beta1, step))
        correction = call.graph.copy(update.computed(_spread_correction, beta2, step))
        sample = update.gradient(gradient, grad_scale, maximize)
        if not decouples_decay:
            sample = update.computed(with_decay, sample, parameter, weight_decay)
        update.store(mean, update.computed(_average, mean, sample, beta1))
        update.store(square, update.computed(_average_square, square, sample, beta2))
        if amsgrad:
            update.store(tensors[4], update.computed(larger, tensors[4], square))
        start = update.computed(_decayed, parameter, rate, weight_decay) if decouples_decay else parameter
        stepped = update.computed(adam_step, start, mean, tensors[-1], size, correction, eps, cost=EXPENSIVE)
        update.store(parameter, stepped)


def _is_finite(x: Value) -> Value:
    return values.call("fabs", x) < float("inf")


def _one_unless_finite(x: Value) -> Value:
    return (~_is_finite(x)).to(float32)


@lowers(aten._amp_foreach_non_finite_check_and_unscale_, meta=_no_result)
def _unscale(call: Call, gradients: list[Node], found_inf: Node, inverse_scale: Node) -> None:
    graph, factor = call.graph, _single(call, inverse_scale, float32)
    require(found_inf.size == 1 and found_inf.dtype is float32 and all(each.dtype.is_float for each in gradients))
    flags = graph.empty([len(gradients)], float32)
    for position, gradient in enumerate(gradients):
        ones = graph.map(_one_unless_finite, float32, gradient)
        flag = graph.reduce(MAXIMUM, ones, range(gradient.rank), keepdim=False)
        graph.write(graph.view(flags, (), (), position), flag, overwrites=False)
    for gradient in gradients:
        dtype = gradient.dtype.computed_as
        graph.write(gradient, graph.map(multiply, dtype, call.node(gradient, dtype), call.node(factor, dtype)))
    graph.write(found_inf, graph.map(larger, float32, found_inf, graph.reduce(MAXIMUM, flags, [0], keepdim=False)))


def _is_due(successes: Value, interval: Value) -> Value:
    return (successes + 1).equals(interval)


def _next_scale(scale: Value, found_inf: Value, is_due: Value, growth: Value, backoff: Value) -> Value:
    return where(
        found_inf.equals(0), where(is_due & _is_finite(scale * growth), scale * growth, scale), scale * backoff
    )


def _next_successes(successes: Value, found_inf: Value, is_due: Value) -> Value:
    return where(found_inf.differs(0) | is_due, 0, successes + 1)


@lowers(aten._amp_update_scale_, meta=_no_result)
def _update_scale(
    call: Call, scale: Node, successes: Node, found_inf: Node, growth: float, backoff: float, interval: int
) -> None:
    graph, found_inf = call.graph, _single(call, found_inf, float32)
    require((scale.size, successes.size, scale.dtype, successes.dtype) == (1, 1, float32, int32))
    is_due = graph.map(_is_due, bool_, _single(call, successes, int32), call.node(interval, int32))
    factors = call.node(growth, float32), call.node(backoff, float32)
    graph.write(scale, graph.map(_next_scale, float32, scale, found_inf, is_due, *factors))
    graph.write(successes, graph.map(_next_successes, int32, successes, found_inf, is_due))

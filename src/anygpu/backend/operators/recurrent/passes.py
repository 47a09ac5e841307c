"""Runs the recurrent family's passes on tensors, which are trusted to fit.

A Plan here serves sequences of every length, since the kernels are told theirs at each run. An operator's Plan would
serve one length, and where each step has its own launches it would be slow to make.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.device import devices
from anygpu.backend.device.storage import Blueprint
from anygpu.backend.operators.matmul.matrices import choices
from anygpu.backend.operators.table import dtype_of, torch_dtype
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_map_only
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Node
from anygpu.compiler.plan_cache import PlanCache
from anygpu.families.recurrent import sequences, settings
from anygpu.families.recurrent.kernel import BackwardRows, ForwardRows
from anygpu.families.recurrent.sequences import Started, Steps
from anygpu.families.recurrent.settings import Pass, Route

type Rows = ForwardRows[Tensor] | BackwardRows[Tensor]

_starts: PlanCache[tuple[TensorPlan, Route, list[int]]] = PlanCache()
_steps: PlanCache[TensorPlan] = PlanCache()


def _inputs(work: Pass, device: torch.device) -> Inputs:
    return Inputs(device, "recurrence_backward" if work.is_backward else "recurrence")


def _nodes(inputs: Inputs, tensors: Any) -> Any:
    def node(tensor: Tensor) -> Node:
        return inputs.graph.placed(inputs.add_tensor(tensor, dtype_of(tensor.dtype)), tensor.shape, tensor.stride())

    return tree_map_only(Tensor, node, tensors)


def _plan_start(work: Pass, device: torch.device, given: Any) -> tuple[TensorPlan, Route, list[int]]:
    inputs = _inputs(work, device)
    route = settings.choose(work, devices.opened(device).capabilities)
    started = sequences.start(work, route, *_nodes(inputs, given))
    outputs = {
        inputs.graph.place(node).storage: Blueprint(node.shape, node.strides, torch_dtype(node.dtype), device.index)
        for node in itertools.chain(*started)
    }
    return TensorPlan(inputs, outputs), route, [*map(len, started)]


def _plan_steps(
    work: Pass, route: Route, started: Started[Tensor], rows: Rows, starts: Tensor | None, count: int
) -> TensorPlan:
    inputs = _inputs(work, started.states[0].device)
    nodes = Started(*_nodes(inputs, tuple(started)))
    rows_a_launch = work.batch * (count if route.is_one_launch else 1)

    def storage(tensor: Tensor, length: int) -> Storage:
        """As long as what one launch reaches, which is what the watchdog and profiles count."""
        return inputs.add(Storage(dtype_of(tensor.dtype), length))

    storages: Any = [None if each is None else storage(each, rows_a_launch * each.shape[-1]) for each in rows]
    table = None if starts is None else storage(starts, count)
    steps = Steps(count, inputs.add_number(), inputs.add_number(), table)
    for_products = functools.partial(choices, inputs.graph, work.dtype)
    sequences.add_steps(inputs.graph, work, route, nodes, type(rows)(*storages), steps, for_products)
    return TensorPlan(inputs)


def run(
    work: Pass,
    weights: Sequence[Sequence[Tensor]],
    states: Sequence[Tensor | None],
    biases: Sequence[Tensor],
    rows: Rows,
    total: int,
    starts: Tensor | None,
) -> Started[Tensor]:
    """Takes all `total` steps. `rows` are contiguous, with the directions side by side in their last dimension.

    The other arguments are those of `sequences.start`, and of `kernel.Timeline`.
    """
    given, device = (weights, states, biases), weights[0][0].device
    key: list[Any] = [work]
    values: list[Any] = []
    numbers: list[int] = []
    describe(given, key, values, numbers, False)
    plan, route, counts = _starts.get(tuple(key)) or _starts.add(tuple(key), _plan_start(work, device, given))
    outputs = iter(plan.run(values, numbers))
    started = Started(*([*itertools.islice(outputs, count)] for count in counts))

    values, numbers = [], []
    describe((*started, *rows, starts), [], values, numbers, False)
    case = work, route, device.index, dispatcher.float32_precision(), *(each is None for each in (*rows, starts))
    for taken in range(0, total, route.steps):
        count = min(route.steps, total - taken)
        plan = _steps.get((count, case)) or _steps.add(
            (count, case), _plan_steps(work, route, started, rows, starts, count)
        )
        plan.run([*values, total, taken], numbers)
    return started

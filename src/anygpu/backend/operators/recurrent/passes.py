"""Runs the recurrent family's passes on tensors, which are trusted to fit.

A Plan here serves sequences of every length, since the kernels are told theirs at each run. An operator's Plan would
serve one length, and where each step has its own launches it would be slow to make.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from anygpu.backend.device.storage import Blueprint
from anygpu.backend.operators.matmul.matrices import choices
from anygpu.backend.operators.table import dtype_of, torch_dtype
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_map_only
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe, planned
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Node
from anygpu.compiler.plan_cache import PlanCache
from anygpu.families.recurrent import sequences, settings
from anygpu.families.recurrent.kernel import BackwardRows, ForwardRows
from anygpu.families.recurrent.sequences import Started, Steps
from anygpu.families.recurrent.settings import Pass, Router

type Rows = ForwardRows[Tensor] | BackwardRows[Tensor]


class _Start(NamedTuple):
    plan: TensorPlan
    #: How many of its outputs go to each field of `Started`.
    counts: list[int]
    router: Router
    #: The most steps of one Plan.
    steps: int


_starts: PlanCache[_Start] = PlanCache()
_steps: PlanCache[TensorPlan] = PlanCache()


def _nodes(inputs: Inputs, tensors: Any) -> Any:
    def node(tensor: Tensor) -> Node:
        return inputs.graph.placed(inputs.add_tensor(tensor, dtype_of(tensor.dtype)), tensor.shape, tensor.stride())

    return tree_map_only(Tensor, node, tensors)


def _plan_start(work: Pass, is_single_step: bool, given: Any, inputs: Inputs) -> _Start:
    graph, index = inputs.graph, inputs.device_index
    router = settings.choose(work, graph.capabilities, is_single_step)
    route = router(work, graph.capabilities)
    started = sequences.start(work, route, *_nodes(inputs, given))
    outputs = {
        graph.place(node).storage: Blueprint(node.shape, node.strides, torch_dtype(node.dtype), index)
        for node in itertools.chain(*started)
    }
    return _Start(TensorPlan(inputs, outputs), [*map(len, started)], router, route.steps)


def _plan_steps(
    work: Pass, router: Router, shared: Any, rows: Rows, starts: Tensor | None, count: int, inputs: Inputs
) -> TensorPlan:
    route, (weights, *started) = router(work, inputs.graph.capabilities), _nodes(inputs, shared)
    rows_a_launch = work.batch * (count if route.is_one_launch else 1)

    def storage(tensor: Tensor, length: int) -> Storage:
        """As long as what one launch reaches, which is what the watchdog and profiles count."""
        return inputs.add(Storage(dtype_of(tensor.dtype), length))

    lying: Any = [None if each is None else storage(each, rows_a_launch * each.shape[-1]) for each in rows]
    storages: Any = type(rows)(*lying)
    table = None if starts is None else storage(starts, count)
    steps = Steps(count, inputs.add_number(), inputs.add_number(), table)
    for_products = functools.partial(choices, inputs.graph, work.dtype)
    sequences.add_steps(inputs.graph, work, route, weights, Started(*started), storages, steps, for_products)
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
    origin = "recurrence_backward" if work.is_backward else "recurrence"
    key: list[Any] = [work, total == 1]
    values: list[Any] = []
    numbers: list[int] = []
    describe(given, key, values, numbers, False)
    if not (start := _starts.get(tuple(key))):
        start = _starts.add(
            tuple(key), planned(device, origin, functools.partial(_plan_start, work, total == 1, given))
        )
    outputs = iter(start.plan.run(values, numbers))
    started = Started(*([*itertools.islice(outputs, count)] for count in start.counts))

    key, values, numbers = [work, start.router, dispatcher.float32_precision()], [], []
    describe(weights, key, values, numbers, False)
    describe((*started, *rows, starts), [], values, numbers, False)
    case = *key, *(each is None for each in (*rows, starts))
    for taken in range(0, total, start.steps):
        count = min(start.steps, total - taken)
        if not (plan := _steps.get((count, case))):
            build = functools.partial(_plan_steps, work, start.router, (weights, *started), rows, starts, count)
            plan = _steps.add((count, case), planned(device, origin, build))
        plan.run([*values, total, taken], numbers)
    return started

"""Adds a pass over a layer's sequences to graphs: its start, which knows nothing of their length, and then its steps.

The products that need no earlier step are left to the caller: the input's gates, and the weights' gradients.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from anygpu.compiler.expressions import Expr, Storage, both, masked, within
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Index, ceil_div, index_of, variables
from anygpu.compiler.loop_settings import group_size
from anygpu.compiler.steps import Handwritten
from anygpu.families.launching import permuted
from anygpu.families.matmul.build import Precision, add_product, store
from anygpu.families.matmul.operands import Axes
from anygpu.families.matmul.packing import Factor
from anygpu.families.recurrent import kernel, schedules
from anygpu.families.recurrent.kernel import BackwardRows, ForwardRows
from anygpu.families.recurrent.schedules import Panels
from anygpu.families.recurrent.settings import Division, Pass, Route, StageShape
from anygpu.lang.arguments import Buffer, Divisor, Late, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall


class Started[Array](NamedTuple):
    """What the steps of a pass share. After the last, `states` are the final ones, or what `Backward` says."""

    #: The weights of each stage, unless the matrix product takes them as they lie.
    panels: Sequence[Array]
    relays: Sequence[Array]
    states: Sequence[Array]
    #: One for the forward pass, and none for the backward.
    biases: Sequence[Array]


class Steps(NamedTuple):
    """`length` of a pass's `total` steps, after those that were `taken`. `starts` is as in `Timeline`."""

    length: int
    total: int | Late
    taken: int | Late
    starts: Storage | None


def _stacked(parts: Sequence[Node], dtype: DType) -> Node:
    graph, shape = parts[0].graph, parts[0].shape
    result = graph.empty((len(parts), *shape), dtype)
    for number, part in enumerate(parts):
        graph.write(graph.view(result, shape, result.strides[1:], number * part.size), part, overwrites=False)
    return result


def _by_unit(work: Pass, weights: Sequence[Node]) -> list[Node]:
    """A stage's weights, with a row for each unit of each part."""
    return [permuted(each, (1, 0)) if work.is_backward else each for each in weights]


def _in_panels(weights: Node, stage: StageShape, panels: Panels) -> Node:
    def element(index: Index) -> Expr:
        unit, depth = index[0] * panels.units + index[3], index[1] * panels.run + index[4]
        mask = both(within(unit, stage.units), within(depth, stage.depth))
        return masked(weights.at((index[2] * stage.units + unit, depth), mask), mask, 0)

    counts = ceil_div(stage.units, panels.units), ceil_div(stage.depth, panels.run)
    return Node(weights.graph, (*counts, stage.parts, panels.units, panels.run), weights.dtype, element, [weights])


def _in_every_slot(hidden: Node, shape: Sequence[int]) -> Node:
    def element(index: Index) -> Expr:
        mask = within(index[3], hidden.shape[2])
        return masked(hidden.at(index[1:], mask), mask, 0)

    return Node(hidden.graph, shape, hidden.dtype, element, [hidden])


def start(
    work: Pass, route: Route, weights: Sequence[Sequence[Node]], states: Sequence[Node | None], biases: Sequence[Node]
) -> Started[Node]:
    """Lays out the weights, and fills the states and the relays.

    `weights` are PyTorch's, for each stage and then each direction. `biases` are the hidden state's, if there are any.
    `states` are the initial ones, or the final ones' gradients; None stands for zeros.
    """
    graph, dtype, wide = weights[0][0].graph, work.dtype, work.dtype.computed_as
    outer = work.directions, work.batch

    def filled(shape: Sequence[int], dtype: DType, value: Node | None = None) -> Node:
        result = graph.empty(shape, dtype)
        graph.write(result, value or graph.constant(0, dtype), overwrites=False)
        return result

    laid_out, relays = [], list[Node]()
    for stage, division, matrices in zip(work.stages, route.divisions, weights, strict=True):
        if panels := division.panels:
            # A CPU converts half precision more slowly than it fetches float32.
            stored_as = dtype if graph.capabilities.parallel_groups else wide
            laid_out.append(_stacked([_in_panels(each, stage, panels) for each in _by_unit(work, matrices)], stored_as))
        depth = ceil_div(stage.depth, panels.run) * panels.run if panels else stage.depth
        shape = kernel.LAST_SLOT + (work.is_backward and not relays), *outer, depth
        hidden = None if work.is_backward or relays else states[0]
        relays.append(filled(shape, wide if panels else dtype, hidden and _in_every_slot(hidden, shape)))
    own_states = [filled((*outer, size), wide, state) for size, state in zip(work.state_sizes, states, strict=True)]
    if work.is_backward:
        return Started(laid_out, relays, own_states, [])
    bias = _stacked(biases, wide) if biases else filled((work.directions, work.cell.gates * work.size), wide)
    return Started(laid_out, relays, own_states, [bias])


def _product(
    relay: Node, slot: int, weights: Sequence[Node], capabilities: Capabilities, precision: Precision
) -> Storage:
    graph, (directions, batch, depth) = relay.graph, relay.shape[1:]
    sums = graph.empty((directions, batch, weights[0].shape[0]), relay.dtype.computed_as)
    for direction, matrix in enumerate(weights):
        # A new node, since the steps before have overwritten the relay.
        left = graph.placed(
            _storage(relay), (batch, depth), (depth, 1), (slot * directions + direction) * batch * depth
        )
        sequence, column, k = variables((*sums.shape[1:], depth))
        factors = Factor(left, index_of((sequence, k))), Factor(matrix, index_of((column, k)))
        finish = partial(store, sums, (Affine(constant=direction), *index_of((sequence, column))))
        add_product(*factors, Axes((), (sequence,), (column,), (k,)), finish, capabilities, precision)
    return _storage(sums)


def _storage(node: Node) -> Storage:
    return node.graph.place(node).storage


def _schedule(work: Pass, division: Division, capabilities: Capabilities) -> kernel.StepSchedule:
    on_gpu, tile = capabilities.parallel_groups, division.tile_sequences
    if not division.panels:
        width = 1 if on_gpu else capabilities.vector_bytes // work.dtype.computed_as.size
        return schedules.FromProduct(width, Parameter(work.batch))
    if not on_gpu:
        return schedules.InVectors(division.panels, tile)
    sequence_bits = (division.sequences // tile).bit_length() - 1
    return schedules.InLanes(division.panels, tile, Parameter(division.panel_bits), Parameter(sequence_bits))


def _buffer(storage: Storage | None, name: str) -> Any:
    return storage and Buffer(storage, storage.dtype, name)


def add_steps(
    graph: Graph,
    work: Pass,
    route: Route,
    weights: Sequence[Sequence[Node]],
    started: Started[Node],
    rows: ForwardRows[Storage] | BackwardRows[Storage],
    steps: Steps,
    choices: Callable[[], tuple[Capabilities, Precision]],
) -> None:
    """Only a route with matrix products needs the `weights` again, and asks `choices` for what those may use."""
    shapes, divisions, matrices = work.stages, route.divisions, [_by_unit(work, each) for each in weights]
    stages = [
        kernel.Stage(
            _schedule(work, division, graph.capabilities),
            _buffer(_storage(relay), "relay"),
            _buffer(_storage(panels) if panels else None, "weights"),
            Parameter(relay.shape[3]),
            Parameter(shape.units),
            shape.parts,
        )
        for shape, division, panels, relay in zip_longest(shapes, divisions, started.panels, started.relays)
    ]
    kind: Any = kernel.Backward if work.is_backward else kernel.Forward
    arrays = (
        tuple(_buffer(_storage(state), "state") for state in started.states),
        type(rows)(*map(_buffer, rows, rows._fields)),
        *(_buffer(_storage(bias), "bias") for bias in started.biases),
    )
    sizes = Parameter(steps.total), Parameter(work.batch), Parameter(work.directions)
    timeline = kernel.Timeline(*sizes, _buffer(steps.starts, "starts"))
    writes = (*map(_storage, (*started.relays, *started.states)), *filter(None, rows.written))

    def launch(numbers: range, first: int, count: int) -> None:
        own, operations = list(stages), 0
        for number in numbers:
            if divisions[number].panels:
                operations += 2 * count * work.directions * work.batch * math.prod(shapes[number])
            else:
                sums = _product(started.relays[number], first % 2, matrices[number], *choices())
                own[number] = own[number]._replace(operand=_buffer(sums, "sums"))
        sequences, units = divisions[numbers[0]].sequences, max(divisions[number].units for number in numbers)
        blocks = ceil_div(work.batch, sequences), ceil_div(shapes[numbers[0]].units, units)
        grid = kernel.Grid(Parameter(sequences), Parameter(units), (Divisor.of(blocks[0]), Divisor.of(blocks[1])))
        span = (Parameter(steps.taken), Parameter(first)), Parameter(count)
        arguments = kind(work.cell, tuple(own), *arrays), numbers, grid, timeline, *span
        call = KernelCall(
            kernel.recurrence, arguments, work.directions * math.prod(blocks), group_size(graph.capabilities)
        )
        graph.add(Handwritten(call, writes, operations, overwrites=True))

    if route.is_one_launch:
        launch(range(len(stages)), 0, steps.length)
        return
    for step in range(steps.length):
        for number in range(len(stages)):
            launch(range(number, number + 1), step, 1)

"""Adds a cell's step, or its gradients, to a graph. Each fuses into one kernel, and a second for the biases' gradients.

States are matrices with a row for each sample. Gates lie side by side in wider ones, and so does what is saved in a
workspace. Half precision is computed as float32, in which states are also returned.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anygpu.compiler.combines import SUM
from anygpu.compiler.graph import Node
from anygpu.families.recurrent import cells
from anygpu.families.recurrent.cells import Cell
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Value


@dataclass
class _NodeTerm(cells.Term):
    """A node as a term. Operands of different precision meet in the higher one, and at least in float32."""

    node: Node

    def map(self, function: Callable[..., Value], *others: _NodeTerm, cost: int = 1) -> _NodeTerm:
        graph, nodes = self.node.graph, [each.node for each in (self, *others)]
        dtype = max((node.dtype.computed_as for node in nodes), key=operator.attrgetter("size"))
        return _NodeTerm(graph.map(function, dtype, *(graph.cast(node, dtype) for node in nodes), cost=cost))


def _gates(count: int, joined: Node, bias: Node | None = None) -> list[_NodeTerm]:
    whole = (_NodeTerm(joined) + _NodeTerm(bias)).node if bias else joined
    batch, size = joined.shape[0], joined.shape[1] // count

    def gate(number: int) -> _NodeTerm:
        return _NodeTerm(whole.graph.reindex(whole, (batch, size), lambda index: (index[0], index[1] + number * size)))

    return [*map(gate, range(count))]


def _joined(parts: Sequence[_NodeTerm], dtype: DType) -> Node:
    graph, (batch, size) = parts[0].node.graph, parts[0].node.shape
    result = graph.empty((batch, len(parts) * size), dtype)
    for number, part in enumerate(parts):
        graph.write(graph.view(result, (batch, size), result.strides, number * size), part.node, overwrites=False)
    return result


def _of_bias(of_gates: Node, has_bias: bool) -> Node | None:
    return of_gates.graph.reduce(SUM, of_gates, [0], keepdim=False) if has_bias else None


def step(
    cell: Cell,
    inputs: Node,
    hiddens: Node,
    state: Node,
    input_bias: Node | None = None,
    hidden_bias: Node | None = None,
) -> list[Node]:
    """From the two products to the new states and the workspace. `state` is an LSTM's cell, or a GRU's hidden state."""
    gates = _gates(cell.gates, inputs, input_bias), _gates(cell.gates, hiddens, hidden_bias)
    states, saved = cell.step(*gates, _NodeTerm(state))
    return [*(each.node for each in states), _joined(saved, inputs.dtype)]


def lstm_gradients(
    of_hidden: Node | None, of_new_cell: Node | None, cell: Node, new_cell: Node, workspace: Node, has_bias: bool
) -> list[Node | None]:
    """Those of the gates, the old cell and either bias. A gradient that is None is zero."""
    zeros = cell.graph.constant(0, cell.dtype, cell.shape)
    first, second, old, new = map(_NodeTerm, (of_hidden or zeros, of_new_cell or zeros, cell, new_cell))
    parts, of_cell = cells.lstm_gradients(first, second, old, new, _gates(cells.LSTM.saved, workspace))
    of_gates = _joined(parts, workspace.dtype)
    return [of_gates, of_cell.node, _of_bias(of_gates, has_bias)]


def gru_gradients(gradient: Node, workspace: Node, has_bias: bool) -> list[Node | None]:
    """Those of the input's gates and the hidden state's, of the old hidden state, and of the two biases."""
    *parts, of_hidden = cells.GRU.gradients([_NodeTerm(gradient)], _gates(cells.GRU.saved, workspace))
    of_gates = [_joined(each, workspace.dtype) for each in parts]
    return [*of_gates, of_hidden.node, *(_of_bias(each, has_bias) for each in of_gates)]

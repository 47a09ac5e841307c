"""A small LSTM over packed sequences in both directions, forward and backward, against NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Node
from anygpu.families.recurrent import cells, sequences
from anygpu.families.recurrent.kernel import BackwardRows, ForwardRows
from anygpu.families.recurrent.settings import Pass, Router
from anygpu.families.trial import Trial, compare
from anygpu.lang.dtypes import float32, int64
from anygpu.runtime.device import Device

_LENGTHS, _SIZE = np.array([3, 3, 2, 1, 1]), 19
_STEPS, _BATCH, _GATES = int(_LENGTHS[0]), len(_LENGTHS), 4 * _SIZE
_PRESENT = np.arange(_STEPS)[:, None] < _LENGTHS
_IMAGINARY_STEP = 1e-30


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _outputs(inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray, states: np.ndarray) -> np.ndarray:
    """From gates as [..., time, sequence, direction, gate], to hidden states in the same order."""
    outputs = np.zeros((*inputs.shape[:-1], _SIZE), inputs.dtype)
    for direction, times in enumerate((range(_STEPS), range(_STEPS)[::-1])):
        hidden, cell = states[:, direction]
        for time in times:
            gates = inputs[..., time, :, direction, :] + hidden @ weights[direction].T + bias[direction]
            admit, forget, candidate, emit = np.split(gates, 4, -1)
            is_present = _PRESENT[time, :, None]
            cell = np.where(is_present, sigmoid(forget) * cell + sigmoid(admit) * np.tanh(candidate), cell)
            hidden = np.where(is_present, sigmoid(emit) * np.tanh(cell), hidden)
            outputs[..., time, :, direction, :] = hidden * is_present
    return outputs


def _gradients(of_outputs: np.ndarray, inputs: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Those of the inputs, by a tiny imaginary step. One serves all sequences and directions, which are independent."""
    nudges = np.eye(_STEPS * _GATES).reshape(_STEPS, _GATES, _STEPS, 1, 1, _GATES) * (1j * _IMAGINARY_STEP)
    slopes = _outputs(inputs + nudges, *others).imag / _IMAGINARY_STEP
    return np.einsum("tgusdh,usdh->tsdg", slopes, of_outputs)


def both_passes(device: Device, routers: Sequence[Router]) -> float:
    trial, found = Trial(device), list[Node]()
    graph, rows = trial.graph, int(_PRESENT.sum())
    inputs, of_outputs = (trial.normal(_STEPS, _BATCH, 2, size) for size in (_GATES, _SIZE))
    given = trial.normal(2, _GATES, _SIZE) / 4, trial.normal(2, _GATES), trial.normal(2, 2, _BATCH, _SIZE)
    weights, biases, states = ([*map(trial.given, each)] for each in given)

    def storage(node: Node) -> Storage:
        return graph.place(node).storage

    starts = storage(trial.given(np.cumsum([0, 0, *_PRESENT.sum(1), 0]), int64))
    steps = sequences.Steps(_STEPS, _STEPS, 0, starts)
    packed_inputs, packed_gradients = (storage(trial.given(each[_PRESENT])) for each in (inputs, of_outputs))
    forward = Pass(cells.LSTM, float32, 2, _BATCH, _SIZE, 0)
    for router in routers:
        outputs, of_inputs = trial.blank(rows, 2, _SIZE), trial.blank(rows, 2, _GATES)
        kept, previous = (storage(trial.blank(rows, 2, parts, _SIZE)) for parts in (cells.LSTM.kept, 1))
        for work, own_states, arrays in (
            (forward, states, ForwardRows(packed_inputs, storage(outputs), kept, previous)),
            (forward._replace(is_backward=True), [None] * 2, BackwardRows(packed_gradients, kept, storage(of_inputs))),
        ):
            route = router(work, graph.capabilities)
            started = sequences.start(work, route, [weights], own_states, biases)
            sequences.add_steps(
                graph, work, route, [weights], started, arrays, steps, lambda: (graph.capabilities, "highest")
            )
        found += outputs, of_inputs
    exact = [_outputs(inputs, *given)[_PRESENT], _gradients(of_outputs, inputs, *given)[_PRESENT]]
    return compare(trial.run(*found), exact * len(routers))

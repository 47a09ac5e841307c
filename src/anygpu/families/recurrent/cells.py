"""One step of an LSTM, a GRU and a plain RNN, and their gradients, element by element.

Each takes its gates apart, with the products and the biases already in them. A step also gives what its gradients need.
The formulas are written in terms, so that they serve a graph's nodes and a kernel's values alike.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from anygpu.compiler.graph import EXPENSIVE
from anygpu.families.elementwise import special
from anygpu.lang.values import Value, where


class Term(ABC):
    """Numbers with arithmetic."""

    @abstractmethod
    def map(self, function: Callable[..., Value], *others: Self, cost: int = 1) -> Self:
        """Applies a function of a kernel's values, element by element."""

    def __add__(self, other: Self) -> Self:
        return self.map(operator.add, other)

    def __sub__(self, other: Self) -> Self:
        return self.map(operator.sub, other)

    def __mul__(self, other: Self) -> Self:
        return self.map(operator.mul, other)

    def sigmoid(self) -> Self:
        return self.map(special.sigmoid, cost=EXPENSIVE)

    def tanh(self) -> Self:
        return self.map(special.tanh, cost=EXPENSIVE)


class Cell(NamedTuple):
    #: From the input's gates, the hidden state's gates and the last of the states, to the new states and the terms
    #: that are saved.
    step: Callable[[Sequence[Any], Sequence[Any], Any], tuple[list[Any], list[Any]]]
    #: From the new states' gradients and the terms that were kept, to the gradients of the three arguments of `step`.
    #: The last is None if the step did not use that state.
    gradients: Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any], Any]]
    #: How many there are of each.
    gates: int
    states: int
    saved: int
    #: Whether the input's gates and the hidden state's are only added, and so have one gradient.
    adds_gates: bool = True

    @property
    def kept(self) -> int:
        """How many terms `gradients` takes: those that were saved, and then the old states but the hidden one."""
        return self.saved + self.states - 1


def _through_sigmoid(gradient: Value, result: Value) -> Value:
    return gradient * result * (1 - result)


def _through_tanh(gradient: Value, result: Value) -> Value:
    return gradient * (1 - result * result)


def _times_complement(gradient: Value, share: Value) -> Value:
    return gradient * (1 - share)


def _lstm[T: Term](inputs: Sequence[T], hiddens: Sequence[T], cell: T) -> tuple[list[T], list[T]]:
    admit, forget, candidate, emit = map(operator.add, inputs, hiddens)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    return [emit * new_cell.tanh(), new_cell], [admit, forget, candidate, emit]


def lstm_gradients[T: Term](
    of_hidden: T, of_new_cell: T, cell: T, new_cell: T, saved: Sequence[T]
) -> tuple[list[T], T]:
    """Those of the gates, and of the old cell."""
    admit, forget, candidate, emit = saved
    squashed = new_cell.tanh()
    total = (of_hidden * emit).map(_through_tanh, squashed) + of_new_cell
    of_gates = [
        (total * candidate).map(_through_sigmoid, admit),
        (total * cell).map(_through_sigmoid, forget),
        (total * admit).map(_through_tanh, candidate),
        (of_hidden * squashed).map(_through_sigmoid, emit),
    ]
    return of_gates, total * forget


def _lstm_gradients[T: Term](of_states: Sequence[T], kept: Sequence[T]) -> tuple[list[T], list[T], T]:
    admit, forget, candidate, _, cell = kept
    of_gates, of_cell = lstm_gradients(of_states[0], of_states[1], cell, forget * cell + admit * candidate, kept[:4])
    return of_gates, of_gates, of_cell


def _gru[T: Term](inputs: Sequence[T], hiddens: Sequence[T], hidden: T) -> tuple[list[T], list[T]]:
    reset, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset * hiddens[2]).tanh()
    lead = hidden - candidate
    return [candidate + update * lead], [reset, update, candidate, lead, hiddens[2]]


def _gru_gradients[T: Term](of_states: Sequence[T], kept: Sequence[T]) -> tuple[list[T], list[T], T]:
    (gradient,), (reset, update, candidate, lead, recalled) = of_states, kept
    of_candidate = gradient.map(_times_complement, update).map(_through_tanh, candidate)
    shared = [(of_candidate * recalled).map(_through_sigmoid, reset), (gradient * lead).map(_through_sigmoid, update)]
    return [*shared, of_candidate], [*shared, of_candidate * reset], gradient * update


def _plain(activation: Callable[[Value], Value], through: Callable[[Value, Value], Value]) -> Cell:
    def step(inputs: Sequence[Term], hiddens: Sequence[Term], _: Term) -> tuple[list[Term], list[Term]]:
        hidden = (inputs[0] + hiddens[0]).map(activation)
        return [hidden], [hidden]

    def gradients(of_states: Sequence[Term], kept: Sequence[Term]) -> tuple[list[Term], list[Term], None]:
        of_gates = [of_states[0].map(through, kept[0])]
        return of_gates, of_gates, None

    return Cell(step, gradients, gates=1, states=1, saved=1)


LSTM = Cell(_lstm, _lstm_gradients, gates=4, states=2, saved=4)
GRU = Cell(_gru, _gru_gradients, gates=3, states=1, saved=5, adds_gates=False)
TANH = _plain(special.tanh, _through_tanh)
RELU = _plain(lambda x: where(x < 0, 0, x), lambda gradient, result: where(result <= 0, 0, gradient))

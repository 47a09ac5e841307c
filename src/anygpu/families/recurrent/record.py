"""The known answers of the cells, and of the kernel that takes a layer through time."""

from functools import partial

import numpy as np

from anygpu.families.family import Family
from anygpu.families.recurrent import build, cells, settings
from anygpu.families.recurrent.known_answer import both_passes, sigmoid
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.runtime.device import Device

_BATCH, _SIZE = 37, 43


def _steps(device: Device) -> float:
    """The new states of each cell, with a bias on the hidden state's gates."""
    trial, found = Trial(device), []
    inputs, hiddens = trial.normal(2, 4, _BATCH, _SIZE)
    state, bias = trial.normal(_BATCH, _SIZE), trial.normal(4, _SIZE)
    for cell in (cells.LSTM, cells.GRU):
        first, second, addend = (trial.given(np.hstack([*each[: cell.gates]])) for each in (inputs, hiddens, bias))
        found += build.step(cell, first, second, trial.given(state), None, addend)[: cell.states]
    hiddens = hiddens + bias[:, None]
    gates = sigmoid(inputs + hiddens)
    new_cell = gates[1] * state + gates[0] * np.tanh(inputs[2] + hiddens[2])
    new_hidden = (1 - gates[1]) * np.tanh(inputs[2] + gates[0] * hiddens[2]) + gates[1] * state
    return compare(trial.run(*found), [gates[3] * np.tanh(new_cell), new_cell, new_hidden])


_ROUTERS = settings.in_one_launch, settings.step_by_step, settings.after_products
_LAYERS = {"recurrent layers": KnownAnswer(partial(both_passes, routers=_ROUTERS))}

RECURRENT = Family(
    "recurrent",
    lambda capabilities: {"recurrent cells": KnownAnswer(_steps), **_LAYERS},
    # The cells alone are generated loops.
    first_use=lambda capabilities, call: _LAYERS,
)

"""Causal attention and its gradients on random operands, compared with float64."""

from __future__ import annotations

import math

import numpy as np

from anygpu.families.attention import build
from anygpu.families.attention.settings import LEAST_SPLIT_WORK
from anygpu.families.trial import ROUNDING, Trial
from anygpu.lang.dtypes import DType
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import Fault

#: Ragged, and longer than any pipeline.
_LENGTH, _EMULATED_LENGTH = 403, 53
#: Norm-wise, in roundings of the dtype.
_TOLERANCE = 16


def _exact(operands: list[np.ndarray], scale: float) -> list[np.ndarray]:
    query, key, value, upstream = operands
    weights = np.tril(np.exp(query @ key.T * scale))
    weights /= weights.sum(1, keepdims=True)
    output = weights @ value
    changes = scale * weights * (upstream @ value.T - (upstream * output).sum(1, keepdims=True))
    return [output, changes @ key, changes.T @ query, weights.T @ upstream]


def attend(device: Device, dtype: DType, key_size: int, value_size: int, *, in_pieces: bool) -> float:
    """The batch repeats one head; `in_pieces` often enough for float32 to reach the matrix units."""
    trial, capabilities, scale = Trial(device), device.capabilities, 1 / math.sqrt(key_size)
    length = _EMULATED_LENGTH if capabilities.emulated else _LENGTH
    batch = 1 + LEAST_SPLIT_WORK // (length * length * key_size) if in_pieces and not capabilities.emulated else 2
    given = [trial.normal(length, size, dtype=dtype) for size in (key_size, key_size, value_size, value_size)]
    expected = _exact(given, scale)
    query, key, value, upstream = (trial.given(np.tile(each, (batch, 1, 1, 1)), dtype) for each in given)
    blank, *blanks = (trial.blank(batch, 1, *exact.shape, dtype=dtype) for exact in expected)
    options = build.Options(mask=None, seed=None, dropout=0, is_causal=True, scale=scale)
    output, softmax = build.attend(query, key, value, options, blank, capabilities)
    gradients = build.gradients(upstream, (query, key, value), output, softmax, options, blanks, capabilities)
    pairs = zip(trial.run(output, *(trial.graph.cast(each, dtype) for each in gradients)), expected, strict=True)
    error = np.max([np.linalg.norm(actual - exact, axis=(2, 3)) / np.linalg.norm(exact) for actual, exact in pairs])
    if not error <= _TOLERANCE * ROUNDING[dtype]:
        raise Fault("computed a known answer wrongly")
    return float(error)

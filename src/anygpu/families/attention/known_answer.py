"""Attention and its gradients on random operands, compared with float64; with functions; and a mask's map of blocks."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anygpu.compiler.expressions import Apply, Position, cast
from anygpu.compiler.graph import Node
from anygpu.families.attention import build, masks, space
from anygpu.families.attention.functions import Function, Functions, Pair, safe_entry
from anygpu.families.attention.settings import LEAST_SPLIT_WORK
from anygpu.families.trial import ROUNDING, Trial, compare
from anygpu.lang.dtypes import DType, bool_, float32, int32
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import Fault

#: Ragged, and longer than any pipeline: a length that `settings.is_long` takes for short, and one that is long.
_LENGTHS, _EMULATED_LENGTHS = (403, 659), (53, 101)
#: Norm-wise, in roundings of the dtype.
_TOLERANCE = 16
_WRONG = "computed a known answer wrongly"


def _exact(
    given: Sequence[np.ndarray], scores: np.ndarray, scale: float, slopes: np.ndarray | float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each row's softmax; and the output and the gradients. `slopes` are those of the scaled scores by Q Kᵀ."""
    query, key, value, upstream = given
    peaks = scores.max(1, keepdims=True)
    weights = np.exp((scores - peaks) * scale)
    weights /= (totals := weights.sum(1, keepdims=True))
    output = weights @ value
    changes = slopes * weights * (upstream @ value.T - (upstream * output).sum(1, keepdims=True))
    return np.hstack([peaks, np.log2(totals)]), [output, changes @ key, changes.T @ query, weights.T @ upstream]


class KnownAttention:
    """A batch that repeats one head. Its passes can be built on any schedules, each in a graph of its own."""

    def __init__(self, device: Device, dtype: DType, batch: int, length: int, sizes: Sequence[int], is_causal: bool):
        self._device, self._dtype, self._batch = device, dtype, batch
        self._options = build.Options(None, None, 0, is_causal, scale := 1 / math.sqrt(sizes[0]))
        trial = Trial(device)
        self._given = [trial.normal(length, size, dtype=dtype) for size in (sizes[0], *sizes, sizes[1])]
        query, key = self._given[:2]
        scores = np.where(np.tri(length, dtype=bool) | (not is_causal), query @ key.T, -np.inf)
        self._softmax, self._exact = _exact(self._given, scores, scale, scale)

    def compile(
        self, *, forward: bool, backward: bool, tune: build.Tune = space.tuned
    ) -> tuple[Callable[[], None], Callable[[], float]]:
        """What launches the passes; and what then gives their error, or raises Fault."""
        trial, dtype, capabilities = Trial(self._device), self._dtype, self._device.capabilities

        def repeated(numbers: np.ndarray, dtype: DType = dtype) -> Node:
            return trial.given(np.tile(numbers.astype(np.float32), (self._batch, 1, 1, 1)), dtype)

        query, key, value, upstream = map(repeated, self._given)
        expected = self._exact[not forward : 4 if backward else 1]
        blanks = [trial.blank(self._batch, 1, *exact.shape, dtype=dtype) for exact in expected]
        if forward:
            output, softmax = build.attend(query, key, value, self._options, blanks.pop(0), capabilities, tune)
        else:
            output, softmax = repeated(self._exact[0]), repeated(self._softmax, dtype.computed_as)
        results = [output] * forward
        if backward:
            given = upstream, (query, key, value), output, softmax, self._options, blanks, capabilities, tune
            results += [trial.graph.cast(each, dtype) for each in build.gradients(*given)]

        def error() -> float:
            pairs = zip(map(trial.read, results), expected, strict=True)
            worst = np.max(
                [np.linalg.norm(found - exact, axis=(2, 3)) / np.linalg.norm(exact) for found, exact in pairs]
            )
            if not worst <= _TOLERANCE * ROUNDING[dtype]:
                raise Fault(_WRONG)
            return float(worst)

        return trial.compile(*results), error


def attend(
    device: Device, dtype: DType, key_size: int, value_size: int, *, in_pieces: bool, is_long: bool = False
) -> float:
    """Causal. `in_pieces` repeats the head often enough for float32 to reach the matrix units."""
    emulated = device.capabilities.emulated
    length = (_EMULATED_LENGTHS if emulated else _LENGTHS)[is_long]
    batch = 1 + LEAST_SPLIT_WORK // (length * length * key_size) if in_pieces and not emulated else 2
    known = KnownAttention(device, dtype, batch, length, (key_size, value_size), is_causal=True)
    launch, error = known.compile(forward=True, backward=True)
    launch()
    return error()


def with_functions(device: Device) -> float:
    """Scores times a factor that their distance looks up, under causality within listed blocks of an odd size."""
    trial, length, size, block, scale = Trial(device), 150, 16, 40, 0.25
    given, factors = [trial.normal(length, size) for _ in range(4)], trial.normal(length)
    down, across = np.indices((length, length))
    rows = np.arange(-(-length // block), dtype=np.int32).reshape(1, 1, -1)
    # The block on the diagonal is partial, and the one before it is full.
    lists = np.ones_like(rows), rows[..., None], np.minimum(rows, 1), rows[..., None] - 1
    is_seen = (across <= down) & (down // block - across // block <= 1)
    slopes = scale * factors[down - across]
    _, exact = _exact(given, np.where(is_seen, given[0] @ given[1].T * slopes, -np.inf), 1, slopes)

    pair = Pair((1, 1, length, length))
    positions = [cast(Position(entry), int32) for entry in pair.index[2:]]
    distance, is_valid = safe_entry(Apply(operator.sub, int32, *positions), length)
    factor = trial.given(factors.astype(np.float32)).at([distance])
    score = Function(Apply(operator.mul, float32, pair.score, factor), factor, is_valid)
    blocks = masks.BlockLists((block, block), rows.size, tuple(trial.given(each.copy(), int32) for each in lists))
    functions = Functions(pair, score, Function(Apply(operator.ge, bool_, *positions)), blocks)
    options = build.Options(None, None, 0, False, scale, functions)
    query, key, value, upstream = (trial.given(each.astype(np.float32).reshape(1, 1, length, size)) for each in given)
    like, *blanks = (trial.blank(1, 1, length, size) for _ in given)
    # The matrix units have proofs of their own, and no part in the functions.
    capabilities = replace(device.capabilities, instructions=frozenset())
    output, softmax = build.attend(query, key, value, options, like, capabilities)
    gradients = build.gradients(upstream, (query, key, value), output, softmax, options, blanks, capabilities)
    return compare((each[0, 0] for each in trial.run(output, *gradients)), exact)


def visits(device: Device) -> None:
    """Causality within a window, with one hole."""
    trial, (queries, keys), cell = Trial(device), (300, 333), masks.CELL
    causal = np.tri(queries, keys, dtype=bool)
    seen = causal & ~np.tri(queries, keys, -170, dtype=bool)
    seen[200, 130] = False
    states = masks.block_map(trial.given(seen.reshape(1, 1, queries, keys), bool_))
    sides = masks.Side(queries, cell), masks.Side(keys, cell)
    by_query, by_key = trial.run(
        masks.visit_lists(states, *sides, keys, by_key=False),
        masks.visit_lists(states, *sides[::-1], keys, by_key=True),
    )
    exact = np.zeros(states.shape[2:], int)
    for down, across in itertools.product(*map(range, exact.shape)):
        part, triangle = (each[down * cell :, across * cell :][:cell, :cell] for each in (seen, causal))
        irregular = (part != triangle).any()
        exact[down, across] = masks.SHOWS * part.any() | masks.ALTERS * (not part.all()) | masks.IRREGULAR * irregular
    for lines, table in (by_query, exact), (by_key, exact.T):
        for line, row in zip(lines[0, 0], table, strict=True):
            wanted = [step * cell | state for step, state in enumerate(row) if state & masks.SHOWS]
            if list(line[: 1 + len(wanted)]) != [len(wanted), *wanted]:
                raise Fault(_WRONG)

"""The known answers of grouped products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from anygpu.families.family import Answers, Family
from anygpu.families.grouped.build import add_grouped_product
from anygpu.families.grouped.few_rows import FewRowsSchedule
from anygpu.families.grouped.kernel import grouped_depth_matmul
from anygpu.families.matmul.record import fast_paths
from anygpu.families.matmul.schedules.few_vectors import FewVectorsSchedule
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float32, int32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import THIN_PRODUCTS

_COLUMNS, _DEPTH = 264, 312


def _ends(length: int) -> np.ndarray:
    """With empty groups, and a remainder."""
    return np.array([0, 1, 1, 2 * length // 3, length - 1])


def _of_rows(device: Device, dtype: DType, rows: int) -> float:
    """With the matrices lying as in a layer, and as in the gradient of its input."""
    trial, ends = Trial(device), _ends(rows)
    x, weights = trial.normal(rows, _DEPTH, dtype=dtype), trial.normal(len(ends), _DEPTH, _COLUMNS, dtype=dtype)
    results = [trial.blank(rows, _COLUMNS, dtype=dtype) for _ in range(2)]
    for way, result in zip((weights, weights.swapaxes(1, 2).copy().swapaxes(1, 2)), results, strict=True):
        operands = trial.given(x, dtype), trial.given(way, dtype), trial.given(ends, int32)
        add_grouped_product(*operands, result, device.capabilities)
    pairs = zip(np.split(x, ends), [*weights, 0 * weights[0]], strict=True)
    return compare(trial.run(*results), [np.concatenate([part @ matrix for part, matrix in pairs])] * 2, dtype)


def _of_depth(device: Device, dtype: DType) -> float:
    """As in the gradient of a layer's weights."""
    trial, ends = Trial(device), _ends(_DEPTH)
    a, b = (trial.normal(_DEPTH, lines, dtype=dtype) for lines in (72, _COLUMNS))
    result = trial.blank(len(ends), 72, _COLUMNS, dtype=dtype)
    operands = trial.given(a.T, dtype), trial.given(b, dtype), trial.given(ends, int32)
    add_grouped_product(*operands, result, device.capabilities)
    exact = np.stack([left.T @ right for left, right in zip(np.split(a, ends), np.split(b, ends), strict=True)])[:-1]
    return compare(trial.run(result), [exact], dtype)


_KINDS: dict[str, Callable[..., float]] = {
    "rows": partial(_of_rows, rows=301),
    "a few rows": partial(_of_rows, rows=9),
    "the depth": _of_depth,
}


def _answer(kind: str, dtype: DType, capabilities: Capabilities) -> dict[str, KnownAnswer]:
    paths = (THIN_PRODUCTS,) * (kind == "a few rows" and capabilities.parallel_groups) + fast_paths(capabilities, dtype)
    return {f"{dtype} products in groups of {kind}": KnownAnswer(partial(_KINDS[kind], dtype=dtype), paths)}


def _known_answers(capabilities: Capabilities) -> Answers:
    """Each kind in the dtype that experts usually have. Other dtypes are proven at their first use."""
    cases = [("rows", float32), *((kind, bfloat16) for kind in _KINDS)]
    return {name: answer for case in cases for name, answer in _answer(*case, capabilities).items()}


def _first_use(capabilities: Capabilities, call: KernelCall) -> Answers:
    has_few_rows = isinstance(call.arguments[0], FewRowsSchedule | FewVectorsSchedule)
    kind = "the depth" if call.function is grouped_depth_matmul else "a few rows" if has_few_rows else "rows"
    return _answer(kind, call.arguments[2].pointer.dtype, capabilities)


GROUPED = Family("grouped", _known_answers, _first_use)

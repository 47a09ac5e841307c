"""The known answer of CTC."""

import numpy as np

from anygpu.families.ctc.build import sum_paths, through_memory
from anygpu.families.family import Family
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import int64
from anygpu.runtime.device import Device

_STEPS, _STATES = 29, 21


def _exact(emissions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    may_skip = np.r_[False, False, labels[2:] != labels[:-2]]
    moves = np.eye(_STATES) + np.eye(_STATES, k=1) + np.eye(_STATES, k=2) * may_skip
    paths = [np.exp(emissions[0]) * (np.arange(_STATES) < 2)]
    for step in emissions[1:]:
        paths.append(paths[-1] @ moves * np.exp(step))
    with np.errstate(divide="ignore"):
        return np.log([paths])


def _alignments(device: Device) -> float:
    trial = Trial(device)
    emissions, labels = trial.normal(1, _STEPS, _STATES), np.zeros((1, _STATES), int)
    labels[0, 1::2] = trial.random.integers(1, 4, _STATES // 2)
    given = trial.given(emissions), trial.given(labels, int64), trial.given(np.array([[_STEPS, _STATES, 0]]), int64)
    sums = [trial.blank(*emissions.shape) for _ in range(3)]
    sum_paths(*given, sums[:2], (False, True))
    through_memory(*given, sums[2], backwards=False)
    forward, backward = _exact(emissions[0], labels[0]), np.flip(_exact(np.flip(emissions[0]), labels[0, ::-1]))
    return compare(trial.run(*sums), [forward, backward, forward])


CTC = Family("ctc", lambda capabilities: {"CTC": KnownAnswer(_alignments)})

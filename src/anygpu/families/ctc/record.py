"""The known answer of CTC."""

import numpy as np

from anygpu.families.ctc.build import sum_paths
from anygpu.families.family import Family
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import int32
from anygpu.runtime.device import Device

_STEPS, _STATES = 29, 21


def _alignments(device: Device) -> float:
    trial = Trial(device)
    emissions, labels = trial.normal(1, _STEPS, _STATES), np.zeros((1, _STATES), int)
    labels[0, 1::2] = trial.random.integers(1, 4, _STATES // 2)
    may_skip = np.r_[False, False, labels[0, 2:] != labels[0, :-2]]
    moves = np.eye(_STATES) + np.eye(_STATES, k=1) + np.eye(_STATES, k=2) * may_skip
    paths = [np.exp(emissions[0, 0]) * (np.arange(_STATES) < 2)]
    for step in emissions[0, 1:]:
        paths.append(paths[-1] @ moves * np.exp(step))
    sums, lengths = trial.blank(*emissions.shape), trial.given(np.array([[_STEPS, _STATES]]), int32)
    sum_paths(trial.given(emissions), trial.given(labels, int32), lengths, sums, backwards=False)
    with np.errstate(divide="ignore"):
        return compare(trial.run(sums), [np.log([paths])])


CTC = Family("ctc", lambda capabilities: {"CTC": KnownAnswer(_alignments)})

"""The known answer of running totals."""

import numpy as np

from anygpu.compiler.combines import SUM
from anygpu.families.family import Family
from anygpu.families.scan.build import scan
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import int64
from anygpu.runtime.device import Device


def _totals(device: Device) -> float:
    trial = Trial(device)
    rows, long = np.abs(trial.normal(7, 1031)), trial.random.integers(100, size=300_007)
    actual = trial.run(scan(SUM, trial.given(rows), 1), scan(SUM, trial.given(long, int64), 0))
    return compare(actual, [rows.cumsum(1), long.cumsum()])


SCAN = Family("scan", lambda capabilities: {"scans": KnownAnswer(_totals)})

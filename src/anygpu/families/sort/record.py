"""The known answer of sorting."""

from anygpu.families.family import Family
from anygpu.families.sort.build import order
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import uint32
from anygpu.runtime.device import Device


def _orders(device: Device) -> float:
    """Sorts short rows with many equal keys, and one row that takes several merges."""
    trial = Trial(device)
    keys = trial.random.integers(99, size=(5, 301)), trial.random.integers(1 << 32, size=(1, 70_001))
    actual = trial.run(*(order(trial.given(each, uint32)) for each in keys))
    return compare(actual, [each.argsort(kind="stable") for each in keys])


SORT = Family("sort", lambda capabilities: {"sorting": KnownAnswer(_orders)})

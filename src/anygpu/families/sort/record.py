"""The known answer of sorting."""

from anygpu.families.family import Answers, Family
from anygpu.families.sort import radix
from anygpu.families.sort.build import by_bytes, by_merges, entries_of, places_of
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import uint32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import LOCAL_ATOMICS


def _orders(device: Device) -> float:
    """Sorts short rows with many equal keys, and one row that takes several merges."""
    trial = Trial(device)
    keys = trial.random.integers(99, size=(5, 301)), trial.random.integers(1 << 32, size=(1, 70_001))
    actual = trial.run(*(places_of(by_merges(entries_of(trial.given(each, uint32)))) for each in keys))
    return compare(actual, [each.argsort(kind="stable") for each in keys])


def _orders_by_bytes(device: Device) -> float | None:
    """Sorts rows of ten tiles or more, with many equal keys, in two passes."""
    if LOCAL_ATOMICS in device.capabilities.turned_off:
        return None
    trial = Trial(device)
    keys = trial.random.integers(1 << 16, size=(2, 35_001))
    actual = trial.run(places_of(by_bytes(entries_of(trial.given(keys, uint32)), (0, 8))))
    return compare(actual, [keys.argsort(kind="stable")])


_BY_MERGES = {"sorting": KnownAnswer(_orders)}
_BY_BYTES = {"radix sort": KnownAnswer(_orders_by_bytes, (LOCAL_ATOMICS,))}


def _answers(capabilities: Capabilities) -> Answers:
    return _BY_MERGES | _BY_BYTES if capabilities.parallel_groups else _BY_MERGES


def _before(capabilities: Capabilities, call: KernelCall) -> Answers:
    return _BY_BYTES if call.function in (radix.count_bytes, radix.distribute) else _BY_MERGES


SORT = Family("sort", _answers, _before)

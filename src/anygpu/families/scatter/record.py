"""The known answer of writes through an index."""

import numpy as np

from anygpu.compiler.combines import SUM
from anygpu.families.family import Answers, Family
from anygpu.families.scatter.fixed_point import WINDOW, sum_in_fixed_point
from anygpu.families.scatter.lines import combine_lines, sum_into_slots
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int16, int32
from anygpu.runtime.device import Device
from anygpu.runtime.findings import LOCAL_ATOMICS

_LINES, _LENGTH, _ENTRIES = 23, 132, 301


def _totals(device: Device) -> float:
    """Adds many lines into few, as an embedding's gradient does."""
    trial = Trial(device)
    exact, values = trial.normal(_LINES, _LENGTH), trial.normal(1, _ENTRIES, _LENGTH)
    rows, target = trial.random.integers(_LINES, size=(1, _ENTRIES)), trial.given(exact)
    graph, offsets = trial.graph, trial.given(rows * _LENGTH, int32)
    combine_lines(graph.place(target).storage, [(_LENGTH, 1)], offsets, trial.given(values), SUM, spacing=_LENGTH)
    np.add.at(exact, rows[0], values[0])
    return compare(trial.run(target), [exact])


def _totals_in_fixed_point(device: Device) -> float | None:
    """Adds elements of many sizes into two windows of each line, half of them into the same slot."""
    if LOCAL_ATOMICS in device.capabilities.turned_off:
        return None
    trial, shape = Trial(device), (3, WINDOW + _LENGTH)
    exact, values = trial.normal(*shape), trial.normal(*shape) * 2.0 ** trial.random.integers(-30, 3, shape)
    slots, target = (
        trial.random.integers(shape[1], size=shape) * trial.random.integers(2, size=shape),
        trial.given(exact),
    )
    sum_into_slots(trial.graph.place(target), shape, trial.given(slots, int16), trial.given(values))
    np.add.at(exact, (np.arange(shape[0])[:, None], slots), values)
    return compare(trial.run(target), [exact])


_IN_ORDER = {"scatters": KnownAnswer(_totals)}
_IN_FIXED_POINT = {"scatters in fixed point": KnownAnswer(_totals_in_fixed_point, (LOCAL_ATOMICS,))}


def _answers(capabilities: Capabilities) -> Answers:
    return _IN_ORDER | _IN_FIXED_POINT if capabilities.parallel_groups else _IN_ORDER


SCATTER = Family(
    "scatter",
    _answers,
    first_use=lambda capabilities, call: _IN_FIXED_POINT if call.function is sum_in_fixed_point else _IN_ORDER,
)

"""The known answer of writes through an index."""

import numpy as np

from anygpu.compiler.combines import SUM
from anygpu.families.family import Family
from anygpu.families.scatter.lines import combine_lines
from anygpu.families.trial import KnownAnswer, Trial, compare
from anygpu.lang.dtypes import int32
from anygpu.runtime.device import Device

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


SCATTER = Family("scatter", lambda capabilities: {"scatters": KnownAnswer(_totals)})

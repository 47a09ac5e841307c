"""How work on a device is timed: many runs between two waits, and nothing else inside the loop."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

Action = Callable[[], object]
# Student's t at 97.5%, by degrees of freedom from 1. The last serves for more.
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31)


def seconds_each(run: Action, synchronize: Action, runs: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        run()
    synchronize()
    return (time.perf_counter() - start) / runs


def settle(run: Action, synchronize: Action) -> None:
    """For anygpu's eager mode, which compiles fused kernels as late as in the fifth run. The first has been."""
    for _ in range(4):
        seconds_each(run, synchronize)


def runs_within(run: Action, synchronize: Action, seconds: float) -> int:
    """How many runs fill `seconds`. Finding out warms the work up."""
    runs = 1
    while (each := seconds_each(run, synchronize, runs)) * runs < seconds / 8:
        runs *= 4
    return math.ceil(seconds / each)


def spread(rounds: Sequence[float]) -> float:
    """The share by which a round may differ from the middle, at 95%. Few rounds widen it, as they should."""
    return _STUDENT[min(len(rounds) - 2, len(_STUDENT) - 1)] * statistics.stdev(map(math.log, rounds))

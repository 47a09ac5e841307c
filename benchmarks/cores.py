"""Keeps the timed thread off a slow core, whose speed would otherwise be that of every row that the host bounds.

A core is slow while its other hardware thread works, perhaps for another virtual machine, or if it is of a frugal kind.
The system's scheduler sees no reason to leave it.
"""

from __future__ import annotations

import os
import sys
import time

import psutil

_MOST_TRIED = 16
#: A move costs the caches, so a smaller gain does not count.
_WORTH_A_MOVE = 1.1


def _yardstick_seconds(core: int) -> float:
    os.sched_setaffinity(0, {core})
    start = time.perf_counter()
    sum(range(20_000))
    return time.perf_counter() - start


def move_to_fastest() -> None:
    """Leaves the calling thread on the core that runs Python fastest now, and free to move on."""
    if sys.platform != "linux":
        return
    allowed, present = os.sched_getaffinity(0), psutil.Process().cpu_num()
    nearest = sorted(allowed, key=lambda core: abs(core - present))[:_MOST_TRIED]
    try:
        seconds = {core: _yardstick_seconds(core) * (1 if core == present else _WORTH_A_MOVE) for core in nearest}
        os.sched_setaffinity(0, {min(seconds, key=seconds.__getitem__)})
    finally:
        os.sched_setaffinity(0, allowed)

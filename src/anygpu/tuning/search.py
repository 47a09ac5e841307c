"""The search for schedules that are right, and clearly faster than the defaults."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.runtime.examiner import Examiner, Fault, Hang, Unable
from anygpu.tuning.results import DEFAULT, Result, Table

#: Less than this is within the noise of timing.
CLEARLY_FASTER = 1.05
_NOT_SLOWER = 0.98
PATIENCE_SECONDS = 45


class Tunable(NamedTuple):
    """What the search needs of a family."""

    table: Table
    classes: tuple[str, ...]
    #: Two problems of a shape class.
    examples: Callable[[str, Capabilities], Sequence[Any]]
    #: In the child, from the device, a `dtype`, a `candidate` and an `example`: its speed over the default's. A result
    #: above 1 has been checked against a known answer.
    race: Callable[..., float]
    #: The dtype whose schedules serve the given one on a device.
    served_as: Callable[[DType, Capabilities], DType] = lambda dtype, capabilities: dtype
    #: Whether a candidate is meant for a shape class. Both go by their names.
    serves: Callable[[str, str], bool] = lambda candidate, shape_class: True


class Event(NamedTuple):
    """A candidate was tried on a shape class."""

    dtype: DType
    shape_class: str
    candidate: str
    #: What went wrong, as a sentence.
    trouble: str | None


class _OutOfTime(Exception):
    pass


class _Search:
    """For one dtype. Each candidate meets all its shape classes before the next does, since they share its program."""

    def __init__(
        self, tunable: Tunable, dtype: DType, capabilities: Capabilities, classes: Sequence[str], deadline: float
    ) -> None:
        self._tunable = tunable
        self._dtype, self._capabilities, self._deadline = dtype, capabilities, deadline
        self.examiner = Examiner(capabilities)
        self._classes = list(classes)
        self._incumbents = tunable.table.in_force(dtype, capabilities)
        self._speedups: dict[str, dict[str, float]] = {name: {} for name in classes}
        self._dropped: set[str] = set()

    def candidates(self) -> list[str]:
        """Earlier winners come first, so that a short search does not lose them."""
        winners = [result.schedule for result in self._incumbents.values() if result.schedule != DEFAULT]
        return list(dict.fromkeys([*winners, *self._tunable.table.candidates(self._dtype, self._capabilities)]))

    def attempt(self, candidate: str, report: Callable[[Event], None]) -> None:
        for name in [each for each in self._classes if self._tunable.serves(candidate, each)]:
            trouble = None
            try:
                self._speedups[name][candidate] = self._speedup(candidate, name)
            except Unable as error:
                self._classes.remove(name)
                trouble = f"Skipped {self._dtype} {name}: {error}"
            except Fault as fault:
                # Its wins in other classes no longer count either.
                self._dropped.add(candidate)
                report(Event(self._dtype, name, candidate, f"Dropped {candidate}: it {fault}"))
                return
            report(Event(self._dtype, name, candidate, trouble))

    def _speedup(self, candidate: str, shape_class: str) -> float:
        first, second = self._tunable.examples(shape_class, self._capabilities)
        if (screened := self._race(candidate, first)) < CLEARLY_FASTER:
            return screened
        if (other := self._race(candidate, second)) < _NOT_SLOWER:
            return other
        # The first time was picked out for being good, so it may have been luck.
        return math.sqrt(other * self._race(candidate, first))

    def _race(self, candidate: str, example: Any) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise _OutOfTime
        try:
            question = partial(self._tunable.race, dtype=self._dtype, candidate=candidate, example=example)
            return self.examiner.ask(question, min(left, PATIENCE_SECONDS))
        except Hang:
            if left < PATIENCE_SECONDS:
                raise _OutOfTime from None
            raise

    def findings(self) -> dict[str, Result]:
        """For the classes whose earlier winner, if they have one, has been met again."""
        found = {}
        for name, speedups in self._speedups.items():
            incumbent = self._incumbents.get(name, Result(DEFAULT, 1)).schedule
            if incumbent in self._dropped or (speedups and incumbent in (DEFAULT, *speedups)):
                sound = (Result(each, round(speedups[each], 3)) for each in speedups if each not in self._dropped)
                winners = [result for result in sound if result.speedup >= CLEARLY_FASTER]
                found[name] = max(winners, key=lambda result: result.speedup, default=Result(DEFAULT, 1))
        return found


def search(
    tunable: Tunable,
    capabilities: Capabilities,
    dtypes: Sequence[DType],
    classes: Sequence[str],
    seconds: float,
    report: Callable[[Event], None],
) -> dict[DType, dict[str, Result]]:
    """Stores what it finds, even when interrupted, and returns it. The capabilities must be proven ones."""
    deadline = time.monotonic() + seconds
    found = {}
    for position, dtype in enumerate(dtypes):
        share_ends = time.monotonic() + (deadline - time.monotonic()) / (len(dtypes) - position)
        current = _Search(tunable, dtype, capabilities, classes, deadline)
        try:
            with closing(current.examiner), suppress(_OutOfTime):
                for candidate in current.candidates():
                    if time.monotonic() >= share_ends:
                        break
                    current.attempt(candidate, report)
        finally:
            found[dtype] = current.findings()
            tunable.table.save(found[dtype], dtype, capabilities)
    return found

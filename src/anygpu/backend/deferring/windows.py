"""Recognises a window of operators that has come before, and gives the fused Plans that serve it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from anygpu.backend.deferring import fusing
from anygpu.backend.deferring.fusing import Part
from anygpu.backend.deferring.queue import OFTEN, Entry, Era, Job
from anygpu.compiler.plan_cache import PlanCache
from anygpu.runtime.findings import FUSION

_REMEMBERED_SIGHTINGS = 4096
_is_held = operator.attrgetter("is_held")


class _Planned:
    __slots__ = ("is_ready", "parts")

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.is_ready = all(part.fused is None or part.fused.is_ready for part in parts)

    def prepare(self) -> None:
        self.parts = [part.prepared() for part in self.parts]
        self.is_ready = True


_planned: PlanCache[_Planned] = PlanCache()
#: By a key's hash, the era in which it came last, and how often it has come.
_sightings: dict[int, tuple[Era, int]] = {}


def _key(window: Sequence[Entry]) -> tuple[Any, ...]:
    """The operators, which of their tensors share memory and at what distance, and which results are still held."""
    steps: list[Any] = []
    pairs: list[Any] = []
    results: list[Any] = []
    for step, values in window:
        steps.append(step)
        pairs += step.without_numbers(values)
        results += values[step.results.start :: 2]
    offsets = pairs[1::2]
    seen: dict[Any, int] = {}
    firsts = [*map(seen.setdefault, pairs[::2], itertools.count())]
    return (*steps, *firsts, *map(operator.sub, offsets, map(offsets.__getitem__, firsts)), *map(_is_held, results))


def _is_due(key: tuple[Any, ...], era: Era) -> bool:
    if len(_sightings) >= _REMEMBERED_SIGHTINGS:
        _sightings.clear()
    last, count = _sightings.get(number := hash(key), (era, 0))
    _sightings[number] = era, count + 1
    return count >= OFTEN or era.soon_follows(last)


def _unpacking(head: Sequence[Entry], rest: Sequence[Entry]) -> Sequence[Job]:
    """Operators from packed weights to their product. They are fused at first sight, since memory depends on that."""
    if FUSION in head[0][0].device.capabilities.turned_off or not all(step.can_be_traced_now for step, _ in head):
        return head
    needed = {values[given.at] for step, values in rest for given in step.taken}
    # A result that is dropped from now on is still stored.
    needed.update(values[at] for step, values in head for at in step.results if values[at] and values[at].is_held)
    key = _key(head), *(values[at] in needed for step, values in head for at in step.results)
    planned = _planned.get(key) or _planned.add(key, _Planned(fusing.unpacking_parts(head, needed)))
    if not planned.is_ready:
        planned.prepare()
    return _jobs(head, planned)


def regrouped(window: Sequence[Entry], era: Era, head: int = 0) -> Sequence[Job]:
    """The jobs that do a window's work. After its `head`, they give the same bits whether they are fused or not."""
    if head:
        rest = window[head:]
        return [*_unpacking(window[:head], rest), *(regrouped(rest, era) if len(rest) > 1 else rest)]
    key = _key(window)
    planned = _planned.get(key)
    if planned is None:
        if not (_is_due(key, era) and all(step.is_ready and step.can_be_traced_now for step, _ in window)):
            return window
        if FUSION in window[0][0].device.capabilities.turned_off:
            return window
        parts = fusing.parts(window)
        # The garbage collector may have dropped a result meanwhile.
        if key != _key(window):
            return window
        planned = _planned.add(key, _Planned(parts))
    if not planned.is_ready:
        # Until then, the other windows that recur can add their kernels to the batch.
        if not _is_due((key,), era):
            return window
        planned.prepare()
    return _jobs(window, planned)


def _jobs(window: Sequence[Entry], planned: _Planned) -> list[Job]:
    jobs: list[Job] = []
    for start, stop, fused in planned.parts:
        if fused is None:
            jobs += window[start:stop]
        else:
            every_value: list[Any] = []
            for _, values in window[start:stop]:
                every_value += values
            jobs.append((fused, [*fused.pick(every_value)]))
    return jobs

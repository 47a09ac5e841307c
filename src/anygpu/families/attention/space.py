"""The schedules that the tuner tries for attention, and the use of those that it has kept.

A shape class is one pass at one head size. Its candidates lie one change away from a default.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from anygpu.families.attention import settings
from anygpu.families.attention.block import AttentionSchedule
from anygpu.families.attention.schedules.cooperative import CooperativeSchedule
from anygpu.families.attention.schedules.cpu import VectorSchedule
from anygpu.families.attention.schedules.fma import FmaSchedule
from anygpu.families.attention.schedules.matrix import MatrixSchedule
from anygpu.families.attention.schedules.sliced import SlicedSchedule
from anygpu.families.attention.settings import Schedules, Sizes
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32
from anygpu.tuning.results import Table


class ShapeClass(NamedTuple):
    #: A field of `Schedules`.
    role: str
    size: int


_PASSES = {"forward": "forward", "queries": "by_query", "keys": "by_key"}
CLASSES = {f"{name}-{size}": ShapeClass(role, size) for size in (64, 128) for name, role in _PASSES.items()}

_CHUNKS, _EITHER = (16, 32, 64, 128), (False, True)
#: For each kind of schedule, the settings that are searched, with their values in order.
_SETTINGS: dict[type, dict[str, tuple[int, ...]]] = {
    CooperativeSchedule: {
        "warps": (2, 4, 8, 16),
        "chunk": _CHUNKS,
        "repeats": (1, 2, 4),
        "holds_in_registers": _EITHER,
        "stage_rows": _CHUNKS,
        "stages": (1, 2),
    },
    MatrixSchedule: {
        "warps": (2, 4, 8),
        "chunk": _CHUNKS,
        "repeats": (1, 2),
        "holds_in_registers": _EITHER,
        "stage_rows": _CHUNKS,
        "stages": (2, 3, 4),
    },
    SlicedSchedule: {
        "teams": (1, 2, 4, 8, 16, 32),
        "chunk": _CHUNKS,
        "repeats": (1, 2, 4),
        "holds_in_registers": _EITHER,
        "sharers": (1, 2, 4, 8),
        "loads_early": _EITHER,
        "depth": (32, 64, 128),
    },
    FmaSchedule: {"group_size": (64, 128, 256)},
    VectorSchedule: {"vectors": (1, 2, 3, 4), "register_columns": (2, 4, 8), "chunk": (32, 64, 128)},
}


class Example(NamedTuple):
    shape_class: str
    heads: int
    length: int
    is_causal: bool

    @property
    def sizes(self) -> Sizes:
        size = CLASSES[self.shape_class].size
        return Sizes(self.heads, 1, 1, self.length, self.length, size, size)


class Candidate(NamedTuple):
    shape_class: str
    #: It serves only where this would.
    default: AttentionSchedule
    schedule: AttentionSchedule

    def applied(self, schedules: Schedules) -> Schedules:
        role = CLASSES[self.shape_class].role
        return schedules._replace(**{role: self.schedule}) if getattr(schedules, role) == self.default else schedules  # type: ignore[arg-type]


def examples(shape_class: str, capabilities: Capabilities) -> list[Example]:
    """Each fills the device several times over."""
    units = capabilities.compute_units
    heads, length = (max(units // 2, 4), 2048) if capabilities.is_real_gpu else (2 * units, 512)
    return [Example(shape_class, heads, length, True), Example(shape_class, 2 * heads, length // 2, False)]


def _settings(schedule: Any) -> dict[str, tuple[int, ...]]:
    return next(each for kind, each in _SETTINGS.items() if isinstance(schedule, kind))


def _neighbours(schedule: Any) -> Iterator[AttentionSchedule]:
    for setting, values in _settings(schedule).items():
        place = bisect.bisect_left(values, present := getattr(schedule, setting))
        for value in values[max(place - 1, 0) : place + 2]:
            changes = {setting: value}
            if setting == "chunk" and getattr(schedule, "stage_rows", None) == present:
                changes["stage_rows"] = value
            with suppress(ValueError):
                yield replace(schedule, **changes)


def _name(schedule: Any) -> str:
    unit = schedule.atom.name if hasattr(schedule, "atom") else "fma"
    numbers = (f"{setting}={getattr(schedule, setting):d}" for setting in _settings(schedule))
    return " ".join([unit, *["overlapping"] * schedule.overlaps, *numbers])


def _of_class(name: str, dtype: DType, capabilities: Capabilities) -> Iterator[Candidate]:
    """A problem with dropout may have another default, which comes first."""
    role, sizes = CLASSES[name].role, examples(name, capabilities)[0].sizes
    default, other = (
        getattr(settings.default(sizes._replace(is_crowded=each), dtype, capabilities), role) for each in _EITHER
    )
    for schedule in dict.fromkeys((other, *_neighbours(default), *_neighbours(other)) if default else ()):
        if schedule != default and settings.fits(schedule, role, sizes, capabilities):
            yield Candidate(name, default, schedule)


@functools.cache
def candidates(dtype: DType, capabilities: Capabilities) -> dict[str, Candidate]:
    """The classes take turns, so that a short search meets them all."""
    turns = itertools.zip_longest(*(_of_class(name, dtype, capabilities) for name in CLASSES))
    return {f"{each.shape_class} {_name(each.schedule)}": each for turn in turns for each in turn if each}


def serves(candidate: str, shape_class: str) -> bool:
    return candidate.startswith(f"{shape_class} ")


TABLE = Table("attention", (float32, float16, bfloat16), candidates)


def tuned(schedules: Schedules, sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Schedules:
    """With what the tuner has kept, for problems like those that it measured."""
    if settings.is_long(sizes, capabilities) and not sizes.is_crowded:
        for name, (_, size) in CLASSES.items():
            if size == sizes.key_size == sizes.value_size:
                candidate = TABLE.schedule_for(name, dtype, capabilities)
                schedules = candidate.applied(schedules) if candidate and candidate.shape_class == name else schedules
    return schedules

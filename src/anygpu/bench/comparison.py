"""Which results may be ranked against each other, and what a reader must know about the rest."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from anygpu.bench.figures import Entry, lost_its_pages, within_noise
from anygpu.bench.results import Result

KEYS = string.ascii_uppercase

Aspects = dict[str, Callable[[Entry], object]]
#: Where one of these differs, there is no ratio.
_CONDITIONS: Aspects = {
    "recipe": lambda entry: entry.outcome.recipe,
    "delivered precision": lambda entry: entry.outcome.delivered,
    "batch": lambda entry: entry.outcome.batch,
    # A library or an imported module can change a model under an unchanged recipe.
    "number of parameters": lambda entry: entry.outcome.work and entry.outcome.work.parameters,
}
#: Where one of these differs, the ratio comes with a flag.
_CAVEATS: Aspects = {
    "unequal hosts": lambda entry: host_text(entry.result),
    "one side compiled": lambda entry: "compiled" if entry.result.settings.compile else "eager",
    "one side tuned": lambda entry: "tuned" if entry.result.device.tuned else "default settings",
    "other precision asked for": lambda entry: entry.result.settings.precision,
    "other PyTorch": lambda entry: entry.result.versions.get("torch", "unknown").partition("+")[0],
}


def host_text(result: Result) -> str:
    host = result.host
    return f"{host.processor}, {host.threads} threads on {host.cores} cores, {host.memory_bytes / 2**30:.0f} GiB"


def _differences(aspects: Aspects, first: Entry, second: Entry) -> dict[str, str]:
    values = {name: (aspect(first), aspect(second)) for name, aspect in aspects.items()}
    return {name: f"{one} against {other}" for name, (one, other) in values.items() if one != other}


def _learning_task(entry: Entry) -> tuple[str, float] | None:
    learned = entry.outcome.time_to_accuracy
    return (learned.data, learned.target) if learned else None


@dataclass(frozen=True)
class Group:
    """Entries that are alike, in the order of their files. Ratios are to the first."""

    entries: list[Entry]

    @property
    def conditions(self) -> str:
        outcome = self.entries[0].outcome
        return f"{outcome.recipe}, {outcome.delivered}, batch {outcome.batch}"

    @property
    def ranked(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: -entry.speed)

    def ratio(self, entry: Entry) -> float | None:
        return entry.speed / self.entries[0].speed if len(self.entries) > 1 else None

    @property
    def learners(self) -> list[Entry]:
        """Those that trained to the same target on the same data as the first that did."""
        learners = [entry for entry in self.entries if _learning_task(entry)]
        return [entry for entry in learners if _learning_task(entry) == _learning_task(learners[0])]

    def flags(self, entry: Entry) -> list[str]:
        timed = {each: each.outcome.throughput for each in self.entries if each.outcome.throughput}
        tied = [other.key for other in timed if other is not entry and within_noise(timed[entry], timed[other])]
        flags = [f"within the noise of {', '.join(tied)}"] * bool(tied)
        return [*flags, *entry.warnings, *_differences(_CAVEATS, self.entries[0], entry)]

    def remarks(self) -> Iterator[str]:
        for entry in self.entries:
            if _learning_task(entry) and entry not in self.learners:
                first = self.learners[0].key
                yield f"The times to accuracy of {first} and {entry.key} do not compare: the data or target differs."
        if len({entry.energy_source for entry in self.entries} - {None}) > 1:
            yield "The energy figures come from unlike sources, and do not compare."

    def break_even(self, owned: Entry) -> str:
        """When buying `owned` has become cheaper than renting each entry that has a rent."""
        verdicts, lifetime = [], owned.result.prices.lifetime_hours or math.inf
        for rented in self.entries:
            if (hours := owned.break_even_hours(rented)) is not None:
                when = "never" if hours == math.inf else f"after {hours:,.0f} hours"
                verdicts.append(f"{rented.key} {when}" + " (beyond its lifetime)" * (lifetime < hours < math.inf))
        return "; ".join(verdicts)


@dataclass(frozen=True)
class Section:
    """One workload, across all results."""

    name: str
    entries: list[Entry]
    groups: list[Group]

    def remarks(self) -> Iterator[str]:
        for first, second in itertools.combinations(self.groups, 2):
            differences = _differences(_CONDITIONS, first.entries[0], second.entries[0])
            reasons = " and ".join(f"the {name} differs ({values})" for name, values in differences.items())
            sides = (", ".join(entry.key for entry in group.entries) for group in (first, second))
            yield f"No ratio between {' and '.join(sides)}: {reasons}."
        for entry in self.entries:
            outcome, asked = entry.outcome, entry.result.settings.precision
            if outcome.status != "finished":
                state = {"wrong": "computed wrongly", "out of memory": "ran out of memory"}
                state["interrupted"] = "was interrupted"
                fate = state.get(outcome.status, outcome.status) + " after its timing" * bool(entry.speed)
                yield f"{entry.key} {fate}" + (f": {outcome.cause.rstrip('.')}." if outcome.cause else ".")
            if outcome.throughput and entry.contradictions:
                times = {"in the timed rounds": outcome.throughput.median} | entry.contradictions
                figures = ", ".join(f"{1e3 * seconds:,.1f} ms {where}" for where, seconds in times.items())
                yield f"{entry.key}'s figures disagree: a step takes {figures}."
            if outcome.largest_batch and not entry.speed:
                yield f"The largest batch that fits {entry.key} is {outcome.largest_batch.samples}."
            for operation, probe in outcome.probes.items():
                if probe.delivered != asked:
                    yield f"{entry.key} was asked for {asked}, and its {operation} delivers {probe.delivered}."
            if outcome.gate and outcome.gate.passed and outcome.gate.gradient_limit > 0.5:
                yield f"{entry.key}'s gate is weak: rounding alone changes these gradients almost beyond recognition."
            yield from (f"{entry.key}: {note.rstrip('.')}." for note in outcome.notes)
        for group in self.groups:
            yield from group.remarks()


class Comparison:
    def __init__(self, results: Sequence[Result]) -> None:
        self.results = dict(zip(KEYS, results, strict=False))
        self.entries = [Entry(key, each, outcome) for key, each in self.results.items() for outcome in each.workloads]
        self.sections = [self._section(name) for name in dict.fromkeys(each.outcome.name for each in self.entries)]

    def _section(self, name: str) -> Section:
        entries = [entry for entry in self.entries if entry.outcome.name == name]
        groups: dict[tuple, Group] = {}
        for entry in entries:
            if entry.speed:
                likeness = tuple(condition(entry) for condition in _CONDITIONS.values())
                groups.setdefault(likeness, Group([])).entries.append(entry)
        return Section(name, entries, list(groups.values()))

    def caveats(self) -> list[str]:
        """What concerns whole results, with the details behind the flags."""
        remarks = []
        for group in (group for section in self.sections for group in section.groups):
            first = group.entries[0]
            for entry in group.entries:
                for name, values in _differences(_CAVEATS, first, entry).items():
                    remarks.append(f"{first.key} and {entry.key}, {name}: {values}.")
        if quick := [key for key, result in self.results.items() if result.settings.quick]:
            remarks.append(f"Run with --quick, on inputs too small to fill a GPU: {', '.join(quick)}.")
        for key, result in self.results.items():
            remarks += [f"{key} was interrupted, and holds what was finished."] * (not result.complete)
            if lost_its_pages(result):
                remarks.append(f"{key}, memory not kept: page faults may have slowed this CPU. Measure it again.")
            remarks += [f"{key}: {note.rstrip('.')}." for note in result.notes]
        return list(dict.fromkeys(remarks))

    def credits(self) -> list[str]:
        stages = (each for entry in self.entries for each in (entry.outcome.pipeline, entry.outcome.time_to_accuracy))
        return list(dict.fromkeys(f"Real data: {stage.data}." for stage in stages if stage and stage.data))

"""The table that a report opens with: each workload's speed on each result, with its ratio and its flags."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.bench.comparison import Comparison, Group
from anygpu.bench.figures import Entry
from anygpu.bench.report import cells


class Cell(NamedTuple):
    #: The speed, or why there is none.
    figure: str = ""
    ratio: str = ""
    #: The numbers of its flags among the notes.
    marks: str = ""


class Row(NamedTuple):
    #: The workload's position among the comparison's sections.
    section: int
    name: str
    #: One for each result.
    cells: list[Cell]


class Summary(NamedTuple):
    rows: list[Row]
    notes: list[str]


def _cell(entry: Entry, group: Group, numbers: dict[str, int]) -> Cell:
    """Adds the flags that are new to `numbers`."""
    first, status = group.entries[0], entry.outcome.status
    flags = group.flags(entry) + [f"{status} after its timing"] * (status != "finished")
    marks = ",".join(map(str, sorted(numbers.setdefault(flag, len(numbers) + 1) for flag in flags)))
    ratio = entry is not first and group.ratio(entry)
    return Cell(cells.speed(entry), f"{cells.number(ratio)}x {first.key}" if ratio else "", marks and f"[{marks}]")


def of(comparison: Comparison) -> Summary:
    """Results that may not be ranked against each other get a row each, named by its conditions."""
    rows, numbers = [], dict[str, int]()
    for position, section in enumerate(comparison.sections):
        by_row = [{each.key: _cell(each, group, numbers) for each in group.entries} for group in section.groups] or [{}]
        by_row[0] |= {each.key: Cell(each.outcome.status) for each in section.entries if not each.speed}
        names = [group.conditions for group in section.groups] if len(by_row) > 1 else [section.name]
        for name, found in zip(names, by_row, strict=True):
            rows.append(Row(position, name, [found.get(key, Cell()) for key in comparison.results]))
    return Summary(rows, [f"[{number}] {flag}" for flag, number in numbers.items()])

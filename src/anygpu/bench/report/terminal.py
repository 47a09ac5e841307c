"""A comparison as tables in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anygpu.bench.comparison import Comparison
from anygpu.bench.report import cells, summary

_NARROWEST_COLUMN = 20


def _print_table(console: Console, corner: str, titles: Sequence[str], rows: Sequence[tuple[str, list[str]]]) -> None:
    """Prints the table, cut into several where the terminal is too narrow for all results side by side."""
    across = max(console.width // _NARROWEST_COLUMN - 1, 1)
    for start in range(0, len(titles), across):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for heading in [corner, *titles[start : start + across]]:
            table.add_column(Text(heading), overflow="fold")
        for name, row in rows:
            table.add_row(*map(Text, [name, *row[start : start + across]]))
        console.print(table)


def _print_summary(console: Console, comparison: Comparison) -> None:
    table = summary.of(comparison)
    titles = [f"{key}: {result.label}" for key, result in comparison.results.items()]
    rows = [(row.name, [" ".join(filter(None, cell)) for cell in row.cells]) for row in table.rows]
    _print_table(console, "Samples/s", titles, rows)
    console.print("".join(f"{note}\n" for note in table.notes), soft_wrap=True)


def show(comparison: Comparison) -> None:
    # Labels are the user's text, which rich would otherwise read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    _print_summary(console, comparison)
    for key, result in comparison.results.items():
        console.print(f"{key}: {result.label}", style="bold", soft_wrap=True)
        for name, text in cells.result_facts(result).items():
            console.print(f"   {name:<9}{text}", soft_wrap=True)
    for section in comparison.sections:
        console.print(f"\n{section.name}. {section.entries[0].outcome.about}", style="bold", soft_wrap=True)
        for group in section.groups:
            titles = [entry.title for entry in group.ranked]
            _print_table(console, group.conditions, titles, [*cells.group_rows(group).items()])
        for remark in section.remarks():
            console.print(remark, soft_wrap=True)
    console.print("\n".join(["", *comparison.caveats(), *comparison.credits()]), soft_wrap=True)

"""Charts as SVG text. Each is as wide as a phone, and bars share an axis only where their results are alike."""

from __future__ import annotations

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from anygpu.bench.comparison import KEYS, Comparison, Group
from anygpu.bench.figures import ESTIMATE, Entry
from anygpu.bench.report import cells
from anygpu.bench.results import PHASES, Roofline

_WIDTH = 4.0
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777"
_PHASE_COLOURS = "#b2182b", "#f4a582", "#9e9ac8", "#54278f", "#969696"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "anygpu",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Bar(NamedTuple):
    entry: Entry
    value: float
    text: str
    #: The ends of its whisker.
    span: tuple[float, float] | None = None
    estimated: bool = False


def colour(key: str) -> str:
    return _COLOURS[KEYS.index(key) % len(_COLOURS)]


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 1, 3)] + "…"


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(matplotlib.rcParamsDefault | _STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        # The reader's browser draws the letters, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _rows(axes: Axes, title: str, labels: Sequence[tuple[Entry, str]], slots: int) -> None:
    """Sets up the axes for bars, with words above each, where a long label costs the bar no width."""
    axes.set_title(title)
    axes.set_ylim(slots - 0.65, -0.65)
    axes.set_axis_off()
    for row, (entry, text) in enumerate(labels):
        across = axes.get_yaxis_transform()
        axes.text(0, row - 0.22, _short(entry.title, 50 - len(text)), transform=across, va="bottom", clip_on=True)
        axes.text(1, row - 0.22, text, transform=across, va="bottom", ha="right")


def _draw_bars(axes: Axes, title: str, bars: Sequence[Bar], slots: int) -> None:
    _rows(axes, title, [(bar.entry, bar.text) for bar in bars], slots)
    for row, bar in enumerate(bars):
        hatch = "///" if bar.estimated else None
        axes.barh(row, bar.value, 0.34, color=colour(bar.entry.key), hatch=hatch, edgecolor="white", linewidth=0)
        if bar.span:
            axes.plot(bar.span, [row, row], color="black", linewidth=1, marker="|")
    axes.set_xlim(0, 1.02 * max(min(bar.span[1], 2 * bar.value) if bar.span else bar.value for bar in bars))


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _speed_bars(group: Group) -> list[Bar]:
    bars = []
    for entry in group.ranked:
        assert entry.outcome.throughput
        factor = math.exp(min(entry.outcome.throughput.spread, 10))
        bars.append(Bar(entry, entry.speed, cells.speed(entry), (entry.speed / factor, entry.speed * factor)))
    return bars


def _bar_sets(group: Group) -> Iterator[tuple[str, list[Bar]]]:
    ranked, learned = group.ranked, []
    for entry in group.learners:
        if entry.outcome.time_to_accuracy and (seconds := entry.seconds_to_accuracy):
            times = [each.seconds for each in entry.outcome.time_to_accuracy.attempts if each.reached]
            learned.append(Bar(entry, seconds, cells.duration(seconds), (min(times), max(times))))
    yield "Time to accuracy (less is better)", learned
    costs = [(entry, way, value) for entry in ranked for way, value in entry.samples_per_dollar.items()]
    yield "Cost: samples a dollar", [Bar(entry, value, f"{cells.number(value)} {way}") for entry, way, value in costs]
    for source in dict.fromkeys(entry.energy_source for entry in ranked):
        sourced = [(entry, entry.samples_per_joule) for entry in ranked if entry.energy_source == source]
        bars = [Bar(each, value, cells.number(value), None, source == ESTIMATE) for each, value in sourced if value]
        yield f"Energy: samples a joule,\n{_short(source or '', 40)}", bars


def _bar_chart(title: str, bars: Sequence[Bar]) -> str:
    figure = _figure(0.2 + 0.17 * len(title.splitlines()) + 0.42 * len(bars))
    _draw_bars(figure.subplots(), title, bars, len(bars))
    return _svg(figure)


def _time_split(entries: Sequence[Entry]) -> str:
    figure = _figure(0.62 + 0.42 * len(entries))
    axes = figure.subplots()
    totals = [sum(each.outcome.pipeline.phases.model_dump().values()) for each in entries if each.outcome.pipeline]
    _rows(axes, "Time split of a step", list(zip(entries, map(cells.duration, totals), strict=True)), len(entries))
    for row, entry in enumerate(entries):
        shares = np.array(list(cells.shares(entry).values()))
        axes.barh(row, shares, 0.34, left=shares.cumsum() - shares, color=_PHASE_COLOURS)
    axes.set_xlim(0, 1)
    patches = [Patch(color=each) for each in _PHASE_COLOURS]
    figure.legend(
        patches, PHASES, loc="outside lower left", ncols=5, handlelength=0.8, handletextpad=0.3, columnspacing=1
    )
    return _svg(figure)


def of_group(group: Group) -> list[tuple[str, str]]:
    """Each chart that the group has figures for, with its title."""
    with _styled():
        title = "Throughput: samples a second"
        charts = [(title, _bar_chart(title, _speed_bars(group)))]
        if split := [entry for entry in group.ranked if entry.outcome.pipeline]:
            charts.append(("Time split of a step", _time_split(split)))
        return charts + [(title, _bar_chart(title, bars)) for title, bars in _bar_sets(group) if bars]


def _roofs(roofline: Roofline) -> dict[str, float]:
    roofs = {
        each.asked + " (matrix units)" * each.matrix_units: each.operations_per_second for each in roofline.products
    }
    plain = roofline.plain_operations_per_second
    return roofs if plain in roofs.values() else {"plain": plain} | roofs


def rooflines(comparison: Comparison) -> list[tuple[str, str]]:
    """One chart for each result that has a roofline, all on the same scales."""
    measured = {key: result.roofline for key, result in comparison.results.items() if result.roofline}
    places = {entry: place for entry in comparison.entries if (place := entry.placement)}
    heights = [rate for each in measured.values() for rate in _roofs(each).values()]
    heights += [place.operations_per_second for place in places.values()]
    ridges = [rate / each.bytes_per_second for each in measured.values() for rate in _roofs(each).values()]
    intensities = [1.0, *ridges, *(place.operations_per_byte for place in places.values())]
    across, charts = np.array([min(intensities) / 2, max(intensities) * 3]), []
    with _styled():
        for key, roofline in measured.items():
            points = {entry.outcome.name: place for entry, place in places.items() if entry.key == key}
            roofs, title = _roofs(roofline), f"{key}: {comparison.results[key].label}"
            figure = _figure(3.0 + 0.19 * max(len(roofs), len(points)))
            axes = figure.subplots()
            axes.set(xscale="log", yscale="log", xlim=across, ylim=(min(heights) / 3e9, max(heights) * 3 / 1e9))
            axes.set(xlabel=f"FLOP a byte, at {cells.number(roofline.bytes_per_second / 1e9)} GB/s", ylabel="GFLOP/s")
            axes.set_title(_short(title, 36))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(lambda value, _: f"{value:,g}")
                axis.set_minor_formatter("")
            lines, marks = [], []
            for (_, rate), dashes in zip(roofs.items(), ["-", "--", ":", "-.", (0, (8, 2))] * len(roofs), strict=False):
                x = np.array([across[0], rate / roofline.bytes_per_second, across[1]])
                lines += axes.plot(x, np.minimum(x * roofline.bytes_per_second, rate) / 1e9, "#444", linestyle=dashes)
            for place, marker in zip(points.values(), "osD^vPX*" * len(points), strict=False):
                position = place.operations_per_byte, place.operations_per_second / 1e9
                marks += axes.plot(*position, marker, color=colour(key), markeredgecolor="white", markersize=7)
            names = [f"{_short(name, 26)} {cells.rate(rate).removesuffix('LOP/s')}" for name, rate in roofs.items()]
            figure.legend(lines, names, loc="outside lower left")
            if marks:
                figure.legend(marks, [f" {_short(name, 14)}" for name in points], loc="outside lower right")
            charts.append((f"Roofline of {title}", _svg(figure)))
    return charts


def summary(comparison: Comparison) -> str:
    """Every group's throughput in one picture that stands alone, and so carries the flags."""
    groups = [group for section in comparison.sections for group in section.groups]
    columns, slots = min(len(groups), 2) or 1, max((len(group.entries) for group in groups), default=1)
    rows = math.ceil(len(groups) / columns) or 1
    width = (_WIDTH + 0.2) * columns
    remarks = comparison.caveats()
    for group in groups:
        remarks += [f"{group.conditions}, {e.key}: {', '.join(e.warnings)}." for e in group.entries if e.warnings]
    notes = [line for remark in remarks for line in textwrap.wrap(remark, 60 * columns)]
    with _styled():
        figure = Figure((width, 0.5 + rows * (0.4 + 0.42 * slots) + 0.15 * len(notes)), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)  # type: ignore[union-attr, call-arg]
        figure.suptitle("Training throughput in samples a second", x=0.12 / width, ha="left", weight="bold")
        if notes:
            figure.supxlabel("\n".join(notes), x=0.12 / width, ha="left", size=8)
        for place, group in enumerate(groups, 1):
            _draw_bars(
                figure.add_subplot(rows, columns, place), _short(group.conditions, 42), _speed_bars(group), slots
            )
        return _svg(figure)

"""Outcomes as lines of a table, and as JSON."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from anygpu.bench import files
from anygpu.bench.errors import BadInput
from benchmarks.comparison import Measurement, Outcome
from benchmarks.groups.memory import COPY

LEGEND = "Medians ± median deviation. Speed is the peer's time over anygpu's: above 1, anygpu is faster."


def _figure(outcome: Outcome, measurement: Measurement) -> float:
    seconds = measurement.median
    rate = outcome.work / seconds
    return {"TFLOP/s": rate / 1e12, "GB/s": rate / 1e9, "ms": seconds * 1e3, "us": seconds * 1e6}[outcome.unit]


def _cell(outcome: Outcome, measurement: Measurement) -> str:
    return f"{_figure(outcome, measurement):>9.4g} ±{measurement.spread:<4.0%}"


def heading(outcome: Outcome) -> str:
    ours, theirs, *_ = outcome.peers
    return f"\n{f'{outcome.group} ({outcome.unit})':<36}{ours:>9}{theirs:>15}{'speed':>13}"


def line(outcome: Outcome, earlier: list[Outcome]) -> str:
    if outcome.failure:
        return f"{outcome.name:<36}FAILED: {outcome.failure}"
    (_, ours), (peer, theirs), *others = outcome.peers.items()
    notes = []
    if theirs.error is not None:
        notes.append(f"error {ours.error:.1e} ({peer} {theirs.error:.1e})")
    for name, other in others:
        notes.append(f"{other.median / ours.median:.1f}x {name} ({_figure(outcome, other):.3g})")
    copy = next((each for each in [*earlier, outcome] if each.name == COPY and not each.failure), None)
    if copy and outcome.unit == copy.unit:
        notes.append(f"{_figure(outcome, ours) / _figure(copy, copy.peers[peer]):.0%} of {peer}'s copy")
    if outcome.unit == "us":
        notes.append(f"costs {ours.median / theirs.median:.1f}x")
    if ours.peak_bytes and theirs.peak_bytes:
        sizes = f"{ours.peak_bytes >> 20} MiB, {peer} {theirs.peak_bytes >> 20}"
        notes.append(f"peak memory {ours.peak_bytes / theirs.peak_bytes:.2f}x ({sizes})")
    if outcome.launches is not None:
        notes.append(f"{outcome.launches} launches")
    notes += [outcome.remark] * bool(outcome.remark)
    speed = f"{theirs.median / ours.median:6.2f}x"
    return f"{outcome.name:<36}{_cell(outcome, ours)}{_cell(outcome, theirs)}{speed}  {'; '.join(notes)}".rstrip()


def record(outcome: Outcome) -> dict[str, Any]:
    fields = dataclasses.asdict(outcome)
    if not outcome.failure:
        for name, measurement in outcome.peers.items():
            speed = measurement.median / outcome.peers["anygpu"].median
            fields["peers"][name] |= {"figure": _figure(outcome, measurement), "anygpu_speed": speed}
    return fields


def result_file(name: str) -> files.ResultFile:
    """The type of a `--json` option. It refuses an unwritable place before any time is spent."""
    try:
        files.check_writable(Path(name))
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return files.ResultFile(Path(name), print)

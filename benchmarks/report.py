"""Outcomes as lines of a table, and as JSON."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from anygpu.bench import files
from anygpu.bench.errors import BadInput
from benchmarks.comparison import COMPILED, Measurement, Outcome
from benchmarks.groups.memory import COPY

LEGEND = """The middle of the three fastest rounds, ± the median deviation of all.
Speed is the peer's time over anygpu's: above 1, anygpu is faster."""
_STEP_COLUMNS = "ms", "device", "launches", "MiB", "speed"


def _figure(outcome: Outcome, measurement: Measurement) -> float:
    seconds = measurement.time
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
        notes.append(f"{other.time / ours.time:.1f}x {name} ({_figure(outcome, other):.3g})")
    copy = next((each for each in [*earlier, outcome] if each.name == COPY and not each.failure), None)
    if copy and outcome.unit == copy.unit:
        notes.append(f"{_figure(outcome, ours) / _figure(copy, copy.peers[peer]):.0%} of {peer}'s copy")
    if outcome.unit == "us":
        notes.append(f"costs {ours.time / theirs.time:.1f}x")
    if ours.peak_bytes and theirs.peak_bytes:
        sizes = f"{ours.peak_bytes >> 20} MiB, {peer} {theirs.peak_bytes >> 20}"
        notes.append(f"peak memory {ours.peak_bytes / theirs.peak_bytes:.2f}x ({sizes})")
    if ours.launches is not None and outcome.unit == "ms":
        notes.append(f"{ours.launches} launches")
    if unsteady := [name for name, each in outcome.peers.items() if not each.is_steady]:
        notes.append(f"UNSTEADY on {', '.join(unsteady)}")
    notes += [outcome.remark] * bool(outcome.remark)
    speed = f"{theirs.time / ours.time:6.2f}x"
    return f"{outcome.name:<36}{_cell(outcome, ours)}{_cell(outcome, theirs)}{speed}  {'; '.join(notes)}".rstrip()


def _step_cells(ours: Measurement | None, theirs: Measurement) -> list[str]:
    if not (ours and ours.device_seconds and ours.device_bytes):
        return [""] * len(_STEP_COLUMNS)
    speed = f"{theirs.time / ours.time:.2f}x" + "?" * (not (ours.is_steady and theirs.is_steady))
    times = [f"{1e3 * seconds:.4g}" for seconds in (ours.time, ours.device_seconds)]
    return [*times, str(ours.launches), str(ours.device_bytes >> 20), speed]


def steps(outcomes: list[Outcome]) -> str:
    """One table of the whole models: anygpu's eager and compiled steps side by side, against the peer's eager one."""
    rows: dict[str, dict[str, Measurement]] = {}
    for outcome in outcomes:
        if outcome.group in ("training", "compiled", "generation") and not outcome.failure:
            (_, ours), (peer, theirs), *_ = outcome.peers.items()
            found = rows.setdefault(outcome.name, {})
            if outcome.group == "compiled":
                found |= {"peer": theirs, COMPILED: ours} | found
            else:
                found |= outcome.peers | {"peer": theirs}
    if not rows:
        return ""
    lines = [["", f"{peer}, ms", *_STEP_COLUMNS * 2, "time", "launches"]]
    for name, found in rows.items():
        theirs, eager, compiled = found["peer"], found.get("anygpu"), found.get(COMPILED)
        lines.append([name, f"{1e3 * theirs.time:.4g}", *_step_cells(eager, theirs), *_step_cells(compiled, theirs)])
        if eager and compiled and eager.launches and compiled.launches:
            lines[-1] += [f"{eager.time / compiled.time:.2f}", f"{eager.launches / compiled.launches:.2f}"]
    titles = f"\n{'steps (? is unsteady)':<39}{' eager ':-^44} {' compiled ':-^44} {' ratio ':-^17}"
    return "\n".join([titles, *(f"{name:<29}{''.join(f'{c:>9}' for c in cells)}".rstrip() for name, *cells in lines)])


def record(outcome: Outcome) -> dict[str, Any]:
    fields = dataclasses.asdict(outcome)
    if not outcome.failure:
        for name, measurement in outcome.peers.items():
            speed = measurement.time / outcome.peers["anygpu"].time
            fields["peers"][name] |= {"figure": _figure(outcome, measurement), "anygpu_speed": speed}
    return fields


def result_file(name: str) -> files.ResultFile:
    """The type of a `--json` option. It refuses an unwritable place before any time is spent."""
    try:
        files.check_writable(Path(name))
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return files.ResultFile(Path(name), print)

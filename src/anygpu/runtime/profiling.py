"""What ran on a device, kernel by kernel, with the device's own timings."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Work(NamedTuple):
    #: The operators that a launch serves.
    label: str = ""
    #: The least memory traffic that it needs, and its arithmetic; a multiply-add counts as two.
    bytes: int = 0
    operations: int = 0


class KernelRun(NamedTuple):
    label: str
    device: str
    #: In seconds, from the start of the device's first kernel in the profile.
    start: float
    seconds: float
    bytes: int
    operations: int
    source: str


@dataclass
class Profile:
    """Filled when its `with` block ends."""

    kernels: list[KernelRun] = field(default_factory=list)

    def table(self, rows: int = 20) -> str:
        """The launches that took longest, summed by label."""
        by_label = defaultdict(list)
        for run in self.kernels:
            by_label[run.label].append((run.seconds, run.bytes, run.operations))
        totals: list[Any] = [(*map(sum, zip(*runs, strict=True)), len(runs), label) for label, runs in by_label.items()]
        whole = sum(run.seconds for run in self.kernels)
        lines = [f"{'ms':>9} {'share':>6} {'launches':>8} {'GB/s':>7} {'GFLOP/s':>8}  operators"]
        for seconds, byte_count, operations, count, label in sorted(totals, reverse=True)[:rows]:
            rates = (amount / 1e9 / seconds if seconds else 0 for amount in (byte_count, operations))
            figures = "{:9.3f} {:6.1%} {:8} {:7.1f} {:8.1f}".format(
                1e3 * seconds, seconds / (whole or 1), count, *rates
            )
            lines.append(f"{figures}  {label}")
        return "\n".join([*lines, f"{1e3 * whole:9.3f} {'':6} {len(self.kernels):8} in all"])

    def source(self) -> str:
        """The source of each program, in the order of first use, under the operators that it served."""
        labels: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for run in self.kernels:
            labels[run.source][run.label] = None
        return "\n".join("".join(f"// {label}\n" for label in names) + source for source, names in labels.items())

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """For chrome://tracing and Perfetto."""
        devices = list(dict.fromkeys(run.device for run in self.kernels))
        events = [
            {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
            for number, name in enumerate(devices)
        ] + [
            {
                "ph": "X",
                "name": run.label,
                "pid": devices.index(run.device),
                "tid": 0,
                "ts": 1e6 * run.start,
                "dur": 1e6 * run.seconds,
                "args": {"bytes": run.bytes, "operations": run.operations},
            }
            for run in self.kernels
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

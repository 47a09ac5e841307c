"""Adds the device's kernels to `torch.profiler`, whose own interface for that is in C++.

Each launch leaves a numbered mark among the host's events. The mark tells which operator launched the kernel, and ties
the device's clock to the host's. Operators are not deferred meanwhile, or a kernel would count for a later one.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from anygpu.backend.deferring import queue
from anygpu.backend.device import devices
from anygpu.backend.library import NAME
from anygpu.backend.patches.registry import IMPORT, wrap
from anygpu.backend.private import dispatcher
from anygpu.runtime import discovery
from anygpu.runtime.device import Device
from anygpu.runtime.profiling import KernelRun

_PROFILE = "torch.autograd.profiler.profile"
_LAUNCH = "anygpuLaunchKernel"
#: By a trace's suffix, the module that opens it.
_COMPRESSORS = {".gz": "gzip", ".zst": "compression.zstd"}


def _mark_name(index: int, number: int) -> str:
    return f"{_LAUNCH} {index} {number}"


class _Recording(contextlib.ExitStack):
    """Times the kernels of each device that is open, or is opened before `close`."""

    def __init__(self) -> None:
        super().__init__()
        self._runs: dict[int, list[KernelRun]] = {}

    def start(self) -> None:
        self.enter_context(queue.at_once())
        self.enter_context(discovery.watching(self._add))

    def _add(self, index: int, device: Device) -> None:
        numbers = itertools.count()
        runs = self._runs[index] = []
        self.enter_context(device.profiling(runs, lambda: dispatcher.mark_profile(_mark_name(index, next(numbers)))))

    def kernels(self, marks: Mapping[str, float]) -> Iterator[tuple[str, int, float, KernelRun]]:
        """Each kernel's mark, device, start and run. Times are in microseconds, on the clock of the marks.

        A device's kernels keep their distances, and lie as early as they can without one preceding its mark.
        """
        for index, runs in self._runs.items():
            named = {_mark_name(index, number): run for number, run in enumerate(runs)}
            if lags := [marks[name] - 1e6 * run.start for name, run in named.items() if name in marks]:
                lag = max(lags)
                yield from ((name, index, lag + 1e6 * run.start, run) for name, run in named.items())


@wrap(_PROFILE, "__init__", IMPORT)
def _create(init: Callable[..., None], profile: Any, *args: Any, **kwargs: Any) -> None:
    """Has PyTorch record the host alone where the device is asked for, or "cuda" under the alias."""
    device = "cuda" if kwargs.get("use_cuda") else kwargs.get("use_device")
    is_ours = devices.translated(device) == NAME
    if is_ours:
        kwargs = {name: value for name, value in kwargs.items() if name not in ("use_device", "use_cuda")}
        kwargs["use_cpu"] = True
    init(profile, *args, **kwargs)
    if is_ours:
        profile.use_device, profile.anygpu_recording = device, _Recording()


@wrap(_PROFILE, "_start_trace", IMPORT, optional=True)
def _start(start: Callable[..., None], profile: Any) -> None:
    """Times the device's kernels while the profiler runs."""
    with contextlib.ExitStack() as on_error:
        if hasattr(profile, "anygpu_recording"):
            profile.anygpu_recording = on_error.enter_context(_Recording())
            profile.anygpu_recording.start()
        start(profile)
        on_error.pop_all()


@wrap(_PROFILE, "__exit__", IMPORT)
def _stop(stop: Callable[..., Any], profile: Any, *error: Any) -> Any:
    """Times the device's kernels while the profiler runs."""
    try:
        if hasattr(profile, "anygpu_recording"):
            profile.anygpu_recording.close()
    finally:
        result = stop(profile, *error)
    return result


def _launchers(events: list[Any]) -> dict[str, Any]:
    """By each mark's name, the innermost operator around it. The events come in the order of their starts."""
    begun: defaultdict[int, list[Any]] = defaultdict(list)
    found = {}
    for event in events:
        around = begun[event.thread]
        while around and around[-1].time_range.end < event.time_range.end:
            around.pop()
        if event.name.startswith(_LAUNCH):
            if around:
                found[event.name] = around[-1]
        elif not (event.is_async or getattr(event, "is_python_function", False)):
            around.append(event)
    return found


@wrap(_PROFILE, "_parse_kineto_results", IMPORT, optional=True)
def _with_kernels(parse: Callable[..., list[Any]], profile: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """Adds an event for each of the device's kernels, and its time to the operator that launched it."""
    events = parse(profile, *args, **kwargs)
    if not hasattr(profile, "anygpu_recording"):
        return events
    launchers = _launchers(events)
    marks = {event.name: event.time_range.start for event in events if event.name.startswith(_LAUNCH)}
    events = [event for event in events if event.name not in marks]
    kind = DeviceType.PrivateUse1 if profile.use_device == NAME else DeviceType.CUDA
    identities = itertools.count(max((event.id for event in events), default=0) + 1)
    for mark, index, start, run in profile.anygpu_recording.kernels(marks):
        name, duration = f"kernel: {run.label}", 1e6 * run.seconds
        if mark in launchers:
            launchers[mark].append_kernel(name, index, duration)
        place = {"device_type": kind, "device_index": index, "use_device": profile.use_device}
        times = {"start_us": start, "end_us": start + duration}
        events.append(FunctionEvent(next(identities), name, thread=0, input_shapes=[], stack=[], **times, **place))
    return sorted(events, key=lambda event: (event.time_range.start, -event.time_range.end))


def _add_to_trace(events: list[dict[str, Any]], recording: _Recording) -> None:
    """Gives each device a track, and each kernel an arrow from its launch, in the form that CUDA's have."""
    marks = {event["name"]: event for event in events if event.get("name", "").startswith(_LAUNCH)}
    tracks: dict[int, str] = {}
    kernels = recording.kernels({name: event["ts"] for name, event in marks.items()})
    for number, (mark, index, start, run) in enumerate(kernels, 1):
        place, tracks[index] = {"pid": index, "tid": 0, "ts": start}, f"{NAME}:{index} {run.device}"
        details = {"device": index, "correlation": number, "bytes": run.bytes, "operations": run.operations}
        events.append(
            {"ph": "X", "cat": "kernel", "name": run.label, "dur": 1e6 * run.seconds, "args": details} | place
        )
        if launch := marks.get(mark):
            launch["name"] = _LAUNCH
            arrow = {"cat": "ac2g", "name": "ac2g", "id": number}
            events += [
                arrow | {"ph": "s"} | {key: launch[key] for key in place},
                arrow | {"ph": "f", "bp": "e"} | place,
            ]
    events += [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in tracks.items()]


@wrap(_PROFILE, "export_chrome_trace", IMPORT)
def _export(export: Callable[..., None], profile: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Adds the device's kernels to the trace."""
    if not hasattr(profile, "anygpu_recording"):
        return export(profile, path, *args, **kwargs)
    with tempfile.TemporaryDirectory() as folder:
        export(profile, of_host := os.path.join(folder, "trace.json"), *args, **kwargs)
        trace = json.loads(Path(of_host).read_text("utf-8", "replace"), strict=False)
    _add_to_trace(trace["traceEvents"], profile.anygpu_recording)
    opener = importlib.import_module(_COMPRESSORS.get(Path(path).suffix, "io"))
    with opener.open(path, "wt", encoding="utf-8") as file:
        file.write(json.dumps(trace))

"""Which driver libraries this process loads.

A broken driver can take down the process that merely loads it, so each one first runs a kernel in a child
process, and then all do so in one child. Good verdicts are cached; bad ones are not, so that a repair shows at once.
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from anygpu.runtime import cache, children
from anygpu.runtime.description import KINDS, Description
from anygpu.runtime.driver_api import Api
from anygpu.runtime.metal import libraries as metal
from anygpu.runtime.opencl import libraries as opencl
from anygpu.runtime.signals import keeping_signal_handlers
from anygpu.runtime.slang import libraries as vulkan

APIS: dict[str, Api] = {"opencl": opencl, "vulkan": vulkan, "metal": metal}
_TRIAL_SECONDS = 60


@dataclass
class Verdict:
    api: str
    library: str
    #: Why the library must not be loaded.
    problem: str | None = None
    #: Why a device of the library must not be used, by the device's title.
    device_problems: dict[str, str] = field(default_factory=dict)
    #: The kind of each device that ran the kernel.
    working_kinds: list[str] = field(default_factory=list)

    @property
    def is_worth_loading(self) -> bool:
        """A driver without hardware is loaded too: its verdict is cached, and a card may have been added since."""
        return not self.problem and bool(self.working_kinds or not self.device_problems)


def _run_trial(api: str, *libraries: str) -> Verdict:
    """Tries the libraries in one process. The verdict bears the name of the last."""
    library = libraries[-1]
    with tempfile.TemporaryDirectory(prefix="anygpu-") as folder:
        report = Path(folder, "report.json")
        command = children.command("anygpu.runtime.trial", str(report), api, *libraries)
        try:
            child = subprocess.run(command, env=children.environment(), capture_output=True, timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            return Verdict(
                api, library, f"it did not run a small kernel within {_TRIAL_SECONDS} s; reinstall or remove it"
            )
        if report.exists():
            return Verdict(**json.loads(report.read_bytes()))
    last_words = "".join(f": {line}" for line in child.stderr.decode(errors="replace").strip().splitlines()[-1:])
    return Verdict(
        api, library, f"it crashed a test process (status {child.returncode}{last_words}); reinstall or remove it"
    )


def _judge(api: str, library: str) -> Verdict:
    key = APIS[api].fingerprint(library)
    if stored := cache.read("verdicts", key):
        return Verdict(api, library, working_kinds=json.loads(stored))
    verdict = _run_trial(api, library)
    if not verdict.problem and not verdict.device_problems:
        cache.write("verdicts", key, json.dumps(verdict.working_kinds).encode())
    return verdict


def _clash(verdicts: list[Verdict]) -> str | None:
    """What goes wrong only when these drivers share a process, as when two copies of LLVM register the same options."""
    if len(verdicts) < 2:
        return None
    api, libraries = verdicts[0].api, [verdict.library for verdict in verdicts]
    key = repr([*map(APIS[api].fingerprint, libraries)])
    if cache.read("verdicts", key):
        return None
    together = _run_trial(api, *libraries)
    known = {title for verdict in verdicts for title in verdict.device_problems}
    problem = together.problem or next(
        (why for title, why in together.device_problems.items() if title not in known), None
    )
    if not problem:
        cache.write("verdicts", key, b"compatible")
    return problem


def _bar_clashes(verdicts: list[Verdict]) -> None:
    """Gives a problem to each driver that cannot be loaded beside those with better devices."""
    for api in APIS:
        loaded = [verdict for verdict in verdicts if verdict.api == api and verdict.is_worth_loading]
        if not _clash(loaded):
            continue
        kept: list[Verdict] = []
        for verdict in sorted(loaded, key=lambda each: min(map(KINDS.index, each.working_kinds), default=len(KINDS))):
            if problem := _clash([each for each in loaded if each is verdict or each in kept]):
                verdict.problem = f"it works alone, but beside {', '.join(each.library for each in kept)} {problem}"
            else:
                kept.append(verdict)


def wanted_apis() -> dict[str, Api]:
    """Vulkan serves the entries of `ANYGPU_DEVICES` that name it, and OpenCL all else."""
    entries = [entry for entry in os.environ.get("ANYGPU_DEVICES", "").lower().split(",") if entry.strip()]
    wanted = {"vulkan" if "vulkan" in entry else "opencl" for entry in entries} or {"opencl"}
    return {name: api for name, api in APIS.items() if name in wanted}


def survey() -> list[Verdict]:
    """Every driver of the APIs in use. An embedded one counts only where no other serves the CPU."""
    apis = wanted_apis()
    with ThreadPoolExecutor() as pool:
        trials = [pool.submit(_judge, name, library) for name, api in apis.items() for library in api.installed()]
    verdicts = [trial.result() for trial in trials]
    _bar_clashes(verdicts)
    for name, api in apis.items():
        has_cpu = any("CPU" in verdict.working_kinds and verdict.is_worth_loading for verdict in verdicts)
        if not has_cpu and (library := api.embedded()):
            verdicts.append(_judge(name, library))
            _bar_clashes(verdicts)
    return verdicts


def describe(verdicts: list[Verdict]) -> list[Description]:
    """Loads these drivers, and gives their devices."""
    descriptions = []
    with keeping_signal_handlers():
        for name, api in APIS.items():
            if libraries := [verdict.library for verdict in verdicts if verdict.api == name]:
                descriptions += api.describe(libraries)
    return descriptions

"""Which driver libraries this process loads.

A broken driver can take down the process that merely loads it, so each one first runs a kernel in a child
process, and then all do so in one child. Verdicts are cached, but a driver that has failed is tried again, so that a
repair shows at once. That is not so for *spare* drivers, which must not slow every start: those of an API besides
OpenCL that nobody has asked for.
"""

from __future__ import annotations

import dataclasses
import json
import subprocess
import tempfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from anygpu.lang.capabilities import Identity
from anygpu.runtime import cache, children, choice
from anygpu.runtime.description import KINDS, Description, Sighting
from anygpu.runtime.driver_api import Api
from anygpu.runtime.metal import libraries as metal
from anygpu.runtime.opencl import libraries as opencl
from anygpu.runtime.signals import keeping_signal_handlers
from anygpu.runtime.slang import libraries as vulkan

APIS: dict[str, Api] = {"opencl": opencl, "vulkan": vulkan, "metal": metal}
_TRIAL_SECONDS = 60


class Retry(IntEnum):
    """Which drivers are tried again although they have failed before."""

    NONE = 0
    USUAL = 1
    SPARE_TOO = 2


@dataclass
class Verdict:
    api: str
    library: str
    #: Why the library must not be loaded.
    problem: str | None = None
    #: Why a device of the library must not be used, by the device's title.
    device_problems: dict[str, str] = field(default_factory=dict)
    #: The devices that ran the kernel.
    working: list[Sighting] = field(default_factory=list)
    is_spare: bool = False
    is_needed: bool = True

    @property
    def is_worth_loading(self) -> bool:
        """OpenCL's drivers are loaded without hardware too: the verdict is cached, and a card may have come since."""
        is_idle = self.api == "opencl" and not self.device_problems
        return self.is_needed and not self.problem and bool(self.working or is_idle)

    def encoded(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @staticmethod
    def decoded(text: bytes) -> Verdict:
        fields = json.loads(text)
        working = [Sighting(Identity(*identity), *rest) for identity, *rest in fields.pop("working")]
        return Verdict(**fields, working=working)


def _run_trial(*libraries: tuple[str, str]) -> Verdict:
    """Tries these libraries, each given after its API, in one process. The verdict bears the name of the last."""
    with tempfile.TemporaryDirectory(prefix="anygpu-") as folder:
        report = Path(folder, "report.json")
        command = children.command("anygpu.runtime.trial", str(report), json.dumps(libraries))
        try:
            child = subprocess.run(command, env=children.environment(), capture_output=True, timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            problem = f"it did not run a small kernel within {_TRIAL_SECONDS} s; reinstall or remove it"
            return Verdict(*libraries[-1], problem)
        if report.exists():
            return Verdict.decoded(report.read_bytes())
    last_words = "".join(f": {line}" for line in child.stderr.decode(errors="replace").strip().splitlines()[-1:])
    problem = f"it crashed a test process (status {child.returncode}{last_words}); reinstall or remove it"
    return Verdict(*libraries[-1], problem)


def _judge(api: str, library: str, *, retries: bool = True) -> Verdict:
    key = f"the devices of {APIS[api].fingerprint(library)}"
    if stored := cache.read("verdicts", key):
        verdict = Verdict.decoded(stored)
        if not (retries and (verdict.problem or verdict.device_problems)):
            return verdict
    verdict = _run_trial((api, library))
    cache.write("verdicts", key, verdict.encoded())
    return verdict


def _judge_all(apis: Iterable[str], *, retries: bool) -> list[Verdict]:
    with ThreadPoolExecutor() as pool:
        trials = [pool.submit(_judge, api, each, retries=retries) for api in apis for each in APIS[api].installed()]
    return [trial.result() for trial in trials]


def _clash(verdicts: list[Verdict], retry: Retry) -> str | None:
    """What goes wrong only when these drivers share a process, as when two copies of LLVM register the same options."""
    if len(verdicts) < 2:
        return None
    key = f"the clash of {[APIS[verdict.api].fingerprint(verdict.library) for verdict in verdicts]}"
    if stored := cache.read("verdicts", key):
        problem = json.loads(stored)
        if not problem or retry < (Retry.SPARE_TOO if any(each.is_spare for each in verdicts) else Retry.USUAL):
            return problem
    together = _run_trial(*((verdict.api, verdict.library) for verdict in verdicts))
    known = {title for verdict in verdicts for title in verdict.device_problems}
    problem = together.problem or next(
        (why for title, why in together.device_problems.items() if title not in known), None
    )
    cache.write("verdicts", key, json.dumps(problem).encode())
    return problem


def _bar_clashes(verdicts: list[Verdict], retry: Retry) -> None:
    """Gives a problem to each driver that cannot be loaded beside those with better devices."""

    def best_kind(verdict: Verdict) -> int:
        return min((KINDS.index(seen.kind) for seen in verdict.working), default=len(KINDS))

    loaded = [verdict for verdict in verdicts if verdict.is_worth_loading]
    if not _clash(loaded, retry):
        return
    kept: list[Verdict] = []
    for verdict in sorted(loaded, key=best_kind):
        if problem := _clash([each for each in loaded if each is verdict or each in kept], retry):
            verdict.problem = f"it works alone, but beside {', '.join(each.library for each in kept)} {problem}"
        else:
            kept.append(verdict)


def _sightings(verdicts: Iterable[Verdict], api: str) -> list[Sighting]:
    return [seen for each in verdicts if each.api == api and each.is_worth_loading for seen in each.working]


def _make_compatible(verdicts: list[Verdict], apis: Iterable[str], retry: Retry) -> None:
    """Bars clashes. Then adds an API's embedded driver, unless another of that API serves the CPU."""
    _bar_clashes(verdicts, retry)
    for api in apis:
        has_cpu = any(seen.kind == "CPU" for seen in _sightings(verdicts, api))
        if not has_cpu and (library := APIS[api].embedded()) and all(each.library != library for each in verdicts):
            verdicts.append(_judge(api, library, retries=retry >= Retry.USUAL))
            _bar_clashes(verdicts, retry)


def _spares(apis: Iterable[str], in_opencl: list[Sighting], retry: Retry) -> list[Verdict]:
    """The drivers of these APIs. Only those are needed that serve some device best."""
    spares = _judge_all(apis, retries=retry is Retry.SPARE_TOO)
    chosen, start = choice.serving(in_opencl + [seen for each in spares for seen in each.working]), len(in_opencl)
    for spare in spares:
        spare.is_spare, spare.is_needed = True, any(start <= at < start + len(spare.working) for at in chosen)
        start += len(spare.working)
    return spares


def survey(named: Collection[str] = (), *, chooses: bool = True, retry: Retry = Retry.USUAL) -> list[Verdict]:
    """Every driver of the named APIs. If anygpu `chooses`, also OpenCL's, and spare ones where those may not do."""
    apis = [api for api in APIS if api in named or (chooses and api == "opencl")]
    verdicts = _judge_all(apis, retries=retry >= Retry.USUAL)
    _make_compatible(verdicts, apis, retry)
    if chooses and not choice.is_sufficient(in_opencl := _sightings(verdicts, "opencl")):
        verdicts += (spares := _spares([api for api in APIS if api not in apis], in_opencl, retry))
        if any(spare.is_worth_loading for spare in spares):
            _make_compatible(verdicts, apis, retry)
    return verdicts


def describe(verdicts: list[Verdict]) -> list[Description]:
    """Loads these drivers, and gives their devices."""
    descriptions = []
    with keeping_signal_handlers():
        for name, api in APIS.items():
            if libraries := [verdict.library for verdict in verdicts if verdict.api == name]:
                descriptions += api.describe(libraries)
    return descriptions

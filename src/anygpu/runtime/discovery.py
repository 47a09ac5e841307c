"""The machine's devices, best first."""

from __future__ import annotations

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygpu.runtime import choice, drivers, failures, findings
from anygpu.runtime.description import API_TITLES, KINDS, Description
from anygpu.runtime.device import Device
from anygpu.runtime.drivers import Retry
from anygpu.runtime.errors import ForkError, NoDeviceError
from anygpu.runtime.profiles import PROFILES

GPU_ADVICE = """To use a GPU, install its driver:
  NVIDIA  the display driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility
          It has no OpenCL under WSL2, so there use Python for Windows
  AMD     the Adrenalin or ROCm driver, or Debian's mesa-vulkan-drivers
  Intel   the graphics driver, or Debian's intel-opencl-icd or mesa-vulkan-drivers"""
_CPU_ADVICE = "With no GPU, install a CPU driver: Debian's pocl-opencl-icd, or Intel's CPU runtime on Windows."
_API_ADVICE = {
    "opencl": "Install the GPU maker's driver, or Debian's pocl-opencl-icd for the CPU",
    "vulkan": "Install the GPU's display driver, or Debian's mesa-vulkan-drivers",
    "metal": "Metal needs a Mac with Apple silicon",
}

_log = logging.getLogger("anygpu")


@dataclass
class Inventory:
    #: The devices in use; `anygpu:N` is the Nth.
    descriptions: list[Description]
    #: Drivers and devices that were left out, each with its cause and remedy.
    problems: list[str]
    opened: dict[int, Device] = field(default_factory=dict)
    process_id: int = field(default_factory=os.getpid)
    #: The same chips under other drivers. They are used only if `ANYGPU_DEVICES` asks for them.
    duplicates: list[Description] = field(default_factory=list)
    #: As `problems`, for the spare drivers. Whoever has a GPU without them is not warned of these.
    spare_problems: list[str] = field(default_factory=list)
    #: Those that `ANYGPU_DEVICES` names, and that have no device.
    missing_apis: list[str] = field(default_factory=list)

    @property
    def all_problems(self) -> list[str]:
        return self.problems + self.spare_problems


def numbered(descriptions: list[Description]) -> list[Description]:
    """Tells equal cards apart."""
    identities = [each.capabilities.identity for each in descriptions]
    return [
        replace(each, capabilities=replace(each.capabilities, card=identities[:at].count(identities[at])))
        for at, each in enumerate(descriptions)
    ]


def rank(descriptions: list[Description]) -> list[Description]:
    """Sorts by kind, matrix instructions, the makers' own drivers, and memory, which tracks a card's class."""

    def preference(description: Description) -> tuple[int, bool, bool, int]:
        kind, capabilities = KINDS.index(description.kind), description.capabilities
        return kind, not capabilities.instructions, description.is_generic, -(capabilities.memory_bytes >> 28)

    return sorted(descriptions, key=preference)


def without_duplicates(ranked: list[Description]) -> tuple[list[Description], list[Description]]:
    """Each chip once for each API, under its best driver; and the remaining entries.

    Drivers name a chip differently, and not all tell its place on the bus. So a generic driver's devices count as
    duplicates if the maker's own driver has as many of that kind.
    """

    def is_duplicate(device: Description) -> bool:
        peers = [each for each in ranked if (each.api, each.kind) == (device.api, device.kind)]
        if device.kind == "CPU":
            return device is not peers[0]
        alike = [each for each in peers if each.vendor_id == device.vendor_id]
        native = sum(not each.is_generic for each in alike)
        return device.is_generic and native >= sum(each.platform == device.platform for each in alike)

    return [each for each in ranked if not is_duplicate(each)], list(filter(is_duplicate, ranked))


def with_one_api(ranked: list[Description]) -> tuple[list[Description], list[Description]]:
    """Each chip under the API that serves it best; and the remaining entries."""
    chosen = choice.serving([each.sighting for each in ranked])
    best = [
        each if (other := chosen[at]) is None else replace(each, reserve=ranked[other])
        for at, each in enumerate(ranked)
        if at in chosen
    ]
    return best, [each for at, each in enumerate(ranked) if at not in chosen]


class _Entry(NamedTuple):
    """A part of `ANYGPU_DEVICES`: api:wanted@profile. What is left out is empty."""

    api: str
    wanted: str
    profile: str


def _entries(setting: str) -> Iterator[_Entry]:
    for entry in filter(None, map(str.strip, setting.split(","))):
        wanted, _, profile = entry.rpartition("@")
        if not profile.isidentifier() or not wanted:
            # Intel's processors have an @ in their names.
            wanted, profile = entry, ""
        api, _, within = wanted.partition(":")
        yield _Entry(api.lower(), within, profile) if api.lower() in API_TITLES else _Entry("", wanted, profile)


def _named(wanted: str, descriptions: Sequence[Description]) -> list[Description]:
    return [d for d in descriptions if wanted.lower() in f"{d.name} {d.platform} {d.kind}".lower()]


def _matching(entry: _Entry, ranked: Sequence[Description], duplicates: Sequence[Description]) -> list[Description]:
    wanted, everything = entry.wanted, [*ranked, *duplicates]
    if wanted.isdecimal() and len(wanted) < 3:
        matches = everything[int(wanted) :][:1]
    else:
        matches = _named(wanted, ranked) or _named(wanted, duplicates)
    if not matches:
        found = "; ".join(f"{position}: {d.name}" for position, d in enumerate(everything))
        asked = ":".join(filter(None, (entry.api, wanted)))
        raise NoDeviceError(f"ANYGPU_DEVICES asks for {asked!r}, which matches no device. Choose from {found}")
    return matches


def select(
    ranked: list[Description], setting: str, duplicates: Sequence[Description] = (), every: Sequence[Description] = ()
) -> list[Description]:
    """Applies `ANYGPU_DEVICES`. An entry that names an API chooses among that API's part of `every` description."""
    chosen = []
    for entry in _entries(setting):
        if (profile := entry.profile) and profile not in PROFILES:
            raise NoDeviceError(f"ANYGPU_DEVICES names the profile {profile!r}; choose from {', '.join(PROFILES)}")
        of_api = [each for each in every if each.api == entry.api]
        for each in _matching(entry, *(without_duplicates(of_api) if entry.api else (ranked, duplicates))):
            if profile:
                each = replace(each, capabilities=PROFILES[profile](each.capabilities), profile=profile, reserve=None)
            chosen.append(each)
    return chosen or ranked


def _problems(verdicts: list[drivers.Verdict]) -> list[str]:
    """What is amiss with all of an API's drivers, such as a missing loader, is said once."""
    lines = []
    for problem, alike in itertools.groupby(verdicts, lambda verdict: verdict.problem):
        if problem:
            lines.append(f"Skipped the driver {', '.join(verdict.library for verdict in alike)}: {problem}")
    for verdict in verdicts:
        for name, problem in verdict.device_problems.items():
            lines.append(f"Skipped the device {name} of {verdict.library}: {problem}")
        for seen in () if verdict.is_needed else verdict.working:
            if failed := failures.described(seen.identity):
                lines.append(f"Skipped the device {seen.identity.chip} of {verdict.library}: {failed}")
    return lines


def _survey(retry: Retry = Retry.USUAL) -> Inventory:
    setting = os.environ.get("ANYGPU_DEVICES", "")
    apis = {entry.api for entry in _entries(setting)} or {""}
    verdicts = drivers.survey(apis, chooses="" in apis, retry=retry)
    working = [verdict for verdict in verdicts if verdict.is_worth_loading]
    broken = {name for verdict in working for name in verdict.device_problems}
    usable = rank(numbered([each for each in drivers.describe(working) if each.title not in broken]))
    distinct, under_other_drivers = without_duplicates(usable)
    ranked, under_other_apis = with_one_api(distinct)
    # OpenCL's come first, so that their positions do not depend on which other drivers are loaded.
    duplicates = sorted(under_other_drivers + under_other_apis, key=lambda each: each.api != "opencl")
    found = Inventory([], _problems([each for each in verdicts if not each.is_spare]), duplicates=duplicates)
    found.spare_problems = _problems([each for each in verdicts if each.is_spare])
    found.missing_apis = sorted(apis - {"", *(each.api for each in usable)})
    if usable and not found.missing_apis:
        found.descriptions = select(ranked, setting, duplicates, usable)
    return found


_lock = threading.RLock()
_watchers: list[Callable[[int, Device], None]] = []
_inventory: Inventory | None = None


def inventory(retry: Retry = Retry.USUAL) -> Inventory:
    """The first call surveys the drivers."""
    global _inventory
    if _inventory is None:
        with _lock:
            _inventory = _inventory or _survey(retry)
    return _inventory


def opened_devices() -> list[Device]:
    return list(_inventory.opened.values()) if _inventory else []


@contextmanager
def watching(watcher: Callable[[int, Device], None]) -> Iterator[None]:
    """Tells the watcher of each open device and its index, and of each that is opened in the block."""
    with _lock:
        for index, device in _inventory.opened.items() if _inventory else ():
            watcher(index, device)
        _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def describe(index: int) -> Description:
    found = inventory()
    if not found.descriptions:
        lines = ["anygpu found no usable device.", *found.all_problems, GPU_ADVICE, _CPU_ADVICE]
        for api in found.missing_apis[:1]:
            advice = f"{_API_ADVICE[api]}; or unset ANYGPU_DEVICES."
            lines = [f"anygpu found no usable {API_TITLES[api]} device.", *found.problems, advice]
        raise NoDeviceError("\n".join(lines))
    if not 0 <= index < len(found.descriptions):
        names = "; ".join(f"anygpu:{position} is {d.name}" for position, d in enumerate(found.descriptions))
        raise NoDeviceError(f"there is no device anygpu:{index} ({names}). `anygpu devices` tells more")
    return found.descriptions[index]


def cpu_notice(description: Description) -> str:
    driver = "the embedded CPU driver (PoCL)" if description.embedded else f"the CPU driver {description.platform}"
    return f"anygpu found no GPU, so it runs on {driver}: {description.name}."


def _opened(description: Description) -> Device:
    capabilities = findings.applied(description.capabilities)
    return Device(replace(description, capabilities=capabilities), compiles_in_children=True)


def _warn_at_first_use(found: Inventory, index: int) -> None:
    description = found.descriptions[index]
    lacks_gpu = index == 0 and description.kind == "CPU" and not os.environ.get("ANYGPU_DEVICES")
    for problem in found.all_problems if lacks_gpu else found.problems:
        _log.warning("anygpu: %s", problem)
    if lacks_gpu:
        _log.warning("%s `anygpu devices` tells what to install.", cpu_notice(description))


def open_device(index: int, can_compute: Callable[[Device], bool] = bool) -> Device:
    """A device with a reserve is asked whether it can compute, now that it has no tensors to lose."""
    found = inventory()
    if index not in found.opened:
        description = describe(index)
        if found.process_id != os.getpid():
            raise ForkError
        with _lock:
            if not found.opened:
                _warn_at_first_use(found, index)
            if index not in found.opened:
                device = _opened(description)
                if (reserve := description.reserve) and not can_compute(device):
                    _log.warning(
                        "anygpu uses %s through %s instead, so those operators stay on it.",
                        reserve.name,
                        API_TITLES[reserve.api],
                    )
                    device, found.descriptions[index] = _opened(reserve), reserve
                found.opened[index] = device
                for watcher in _watchers:
                    watcher(index, device)
    return found.opened[index]

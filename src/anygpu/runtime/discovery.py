"""The machine's devices, best first."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anygpu.runtime import drivers, findings
from anygpu.runtime.description import KINDS, Description
from anygpu.runtime.device import Device
from anygpu.runtime.errors import ForkError, NoDeviceError
from anygpu.runtime.profiles import PROFILES

GPU_ADVICE = """To use a GPU, install its OpenCL driver:
  NVIDIA  the display driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility
          It has no OpenCL under WSL2, so there use Python for Windows
  AMD     the Adrenalin or ROCm driver, or Debian's mesa-opencl-icd with RUSTICL_ENABLE=radeonsi
  Intel   the graphics driver, or Debian's intel-opencl-icd"""
_CPU_ADVICE = "With no GPU, install a CPU driver: Debian's pocl-opencl-icd, or Intel's CPU runtime on Windows."
_VULKAN_ADVICE = "Install the GPU's display driver, or Debian's mesa-vulkan-drivers; or unset ANYGPU_DEVICES."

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
    """Each chip once, under its best driver; and the remaining entries.

    Drivers name a chip differently, and not all tell its place on the bus. So a generic driver's devices count as
    duplicates if the maker's own driver has as many of that kind.
    """

    def is_duplicate(device: Description) -> bool:
        if device.kind == "CPU":
            return device is not next(each for each in ranked if each.kind == "CPU")
        alike = [each for each in ranked if (each.vendor_id, each.kind) == (device.vendor_id, device.kind)]
        native = sum(not each.is_generic for each in alike)
        return device.is_generic and native >= sum(each.platform == device.platform for each in alike)

    return [each for each in ranked if not is_duplicate(each)], list(filter(is_duplicate, ranked))


def _named(wanted: str, descriptions: Sequence[Description]) -> list[Description]:
    return [d for d in descriptions if wanted.lower() in f"{d.name} {d.platform} {d.kind}".lower()]


def select(ranked: list[Description], setting: str, duplicates: Sequence[Description] = ()) -> list[Description]:
    """Apply `ANYGPU_DEVICES`: a comma-separated list of ranks or parts of names, each with an optional @profile."""
    chosen, everything = [], [*ranked, *duplicates]
    for entry in filter(None, map(str.strip, setting.split(","))):
        wanted, _, profile = entry.rpartition("@")
        if not profile.isidentifier() or not wanted:
            # Intel's processors have an @ in their names.
            wanted, profile = entry, ""
        if profile and profile not in PROFILES:
            raise NoDeviceError(f"ANYGPU_DEVICES names the profile {profile!r}; choose from {', '.join(PROFILES)}")
        if wanted.isdecimal() and len(wanted) < 3:
            matches = everything[int(wanted) :][:1]
        else:
            matches = _named(wanted, ranked) or _named(wanted, duplicates)
        if not matches:
            found = "; ".join(f"{position}: {d.name}" for position, d in enumerate(everything))
            raise NoDeviceError(f"ANYGPU_DEVICES asks for {wanted!r}, which matches no device. Choose from {found}")
        if profile:
            matches = [replace(d, capabilities=PROFILES[profile](d.capabilities), profile=profile) for d in matches]
        chosen += matches
    return chosen or ranked


def _survey() -> Inventory:
    verdicts = drivers.survey()
    problems = [f"Skipped the driver {verdict.library}: {verdict.problem}" for verdict in verdicts if verdict.problem]
    for verdict in verdicts:
        for name, problem in verdict.device_problems.items():
            problems.append(f"Skipped the device {name} of {verdict.library}: {problem}")
    working = [verdict for verdict in verdicts if verdict.is_worth_loading]
    broken = {name for verdict in working for name in verdict.device_problems}
    usable = [each for each in drivers.describe(working) if each.title not in broken]
    ranked, duplicates = without_duplicates(rank(numbered(usable)))
    chosen = select(ranked, os.environ.get("ANYGPU_DEVICES", ""), duplicates) if ranked else []
    return Inventory(chosen, problems, duplicates=duplicates)


_lock = threading.RLock()
_inventory: Inventory | None = None


def inventory() -> Inventory:
    global _inventory
    if _inventory is None:
        with _lock:
            _inventory = _inventory or _survey()
    return _inventory


def opened_devices() -> list[Device]:
    return list(_inventory.opened.values()) if _inventory else []


def describe(index: int) -> Description:
    found = inventory()
    if not found.descriptions:
        lines = ["anygpu found no usable OpenCL device.", *found.problems, GPU_ADVICE, _CPU_ADVICE]
        if "opencl" not in drivers.wanted_apis():
            lines = ["anygpu found no usable Vulkan device.", *found.problems, _VULKAN_ADVICE]
        raise NoDeviceError("\n".join(lines))
    if not 0 <= index < len(found.descriptions):
        names = "; ".join(f"anygpu:{position} is {d.name}" for position, d in enumerate(found.descriptions))
        raise NoDeviceError(f"there is no device anygpu:{index} ({names}). `anygpu devices` tells more")
    return found.descriptions[index]


def cpu_notice(description: Description) -> str:
    driver = "the embedded CPU driver (PoCL)" if description.embedded else f"the CPU driver {description.platform}"
    return f"anygpu found no GPU, so it runs on {driver}: {description.name}."


def open_device(index: int) -> Device:
    found = inventory()
    if index not in found.opened:
        description = describe(index)
        if found.process_id != os.getpid():
            raise ForkError
        with _lock:
            if not found.opened:
                for problem in found.problems:
                    _log.warning("anygpu: %s", problem)
                if index == 0 and description.kind == "CPU" and not os.environ.get("ANYGPU_DEVICES"):
                    _log.warning("%s `anygpu devices` tells what to install.", cpu_notice(description))
            if index not in found.opened:
                capabilities = findings.applied(description.capabilities)
                found.opened[index] = Device(replace(description, capabilities=capabilities), compiles_in_children=True)
    return found.opened[index]

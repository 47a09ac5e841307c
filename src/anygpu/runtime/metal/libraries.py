"""Finds Metal, which comes with macOS, and describes its chips."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.lang.dtypes import float16, float32
from anygpu.runtime import installations
from anygpu.runtime.description import Description
from anygpu.runtime.errors import Unsupported
from anygpu.runtime.instructions import cooperative_instructions
from anygpu.runtime.metal.driver import Driver
from anygpu.runtime.metal.framework import metal
from anygpu.runtime.slang import compiler

SYSTEM = "the system's Metal"
#: The first with the options for exact arithmetic, and with fences between workgroups.
_OLDEST_MACOS = 15
#: Metal does not count a chip's cores. These are typical, by the last word of its name.
_CORES, _PLAIN_CORES = {"Pro": 16, "Max": 32, "Ultra": 64}, 8


def installed() -> list[str]:
    return [SYSTEM] if platform.mac_ver()[0] else []


def embedded() -> None:
    return None


def fingerprint(library: str) -> str:
    files = []
    with suppress(OSError):
        files.append(str(compiler.path()))
    return installations.fingerprint(library, files, ("MTL_", "METAL_"))


def load(library: str) -> None:
    release = platform.mac_ver()[0]
    if int(release.partition(".")[0]) < _OLDEST_MACOS:
        raise Unsupported(f"it needs macOS {_OLDEST_MACOS} or later for Metal, and this is {release}")
    compiler.path()
    metal()


def _description(chip: Any) -> Description:
    name, driver = str(chip.name()), f"macOS {platform.mac_ver()[0]}"
    # Beyond this, the system pages the GPU's memory or aborts its commands.
    memory_bytes = chip.recommendedMaxWorkingSetSize()
    capabilities = Capabilities(
        compute_units=_CORES.get(name.rpartition(" ")[2], _PLAIN_CORES),
        few_registers=True,
        group_size=chip.maxThreadsPerThreadgroup().width,
        local_bytes=chip.maxThreadgroupMemoryLength(),
        argument_bytes=4096,
        buffer_bytes=min(chip.maxBufferLength(), memory_bytes),
        memory_bytes=memory_bytes,
        flushes_subnormals=True,
        has_watchdog=True,
        instructions=cooperative_instructions((8, 8, 8), 32, float16, float32),
        matrix_speedup=2,
        needs_self_test=True,
        identity=Identity(name, f"Metal {driver}"),
    )
    return Description(Driver, chip, name, "integrated GPU", "Apple", "Metal", driver, False, capabilities)


def describe(libraries: Sequence[str]) -> list[Description]:
    """Only M1 and later. The GPUs of Intel Macs and of virtual machines stay with OpenCL."""
    api = metal()
    return [_description(chip) for chip in api.MTLCopyAllDevices() if chip.supportsFamily_(api.MTLGPUFamilyApple7)]

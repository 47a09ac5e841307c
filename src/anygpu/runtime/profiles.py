"""Other devices' limits and schedules, imposed on a device at hand: `ANYGPU_DEVICES=0@minimal`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.instructions import amd_instructions, intel_instructions, nvidia_instructions


def _minimal(real: Capabilities) -> Capabilities:
    return Capabilities(
        compute_units=real.compute_units,
        buffer_bytes=min(real.buffer_bytes, Capabilities.buffer_bytes),
        memory_bytes=real.memory_bytes,
    )


def _emulating(instructions: frozenset[str]) -> Callable[[Capabilities], Capabilities]:
    return lambda real: replace(_minimal(real), float64=real.float64, instructions=instructions, emulated=True)


_LIMITS: dict[str, Callable[[Capabilities], Capabilities]] = {
    "minimal": _minimal,
    "volta": _emulating(nvidia_instructions((7, 0))),
    "turing": _emulating(nvidia_instructions((7, 5))),
    "ampere": _emulating(nvidia_instructions((8, 0))),
    "hopper": lambda real: replace(
        _emulating(nvidia_instructions((9, 0)))(real), local_bytes=128 << 10, argument_bytes=4096, compensates=True
    ),
    "rdna3": _emulating(amd_instructions("gfx1100", 32)),
    "rdna4": _emulating(amd_instructions("gfx1201", 32)),
    "cdna1": _emulating(amd_instructions("gfx908", 64)),
    "cdna3": _emulating(amd_instructions("gfx942", 64)),
    "alchemist": _emulating(intel_instructions(8)),
    "battlemage": _emulating(intel_instructions(16)),
    "avx2": lambda real: replace(real, vector_bytes=32),
}


def _impose(name: str, real: Capabilities) -> Capabilities:
    return replace(_LIMITS[name](real), identity=real.identity._replace(profile=name))


PROFILES = {name: partial(_impose, name) for name in _LIMITS}

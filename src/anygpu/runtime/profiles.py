"""Other devices' limits and schedules, imposed on a device at hand: `ANYGPU_DEVICES=0@minimal`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.description import nvidia_instructions


def _minimal(real: Capabilities) -> Capabilities:
    return Capabilities(
        compute_units=real.compute_units,
        buffer_bytes=min(real.buffer_bytes, Capabilities.buffer_bytes),
        memory_bytes=real.memory_bytes,
    )


def _ampere(real: Capabilities) -> Capabilities:
    return replace(_minimal(real), float64=real.float64, instructions=nvidia_instructions((8, 0)), emulated=True)


PROFILES: dict[str, Callable[[Capabilities], Capabilities]] = {
    "minimal": _minimal,
    "ampere": _ampere,
    "avx2": lambda real: replace(real, vector_bytes=32),
}

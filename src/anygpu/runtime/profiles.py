"""Other devices' limits and schedules, imposed on a device at hand: `ANYGPU_DEVICES=0@minimal`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import bfloat16, float16, float32
from anygpu.runtime.instructions import (
    amd_instructions,
    cooperative_instructions,
    intel_instructions,
    nvidia_instructions,
)


def _minimal(real: Capabilities) -> Capabilities:
    return Capabilities(
        compute_units=real.compute_units,
        buffer_bytes=min(real.buffer_bytes, Capabilities.buffer_bytes),
        memory_bytes=real.memory_bytes,
        shares_negations=real.shares_negations,
        through_spirv=real.through_spirv,
        splits_fma=real.splits_fma,
        rounds_to_half=real.rounds_to_half,
        needs_self_test=real.needs_self_test,
    )


def _emulating(instructions: frozenset[str]) -> Callable[[Capabilities], Capabilities]:
    return lambda real: replace(
        _minimal(real), float64=real.float64, instructions=instructions, emulated=True, needs_self_test=False
    )


def _on_display(real: Capabilities, buffer_bytes: int, **limits: Any) -> Capabilities:
    return replace(_minimal(real), has_watchdog=True, buffer_bytes=min(real.buffer_bytes, buffer_bytes), **limits)


_LIMITS: dict[str, Callable[[Capabilities], Capabilities]] = {
    "minimal": _minimal,
    "apple": lambda real: _on_display(real, 2 << 30, argument_bytes=4096, most_buffers=30, few_registers=True),
    "openclon12": lambda real: _on_display(
        real, min(real.memory_bytes // 4, 1 << 30), compute_units=1, group_size=1024, flushes_subnormals=True
    ),
    "rusticl": lambda real: _on_display(real, (2 << 30) - 1, group_size=1024),
    "mali": lambda real: _on_display(real, 1 << 30, group_size=384, few_registers=True),
    # The driver allows a kernel that needs many registers only a small workgroup. Here every kernel gets the least.
    "adreno": lambda real: _on_display(real, 1 << 30, group_size=64, few_registers=True),
    "vega": lambda real: _on_display(
        real, real.memory_bytes * 85 // 100, local_bytes=64 << 10, float64=real.float64, wide_atomics=real.wide_atomics
    ),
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
    "nvidia_vulkan": lambda real: replace(
        _emulating(cooperative_instructions((16, 16, 16), 32, float16, bfloat16))(real),
        argument_bytes=4096,
        compensates=True,
    ),
    "radv": _emulating(cooperative_instructions((16, 16, 16), 32, float16)),
    "radv_wave64": _emulating(cooperative_instructions((16, 16, 16), 64, float16)),
    "anv_alchemist": _emulating(cooperative_instructions((8, 8, 16), 8, float16)),
    "anv_battlemage": _emulating(cooperative_instructions((8, 16, 16), 16, float16, bfloat16)),
    "apple_matrices": _emulating(cooperative_instructions((8, 8, 8), 32, float16, float32)),
    "matrices": lambda real: replace(real, instructions=real.instructions | real.slow_instructions, in_software=False),
    "avx2": lambda real: replace(real, vector_bytes=32),
    "zen4": lambda real: replace(real, bfloat16_dots=True, emulated=True),
    "small_cpu": lambda real: replace(
        real, vector_bytes=16, byte_permutes=False, private_bytes=min(real.private_bytes, 384 << 10)
    ),
}


def _impose(name: str, real: Capabilities) -> Capabilities:
    return replace(_LIMITS[name](real), identity=real.identity._replace(profile=name), card=real.card)


PROFILES = {name: partial(_impose, name) for name in _LIMITS}

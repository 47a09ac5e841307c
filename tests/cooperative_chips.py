"""Chips with cooperative matrices, as their drivers describe them."""

from dataclasses import replace

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.profiles import PROFILES

_GPU = Capabilities(compute_units=64, group_size=1024, argument_bytes=4096, matrix_speedup=2, local_bytes=64 << 10)
_OWN = {
    "nvidia_vulkan": {"local_bytes": 48 << 10, "matrix_speedup": 15, "compensates": True, "compute_units": 132},
    "radv": {},
    "radv_wave64": {},
    "anv_alchemist": {"few_registers": True},
    "anv_battlemage": {"few_registers": True},
    "apple_matrices": {"few_registers": True, "local_bytes": 32 << 10},
}
#: By the names of the profiles that emulate them.
CHIPS = {name: replace(_GPU, instructions=PROFILES[name](_GPU).instructions, **own) for name, own in _OWN.items()}

"""The settings of glibc under which PyTorch's CPU is measured.

Every other device keeps freed memory for its next tensor. The CPU's goes back to the system, and returns one page fault
at a time: that can halve a step's speed, or not, depending on what the process allocated before.
"""

from __future__ import annotations

import os
import sys

#: A result that records this variable was measured with the memory kept.
KEEPS_MEMORY = "MALLOC_TRIM_THRESHOLD_"
SETTINGS = {
    # Large blocks come from the heap too, and the heap never shrinks.
    "MALLOC_MMAP_MAX_": "0",
    KEEPS_MEMORY: str(1 << 40),
    # Huge pages, which anygpu asks for on a CPU.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def environment(device: str) -> dict[str, str]:
    """The variables that a process for this type of device starts with. The user's own values stay."""
    if (device, sys.platform) != ("cpu", "linux"):
        return {}
    return {name: os.environ.get(name, value) for name, value in SETTINGS.items()}

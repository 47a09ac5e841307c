"""Runs a script under Oclgrind, which reports races, accesses out of bounds and divergent barriers."""

from pathlib import Path

import pytest
from support import run_python

DRIVER = Path("/usr/lib/oclgrind/liboclgrind-rt-icd.so")
needs_oclgrind = pytest.mark.skipif(not DRIVER.exists(), reason="Oclgrind is not installed")

# Each tensor gets a buffer of its own with no guard, so that any stray access is out of bounds.
PRELUDE = """
import torch, anygpu
from torch.nn import functional as F
from dataclasses import replace
from anygpu.runtime import allocator, discovery
found = discovery.inventory().descriptions
# A proof takes long here, and its remedies would hide what is looked for.
found[0] = replace(found[0], capabilities=replace(found[0].capabilities, needs_self_test=False))
allocator.GUARD_BYTES, allocator._ALIGNMENT, allocator._SEGMENT_BYTES = 0, 16, range(0)
kept = []

def check(function, *inputs, tolerance=1e-4):
    kept.append([tensor.to("anygpu") for tensor in inputs])
    kept.append(function(*kept[-1]))
    torch.testing.assert_close(kept[-1], function(*inputs), check_device=False, atol=tolerance, rtol=tolerance)
"""


def run_under_oclgrind(source, profile):
    settings = {"OCL_ICD_VENDORS": str(DRIVER), "OCLGRIND_DATA_RACES": "1", "OCLGRIND_LOCAL_MEM_SIZE": str(128 << 10)}
    done = run_python(PRELUDE + source, ANYGPU_DEVICES=f"Oclgrind@{profile}", ANYGPU_STRICT="1", **settings)
    assert done.returncode == 0, done.stderr
    # Oclgrind exits with 0 whatever it finds.
    return [line for line in done.stderr.splitlines() if "Kernel:" in line or "race" in line]

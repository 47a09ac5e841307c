"""Every test sees the best device five times: as it is, and under four profiles (see `support`)."""

import gc
import os
from dataclasses import replace

# `FIRST_DEVICE=0@vega pytest` gives the GPU schedules to the tests that use only the first.
os.environ["ANYGPU_DEVICES"] = os.environ.get("FIRST_DEVICE", "0") + ",0@minimal,0@ampere,0@avx2,0@hopper"
os.environ["ANYGPU_STRICT"] = "1"

import pytest
import torch
from hypothesis import settings

from anygpu.backend.deferring import queue, windows
from anygpu.runtime import discovery
from anygpu.runtime.profiles import PROFILES

# Looking for doctests would import each folder's conftest under the same name.
collect_ignore_glob = ["*conftest.py"]
# As in .ci/run.
gc.set_threshold(50_000)
# Importing PyTorch's OpInfos would forbid every later test to set a flag such as TF32's.
torch.backends.disable_global_flags = lambda: None

settings.register_profile("anygpu", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("anygpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_loop_across_tests():
    """Tests with the same calls would otherwise pass for a loop, and what is fused would depend on their order."""
    yield
    queue.flush()
    windows._sightings.clear()


@pytest.fixture(autouse=True)
def _without_sparse_invariant_checks():
    """PyTorch's default, which it warns of unless it is chosen."""
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield


@pytest.fixture
def nothing_fused(monkeypatch):
    """For counting the programs that new sizes need. Work that recurs would add its fused ones."""
    monkeypatch.setattr(windows, "_is_due", lambda *_: False)


@pytest.fixture
def under(monkeypatch):
    """Adds a device for one test. Each profile has an index of its own, since plans are kept by index."""

    def device(profile):
        found, real = discovery.inventory(), discovery.describe(0)
        profiled = [replace(real, capabilities=impose(real.capabilities)) for impose in PROFILES.values()]
        index = len(found.descriptions) + list(PROFILES).index(profile)
        monkeypatch.setattr(found, "descriptions", found.descriptions + profiled)
        return f"anygpu:{index}"

    return device

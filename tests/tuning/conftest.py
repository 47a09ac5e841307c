from functools import partial

import pytest
from support import plant_faults

from anygpu.families import self_test
from anygpu.runtime import cache, discovery, examiner
from anygpu.tuning import results


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch, tmp_path):
    """Verdicts and results start empty in this process. Children keep the usual cache of programs."""
    discovery.inventory()
    monkeypatch.setattr(cache, "directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(results, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(self_test, "_proven", {})
    results._sources.cache_clear()
    yield
    results._sources.cache_clear()


@pytest.fixture
def plant(monkeypatch):
    return partial(plant_faults, monkeypatch, examiner, "planted_examination")


@pytest.fixture
def children(monkeypatch):
    """Grows by one for each child that is started."""
    started, start = [], examiner.Examiner._start
    monkeypatch.setattr(examiner.Examiner, "_start", lambda self: started.append(self) or start(self))
    return started

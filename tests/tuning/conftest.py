import pytest
from support import plant_faults

from anygpu.families import self_test
from anygpu.runtime import cache, compilers, discovery, examiner
from anygpu.tuning import results


def _dismiss_children():
    for each in compilers._shared.values():
        each.examiners.dismiss()


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch, tmp_path):
    """Verdicts and results start empty in this process. Children keep the usual cache of programs."""
    discovery.inventory()
    monkeypatch.setattr(cache, "directory", lambda: tmp_path / "cache")
    monkeypatch.setattr(results, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(self_test, "_proven", {})
    monkeypatch.setattr(compilers, "_shared", {})
    results._sources.cache_clear()
    yield
    _dismiss_children()
    results._sources.cache_clear()


@pytest.fixture
def plant(monkeypatch):
    def install(faults):
        _dismiss_children()
        plant_faults(monkeypatch, examiner, "planted_examination", faults)

    return install


@pytest.fixture
def children(monkeypatch):
    """Grows by one for each child that is started."""
    started, start = [], examiner.Examiner._start
    monkeypatch.setattr(examiner.Examiner, "_start", lambda self: started.append(self) or start(self))
    return started

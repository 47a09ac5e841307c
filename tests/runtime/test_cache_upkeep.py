"""The cache on disk is bounded, private, and safe beside other processes and on a full disk."""

import errno
import os
import subprocess
import sys

import pytest
from scripts import answer

from anygpu.runtime import cache, children

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's permissions and limits")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_unmeasured_room", 0)
    return tmp_path / "cache"


def test_the_least_recently_used_entries_make_way(folder, monkeypatch):
    monkeypatch.setattr(cache, "_LIMIT_BYTES", 1 << 20)
    cache.write("programs", "favourite", b"kept")
    for number in range(200):
        cache.write("programs", str(number), bytes(20_000))
        os.utime(cache._path("programs", str(number)), (number, number))
        if not number:
            os.utime(cache._path("programs", "favourite"), (0, 0))
        assert cache.read("programs", "favourite") == b"kept"
        assert sum(file.stat().st_size for file in (folder / "programs").iterdir()) <= 1 << 20
    kept = [number for number in range(200) if cache.read("programs", str(number))]
    assert kept == list(range(200 - len(kept), 200))
    assert len(kept) > 40


def test_only_entries_and_abandoned_drafts_are_deleted(folder, monkeypatch):
    (folder / "programs").mkdir(parents=True)
    for name in ("thesis.tex", "draft-of-thesis.tex", "draft-abcd1234"):
        (folder / "programs" / name).write_bytes(bytes(1 << 20))
        os.utime(folder / "programs" / name, (0, 0))
    cache.write("kernels", "key", b"")
    assert not (folder / "programs" / "draft-abcd1234").exists()
    cache._shrink_to(0)
    assert sorted(file.name for file in folder.glob("*/*")) == ["draft-of-thesis.tex", "thesis.tex"]


@posix_only
def test_it_is_private_and_trusts_nothing_that_others_could_write(folder, monkeypatch):
    previous = os.umask(0)
    try:
        cache.write("programs", "key", b"code")
    finally:
        os.umask(previous)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))] == [0, 0, 0]
    entry = cache._path("programs", "key")
    entry.chmod(0o666)
    assert cache.read("programs", "key") is None
    entry.chmod(0o600)
    assert cache.read("programs", "key") == b"code"
    if os.geteuid() == 0:
        os.chown(entry, 12345, -1)
        assert cache.read("programs", "key") is None


def test_a_full_disk_keeps_the_old_entry_and_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cache.write("programs", "key", b"old")
    monkeypatch.setattr(os, "replace", full)
    cache.write("programs", "key", b"new")
    assert cache.read("programs", "key") == b"old"
    assert len(list((folder / "programs").iterdir())) == 1


def test_processes_that_write_read_and_evict_at_once_see_only_whole_entries():
    script = """if True:
        import random
        from anygpu.runtime import cache
        cache._LIMIT_BYTES, hits = 200_000, 0
        for _ in range(500):
            number = random.randrange(16)
            cache.write("programs", str(number), bytes([number]) * 20_000)
            found = cache.read("programs", str(number))
            assert found in (None, bytes([number]) * 20_000)
            hits += bool(found)
        assert hits
    """
    running = [subprocess.Popen([sys.executable, "-c", script], env=children.environment()) for _ in range(3)]
    assert [process.wait(120) for process in running] == [0] * 3


def test_nothing_is_unpickled():
    script = """
        import pickle
        pickle.load = pickle.loads = pickle.Unpickler = None
        device = discovery.open_device(0)
        print(json.dumps([computes(device), device.programs.loaded]))
    """
    assert [answer(script) for _ in range(2)] == [[True, 0], [True, 1]]

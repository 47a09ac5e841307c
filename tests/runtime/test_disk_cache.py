import json
import shutil
import sys

import pytest
from scripts import answer
from support import run_python
from workloads import computes

from anygpu.runtime import cache
from anygpu.runtime.device import Device

TRAINING = """
    import json, os, pathlib, torch, anygpu

    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.ReLU()).to("anygpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    records = []
    for batch, rate in [(48, 0.1), (48, 0.1), (52, 0.05), (45, 0.01)]:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        model(torch.ones(batch, 24).to("anygpu")).sum().backward()
        optimizer.step()
        torch.anygpu.synchronize()
        libraries = sorted(map(str, pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so")))
        records.append([torch.anygpu.kernel_stats()["compiled"], libraries])
    print(json.dumps(records))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def counts(description):
    """What a newly opened device compiles and loads for one kernel."""
    opened = Device(description)
    assert computes(opened)
    return opened.programs.compiled, opened.programs.loaded


@pytest.mark.slow
def test_a_new_batch_size_or_scalar_or_a_second_run_compiles_nothing(driver, folder, tmp_path):
    settings = {name: str(value) for name, value in (driver | {"POCL_CACHE_DIR": tmp_path / "pocl"}).items()}
    runs = [run_python(TRAINING, ANYGPU_STRICT="1", **settings) for _ in range(2)]
    assert [run.returncode for run in runs] == [0, 0], runs[0].stderr + runs[1].stderr
    first, second = (json.loads(run.stdout) for run in runs)
    compiled, libraries = first[0]
    assert compiled > 0
    assert first == [[compiled, libraries]] * 4
    assert second == [[0, libraries]] * 4


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[: len(entry) // 2], lambda entry: entry[:-1] + bytes([entry[-1] ^ 1])],
    ids=["empty", "cut off", "one bit changed"],
)
def test_a_damaged_entry_is_compiled_again_and_repaired(device, folder, damage):
    assert counts(device.description) == (1, 0)
    (entry,) = (folder / "programs").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert counts(device.description) == (1, 0)
    assert counts(device.description) == (0, 1)


def test_a_binary_that_the_driver_rejects_is_compiled_again(device, monkeypatch, folder):
    monkeypatch.setattr(cache, "read", lambda kind, key: b"a binary from another driver" * 10)
    assert counts(device.description) == (1, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no claims")
def test_a_claim_holds_other_processes_back_but_not_for_good(folder):
    script = """
        import time
        from anygpu.runtime import cache
        cache._CLAIM_SECONDS, naps = 1, []
        time.sleep = lambda seconds, sleep=time.sleep: naps.append(sleep(seconds))
        waited = []
        for key in ("released", "free", "held"):
            with cache.claimed(key):
                waited.append(bool(naps))
        print(json.dumps(waited))
    """
    with cache.claimed("held"):
        with cache.claimed("released"):
            pass
        assert answer(script) == [False, False, True]


def test_a_program_that_another_process_has_made_meanwhile_is_not_compiled(device, folder, monkeypatch):
    assert counts(device.description) == (1, 0)
    shutil.rmtree(folder / "kernels")
    monkeypatch.delattr(type(device.programs.driver), "compile")
    assert computes(Device(device.description))


def test_entries_are_kept_apart_by_kind_and_key(folder):
    cache.write("programs", "key", b"content")
    assert cache.read("programs", "key") == b"content"
    assert cache.read("programs", "other") is cache.read("verdicts", "key") is None
    assert len(list((folder / "programs").iterdir())) == 1


@pytest.mark.slow
def test_nothing_needs_a_writable_home(driver, tmp_path, monkeypatch):
    # Below a file, not even root can write.
    (tmp_path / "file").touch()
    home = tmp_path / "file" / "home"
    for name in ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "ANYGPU_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert answer("print(json.dumps(computes(discovery.open_device(0))))", HOME=home, **driver)

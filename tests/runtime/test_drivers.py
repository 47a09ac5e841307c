"""Which drivers a process loads, when some or all are missing or broken."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from scripts import answer, run_bare
from support import run_python

from anygpu.lang.capabilities import Identity
from anygpu.runtime import discovery, drivers, installations
from anygpu.runtime.description import Sighting
from anygpu.runtime.opencl import libraries

SYSTEM_POCL = Path("/etc/OpenCL/vendors/pocl.icd")
needs_system_pocl = pytest.mark.skipif(not SYSTEM_POCL.exists(), reason="needs Debian's pocl-opencl-icd")
pytestmark = pytest.mark.usefixtures("no_vulkan")

SURVEY = """
found = discovery.inventory()
print(json.dumps({
    "embedded": [description.embedded for description in found.descriptions],
    "problems": found.problems,
    "computes": bool(found.descriptions) and computes(discovery.open_device(0)),
}))
"""


def sighted(*kinds):
    return [Sighting(Identity(), kind) for kind in kinds]


def build_library(path, on_load, *options):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    headers = "".join(f"#include <{name}.h>\n" for name in ("fcntl", "signal", "unistd"))
    source = f"{headers}__attribute__((constructor)) void load(void) {{ {on_load} }}"
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def test_the_embedded_driver_serves_alone_and_says_so(vendors):
    process = run_bare("assert computes(discovery.open_device(0))", OCL_ICD_VENDORS=vendors)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("runs on the embedded CPU driver") == 1


def test_the_embedded_compiler_keeps_quiet_and_loses_nobodys_output(vendors, tmp_path):
    script = """
        from anygpu.runtime.driver_api import Effort
        from anygpu.runtime.opencl import pocl
        description = discovery.describe(0)
        wide = "__kernel void wide(__global double16 *x) { x[0] = fabs(x[1]); }"
        description.open_driver(description).compile(wide, Effort.FULL)
        with pocl.hiding_message_counts(description.handle):
            os.write(2, b"from another thread")
    """
    process = run_bare(script, OCL_ICD_VENDORS=vendors, POCL_CACHE_DIR=tmp_path / "pocl")
    assert (process.returncode, process.stderr) == (0, "from another thread")


@needs_system_pocl
def test_a_system_pocl_wins_over_the_embedded_one(vendors):
    shutil.copy(SYSTEM_POCL, vendors)
    assert answer(SURVEY, OCL_ICD_VENDORS=vendors) == {"embedded": [False], "problems": [], "computes": True}


@pytest.mark.parametrize("embedded", [True, pytest.param(False, marks=needs_system_pocl)])
def test_broken_drivers_are_skipped_and_explained(vendors, tmp_path, embedded):
    (tmp_path / "text.so").write_text("not a library")
    build_library(tmp_path / "crashing.so", "raise(SIGSEGV);")
    for name in ("crashing", "missing", "text"):
        (vendors / f"{name}.icd").write_text(f"{tmp_path / name}.so\n")
    (vendors / "empty.icd").touch()
    (vendors / "junk.icd").write_bytes(b"\x7fELF\0\xff\xfe")
    (vendors / "folder.icd").mkdir()
    if not embedded:
        shutil.copy(SYSTEM_POCL, vendors)
    found = answer(SURVEY, OCL_ICD_VENDORS=vendors)
    assert found["computes"]
    assert found["embedded"] == [embedded]
    crashing, missing, text = found["problems"]
    assert "crashing.so: it crashed a test process" in crashing
    assert "missing.so: it cannot be loaded" in missing
    assert "text.so: it cannot be loaded" in text
    assert all(problem.endswith("reinstall or remove it") for problem in found["problems"])


def test_a_driver_that_hangs_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(drivers, "_TRIAL_SECONDS", 1)
    verdict = drivers._judge("opencl", str(build_library(tmp_path / "hanging.so", "for (;;) pause();")))
    assert "did not run a small kernel within 1 s" in verdict.problem


def test_a_good_verdict_is_kept_until_the_library_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    problems = [None, "broken", None]
    monkeypatch.setattr(drivers, "_run_trial", lambda named: drivers.Verdict(*named, problems.pop(0)))
    library = tmp_path / "driver.so"
    library.touch()
    assert [drivers._judge("opencl", str(library)).problem for _ in range(2)] == [None, None]
    os.utime(library, (1, 1))
    assert [drivers._judge("opencl", str(library)).problem for _ in range(3)] == ["broken", None, None]


def test_a_verdict_holds_only_under_the_drivers_settings_that_earned_it(tmp_path, monkeypatch):
    def trial(named):
        has_cpu = named[1] == "embedded" or "RUSTICL_ENABLE" in os.environ
        return drivers.Verdict(*named, working=sighted("CPU") * has_cpu)

    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(drivers, "_run_trial", trial)
    monkeypatch.setattr(drivers, "_clash", lambda *_: None)
    monkeypatch.setattr(libraries, "installed", lambda: ["mesa"])
    monkeypatch.setattr(libraries, "embedded", lambda: "embedded")
    monkeypatch.setenv("RUSTICL_ENABLE", "llvmpipe")
    assert [verdict.library for verdict in drivers.survey()] == ["mesa"]
    monkeypatch.delenv("RUSTICL_ENABLE")
    assert [verdict.library for verdict in drivers.survey()] == ["mesa", "embedded"]


def test_of_two_drivers_that_clash_the_better_stays_and_a_good_set_is_tried_once(tmp_path, monkeypatch):
    kinds, trials = {"pocl": "CPU", "rocm": "discrete GPU", "embedded": "CPU"}, []

    def trial(*named):
        trials.append(names := tuple(name for _, name in named))
        problem = "it crashed" if {"pocl", "rocm"} <= set(names) else None
        return drivers.Verdict(*named[-1], problem, working=sighted(*map(kinds.get, names)))

    monkeypatch.setenv("ANYGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(drivers, "_run_trial", trial)
    monkeypatch.setattr(libraries, "installed", lambda: ["pocl", "rocm"])
    monkeypatch.setattr(libraries, "embedded", lambda: "embedded")
    for _ in range(2):
        problems = {verdict.library: verdict.problem for verdict in drivers.survey()}
        assert problems == {"pocl": "it works alone, but beside rocm it crashed", "rocm": None, "embedded": None}
    assert trials.count(("rocm", "embedded")) == 1


@pytest.mark.slow
def test_libraries_that_abort_only_together_never_share_the_process(vendors, tmp_path):
    # Like LLVM's options, a descriptor belongs to the whole process, and each library insists on taking it.
    on_load = "if (fcntl(99, F_GETFD) >= 0) raise(SIGABRT); dup2(2, 99);"
    for name in ("first", "second"):
        (vendors / f"{name}.icd").write_text(f"{build_library(tmp_path / f'{name}.so', on_load)}\n")
    found = answer(SURVEY, OCL_ICD_VENDORS=vendors)
    (problem,) = found["problems"]
    assert found["computes"]
    assert "second.so: it works alone, but beside" in problem and "first.so it crashed" in problem


def test_a_driver_whose_only_device_fails_stays_out_of_the_process(monkeypatch):
    failed = drivers.Verdict("opencl", "old.so", device_problems={"processor": "it cannot run a small kernel"})
    loaded = []
    monkeypatch.setattr(drivers, "survey", lambda *_, **__: [failed, drivers.Verdict("opencl", "new.so")])
    monkeypatch.setattr(libraries, "describe", lambda chosen: loaded.extend(chosen) or [])
    assert discovery._survey().problems == ["Skipped the device processor of old.so: it cannot run a small kernel"]
    assert loaded == ["new.so"]


def test_the_embedded_driver_needs_no_linker(vendors, tmp_path):
    found = answer(SURVEY, OCL_ICD_VENDORS=vendors, PATH=tmp_path, ANYGPU_CACHE_DIR=tmp_path, POCL_CACHE_DIR=tmp_path)
    assert found["embedded"] == [True] and not found["problems"]


def test_with_no_driver_pytorch_raises_and_names_the_remedy(vendors):
    script = """
        import torch, anygpu
        from anygpu.runtime.driver_api import Effort
        from anygpu.runtime.opencl import pocl
        pocl.embedded_driver = lambda: None
        assert not torch.anygpu.is_available() and torch.anygpu.device_count() == 0
        torch.manual_seed(0)
        torch.ones(2, requires_grad=True).sum().backward()
        try:
            torch.ones(2).to("anygpu")
        except RuntimeError as error:
            print(error)
    """
    process = run_python(script, OCL_ICD_VENDORS=str(vendors))
    assert process.returncode == 0, process.stderr
    assert "no usable device" in process.stdout
    assert "pocl-opencl-icd" in process.stdout


@needs_system_pocl
def test_nvidias_library_is_found_without_its_icd_file(vendors, tmp_path):
    # A library offers the symbols of those it links, so this one is PoCL under NVIDIA's name.
    build_library(tmp_path / "libnvidia-opencl.so.1", "", "-Wl,--no-as-needed", f"-l:{SYSTEM_POCL.read_text().strip()}")
    found = answer(SURVEY, OCL_ICD_VENDORS=vendors, LD_LIBRARY_PATH=tmp_path)
    assert found == {"embedded": [False], "problems": [], "computes": True}


def test_nvidias_library_is_found_in_the_linkers_index(tmp_path, monkeypatch):
    monkeypatch.setattr(installations, "LINKER_INDEX", tmp_path / "ld.so.cache")
    installations.LINKER_INDEX.write_bytes(b"libc.so.6\0/opt/nvidia/libnvidia-opencl.so.1\0")
    assert libraries._unregistered() == ["libnvidia-opencl.so.1"]


def test_an_unannounced_nvidia_library_that_crashes_is_skipped(vendors, tmp_path):
    build_library(tmp_path / "libnvidia-opencl.so.1", "raise(SIGSEGV);")
    found = answer(SURVEY, OCL_ICD_VENDORS=vendors, LD_LIBRARY_PATH=tmp_path)
    assert found["computes"]
    assert "libnvidia-opencl.so.1: it crashed" in found["problems"][0]


def test_the_loaders_settings_are_left_as_they_were(vendors):
    script = """
        names = "OCL_ICD_VENDORS", "PYOPENCL_HOME", "OCL_ICD_FILENAMES"
        before = [os.environ.get(name) for name in names]
        discovery.inventory()
        print(json.dumps([before, [os.environ.get(name) for name in names]]))
    """
    before, after = answer(script, OCL_ICD_VENDORS=vendors)
    assert after == before

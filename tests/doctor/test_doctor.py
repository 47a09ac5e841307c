"""`anygpu doctor`, on this driver and on one with planted faults."""

import getpass
import json
import platform
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import plant_faults
from typer.testing import CliRunner

from anygpu.cli import app
from anygpu.doctor import checks, child, diagnosis
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.settings import choice as matmul
from anygpu.families.matmul.settings import space
from anygpu.lang.capabilities import Identity
from anygpu.lang.dtypes import float16, float32
from anygpu.runtime import discovery, examination, findings
from anygpu.runtime.examiner import Fault, Unable
from anygpu.runtime.findings import Findings
from anygpu.tuning import results

REPORT = Path("anygpu-doctor.md")
HALF = "mma.m16n8k16.float16"


@pytest.fixture(autouse=True)
def _apart(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "directory", lambda: tmp_path / "state" / "doctor")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def plant(monkeypatch):
    return partial(plant_faults, monkeypatch, diagnosis, "planted_driver")


@pytest.fixture
def pretend(monkeypatch):
    """No child: `fails(name, paths that are off)` decides each check."""

    def install(fails):
        def ask(_, name, turned_off):
            asked.append((name, set(turned_off)))
            if failure := fails(name, turned_off):
                raise failure if isinstance(failure, Exception) else Fault("is wrong")

        asked = []
        monkeypatch.setattr(diagnosis.Doctor, "_ask", ask)
        return asked

    return install


def doctor(*names, status, device="0"):
    arguments = ["doctor", "--device", device, *(word for name in names for word in ("--check", name))]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def reopened(monkeypatch, index=0):
    """The device as a later process would open it."""
    with monkeypatch.context() as patch:
        patch.setattr(discovery, "_inventory", replace(discovery.inventory(), opened={}))
        return discovery.open_device(index)


def found(index=0):
    return findings.read(discovery.describe(index).capabilities.identity)


def test_the_child_examines_the_device_that_was_meant_or_none(monkeypatch):
    real = discovery.describe(0)
    other = replace(real, capabilities=replace(real.capabilities, identity=Identity("another", "driver")))
    first, second = discovery.numbered([replace(real, handle=handle) for handle in ("first card", "second card")])
    monkeypatch.setattr(examination, "Device", lambda description: SimpleNamespace(description=description))

    def examined(*descriptions):
        monkeypatch.setattr(discovery, "_inventory", discovery.Inventory(list(descriptions), []))
        return child._open(second.capabilities).description.handle

    assert [examined(first, second), examined(first, other), examined(first)] == ["second card", *["first card"] * 2]
    with pytest.raises(SystemExit, match="was not found"):
        examined(other, other)


@pytest.mark.exhaustive
def test_this_driver_passes():
    """`.ci/portability` does the same on a driver that compiles faster."""
    assert re.search(r"\b(\d\d) of \1 checks passed", doctor(status=0))
    assert discovery.describe(0).name in REPORT.read_text(encoding="utf-8")
    assert not findings.directory().exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_wrong_function_and_a_crash_are_caught_and_reported_anonymously(plant, monkeypatch, caplog):
    plant({"log(": "log2(", "lgamma(": "crash"})
    doctor("element-wise", "special functions", "copies", status=1)
    report = REPORT.read_text(encoding="utf-8")
    assert re.search(r"FAILED +element-wise +differs from the CPU", report)
    assert re.search(r"FAILED +special functions +crashed its process .*<name> on <name> broke <path>", report)
    assert re.search(r"ok +copies", report)
    assert not any(f" {private} " in report for private in (getpass.getuser(), platform.node(), str(Path.home())))
    reopened(monkeypatch)
    assert "element-wise; special functions" in caplog.text
    assert found().turned_off == {"all kernels in loops"}


@pytest.mark.slow
def test_fast_paths_that_fail_are_turned_off(plant, monkeypatch):
    plant({"attend_kernel": "idle", "fourier_in": "crash"})
    output = doctor("float32 attention", "long convolutions", status=0)
    assert output.count("repaired") == 2
    assert reopened(monkeypatch).capabilities.turned_off == {findings.FUSED_ATTENTION, findings.SPECTRAL_CONVOLUTION}


@pytest.mark.slow
def test_a_wrong_matrix_instruction_leaves_fma(monkeypatch):
    monkeypatch.setattr(diagnosis, "CHILD", "planted_instruction")
    monkeypatch.setenv("PLANTED", json.dumps({"mfma.16x16x16.float16": "wrong"}))
    monkeypatch.setenv("ANYGPU_DEVICES", "0@cdna3")
    monkeypatch.setattr(discovery, "_inventory", None)
    assert "computed a known product wrongly" in doctor("mfma.16x16x16.float16", status=0)
    schedule, _ = matmul.choose(Shape(1, 64, 64, 64), float16, discovery.open_device(0).capabilities)
    assert schedule.atom.name.startswith("fma")


@pytest.mark.slow
def test_a_hang_is_caught(plant, monkeypatch):
    plant({"__kernel": "hang"})
    monkeypatch.setattr(diagnosis, "PATIENCE_SECONDS", 1)
    assert "did not finish within 1 s" in doctor("integers", status=1)


def test_the_cheapest_remedy_is_chosen_and_what_it_reroutes_is_checked_again(pretend):
    asked = pretend(lambda name, off: name == "float16 convolutions" and "cp.async" not in off)
    doctor(status=0, device="2")
    assert found(2) == Findings(frozenset({"cp.async"}))
    assert "turned off: cp.async" in CliRunner().invoke(app, ["devices"], env={"COLUMNS": "200"}).stdout
    assert ("float16 products", {"cp.async"}) in asked
    assert [name for name, _ in asked].count("scans") == 1


def test_paths_that_fail_together_go_together(pretend):
    both = {findings.MATRIX_ATTENTION, findings.FUSED_ATTENTION}
    pretend(lambda name, off: not both <= off)
    doctor("float16 attention", status=0, device="2")
    assert found(2).turned_off == both


def test_only_a_whole_run_turns_a_path_back_on(pretend):
    pretend(lambda name, off: name == "scans" or (name == HALF and HALF not in off))
    doctor(status=1, device="2")
    assert (found(2), found(0)) == (({HALF, "all kernels in scan"}, {"scans"}), Findings())
    pretend(lambda *_: False)
    assert HALF in doctor("scans", status=0, device="2")
    assert found(2) == ({HALF, "all kernels in scan"}, set())
    pretend(lambda name, _: name == HALF and Unable("there is too little free memory"))
    assert f"Could not check: {HALF}" in doctor(status=1, device="2")
    assert found(2) == ({HALF, "all kernels in scan"}, set())
    pretend(lambda *_: False)
    doctor(status=0, device="2")
    assert found(2) == Findings()


def test_a_check_is_not_held_against_loops_where_a_family_that_it_runs_has_failed(pretend):
    pretend(lambda name, _: name in ("CTC", "losses"))
    doctor(status=1)
    assert found() == ({"all kernels in ctc"}, {"CTC", "losses"})


def test_safer_code_repairs_a_family(pretend):
    pretend(lambda name, off: name == "sorting" and "optimisation in sort" not in off)
    assert "turned off: optimisation in sort" in doctor("sorting", status=0)


def test_tuned_schedules_can_be_turned_off(monkeypatch):
    capabilities = discovery.describe(0).capabilities
    tuned = {"float32": {"large": results.Result(next(iter(space.candidates(float32, capabilities))), 2)}}
    monkeypatch.setattr(results, "_sources", lambda _: [{"matmul": tuned}])
    checks.checks(capabilities)[findings.TUNED_SCHEDULES].check(discovery.open_device(0))
    assert space.TABLE.schedule_for("large", float32, capabilities)
    assert not space.TABLE.schedule_for("large", float32, findings.without(capabilities, {findings.TUNED_SCHEDULES}))


def test_findings_that_cannot_be_kept_are_a_failure(pretend):
    Path("state").touch()
    pretend(lambda name, off: not off)
    assert "NOTHING IS TURNED OFF" in doctor("long convolutions", status=1)
    assert "repaired" in REPORT.read_text(encoding="utf-8")


def test_bad_options_are_refused_before_any_check(pretend):
    asked = pretend(lambda *_: False)
    assert "voodoo" in doctor("voodoo", status=2)
    assert "there is no device" in doctor(status=1, device="77")
    REPORT.write_text("my notes")
    doctor(status=2)
    assert (REPORT.read_text(), asked) == ("my notes", [])


@pytest.mark.parametrize("wrong", [[1, torch.nan, torch.inf], [1, 2, 3], [1.001, 2, torch.inf], [1, 2]])
def test_the_comparison_lets_nothing_through(wrong):
    def case(given):
        return given(torch.tensor([1, 2, torch.inf] if given(torch.ones(1)).is_cpu else wrong, dtype=torch.float32))

    with pytest.raises(Fault):
        checks._against_cpu(case, None)

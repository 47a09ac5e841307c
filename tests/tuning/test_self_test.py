"""The first-use self-test. Emulated instructions stand in for real ones."""

from dataclasses import replace

import pytest
import torch
from matrix_units import emulating
from offline import nvidia

from anygpu.families import self_test
from anygpu.families.attention import settings
from anygpu.families.attention.record import proven_for
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.record import MATMUL
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.schedules.persistent import Persistent
from anygpu.families.matmul.settings import choice as matmul
from anygpu.families.matmul.settings.float32 import Packing, compensation
from anygpu.lang.atoms.hopper_copies import TENSOR_COPIES
from anygpu.lang.dtypes import bfloat16, float16, float32
from anygpu.runtime import discovery
from anygpu.runtime.findings import COMPENSATION, LARGE_LOCAL_MEMORY
from anygpu.runtime.instructions import nvidia_large_local_bytes

proven = MATMUL.proven
HALF, BRAIN, SINGLE = "mfma.16x16x16.float16", "mfma.16x16x16.bfloat16", "mfma.16x16x4.float32"


def untested(*instructions, profile="cdna3", **changes):
    capabilities = emulating(profile).capabilities
    names = frozenset(instructions) or capabilities.instructions
    return replace(capabilities, instructions=names, needs_self_test=True, **changes)


def atom(dtype, capabilities):
    return matmul.choose(Shape(1, 64, 64, 64), dtype, proven(capabilities))[0].atom.name


def test_one_child_proves_all_paths_once_for_each_driver(children, caplog):
    capabilities = untested(HALF, SINGLE)
    assert [atom(dtype, capabilities) for dtype in (float16, float32)] == [HALF, SINGLE]
    self_test._proven.clear()
    assert proven(capabilities).instructions == {HALF, SINGLE}
    assert (len(children), caplog.text) == (1, "")
    proven(replace(capabilities, identity=capabilities.identity._replace(driver="newer")))
    assert len(children) == 2


def test_a_wrong_atom_and_a_crash_leave_fma_and_the_working_path(plant, children, caplog):
    plant({BRAIN: "crash", HALF: "wrong"})
    capabilities = untested()
    assert [atom(dtype, capabilities) for dtype in (bfloat16, float16, float32)] == ["fma.4x4.float32"] * 2 + [SINGLE]
    (warning,) = caplog.messages
    assert f"{BRAIN} crashed its process" in warning
    assert "the compiler's last words" in warning
    assert f"{HALF} computed a known product wrongly" in warning
    self_test._proven.clear()
    children.clear()
    assert proven(capabilities).instructions == {SINGLE}
    assert not children


def test_float32_sums_that_drift_toward_zero_fail(plant):
    plant({SINGLE: "truncates"})
    assert not proven(untested(SINGLE)).instructions


@pytest.mark.parametrize("flushes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_float32_is_split_only_if_the_pieces_keep_their_bits(plant, caplog, flushes):
    plant({COMPENSATION: "flushes"} if flushes else {})
    capabilities = proven(untested(HALF, compensates=True, local_bytes=64 << 10))
    assert capabilities.instructions == {HALF}
    assert (compensation(Shape(1, 256, 256, 256), Packing(0, 2), True, capabilities) is None) == flushes
    assert (f"{COMPENSATION} computed a known product wrongly" in caplog.text) == flushes


@pytest.mark.slow
def test_tensor_copies_that_would_hang_leave_wgmma_with_the_staged_schedule(plant, caplog):
    plant({TENSOR_COPIES: "starves"})
    capabilities = untested(TENSOR_COPIES, "wgmma.float16", profile="hopper", compensates=False)
    shape = Shape(1, 256, 256, 256)
    before, after = (matmul.choose(shape, float16, each)[0] for each in (capabilities, proven(capabilities)))
    assert (type(before), type(after), after.atom.name) == (Persistent, GpuSchedule, "wgmma.float16")
    assert f"{TENSOR_COPIES} computed a known product wrongly" in caplog.text


def test_local_memory_that_the_driver_refuses_is_given_up(monkeypatch):
    monkeypatch.setattr(self_test, "_failing", lambda answers, *_: [LARGE_LOCAL_MEMORY])
    capabilities = replace(nvidia((8, 6)), large_local_bytes=nvidia_large_local_bytes((8, 6)), needs_self_test=True)
    shape = Shape(1, 4096, 4096, 4096)
    before, after = (matmul.choose(shape, float16, each)[0] for each in (capabilities, proven(capabilities)))
    assert after.local_bytes <= 48 << 10 < before.local_bytes <= 99 << 10
    assert after.atom == before.atom


def test_a_refused_launch_costs_only_the_large_local_memory_and_is_remembered(plant, children, caplog):
    plant({LARGE_LOCAL_MEMORY: "refused"})
    capabilities = untested(HALF, large_local_bytes=99 << 10)
    for _ in range(2):
        self_test._proven.clear()
        assert (proven(capabilities).instructions, proven(capabilities).large_local_bytes) == ({HALF}, 0)
    assert (len(children), caplog.text) == (1, "")


def test_a_shortage_keeps_what_has_passed_before(plant):
    plant({COMPENSATION: "short"})
    capabilities = proven(untested(HALF, compensates=True, local_bytes=64 << 10))
    assert (capabilities.instructions, capabilities.compensates) == ({HALF}, False)


def test_a_hang_fails(plant, monkeypatch, caplog):
    plant({HALF: "hang"})
    monkeypatch.setattr(self_test, "PATIENCE_SECONDS", 0.2)
    assert not proven(untested(HALF)).instructions
    assert "did not finish" in caplog.text


def test_an_instruction_that_the_compiler_rejects_fails(caplog):
    assert not proven(untested(HALF, emulated=False)).instructions
    assert f"{HALF} did not run" in caplog.text


def test_no_verdict_is_kept_if_the_child_cannot_open_the_device(children, caplog):
    capabilities = untested()
    capabilities = replace(capabilities, identity=capabilities.identity._replace(chip="Voodoo"))
    for _ in range(2):
        self_test._proven.clear()
        assert not proven(capabilities).instructions
    assert len(children) == 2
    assert "Voodoo was not found" in caplog.text


def test_no_verdict_is_kept_if_the_child_is_stopped(plant):
    plant({HALF: "stopped"})
    assert not proven(untested(HALF)).instructions
    self_test._proven.clear()
    plant({})
    assert proven(untested(HALF)).instructions == {HALF}


def test_only_a_product_starts_the_test(monkeypatch):
    asked = []
    monkeypatch.setattr(self_test, "_failing", lambda *arguments: asked.append(arguments) or [])
    device = discovery.open_device(0)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, instructions=frozenset({"unknown"})))
    x = torch.ones(13, 29).to("anygpu")
    assert (x + x).sum().item() == 2 * 13 * 29
    assert not asked
    assert (x @ x.t()).cpu().eq(29).all()
    assert len(asked) == 1


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["volta", "turing", "ampere", "rdna3", "rdna4", "cdna1", "alchemist", "battlemage"])
def test_every_twin_passes(profile):
    assert proven(untested(profile=profile)).instructions == emulating(profile).capabilities.instructions


@pytest.mark.slow
@pytest.mark.parametrize("planted", [{}, {"shuffle": "wrong"}])
def test_attention_has_a_test_of_its_own(plant, caplog, planted):
    plant(planted)
    capabilities = untested("mma.m16n8k16.float16", "ldmatrix", "cp.async", profile="ampere")
    sizes = settings.Sizes(1, 1, 1, 64, 64, 16, 16)
    schedules = settings.on_matrix_units(sizes, float16, proven_for(sizes, float16, capabilities))
    assert (schedules is None) == bool(planted) == ("attention computed a known answer wrongly" in caplog.text)
    assert atom(float16, capabilities) == "mma.m16n8k16.float16"

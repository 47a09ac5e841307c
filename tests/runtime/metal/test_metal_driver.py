"""The driver against an imitation of Metal, and that imitation against PyObjC's description of the framework."""

import gc
import platform
import re
import runpy
import subprocess
import sys
import zipfile
from unittest import mock

import fake_metal
import launching
import numpy as np
import pytest

from anygpu.lang.arguments import Buffer
from anygpu.lang.control import group_id
from anygpu.lang.dtypes import int32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError, DeviceLostError, OutOfDeviceMemory, Unsuitable
from anygpu.runtime.metal import libraries


def adding_one(source, target):
    target[group_id()] = source[group_id()] + 1


def subtracting_one(source, target):
    target[group_id()] = source[group_id()] - 1


def call(source, target, kernel=adding_one):
    return KernelCall(kernel, (Buffer(source, int32), Buffer(target, int32)), 4, 1)


def zeros(device, count):
    blocks = [device.allocator.allocate(16) for _ in range(count)]
    for block in blocks:
        device.write(block, 0, np.zeros(4, np.int32))
    device.synchronize()
    return blocks


def first_of(device, block):
    device.read(block, 0, found := np.empty(4, np.int32))
    return found[0]


def test_only_apples_chips_are_described_and_with_metals_limits(chip):
    (found,) = libraries.describe([libraries.SYSTEM])
    limits = found.capabilities
    assert (found.title, found.kind, found.driver) == ("Apple M2 Pro (Metal)", "integrated GPU", "macOS 26.1")
    assert (limits.compute_units, limits.group_size, limits.local_bytes) == (16, 1024, 32 << 10)
    assert (limits.buffer_bytes, limits.memory_bytes) == (chip.maxBufferLength(), chip.recommendedMaxWorkingSetSize())
    assert limits.flushes_subnormals and limits.has_watchdog and limits.needs_self_test
    assert not (limits.float64 or limits.wide_atomics)


def test_what_is_missing_is_named(chip, monkeypatch):
    libraries.load(libraries.SYSTEM)
    monkeypatch.setitem(sys.modules, "Metal", None)
    with pytest.raises(OSError, match="pip install pyobjc-framework-Metal"):
        libraries.load(libraries.SYSTEM)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("14.7", (), "arm64"))
    with pytest.raises(OSError, match=r"macOS 15 or later for Metal, and this is 14\.7"):
        libraries.load(libraries.SYSTEM)


def test_only_dependent_launches_have_a_barrier_between_them(mac, chip):
    a, b, c, d = zeros(mac, 4)
    for source, target in ((a, b), (a, c), (b, d), (c, a)):
        mac.run(call(source, target))
    mac.marker()
    assert [len(wave) for wave in chip.pending[-1].encoder.waves] == [2, 2]
    assert [first_of(mac, block) for block in (a, b, c, d)] == [2, 1, 1, 2]


def test_a_chain_of_launches_crosses_batches_and_survives_ctrl_c(mac, chip):
    blocks = zeros(mac, 2)
    for turn in range(100):
        mac.run(call(blocks[turn % 2], blocks[1 - turn % 2]))
    chip.before_dispatch = mock.Mock(side_effect=[None, KeyboardInterrupt, *[None] * 9])
    with pytest.raises(KeyboardInterrupt):
        mac.synchronize()
    assert first_of(mac, blocks[0]) == 100


def test_kernels_that_are_compiled_together_each_find_their_arguments(mac):
    a, b, c = zeros(mac, 3)
    calls = call(a, b), call(a, c, subtracting_one)
    mac.programs.kernels(calls)
    for each in calls:
        mac.run(each)
    assert [first_of(mac, block) for block in (b, c)] == [1, -1]


@pytest.mark.parametrize(("offset", "size"), [(0, 300_001), (3, 4099), (16, 1), (0, 0)])
def test_copies_move_exactly_their_bytes(mac, offset, size):
    data = np.random.default_rng(0).integers(1, 256, size).astype(np.uint8)
    block, stage = mac.allocator.allocate(offset + size + 32), mac.stages.take(offset + size + 32)
    mac.write(block, offset, data)
    stage.fetch(block, 0, offset + size + 32)
    stage.wait()
    np.testing.assert_array_equal(stage.host[: offset + size + 32], np.pad(data, (offset, 32)))


def test_a_buffer_goes_with_its_last_user(mac, chip):
    block = mac.allocator.allocate(64 << 20)
    mac.run(call(block, *zeros(mac, 1)))
    mac.allocator.release(block)
    del block
    mac.synchronize()
    mac.empty_cache()
    gc.collect()
    assert max(buffer.size for buffer in chip.buffers) < 64 << 20


def test_profiling_gives_the_times_of_the_command_buffers(mac):
    blocks, runs = zeros(mac, 2), []
    with mac.profiling(runs):
        mac.run(call(*blocks))
        mac.run(call(*blocks))
    assert [(run.start, run.seconds) for run in runs] == [(0, 0.25), (0.5, 0.25)]


def test_a_source_that_metal_rejects_is_a_build_error(mac):
    source = (
        """void f() { __intrinsic_asm "nonsense()"; }\n[shader("compute")] [numthreads(1, 1, 1)]\nvoid k() { f(); }"""
    )
    with pytest.raises(BuildError, match=r"Metal's compiler rejected a kernel: .*nonsense"):
        mac.programs.driver.compile(source, Effort.FULL)


def test_a_pipelines_smaller_limit_asks_for_another_plan(mac, chip):
    chip.group_limit = 384
    with pytest.raises(Unsuitable, match="allows it 384 work-items") as refusal:
        launching.run(adding_one, np.zeros(1, np.int32), np.zeros(1, np.int32), group_size=512, device=mac)
    assert refusal.value.group_size == 384


def test_refused_memory_is_a_shortage_that_can_be_survived(mac, chip):
    chip.free_bytes = 32 << 20
    with pytest.raises(OutOfDeviceMemory):
        mac.allocator.allocate(64 << 20)
    assert first_of(mac, *zeros(mac, 1)) == 0


def test_an_aborted_command_loses_the_device_and_says_why(mac, chip):
    mac.run(call(*zeros(mac, 2)))
    chip.abort_with = "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout)"
    for _ in range(2):
        with pytest.raises(DeviceLostError, match=r"Apple M2 Pro .*GPU Timeout"):
            mac.synchronize()


@pytest.mark.slow
def test_the_imitation_has_pyobjcs_selectors_types_and_constants(tmp_path):
    wanted = "--no-deps", "--only-binary=:all:", "--platform=macosx_15_0_universal2", "pyobjc-framework-Metal"
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", f"--dest={tmp_path}", *wanted], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive, mock.patch.dict(sys.modules, objc=(objc := mock.MagicMock())):
        described = runpy.run_path(archive.extract("Metal/_metadata.py", tmp_path))
    assert "MTLCopyAllDevices" in described["functions"]
    constants = {name: int(value) for name, value in re.findall(r"\$(\w+)@(\d+)(?=\$)", described["enums"])}
    assert {name: constants[name] for name in fake_metal.CONSTANTS} == fake_metal.CONSTANTS
    calls = (each.args for each in objc.registerMetaDataForSelector.call_args_list)
    methods = {name.decode(): method for owner, name, method in calls if owner == b"NSObject"}
    for name, codes in fake_metal.SELECTORS.items():
        parts = methods[name]["retval"], *methods[name].get("arguments", {}).values()
        assert tuple(part["type"].decode() for part in parts) == codes, name
        # PyObjC gives a pair only for an argument that it knows to be an output.
        assert (parts[-1].get("type_modifier") == b"o") == name.endswith("error:"), name
        # Releases that lacked this never freed a buffer.
        assert parts[0].get("already_retained", False) == name.startswith("new"), name

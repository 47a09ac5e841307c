"""Which matrix instructions are found on which chip."""

import ctypes
import sys
from types import SimpleNamespace

import pyopencl as cl
import pytest

from anygpu.runtime import discovery
from anygpu.runtime.instructions import nvidia_instructions
from anygpu.runtime.opencl import properties
from anygpu.runtime.opencl.properties import builtin_instructions, query_words

AMD, INTEL = "cl_amd_device_attribute_query", "cl_intel_subgroup_matrix_multiply_accumulate"


def device(name, extensions, platform="vendor", **more):
    return SimpleNamespace(name=name, extensions=extensions, platform=SimpleNamespace(name=platform), **more)


def for_float16(names):
    return next((name.removesuffix(".float16") for name in names if name.endswith(".float16")), None)


@pytest.mark.parametrize(
    ("generation", "name", "expected"),
    [
        ((6, 1), "GeForce GTX 1080", None),
        ((7, 0), "Tesla V100-SXM2-16GB", "mma.m8n8k4"),
        ((7, 5), "Tesla T4", "mma.m16n8k8"),
        ((7, 5), "NVIDIA GeForce GTX 1660 Ti", None),
        ((8, 9), "NVIDIA L4", "mma.m16n8k16"),
    ],
)
def test_nvidia(generation, name, expected):
    found = nvidia_instructions(generation, name)
    assert for_float16(found) == expected
    assert any(each.endswith(("bfloat16", "tfloat32")) for each in found) == (generation >= (8, 0))


@pytest.mark.parametrize(
    ("name", "wave", "expected"),
    [
        ("gfx1100", 32, "wmma.rdna3"),
        ("gfx1151", 32, "wmma.rdna3"),
        ("gfx1100", 64, None),
        ("gfx1201", 32, "wmma.rdna4"),
        ("gfx1030", 32, None),
        ("gfx906:sramecc+:xnack-", 64, None),
        ("gfx90c", 64, None),
        ("gfx90a:sramecc+:xnack-", 64, "mfma.16x16x16"),
        ("gfx1300", 32, None),
    ],
)
def test_amd(name, wave, expected):
    assert for_float16(builtin_instructions(device(name, AMD, wavefront_width_amd=wave))) == expected


def test_mesa_has_no_builtins():
    assert not builtin_instructions(device("gfx1100", AMD, "rusticl", wavefront_width_amd=32))


@pytest.mark.parametrize(
    ("extensions", "features", "subgroups", "expected"),
    [
        pytest.param(INTEL, [3], [8, 16, 32], "dpas.8x8x16", id="Alchemist"),
        pytest.param(INTEL, [3], [16, 32], "dpas.8x16x16", id="Battlemage"),
        pytest.param(INTEL, [1], [8, 16, 32], None, id="Meteor Lake"),
        pytest.param("", [1], [8, 16, 32], None, id="Tiger Lake"),
        pytest.param(INTEL, [3], [], None, id="no answer"),
    ],
)
def test_intel(monkeypatch, extensions, features, subgroups, expected):
    monkeypatch.setattr(properties, "query_words", lambda _, number: {0x4256: features, 0x4108: subgroups}[number])
    assert for_float16(builtin_instructions(device("Intel(R) Graphics", extensions))) == expected


def test_properties_that_pyopencl_has_no_name_for():
    handle = discovery.describe(0).handle
    assert query_words(handle, cl.device_info.MAX_WORK_ITEM_SIZES) == handle.max_work_item_sizes
    assert query_words(handle, 0x7FFF) == []


@pytest.mark.skipif(sys.platform != "linux", reason="imitates Windows on Linux")
def test_on_windows_they_are_asked_of_the_loader_in_pyopencls_wheel(monkeypatch, tmp_path):
    handle = discovery.describe(0).handle
    (tmp_path / "pyopencl.libs").mkdir()
    (tmp_path / "pyopencl.libs" / "opencl-9c0d85.dll").symlink_to(cl._cl.__file__)
    monkeypatch.setattr(cl, "__file__", str(tmp_path / "pyopencl" / "__init__.py"))
    monkeypatch.setattr(ctypes, "WinDLL", ctypes.CDLL, raising=False)
    monkeypatch.setattr(properties, "sys", SimpleNamespace(platform="win32"))
    assert query_words(handle, cl.device_info.MAX_WORK_ITEM_SIZES) == handle.max_work_item_sizes

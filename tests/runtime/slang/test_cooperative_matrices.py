"""Cooperative matrices: run on the Vulkan driver at hand, and compiled for the shapes of other chips."""

import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import offline
import pytest
import torch
from cooperative_chips import CHIPS

from anygpu.backend.operators.attention.fused import BACKWARD, FORWARD
from anygpu.families.attention.known_answer import KnownAttention
from anygpu.families.matmul import known_answer
from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.settings.tilings import matrix_unit
from anygpu.lang.arguments import Buffer
from anygpu.lang.atoms import cooperative
from anygpu.lang.control import barrier, thread_id
from anygpu.lang.dialects.slang import Slang
from anygpu.lang.dtypes import float16, float32_pieces, uint8, uint16, uint32, uint64
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array
from anygpu.runtime.device import Device
from anygpu.runtime.instructions import cooperative_instructions
from anygpu.runtime.profiles import PROFILES
from anygpu.runtime.slang import matrices, spirv


@pytest.fixture(scope="module")
def vulkan(description):
    """In place of the usual one: with its matrices, however slow, and with local memory in vectors."""
    capabilities = replace(PROFILES["matrices"](description.capabilities), argument_bytes=4096, compensates=True)
    return Device(replace(description, capabilities=capabilities))


@pytest.fixture
def unit(vulkan):
    if not cooperative.offered(float16, vulkan.capabilities):
        pytest.skip("this driver has no cooperative matrices")
    return matrix_unit(float16, vulkan.capabilities)


def through_local_memory(given, found, stored_as, loaded_as, width):
    """Whole vectors go in, then single elements over them, and all comes out reversed."""
    memory, item = array("local", uint8, 16 * 32, "memory"), thread_id()
    memory.view(uint32).store(4 * item, given.view(uint32).load(4 * item, 4, aligned=True), aligned=True)
    barrier()
    (memory.view(stored_as) + 3)[item] = item.to(stored_as)
    barrier()
    at = (31 - item) * width
    loaded = (memory.view(loaded_as) + width).load(at, width, aligned=True)
    found.view(loaded_as).store(item * width, loaded)


@pytest.mark.parametrize(
    ("stored_as", "loaded_as", "width"),
    [(uint32, uint8, 1), (uint32, uint16, 4), (uint16, uint64, 1), (uint8, uint32, 2)],
    ids=str,
)
def test_a_pool_of_vectors_takes_accesses_of_any_size(run, stored_as, loaded_as, width):
    given = np.random.default_rng(0).integers(0, 256, 512, np.uint8)
    expected, found = given.copy(), np.zeros(32 * width, loaded_as.name)
    expected.view(stored_as.name)[3:35] = range(32)
    run(through_local_memory, given, found, stored_as, loaded_as, width, group_size=32)
    assert (found.reshape(32, width) == expected.view(loaded_as.name).reshape(-1, width)[32:0:-1]).all()


@pytest.mark.parametrize(
    ("scalar", "cells"), [(False, "vector<uint, 4> memory_pool0[32]"), (True, "memory_pool0[128]")]
)
def test_cells_are_vectors_unless_scalars_are_faster(scalar, cells):
    call = KernelCall(through_local_memory, (Buffer("a", uint8), Buffer("b", uint8), uint32, uint32, 1), 1, 32)
    assert cells in call.source(replace(offline.GENERIC, in_software=scalar), Slang)


def cooperating(device):
    return {kernel.source for kernel, _ in device.programs._kernels.values() if "CoopMat" in kernel.source}


@pytest.mark.parametrize(
    "check",
    [
        pytest.param(
            lambda device, unit: known_answer.prove_schedule(device, float16, unit.schedule(unit.tiers[0][0])),
            id="product",
        ),
        *(
            pytest.param(check, id=name, marks=pytest.mark.exhaustive)
            for name, check in {
                "convolutions": lambda device, _: known_answer.convolutions(device, float16, 8),
                "float32 in pieces": lambda device, unit: known_answer.prove_schedule(
                    device, float32_pieces, unit.schedule(unit.in_pieces[0], TwoPieces)
                ),
            }.items()
        ),
    ],
)
def test_products(vulkan, unit, check):
    before = cooperating(vulkan)
    check(vulkan, unit)
    assert cooperating(vulkan) > before


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_attention(vulkan, unit, backward):
    before = cooperating(vulkan)
    known = KnownAttention(vulkan, float16, 2, 53, (16, 16), is_causal=True)
    launch, error = known.compile(forward=not backward, backward=backward)
    launch()
    assert error() < 1e-3
    assert len(cooperating(vulkan) - before) == 1 + backward


#: SPIR-V's capabilities that the features of `Chip` and `Matrices` allow, beside the float modes: Shader, three
#: types of float, three of integer, 16-bit and 8-bit storage, the memory model, addresses, and the matrices.
ENABLED = {1, 9, 10, 5116, 11, 22, 39, 4433, 4448, 5345, 5346, 5347, 6022, 5118}


def assert_valid(slang, capabilities, calls, count):
    if not shutil.which("spirv-val"):
        pytest.skip("spirv-val is not installed")
    sources = [source for call in calls if "CoopMat" in (source := call.source(capabilities, Slang))]
    assert len(sources) == count
    for source in sources:
        (code,) = slang.compile_kernels(source, "spirv").values()
        module = spirv.Module(code)
        module.keep_arithmetic([])
        module.order_accesses()
        assert {each[1] for each in module.instructions if each[0] == 17} <= ENABLED
        done = subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=bytes(module), capture_output=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("chip", "operator", "dtype"),
    [
        pytest.param("nvidia_vulkan", offline.matmul, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("nvidia_vulkan", offline.matmul, torch.float32, marks=pytest.mark.slow),
        *(
            pytest.param(chip, operator, torch.float16, marks=pytest.mark.exhaustive)
            for chip in CHIPS
            for operator in (offline.matmul, offline.convolution)
        ),
    ],
)
def test_products_are_valid_for_other_chips(slang, chip, operator, dtype):
    assert_valid(slang, CHIPS[chip], offline.calls(CHIPS[chip], *operator(dtype)), 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("chip", "size"), [*((chip, 32 if chip == "anv_alchemist" else 64) for chip in CHIPS), ("nvidia_vulkan", 128)]
)
def test_attention_is_valid_for_other_chips(slang, chip, size):
    query, key, value, output, gradient = (offline.meta(8, 12, 1024, size, dtype=torch.float16) for _ in range(5))
    options, softmax = (None, None, 0.0, True, 0.125), offline.meta(8, 12, 1024, 2)
    calls = offline.calls(CHIPS[chip], FORWARD, query, key, value, *options)
    calls += offline.calls(CHIPS[chip], BACKWARD, gradient, query, key, value, output, softmax, *options)
    assert_valid(slang, CHIPS[chip], calls, 3)


@pytest.mark.parametrize(
    ("vendor", "name", "driver", "device_id", "lanes", "speedup"),
    [
        ("NVIDIA", "NVIDIA H200", "NVIDIA", 0, 32, 15),
        ("NVIDIA", "NVIDIA A100-SXM4-40GB", "NVIDIA", 0, 32, 16),
        ("NVIDIA", "NVIDIA RTX A1000 Laptop GPU", "NVIDIA", 0, 32, 2),
        ("NVIDIA", "NVIDIA GeForce GTX 1660", "NVIDIA", 0, 32, 1),
        ("AMD", "AMD Radeon Graphics (RADV PHOENIX)", "radv", 0, 32, 2),
        ("AMD", "AMD Radeon RX 7900 XTX", "AMD proprietary driver", 0, 32, 2),
        ("AMD", "AMD Radeon RX 6800", "AMD proprietary driver", 0, 32, 1),
        ("Intel", "Intel(R) Arc(tm) B580 Graphics", "", 0xE20B, 16, 2),
        ("Intel", "Intel(R) Arc(tm) A770 Graphics (DG2)", "", 0x56A0, 8, 2),
        ("Intel", "Intel(R) Arc(tm) Graphics (MTL)", "", 0x7D55, 8, 1),
        ("Intel", "Intel(R) Iris(R) Xe Graphics (TGL GT2)", "", 0x9A49, 8, 1),
        ("Mesa", "llvmpipe", "llvmpipe", 0, 8, 1),
    ],
)
def test_matrices_count_only_where_a_chip_has_the_units(vendor, name, driver, device_id, lanes, speedup):
    offered = SimpleNamespace(instructions=cooperative_instructions((8, 8, 16), lanes, float16), lanes=lanes)
    assert matrices.speedup(offered, vendor, name, driver, device_id) == speedup

"""float32 in pieces on chips other than Hopper: compiled with the vendor's compiler, and emulated."""

import re
from dataclasses import replace

import numpy as np
import offline
import pytest
import torch
from matrix_units import emulating
from offline import GENERIC, nvidia

from anygpu.families.matmul.known_answer import compensation as known_compensation
from anygpu.runtime.device import Device
from anygpu.runtime.instructions import amd_instructions, intel_instructions, matrix_speedup

OPERATORS = pytest.mark.parametrize(
    "operator", [offline.matmul, pytest.param(offline.convolution, marks=pytest.mark.slow)]
)


def source(operator, instructions, chip):
    units = {"instructions": instructions, "matrix_speedup": matrix_speedup(instructions, chip), "compensates": True}
    capabilities = replace(GENERIC, local_bytes=64 << 10, argument_bytes=2048, **units)
    return offline.product_source(capabilities, *operator(torch.float32))


@OPERATORS
@pytest.mark.parametrize(
    ("generation", "instruction"), [((7, 0), "m8n8k4.row.col.f32.f16"), ((8, 0), "m16n8k16.row.col.f32.f16")], ids=str
)
def test_nvidia_compiles(operator, generation, instruction):
    text = offline.product_source(nvidia(generation), *operator(torch.float32))
    assembly = offline.ptx(text, "sm_{}{}".format(*generation))
    assert instruction in assembly
    # ptxas 13 has dropped Volta, but builds Volta's PTX for Turing.
    assert offline.ptxas_spills(assembly, "sm_{}{}".format(*max(generation, (7, 5)))) == 0


@OPERATORS
def test_amd_compiles(operator):
    assembly = offline.amd_assembly(source(operator, amd_instructions("gfx942", 64), "gfx942"), "gfx942")
    assert "v_mfma_f32_16x16x16_f16" in assembly
    assert offline.amd_spills(assembly) == 0


@OPERATORS
@pytest.mark.parametrize(("chip", "subgroup"), [("dg2", 8), ("pvc", 16)])
def test_intel_compiles(operator, chip, subgroup):
    report = offline.intel_report(source(operator, intel_instructions(subgroup), chip), chip)
    assert re.search(rf"dpas\.8x8 \({subgroup}\|M0\).*:hf", report)
    assert re.findall(".*spilled.*", report) == []


@pytest.mark.slow
@pytest.mark.parametrize("profile", [pytest.param("ampere", marks=pytest.mark.exhaustive), "cdna3"])
def test_emulated_units_keep_the_bound(profile):
    description = emulating(profile).description
    capabilities = replace(description.capabilities, compensates=True, local_bytes=64 << 10)
    device = Device(replace(description, capabilities=capabilities))
    assert known_compensation(device) is None
    blocks_served = np.empty(3, np.uint32)
    device.read(device.tally, 0, blocks_served)
    assert blocks_served[0] > 0

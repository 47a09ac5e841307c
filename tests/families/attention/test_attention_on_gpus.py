"""Attention's GPU schedules as the vendors' compilers build them, and under Oclgrind."""

import re

import offline
import pytest
import torch
from oclgrind import needs_oclgrind, run_under_oclgrind
from offline import GENERIC, meta, nvidia

from anygpu.backend.operators.attention.fused import BACKWARD, FORWARD
from anygpu.families.attention.schedules.fma import FmaSchedule
from anygpu.families.attention.schedules.matrix import MatrixSchedule, chains
from anygpu.lang.atoms.nvidia import mma_m8n8k4, mma_m16n8k8, mma_m16n8k16
from anygpu.lang.dtypes import float16, tfloat32
from anygpu.runtime.opencl.driver import reveal_hopper_instructions

needs_oclgrind = needs_oclgrind


def sources(capabilities, schedule, dtype, size):
    """Of the forward and backward kernels that run on a kind of schedule."""
    query, key, value, output, gradient = (meta(8, 16, 2048, size, dtype=dtype) for _ in range(5))
    options = None, None, 0.0, True, 0.125
    calls = offline.calls(capabilities, FORWARD, query, key, value, *options)
    calls += offline.calls(capabilities, BACKWARD, gradient, query, key, value, output, meta(8, 16, 2048, 2), *options)
    found = [call.source(capabilities) for call in calls if isinstance(call.arguments[0], schedule)]
    assert len(found) == (3 if size <= 128 else 4)
    return found


def test_only_some_results_can_be_the_next_operand():
    assert chains(mma_m16n8k16(float16, False)) and chains(mma_m16n8k8(float16, False))
    assert not chains(mma_m16n8k8(tfloat32, False)) and not chains(mma_m8n8k4(float16, False))


@pytest.mark.parametrize(
    ("generation", "dtype", "size", "instruction"),
    [
        ((9, 0), torch.float16, 64, "wgmma.mma_async"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ((9, 0), torch.bfloat16, 128, "wgmma.mma_async"),
                ((9, 0), torch.float32, 64, "wgmma.mma_async"),
                ((9, 0), torch.float32, 96, "m16n8k16.row.col.f32.bf16"),
                ((9, 0), torch.float16, 256, "m16n8k16.row.col.f32.f16"),
                ((8, 6), torch.bfloat16, 64, "m16n8k16.row.col.f32.bf16"),
                ((8, 0), torch.float16, 128, "m16n8k16.row.col.f32.f16"),
            ]
        ),
    ],
)
def test_nvidias_matrix_units(generation, dtype, size, instruction):
    for source in sources(nvidia(generation), MatrixSchedule, dtype, size):
        # Only this target lets ptxas accept more than 48 KB of static local memory.
        assembly = reveal_hopper_instructions(offline.ptx(source, "sm_90").encode()).decode()
        assert instruction in assembly
        assert offline.ptxas_spills(assembly, "sm_90a") == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128, 256])
def test_fma_keeps_to_registers(size):
    for source in sources(GENERIC, FmaSchedule, torch.float32, size):
        assert offline.ptxas_spills(offline.ptx(source, "sm_75"), "sm_75") == 0
        assembly = offline.amd_assembly(source, "gfx1100")
        assert set(re.findall(r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", assembly)) == {"0"}


WITH_GRADIENTS = """
def attend(query, key, value, mask):
    leaves = [each.detach().requires_grad_() for each in (query, key, value)]
    # The CPU refuses a mask together with is_causal.
    mask, is_causal = (mask.tril(), False) if mask.is_cpu else (mask, True)
    output = F.scaled_dot_product_attention(*leaves, mask, is_causal=is_causal, enable_gqa=True)
    return output.detach(), *torch.autograd.grad(output, leaves, output.detach())

def check_attention(dtype, size, tolerance, factor=1):
    query, key, value = torch.randn(1, 2, 35, size), torch.randn(1, 1, 19, size), torch.randn(1, 1, 19, size) * factor
    check(attend, query.to(dtype), key.to(dtype), value.to(dtype), torch.rand(35, 19) > 0.2, tolerance=tolerance)
"""


@needs_oclgrind
@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "checks"),
    [
        ("minimal", "check_attention(torch.float32, 48, 1e-4)"),
        ("adreno", "check_attention(torch.float32, 48, 1e-4)"),
        ("hopper", "check_attention(torch.float16, 32, 1e-2)"),
        ("ampere", "check_attention(torch.float16, 32, 1e-2)"),
        ("ampere", "check_attention(torch.float32, 16, 1e-5); check_attention(torch.float32, 16, 1e-5, 2.0**-118)"),
    ],
)
def test_no_races_or_stray_accesses(profile, checks):
    assert run_under_oclgrind(WITH_GRADIENTS + checks, profile) == []

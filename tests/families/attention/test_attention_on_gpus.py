"""Attention's GPU schedules as the vendors' compilers build them, and under Oclgrind."""

import re
from dataclasses import replace

import offline
import pytest
import torch
from matrix_units import emulating
from oclgrind import needs_oclgrind, run_under_oclgrind
from offline import GENERIC, meta, nvidia

from anygpu.backend.operators.attention.fused import BACKWARD, FORWARD
from anygpu.compiler.graph import Graph
from anygpu.families import verdicts
from anygpu.families.attention import build, known_answer, masks, settings
from anygpu.families.attention.schedules.fma import FmaSchedule
from anygpu.families.attention.schedules.matrix import MatrixSchedule, chains
from anygpu.families.attention.schedules.sliced import SlicedSchedule
from anygpu.families.trial import KnownAnswer
from anygpu.lang.atoms.nvidia import AsyncCopy, mma_m8n8k4, mma_m16n8k8, mma_m16n8k16
from anygpu.lang.dtypes import bool_, float16, tfloat32
from anygpu.runtime.instructions import amd_instructions, intel_instructions
from anygpu.runtime.opencl.driver import reveal_hopper_instructions

needs_oclgrind = needs_oclgrind
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def amd(target, wave):
    return replace(GENERIC, instructions=amd_instructions(target, wave), local_bytes=64 << 10)


def intel(lanes):
    return replace(GENERIC, instructions=intel_instructions(lanes), local_bytes=64 << 10, group_size=1024)


CHIPS = {
    **{f"sm_{major}{minor}": nvidia((major, minor)) for major, minor in ((7, 0), (7, 5), (8, 6), (9, 0))},
    **{target: amd(target, 32) for target in ("gfx1100", "gfx1201")},
    **{target: amd(target, 64) for target in ("gfx908", "gfx942")},
    "dg2": intel(8),
    "pvc": intel(16),
}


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
        report = offline.ptxas_report(assembly, "sm_90a")
        assert offline.spilled_bytes(report) == 0
        # It says so where it makes the products wait for each other.
        assert not re.search("serialized|injected", report)


@pytest.mark.parametrize(
    ("size", "kind"),
    [pytest.param(64, MatrixSchedule, marks=slow), pytest.param(512, SlicedSchedule, marks=exhaustive)],
)
def test_turing(size, kind):
    for source in sources(CHIPS["sm_75"], kind, torch.float16, size):
        assembly = offline.ptx(source, "sm_75")
        assert "m16n8k8.row.col.f32.f16" in assembly
        assert offline.ptxas_spills(assembly, "sm_75") <= (0 if size == 64 else 256)


@pytest.mark.parametrize(
    "size", [pytest.param(64, marks=exhaustive), pytest.param(128, marks=slow), pytest.param(512, marks=exhaustive)]
)
@pytest.mark.parametrize(
    "chip", ["gfx1100", "gfx942", *(pytest.param(each, marks=exhaustive) for each in ("gfx1201", "gfx908"))]
)
def test_amds_matrix_units(chip, size):
    for source in sources(CHIPS[chip], SlicedSchedule, torch.bfloat16, size):
        assembly = offline.amd_assembly(source, chip)
        assert re.search("v_wmma|v_mfma", assembly)
        assert offline.amd_spills(assembly) == 0


@pytest.mark.parametrize(
    ("chip", "size"),
    [
        pytest.param("dg2", 64, marks=slow),
        *(pytest.param(*each, marks=exhaustive) for each in (("dg2", 512), ("pvc", 128), ("pvc", 512))),
    ],
)
def test_intels_matrix_units(chip, size):
    """A few addresses, which the loop only reads, do not fit in its 128 registers."""
    for source in sources(CHIPS[chip], SlicedSchedule, torch.float16, size):
        report = offline.intel_report(source, chip)
        assert "dpas.8x8" in report
        assert all(int(count) <= 32 for count in re.findall(r"spilled around (\d+)", report))


@pytest.mark.parametrize("chip", CHIPS)
def test_every_head_size_has_a_schedule_on_the_matrix_units(chip):
    for size in range(16, settings.LARGEST_HEAD + 1, 16):
        assert settings.on_matrix_units(settings.Sizes(1, 1, 1, 999, 999, size, size), float16, CHIPS[chip])


def twinned(schedule):
    """A real chip's schedule, with twins in place of its instructions."""
    atom = next(
        twin for each in settings._INSTRUCTIONS if (twin := each.atom(float16, True)).name == schedule.atom.name
    )
    schedule = replace(schedule, atom=atom, lanes=schedule.lanes and schedule.lanes._replace(emulated=True))
    return replace(schedule, copy=AsyncCopy(True)) if isinstance(schedule, MatrixSchedule) else schedule


@pytest.mark.parametrize(
    ("chip", "size", "length"),
    [
        pytest.param("sm_90", 64, 531, marks=slow),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("sm_90", 128, 531),
                ("sm_90", 64, 277),
                ("sm_90", 128, 277),
                ("sm_86", 16, 277),
                ("gfx1100", 80, 147),
                ("gfx942", 272, 83),
                ("dg2", 80, 147),
                ("pvc", 512, 147),
            ]
        ),
    ],
)
def test_the_tiles_of_real_chips(chip, size, length):
    *real, joint = settings.on_matrix_units(settings.Sizes(1, 1, 1, length, length, size, size), float16, CHIPS[chip])

    def check(device):
        known = known_answer.KnownAttention(device, float16, 1, length, (size, size), is_causal=True)
        launch, error = known.compile(
            forward=True, backward=True, tune=lambda *_: settings.Schedules(*map(twinned, real), joint)
        )
        launch()
        return error()

    device = emulating("hopper")
    roomy = replace(device.capabilities, local_bytes=256 << 10, group_size=1024)
    assert verdicts.answered(KnownAnswer(check), roomy, device) < 2**-10


@pytest.mark.parametrize(("length", "maps"), [(255, 0), (1024, 1)])
def test_the_layers_of_a_graph_share_one_map_of_a_long_mask(length, maps):
    graph = Graph(CHIPS["sm_90"])
    options = build.Options(graph.empty((8, 1, length, length), bool_), None, 0, False, 0.125)
    for _ in range(3):
        query, key, value, output = (graph.empty((8, 12, length, 64), float16) for _ in range(4))
        build.attend(query, key, value, options, output, graph.capabilities)
    kernels = [step.call.function for step in graph.steps]
    assert (kernels.count(masks.classify), len(kernels)) == (maps, 3 + 2 * maps)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128, 256])
def test_fma_keeps_to_registers(size):
    for source in sources(GENERIC, FmaSchedule, torch.float32, size):
        assert offline.ptxas_spills(offline.ptx(source, "sm_75"), "sm_75") == 0
        assembly = offline.amd_assembly(source, "gfx1100")
        assert set(re.findall(r"(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", assembly)) == {"0"}


WITH_GRADIENTS = """
from anygpu.families.attention import settings
# These sequences count as long, and their mask gets a map.
settings._SHORTEST_ON_CPU = 16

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
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                ("hopper", "settings._SHORTEST_ON_CPU = 96; check_attention(torch.float16, 32, 1e-2)"),
                ("radv", "check_attention(torch.float16, 32, 1e-2)"),
                ("rdna4", "check_attention(torch.float16, 32, 1e-2)"),
                ("alchemist", "check_attention(torch.float16, 32, 1e-2)"),
            ]
        ),
        ("ampere", "check_attention(torch.float32, 16, 1e-5); check_attention(torch.float32, 16, 1e-5, 2.0**-118)"),
    ],
)
def test_no_races_or_stray_accesses(profile, checks):
    assert run_under_oclgrind(WITH_GRADIENTS + checks, profile) == []

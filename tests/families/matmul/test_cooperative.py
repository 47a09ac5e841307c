"""Products and attention on the twin of cooperative matrices, in the very tiles that real chips take."""

from dataclasses import replace

import pytest
from cooperative_chips import CHIPS

from anygpu.families.attention import settings, space
from anygpu.families.attention.known_answer import KnownAttention
from anygpu.families.matmul import known_answer
from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.settings import choice, float32
from anygpu.families.matmul.settings.space import candidates
from anygpu.families.matmul.settings.tilings import matrix_unit
from anygpu.lang.atoms import cooperative
from anygpu.lang.dtypes import bfloat16, float16, float32_pieces
from anygpu.runtime import discovery, findings
from anygpu.runtime.device import Device

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
NVIDIA = CHIPS["nvidia_vulkan"]


def like(chip):
    (description,), real = discovery.select([discovery.describe(0)], f"0@{chip}"), CHIPS[chip]
    capabilities = replace(description.capabilities, local_bytes=real.local_bytes, group_size=real.group_size)
    return Device(replace(description, capabilities=capabilities))


def on_twin(schedule, device):
    return replace(schedule, atom=cooperative.offered(schedule.atom.dtype, device.capabilities))


@pytest.mark.parametrize("chip", CHIPS)
def test_every_chip_has_tiles_that_fit(chip):
    capabilities, sizes = CHIPS[chip], settings.Sizes(8, 12, 12, 1024, 1024, *[32 if "alchemist" in chip else 64] * 2)
    products, passes = choice.gpu_schedules(float16, capabilities), settings.default(sizes, float16, capabilities)[:3]
    assert len(products) >= 2
    assert {each.atom.name for each in (*products, *passes)} <= capabilities.instructions


def test_a_failed_proof_leaves_fma():
    left = findings.without(NVIDIA, frozenset({"cooperative32.16x16x16.float16"}))
    assert choice.gpu_schedules(float16, left)[0].atom.name == "fma.4x4.float32"
    assert choice.gpu_schedules(bfloat16, left)[0].atom.name == "cooperative32.16x16x16.bfloat16"
    assert settings.on_matrix_units(settings.Sizes(1, 1, 1, 512, 512, 64, 64), float16, left) is None
    assert float32.compensation(Shape(1, 4096, 4096, 4096), float32.Packing(1, 1), True, left) is None


def test_the_tuner_has_candidates():
    assert "cooperative32.16x16x16.float16 teams=2x4 repeats=4x4 depth=32 stages=1" in candidates(float16, NVIDIA)
    assert "cooperative32.16x16x16.float16 teams=4x2 repeats=2x2 depth=32 stages=1" in candidates(
        float32_pieces, NVIDIA
    )
    assert {name.partition(" ")[0] for name in space.candidates(bfloat16, NVIDIA)} == set(space.CLASSES)


@pytest.mark.parametrize("chip", [pytest.param(each, marks=slow if each == "radv" else exhaustive) for each in CHIPS])
def test_products(chip):
    device = like(chip)
    schedule = on_twin(choice.gpu_schedules(float16, CHIPS[chip])[0], device)
    known_answer.prove_schedule(device, float16, schedule, Shape(1, 136, 200, 72))


@exhaustive
def test_float32_in_pieces():
    """One block goes on to three pieces. The largest block's twin would overflow PoCL's stack."""
    device = like("nvidia_vulkan")
    found = float32.compensation(Shape(1, 4096, 4096, 4096), float32.Packing(1, 1), True, NVIDIA)
    assert found.two_pieces.shape == found.three_pieces.shape == (128, 128)
    unit = matrix_unit(float16, NVIDIA)
    schedule = on_twin(unit.schedule(unit.in_pieces[-1], TwoPieces), device)
    known_answer.ragged_blocks(device, float32_pieces, schedule, 1, (False, True))


@exhaustive
@pytest.mark.parametrize(("chip", "size"), [("nvidia_vulkan", 64), ("radv_wave64", 32), ("anv_alchemist", 16)])
def test_attention(chip, size):
    device, real = like(chip), settings.default(settings.Sizes(1, 1, 1, 150, 150, size, size), float16, CHIPS[chip])
    schedules = settings.Schedules(*(on_twin(each, device) for each in real[:3]), real.joint)
    known = KnownAttention(device, float16, 1, 150, (size, size), is_causal=True)
    launch, error = known.compile(forward=True, backward=True, tune=lambda *_: schedules)
    launch()
    assert error() < 1e-3

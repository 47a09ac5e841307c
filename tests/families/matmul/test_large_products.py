"""The schedules for large products on NVIDIA's chips: which product gets which, and their results when emulated."""

from dataclasses import replace
from types import SimpleNamespace

import offline
import pytest
import torch
from matrix_units import emulating
from offline import meta, nvidia
from support import HOPPER

from anygpu.families import verdicts
from anygpu.families.matmul import known_answer, packing
from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.kernel import BlockSizes, Shape
from anygpu.families.matmul.known_answer import KnownProduct
from anygpu.families.matmul.record import MATMUL
from anygpu.families.matmul.schedules.gpu import Overlapped
from anygpu.families.matmul.settings import persistent, space
from anygpu.families.matmul.settings.float32 import around
from anygpu.families.matmul.settings.tilings import Tiling, matrix_unit
from anygpu.lang.atoms.hopper_copies import TENSOR_COPIES
from anygpu.lang.dtypes import bfloat16, float32_pieces
from anygpu.runtime import findings

H200 = nvidia((9, 0))
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def launches(a, b, capabilities=H200):
    return [call.name.removesuffix("_kernel") for call in offline.calls(capabilities, torch.ops.aten.mm.default, a, b)]


def test_only_large_plain_matrices_get_tensor_copies():
    large, small = (meta(side, side, dtype=torch.bfloat16) for side in (4096, 512))
    repeated_row = meta(4096, dtype=torch.bfloat16).expand(4096, -1)
    assert launches(large, large) == ["persistent_matmul"]
    assert launches(small, small) == launches(repeated_row, large) == ["matmul"]
    assert launches(large, large, replace(H200, has_watchdog=True)) == ["matmul"]


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("side", [1024, 4095])
def test_one_launch_packs_both_operands(side, turned):
    a, b = (meta(side, side).t() if way else meta(side, side) for way in turned)
    assert launches(a, b) == ["split_strips", "persistent_matmul"]


def test_a_long_sum_is_measured_in_chunks():
    assert launches(meta(16384, 1536).t(), meta(16384, 384))[:2] == ["measure_chunks", "split_strips"]


def test_the_tuner_has_pieces_only_where_they_are_used():
    found = space.candidates(float32_pieces, H200)
    assert {name.split()[0] for name in found} == {"persistent", "wgmma.float16"}
    assert all(isinstance(schedule, TwoPieces) for schedule in found.values())
    assert not space.candidates(float32_pieces, nvidia((8, 6)))


@pytest.mark.parametrize("generation", [(8, 0), (9, 0)], ids=str)
def test_every_candidate_in_pieces_can_leave_its_block_to_fma(generation):
    capabilities = replace(nvidia(generation), large_local_bytes=163 << 10)
    for schedule in space.candidates(float32_pieces, capabilities).values():
        assert around(schedule, BlockSizes(*schedule.shape, 4096), capabilities).plain.shape == schedule.shape


def few_channels(dtype, capabilities):
    op, _, _, *settings = offline.convolution(dtype)
    images, weights = (meta(32, side, side, 32, dtype=dtype).movedim(3, 1) for side in (256, 3))
    return offline.calls(capabilities, op, images, weights, *settings)[-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_narrow_blocks_go_if_their_known_answer_fails(dtype):
    narrow = few_channels(dtype, H200)
    (answer,) = MATMUL.needed(H200, narrow).values()
    usual = few_channels(dtype, findings.without(H200, frozenset(answer.paths)))
    assert ["m64n32k16" in call.source(H200) for call in (narrow, usual)] == [True, False]
    assert "m64n64k16" in usual.source(H200)


def kernels_of(answer, capabilities):
    """Those that it would launch."""
    calls = []
    device = SimpleNamespace(capabilities=capabilities, tally=emulating("hopper").tally)
    device.programs = SimpleNamespace(are_at_hand=calls.extend)
    verdicts.wish_for_kernels(answer, capabilities, device)
    return calls


@pytest.mark.parametrize(
    ("dtype", "shape", "turned"),
    [
        (torch.bfloat16, Shape(1, 4096, 4096, 4096), (False, False)),
        (torch.float16, Shape(2, 4096, 768, 3072), (True, True)),
        (torch.bfloat16, Shape(1, 8192, 4096, 256), (False, True)),
        (torch.float32, Shape(1, 1024, 1024, 1024), (True, False)),
    ],
)
def test_each_persistent_kernel_is_in_its_own_known_answer(dtype, shape, turned):
    a, b = (
        meta(shape.batch, *sides[::-1], dtype=dtype).mT if way else meta(shape.batch, *sides, dtype=dtype)
        for sides, way in zip(((shape.rows, shape.depth), (shape.depth, shape.columns)), turned, strict=True)
    )
    call = offline.calls(H200, torch.ops.aten.bmm.default, a, b)[-1]
    (answer,) = MATMUL.needed(H200, call).values()
    assert call.key in [each.key for each in kernels_of(answer, H200)]
    assert answer.paths == (TENSOR_COPIES,)
    assert not kernels_of(answer, findings.without(H200, frozenset(answer.paths)))


@exhaustive
@pytest.mark.parametrize(
    ("dtype", "batch", "transposed"), [(bfloat16, 2, (False, True)), (float32_pieces, 1, (False, True))], ids=str
)
def test_the_twin_passes_the_known_answers_of_tensor_copies(dtype, batch, transposed):
    device = emulating("hopper")
    (schedule,) = persistent.offered(dtype, device.capabilities)
    assert known_answer.ragged_blocks(device, dtype, schedule, batch, transposed) < 0.01


def computes(profile, dtype, schedule, shape, transposed, split_depth=None):
    product = KnownProduct(emulating(profile), dtype, shape, transposed)
    return product.is_computed_by(product.compile(schedule, BlockSizes(*schedule.shape, split_depth or shape.depth)))


@pytest.mark.parametrize(
    ("shape", "transposed", "split_depth"),
    [
        pytest.param(Shape(2, 136, 200, 200), (False, True), None, marks=slow),
        pytest.param(Shape(1, 200, 136, 328), (True, False), 128, marks=exhaustive),
        pytest.param(Shape(1, 130, 131, 64), (False, False), None, marks=exhaustive),
    ],
)
def test_workgroups_that_stay_for_many_blocks(shape, transposed, split_depth):
    (schedule,) = persistent.schedules(bfloat16, emulating("hopper").capabilities)
    assert computes("hopper", bfloat16, schedule, shape, transposed, split_depth)


@exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_narrow_blocks_pass_their_known_answer(dtype):
    (answer,) = MATMUL.needed(H200, few_channels(dtype, H200)).values()
    assert answer.check(emulating("hopper")) is None


@exhaustive
def test_a_step_that_waits_across_the_barrier():
    schedule = matrix_unit(bfloat16, emulating("ampere").capabilities).schedule(
        Tiling((2, 2), (1, 2), 32, 3), Overlapped
    )
    assert computes("ampere", bfloat16, schedule, Shape(1, 40, 72, 88), (False, True))


@slow
def test_matrices_are_split_exactly():
    assert known_answer.pieces(emulating("hopper")) is None


@exhaustive
def test_both_ways_to_pack_give_the_same_bits(monkeypatch):
    a, b = torch.randn(73, 264).to(HOPPER), torch.randn(264, 80).to(HOPPER)
    by_strips = (a @ b).cpu()
    monkeypatch.setattr(packing, "_as_matrix", lambda *_: None)
    # Another shape, since the first one's plan is kept.
    assert torch.equal((a[:72] @ b).cpu(), by_strips[:72])

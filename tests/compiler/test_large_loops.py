"""The longer code that GPUs get for large loops. Here every loop counts as large."""

from dataclasses import replace

import offline
import pytest
import torch
from offline import GENERIC, meta
from support import AMPERE, MINIMAL, assert_matches_cpu, results
from torch.nn import functional

from anygpu.backend import fusing
from anygpu.backend.compiling import instance_norms
from anygpu.backend.device import devices
from anygpu.backend.operators import cross_entropy
from anygpu.compiler import large_loops
from anygpu.families.loops.record import GENERATED_LOOPS
from anygpu.runtime import findings

aten = torch.ops.aten
EXACT = {"gradients": False, "rtol": 0, "atol": 0}


@pytest.fixture
def gpu(monkeypatch):
    """A device with the GPU schedules. The test fails unless it plans a kernel with the longer code."""
    device, found, are_in = devices.opened(MINIMAL), [], large_loops.are_in
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, large_loop=0))
    monkeypatch.setattr(large_loops, "are_in", lambda call: found.append(are_in(call)))
    yield MINIMAL
    assert any(found)


@pytest.mark.slow
def test_the_known_answer_passes():
    device = devices.opened(MINIMAL)
    assert GENERATED_LOOPS.known_answers(device.capabilities)["large loops"].check(device) < 1e-5


@pytest.mark.parametrize("length", [130, 131, 132, 136])
def test_unaligned_rows_are_stored_whole_and_nothing_beside_them(gpu, length):
    def scaled_in_place(x, factors):
        x[:, :-3].mul_(factors)
        return x

    x, factors = torch.randn(18, length + 3).bfloat16(), torch.randn(18, 1).bfloat16()
    assert_matches_cpu(scaled_in_place, x, factors, device=gpu, **EXACT)


def test_half_precision_meets_wider_parameters(gpu):
    x, scale = torch.randn(18, 24).bfloat16(), torch.randn(28)
    # The parameters are aligned for only half of a vector.
    assert_matches_cpu(lambda x, scale: x.mul_(scale[4:]), x, scale, device=gpu, **EXACT)


@pytest.mark.parametrize(
    "length", [pytest.param(7, marks=pytest.mark.slow), pytest.param(1031, marks=pytest.mark.slow), 5003]
)
def test_passes_over_ragged_rows(gpu, length):
    x = torch.randn(23, length)
    x[1, -1], x[2, 0], x[3, length // 2] = 30, -torch.inf, torch.nan
    assert_matches_cpu(lambda x: x.log_softmax(1), x, device=gpu, gradients=False)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((6, 700, 12), (0, 1)), pytest.param((4, 2, 8195), (0, 2), marks=pytest.mark.slow)],
    ids=["down", "along"],
)
def test_one_pass_gives_variances_that_do_not_cancel(gpu, shape, dims):
    far, spiked = torch.randn(shape) + 1000, torch.randn(shape)
    spiked[0, 0] = 1e6
    for x in (far, spiked, torch.full(shape, 0.5)):
        variance, mean = (each.cpu().double() for each in torch.var_mean(x.to(gpu), dims))
        torch.testing.assert_close(variance, x.double().var(dims), rtol=1e-5, atol=0)
        torch.testing.assert_close(mean, x.double().mean(dims), rtol=1e-6, atol=0)


@pytest.mark.slow
def test_unrolling_keeps_the_order_of_a_sum(gpu, monkeypatch):
    x = torch.randn(3, 9001) * 2.0 ** torch.randint(-20, 20, (3, 9001))
    unrolled = x.to(gpu).sum(1).cpu()
    device = devices.opened(gpu)
    plain = findings.without(device.capabilities, frozenset({findings.LARGE_LOOPS}))
    monkeypatch.setattr(device, "capabilities", plain)
    # Another signature gets another plan.
    assert torch.equal(x.to(gpu)[None].sum(2).cpu()[0], unrolled)


@pytest.mark.slow
def test_a_norm_with_channels_last_both_ways(gpu):
    def normalised(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    x = torch.randn(4, 16, 36, 30).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(normalised, x, *torch.randn(2, 16), device=gpu, rtol=1e-4, atol=1e-4)


def test_the_gradient_of_a_large_cross_entropy_has_no_loop_over_classes():
    op = fusing._operator(cross_entropy._cross_entropy_backward, ())
    calls = offline.calls(GENERIC, op, meta(), meta(8192, 50257), meta(8192, dtype=torch.int64), None, meta(), 1, -100)
    assert [call.arguments[0].teams for call in calls] == [None, None]


@pytest.mark.slow
def test_cross_entropy_both_ways(gpu):
    def loss(logits, labels, weight):
        return functional.cross_entropy(logits, labels, weight.detach(), ignore_index=5)

    labels = torch.tensor([0, 130, 5, 77, 1, 129])
    assert_matches_cpu(loss, torch.randn(6, 131), labels, torch.rand(131), device=gpu)


def one_hot_sums(labels: torch.Tensor, factors: torch.Tensor) -> list[torch.Tensor]:
    hot = factors.new_ones(len(labels), 37).scatter(1, labels, -7) * factors
    ramp = torch.arange(37, device=labels.device)
    return [each.sum(1) for each in (hot, hot[:, :20], hot[:, 1:], hot * ramp)]


@pytest.mark.slow
def test_sums_of_one_hot_lines_and_of_lines_that_only_resemble_them(gpu):
    labels, factors = torch.tensor([[0], [19], [20], [36]]), torch.tensor([[1.0], [2], [-3], [torch.inf]])
    actual = fusing.fused(one_hot_sums)(labels.to(gpu), factors.to(gpu))
    torch.testing.assert_close([each.cpu() for each in actual], one_hot_sums(labels, factors), equal_nan=True)


@pytest.mark.parametrize("is_affine", [False, True])
def test_an_instance_norm_that_is_spelled_out_equals_pytorchs(is_affine):
    def both_ways(norm):
        def normalised(x, weight, bias):
            return norm(x, weight=weight, bias=bias) if is_affine else norm(x, eps=0.1)

        return results(normalised, inputs, "cpu")

    inputs = torch.randn(3, 4, 5, 6).contiguous(memory_format=torch.channels_last), *torch.randn(2, 4)
    actual, expected = both_ways(instance_norms.spelled_out), both_ways(functional.instance_norm)
    torch.testing.assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_compiled_instance_norms_keep_their_meaning():
    def normalised(x, weight, bias):
        return functional.instance_norm(x, weight=weight, bias=bias)

    def on_either(*inputs):
        return (normalised if inputs[0].is_cpu else torch.compile(normalised, backend="anygpu"))(*inputs)

    x = (torch.randn(3, 4, 5, 6) + 10).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(on_either, x, *torch.randn(2, 4), device=AMPERE, rtol=1e-4, atol=1e-4)


def test_statistics_of_large_images_take_one_pass_and_one_small_launch():
    x = meta(128, 64, 56, 56, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    calls = offline.calls(GENERIC, aten.var_mean.correction, x, [0, 2, 3])
    assert [sum(buffer.handle.length == x.numel() for buffer in call.buffers) for call in calls] == [1, 0]


def test_a_faulty_driver_can_do_without():
    without = findings.without(GENERIC, frozenset({findings.LARGE_LOOPS}))
    found = (offline.calls(each, aten.sum.dim_IntList, meta(8192, 768), [0])[0] for each in (GENERIC, without))
    assert [*map(large_loops.are_in, found)] == [True, False]


@pytest.mark.slow
def test_nvidia_rounds_to_bfloat16_in_one_instruction_and_loads_ahead():
    x = meta(8192, 768, dtype=torch.bfloat16)
    (source,) = offline.sources(offline.nvidia((8, 0)), aten.mul.Tensor, x, meta(768, dtype=torch.bfloat16))
    assembly = offline.ptx(source, "sm_80")
    assert assembly.count("cvt.rn.bf16x2.f32") == 8 and offline.ptxas_spills(assembly, "sm_80") == 0
    # Two vectors, and the one that they share.
    assert assembly.partition("st.global")[0].count("ld.global.v4") == assembly.count("ld.global") == 3

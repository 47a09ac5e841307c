"""Interpolation, grid sampling and CTC with gradients, on both schedules, at sizes with whole and ragged vectors."""

import functools

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch.nn import functional

from anygpu.backend.device import devices

pytestmark = pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow)])
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "bilinear", "size": (70, 9), "align_corners": True},
        {"mode": "bicubic", "scale_factor": (1.7, 0.6)},
        {"mode": "bicubic", "scale_factor": 0.3, "antialias": True},
        {"mode": "nearest-exact", "scale_factor": 2.3},
        {"mode": "area", "size": (40, 5)},
    ],
    ids=lambda settings: settings["mode"],
)
def test_interpolation(settings, layout, device):
    def resize(x):
        result = functional.interpolate(x.contiguous(memory_format=layout), **settings)
        assert result.is_contiguous(memory_format=layout)
        return result

    assert_matches_cpu(resize, torch.randn(2, 11, 23, 37), device=device, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros"), ("nearest", "border")])
def test_grid_sampling(mode, padding, device):
    def sample(x, grid):
        return functional.grid_sample(x, grid, mode, padding, align_corners=False)

    assert_matches_cpu(sample, torch.randn(2, 20, 9, 13), torch.randn(2, 7, 11, 2), device=device, **CLOSE)


def test_a_grid_that_is_far_away_reads_nothing(device):
    grid = torch.tensor([[1e30, 0], [0, -1e30], [3e9, -3e9], [0, 0]]).view(1, 1, 4, 2)
    sampled = functional.grid_sample(torch.ones(1, 1, 3, 3).to(device), grid.to(device), align_corners=True)
    assert sampled.flatten().tolist() == [0, 0, 0, 1]


@pytest.mark.slow
def test_ctc_with_ragged_empty_and_impossible_targets(device):
    def loss(scores, targets):
        lengths = [300, 41, 7, 3], [140, 9, 0, 5]
        return functional.ctc_loss(scores.log_softmax(2), targets, *lengths, reduction="none", zero_infinity=True)

    assert_matches_cpu(loss, torch.randn(300, 4, 6), torch.randint(1, 6, (4, 150)), device=device, atol=2e-3, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("reduction", "lengths_on"), [("mean", None), ("sum", None), ("mean", "cpu")])
def test_ctc_served_whole_and_in_pytorchs_parts(device, reduction, lengths_on):
    def loss(scores, targets):
        lengths = torch.tensor([[30, 17, 0, 9], [12, 5, 0, 1]]).to(lengths_on or scores.device)
        result = functional.ctc_loss(scores, targets, *lengths, blank=5, reduction=reduction)
        assert (result.grad_fn.name() == "CtcLossBackward") == (not scores.is_cpu and not lengths_on)
        return result

    scores, targets = torch.randn(30, 4, 6).log_softmax(2), torch.randint(5, (18,))
    assert_matches_cpu(loss, scores, targets, device=device, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_ctc_has_no_second_derivative(device):
    scores = torch.randn(9, 2, 4).log_softmax(2)

    def gradient(scores):
        loss = functional.ctc_loss(scores, torch.ones(2, 3).long().to(scores.device), [9, 8], [3, 2])
        return torch.autograd.grad(loss, scores, create_graph=True)[0]

    ours = gradient(scores.to(device).requires_grad_())
    torch.testing.assert_close(ours.cpu(), gradient(scores.requires_grad_()))
    with pytest.raises(RuntimeError, match="not implemented"):
        ours.sum().backward()


def interpolated(x, scale, mode):
    """Along the last axis, in float64, at places that are rounded to float32 once. PyTorch's CPU kernels round them
    once or twice, depending on the release, the layout and the pass, so they cannot serve as the reference.
    """
    length, outputs = x.size(-1), torch.arange(int(x.size(-1) * scale), dtype=torch.float64)
    places = ((outputs + 0.5) * torch.tensor(1 / scale).double() - 0.5).float().double()
    places, total = places.clamp_min(0) if mode == "bilinear" else places, 0
    for tap in (0, 1) if mode == "bilinear" else (-1, 0, 1, 2):
        t = (places - places.floor() - tap).abs()
        cubic = torch.where(t <= 1, (1.25 * t - 2.25) * t * t + 1, ((3.75 - 0.75 * t) * t - 6) * t + 3)
        sources = (places.long() - (places < 0).long() + tap).clamp(0, length - 1)
        total = total + x.double()[..., sources] * (1 - t if mode == "bilinear" else cubic)
    return total.float()


@pytest.mark.parametrize("mode", ["bilinear", pytest.param("bicubic", marks=pytest.mark.slow)])
def test_places_on_a_long_axis_are_rounded_once(mode, device):
    x = torch.randn(1, 1, 2, 65_537)
    for scale in (1.5, 0.7):
        actual = results(functools.partial(functional.interpolate, scale_factor=(1, scale), mode=mode), [x], device)
        expected = results(functools.partial(interpolated, scale=scale, mode=mode), [x], "cpu")
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"mode": "bilinear", "antialias": True}, {"mode": "nearest-exact"}], ids=str)
def test_other_filters_on_a_long_axis(settings, device):
    x = torch.randn(1, 1, 2, 65_537)
    for scale in (1.5, 0.7):
        resize = functools.partial(functional.interpolate, scale_factor=(1.5, scale), **settings)
        assert_matches_cpu(resize, x, device=device, atol=2e-5, rtol=0)


@pytest.mark.parametrize("scale", [1.1, 2.1])
def test_nearest_where_a_scale_is_lost_in_the_rounded_size(scale, device):
    resize = functools.partial(functional.interpolate, scale_factor=scale)
    assert_matches_cpu(resize, torch.randn(2, 3, 6, 7), device=device)
    for shape in ((2, 3, 6), (1, 2, 6, 130)):
        x = torch.randn(shape)
        assert_matches_cpu(resize, x, device=device, gradients=False)
        # Here the CPU's gradient does not belong to its own result, so count the uses of each element.
        numbers = torch.arange(x.numel(), dtype=x.dtype).view(shape).to(device).requires_grad_()
        picked = resize(numbers)
        picked.sum().backward()
        uses = picked.detach().cpu().flatten().long().bincount(minlength=x.numel())
        assert numbers.grad.flatten().tolist() == uses.tolist()


@pytest.mark.slow
def test_nearest_in_float64_sends_the_gradient_to_what_it_picked(device):
    """Output 23 lies exactly on the edge of input 7, where float32 and float64 round to different sides."""
    if not devices.opened(device).capabilities.float64:
        pytest.skip("this device has no float64")
    assert_matches_cpu(lambda x: functional.interpolate(x, (1, 46)), torch.randn(1, 1, 1, 14).double(), device=device)

"""float32 on the matrix units keeps float32's error bound on every kind of input."""

import pytest
import torch
from support import HOPPER, NATIVE, results
from torch.nn import functional

from anygpu.runtime import discovery

HAS_MATRIX_UNITS = discovery.describe(0).capabilities.compensates
DEVICES = [HOPPER, *[NATIVE] * HAS_MATRIX_UNITS]


def sizes(device):
    """Real matrix units take only products that repay the packing; emulated ones take all, slowly."""
    return (3080, 2888, 1288) if device == NATIVE else (72, 80, 264)


def spread(*shape, octaves):
    return torch.randn(shape) * torch.exp2(torch.randint(-octaves, octaves, shape).float())


def opposed(m, n, k):
    """Exponents run up along k in one operand and down in the other, so every term matters."""
    ramp = torch.exp2(torch.linspace(-45, 45, k))
    return torch.randn(m, k) * ramp, torch.randn(k, n) / ramp[:, None]


def worst_mantissas(*shape):
    """Just above one, with low pieces as large as they get, of either sign, and one bit too long for float16."""
    low = (2**12 - 1 - 2 * torch.randint(4, shape)) * torch.randint(2, shape).mul(2).sub(1)
    return 1 + torch.randint(1, 9, shape) * 2.0**-10 + low * 2.0**-23


def hidden_by_a_large_number(m, n, k):
    a, b = torch.randn(m, k), torch.randn(k, n)
    a[:, 0], b[0] = 1e15, 0
    return a, b


def with_an_empty_row_and_a_faint_weight(m, n, k):
    a, b = torch.randn(m, k), torch.randn(k, n)
    a[3], b[5, 7] = 0, 1e-20
    return a, b


def nearly_subnormal(m, n, k):
    a, b = opposed(m, n, k)
    return a * 2.0**-75, b * 2.0**40


CASES = {
    "normal": ("two_pieces", lambda m, n, k: (torch.randn(m, k), torch.randn(k, n))),
    "positive": ("two_pieces", lambda m, n, k: (torch.rand(m, k), torch.rand(k, n))),
    "huge": ("two_pieces", lambda m, n, k: (torch.randn(m, k) * 1e37, torch.randn(k, n) * 1e-3)),
    "tiny": ("two_pieces", lambda m, n, k: (torch.randn(m, k) * 1e-33, torch.randn(k, n) * 1e12)),
    "rows of any scale": (
        "two_pieces",
        lambda m, n, k: (torch.randn(m, k) * spread(m, 1, octaves=50), torch.randn(k, n)),
    ),
    "diagonal": ("two_pieces", lambda m, n, k: (torch.eye(m, k) * worst_mantissas(m, 1), worst_mantissas(k, n))),
    "probabilities": ("two_pieces", lambda m, n, k: ((torch.randn(m, k) * 8).softmax(1), torch.randn(k, n))),
    "empty row": ("two_pieces", with_an_empty_row_and_a_faint_weight),
    "opposed": ("three_pieces", opposed),
    "spread": ("three_pieces", lambda m, n, k: (spread(m, k, octaves=40), spread(k, n, octaves=40))),
    "hidden": ("three_pieces", hidden_by_a_large_number),
    "tiny results": ("three_pieces", lambda m, n, k: (torch.randn(m, k) * 1e-17, torch.randn(k, n) * 1e-17)),
    "nearly subnormal": ("plain", nearly_subnormal),
}


def multiplied(a, b, device):
    """The product, and the ways that served its blocks."""
    before = torch.anygpu.float32_stats(device)
    result = (a.to(device) @ b.to(device)).cpu()
    return result, {way for way, count in torch.anygpu.float32_stats(device).items() if count > before[way]}


def roundings(result, a, b):
    """The largest error, in units of 2⁻²⁴ |a||b|."""
    scale = (a.double().abs() @ b.double().abs()).clamp_min(1e-300)
    return ((result.double() - a.double() @ b.double()).abs() / scale).max().item() * 2**24


def by_fma(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for k in range(len(b)):
        total = (total.double() + a[:, k, None].double() * b[k].double()).float()
    return total


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES)
def test_the_bound_on_cooperative_matrices(under, case):
    test_the_element_wise_bound(under("nvidia_vulkan"), case)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", DEVICES)
def test_the_element_wise_bound(device, case):
    way, make = CASES[case]
    a, b = make(*sizes(device))
    result, ways = multiplied(a, b, device)
    # Among millions of sums of faint probabilities, a few cancel too far for the first way's check.
    assert way in ways and (len(ways) == 1 or way != "two_pieces" or (case, device) == ("probabilities", NATIVE))
    rows = slice(72)
    assert roundings(result[rows], a[rows], b) <= max(8, roundings(by_fma(a[rows], b), a[rows], b))


@pytest.mark.parametrize("case", ["normal", "positive", "diagonal", "spread", "nearly subnormal"])
@pytest.mark.parametrize("device", DEVICES)
def test_small_products_keep_the_bound_without_packing(device, case):
    a, b = CASES[case][1](*((520, 648, 392) if device == NATIVE else (72, 80, 128)))
    result, ways = multiplied(a, b, device)
    assert ways == {"plain" if case == "nearly subnormal" else "three_pieces"}
    assert roundings(result, a, b) <= max(8, roundings(by_fma(a, b), a, b))


@pytest.mark.parametrize("device", DEVICES)
def test_the_norm_wise_error_is_below_fmas(device):
    a, b = CASES["normal"][1](*sizes(device))
    exact = a[:72].double() @ b.double()
    assert (multiplied(a, b, device)[0][:72] - exact).norm() < (by_fma(a[:72], b) - exact).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_small_integers_are_exact(device):
    a, b = (each.mul(20).round() for each in CASES["normal"][1](*sizes(device)))
    assert torch.equal(multiplied(a, b, device)[0], a @ b)


@pytest.mark.parametrize("device", DEVICES)
def test_infinity_and_nan(device):
    a, b = CASES["normal"][1](*sizes(device))
    a[1, 2], a[2, 2], a[4, 9], b[2, 3], b[7, 5], a[6] = torch.inf, -torch.inf, torch.nan, 0, torch.inf, 0
    result, ways = multiplied(a, b, device)
    assert "plain" in ways
    torch.testing.assert_close(result, (a.double() @ b.double()).float(), equal_nan=True, atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["normal", "opposed"])
def test_transposed_and_odd_operands(device, case):
    a, b = CASES[case][1](*(size - 3 for size in sizes(device)))
    a, b = a.t().contiguous().t(), b.t().contiguous().t()
    result, ways = multiplied(a, b, device)
    assert ways == {CASES[case][0]}
    assert roundings(result, a, b) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_convolution_and_its_gradients(device):
    batch, channels, side = (64, 256, 14) if device == NATIVE else (3, 16, 7)
    inputs = torch.randn(batch, channels, side, side), torch.randn(channels, channels, 3, 3), torch.randn(channels)

    def convolve(x, weight, bias):
        return functional.conv2d(x, weight, bias, padding=1)

    before = torch.anygpu.float32_stats(device)["two_pieces"]
    for actual, exact in zip(
        results(convolve, inputs, device), results(convolve, inputs, "cpu", dtype=torch.float64), strict=True
    ):
        assert (actual - exact).norm() < 3e-7 * exact.norm()
    assert torch.anygpu.float32_stats(device)["two_pieces"] >= before + 3


@pytest.mark.parametrize(("precision", "bits"), [("highest", 22), ("high", 11), ("medium", 8)])
def test_lower_precision_is_used_only_when_allowed(precision, bits):
    a, b = CASES["normal"][1](*sizes(HOPPER))
    torch.set_float32_matmul_precision(precision)
    try:
        result, _ = multiplied(a, b, HOPPER)
    finally:
        torch.set_float32_matmul_precision("highest")
    exact = a.double() @ b.double()
    assert 2.0 ** -(bits + 3) < (result - exact).norm() / exact.norm() < 2.0**-bits

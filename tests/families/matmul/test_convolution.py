"""Convolution and both its gradients, against float64 on the CPU."""

import functools
import itertools
import math

import pytest
import torch
from support import AMPERE, HOPPER, MINIMAL, NATIVE, results
from torch.nn import functional

CASES = {
    "same": (functional.conv2d, (3, 5, 17, 19), (7, 5, 3, 3), {"padding": 1}),
    "pointwise": (functional.conv2d, (3, 12, 6, 6), (20, 12, 1, 1), {}),
    "strided": (functional.conv2d, (2, 3, 21, 40), (6, 3, 7, 7), {"stride": 2, "padding": 3}),
    "long sum": (functional.conv2d, (3, 5, 75, 77), (32, 5, 3, 3), {"stride": 2, "padding": 1}),
    "skipping": (functional.conv2d, (2, 8, 9, 8), (6, 8, 1, 1), {"stride": 2}),
    "patches": (functional.conv2d, (2, 3, 12, 12), (10, 3, 4, 4), {"stride": 4}),
    "grouped and dilated": (functional.conv2d, (2, 6, 11, 12), (4, 3, 3, 2), {"groups": 2, "dilation": (2, 3)}),
    "depthwise": (functional.conv2d, (2, 6, 11, 23), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
    "one dimension": (functional.conv1d, (2, 4, 50), (5, 4, 5), {"stride": 3, "padding": 4, "dilation": 2}),
    "three dimensions": (functional.conv3d, (2, 3, 5, 6, 7), (4, 3, 2, 3, 3), {"padding": (0, 1, 1)}),
    "transposed": (functional.conv_transpose2d, (2, 6, 5, 7), (6, 6, 3, 3), {"stride": 2, "output_padding": 1}),
}


def check(case, device, dtype=torch.float32, memory_format=torch.contiguous_format, tolerance=2e-6):
    function, input_shape, weight_shape, options = CASES[case]
    x, weight = (torch.randn(shape).to(dtype, memory_format=memory_format) for shape in (input_shape, weight_shape))
    inputs, convolve = (x, weight, torch.randn(len(weight)).to(dtype)), functools.partial(function, **options)
    expected = results(convolve, inputs, "cpu", dtype=torch.float64)
    for actual, exact in zip(results(convolve, inputs, device), expected, strict=True):
        assert actual.is_contiguous(memory_format=memory_format) or actual.ndim == 1
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


@pytest.mark.parametrize("case", CASES)
def test_on_the_device(case):
    check(case, NATIVE)


@pytest.mark.parametrize("case", ["same", "pointwise", "skipping", "grouped and dilated", "depthwise", "one dimension"])
def test_with_the_gpu_schedule(case):
    check(case, MINIMAL)


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_channels_last(device):
    check("same", device, memory_format=torch.channels_last)


def test_on_matrix_units():
    check("same", AMPERE, torch.float16, tolerance=2.0**-10)


@pytest.mark.exhaustive
def test_in_pairs_of_bfloat16(under):
    check("strided", under("zen4"), torch.bfloat16, tolerance=2.0**-8)


def test_nothing_is_unfolded_in_memory():
    x, weight = torch.randn(8, 16, 32, 32).to(NATIVE), torch.randn(16, 16, 3, 3).to(NATIVE)
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    result = functional.conv2d(x, weight, padding=1)
    assert torch.anygpu.max_memory_allocated() - before == result.nbytes


def by_terms(x, weight, bias, *, stride, padding, groups):
    """A transposed convolution in one dimension, of nothing but the products that it is defined by."""
    x, weight = x.unflatten(1, (groups, -1)), weight.unflatten(0, (groups, -1))
    places = torch.arange(x.shape[-1])[:, None] * stride + torch.arange(weight.shape[-1]) - padding
    length = int(places.max()) + 1 - padding
    sources, taps = ((places >= 0) & (places < length)).nonzero().unbind(1)
    terms = (x[..., None, sources] * weight[..., taps]).sum(2).flatten(1, 2)
    return terms.new_zeros(*terms.shape[:2], length).index_add(2, places[sources, taps], terms) + bias[:, None]


#: The shapes of the input and the weight, the stride, the padding and the groups.
TRANSPOSED = {
    "dense": ((3, 5, 21), (5, 6, 3), 1, 1, 1),
    "strided, in groups": ((3, 6, 21), (6, 4, 5), 2, 1, 2),
    "depthwise": ((3, 4, 21), (4, 1, 3), 1, 1, 4),
    "deep": ((2, 256, 40), (256, 64, 3), 1, 1, 1),
    "through the FFT": ((1, 1, 3000), (1, 1, 700), 1, 20, 1),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("case", "device", "dtype"),
    [
        ("dense", NATIVE, torch.float32),
        *(slow(case, NATIVE, torch.float32) for case in ("strided, in groups", "depthwise", "through the FFT")),
        *(slow(case, MINIMAL, torch.float32) for case in TRANSPOSED),
        slow("deep", AMPERE, torch.float16),
        pytest.param("deep", HOPPER, torch.float32, marks=pytest.mark.exhaustive),
    ],
)
def test_a_transposed_convolution_makes_no_nan_of_terms_that_it_lacks(case, device, dtype):
    input_shape, weight_shape, stride, padding, groups = TRANSPOSED[case]
    options = {"stride": stride, "padding": padding, "groups": groups}
    for spoilt, value in itertools.product(range(2), (math.inf, math.nan)):
        inputs = [torch.randn(shape).to(dtype) for shape in (input_shape, weight_shape, [weight_shape[1] * groups])]
        inputs[spoilt][0, 0, 0] = inputs[spoilt][-1, -1, -1] = value
        actual = results(functools.partial(functional.conv_transpose1d, **options), inputs, device)
        expected = results(functools.partial(by_terms, **options), inputs, "cpu", dtype=torch.float64)
        for found, exact in zip(actual, expected, strict=True):
            tolerance = (2e-6 if dtype is torch.float32 else 2**-10) * exact.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(found.double(), exact, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("device", [NATIVE, slow(MINIMAL)])
def test_an_infinite_weight_spoils_the_same_results_as_on_the_cpu(device):
    """In float64 the CPU multiplies a plain convolution's padding, as we do. In float32 that depends on the sizes."""
    function, input_shape, weight_shape, options = CASES["same"]
    x, weight = torch.randn(input_shape), torch.randn(weight_shape)
    weight[0, 0, 0, 0] = weight[-1, -1, -1, -1] = math.inf
    convolve = functools.partial(function, **options)
    actual, expected = (
        results(convolve, (x, weight), device),
        results(convolve, (x, weight), "cpu", dtype=torch.float64),
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4, equal_nan=True, check_dtype=False)

"""Convolution and both its gradients, against float64 on the CPU."""

import functools

import pytest
import torch
from support import AMPERE, MINIMAL, NATIVE, results
from torch.nn import functional

CASES = {
    "same": (functional.conv2d, (3, 5, 17, 19), (7, 5, 3, 3), {"padding": 1}),
    "pointwise": (functional.conv2d, (3, 12, 6, 6), (20, 12, 1, 1), {}),
    "strided": (functional.conv2d, (2, 3, 21, 40), (6, 3, 7, 7), {"stride": 2, "padding": 3}),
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


def test_nothing_is_unfolded_in_memory():
    x, weight = torch.randn(8, 16, 32, 32).to(NATIVE), torch.randn(16, 16, 3, 3).to(NATIVE)
    torch.anygpu.reset_peak_memory_stats()
    before = torch.anygpu.memory_allocated()
    result = functional.conv2d(x, weight, padding=1)
    assert torch.anygpu.max_memory_allocated() - before == result.nbytes

"""Pooling on GPUs, where small windows are unrolled."""

import pytest
import torch
from support import MINIMAL, assert_matches_cpu, results
from torch.nn import functional

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "layout", "options"),
    [
        (torch.float32, torch.contiguous_format, {"kernel_size": 3, "stride": 2, "padding": 1}),
        (torch.bfloat16, torch.channels_last, {"kernel_size": 2, "dilation": (2, 1), "ceil_mode": True}),
    ],
    ids=["padded", "dilated"],
)
def test_ties_and_nan_pick_what_the_cpu_picks(dtype, layout, options):
    x = torch.tensor([-torch.inf, -torch.inf, -0.0, 0.0, 1, torch.nan])[torch.randint(6, (2, 8, 9, 11))]
    x[0, :4], x[1, :4] = -torch.inf, x[1, :4].nan_to_num(0, neginf=-1)
    x = x.to(dtype, memory_format=layout)

    def pooled(x):
        return functional.max_pool2d(x, **options, return_indices=True)

    actual, expected = (results(pooled, [x], device) for device in (MINIMAL, "cpu"))
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert torch.equal(*(each[0].nan_to_num().signbit() for each in (actual, expected)))


def test_averages_leave_out_the_padding():
    def pooled(x):
        return functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, count_include_pad=False)

    assert_matches_cpu(pooled, torch.randn(2, 3, 8, 9), device=MINIMAL)

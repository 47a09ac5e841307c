"""Results that are saved for a gradient are the CPU's, and no stand-ins from PyTorch's decompositions."""

import math

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu

aten = torch.ops.aten


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow)])
def test_attention_that_is_named_for_the_cpu(device):
    mask = torch.randn(3, 5)
    mask[1] = -math.inf

    def attend(query, key, value):
        options = {"attn_mask": mask.to(query.device), "scale": 0.3}
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True, **options)

    assert_matches_cpu(attend, torch.randn(2, 4, 3, 8), *torch.randn(2, 2, 2, 5, 8), device=device)


def test_the_buffer_of_log_sigmoid_and_the_norms_of_weights():
    def both(x, lengths):
        return *aten.log_sigmoid_forward(x), *aten._weight_norm_interface(x, lengths)

    assert_matches_cpu(both, torch.randn(3, 4), torch.randn(3, 1), gradients=False)

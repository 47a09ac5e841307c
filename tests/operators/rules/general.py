"""Exceptions outside linear algebra, FFT and sparse tensors."""

import torch

from . import Rule

RULES = [
    Rule(
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_",
        "new memory holds anything",
        canonical=lambda result, sample: torch.zeros_like(result),
    ),
    Rule(
        """bernoulli cauchy exponential geometric log_normal multinomial normal normal.* rand_like randint randint_like
        randn randn_like uniform nn.functional.*dropout* nn.functional.rrelu nn.functional.multi_head_attention_forward
        nn.functional.scaled_dot_product_attention""",
        "the device's random numbers differ from the CPU's",
        random=True,
    ),
    Rule("tensor_split", "PyTorch wants the indices on the CPU", on_host=(0,)),
    Rule("jiterator_*", "it compiles CUDA source, and runs on no other device", skip=True),
]

"""Exceptions outside linear algebra, FFT and sparse tensors."""

import torch
from torch.utils._pytree import tree_leaves

from . import Rule


def _is_evaluating(sample):
    return not next(each for each in sample.args if isinstance(each, bool))


def _writes_over_an_input(sample):
    out, *inputs = (
        each.untyped_storage().data_ptr() if torch.is_tensor(each) else None
        for each in (sample.kwargs.get("out"), *tree_leaves((sample.input, sample.args)))
    )
    return out is not None and out in inputs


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
    Rule(
        "native_batch_norm _native_batch_norm_legit",
        "in evaluation the saved statistics are the running ones, as on CUDA; the CPU's are empty",
        where=_is_evaluating,
        canonical=lambda result, sample: result[0],
    ),
    Rule(
        "gather scatter scatter_add",
        "an index out of range is reported at the next wait, in other words",
        checks="errors",
        where=lambda sample: sample.args[1].numel() and sample.args[1].max() > 20,
        own_message=True,
    ),
    Rule(
        "cat gather take masked_select",
        "an output may share memory with an input, which is read first; the CPU refuses that",
        checks="errors",
        where=_writes_over_an_input,
        skip=True,
    ),
    Rule(
        "logcumsumexp",
        "the gradient takes exponentials of sums near 10,000, where one rounding in float32 changes it by 0.1%",
        dtypes="float32 complex64",
        checks="gradients",
        where=lambda sample: sample.input.abs().max() >= 10_000,
        skip=True,
    ),
    Rule(
        "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit _batch_norm_with_update",
        "the saved statistics are float32, as on CUDA; they are rounded to be compared",
        dtypes="float16 bfloat16",
        canonical=lambda result, sample: [each.to(sample.input.dtype) for each in tree_leaves(result)],
    ),
    Rule(
        "nn.functional.avg_pool?d nn.functional.local_response_norm",
        "only PyTorch's CPU kernels average integers",
        dtypes="int64",
        falls_back=True,
    ),
    Rule("logcumsumexp", "running totals have no kernel for complex logarithms", dtypes="complex64", falls_back=True),
    Rule(
        "nn.functional.interpolate.inter-area",
        "this mode, which imitates OpenCV, has no kernel; PyTorch too has one only for the CPU",
        falls_back=True,
    ),
    Rule("matrix_exp", "the CPU's results are NaN", dtypes="float16", skip=True),
    Rule(
        "kthvalue topk",
        "of equal elements any one's index may be given, so only the values are compared",
        dtypes="float16 bfloat16 int64 bool",
        canonical=lambda result, sample: result[0],
    ),
    Rule("tensor_split", "PyTorch wants the indices on the CPU", on_host=(0,)),
    Rule("jiterator_*", "it compiles CUDA source, and runs on no other device", skip=True),
]

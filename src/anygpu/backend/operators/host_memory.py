"""Operators whose one kernel for all devices reads its tensors as host memory, and would crash on our addresses."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch

from anygpu.backend import fallback, variants
from anygpu.backend.library import KERNELS, KEY, NAME, aten, is_ours, kernel
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves

#: They give the same on the CPU.
_ON_THE_CPU = """
    choose_qparams_optimized _saturate_weight_to_fp16 _rowwise_prune _test_parallel_materialize
    _sobol_engine_draw _sobol_engine_ff_ _sobol_engine_scramble_ _sobol_engine_initialize_state_
    _grid_sampler_2d_cpu_fallback _grid_sampler_2d_cpu_fallback_backward
"""
#: They belong to a library for CPUs, and some pass its objects around disguised as tensors.
_REFUSED = """
    fbgemm_linear_quantize_weight fbgemm_pack_gemm_matrix_fp16 fbgemm_pack_quantized_matrix
    fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation
    fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation
    _wrapped_linear_prepack _wrapped_quantized_linear_prepacked mkldnn_convolution _nnpack_spatial_convolution
"""


def _on_the_cpu(op: Operator, *args: Any, **kwargs: Any) -> Any:
    device = next(filter(is_ours, tree_leaves((args, kwargs)))).device
    return fallback.run_on_cpu(op, args, kwargs, device, "")


def _refuse(op: Operator, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{op.name()} takes only CPU tensors, but got one on {NAME}; move it with .cpu()")


@kernel(aten._reshape_from_tensor.default, keys=(KEY, "Autograd" + KEY))
def _reshape_from_tensor(tensor: torch.Tensor, sizes: torch.Tensor) -> Any:
    parts = dispatcher.composite(aten._reshape_from_tensor.default)
    assert parts is not None
    return parts(tensor, sizes.cpu())


def _range(start: Any, end: Any, *, out: torch.Tensor) -> torch.Tensor:
    return aten.range.out(start, end, 1, out=out)


for _names, _serve in ((_ON_THE_CPU, _on_the_cpu), (_REFUSED, _refuse)):
    # Releases of PyTorch differ in which they have.
    for _name in filter(functools.partial(hasattr, aten), _names.split()):
        KERNELS.update({(op, KEY): functools.partial(_serve, op) for op in variants.overloads(getattr(aten, _name))})
KERNELS[aten.range.out_, KEY] = _range

"""torchao's quantised weights: their products as one operator, and its checks for chips that anygpu does not need."""

from __future__ import annotations

import dataclasses
import unittest.mock
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend import whole
from anygpu.backend.fusing import fused
from anygpu.backend.library import NAME, is_ours
from anygpu.backend.operators.matmul.quantised import linear_by
from anygpu.backend.patches.registry import ALIAS, IMPORT, replace, wrap
from anygpu.backend.private import dispatcher

_API, _INTEGERS = "torchao.quantization.quant_api", "torchao.kernel.intmm"
#: The tensors that are a number for each element, with a scale for each block; and where each says whether the
#: activations are quantised too.
_ELEMENTWISE = {
    "Int8Tensor": "act_quant_kwargs",
    "Float8Tensor": "act_quant_kwargs",
    "IntxUnpackedToInt8Tensor": "activation_quantization",
}
_DTYPES = torch.float32, torch.float16, torch.bfloat16


def _expanded(numbers: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    (rows, columns), (down, across) = numbers.shape, scales.shape
    blocks = numbers.reshape(down, rows // down, across, columns // across).float()
    blocks = blocks if zeros is None else blocks - zeros.reshape(down, 1, across, 1).float()
    return (blocks * scales.reshape(down, 1, across, 1).float()).reshape(rows, columns)


@fused
def _linear_by_blocks(x: Tensor, bias: Tensor | None, parts: list[Tensor]) -> Tensor:
    return linear_by(x, _expanded(*parts).to, None if bias is None else bias.to(x.dtype))


def _linear_by_blocks_backward(upstream: Tensor, parts: list[Tensor]) -> Tensor:
    return upstream @ _expanded(*parts).to(upstream.dtype)


_fused_backward = fused(_linear_by_blocks_backward)


class QuantizedLinear(torch.autograd.Function):
    """Keeps only the quantised weights for the backward pass. With torchao's own operators, autograd keeps a copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, parts: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*parts)
        return _linear_by_blocks(x, bias, parts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        backward = _fused_backward if dispatcher.is_plain_gradient(upstream) else _linear_by_blocks_backward
        for_x = backward(upstream, list(ctx.saved_tensors)) if ctx.needs_input_grad[0] else None
        return for_x, upstream.sum_to_size(upstream.size(-1)) if ctx.needs_input_grad[1] else None, None


_record = whole.recorder(QuantizedLinear)


def _parts(weight: Any) -> list[Tensor] | None:
    """The arguments of `_expanded`, for a matrix of which only the weights are quantised."""
    kind = type(weight).__name__
    if kind not in _ELEMENTWISE or getattr(weight, _ELEMENTWISE[kind], True) is not None:
        return None
    numbers, scales, zeros = weight.qdata, weight.scale, getattr(weight, "zero_point", None)
    if getattr(weight, "act_pre_scale", None) is not None or not numbers.ndim == scales.ndim == 2:
        return None
    # A slice may end within a block.
    covered = tuple(count * length for count, length in zip(scales.shape, weight.block_size, strict=False))
    if not numbers.numel() or covered != numbers.shape:
        return None
    # torchao's own product takes whole rows of int8 for symmetric.
    is_symmetric = kind == "Int8Tensor" and scales.size(1) == 1
    return [numbers, scales] if zeros is None or is_symmetric else [numbers, scales, zeros]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if input.dtype not in _DTYPES or not (parts := _parts(weight)) or weight.requires_grad:
        return None
    if not dispatcher.are_plain([input, *parts] if bias is None else [input, bias, *parts]):
        return None
    x = input.to(torch.get_autocast_dtype(NAME)) if torch.is_autocast_enabled(NAME) else input
    is_trained = (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()
    if is_trained and any(part.is_inference() for part in parts):
        # Autograd cannot save those.
        return None
    return (_record if is_trained else _linear_by_blocks)(x, bias, parts)


@replace("torchao.utils.TorchAOBaseTensor", "__torch_function__", IMPORT, after="torchao.utils", optional=True)
def _torch_function(original: Any, _: str) -> Any:
    """Runs `linear` on int8 or float8 weights as one operator. The original expands them in memory first."""
    theirs, linear = original.__func__, torch.nn.functional.linear

    def function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_eager_linear = func is linear and not torch.compiler.is_compiling()
        if is_eager_linear and (result := _linear(*args, **kwargs or {})) is not None:
            return result
        return theirs(cls, func, types, args, kwargs)

    return classmethod(function)


@wrap(_INTEGERS, "safe_int_mm", IMPORT, after=_INTEGERS, optional=True)
def _integer_product(theirs: Callable[..., Tensor], input: Tensor, mat2: Tensor) -> Tensor:
    """Calls `torch._int_mm`. On a device other than CUDA, the original widens both matrices or goes to the CPU."""
    return torch.ops.aten._int_mm(input, mat2) if input.device.type == NAME else theirs(input, mat2)


@wrap(_API, "_int4_weight_only_quantize_tensor", IMPORT, after=_API, optional=True)
def _to_int4(theirs: Callable[..., Tensor], weight: Tensor, config: Any) -> Tensor:
    """Packs for PyTorch's own int4 product, on any chip. The default format needs a library that only CUDA has."""
    if not is_ours(weight):
        return theirs(weight, config)
    if config.int4_packing_format == "plain":
        config = dataclasses.replace(config, int4_packing_format=type(config.int4_packing_format)("tile_packed_to_4d"))
    with unittest.mock.patch("torch.cuda.get_device_capability", lambda: (8, 0)):
        return theirs(weight, config)


@wrap(_API, "_float8_dynamic_activation_float8_weight_quantize_tensor", IMPORT, after=_API, optional=True)
def _to_float8(theirs: Callable[..., Tensor], weight: Tensor, config: Any) -> Tensor:
    """Allows float8 activations on any chip, unless they have scales for blocks, which take a Triton kernel."""
    if not (is_ours(weight) and all(type(each).__name__ in ("PerTensor", "PerRow") for each in config.granularity)):
        return theirs(weight, config)
    with unittest.mock.patch(f"{_API}._check_hardware_support", lambda _: None):
        return theirs(weight, config)


@wrap(_API, "is_sm_at_least_89", ALIAS, after=_API, optional=True)
def _has_float8(_: object) -> bool:
    """Says that the device multiplies float8, which torchao asks of CUDA before it quantises activations."""
    return True

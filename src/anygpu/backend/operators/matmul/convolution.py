"""The operators of convolution and of its gradients.

A transposed convolution is the gradient of a plain one with respect to its input, and is lowered as that. Those
with many taps go to `spectral_convolution`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators.matmul.matrices import choices
from anygpu.backend.operators.matmul.spectral_convolution import SpectralConvolution
from anygpu.backend.operators.own_operators import memory_format_of
from anygpu.backend.operators.table import Call, decomposes, lowers, require
from anygpu.compiler.combines import SUM
from anygpu.compiler.graph import Node
from anygpu.compiler.index import dense_strides
from anygpu.families.matmul.convolution import Convolution


def _laid_out(shape: Sequence[int], x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """An empty result, which as on the CPU has its channels last if either argument has."""
    is_plain = memory_format_of(x) == memory_format_of(weight) == torch.contiguous_format
    order = None if is_plain else [len(shape), 0, *range(len(shape) - 2, 0, -1)]
    return torch.empty_strided(shape, dense_strides(shape, order), dtype=x.dtype, device=x.device)


def _forward_meta(x: torch.Tensor, weight: torch.Tensor, *args: Any) -> torch.Tensor:
    return _laid_out(aten.convolution.default(x, weight, *args).shape, x, weight)


@lowers(aten.convolution.default, meta=_forward_meta)
def _forward(call: Call, x: Node, weight: Node, bias: Node | None, *settings: Any) -> Node:
    stride, padding, dilation, transposed, output_padding, groups = settings
    result = call.empty(call.result)
    require(x.dtype is weight.dtype and x.rank == weight.rank and weight.shape[0] % groups == 0 and weight.size)
    require(x.shape[1] == (weight.shape[0] if transposed else weight.shape[1] * groups))
    require(bias is None or (bias.dtype is x.dtype and bias.shape == result.shape[1:2]))
    require(min(*stride, *dilation) > 0 and min(padding) >= 0 and min(result.shape[2:]) > 0)
    require(not transposed or all(extra < max(*stride, *dilation) for extra in output_padding))
    spectral = SpectralConvolution(call.tracer, stride, padding, dilation, groups)
    if found := (spectral.input if transposed else spectral.output)(*call.meta_args[:3]):
        return found
    options = stride, padding, dilation, groups, transposed, *choices(call.graph, x.dtype)
    if transposed:
        Convolution(result, weight, x, *options).compute_input(bias)
    else:
        Convolution(x, weight, result, *options).compute_output(bias)
    return result


@decomposes(aten._convolution)
def _recorded(*args: Any) -> torch.Tensor:
    """The form that `torch.jit.trace` records. Its further arguments are cuDNN's switches."""
    return aten.convolution.default(*args[:9])


@decomposes(aten._conv_depthwise2d, aten.conv_depthwise3d)
def _depthwise(x: torch.Tensor, weight: torch.Tensor, taps: Any, bias: Any, *geometry: Any) -> torch.Tensor:
    return aten.convolution.default(x, weight, bias, *geometry, False, [0] * len(taps), x.size(1))


def _backward_meta(gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    results = _laid_out(x.shape, x, weight), _laid_out(weight.shape, x, weight), x.new_empty(gradient.shape[1])
    return tuple(result if wanted else None for result, wanted in zip(results, args[-1], strict=True))


@lowers(aten.convolution_backward.default, meta=_backward_meta)
def _backward(
    call: Call, gradient: Node, x: Node, weight: Node, bias_shape: Any, *settings: Any
) -> tuple[Node | None, Node | None, Node | None]:
    stride, padding, dilation, transposed, _, groups, wanted = settings
    if groups == weight.shape[1] == 1 and not transposed:
        # PyTorch's gradient of the depthwise operators names one group, whatever their number.
        groups = x.shape[1]
    expected = aten.convolution.default(*call.meta_args[1:3], None, *settings[:-2], groups)
    require(gradient.shape == expected.shape and gradient.dtype is x.dtype is weight.dtype)
    geometry = stride, padding, dilation, groups
    options = *geometry, transposed, *choices(call.graph, x.dtype)
    spectral, metas = SpectralConvolution(call.tracer, *geometry), call.meta_args
    for_input = (spectral.output if transposed else spectral.input)(metas[0], metas[2]) if wanted[0] else None
    if wanted[0] and not for_input:
        for_input = call.empty(call.result[0])
        if transposed:
            Convolution(gradient, weight, for_input, *options).compute_output()
        else:
            Convolution(for_input, weight, gradient, *options).compute_input()
    large, small = (0, 1) if transposed else (1, 0)
    for_weight = spectral.weight(metas[large], metas[small]) if wanted[1] else None
    if wanted[1] and not for_weight:
        for_weight = call.empty(call.result[1])
        Convolution((gradient, x)[large], for_weight, (gradient, x)[small], *options).compute_weight()
    for_bias = call.graph.reduce(SUM, gradient, [0, *range(2, x.rank)], keepdim=False) if wanted[2] else None
    return for_input, for_weight, for_bias

"""Spells out a captured graph's instance norms, on devices whose convolutions want channels last.

PyTorch makes an instance norm a batch norm of one sample, by merging samples with channels. With channels last that
takes a transposing copy before the norm and another after it, in both directions.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx
from torch.nn import functional

from anygpu.backend.device import devices
from anygpu.backend.library import is_ours
from anygpu.backend.operators.own_operators import widened


def spelled_out(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Takes the arguments of `functional.instance_norm`."""
    if running_mean is not None or running_var is not None or not use_input_stats or input.numel() == 0:
        return functional.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    wide, dims = widened(input), list(range(2, input.ndim))
    variance, mean = torch.var_mean(wide, dims, correction=0, keepdim=True)
    scale, per_channel = (variance + eps).rsqrt(), (-1, *[1] * len(dims))
    result = (wide - mean) * (scale if weight is None else scale * weight.reshape(per_channel))
    if bias is not None:
        # Its gradient is then first summed within each sample, in one pass with the others.
        result = result + bias.reshape(per_channel).to(wide.dtype).expand_as(mean)
    return result.to(input.dtype).contiguous()


def replace_in(module: fx.GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_function", target=functional.instance_norm):
        result = node.meta.get("example_value")
        if is_ours(result) and devices.opened(result.device).capabilities.instructions:
            node.target = spelled_out
            module.recompile()

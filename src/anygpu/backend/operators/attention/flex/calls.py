"""Brings a call of PyTorch's `flex_attention` operator to the fused operators, where those can serve it.

It stands in autograd's place, so `torch.compile` records the fused operators, and plans them with their neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from anygpu.backend.device import devices
from anygpu.backend.library import NAME
from anygpu.backend.operators.attention import sdpa
from anygpu.backend.operators.attention.flex import fused, programs
from anygpu.backend.operators.attention.flex.blocks import checked_lists, with_lists_in_mask_function
from anygpu.backend.operators.attention.flex.captured import GRADIENTS
from anygpu.backend.patches.registry import IMPORT, wrap
from anygpu.backend.private import flex
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.families.attention.settings import LARGEST_HEAD


class FlexAttention(torch.autograd.Function):
    """Takes the operator's arguments that have no gradient as one tuple, and the captured tensors last."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output, softmax, totals, peaks = fused.FORWARD(*tensors[:3], *options[:2], tensors[3:], *options[2:])
        ctx.save_for_backward(*tensors[:3], output, softmax, *tensors[3:], *options[0])
        ctx.options = options[1:]
        ctx.mark_non_differentiable(peaks)
        ctx.set_materialize_grads(False)
        return output, totals, peaks

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor | None, of_totals: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        saved, is_wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        captured, blocks = saved[5 : 5 + len(is_wanted)], saved[5 + len(is_wanted) :]
        upstream = torch.zeros_like(saved[3]) if upstream is None else upstream
        arguments = upstream, of_totals, *saved[:5], blocks, ctx.options[0], captured, *ctx.options[1:]
        of_operands = fused.BACKWARD(*arguments) if any(ctx.needs_input_grad[1:4]) else (None,) * 3
        wanted = [place for place, each in enumerate(is_wanted) if each]
        of_captured = iter(GRADIENTS(*arguments, wanted) if wanted else ())
        return None, *of_operands, *(next(of_captured) if each else None for each in is_wanted)


hide_from_dynamo(FlexAttention.backward)


def _attend(arguments: flex.Arguments) -> tuple[Tensor, Tensor, Tensor] | None:
    query, key, value = arguments[:3]
    if arguments.kernel_options.get("BACKEND") == "FLASH":
        raise NotImplementedError(
            "BACKEND='FLASH' asks for kernels that only CUDA has; leave that option out on anygpu"
        )
    # Functions that are no graphs come from PyTorch's switch for debugging them.
    are_graphs = all(isinstance(each, fx.GraphModule) for each in (arguments.score_function, arguments.mask_function))
    suits = query.dtype in sdpa.DTYPES and query.numel() and value.numel() and key.size(0) in (1, query.size(0))
    if not (are_graphs and suits and max(query.size(3), value.size(3)) <= LARGEST_HEAD):
        return None
    # A subclass that wraps other tensors has rules for PyTorch's operator, and none for ours.
    if any(hasattr(each, "__tensor_flatten__") for each in (query, key, value, *arguments.score_captured)):
        return None
    trains_captured = any(isinstance(each, Tensor) and each.requires_grad for each in arguments.score_captured)
    if trains_captured and flex.has_own_gradients(arguments.score_function):
        return None
    device = devices.opened(query.device.index)
    if not (sdpa.is_trusted(device, query.dtype) and sdpa.is_trusted_with_functions(device)):
        return None
    number, captured = programs.find(arguments, device.capabilities)
    if number is None:
        return None
    key, value = (each.to(query.dtype) for each in (key, value))
    if key.size(0) != query.size(0):
        key, value = (each.expand(query.size(0), -1, -1, -1) for each in (key, value))
    tensors = [each for each in captured if isinstance(each, Tensor)]
    options = checked_lists(arguments), arguments.block_size, captured[len(tensors) :], number, float(arguments.scale)
    return FlexAttention.apply(options, query, key, value, *tensors)


flex.serve(_attend, with_lists_in_mask_function)


@wrap(flex.PUBLIC, "_validate_device", IMPORT, after=flex.PUBLIC)
def _accept_device(validate: Callable[..., None], query: Tensor, *others: Tensor) -> None:
    """Accepts the device, which some releases refuse, and spares it the warning that eager calls are not fused."""
    if query.device.type != NAME:
        validate(query, *others)
    elif not torch.compiler.is_compiling():
        flex.spare_warning_of_unfused_calls()

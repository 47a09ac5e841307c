"""What the gradients through 4-bit and 8-bit weights share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.library import NAME
from anygpu.backend.operators import own_operators
from anygpu.backend.private.dispatcher import Operator

#: The module of the library's autograd functions.
FUNCTIONS = "bitsandbytes.autograd._functions"


def operator(function: Callable[..., torch.Tensor]) -> Operator:
    """Like `fused`, but called through PyTorch's dispatcher, so that `torch.compile` can trace the caller."""
    op = own_operators.fused(function)
    torch.library.register_fake(op)(function)
    return op


def needs_only_input_gradient(ctx: Any, upstream: torch.Tensor) -> bool:
    """Whether a layer on the device is frozen, as under LoRA, and no second derivative is being recorded."""
    needs = ctx.needs_input_grad
    is_frozen = needs[0] and not (needs[1] or needs[3])
    return upstream.device.type == NAME and is_frozen and not (ctx.is_empty or torch.is_grad_enabled())

"""Operators of our own, for kernels that no PyTorch operator names, and the helpers that decompositions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.library import NAME
from anygpu.backend.operators.table import decomposes, lowers
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator


def _defined(signature: Callable[..., Any], updates: tuple[str, ...] = ()) -> Operator:
    name = signature.__name__.strip("_")
    torch.library.define(f"{NAME}::{name}", torch.library.infer_schema(signature, mutates_args=updates))
    return getattr(getattr(torch.ops, NAME), name).default


def primitive(lowering: Callable[..., Any]) -> Callable[[Callable[..., Any]], Operator]:
    """Defines an operator by its lowering and the decorated meta function, whose annotations are the schema."""

    def define(meta: Callable[..., Any]) -> Operator:
        op = _defined(meta)
        lowers(op, meta=meta)(lowering)
        return op

    return define


def fused(function: Callable[..., Any], updates: tuple[str, ...] = ()) -> Operator:
    """Makes one operator of a function of tensors, so that a composite runs it as a single plan."""
    op = _defined(function, updates)
    decomposes(op)(function)
    # For the fallback.
    torch.library.impl(op.name(), "cpu", function)
    return op


@primitive(lambda call, x: call.graph.copy(x, call.result.stride()))
def stored(x: torch.Tensor) -> torch.Tensor:
    """In a trace, puts a value in memory. Each view of a lazy value that a product reads would get its own copy."""
    return torch.empty_like(x)


torch.library.impl(stored.name(), "cpu", torch.clone)


def meta_result(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """Runs PyTorch's checks of the arguments, and gives results that have its layout but hold no values."""
    with dispatcher.plain_dispatch():
        return op(*args, **kwargs)


def laid_out_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return values.new_empty_strided(like.shape, like.stride()).copy_(values)


def widened(x: torch.Tensor) -> torch.Tensor:
    """`x` in float32, unless its own dtype is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def memory_format_of(x: torch.Tensor) -> torch.memory_format:
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
    return last if x.is_contiguous(memory_format=last) and not x.is_contiguous() else torch.contiguous_format

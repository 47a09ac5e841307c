"""Operators on complex32, which has no kernels. They run on the device in complex64, and their results are rounded."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from anygpu.backend import variants
from anygpu.backend.library import aten
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves, tree_map_only

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}


def _dtypes(tree: Any) -> set[torch.dtype]:
    found = (getattr(leaf, "dtype", leaf) for leaf in tree_leaves(tree))
    return {dtype for dtype in found if isinstance(dtype, torch.dtype)}


def _widened(value: Tensor | torch.dtype) -> Tensor | torch.dtype:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if value.dtype == torch.complex32:
        return torch.complex(value.real.float(), value.imag.float())
    return value.float() if value.dtype == torch.float16 else value


def _filled(target: Tensor, values: Tensor) -> Tensor:
    if target.dtype != torch.complex32:
        return target.copy_(values)
    target.real.copy_(values.real)
    if values.is_complex():
        target.imag.copy_(values.imag)
    else:
        target.imag.zero_()
    return target


def _on_meta(value: Tensor | torch.device) -> Tensor | torch.device:
    return torch.empty_like(value, device="meta") if isinstance(value, Tensor) else torch.device("meta")


def layouts(op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call's results as meta tensors, if it is valid and has complex32. Otherwise None."""
    if _dtypes((args, kwargs)).isdisjoint(_WIDER):
        return None
    try:
        with dispatcher.plain_dispatch():
            metas, named = tree_map_only((Tensor, torch.device), _on_meta, (args, kwargs))
            result = op(*metas, **named)
    except Exception:
        return None
    return result if torch.complex32 in _dtypes((args, kwargs, result)) else None


def run(op: Operator, args: Any, kwargs: dict[str, Any], results: Any) -> Any:
    """`results` come from `layouts`."""
    if op is aten.copy_.default:
        return _filled(args[0], args[1] if args[0].dtype == args[1].dtype else _widened(args[1]))  # type: ignore[arg-type]
    wide_args, wide_kwargs = tree_map_only((Tensor, torch.dtype), _widened, (args, kwargs))
    found = op(*wide_args, **wide_kwargs)
    written = (
        tree_leaves(variants.written_arguments(op, *call)) for call in ((args, kwargs), (wide_args, wide_kwargs))
    )
    targets = {}
    for target, values in zip(*written, strict=True):
        if values is not target:
            _filled(target if target.shape == values.shape else target.resize_(values.shape), values)
        targets[id(values)] = target
    dtypes = (leaf.dtype for leaf in tree_leaves(results) if isinstance(leaf, Tensor))

    def rounded(values: Tensor) -> Tensor:
        dtype = next(dtypes)
        return targets[id(values)] if id(values) in targets else _filled(torch.empty_like(values, dtype=dtype), values)

    return tree_map_only(Tensor, rounded, found)

"""Operators whose shapes or errors depend on data."""

from __future__ import annotations

import functools
from typing import Any

import torch

from anygpu.backend import eager
from anygpu.backend.device.structure import WORDS
from anygpu.backend.device.transfer import TRACED_DTYPES
from anygpu.backend.library import KERNELS, KEY, aten, kernel
from anygpu.backend.operators.checks import checked
from anygpu.backend.operators.own_operators import fused
from anygpu.backend.operators.scans import running_count, unravelled
from anygpu.backend.operators.table import FLOAT8_DTYPES
from anygpu.backend.private.dispatcher import Operator

Indices = list[torch.Tensor | None]
#: `nonzero` takes four bytes for each element that it ranks at once.
_LONGEST_PIECE = 1 << 27


@fused
def _ranks(tensor: torch.Tensor) -> torch.Tensor:
    return running_count(tensor != 0)


@fused
def _places(tensor: torch.Tensor, ranks: torch.Tensor, count: int) -> torch.Tensor:
    # Zeros all write the same number to slot 0, which is dropped.
    counts = tensor.flatten() != 0
    slots, numbers = ranks * counts, torch.arange(len(ranks), dtype=ranks.dtype, device=ranks.device) * counts
    return torch.stack(unravelled(ranks.new_empty(count + 1).scatter_(0, slots.long(), numbers)[1:], tensor.shape))


@kernel(aten.nonzero.default)
def _nonzero(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() > _LONGEST_PIECE:
        pieces = enumerate(tensor.flatten().split(_LONGEST_PIECE))
        flat = torch.cat([_nonzero(piece)[:, 0] + number * _LONGEST_PIECE for number, piece in pieces])
        return torch.stack(unravelled(flat, tensor.shape)).t()
    ranks = _ranks(tensor)
    count = int(ranks[-1]) if len(ranks) else 0
    if not (count and tensor.ndim):
        return ranks.new_empty((count, tensor.ndim), dtype=torch.int64)
    return _places(tensor, ranks, count).t()


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _integer_indices(tensor: torch.Tensor, indices: Indices) -> Indices:
    """Masks become the indices of their true elements; indices from the CPU move over, as they do for CUDA."""
    result: Indices = []
    for index in indices:
        if index is None or not _is_mask(index):
            result.append(index.to(tensor.device) if index is not None and index.is_cpu else index)
            continue
        if index.shape != tensor.shape[len(result) : len(result) + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(tensor.shape)} at index {len(result)}"
            )
        result += index.nonzero().to(tensor.device if index.is_cpu else index.device).unbind(1)
    return result


def _only_moves_bits(tensor: torch.Tensor, values: torch.Tensor | None = None, accumulate: bool = False) -> bool:
    operands = [tensor] if values is None else [tensor, values]
    return not accumulate and all(
        each.dtype == tensor.dtype and not (each.is_conj() or each.is_neg()) for each in operands
    )


def _index(op: Operator, tensor: torch.Tensor, indices: Indices, *args: Any, **kwargs: Any) -> Any:
    indices = _integer_indices(tensor, indices)
    if (tensor.dtype in FLOAT8_DTYPES or tensor.dtype not in TRACED_DTYPES) and _only_moves_bits(tensor, *args):
        word = WORDS[tensor.itemsize]
        result = eager.run(op, tensor.view(word), indices, *(values.view(word) for values in args[:1]))
        return tensor if op is aten.index_put_.default else result.view(tensor.dtype).data
    return eager.run(op, tensor, indices, *args, **kwargs)


for _op in (aten.index.Tensor, aten.index_put.default):
    KERNELS[_op, KEY] = functools.partial(_index, _op)


@kernel(aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(
    tensor: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool = False, unsafe: bool = False
) -> torch.Tensor:
    mask = indices[0] if len(indices) == 1 and _is_mask(indices[0]) else None
    if mask is not None and mask.shape == tensor.shape[: mask.ndim] and values.ndim == 0 and not accumulate:
        # `x[mask] = 0` needs no count, and so no wait for the device.
        return tensor.masked_fill_(mask.to(tensor.device).bool()[(..., *[None] * (tensor.ndim - mask.ndim))], values)
    return _index(aten.index_put_.default, tensor, indices, values, accumulate)


@kernel(aten.masked_select.default)
def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), mask)
    return tensor[mask]


@kernel(aten.equal.default)
def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


@kernel(aten._assert_async.default, aten._assert_async.msg)
def _assert(condition: torch.Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if condition.numel() != 1:
        raise RuntimeError("Boolean value of Tensor with no values, or with more than one value, is ambiguous")
    holds = condition.bool()
    checked(holds, holds, message)


@kernel(aten._nested_tensor_from_mask_left_aligned.default)
def _is_left_aligned(tensor: torch.Tensor, mask: torch.Tensor) -> bool:
    """Whether padding comes only at the rows' ends. `nn.TransformerEncoder` asks before it looks at the device."""
    return not (mask[:, 1:] & ~mask[:, :-1]).any()

"""Packs padded sequences and pads packed ones, each with one index that the host makes.

PyTorch's composites copy a slice for each length or each step, and every new slice would need a Plan. They still serve
calls that are wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anygpu.backend.library import KEY, aten, kernel
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator

_PACK, _PAD = aten._pack_padded_sequence.default, aten._pad_packed_sequence.default
_PACK_BACKWARD = aten._pack_padded_sequence_backward.default


def unfused(op: Operator, *args: Any) -> Any:
    """Calls PyTorch's composite."""
    composite = dispatcher.composite(op)
    assert composite is not None
    return composite(*args)


def descending(counts: Tensor, beside: Tensor) -> list[int]:
    """Lengths or batch sizes, if they are in order and `beside` is a plain tensor. Otherwise none."""
    if not (dispatcher.are_plain([beside]) and counts.is_cpu and counts.ndim == 1 and counts.dtype == torch.int64):
        return []
    found = counts.tolist()
    return found if sorted([*found, 1], reverse=True) == [*found, 1] else []


def _present(counts: Sequence[int]) -> np.ndarray:
    """From lengths, whether each sequence has each step; from batch sizes, its transpose."""
    return np.arange(counts[0]) < np.array(counts)[:, None]


def _places(present: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.flatnonzero(present)).to(device)


def _padded(rows: Tensor, present: np.ndarray, steps: int, padding: Any, batch_first: bool) -> Tensor:
    result = rows.new_full((steps * present.shape[1], *rows.shape[1:]), padding)
    result = result.index_copy_(0, _places(present, rows.device), rows).view(steps, present.shape[1], *rows.shape[1:])
    return result.transpose(0, 1) if batch_first else result


@kernel(_PACK)
def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    counts = descending(lengths, padded) if padded.ndim > 1 and padded.numel() else []
    if not (counts and len(counts) == padded.shape[not batch_first] and counts[0] <= padded.shape[batch_first]):
        return unfused(_PACK, padded, lengths, batch_first)
    present, by_time = _present(counts).T, padded.transpose(0, 1) if batch_first else padded
    return by_time.flatten(0, 1).index_select(0, _places(present, padded.device)), torch.from_numpy(present.sum(1))


@kernel(_PACK_BACKWARD, keys=(KEY, "Autograd" + KEY))
def _pack_backward(rows: Tensor, shape: Sequence[int], sizes: Tensor, batch_first: bool) -> Tensor:
    counts = descending(sizes, rows) if len(shape) > 1 else []
    fits = counts and counts[0] == shape[not batch_first] and len(counts) <= shape[batch_first]
    if not (fits and rows.shape == (sum(counts), *shape[2:])):
        return unfused(_PACK_BACKWARD, rows, shape, sizes, batch_first)
    return _padded(rows, _present(counts), shape[batch_first], 0, batch_first)


@kernel(_PAD, keys=(KEY, "Autograd" + KEY))
def _pad(rows: Tensor, sizes: Tensor, batch_first: bool, padding: Any, length: int) -> tuple[Tensor, Tensor]:
    counts = descending(sizes, rows)
    if not counts or rows.shape[:1] != (sum(counts),) or 0 < length < len(counts):
        return unfused(_PAD, rows, sizes, batch_first, padding, length)
    present = _present(counts)
    return _padded(rows, present, max(length, len(counts)), padding, batch_first), torch.from_numpy(present.sum(0))

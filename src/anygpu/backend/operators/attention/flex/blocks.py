"""A `BlockMask`'s lists of blocks, for the passes that take every pair with PyTorch's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.private import flex
from anygpu.compiler.index import ceil_div

#: The side of the one block that PyTorch makes up for a call without a `BlockMask`.
_EVERYTHING = 1 << 30
_PARTIAL, _FULL = 1, 2


def checked_lists(arguments: flex.Arguments) -> list[Tensor]:
    """The call's lists, if it has any, with three dimensions of rows. Kernels trust their shapes."""
    if min(arguments.block_size) >= _EVERYTHING:
        return []
    lists = [each[(None,) * (3 + place % 2 - each.ndim)] for place, each in enumerate(arguments.block_lists)]
    batch, heads, queries, _ = arguments.query.shape
    rows = lists[0].shape
    fits = len(rows) == 3 and rows[0] in (1, batch) and rows[1] in (1, heads)
    if not (fits and rows[2] >= ceil_div(queries, arguments.block_size[0]) and all(e.shape[:3] == rows for e in lists)):
        raise ValueError(
            f"a block_mask with lists of the shapes {[tuple(each.shape) for each in lists]} does not suit {batch} "
            f"batches and {heads} heads of {queries} queries; create it for these sizes"
        )
    return lists


class Blocks:
    """A state for each block, by batch, head, queries and keys. It is zero for those that are not listed."""

    def __init__(self, lists: Sequence[Tensor], size: Sequence[int], keys: int) -> None:
        self.size, across = size, ceil_div(keys, size[1])
        states = lists[0].new_zeros((*lists[0].shape, across + 1), dtype=torch.uint8)
        for counts, numbers, state in zip(lists[::2], lists[1::2], (_PARTIAL, _FULL), strict=False):
            is_counted = torch.arange(numbers.size(3), device=numbers.device) < counts[..., None]
            places = torch.where(is_counted & (numbers >= 0) & (numbers < across), numbers, across).long()
            states = states.scatter(3, places, state)
        self.states = states[..., :across]

    def of_pairs(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.states[:, :, queries // self.size[0]][..., keys // self.size[1]]


def is_shown(state: Tensor, is_seen: Tensor) -> Tensor:
    """`is_seen` is what the mask function says of a pair, and `state` is its block's."""
    return (state == _FULL) | (state == _PARTIAL) & is_seen


def with_lists_in_mask_function(arguments: flex.Arguments) -> flex.Arguments:
    """The same call for PyTorch's unfused path, which ignores the lists."""
    if not (lists := checked_lists(arguments)):
        return arguments
    query, keys = arguments.query, arguments.key.size(2)
    index = (torch.arange(length, device=query.device) for length in (query.size(2), keys))
    states = Blocks(lists, arguments.block_size, keys).of_pairs(*index).expand(*query.shape[:3], keys)
    function = arguments.mask_function

    def mask(*given: Any) -> Tensor:
        return is_shown(given[-1][given[:4]], function(*given[:-1]))

    return arguments.with_mask(mask, (*arguments.mask_captured, states), (_EVERYTHING, _EVERYTHING))

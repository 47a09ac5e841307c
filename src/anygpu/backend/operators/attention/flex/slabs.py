"""Runs a function on every pair with PyTorch's operators, a slab of queries at a time, which bounds their memory."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import is_ours
from anygpu.backend.patches.registry import IMPORT, replace
from anygpu.backend.private import flex
from anygpu.backend.private.compilation import hide_from_dynamo

_PAIRS_IN_A_SLAB = 1 << 22


def slabs(shape: Sequence[int], multiple: int = 1) -> Iterator[slice]:
    """Of the queries, for scores of this shape."""
    batch, heads, queries, keys = shape
    rows = max(_PAIRS_IN_A_SLAB // (batch * heads * keys * multiple), 1) * multiple
    return (slice(first, min(first + rows, queries)) for first in range(0, queries, rows))


def on_every_pair(function: Callable[..., Tensor], index: Sequence[Tensor], *by_pair: Tensor) -> Tensor:
    """The function takes an element of each of `by_pair`, and then one of each of the four in `index`."""
    for dim in reversed(range(4)):
        function = torch.vmap(function, in_dims=(*[0] * len(by_pair), *(0 if at == dim else None for at in range(4))))
    return function(*by_pair, *index)


def _block_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """None where the original must serve."""
    given = inspect.signature(original).bind(*args, **kwargs)
    is_usual = given.arguments.get("separate_full_blocks", True) and not given.arguments.get("compute_dq_write_order")
    given.apply_defaults()
    function, batch, heads, queries, keys, device, size = given.args[:7]
    place = torch.empty(0, device=torch.accelerator.current_accelerator() if device is None else device)
    shape = 1 if batch is None else batch, 1 if heads is None else heads, queries, keys
    if not (is_usual and is_ours(place) and all(shape) and flex.is_mask_function(function)):
        return None
    size, kinds = (size, size) if isinstance(size, int) else size, []
    index = [torch.arange(extent, device=place.device) for extent in shape]
    for rows in slabs(shape, size[0]):
        with flex.indexing_by_tensors():
            mask = on_every_pair(function, (*index[:2], index[2][rows], index[3]))
        kinds.append(flex.classified(mask, size))
    return flex.block_mask_of([torch.cat(each, 2) for each in zip(*kinds, strict=True)], function, shape[2:], size)


hide_from_dynamo(_block_mask)


@replace(flex.PUBLIC, "create_block_mask", IMPORT, after=flex.PUBLIC)
def _in_slabs(original: Callable[..., Any], path: str) -> Callable[..., Any]:
    """Evaluates the mask on the device a slab of queries at a time. The original holds all of it in memory."""

    @functools.wraps(original)
    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        found = None if torch.compiler.is_compiling() else _block_mask(original, *args, **kwargs)
        return original(*args, **kwargs) if found is None else found

    return create_block_mask

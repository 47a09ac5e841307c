"""Work on every pair that the fused kernels do not do. It takes a slab of queries at a time, to bound its memory."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import KEY, NAME, is_ours, library
from anygpu.backend.operators.attention.flex.fused import OPTIONS, SAVED
from anygpu.backend.operators.attention.flex.programs import PROGRAMS
from anygpu.backend.patches.registry import IMPORT, replace
from anygpu.backend.private import flex
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.compiler.index import ceil_div

_PAIRS_IN_A_SLAB = 1 << 22

torch.library.define(f"{NAME}::flex_attention_captured", f"({SAVED}, {OPTIONS}, int[] wanted) -> Tensor[]")
CAPTURED = torch.ops.anygpu.flex_attention_captured.default


def _slabs(shape: Sequence[int], device: torch.device, multiple: int = 1) -> Iterator[tuple[slice, list[Tensor]]]:
    """Each slab's queries, and its indices along the four dimensions."""
    batch, heads, queries, keys = shape
    rows = max(_PAIRS_IN_A_SLAB // (batch * heads * keys * multiple), 1) * multiple
    index = [torch.arange(extent, device=device) for extent in shape]
    for first in range(0, queries, rows):
        yield slice(first, first + rows), [*index[:2], index[2][first : first + rows], index[3]]


def _on_every_pair(function: Callable[..., Tensor], index: Sequence[Tensor], *scores: Tensor) -> Tensor:
    for dim in reversed(range(4)):
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *(0 if at == dim else None for at in range(4))))
    return function(*scores, *index)


def _is_listed(counts: Tensor, numbers: Tensor, across: int) -> Tensor:
    is_counted = torch.arange(numbers.size(3), device=numbers.device) < counts[..., None]
    places = torch.where(is_counted & (numbers >= 0) & (numbers < across), numbers, across).long()
    return counts.new_zeros((*counts.shape, across + 1), dtype=torch.bool).scatter_(3, places, True)


@torch.library.register_fake(CAPTURED)
def _captured_shapes(*arguments: Any) -> list[Tensor]:
    return [arguments[-5][place].new_empty(arguments[-5][place].shape) for place in arguments[-1]]


def _captured_gradients(upstream: Tensor, of_totals: Tensor | None, *arguments: Any) -> list[Tensor]:
    """Of the `wanted` tensors that the score function captured. Autograd adds them up, in a fixed order."""
    query, key, value, output, softmax, blocks, block_size, captured, numbers, number, scale, wanted = arguments
    program, shape = PROGRAMS[number], (*query.shape[:3], key.size(2))
    with flex.with_autograd(), torch.no_grad():
        captured = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(captured)]
        trained = [captured[place] for place in wanted]
        sums = [each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32)) for each in trained]

        def on_pairs(graph: Any, index: Sequence[Tensor], scores: Tensor) -> Tensor:
            return _on_every_pair(lambda old, *at: graph(old, old, *at, *captured, *numbers)[0], index, scores)

        def with_each(rows: Tensor, others: Tensor) -> Tensor:
            grouped = rows.float().reshape(*others.shape[:2], -1, others.size(3))
            return (grouped @ others.float().mT).view(*rows.shape[:3], -1)

        deltas = (upstream.float() * output.float()).sum(3) - (0 if of_totals is None else of_totals / math.log(2))
        across = ceil_div(shape[3], block_size[1])
        listed = [_is_listed(*blocks[at : at + 2], across) for at in range(0, len(blocks), 2)]
        for rows, index in _slabs(shape, query.device) if program.score else ():
            index = [each.int() for each in index]
            old = with_each(query[:, :, rows], key) * scale
            with torch.enable_grad():
                new = on_pairs(program.score, index, old)
            if not new.requires_grad:
                break
            is_seen = on_pairs(program.mask, index, old) if program.mask else old.new_ones((), dtype=torch.bool)
            if listed:
                partial, *full = (
                    each[:, :, index[2][:, None] // block_size[0], index[3] // block_size[1]] for each in listed
                )
                is_seen = partial & is_seen | full[0] if full else partial & is_seen
            peaks, log_totals = softmax[:, :, rows].split(1, 3)
            weights = torch.exp2((new - peaks) / math.log(2) - log_totals)
            changes = weights * (with_each(upstream[:, :, rows], value) - deltas[:, :, rows, None])
            parts = torch.autograd.grad(new, trained, torch.where(is_seen, changes, 0), materialize_grads=True)
            for total, part in zip(sums, parts, strict=True):
                total += part
        return [total.to(each.dtype) for total, each in zip(sums, trained, strict=True)]


library(NAME).impl(CAPTURED, _captured_gradients, KEY)


@replace(flex.PUBLIC, "create_block_mask", IMPORT, after=flex.PUBLIC)
def _in_slabs(original: Callable[..., Any], path: str) -> Callable[..., Any]:
    """Evaluates the mask on the device a slab of queries at a time. The original holds all of it in memory."""

    @functools.wraps(original)
    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        found = None if torch.compiler.is_compiling() else _block_mask(original, *args, **kwargs)
        return original(*args, **kwargs) if found is None else found

    hide_from_dynamo(_block_mask)
    return create_block_mask


def _block_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """None where the original must serve."""
    given = inspect.signature(original).bind(*args, **kwargs)
    is_usual = given.arguments.get("separate_full_blocks", True) and not given.arguments.get("compute_dq_write_order")
    given.apply_defaults()
    function, batch, heads, queries, keys, device, size = given.args[:7]
    place = torch.empty(0, device=torch.accelerator.current_accelerator() if device is None else device)
    if not (is_usual and is_ours(place) and queries and keys and flex.is_mask_function(function)):
        return None
    size, kinds = (size, size) if isinstance(size, int) else size, []
    for _, index in _slabs((batch or 1, heads or 1, queries, keys), place.device, size[0]):
        with flex.indexing_by_tensors():
            mask = _on_every_pair(function, index)
        kinds.append(flex.classified(mask, size))
    return flex.block_mask_of(
        [torch.cat(each, 2) for each in zip(*kinds, strict=True)], function, (queries, keys), size
    )

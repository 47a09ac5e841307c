"""Serves a call whose arguments share memory with what it writes. Plans assume that they share none."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from anygpu.backend.library import is_ours
from anygpu.backend.overlap import OverlapError, byte_range, is_dense, is_same_view
from anygpu.backend.private.dispatcher import Operator, tree_map_only

_ON_LISTS = "aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd", "aten::_amp_foreach_", "anygpu::adam_"


def works_on_lists(op: Operator) -> bool:
    """Whether the operator stands for one call on each entry of its lists."""
    return op.name().startswith(_ON_LISTS)


def _tensors(args: Any, kwargs: Any) -> Iterator[tuple[torch.Tensor, int | None]]:
    """Each tensor on the device, with its place in its list."""
    for argument in (*args, *kwargs.values()):
        entries: Any = enumerate(argument) if isinstance(argument, list | tuple) else [(None, argument)]
        yield from ((tensor, entry) for entry, tensor in entries if is_ours(tensor))


def overlapping(tensors: tuple[torch.Tensor, ...], written: set[int]) -> Iterator[tuple[int, int]]:
    """Pairs of a written tensor and another that reaches into it. Sorting spares long lists a test of every pair."""
    unfinished: list[tuple[int, int]] = []
    for start, stop, position in sorted((*byte_range(each), at) for at, each in enumerate(tensors) if each.numel()):
        unfinished = [(end, other) for end, other in unfinished if end > start]
        for _, other in unfinished:
            if position in written or other in written:
                yield (position, other) if position in written else (other, position)
        unfinished.append((stop, position))


def _entry_by_entry(op: Operator, args: Any, kwargs: Any) -> None:
    for entry in range(len(args[0])):
        op(*(each[entry : entry + 1] if isinstance(each, list | tuple) else each for each in args), **kwargs)


def safe_call(op: Operator, args: Any, kwargs: Any, written: set[int]) -> Callable[[], Any] | None:
    """A call to run instead, or None if the plan serves. `written` counts among the tensors on the device."""
    tensors, entries = zip(*_tensors(args, kwargs), strict=True)
    in_step = torch.Tag.pointwise in op.tags or op.name().startswith(("aten::copy_", "aten::_foreach_"))
    clashing = set()
    for target, other in overlapping(tensors, written):
        one_by_one = works_on_lists(op) and len(args[0]) > 1
        same_entry = entries[target] == entries[other] or not one_by_one
        if in_step and same_entry and is_same_view(tensors[target], tensors[other]):
            continue
        if one_by_one:
            return lambda: _entry_by_entry(op, args, kwargs)
        if other in written:
            continue
        if in_step and is_dense(tensors[target]) and is_dense(tensors[other]):
            raise OverlapError("some elements of the input tensor and the written-to tensor refer")
        clashing.add(other)
    if not clashing:
        return None
    copies = iter([tensor.clone() if position in clashing else tensor for position, tensor in enumerate(tensors)])
    args, kwargs = tree_map_only(torch.Tensor, lambda each: next(copies) if is_ours(each) else each, (args, kwargs))
    return lambda: op(*args, **kwargs)

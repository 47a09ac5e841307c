"""The gradients of the tensors that a score function captured.

Each is a sum over pairs, which workgroups could share only through atomics. So the scores' gradients are found again
from plain products, a slab at a time, and autograd adds them up in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from anygpu.backend.library import KEY, NAME, library
from anygpu.backend.operators.attention.flex.blocks import Blocks, is_shown
from anygpu.backend.operators.attention.flex.fused import OPTIONS, SAVED
from anygpu.backend.operators.attention.flex.programs import LEADING_ARGUMENTS, PROGRAMS, is_lookup
from anygpu.backend.operators.attention.flex.slabs import on_every_pair, slabs
from anygpu.backend.private import flex
from anygpu.compiler.index import ceil_div

torch.library.define(f"{NAME}::flex_attention_captured", f"({SAVED}, {OPTIONS}, int[] wanted) -> Tensor[]")
GRADIENTS = torch.ops.anygpu.flex_attention_captured.default


class _Guarded(fx.Interpreter):
    """Runs a program's graph so that a hidden pair does no harm: neither by a bad index, nor by a NaN in a gradient."""

    def __init__(self, module: fx.GraphModule, wanted: Sequence[int], is_seen: Tensor) -> None:
        super().__init__(module)
        arguments = module.graph.find_nodes(op="placeholder")[LEADING_ARGUMENTS:]
        self._unguarded, self._is_seen = {arguments[place] for place in wanted}, is_seen

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if is_lookup(target, args):
            args = args[0], [index.clamp(-size, size - 1) for index, size in zip(args[1], args[0].shape, strict=False)]
        return target(*args, **kwargs)

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if not self._unguarded.isdisjoint([node, *node.all_input_nodes]):
            if isinstance(value, Tensor) and value.ndim == 0:
                self._unguarded.discard(node)
                return torch.where(self._is_seen, value, value.detach())
            self._unguarded.add(node)
        return value


def _rectangles(shape: Sequence[int], blocks: Blocks | None) -> Iterator[tuple[slice, slice]]:
    """Slabs of queries, each with the keys from the first that it may see to the last."""
    if blocks is None:
        yield from ((rows, slice(0, shape[3])) for rows in slabs(shape))
        return
    (down, across), is_listed = blocks.size, blocks.states.flatten(0, 1).amax(0).cpu() > 0
    for rows in slabs(shape):
        if listed := is_listed[rows.start // down : ceil_div(rows.stop, down)].any(0).nonzero().flatten().tolist():
            yield rows, slice(listed[0] * across, (listed[-1] + 1) * across)


def _dots(rows: Tensor, others: Tensor) -> Tensor:
    """rows · othersᵀ in float32, where heads may share the others."""
    grouped = rows.float().reshape(*others.shape[:2], -1, others.size(3))
    return (grouped @ others.float().mT).view(*rows.shape[:3], -1)


@torch.library.register_fake(GRADIENTS)
def _shapes(*arguments: Any) -> list[Tensor]:
    *_, captured, _, _, _, wanted = arguments
    return [captured[place].new_empty(captured[place].shape) for place in wanted]


def _gradients(upstream: Tensor, of_totals: Tensor | None, *arguments: Any) -> list[Tensor]:
    query, key, value, output, softmax, lists, block_size, captured, numbers, number, scale, wanted = arguments
    program, shape = PROGRAMS[number], (*query.shape[:3], key.size(2))

    def on_pairs(module: fx.GraphModule, index: Sequence[Tensor], scores: Tensor, is_seen: Tensor) -> Tensor:
        def function(old: Tensor, is_seen: Tensor, *pair: Tensor) -> Tensor:
            return _Guarded(module, wanted, is_seen).run(old, old, *pair, *captured, *numbers)[0]

        return on_every_pair(function, index, scores, is_seen.expand(scores.shape))

    with flex.with_autograd(), torch.no_grad():
        captured = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(captured)]
        trained = [captured[place] for place in wanted]
        blocks = Blocks(lists, block_size, shape[3]) if lists else None
        sums = [each.new_zeros(each.shape, dtype=torch.promote_types(each.dtype, torch.float32)) for each in trained]
        deltas = (upstream.float() * output.float()).sum(3) - (0 if of_totals is None else of_totals / math.log(2))
        whole = [torch.arange(extent, dtype=torch.int32, device=query.device) for extent in shape]
        for rows, columns in _rectangles(shape, blocks):
            if not program.score:
                break
            index = *whole[:2], whole[2][rows], whole[3][columns]
            old = _dots(query[:, :, rows], key[:, :, columns]) * scale
            is_seen = old.new_ones((), dtype=torch.bool)
            is_seen = on_pairs(program.mask, index, old, is_seen) if program.mask else is_seen
            is_seen = is_shown(blocks.of_pairs(*index[2:]), is_seen) if blocks else is_seen
            with torch.enable_grad():
                new = on_pairs(program.score, index, old, is_seen)
            if not new.requires_grad:
                break
            peaks, log_totals = softmax[:, :, rows].split(1, 3)
            weights = torch.exp2((new - peaks) / math.log(2) - log_totals)
            changes = weights * (_dots(upstream[:, :, rows], value[:, :, columns]) - deltas[:, :, rows, None])
            parts = torch.autograd.grad(new, trained, torch.where(is_seen, changes, 0), materialize_grads=True)
            for total, part in zip(sums, parts, strict=True):
                total += part
        return [total.to(each.dtype) for total, each in zip(sums, trained, strict=True)]


library(NAME).impl(GRADIENTS, _gradients, KEY)

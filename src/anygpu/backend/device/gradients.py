"""Gives each leaf's gradient memory of its own, and tells which gradients a backward pass needs.

Autograd hands a gradient to a leaf without a copy if nobody else holds that tensor, although another may view the same
memory. After `(a.view(12) + b.view(12)).sin().sum().backward()`, whatever is added to `a.grad` would reach `b.grad`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from anygpu.backend.aliasing import overlapping
from anygpu.backend.device.storage import OFFSET_BITS
from anygpu.backend.library import is_ours
from anygpu.backend.private import dispatcher

#: An entry for each backward pass in progress that was asked for some gradients only.
selective_passes: list[None] = []


def wanted_gradients(ctx: Any) -> Sequence[bool]:
    """An autograd function's `needs_input_grad`, less what this pass does not ask for. Its tensors must come first."""
    needs = ctx.needs_input_grad
    if not selective_passes:
        return needs
    edges = ctx.next_functions
    return [is_needed and dispatcher.will_run(edges[position][0]) for position, is_needed in enumerate(needs)]


def leaves_without_gradient(roots: Iterable[Any]) -> list[torch.Tensor]:
    """Those that a backward pass can reach from `roots`, which are tensors or gradient edges."""
    waiting = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen, leaves = {None, *waiting}, []
    for node in filter(None, waiting):
        edges = node.next_functions
        for following, _ in edges:
            if following not in seen:
                seen.add(following)
                waiting.append(following)
        if not edges and isinstance(leaf := getattr(node, "variable", None), torch.Tensor) and leaf.grad is None:
            leaves.append(leaf)
    return leaves


def _has_memory(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and is_ours(tensor)


def separate(leaves: Sequence[torch.Tensor], given: Iterable[torch.Tensor | None]) -> None:
    """Copy each leaf's gradient that overlaps another's, or one that the caller has `given`."""
    pairs: list[tuple[Any, Any]] = [(None, each) for each in given] + [(leaf, leaf.grad) for leaf in leaves]
    pairs = [pair for pair in pairs if _has_memory(pair[1])]
    if len({gradient.data_ptr() >> OFFSET_BITS for _, gradient in pairs}) == len(pairs):
        return
    owned = {at for at, (leaf, _) in enumerate(pairs) if leaf is not None}
    for at in {max(clash) for clash in overlapping(tuple(gradient for _, gradient in pairs), owned)}:
        leaf, gradient = pairs[at]
        leaf.grad = gradient.clone()

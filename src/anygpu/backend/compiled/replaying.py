"""Activation checkpointing runs random operators twice from one state. PyTorch knows only its own devices' states."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from anygpu.backend import generators
from anygpu.backend.compiled import nodes
from anygpu.backend.library import is_ours


def _run_and_save(index: int, op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    return generators.default(index).get_state(), op(*args, **kwargs)


def _run_with(index: int, state: torch.Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = generators.default(index)
    present = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(present)


_STAND_INS: dict[str, Callable[..., Any]] = {"run_and_save_rng_state": _run_and_save, "run_with_rng_state": _run_with}


def stand_in(node: fx.Node) -> Callable[..., Any] | None:
    function = _STAND_INS.get(getattr(node.target, "__name__", ""))
    tensors = filter(is_ours, nodes.examples([node, *node.all_input_nodes]))
    index = next((tensor.device.index for tensor in tensors), None)
    return functools.partial(function, index) if function and index is not None else None

"""The same training steps with the loss and the optimizer under `torch.compile`, beside PyTorch's eager ones."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.groups import training
from benchmarks.row import Row


def rows(large: bool) -> Iterator[Row]:
    return training.rows(large, compiled=True)

"""Tiny eager operators, whose cost is all on the host. The time includes draining the device's queue."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from benchmarks.inputs import normal
from benchmarks.row import Case, Row

Operator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_OPERATORS: dict[str, Operator] = {
    "add": lambda x, y: x + y,
    "add in place": lambda x, y: x.add_(y),
    "multiply by a scalar": lambda x, y: x * 1.5,
    "relu": lambda x, y: x.relu(),
    "sum": lambda x, y: x.sum(),
    "softmax": lambda x, y: x.softmax(1),
    "matmul": lambda x, y: x @ y,
    "view": lambda x, y: x.view(-1),
}


def _row(name: str, operator: Operator) -> Row:
    def prepare(device: torch.device) -> Case:
        x, y = normal(8, 8).to(device), normal(8, 8, seed=1).to(device)
        return Case(lambda: operator(x, y))

    return Row(name, prepare, "us")


def rows(large: bool) -> Iterator[Row]:
    for name, operator in _OPERATORS.items():
        yield _row(name, operator)

"""Operators bound by memory bandwidth. Rates count each input and output once."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from benchmarks.inputs import normal
from benchmarks.row import Case, Row

#: The row against which all rates in GB/s are also stated.
COPY = "copy"

Operator = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

#: By name: the operator on two float32 matrices, and the bytes that it moves for each element of one.
_OPERATORS: dict[str, tuple[Operator, int]] = {
    COPY: (lambda x, y: y.copy_(x), 8),
    "add": (lambda x, y: x + y, 12),
    "add in place": (lambda x, y: x.add_(y), 12),
    "broadcast add": (lambda x, y: x + y[0], 8),
    "relu": (lambda x, y: x.relu(), 8),
    "exp": (lambda x, y: x.exp(), 8),
    "gelu": (lambda x, y: functional.gelu(x), 8),
    "tanh": (lambda x, y: x.tanh(), 8),
    "cast to float16": (lambda x, y: x.half(), 6),
    "cast to bfloat16": (lambda x, y: x.bfloat16(), 6),
    "transpose": (lambda x, y: x.T.contiguous(), 8),
    "sum of all": (lambda x, y: x.sum(), 4),
    "sum of rows": (lambda x, y: x.sum(1), 4),
    "sum of columns": (lambda x, y: x.sum(0), 4),
    "max of all": (lambda x, y: x.max(), 4),
    "max of rows": (lambda x, y: x.amax(1), 4),
    "softmax": (lambda x, y: x.softmax(1), 8),
    "layer norm": (lambda x, y: functional.layer_norm(x, x.shape[1:], y[0], y[1]), 8),
}


def _row(name: str, operator: Operator, element_bytes: int, height: int, width: int) -> Row:
    def prepare(device: torch.device) -> Case:
        # The shift keeps sums from cancelling, which would leave their relative error without a bound.
        x, y = normal(height, width).to(device).add_(0.5), normal(height, width, seed=1).to(device)
        return Case(lambda: operator(x, y))

    return Row(name, prepare, "GB/s", work=element_bytes * height * width)


def rows(large: bool) -> Iterator[Row]:
    for name, (operator, element_bytes) in _OPERATORS.items():
        yield _row(name, operator, element_bytes, 16384 if large else 4096, 4096)

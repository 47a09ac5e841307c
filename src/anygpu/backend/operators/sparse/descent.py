"""Runs conjugate gradients in the sparse family's own kernels, where the matrix and the device suit those."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygpu.backend.device import devices
from anygpu.backend.operators.sparse.bands import find_bands
from anygpu.backend.operators.sparse.launches import Multiplier
from anygpu.backend.operators.sparse.patterns import Pattern
from anygpu.backend.operators.table import dtype_of
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe, planned
from anygpu.families.sparse import build, descent, settings


class Progress(NamedTuple):
    status: int
    steps: int
    #: Those of the residual that the iteration carries.
    squares: float


def _longest_row(pattern: Pattern) -> int:
    if "longest row" not in pattern.prepared:
        pattern.prepared.add("longest row", int(pattern.starts.diff().max()))
    return int(pattern.prepared["longest row"])


def _plan(tensors: Sequence[Tensor], offsets: list[int] | None, is_scaled: bool, inputs: Inputs) -> TensorPlan | None:
    """None once the kernels have failed their proof."""
    if not settings.descends(tensors[0][0].numel(), inputs.graph.capabilities):
        return None
    vectors, state, *others = (inputs.add_tensor(each, dtype_of(each.dtype)) for each in tensors)
    scaling = others.pop() if is_scaled else None
    build.descent_step(inputs.graph, vectors, state, others, offsets, scaling, inputs.add_number())
    return TensorPlan(inputs)


class Descent(NamedTuple):
    """One solution from zero. The caller fills `residual` first."""

    solution: Tensor
    residual: Tensor
    numbers: Tensor
    plan: TensorPlan
    tensors: Sequence[Tensor]

    def advance(self, count: int, limit: float) -> None:
        """Queues iterations, which stand still once the squares are within the `limit`. The first takes no step."""
        values: list[Any] = []
        numbers: list[int] = []
        describe(self.tensors, [], values, numbers, False)
        values.append(limit)
        for _ in range(count):
            self.plan.run(values, numbers)

    def progress(self) -> Progress:
        numbers = self.numbers.tolist()
        return Progress(int(numbers[descent.STATUS]), int(numbers[descent.STEPS]), numbers[descent.SQUARES])


def descent_for(multiplier: Multiplier, scaling: Tensor | None, like: Tensor) -> Descent | None:
    """For right-hand sides of that shape and dtype. `scaling` is a diagonal preconditioner."""
    pattern, capabilities = multiplier.pattern, devices.opened(like.device).capabilities
    is_plain = like.dtype in (torch.float32, torch.float64) and like.numel() == like.shape[-2]
    if not (is_plain and pattern.count and settings.descends(pattern.height, capabilities)):
        return None
    bands = find_bands(pattern, multiplier.values)
    if not (bands or settings.has_short_rows(pattern.height, pattern.count, _longest_row(pattern))):
        return None
    vectors = like.new_zeros(descent.VECTORS, *like.shape)
    state = like.new_zeros(settings.descent_numbers(pattern.height, capabilities))
    matrix = [bands.values] if bands else [multiplier.values, pattern.starts, pattern.columns]
    tensors = vectors, state, *matrix, *([] if scaling is None else [scaling.contiguous()])
    key = "descent", like.dtype, scaling is None
    prepare = partial(_plan, tensors, bands and bands.offsets, scaling is not None)
    plan = pattern.prepared.get(key) or pattern.prepared.add(key, planned(like.device, "cg", prepare))
    views = vectors[descent.SOLUTION], vectors[descent.RESIDUAL], state[: descent.NUMBERS]
    return Descent(*views, plan, tensors) if plan else None

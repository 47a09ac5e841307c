"""The hot path of every eager operator: describe the call, find its routine, run it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend import long_lists
from anygpu.backend.operators import table
from anygpu.backend.planning import Routine
from anygpu.backend.private.dispatcher import Operator
from anygpu.backend.resizing import routine_for
from anygpu.backend.tensor_plan import describe
from anygpu.compiler.plan_cache import PlanCache

_default_dtype = torch.get_default_dtype


@functools.cache
def kernel_for(op: Operator) -> Callable[..., Any]:
    routines: PlanCache[Routine] = PlanCache()
    late: bool | None = None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal late
        if late is None:
            late = table.takes_late_floats(op)
        key: list[Any] = [_default_dtype()]
        values: list[Any] = []
        numbers: list[int] = []
        describe(args, key, values, numbers, late)
        if kwargs:
            key += kwargs
            describe(kwargs.values(), key, values, numbers, late)
        signature = tuple(key)
        return (routines.get(signature) or new_routine(signature, args, kwargs))(args, kwargs, values, numbers)

    def new_routine(signature: tuple[Any, ...], args: Any, kwargs: dict[str, Any]) -> Routine:
        return long_lists.unplanned(op, args, kwargs, signature) or routines.add(
            signature, long_lists.watched(op, args, kwargs, routine_for(op, args, kwargs, bool(late), signature))
        )

    return kernel


def run(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return kernel_for(op)(*args, **kwargs)

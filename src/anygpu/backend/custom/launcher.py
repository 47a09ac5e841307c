"""Launches a user's kernel, in either language: checks its tensors, and makes it the one step of a plan."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import increment_version

from anygpu.backend.device import devices
from anygpu.backend.library import NAME, is_ours
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe, planned
from anygpu.compiler.expressions import Storage
from anygpu.compiler.plan_cache import PlanCache
from anygpu.compiler.steps import Handwritten
from anygpu.lang.accesses import Accesses, accesses_of
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, Number
from anygpu.lang.kernel import KernelCall

#: What a kernel gets for a launch's arguments, in their order.
StandIns = tuple[Buffer | Parameter | None, ...]
MakeCall = Callable[[StandIns, Capabilities], KernelCall]
#: A workgroup's number is an int32.
_MOST_GROUPS = (1 << 31) - 1


def count_of(number: Any, what: str, least: int, most: int = _MOST_GROUPS) -> int:
    if not hasattr(number, "__index__"):
        raise TypeError(f"{what} must be an integer, not {number!r}")
    if not least <= operator.index(number) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, not {number}")
    return operator.index(number)


class Arguments:
    """One launch's tensors and numbers."""

    def __init__(self, kernel_name: str) -> None:
        self.kernel_name = kernel_name
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Number] = []
        #: For each argument, whether it is a tensor, and its type in the kernel; or None if it is absent.
        self.kinds: list[tuple[bool, DType] | None] = []
        self.device: torch.device | None = None

    def add_absent(self) -> None:
        self.kinds.append(None)

    def add_number(self, number: Number, dtype: DType) -> None:
        self.numbers.append(dtype.convert(number))
        self.kinds.append((False, dtype))

    def add_tensor(self, tensor: torch.Tensor, dtype: DType, name: str, *, empty_is_absent: bool = False) -> None:
        problem = None
        if not is_ours(tensor):
            problem = f'is on {tensor.device}; move it with .to("{NAME}")'
        elif tensor.device != (self.device or tensor.device):
            problem = f"is on {tensor.device}, but an earlier one is on {self.device}"
        elif tensor.layout != torch.strided or not tensor.is_contiguous():
            problem = "is not contiguous, and a kernel sees only memory; pass .contiguous(), or a flat view of it"
        elif tensor.is_conj() or tensor.is_neg():
            problem = "is conjugated or negated lazily; pass .resolve_conj().resolve_neg()"
        if problem:
            raise ValueError(f"the tensor `{name}` of {self.kernel_name} {problem}")
        self.device = tensor.device
        if empty_is_absent and not tensor.numel():
            self.add_absent()
            return
        self.tensors.append(tensor)
        self.kinds.append((True, dtype))

    def stand_ins(self, inputs: Inputs) -> StandIns:
        """Adds the tensors to `inputs`, and then the numbers."""
        dtypes = [dtype for is_tensor, dtype in filter(None, self.kinds) if is_tensor]
        storages = iter([*map(inputs.add_tensor, self.tensors, dtypes)])

        def stand_in(is_tensor: bool, dtype: DType) -> Buffer | Parameter:
            return Buffer(next(storages), dtype) if is_tensor else Parameter(inputs.add_number(), dtype)

        return tuple(kind and stand_in(*kind) for kind in self.kinds)


class Launcher:
    """One kernel's plans."""

    def __init__(self) -> None:
        self._plans: PlanCache[TensorPlan] = PlanCache()
        #: By the key of a call, so that only a new program is traced.
        self._accesses: PlanCache[Accesses] = PlanCache(256)

    def launch(self, signature: Hashable, arguments: Arguments, make_call: MakeCall) -> None:
        """`signature` must tell apart all that `make_call` depends on, but for the arguments."""
        key: list[Any] = [signature, arguments.device or devices.current.index, *arguments.kinds]
        values: list[Any] = []
        numbers: list[int] = []
        describe(arguments.tensors, key, values, numbers, False)
        whole = tuple(key)
        plan = self._plans.get(whole) or self._plans.add(
            whole, planned(arguments.device, "", functools.partial(self._plan, arguments, make_call))
        )
        plan.run(values + arguments.numbers, numbers)
        if plan.written:
            # So that autograd refuses a tensor that it saved before this launch.
            increment_version([arguments.tensors[position] for position in plan.written])

    def _plan(self, arguments: Arguments, make_call: MakeCall, inputs: Inputs) -> TensorPlan:
        call = make_call(arguments.stand_ins(inputs), inputs.graph.capabilities)
        written, may_wait = self._accesses.get(call.key) or self._accesses.add(call.key, accesses_of(call))
        handles = (buffer.handle for position, buffer in enumerate(call.buffers) if position in written)
        writes = tuple(handle for handle in handles if isinstance(handle, Storage))
        call = replace(call, groups_may_wait=True) if may_wait else call
        inputs.graph.add(Handwritten(call, writes, origins=(call.name,), overwrites=True))
        return TensorPlan(inputs)


def eagerly(launch: Callable[..., None], *geometry: Any) -> Callable[..., None]:
    """torch.compile must run a launch, and not trace it. Importing its machinery is slow, so that waits till then."""
    return functools.partial(torch.compiler.disable(launch) if torch.compiler.is_compiling() else launch, *geometry)


def as_tuple(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else (value,)

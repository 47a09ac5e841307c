"""An operator for one signature, as the queue holds it: its own Plan, and what it takes to trace the call again."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from anygpu.backend.deferring import queue, windows
from anygpu.backend.device import storage
from anygpu.backend.library import aten, is_ours
from anygpu.backend.operators.table import PRECISION
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves
from anygpu.backend.tensor_plan import TensorPlan
from anygpu.compiler.graph import Graph
from anygpu.compiler.plan import Progress
from anygpu.compiler.prologue import LEAST_ELEMENTS
from anygpu.compiler.steps import Loop
from anygpu.families.matmul.computed import HAS_PROLOGUE, TAKES_PROLOGUE
from anygpu.lang.ir import KernelError
from anygpu.runtime import footprint

#: With more tensors an operator works on lists, and shares a window only with its like.
_MOST_TENSORS = 32
#: What a step holds of the host's memory, and what each of its tensors adds.
_STEP_BYTES, _TENSOR_BYTES = 1500, 400
_Generator = torch.Generator
_ON_BITS = frozenset({aten.bitwise_and, aten.bitwise_right_shift, aten.__rshift__})


class Given(NamedTuple):
    """A tensor on the device, whose place and byte offset are the values from `at` on."""

    at: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_conj: bool = False


class Traits(NamedTuple):
    """What the queue needs to know of an operator's graph."""

    is_product: bool
    reduces: bool
    #: The float32 precision that it was made for, if that mattered.
    precision: str | None
    #: Whether it is a product that could compute a matrix as it loads it.
    takes_prologue: bool
    #: Whether it does so by itself.
    has_prologue: bool

    @classmethod
    def of(cls, graph: Graph) -> Traits:
        loops = [each for each in graph.steps if isinstance(each, Loop)]
        is_product, reduces = len(loops) < len(graph.steps), any(each.columns for each in loops)
        shared = graph.shared
        return cls(is_product, reduces, shared.get(PRECISION), TAKES_PROLOGUE in shared, HAS_PROLOGUE in shared)


class _Number(NamedTuple):
    """A late float; or with a `dtype`, a CPU tensor without dimensions."""

    at: int
    dtype: torch.dtype | None

    def among(self, values: list[Any]) -> Any:
        if self.dtype is None:
            return values[self.at]
        number = complex(*values[self.at : self.at + 2]) if self.dtype.is_complex else values[self.at]
        return torch.tensor(number, dtype=self.dtype, device="cpu")


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    return [_replaced(each, replace) for each in value] if type(value) in (list, tuple) else replace(value)


def _may_be_weights(op: Operator, given: Given) -> bool:
    """Bytes; or words that are shifted or masked, as indices are not."""
    if given.dtype is torch.bool or 16 * math.prod(given.shape) * given.dtype.itemsize < LEAST_ELEMENTS:
        return False
    return given.dtype.itemsize == 1 or (given.dtype.itemsize <= 4 and op.overloadpacket in _ON_BITS)


class Step(queue.Work):
    results: range
    regrouped = staticmethod(windows.regrouped)

    def __init__(self, op: Operator, args: Any, kwargs: Any, late: bool, plan: TensorPlan, traits: Traits) -> None:
        self.op, self.plan, self.device, self.device_index = op, plan, plan.device, plan.device_index
        self.launch = plan.launch
        self.is_ready, self.has_failed = plan.is_ready, False
        self.places, self.results, self.reports_faults = plan.places, plan.results, plan.reports_faults
        pairs = [position for at in plan.places for position in (at, at + 1)]
        #: Picks each place and its offset from the values.
        self.without_numbers = operator.itemgetter(*pairs) if pairs else lambda values: ()
        self.updated = [plan.places[position] for position in plan.written]
        self.byte_count = plan.byte_count
        #: The tensors that it takes and makes, and the positions of its late numbers and its seeds.
        self.taken: list[Given] = []
        self.numbers: list[int] = []
        self._names, self._template = [*kwargs], _replaced([args, [*kwargs.values()]], lambda x: self._noted(x, late))
        self.made = [Given(at, *each.layout) for at, each in zip(plan.results, plan.blueprints, strict=True)]
        first_seed = 2 * len(self.taken) + len(self.numbers)
        self.seeds = range(first_seed, first_seed + plan.seed_count)
        self.is_product, self.reduces = traits.is_product, traits.reduces
        self.is_wide = len(self.taken) > _MOST_TENSORS
        self.takes_prologue = traits.takes_prologue
        self.is_element_wise = not (self.is_product or self.reduces or self.is_wide)
        #: Whether it may be the first to expand quantised weights.
        self.unpacks = self.is_element_wise and not self.updated and any(_may_be_weights(op, x) for x in self.taken)
        tensors = *self.taken, *self.made
        self.can_fuse = all(not each.dtype.is_complex and 0 not in each.shape for each in tensors)
        # In a recurring window, it would expand its weights in memory, and sum in another order.
        self.can_fuse &= not traits.has_prologue
        self._settings = torch.get_default_dtype(), traits.precision
        #: When it was last called, in how many eras, and with which operators it may share a window.
        self.era, self._era_count, self.kind = queue.Era(-99, -99), 0, (self.is_wide, False)
        #: How each of its sums is ordered in its own Plan, once a window has asked.
        self.sum_orders: list[Hashable] | None = None
        footprint.note(_STEP_BYTES + _TENSOR_BYTES * len(tensors))

    def _noted(self, value: Any, floats_are_late: bool) -> Any:
        at = 2 * len(self.taken) + len(self.numbers)
        if is_ours(value):
            self.taken.append(Given(at, tuple(value.shape), value.stride(), value.dtype, value.is_conj()))
            return self.taken[-1]
        if isinstance(value, torch.Tensor):
            self.numbers += range(at, at + 1 + value.is_complex())
            return _Number(at, value.dtype)
        if type(value) is float and floats_are_late:
            self.numbers.append(at)
            return _Number(at, None)
        return None if type(value) is _Generator else value

    def note_use(self, era: queue.Era) -> None:
        self._era_count += 1
        self.kind = self.is_wide, self._era_count >= queue.OFTEN or era.soon_follows(self.era)
        self.era = era

    @property
    def can_be_traced_now(self) -> bool:
        """Whether the settings that it was traced under still hold."""
        dtype, precision = self._settings
        return dtype is torch.get_default_dtype() and precision in (None, dispatcher.float32_precision())

    def arguments(
        self, values: list[Any], tensor_for: Callable[[Given], Any], number_for: Callable[[Any], Any] = lambda x: x
    ) -> tuple[list[Any], dict[str, Any]]:
        def argument(entry: Any) -> Any:
            if isinstance(entry, _Number):
                return number_for(entry.among(values))
            return tensor_for(entry) if isinstance(entry, Given) else entry

        args, named = _replaced(self._template, argument)
        return args, dict(zip(self._names, named, strict=True))

    def prepare(self) -> None:
        try:
            if not self.is_ready:
                self.plan.prepare()
        except KernelError:
            self.has_failed, self.launch = True, self._replay
        self.is_ready = True

    def launch_now(self, values: list[Any], numbers: list[int]) -> None:
        self.prepare()
        if self.has_failed:
            queue.flush()
            self._replay(values)
        else:
            self.plan.launch_now(values, numbers)

    def _replay(self, values: list[Any], _: Progress | None = None) -> None:
        """Calls the operator again. It now finds another routine, with safer kernels or on the CPU."""

        def tensor_for(given: Given) -> torch.Tensor:
            at, shape, strides, dtype, is_conj = given
            tensor = storage.borrowed(values[at], values[at + 1], shape, strides, dtype, self.device_index)
            return tensor.conj() if is_conj else tensor

        with queue.replaying(), dispatcher.plain_dispatch():
            args, kwargs = self.arguments(values, tensor_for)
            results = filter(torch.is_tensor, tree_leaves(self.op(*args, **kwargs)))
            for made, result in zip(self.made, results, strict=False):
                tensor_for(made).copy_(result)

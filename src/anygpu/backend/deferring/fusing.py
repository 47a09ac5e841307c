"""Plans a window of operators as a whole, so that it gives the very bits that their own Plans give.

Three rules see to that. A result is rounded to its dtype before the next operator takes it. An operator that sums
takes its operands as they would lie in memory, and so chooses its usual schedule. And where fusion would still change
the order of a sum, that operator keeps its own Plan.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from anygpu.backend import variants
from anygpu.backend.deferring.queue import Entry, Work
from anygpu.backend.device.storage import Place, span
from anygpu.backend.operators.table import dtype_of
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_leaves
from anygpu.backend.stand_ins import in_own_memory, is_worth_storing, output_storages, stand_in
from anygpu.backend.tensor_plan import Inputs, TensorPlan, planned
from anygpu.backend.tracing import Content, Tracer
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Node
from anygpu.compiler.scheduling import sum_orders
from anygpu.compiler.steps import Loop
from anygpu.lang.dtypes import float32, float64, uint32
from anygpu.lang.ir import KernelError
from anygpu.lang.values import Value

if TYPE_CHECKING:
    from anygpu.backend.deferring.step import Given, Step


class Fused(Work):
    """Several operators' work. `pick` takes its values from all of theirs in a row."""

    def __init__(self, plan: TensorPlan, picks: Sequence[int], result_count: int) -> None:
        self._plan, self.device, self.launch = plan, plan.device, plan.launch
        self.is_ready, self.reports_faults = plan.is_ready, plan.reports_faults
        self.pick: Callable[[list[Any]], Any] = operator.itemgetter(*picks)
        self.places, self.results = plan.places, plan.places[len(plan.places) - result_count :]
        self.updated = [plan.places[position] for position in plan.written]

    def prepare(self) -> None:
        self._plan.prepare()
        self.is_ready = True


class Part(NamedTuple):
    """A stretch of a window. Unless it is `fused`, each operator runs its own Plan."""

    start: int
    stop: int
    fused: Fused | None = None

    def prepared(self) -> Part:
        try:
            if self.fused:
                self.fused.prepare()
        except KernelError:
            return Part(self.start, self.stop)
        return self


class _Unfusable(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


def _opaque(value: Value, zero: Value) -> Value:
    """The same value, in a form that no compiler can join with a later addition into one rounding."""
    return (value.view(value.dtype.bits) ^ zero.to(value.dtype.bits)).view(value.dtype)


class _RoundingTracer(Tracer):
    #: The storages that the present operator updates, and that a later one reads.
    passed_on: frozenset[int] = frozenset()

    @functools.cached_property
    def _zero(self) -> Node:
        return self.graph.constant(0, uint32)

    def rounded(self, node: Node) -> Node:
        cost, storages = node.weight()
        if node.dtype not in (float32, float64) or cost == storages:
            return node
        result = self.graph.map(_opaque, node.dtype, node, self._zero, cost=0)
        result.strides = node.strides
        return result

    def write(self, tensor: torch.Tensor, value: Content) -> None:
        is_passed_on = isinstance(value, Node) and dispatcher.storage_identity(tensor) in self.passed_on
        super().write(tensor, self.rounded(value) if is_passed_on else value)  # type: ignore[arg-type]


class _Use(NamedTuple):
    """A tensor that an operator takes. `at` is its place's position among all values."""

    position: int
    given: Given
    place: Place
    offset: int
    at: int
    is_updated: bool

    @property
    def end(self) -> int:
        return self.offset + span(self.given.shape, self.given.strides) * self.given.dtype.itemsize


def _sums(steps: Sequence[Any]) -> list[Loop]:
    return [step for step in steps if isinstance(step, Loop) and step.reduces]


class _Trace:
    """A stretch of operators in one graph. Of their results, those that are `kept` reach memory."""

    def __init__(self, entries: Sequence[Entry], kept: set[Place], inputs: Inputs) -> None:
        self._entries, self._kept, self._inputs, self._tracer = entries, kept, inputs, _RoundingTracer(inputs.graph)
        self._firsts = [0, *itertools.accumulate(len(values) for _, values in entries)]
        self._uses = [
            _Use(position, given, values[given.at], values[given.at + 1], first + given.at, given.at in step.updated)
            for position, ((step, values), first) in enumerate(zip(entries, self._firsts, strict=False))
            for given in step.taken
        ]
        self._made = {values[at] for step, values in entries for at in step.results}
        #: For each place, the last operator that updates it, and how many operators to come take it.
        self._updated = {use.place: use.position for use in self._uses if use.is_updated}
        self._later = Counter(use.place for use in self._uses)
        #: For each stretch of memory, a meta tensor over it, and the byte offset at which that begins.
        self._bases: dict[Hashable, tuple[torch.Tensor, int]] = {}
        self.picks: list[int] = []
        #: For each operator, the loops in which it reduces.
        self.sums: list[list[Loop]] = []
        inputs.graph.frees_inputs = not entries[0][0].is_wide
        self._add_inputs()
        for position in range(len(entries)):
            try:
                self._add_operator(position)
            except Exception as error:
                raise _Unfusable(position) from error
        self.outputs = self._add_outputs()

    def _memory(self, use: _Use) -> Hashable:
        """Memory that is only read comes in as each operator's own Plan would take it: from its tensor's start."""
        is_whole = use.place in self._made or use.place in self._updated
        return use.place if is_whole else (use.place, use.offset, use.given.dtype)

    def _add_inputs(self) -> None:
        stretches: dict[Hashable, list[_Use]] = {}
        for use in self._uses:
            if use.place not in self._made:
                stretches.setdefault(self._memory(use), []).append(use)
        for memory, uses in stretches.items():
            first = min(uses, key=operator.attrgetter("offset"))
            dtype, byte_count = first.given.dtype, max(use.end for use in uses) - first.offset
            length, address = byte_count // dtype.itemsize, first.offset | 16
            storage = self._inputs.add(Storage(dtype_of(dtype), length, alignment=address & -address))
            self._bases[memory] = torch.empty(length, dtype=dtype, device="meta"), first.offset
            self._tracer.bind(self._bases[memory][0], self._inputs.graph.placed(storage, (length,), (1,)))
            self.picks += first.at, first.at + 1

    def _view(self, use: _Use) -> torch.Tensor:
        (base, start), (_, shape, strides, dtype, _) = self._bases[self._memory(use)], use.given
        if dtype is not base.dtype:
            if use.place in self._updated or dtype.itemsize != base.itemsize:
                raise TypeError("it takes memory as another dtype")
            base = base.view(dtype)
        return base.as_strided(shape, strides, (use.offset - start) // dtype.itemsize)

    def _add_operator(self, position: int) -> None:
        tracer, graph, (step, values) = self._tracer, self._inputs.graph, self._entries[position]
        uses = {use.given.at: use for use in self._uses if use.position == position}
        later = self._later
        later.subtract(use.place for use in uses.values())
        views = {at: self._view(use) for at, use in uses.items()}
        updated = {use.place: self._bases[use.place][0] for use in uses.values() if use.is_updated}
        for at, use in uses.items():
            if step.is_product or step.reduces:
                graph.place(tracer.base(views[at]))
            elif use.is_updated and use.place in self._made and self._is_replaced(step, use):
                self._make_lazy(views[at])
        tracer.passed_on = frozenset(dispatcher.storage_identity(updated[each]) for each in updated if later[each])
        number_for = functools.partial(stand_in, tracer, self._inputs, floats_are_late=True)
        args, kwargs = step.arguments(values, lambda given: views[given.at], number_for)
        self.picks += [self._firsts[position] + at for at in step.numbers]
        graph.origin, seed_count, earlier = step.op.overloadpacket.__name__, len(tracer.seeds), {*graph.steps}
        result = tracer.call(step.op, *args, **kwargs)
        assert len(tracer.seeds) - seed_count == len(step.seeds)
        if step.made:
            results = filter(torch.is_tensor, tree_leaves(in_own_memory(tracer, result, (args, kwargs))))
            for given, meta in zip(step.made, results, strict=True):
                self._add_result(values[given.at], given, meta, is_read=later[values[given.at]] > 0)
        self.sums.append(_sums([each for each in graph.steps if each not in earlier]))
        for place in [*(values[at] for at in step.results), *filter(self._made.__contains__, updated)]:
            base = tracer.base(self._bases[place][0])
            is_final = self._updated.get(place, position) == position
            if is_final and (place in self._kept or (later[place] > 1 and is_worth_storing(base))):
                graph.place(base)

    def _is_replaced(self, step: Step, use: _Use) -> bool:
        """Whether the operator gives all of an earlier result a new value, element by element."""
        base = self._tracer.base(self._bases[use.place][0])
        is_whole = (base.shape, base.strides, 0) == (use.given.shape, use.given.strides, use.offset)
        return is_whole and variants.is_in_place(step.op) and torch.Tag.pointwise in step.op.tags

    def _make_lazy(self, tensor: torch.Tensor) -> None:
        """An update then makes a new value and overwrites nothing, so it can be a product's epilogue."""
        base, graph = self._tracer.base(tensor), self._inputs.graph
        # The base itself keeps the values from before any update of a part.
        lazy = graph.reindex(graph.view(base, base.shape, base.strides, 0), base.shape, lambda index: index)
        lazy.strides = base.strides
        self._tracer.bind(tensor, lazy)

    def _add_result(self, place: Place, given: Given, meta: torch.Tensor, *, is_read: bool) -> None:
        tracer = self._tracer
        assert (meta.shape, meta.dtype) == (given.shape, given.dtype)
        base = tracer.base(meta)
        is_whole = base.size == meta.numel() and span(base.shape, base.strides) == base.size
        if not (is_whole and meta.stride() == given.strides and meta.storage_offset() == 0) or meta.is_neg():
            value, meta = (
                tracer.read(meta),
                torch.empty_strided(given.shape, given.strides, dtype=given.dtype, device="meta"),
            )
            tracer.define(meta, value)
        if is_read and not tracer.base(meta).placement:
            tracer.bind(meta, tracer.rounded(tracer.base(meta)))
        self._bases[place] = meta, 0

    def _add_outputs(self) -> list[Storage]:
        positions = {
            values[at]: first + at
            for (step, values), first in zip(self._entries, self._firsts, strict=False)
            for at in step.results
            if values[at] in self._kept
        }
        metas = [self._bases[place][0] for place in positions]
        outputs = output_storages(self._tracer, metas, set(self._inputs.storages))
        for storage, at in zip(outputs, positions.values(), strict=True):
            self._inputs.add(storage)
            self.picks += at, at + 1
        self.picks += [
            first + at for (step, _), first in zip(self._entries, self._firsts, strict=False) for at in step.seeds
        ]
        return outputs

    def sum_orders(self) -> list[list[Hashable]]:
        """For each operator, the order of each of its sums; None for one that nothing needs."""
        orders = sum_orders(self._inputs.graph, self._inputs.storages)
        return [[*map(orders.get, sums)] for sums in self.sums]

    def plan(self) -> Fused:
        return Fused(TensorPlan(self._inputs, seeds=self._tracer.seeds, waits=False), self.picks, len(self.outputs))


def _own_sum_orders(entry: Entry) -> list[Hashable]:
    step, values = entry
    if step.sum_orders is None:
        results = {values[at] for at in step.results}
        step.sum_orders = planned(
            step.device_index, "", lambda inputs: _Trace([entry], results, inputs).sum_orders()[0]
        )
    return step.sum_orders


def _fused(entries: Sequence[Entry], kept: set[Place], unpacks: bool, inputs: Inputs) -> Fused:
    """If it `unpacks`, only the last operator sums, and it may do so in another order."""
    inputs.graph.computes_operands = unpacks
    trace = _Trace(entries, kept, inputs)
    for position, orders in enumerate(trace.sum_orders() if any(trace.sums) and not unpacks else ()):
        own = _own_sum_orders(entries[position]) if orders else []
        if len(own) != len(orders) or any(order not in (None, usual) for order, usual in zip(orders, own, strict=True)):
            raise _Unfusable(position)
    return trace.plan()


def _parts(window: Sequence[Entry], held: set[Place], start: int, stop: int, unpacks: bool = False) -> list[Part]:
    if stop - start < 2:
        return [Part(start, stop)] * (stop - start)
    entries = window[start:stop]
    kept = held | {values[given.at] for step, values in window[stop:] for given in step.taken}
    try:
        for position, (step, _) in enumerate(entries):
            if not step.can_fuse or step.has_failed:
                raise _Unfusable(position)
        with dispatcher.plain_dispatch():
            return [
                Part(
                    start,
                    stop,
                    planned(entries[0][0].device_index, "", functools.partial(_fused, entries, kept, unpacks)),
                )
            ]
    except _Unfusable as unfusable:
        cuts = start, start + unfusable.position, start + unfusable.position + 1, stop
    except Exception:
        # Most likely a kernel is too large, and halving finds where. The calls have returned, so nothing may fail.
        cuts = start, (start + stop) // 2, (start + stop) // 2, stop
    return [part for first, last in itertools.pairwise(cuts) for part in _parts(window, held, first, last, unpacks)]


def _distinct_elements(given: Given) -> int:
    return math.prod(size for size, stride in zip(given.shape, given.strides, strict=True) if stride)


def _hiding_faults(head: Sequence[Entry]) -> set[Place]:
    """Results that follow from an operator which may report a fault, and that no operator takes whole."""
    sizes: dict[Place, int] = {}
    taken_whole: set[Place] = set()
    for step, values in head:
        taken = [(values[given.at], given) for given in step.taken if values[given.at] in sizes]
        taken_whole.update(place for place, given in taken if _distinct_elements(given) >= sizes[place])
        if taken or step.reports_faults:
            sizes.update((values[given.at], _distinct_elements(given)) for given in step.made)
    return sizes.keys() - taken_whole


def unpacking_parts(head: Sequence[Entry], needed: set[Place]) -> list[Part]:
    """Fuses the operators from packed weights to their product. Results that none of them reads are stored too."""
    read = {values[given.at] for step, values in head for given in step.taken}
    unread = {values[at] for step, values in head for at in step.results} - read
    return _parts(head, needed | unread | _hiding_faults(head), 0, len(head), unpacks=True)


def parts(window: Sequence[Entry]) -> list[Part]:
    """Divides a window, and fuses each part.

    A program may be timing work whose result it drops, or that it repeats on the same tensors. So such a result still
    reaches memory, and each turn is a part of its own. An operator that may report a fault is computed whole too.
    """
    read = {values[given.at] for step, values in window for given in step.taken}
    held, cuts, calls = set[Place](), {0, len(window)}, set[Hashable]()
    for position, (step, values) in enumerate(window):
        results = [values[at] for at in step.results]
        is_used = bool(step.updated) or any(place.is_held or place in read for place in results)
        held.update(place for place in results if place.is_held or step.reports_faults or not is_used)
        call = step, *(value for given in step.taken for value in values[given.at : given.at + 2])
        if step.updated and call in calls:
            cuts.add(position)
            calls.clear()
        calls.add(call)
        if not is_used:
            cuts.add(position + 1)
    return [part for start, stop in itertools.pairwise(sorted(cuts)) for part in _parts(window, held, start, stop)]

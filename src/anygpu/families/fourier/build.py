"""Fourier transforms along one dimension, for lengths that have only small prime factors, or are short.

A complex node has a last dimension of two. A line too long for one launch, of n₁ · n₂ elements, is transformed as
n₂ lines of n₁, twisted, and transformed as n₁ lines of n₂.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.expressions import Storage, baked
from anygpu.compiler.graph import EXPENSIVE, Graph, Node
from anygpu.compiler.index import Affine, Var, coalesce, dot, in_memory_order, index_of, row_major, variables, volume
from anygpu.compiler.instructions import index_type
from anygpu.compiler.steps import Handwritten
from anygpu.families.fourier import settings
from anygpu.families.fourier.butterflies import Circle
from anygpu.families.fourier.lines import Chirps, Kind, Lines, Side, Twist
from anygpu.families.fourier.schedules.cpu import CpuTransform, chirps_in_bundles, fourier_in_bundles, fourier_in_parts
from anygpu.families.fourier.schedules.cpu_stages import Stages
from anygpu.families.fourier.schedules.gpu import chirps_in_local_memory, fourier_in_local_memory
from anygpu.families.launching import buffer_of
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.values import Int, Value
from anygpu.lang.view import Axis

#: Less work than this, in elements, is not worth waking another core.
_CPU_GRAIN = 1 << 13


class _Placed(NamedTuple):
    """Lines in memory: the address of each one's start, and the steps of `Side`."""

    storage: Storage
    start: Affine
    step: int
    gap: int = 1

    @classmethod
    def of(cls, node: Node, dim: int, numbers: Sequence[Var], is_real: bool) -> _Placed:
        place = node.graph.realize(node)
        strides = list(place.strides)
        step = strides.pop(dim)
        start = dot(index_of(numbers), strides[: len(numbers)], place.offset)
        return cls(place.storage, start, 2 * step, step) if is_real else cls(place.storage, start, step, strides[-1])

    @property
    def is_contiguous(self) -> bool:
        return (self.step, self.gap) == (2, 1)

    def side(self, digits: Sequence[Var], dtype: DType, on_gpu: bool) -> Side:
        def argument(step: int, baked: Sequence[int] = ()) -> Int:
            return step if step in baked else Parameter(step, dtype, "step")

        *outer, last = map(self.start.coefficient, digits)
        alignment = self.storage.alignment // self.storage.dtype.size
        common = math.gcd(alignment, self.start.constant, self.step, last, *outer)
        return Side(
            buffer=Buffer(self.storage, self.storage.dtype, "lines"),
            origin=Parameter(self.start.constant, dtype, "origin"),
            line_steps=(*map(argument, outer), argument(last, () if on_gpu or self.is_contiguous else (1, 2))),
            step=argument(self.step, (2,) if self.gap == 1 else ()),
            gap=argument(self.gap, (1,)),
            is_paired=on_gpu and self.gap == 1 and common % 2 == 0,
        )


class _Task(NamedTuple):
    kind: Kind
    length: int
    numbers: tuple[Var, ...]
    source: _Placed
    target: _Placed
    #: What multiplies the imaginary parts before and after, and what both parts after.
    signs: tuple[int, int]
    scale: float
    #: Which part of a longer line each is.
    part: Var | None = None
    #: With these, the length is that of their convolution.
    chirps: Chirps | None = None

    @property
    def shape(self) -> settings.Shape:
        are_contiguous = self.source.is_contiguous and self.target.is_contiguous and not self.part
        return settings.Shape(self.length, volume(self.numbers), are_contiguous, self.source.storage.dtype)

    def loops(self) -> list[tuple[Var, int]]:
        """The digits of a line's number. Lanes follow the last, so it should lead to neighbours in memory."""
        forms = [self.source.start, self.target.start, Affine.of(self.part) if self.part else Affine()]
        loops = coalesce(in_memory_order(self.numbers, self.source.start), forms)

        def merit(loop: tuple[Var, int]) -> float:
            across = [side for side in (self.source, self.target) if not side.is_contiguous]
            return min(loop[1], 16) / 4 ** sum(side.start.coefficient(loop[0]) > 2 for side in across)

        best = max(reversed(loops), key=merit)
        others = [loop for loop in loops if loop is not best]
        # Two digits at least, so that most ranks share a program.
        return [*(others or [(Var(1), 1)]), best]


def _described(task: _Task, bundle: int, on_gpu: bool) -> tuple[Lines, list[int]]:
    """The task as the kernels take it, and the extents of the digits of a line's number."""
    dtype, index = task.source.storage.dtype, index_type(max(task.source.storage.length, task.target.storage.length))
    digits, (*outer, last) = zip(*task.loops(), strict=True)
    twist = None
    if task.part:
        circle = Circle.of(task.length * task.part.extent, dtype).at_launch(index)
        twist = Twist(circle, tuple(int(each is task.part) for each in digits))
    lines = Lines(
        kind=task.kind,
        source=task.source.side(digits, index, on_gpu),
        target=task.target.side(digits, index, on_gpu),
        numbers=Axis.of([*outer, -(-last // bundle)], index),
        sign=Parameter(task.signs[0], dtype, "sign"),
        scales=(Parameter(task.scale, dtype, "scale"), Parameter(task.scale * task.signs[1], dtype, "scale")),
        twist=twist,
    )
    return lines, [*outer, last]


def _on_gpu(task: _Task, capabilities: Capabilities) -> KernelCall:
    schedule = settings.on_gpu(task.shape, capabilities)
    arguments, groups = (_described(task, 1, True)[0], schedule), -(-task.shape.lines // schedule.teams)
    size = schedule.teams * schedule.team_size
    if task.chirps:
        return KernelCall(chirps_in_local_memory, (*arguments, task.chirps), groups, size)
    return KernelCall(fourier_in_local_memory, arguments, groups, size)


def _on_cpu(task: _Task, capabilities: Capabilities) -> KernelCall:
    shape, (length, count, _, dtype) = task.shape, task.shape
    lanes = settings.cpu_lanes(length, dtype, capabilities)
    in_parts = not task.chirps and settings.goes_in_parts(shape, capabilities)
    bundle = 1 if in_parts else settings.cpu_bundle(shape, capabilities)
    lines, (*outer, last) = _described(task, bundle, False)
    bundles, staged = math.prod(outer) * -(-last // bundle), length // lanes if in_parts else length
    share = -(-bundles // max(1, min(length * count // _CPU_GRAIN, 4 * capabilities.compute_units)))

    def circle(order: int) -> Circle:
        return Circle.of(order, dtype).at_launch(int32)

    counts = tuple((radix, Parameter(stages, name="stages")) for radix, stages in settings.cpu_stages(staged))
    stages = Stages(lanes, settings.room(dtype, capabilities), Parameter(staged, name="length"), circle(staged), counts)
    numbers = (Parameter(number, lines.numbers.size.dtype) for number in (bundle, last, share))
    schedule = CpuTransform(stages, (circle(length), circle(2 * length)), *numbers)
    if task.chirps:
        return KernelCall(chirps_in_bundles, (lines, schedule, task.chirps), -(-bundles // share), 1)
    kernel = fourier_in_parts if in_parts else fourier_in_bundles
    return KernelCall(kernel, (lines, schedule), -(-bundles // share), 1)


def _launch(graph: Graph, task: _Task) -> None:
    call = (_on_gpu if graph.capabilities.parallel_groups else _on_cpu)(task, graph.capabilities)
    operations = int(5 * task.shape.lines * task.length * math.log2(task.length)) * (2 if task.chirps else 1)
    graph.add(Handwritten(call, (task.target.storage,), operations))


def _add(graph: Graph, task: _Task) -> bool:
    source, target, dtype = task.source, task.target, task.source.storage.dtype
    first = settings.first_factor(task.shape, graph.capabilities)
    if first == task.length:
        _launch(graph, task)
        return True
    if task.kind != "complex":
        return False
    element, part = Var(first), Var(task.length // first)
    parts = source._replace(start=source.start + Affine.of(part) * source.step, step=source.step * part.extent)
    order = in_memory_order((*task.numbers, element, part), parts.start + Affine.of(element) * parts.step)
    address = row_major(order) * 2
    storage = Storage(dtype, 2 * volume(order))

    def between(along: Var) -> _Placed:
        return _Placed(storage, address.at({along: 0}), address.coefficient(along))

    results = target._replace(start=target.start + Affine.of(element) * target.step, step=target.step * first)
    before, after = task.signs
    _launch(graph, _Task("complex", first, (*task.numbers, part), parts, between(element), (before, 1), 1, part))
    rest = _Task("complex", part.extent, (*task.numbers, element), between(part), results, (1, after), task.scale)
    return _add(graph, rest)


def transform(source: Node, target: Node, dim: int, kind: Kind, *, forward: bool, scale: float) -> bool:
    """Transforms `source` into `target`. False if the length has a large prime factor, or a real line is too long."""
    shape = list(source.shape if kind == "to real" else target.shape)[:-1]
    length = shape.pop(dim) - (kind != "complex")
    if not settings.is_smooth(length):
        return False
    numbers, sign = variables(shape), 1 if forward else -1
    sides = _Placed.of(source, dim, numbers, kind == "from real"), _Placed.of(target, dim, numbers, kind == "to real")
    scale = scale / 2 if kind == "from real" else scale
    return _add(source.graph, _Task(kind, length, numbers, *sides, (sign, sign), scale))


def transform_by_chirps(
    source: Node, target: Node, dim: int, tables: tuple[Node, Node], *, forward: bool, scale: float
) -> bool:
    """Transforms complex lines of any length in one launch, with the `tables` of `Chirps`. False if too long."""
    shape, (_, spectrum) = list(target.shape[:-1]), tables
    length = shape.pop(dim)
    numbers, sign = variables(shape), 1 if forward else -1
    sides = _Placed.of(source, dim, numbers, False), _Placed.of(target, dim, numbers, False)
    task = _Task("complex", spectrum.shape[0], numbers, *sides, (sign, sign), scale)
    if not settings.holds_convolution(task.shape, source.graph.capabilities):
        return False
    _launch(source.graph, task._replace(chirps=Chirps(Parameter(length, name="length"), *map(buffer_of, tables))))
    return True


def _root_part(steps: Value, order: Value, quarters: Value, angle: Value, part: str) -> Value:
    return getattr(Circle(order, quarters, angle, angle.dtype).root(steps), part)


def roots_of_unity(steps: Node, order: int, dtype: DType) -> Complex[Node]:
    """exp(-2πi · steps / order), for steps that are not negative."""
    graph = steps.graph
    operands = steps, *map(graph.constant, Circle.of(order, dtype)[:3], (steps.dtype, dtype, dtype))  # type: ignore[arg-type]
    parts = Complex("real", "imag")
    return parts.map(lambda part: graph.map(baked(_root_part, part=part), dtype, *operands, cost=EXPENSIVE))

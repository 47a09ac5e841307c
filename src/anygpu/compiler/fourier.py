"""Fourier transforms along one dimension, for lengths that have only small prime factors.

A complex node has a last dimension of two. A line too long for one launch, of n₁ · n₂ elements, is transformed as
n₂ lines of n₁, twisted, and transformed as n₁ lines of n₂.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import (
    Affine,
    Var,
    coalesce,
    dense_strides,
    dot,
    in_memory_order,
    index_of,
    variables,
    volume,
)
from anygpu.compiler.instructions import index_type
from anygpu.compiler.steps import Handwritten
from anygpu.kernels.fourier import cpu_schedule, gpu_schedule
from anygpu.kernels.fourier.butterflies import Circle
from anygpu.kernels.fourier.lines import Kind, Lines, Side, Twist
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.values import Int
from anygpu.lang.view import Axis
from anygpu.tuning import fourier as tuning

#: Less work than this, in elements, is not worth waking another core.
_CPU_GRAIN = 1 << 13


class _Lines(NamedTuple):
    """Lines in memory: the address of each one's start, and the steps of `Side`."""

    storage: Storage
    start: Affine
    step: int
    gap: int = 1

    @classmethod
    def of(cls, node: Node, dim: int, numbers: Sequence[Var], is_real: bool) -> _Lines:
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
        common = math.gcd(
            self.storage.alignment // self.storage.dtype.size, self.start.constant, self.step, last, *outer
        )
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
    source: _Lines
    target: _Lines
    #: What multiplies the imaginary parts before and after, and what both parts after.
    signs: tuple[int, int]
    scale: float
    #: Which part of a longer line each is.
    part: Var | None = None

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


def _launch(graph: Graph, task: _Task) -> None:
    capabilities, dtype, length = graph.capabilities, task.source.storage.dtype, task.length
    on_gpu, lanes = capabilities.parallel_groups, tuning.cpu_lanes(length, dtype, capabilities)
    digits, (*outer, last) = zip(*task.loops(), strict=True)
    extents = [*outer, last if on_gpu else -(-last // lanes)]
    count, size = math.prod(extents), length * volume(task.numbers)
    index = index_type(max(task.source.storage.length, task.target.storage.length))
    twist = task.part and Twist(
        Circle.of(length * task.part.extent, dtype).at_launch(index), tuple(int(each is task.part) for each in digits)
    )
    lines = Lines(
        kind=task.kind,
        source=task.source.side(digits, index, on_gpu),
        target=task.target.side(digits, index, on_gpu),
        numbers=Axis.of(extents, index),
        sign=Parameter(task.signs[0], dtype, "sign"),
        scales=(Parameter(task.scale, dtype, "scale"), Parameter(task.scale * task.signs[1], dtype, "scale")),
        twist=twist,
    )
    if on_gpu:
        teams = tuning.on_gpu(length, task.source.is_contiguous and task.target.is_contiguous, dtype, capabilities)
        launch = -(-count // teams.teams), teams.teams * teams.team_size
        call = KernelCall(gpu_schedule.fourier_in_local_memory, (lines, teams), *launch)
    else:
        share = -(-count // max(1, min(size // _CPU_GRAIN, 4 * capabilities.compute_units)))
        circles = [Circle.of(order, dtype).at_launch(int32) for order in (length, 2 * length)]
        vectors = cpu_schedule.Schedule(
            lanes=lanes,
            room=tuning.room(dtype, capabilities),
            length=Parameter(length, name="length"),
            stages=tuple((radix, Parameter(stages, name="stages")) for radix, stages in tuning.cpu_stages(length)),
            circles=(circles[0], circles[1]),
            last_extent=Parameter(last, index, "extent"),
            share=Parameter(share, index, "share"),
        )
        call = KernelCall(cpu_schedule.fourier_on_vectors, (lines, vectors), -(-count // share), 1)
    graph.steps.append(Handwritten(call, (task.target.storage,), int(5 * size * math.log2(length)), (graph.origin,)))


def _add(graph: Graph, task: _Task) -> bool:
    source, target, dtype = task.source, task.target, task.source.storage.dtype
    are_contiguous = source.is_contiguous and target.is_contiguous
    first = tuning.first_factor(task.length, volume(task.numbers), are_contiguous, dtype, graph.capabilities)
    if first == task.length:
        _launch(graph, task)
        return True
    if task.kind != "complex":
        return False
    element, part = Var(first), Var(task.length // first)
    parts = source._replace(start=source.start + Affine.of(part) * source.step, step=source.step * part.extent)
    order = in_memory_order((*task.numbers, element, part), parts.start + Affine.of(element) * parts.step)
    address = dot(index_of(order), dense_strides([each.extent for each in order])) * 2
    storage = Storage(dtype, 2 * volume(order))

    def between(along: Var) -> _Lines:
        return _Lines(storage, address.at({along: 0}), address.coefficient(along))

    results = target._replace(start=target.start + Affine.of(element) * target.step, step=target.step * first)
    before, after = task.signs
    _launch(graph, _Task("complex", first, (*task.numbers, part), parts, between(element), (before, 1), 1, part))
    rest = _Task("complex", part.extent, (*task.numbers, element), between(part), results, (1, after), task.scale)
    return _add(graph, rest)


def transform(source: Node, target: Node, dim: int, kind: Kind, *, forward: bool, scale: float) -> bool:
    """Fills `target`, unless the length has a large prime factor or a real line outgrows one launch."""
    shape = list(source.shape if kind == "to real" else target.shape)[:-1]
    length = shape.pop(dim) - (kind != "complex")
    if not tuning.is_smooth(length):
        return False
    numbers, sign = variables(shape), 1 if forward else -1
    sides = _Lines.of(source, dim, numbers, kind == "from real"), _Lines.of(target, dim, numbers, kind == "to real")
    scale = scale / 2 if kind == "from real" else scale
    return _add(source.graph, _Task(kind, length, numbers, *sides, (sign, sign), scale))

"""A product as a step of a graph, and its call of the matmul kernel: operands become views, and stores an epilogue."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.compiler.evaluation import Point
from anygpu.compiler.expressions import Load, Storage, walk
from anygpu.compiler.index import Var, coalesce, volume
from anygpu.compiler.instructions import Flattener, Instruction, Write, index_type
from anygpu.compiler.steps import LaterStores, Producer
from anygpu.families.matmul.compensated import Way, compensated_matmul
from anygpu.families.matmul.kernel import BlockSizes, Output, Shape, matmul
from anygpu.families.matmul.operands import Attempt, Axes, Operand
from anygpu.families.matmul.persistent import Tour, persistent_matmul
from anygpu.families.matmul.schedules.persistent import Persistent
from anygpu.families.matmul.views import Traversal, axis_of
from anygpu.lang.arguments import TALLY, Buffer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, uint32
from anygpu.lang.formulas import gcd
from anygpu.lang.kernel import KernelCall
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Int, Value, as_value
from anygpu.lang.view import View


class _Stores(NamedTuple):
    """An epilogue that makes these stores, and gives the condition that it was asked for, if any."""

    instructions: tuple[Instruction, ...]
    writes: tuple[Write, ...]
    condition: int | None
    index_type: DType
    overreads: bool

    def __call__(self, digits: list[Value], width: int, count: Int) -> Callable[[Sequence[Value]], Value]:
        loaded = Point(self.instructions, self.index_type, self.overreads).inside(0, digits, width, count)
        for number, instruction in enumerate(self.instructions if self.writes else ()):
            if instruction.kind == "load" and not instruction.operands:
                loaded.value(number)

        def finish(sums: Sequence[Value]) -> Value:
            point = loaded.inside(0, ())
            for number, instruction in enumerate(self.instructions):
                if instruction.kind == "sums" and sums:
                    point.values[number] = sums[instruction.detail]
            holds = as_value(False) if self.condition is None else point.in_any_lane(point.value(self.condition))
            point.write(self.writes)
            return holds

        return finish


def _is_unaligned(step: Product, along: Var, width: int) -> bool:
    address = step.store.address
    steps = (factor for term, factor in address.terms if term is not along)
    return gcd(address.constant, *steps) % width > 0


def _way(
    step: Product, following: LaterStores, kept: Container[Storage], attempt: Attempt, a: View, b: View, on_gpu: bool
) -> Way:
    flattener = Flattener()
    for store, names in ((attempt.store, {}), *following):
        flattener.add_store(store, names, (), kept=store.storage in kept)
    fails, hopeless = (flattener.add_value(each) if each else None for each in (attempt.fails, attempt.hopeless))
    batch, rows, columns = (coalesce(group, flattener.forms) for group in step.axes[:3])
    width = VECTOR_BYTES // step.store.storage.dtype.size if on_gpu else 1
    if len(columns) > 1 and columns[-1][1] % width:
        width = 1
    if isinstance(attempt.schedule, Persistent) and _is_unaligned(step, columns[-1][0], width):
        # Such a vector is stored by elements, and lanes that take one each fill whole sectors of memory.
        width = 1
    dtype = index_type(flattener.largest_index())
    loops = [step.split, *(variable for variable, _ in batch + rows + columns)]
    instructions, writes = flattener.finish(loops, loops[-1:], width, dtype, on_gpu=on_gpu)
    epilogue = _Stores(instructions, writes, fails, dtype, not on_gpu)
    # An attempt that can fail leaves NaN to the next.
    omits_absent = not attempt.fails and bool((attempt.a.omits and a.limits) or (attempt.b.omits and b.limits))
    output = Output(axis_of(batch), axis_of(rows), axis_of(columns), width, epilogue, omits_absent)
    skips = None if hopeless is None else epilogue._replace(writes=(), condition=hopeless)
    return Way(attempt.schedule, a, b, output, skips)


@dataclass(eq=False, kw_only=True)
class Product(Producer):
    """The step that sums a · b over the depth. All attempts store to the same place."""

    axes: Axes
    split: Var
    blocks: BlockSizes
    attempts: tuple[Attempt, ...]

    @property
    def results(self) -> tuple[Var, ...] | None:
        return (*self.axes.batch, *self.axes.rows, *self.axes.columns) if self.split.extent == 1 else None

    @property
    def attempt_count(self) -> int:
        return len(self.attempts)

    @property
    def operations(self) -> int:
        return 2 * math.prod(map(volume, self.axes))

    @property
    def reads(self) -> set[Storage]:
        roots = (root for each in self.attempts for root in (*each.store.roots, each.fails, each.hopeless))
        operands = (operand for each in self.attempts for operand in (each.a, each.b))
        planes = {storage for operand in operands for storage in operand.reads}
        return planes | {expr.storage for expr in walk(*roots) if isinstance(expr, Load)}

    def call(self, epilogue: LaterStores, kept: Container[Storage], capabilities: Capabilities) -> KernelCall:
        on_gpu, axes, shape = capabilities.parallel_groups, self.axes, Shape(*map(volume, self.axes))

        @functools.cache
        def views(a: Operand, b: Operand) -> tuple[View, View]:
            return Traversal(a, axes, axes.rows).view(capabilities), Traversal(b, axes, axes.columns).view(capabilities)

        attempts, blocks = self.attempts, self.blocks
        if epilogue and (choice := attempts[0].if_fused):
            attempts, blocks = (attempts[0]._replace(schedule=choice[0]),), choice[1]
        ways = tuple(_way(self, epilogue, kept, each, *views(each.a, each.b), on_gpu) for each in attempts)
        schedule, a, b, output, _ = ways[0]
        grid, size = schedule.grid(shape, blocks), (blocks.groups(shape), schedule.group_size)
        tally = Buffer(TALLY, uint32, "tally") if len(ways) > 1 else None
        if isinstance(schedule, Persistent):
            tour, groups = Tour.of(blocks.groups(shape), capabilities.compute_units)
            return KernelCall(persistent_matmul, (grid, tour, ways, tally), groups, schedule.group_size)
        if len(ways) == 1:
            return KernelCall(matmul, (schedule, grid, a, b, output), *size)
        return KernelCall(compensated_matmul, (grid, ways, tally), *size)

"""Turns a product step into a call of the matmul kernel: its operands become views, and its store an epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.evaluation import Point
from anygpu.compiler.index import Affine, Var, coalesce
from anygpu.compiler.instructions import Flattener, Instruction, Write, index_type
from anygpu.compiler.steps import Operand, Product
from anygpu.kernels.matmul import Output, matmul
from anygpu.lang.arguments import Buffer, Parameter, stride_argument
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.kernel import KernelCall
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Int, Value
from anygpu.lang.view import Axis, Direction, View

Loops = list[tuple[Var, int]]


class _Epilogue(NamedTuple):
    instructions: tuple[Instruction, ...]
    writes: tuple[Write, ...]
    index_type: DType
    overreads: bool

    def __call__(self, digits: list[Value], sums: Value, count: Int) -> None:
        point = Point(self.instructions, self.index_type, self.overreads).inside(0, digits, sums.width, count)
        for number, instruction in enumerate(self.instructions):
            if instruction.kind == "sums":
                point.values[number] = sums
        point.write(self.writes)


def _axis(loops: Loops) -> Axis:
    return Axis.of([extent for _, extent in loops])


def _locality(loops: Loops, address: Affine) -> tuple[bool, float]:
    """Sorts the better axis to read along last: long runs of near neighbours, or else the shorter step."""
    variable, extent = loops[-1]
    step = address.coefficient(variable)
    return (True, extent / step) if step in (1, 2) else (False, -abs(step) if extent > 1 else -math.inf)


def _alignment(operand: Operand, forms: Sequence[Affine], fast: Loops, others: Loops) -> int:
    (variable, extent), address = fast[-1], operand.address
    if address.coefficient(variable) != 1 or any(form.coefficient(variable) for form in forms[1:]):
        return 1
    size = operand.storage.dtype.size
    steps = (address.coefficient(other) for other, _ in (*fast[:-1], *others))
    common = math.gcd(extent, address.constant, operand.storage.alignment // size, *steps)
    # Whole vectors or single elements: widths in between would only multiply the programs.
    return VECTOR_BYTES // size if common * size % VECTOR_BYTES == 0 else 1


def _view(operand: Operand, step: Product, outer_variables: Sequence[Var], on_gpu: bool) -> View:
    bounds = [(form, limit) for form, limit in operand.bounds if not form.stays_below(limit)]
    forms = [operand.address, *(form for form, _ in bounds)]
    types = [index_type(2 * operand.storage.length), *(int32 for _ in bounds)]
    batch, outer, depth = (coalesce(group, forms) for group in (step.batch, outer_variables, step.depth))
    depth_is_fast = _locality(depth, operand.address) > _locality(outer, operand.address)
    fast, slow = (depth, outer) if depth_is_fast else (outer, depth)

    def steps_of(variable: Var) -> tuple[Int, ...]:
        steps = [form.coefficient(variable) for form in forms]
        # CPUs read every second element with a shuffle, if they know in advance.
        baked = 2 if variable is fast[-1][0] and not on_gpu else None
        return tuple(s if s == baked else stride_argument(s, dtype) for s, dtype in zip(steps, types, strict=True))

    def direction(loops: Loops) -> Direction:
        return Direction(_axis(loops), tuple(steps_of(variable) for variable, _ in loops), types[0])

    return View(
        pointer=Buffer(operand.storage, operand.storage.dtype, "operand"),
        origin=tuple(Parameter(form.constant, dtype, "origin") for form, dtype in zip(forms, types, strict=True)),
        limits=tuple(Parameter(limit, name="limit") for _, limit in bounds),
        batch=direction(batch),
        outer=direction(outer),
        depth=direction(depth),
        depth_is_fast=depth_is_fast,
        alignment=_alignment(operand, forms, fast, slow + batch) if on_gpu else 1,
    )


def product_call(step: Product, capabilities: Capabilities) -> KernelCall:
    on_gpu = capabilities.parallel_groups
    flattener = Flattener()
    flattener.add_store(step.store, {}, (), kept=True)
    batch, rows, columns = (coalesce(group, flattener.forms) for group in (step.batch, step.rows, step.columns))
    width = VECTOR_BYTES // step.store.storage.dtype.size if on_gpu else 1
    if len(columns) > 1 and columns[-1][1] % width:
        width = 1
    dtype = index_type(flattener.largest_index())
    loops = [step.split, *(variable for variable, _ in batch + rows + columns)]
    instructions, writes = flattener.finish(loops, loops[-1:], width, dtype, uses_alignment=width > 1)
    output = Output(
        _axis(batch), _axis(rows), _axis(columns), width, _Epilogue(instructions, writes, dtype, not on_gpu)
    )
    a, b = _view(step.a, step, step.rows, on_gpu), _view(step.b, step, step.columns, on_gpu)
    arguments = step.schedule, step.schedule.grid(step.shape, step.blocks), a, b, output
    return KernelCall(matmul, arguments, step.blocks.groups(step.shape), step.schedule.group_size)

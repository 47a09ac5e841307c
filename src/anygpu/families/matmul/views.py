"""From an operand's address and bounds to the view that the matmul kernel reads it through."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anygpu.compiler.index import Affine, Var, coalesce
from anygpu.compiler.instructions import index_type
from anygpu.compiler.prologue import prologue_of
from anygpu.families.matmul.operands import Axes, Operand
from anygpu.lang.arguments import Buffer, Parameter, stride_argument
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int32
from anygpu.lang.formulas import gcd
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Int
from anygpu.lang.view import Axis, Direction, View

Loops = list[tuple[Var, int]]


def axis_of(loops: Loops) -> Axis:
    return Axis.of([extent for _, extent in loops])


def _locality(loops: Loops, address: Affine) -> tuple[bool, float]:
    """How good an axis is to read along: best with long runs of near neighbours, or else with a short step."""
    variable, extent = loops[-1]
    step = address.coefficient(variable)
    return (True, extent / step) if step in (1, 2) else (False, -abs(step) if extent > 1 else -math.inf)


class Traversal:
    """How a kernel walks over an operand. Each operand merges the loops that its own memory allows."""

    def __init__(self, operand: Operand, axes: Axes, outer: Sequence[Var]) -> None:
        self._operand = operand
        self._bounds = [(form, limit) for form, limit in operand.bounds if not form.stays_below(limit)]
        self._forms = [operand.address, *(form for form, _ in self._bounds)]
        self._batch, self._outer, self._depth = (coalesce(v, self._forms) for v in (axes.batch, outer, axes.depth))
        self.depth_is_fast = _locality(self._depth, operand.address) > _locality(self._outer, operand.address)
        self._fast, self._slow = (self._depth, self._outer) if self.depth_is_fast else (self._outer, self._depth)

    @property
    def in_whole_vectors(self) -> bool:
        (variable, extent), address, storage = self._fast[-1], self._operand.address, self._operand.storage
        if address.coefficient(variable) != 1 or any(form.coefficient(variable) for form in self._forms[1:]):
            return False
        steps = [address.coefficient(other) for other, _ in (*self._fast[:-1], *self._slow, *self._batch)]
        if not (self._operand.padded and len(self._fast) == 1):
            steps.append(extent)
        common = gcd(address.constant, storage.alignment // storage.dtype.size, *steps)
        return common * storage.dtype.size % VECTOR_BYTES == 0

    @property
    def is_plain_matrix(self) -> bool:
        """Whether it is in whole vectors, with no bounds, and one stride for its lines and one for its batch."""
        if self._bounds or self._operand.recipe or len(self._fast) + len(self._slow) + len(self._batch) > 3:
            return False
        line, batch = (self._operand.address.coefficient(loops[0][0]) for loops in (self._slow, self._batch))
        return line > 0 and batch >= 0 and self.in_whole_vectors

    def view(self, capabilities: Capabilities) -> View:
        view, recipe = self._in_memory(capabilities.parallel_groups), self._operand.recipe
        if recipe is None:
            return view
        return view._replace(
            pointer=Buffer(recipe.main.storage, view.pointer.dtype, "operand"),
            origin=(0,),
            batch=view.batch._replace(steps=((int(recipe.digits[-1].extent > 1),),)),
            prologue=prologue_of(recipe, capabilities),
        )

    def _in_memory(self, on_gpu: bool) -> View:
        storage, forms = self._operand.storage, self._forms
        types = [index_type(2 * storage.length), *(int32 for _ in self._bounds)]

        def steps_of(variable: Var) -> tuple[Int, ...]:
            steps = [form.coefficient(variable) for form in forms]
            # CPUs read every second element with a shuffle, if they know in advance.
            baked = 2 if variable is self._fast[-1][0] and not on_gpu else None
            return tuple(s if s == baked else stride_argument(s, dtype) for s, dtype in zip(steps, types, strict=True))

        def direction(loops: Loops) -> Direction:
            return Direction(axis_of(loops), tuple(steps_of(variable) for variable, _ in loops), types[0])

        return View(
            pointer=Buffer(storage, storage.dtype, "operand"),
            origin=tuple(Parameter(form.constant, dtype, "origin") for form, dtype in zip(forms, types, strict=True)),
            limits=tuple(Parameter(limit, name="limit") for _, limit in self._bounds),
            batch=direction(self._batch),
            outer=direction(self._outer),
            depth=direction(self._depth),
            depth_is_fast=self.depth_is_fast,
            # Whole vectors or single elements: widths in between would only multiply the programs.
            alignment=VECTOR_BYTES // storage.dtype.size if on_gpu and self.in_whole_vectors else 1,
            more_planes=tuple(Buffer(plane, plane.dtype, "operand") for plane in self._operand.more_planes),
        )

"""Adds a grouped product to a graph, as one step that takes an epilogue like any product."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from anygpu.compiler.expressions import Constant, Storage, Sums
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Var, in_memory_order, index_of, variables, volume
from anygpu.compiler.steps import LaterStores, Loop
from anygpu.families.grouped import settings
from anygpu.families.grouped.kernel import Offsets, grouped_depth_matmul, grouped_rows_matmul, slot_count
from anygpu.families.launching import flattened
from anygpu.families.matmul.build import Precision, store
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.operands import Attempt, Axes
from anygpu.families.matmul.packing import Factor
from anygpu.families.matmul.settings.tilings import for_single_elements
from anygpu.families.matmul.step import Product
from anygpu.families.matmul.views import Traversal
from anygpu.lang.arguments import FAULT, Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32, int32, int64, tfloat32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.errors import fault_code

_BAD_OFFSETS = "the offsets of grouped_mm must not decrease, and must lie from 0 to the length that they divide"


@dataclass(eq=False, kw_only=True)
class GroupedProduct(Product):
    """Its batch axis numbers the groups, which divide either the rows or the depth."""

    ends: Storage
    divides_rows: bool

    @property
    def results(self) -> tuple[Var, ...] | None:
        return (*self.axes.rows, *self.axes.columns) if self.divides_rows else super().results

    @property
    def operations(self) -> int:
        return 2 * math.prod(map(volume, self.axes[1:]))

    @property
    def reads(self) -> set[Storage]:
        return super().reads | {self.ends}

    def most_read(self, storage: Storage) -> int:
        """Each row uses one group's matrix."""
        attempt, shape = self.attempts[0], Shape(*map(volume, self.axes))
        if self.divides_rows and storage is attempt.b.storage and storage is not attempt.a.storage:
            return min(shape.batch, shape.rows) * shape.columns * shape.depth
        return storage.length

    def call(self, epilogue: LaterStores, kept: Container[Storage], capabilities: Capabilities) -> KernelCall:
        plain, shape = super().call(epilogue, kept, capabilities), Shape(*map(volume, self.axes))
        schedule, grid, a, b, output = plain.arguments
        divided = shape.rows if self.divides_rows else shape.depth
        count, length, digits = map(Parameter, (shape.batch, divided, shape.batch.bit_length()))
        complaint = Buffer(FAULT, int64, "fault"), Parameter(fault_code(_BAD_OFFSETS), int64, "complaint")
        offsets = Offsets(Buffer(self.ends, int32, "ends"), count, length, digits, *complaint)
        # A group may start or end within a vector.
        if not self.divides_rows:
            a, b = (view._replace(alignment=1) if view.depth_is_fast else view for view in (a, b))
            return KernelCall(
                grouped_depth_matmul, (schedule, grid, a, b, output, offsets), plain.groups, plain.group_size
            )
        a, height = a if a.depth_is_fast else a._replace(alignment=1), self.blocks.rows
        slots, blocks = (
            shape._replace(batch=1, rows=slot_count(shape.rows, shape.batch, height)),
            self.blocks._replace(rows=1),
        )
        block_rows = height if capabilities.parallel_groups else Parameter(height)
        arguments = schedule, schedule.grid(slots, blocks), a, b, output, offsets, block_rows
        return KernelCall(grouped_rows_matmul, arguments, blocks.groups(slots), plain.group_size)


def add_grouped_product(
    left: Node, right: Node, ends: Node, result: Node, capabilities: Capabilities, precision: Precision = "highest"
) -> None:
    """Fills `result` with the groups' products. `left` is a matrix, and `ends` has each group's end as an int32.

    If `right` has a matrix for each group, the groups divide the rows, and any rows after them get zeros. Otherwise
    they divide the depth, and `result` has a matrix for each. The `capabilities` come from `MATMUL.proven`.
    """
    graph, divides_rows, dtype = result.graph, right.rank == 3, left.dtype
    whole = Shape(ends.size, left.shape[0], right.shape[-1], left.shape[1])
    group, row, column, k = variables(whole)
    outer = (row, column) if divides_rows else (group, row, column)
    if 0 in whole:
        zeros = store(result, index_of(outer), Constant(0, dtype.computed_as))
        if result.size:
            graph.add(Loop(store=zeros, rows=in_memory_order(outer, zeros.address)))
        return
    a = Factor(left, index_of((row, k))).operand()
    b = Factor(right, index_of((group, k, column) if divides_rows else (k, column))).operand()
    axes = Axes((group,), (row,), (column,), (k,))
    of_a, of_b = Traversal(a, axes, axes.rows), Traversal(b, axes, axes.columns)
    cuts_vectors = not of_a.depth_is_fast if divides_rows else of_a.depth_is_fast or of_b.depth_is_fast
    if cuts_vectors or not (of_a.in_whole_vectors and of_b.in_whole_vectors):
        capabilities = for_single_elements(capabilities)
    served = tfloat32 if dtype is float32 and precision != "highest" else dtype
    if divides_rows:
        has_lines = a.address.coefficient(k) == b.address.coefficient(k if of_b.depth_is_fast else column) == 1
        ways = of_a.depth_is_fast, of_b.depth_is_fast
        schedule, blocks = settings.for_rows(whole, served, ways, has_lines, capabilities)
    else:
        schedule, blocks = settings.for_depth(whole, served, capabilities)
    attempt = Attempt(schedule, a, b, store(result, index_of(outer), Sums(dtype.computed_as)))
    graph.add(
        GroupedProduct(
            store=attempt.store,
            axes=axes,
            split=Var(1),
            blocks=blocks,
            attempts=(attempt,),
            ends=graph.realize(flattened(ends)).storage,
            divides_rows=divides_rows,
        )
    )

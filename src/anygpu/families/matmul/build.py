"""Adds a matrix product to a graph, in the way that suits its shape, its operands' memory and the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from anygpu.compiler.combines import SUM
from anygpu.compiler.expressions import Apply, Constant, Expr, Sums, cast, renamed
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Var, in_memory_order, volume
from anygpu.compiler.steps import Loop, Store
from anygpu.families.matmul import compensated, computed, packing
from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule, Shape
from anygpu.families.matmul.matrix_vectors import try_computed_vectors, try_matrix_vectors
from anygpu.families.matmul.operands import Attempt, Axes, Operand
from anygpu.families.matmul.packing import Arrangement, Factor
from anygpu.families.matmul.settings import choice as matmul_settings
from anygpu.families.matmul.settings import float32 as float32_settings
from anygpu.families.matmul.settings import persistent
from anygpu.families.matmul.settings import thin as thin_settings
from anygpu.families.matmul.settings.tilings import for_single_elements, matrix_unit
from anygpu.families.matmul.step import Product
from anygpu.families.matmul.thin import add_thin_product
from anygpu.families.matmul.views import Traversal
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, bool_, float32, tfloat32
from anygpu.lang.formulas import applied

#: As in `torch.set_float32_matmul_precision`.
Precision = Literal["highest", "high", "medium"]
Finish = Callable[[Expr], Store]
Choice = tuple[ProductSchedule, BlockSizes]
#: From this depth on, how a product's results are stored no longer matters.
_LONG_SUM = 4096


def store(result: Node, index: Sequence[Affine], value: Expr) -> Store:
    placement = result.graph.realize(result)
    return Store(placement.storage, placement.address(index), cast(value, result.dtype))


class _Layouts(NamedTuple):
    """Copies that come in whole vectors; None for an operand that does as it is."""

    a: Arrangement | None
    b: Arrangement | None
    axes: Axes


class _Problem(NamedTuple):
    graph: Graph
    a: Factor
    b: Factor
    axes: Axes
    finish: Finish
    capabilities: Capabilities

    @property
    def shape(self) -> Shape:
        return Shape(*map(volume, self.axes))

    def ordered(self, a: Operand, b: Operand) -> Axes:
        """The sum follows the larger operand's memory. GPUs also let rows and columns follow what they read."""
        batch, rows, columns, depth = self.axes
        larger = a if self.a.node.size > self.b.node.size else b
        if self.graph.capabilities.parallel_groups:
            rows, columns = in_memory_order(rows, a.address), in_memory_order(columns, b.address)
        return Axes(batch, rows, columns, in_memory_order(depth, larger.address))

    def in_whole_vectors(self, a: Operand, b: Operand) -> bool:
        axes = self.ordered(a, b)
        return Traversal(a, axes, axes.rows).in_whole_vectors and Traversal(b, axes, axes.columns).in_whole_vectors

    def serving(self, a: Operand, b: Operand) -> Capabilities:
        """The capabilities, less the instructions that cannot read these operands."""
        axes = self.ordered(a, b)
        traversals = Traversal(a, axes, axes.rows), Traversal(b, axes, axes.columns)
        if all(each.is_plain_matrix for each in traversals):
            return self.capabilities
        staged = persistent.without_tensor_copies(self.capabilities)
        return staged if all(each.in_whole_vectors for each in traversals) else for_single_elements(staged)

    def layouts(self, *, must_copy: bool) -> _Layouts | None:
        def options(factor: Factor) -> list[tuple[Arrangement | None, Operand]]:
            copies = [(arrangement, factor.arranged(arrangement)) for arrangement in factor.arrangements()]
            return [*([] if must_copy else [(None, factor.operand())]), *copies]

        for a_layout, a in options(self.a):
            for b_layout, b in options(self.b):
                if self.in_whole_vectors(a, b):
                    return _Layouts(a_layout, b_layout, self.ordered(a, b))
        return None

    def add(self, axes: Axes, blocks: BlockSizes, attempts: Callable[[Finish], Sequence[Attempt]]) -> None:
        """With a split sum, the product stores partial sums, and a reduction finishes them."""
        split, outer = Var(blocks.splits(self.shape)), (*axes.batch, *axes.rows, *axes.columns)
        finish = self.finish
        if split.extent > 1:
            partial = self.graph.partial_results(split, outer, self.a.node.dtype.computed_as)

            def finish(sums: Expr) -> Store:
                return Store(partial.storage, partial.form, sums)

        made = tuple(attempts(finish))
        self.graph.add(Product(store=made[-1].store, axes=axes, split=split, blocks=blocks, attempts=made))
        if split.extent > 1:
            self.graph.reduce_over(SUM, partial, outer, [split], self.finish)


def _turned_for_packing(problem: _Problem) -> _Problem:
    """On a CPU, lets the smaller operand of a long sum over images be the one that packing transposes.

    The few results are then stored one by one, which costs far less.
    """
    shape, (batch, rows, columns, depth) = problem.shape, problem.axes
    if problem.capabilities.parallel_groups or not problem.b.bounded or shape.depth < _LONG_SUM:
        return problem
    a, b = problem.a.operand(), problem.b.operand()
    axes = problem.ordered(a, b)
    is_transposed = Traversal(a, axes, rows).depth_is_fast and Traversal(b, axes, columns).depth_is_fast
    # Columns come in whole blocks of two registers.
    fills_registers = shape.rows % (problem.capabilities.vector_bytes // 2) == 0
    if not (is_transposed and fills_registers and shape.rows < shape.columns):
        return problem
    return problem._replace(a=problem.b, b=problem.a, axes=Axes(batch, columns, rows, depth))


def _add_direct(problem: _Problem, a: Operand, b: Operand, dtype: DType, choice: Choice | None = None) -> None:
    capabilities, axes, sums = problem.serving(a, b), problem.ordered(a, b), Sums(dtype.computed_as)
    if a.recipe or b.recipe:
        # Only the schedules that stage their operands can compute them.
        capabilities = replace(capabilities, in_software=False)
    schedule, blocks = choice or matmul_settings.choose(problem.shape, dtype, capabilities)
    if_fused = None if choice else matmul_settings.if_fused(schedule, problem.shape, dtype, capabilities)
    problem.add(axes, blocks, lambda finish: [Attempt(schedule, a, b, finish(sums), if_fused=if_fused)])


def _try_thin(problem: _Problem, dtype: DType) -> bool:
    shape, capabilities = problem.shape, problem.capabilities
    if problem.a.bounded or problem.b.bounded or not thin_settings.suits(shape, dtype, capabilities):
        return False
    if matmul_settings.tuned(shape, dtype, capabilities):
        return False
    # A loop can compute a matrix as it goes, where a kernel would need it in memory.
    if min(shape.rows, shape.columns) == 1 and not (problem.a if shape.rows > 1 else problem.b).node.placement:
        return False
    a, b = problem.a.operand(), problem.b.operand()
    axes = problem.ordered(a, b)
    depth_is_fast = Traversal(a, axes, axes.rows).depth_is_fast, Traversal(b, axes, axes.columns).depth_is_fast
    if choice := thin_settings.choose(shape, dtype, depth_is_fast, capabilities):
        _add_direct(problem, a, b, dtype, choice)
    return choice is not None


def _try_repacked(problem: _Problem, dtype: DType) -> bool:
    capabilities, factors = problem.capabilities, (problem.a, problem.b)
    layouts = problem.layouts(must_copy=dtype is not problem.a.node.dtype) if matrix_unit(dtype, capabilities) else None
    if layouts is None:
        return False
    copied = sum(factor.node.size for factor, layout in zip(factors, (layouts.a, layouts.b), strict=True) if layout)
    if not float32_settings.repacking_pays(problem.shape, copied, capabilities):
        return False
    a, b = (
        packing.repacked(f, layout, dtype) if layout else f.operand()
        for f, layout in zip(factors, (layouts.a, layouts.b), strict=True)
    )
    _add_direct(problem, a, b, dtype)
    return True


def _two_piece_attempt(problem: _Problem, layouts: _Layouts, schedule: ProductSchedule) -> Callable[[Finish], Attempt]:
    assert layouts.a and layouts.b
    a, b = packing.split(((problem.a, layouts.a), (problem.b, layouts.b)), layouts.axes.depth)
    factors, faint = (a.unscale_factor, b.unscale_factor), (a.faintness, b.faintness)
    result = Apply(compensated.unscaled, float32, Sums(float32), *factors)
    root_of_depth = Constant(applied(math.sqrt, problem.shape.depth), float32)
    fails = Apply(compensated.two_pieces_fail, bool_, result, Sums(float32, 1), *factors, *faint, root_of_depth)
    hopeless = Apply(compensated.both_have_faint, bool_, *faint)
    return lambda finish: Attempt(schedule, a.operand, b.operand, finish(result), fails, hopeless)


def _try_compensated(problem: _Problem, choice: Choice | None = None) -> bool:
    capabilities, whole = problem.capabilities, (problem.a.operand(), problem.b.operand())
    # Three ways through a convolution's views take more than the smallest room for arguments.
    if not capabilities.compensates or (capabilities.argument_bytes < 2048 and sum(map(len, problem.axes)) > 4):
        return False
    cost = None
    if layouts := problem.layouts(must_copy=True):
        assert layouts.a and layouts.b
        capabilities = problem.serving(problem.a.arranged(layouts.a), problem.b.arranged(layouts.b))
        launches = packing.launch_count(((problem.a, layouts.a), (problem.b, layouts.b)), layouts.axes.depth)
        cost = float32_settings.Packing(problem.a.node.size + problem.b.node.size, launches)
    found: float32_settings.Compensation | None
    if choice and isinstance(choice[0], TwoPieces):
        found = float32_settings.around(choice[0], choice[1], capabilities)
    else:
        found = float32_settings.compensation(problem.shape, cost, problem.in_whole_vectors(*whole), capabilities)
    if found is None:
        return False
    axes, packed = problem.ordered(*whole), None
    if found.two_pieces and layouts:
        axes, packed = layouts.axes, _two_piece_attempt(problem, layouts, found.two_pieces)

    def attempts(finish: Finish) -> list[Attempt]:
        sums, made = Sums(float32), [packed(finish)] if packed else []
        if found.three_pieces:
            made.append(
                Attempt(found.three_pieces, *whole, finish(sums), Apply(compensated.is_not_finite, bool_, sums))
            )
        return [*made, Attempt(found.plain, *whole, finish(sums))]

    problem.add(axes, found.blocks, attempts)
    return True


def _try_panels(problem: _Problem, matrix: computed.Computed, other: Factor, axes: Axes, precision: Precision) -> bool:
    """Expands a bounded part of the matrix at a time. The axes' columns are its lines."""
    (lines,), (depth,), capabilities = axes.columns, axes.depth, problem.capabilities
    share = persistent.panel_lines(volume(axes.rows), lines.extent, depth.extent, other.node.dtype, capabilities)
    if axes.batch or share is None:
        return False

    def finish(names: dict[Var, Affine], sums: Expr) -> Store:
        whole = problem.finish(sums)
        return whole._replace(address=whole.address.renamed(names), value=renamed(whole.value, names))

    for first in range(0, lines.extent, share):
        part = Var(min(share, lines.extent - first))
        panel = computed.expanded(problem.graph, matrix, first, part, depth)
        finish_part = functools.partial(finish, {lines: Affine.of(part) + first})
        add_product(other, panel, axes._replace(columns=(part,)), finish_part, capabilities, precision)
    return True


def _try_computed(problem: _Problem, precision: Precision, choice: Choice | None) -> bool:
    found = computed.found_in(problem.a, problem.b, problem.axes)
    if found is None:
        return False
    (matrix, is_left, depth_is_fast), (batch, rows, columns, depth) = found, problem.axes
    other, dtype, capabilities = problem.b if is_left else problem.a, problem.a.node.dtype, problem.capabilities
    as_vectors = Axes(batch, columns, rows, depth) if is_left else problem.axes
    if not choice and depth_is_fast and try_computed_vectors(matrix, other, as_vectors, problem.finish):
        return True
    if not choice and _try_panels(problem, found, other, as_vectors, precision):
        return True
    thin = None if choice else thin_settings.for_computed(problem.shape, dtype, is_left, depth_is_fast, capabilities)
    operand = computed.unwidened(other) if thin else other.operand()
    if dtype is float32 and precision != "highest" and matrix_unit(tfloat32, capabilities):
        dtype = tfloat32
    _add_direct(problem, *((matrix, operand) if is_left else (operand, matrix)), dtype, choice or thin)
    return True


def add_product(
    a: Factor,
    b: Factor,
    axes: Axes,
    finish: Finish,
    capabilities: Capabilities,
    precision: Precision = "highest",
    choice: Choice | None = None,
) -> None:
    """Sum a · b over the depth. `finish` makes the store from the sums, which are float32 for half precision.

    The `capabilities` come from `MATMUL.proven`. A `choice` imposes one schedule on the operands as they lie.
    """
    graph, dtype = a.node.graph, a.node.dtype
    outer = (*axes.batch, *axes.rows, *axes.columns)
    if volume(outer) == 0:
        return
    store = finish(Constant(0, dtype.computed_as))
    order = in_memory_order(outer, store.address)
    if volume(axes.depth) == 0:
        graph.add(Loop(store=store, rows=order))
        return
    batch, rows, columns = (tuple(variable for variable in order if variable in group) for group in axes[:3])
    moving = Axes(batch, rows, columns, in_memory_order(axes.depth, Affine()))
    given = a, b, moving
    if rows and columns and dtype.is_float and rows[-1] is order[-1]:
        # Kernels store vectors along the columns.
        a, b, rows, columns = b, a, columns, rows
    problem = _Problem(graph, a, b, Axes(batch, rows, columns, axes.depth), finish, capabilities)
    if _try_computed(problem._replace(axes=problem.axes._replace(depth=moving.depth)), precision, choice):
        return
    if not choice and try_matrix_vectors(*given, finish):
        return
    if choice:
        if not (isinstance(choice[0], TwoPieces) and _try_compensated(problem, choice)):
            _add_direct(problem, a.operand(), b.operand(), dtype, choice)
        return
    if _try_thin(problem, tfloat32 if dtype is float32 and precision != "highest" else dtype):
        return
    if not (rows and columns and dtype.is_float):
        add_thin_product(graph, a.operand(), b.operand(), problem.axes, finish)
        return
    if (dtype.is_half or (dtype is float32 and precision == "medium")) and _try_repacked(
        problem, dtype if dtype.is_half else bfloat16
    ):
        return
    if dtype is float32 and precision != "highest" and matrix_unit(tfloat32, capabilities):
        dtype = tfloat32
    if not (dtype is float32 and _try_compensated(problem)):
        problem = _turned_for_packing(problem)
        _add_direct(problem, problem.a.operand(), problem.b.operand(), dtype)

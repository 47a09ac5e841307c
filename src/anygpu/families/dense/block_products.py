"""Products of blocks, on the tuned matmul kernel."""

from __future__ import annotations

import operator

from anygpu.compiler.expressions import Apply, Expr, Load
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import Var, index_of, variables
from anygpu.compiler.steps import Store
from anygpu.families.dense.builder import Builder, Matrix
from anygpu.families.dense.kernels.small_products import small_product, with_quarter_turns
from anygpu.families.matmul.build import add_product
from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.operands import Axes
from anygpu.families.matmul.packing import Factor
from anygpu.families.matmul.record import MATMUL
from anygpu.families.matmul.settings.choice import choose
from anygpu.lang.arguments import Parameter

#: Up to this many multiply-adds in each product, or in the whole batch, one plain program serves every layout.
_TINY_PRODUCT, _TINY_BATCH = 1 << 8, 1 << 13


def _operand(graph: Graph, matrix: Matrix, *axes: Var, part: tuple[Var, ...] = ()) -> Factor:
    """The matrix as one side of a product. With `part`, a complex element's numbers are one more dimension."""
    shape = (*matrix.shape, *(variable.extent for variable in part))
    strides = (*(stride * matrix.parts for stride in matrix.strides), *(1 for _ in part))
    return Factor(graph.placed(matrix.storage, shape, strides, matrix.offset * matrix.parts), index_of((*axes, *part)))


def _tuned(builder: Builder, c: Matrix, a: Matrix, b: Matrix, subtracts: bool) -> None:
    graph = builder.graph
    batch, rows, columns = variables(c.shape)
    depth, part = Var(b.rows), variables([2] * (b.parts - 1))
    right = _operand(graph, b, batch, depth, columns, part=part)
    if part:
        turned = builder.empty(a.batch, a.rows, 2 * a.columns)
        turn = Parameter(-1 if b.is_conjugated else 1, builder.dtype)
        builder.for_each(a.T.shape, 8, with_quarter_turns, turned.strided(), a.strided(), turn, writes=[turned])
        rows, (batch_stride, _, pitch) = Var(2 * c.rows), turned.strides
        strides = 2 * batch_stride, 1, 4 * pitch, 2 * pitch
        node = graph.placed(turned.storage, (a.batch, rows.extent, a.columns, 2), strides)
        left = Factor(node, index_of((batch, rows, depth, *part)))
        c = Matrix(c.storage, 2 * c.offset, (c.batch, rows.extent, c.columns), (2 * c.strides[0], 1, 2 * c.strides[2]))
    else:
        left = _operand(graph, a, batch, rows, depth)
    address = _operand(graph, c, batch, rows, columns).operand().address

    def finish(sums: Expr) -> Store:
        value = Apply(operator.sub, sums.dtype, Load(c.storage, address), sums) if subtracts else sums
        return Store(c.storage, address, value, overwrites=True)

    # Compensated float32 may store a block twice, so an update in place takes a plain schedule.
    shape = Shape(c.batch, c.columns, c.rows, depth.extent * b.parts)
    capabilities = MATMUL.proven(graph.capabilities)
    choice = choose(shape, builder.dtype, capabilities) if subtracts else None
    add_product(left, right, Axes((batch,), (rows,), (columns,), (depth, *part)), finish, capabilities, choice=choice)


def multiply(builder: Builder, c: Matrix, a: Matrix, b: Matrix, subtracts: bool = False) -> None:
    if c.is_empty or (subtracts and a.is_empty):
        return
    if c.strides[1] != 1 and c.strides[2] == 1:
        c, a, b = c.T, b.T, a.T
    work = c.rows * c.columns * a.columns
    if work <= _TINY_PRODUCT or work * c.batch <= _TINY_BATCH:
        numbers = Parameter(a.columns), Parameter(-1 if subtracts else 1, builder.dtype), Parameter(int(subtracts))
        operands = c.strided(), a.strided(), b.strided()
        builder.for_each(c.T.shape, 16 * a.columns, small_product, *operands, *numbers, writes=[c])
    else:
        _tuned(builder, c, a, b, subtracts)


def product_of(builder: Builder, a: Matrix, b: Matrix) -> Matrix:
    result = builder.empty(a.batch, a.rows, b.columns)
    multiply(builder, result, a, b)
    return result


def subtract_product(builder: Builder, c: Matrix, a: Matrix, b: Matrix) -> None:
    """Subtracts a · b from `c`, which must not share elements with them."""
    if not builder.sizes.multiplies_apart(c.rows, c.columns, a.columns):
        multiply(builder, c, a, b, subtracts=True)
        return
    graph, product = builder.graph, product_of(builder, a, b)
    target, sums = (graph.placed(each.storage, each.shape, each.strides, each.offset) for each in (c, product))
    graph.write(target, graph.map(operator.sub, builder.dtype, target, sums))

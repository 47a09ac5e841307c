"""Matrix products."""

from __future__ import annotations

import functools
from typing import Any

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators.own_operators import primitive
from anygpu.backend.operators.table import PRECISION, Call, decomposes, lowers, require
from anygpu.backend.private import dispatcher
from anygpu.compiler import combines
from anygpu.compiler.expressions import Apply, Constant, Expr, cast
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import broadcasts_to, index_of, variables
from anygpu.compiler.steps import Store
from anygpu.families.matmul.build import Precision, add_product, store
from anygpu.families.matmul.operands import Axes
from anygpu.families.matmul.packing import Factor
from anygpu.families.matmul.record import MATMUL
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, Number, bool_, float32


def choices(graph: Graph, dtype: DType) -> tuple[Capabilities, Precision]:
    """What a product may use on the graph's device, and under PyTorch's present settings."""
    if dtype is float32 and graph.capabilities.instructions:
        graph.shared[PRECISION] = dispatcher.float32_precision()
    return MATMUL.proven(graph.capabilities), graph.shared.get(PRECISION, "highest")


def _scaled(value: Expr, factor: Number) -> Expr:
    return value if factor == 1 else Apply(combines.multiply, value.dtype, value, Constant(factor, value.dtype))


@lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot.default)
def product(call: Call, a: Node, b: Node, addend: Node | None = None, beta: Number = 1, alpha: Number = 1) -> Node:
    require(all(node.dtype is call.dtype for node in (a, b, addend or a)) and call.dtype is not bool_)
    return _product(call, a, b, addend, beta, alpha)


def _product(call: Call, a: Node, b: Node, addend: Node | None = None, beta: Number = 1, alpha: Number = 1) -> Node:
    require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[max(b.rank - 2, 0)])
    batch, rows = variables(a.shape[:-2]), variables(a.shape[-2:-1])
    depth, columns = variables(a.shape[-1:]), variables(b.shape[-1:] if b.rank > 1 else ())
    result, index = call.empty(call.result), index_of((*batch, *rows, *columns))
    require(not addend or broadcasts_to(addend.shape, result.shape))

    def finish(sums: Expr) -> Store:
        value = _scaled(sums, alpha)
        # With beta 0, PyTorch ignores even NaN in the addend.
        if addend and beta != 0:
            added = cast(call.graph.broadcast(addend, result.shape).at(index), sums.dtype)
            value = Apply(combines.add, sums.dtype, value, _scaled(added, beta))
        return store(result, index, value)

    left, right = Factor(a, index_of((*batch, *rows, *depth))), Factor(b, index_of((*batch, *depth, *columns)))
    add_product(left, right, Axes(batch, rows, columns, depth), finish, *choices(call.graph, a.dtype))
    return result


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def _multiply_and_add(call: Call, addend: Node, a: Node, b: Node, beta: Number = 1, alpha: Number = 1) -> Node:
    return product(call, a, b, addend, beta, alpha)


def _result_in(rank: int, *args: Any, **_: Any) -> torch.Tensor:
    """CUDA's rules for a product with `out_dtype`."""
    *addends, a, b, dtype = args
    is_widened = dtype == torch.float32 and a.dtype in (torch.float16, torch.bfloat16)
    require(dtype == a.dtype or is_widened, "out_dtype must be that of the operands, or float32 for half precision")
    require(a.dtype == b.dtype != torch.bool, "the operands must have one dtype, of numbers")
    require(all(each.dtype in (a.dtype, dtype) for each in addends), "the addend must have their dtype or out_dtype")
    fit = a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2] and a.size(-1) == b.size(-2)
    require(fit, "the operands' shapes cannot be multiplied")
    return a.new_empty((*a.shape[:-1], b.size(-1)), dtype=dtype)


@lowers(aten.mm.dtype, aten.addmm.dtype, meta=functools.partial(_result_in, 2))
@lowers(aten.bmm.dtype, aten.baddbmm.dtype, meta=functools.partial(_result_in, 3))
def _product_in(call: Call, *args: Any, **factors: Any) -> Node:
    *addends, a, b, _ = args
    return _product(call, a, b, *addends, **factors)


@primitive(product)
def _batched_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty((*a.shape[:-1], b.size(-1)))


@decomposes(aten.matmul.default)
def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Reads batches of several dimensions where they lie. PyTorch's composite copies them into one dimension."""
    if a.ndim > 3 and a.shape[:-2] == b.shape[:-2] and a.is_floating_point() and a.dtype == b.dtype:
        return _batched_product(a, b)
    return dispatcher.parts(aten.matmul.default)(a, b)


@decomposes(aten.addbmm)
def _addbmm(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    """Sums a batch of products as one product, whose summed axis takes in the batch."""
    require(a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0] and a.shape[2] == b.shape[1])
    return torch.addmm(addend, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)

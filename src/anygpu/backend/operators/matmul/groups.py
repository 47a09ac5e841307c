"""`grouped_mm`, the product of a mixture of experts. PyTorch's composite reads the offsets on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.matmul.matrices import choices, product
from anygpu.backend.operators.table import Call, lowers, require
from anygpu.compiler.graph import Node
from anygpu.families.grouped.build import add_grouped_product
from anygpu.families.launching import permuted


def _result(
    a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """PyTorch's rules, less those on strides, which serve its own kernels."""
    require(a.dtype in (torch.float32, torch.float16, torch.bfloat16) and b.dtype == a.dtype == (out_dtype or a.dtype))
    require(a.ndim in (2, 3) and b.ndim in (2, 3) and a.size(-1) == b.size(-2) and bias is None)
    require((ends is None) == (a.ndim == b.ndim == 3))
    require(ends is None or (ends.ndim == 1 and ends.dtype == torch.int32))
    groups = (a if ends is None else ends).size(0)
    require(all(operand.size(0) == groups for operand in (a, b) if operand.ndim == 3))
    return a.new_empty((*[groups] * (a.ndim == b.ndim), a.size(-2), b.size(-1)))


@lowers(aten._grouped_mm.default, meta=_result)
def _grouped_product(call: Call, a: Node, b: Node, ends: Node | None = None, *_: object) -> Node:
    if ends is None:
        return product(call, a, b)
    target = result = call.empty(call.result)
    if a.rank == 3:
        # Groups of columns are groups of the transpose's rows.
        a, b, target = permuted(b, (1, 0)), permuted(a, (0, 2, 1)), permuted(result, (1, 0))
    add_grouped_product(a, b, ends, target, *choices(call.graph, a.dtype))
    return result

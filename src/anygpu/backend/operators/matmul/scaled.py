"""Products of float8 matrices with scales."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from anygpu.backend.library import aten
from anygpu.backend.operators.table import FLOAT8_DTYPES, decomposes, require

#: Of `torch.nn.functional.ScalingType`: one scale for a matrix, and one for each row or column.
_RECIPES = [0], [1]


def _scale_for(scale: Tensor, shape: tuple[int, int]) -> Tensor:
    is_served = scale.dtype == torch.float32 and (scale.numel() == 1 or scale.shape == shape)
    require(is_served, f"with scales of {scale.dtype} in the shape {[*scale.shape]}")
    return scale.reshape(()) if scale.numel() == 1 else scale


@decomposes(aten._scaled_mm.default)
def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    require(
        a.ndim == b.ndim == 2 and {a.dtype, b.dtype} <= FLOAT8_DTYPES and (bias is None or bias.numel() == b.size(1))
    )
    scales, dtype = _scale_for(scale_a, (a.size(0), 1)) * _scale_for(scale_b, (1, b.size(1))), out_dtype or a.dtype
    # bfloat16 holds every float8 exactly.
    result = aten.mm.dtype(a.bfloat16(), b.bfloat16(), torch.float32) * scales
    result = result if bias is None else result + bias.reshape(-1)
    if scale_result is not None and dtype in FLOAT8_DTYPES:
        result = result * _scale_for(scale_result, (1, 1)).reciprocal()
    return result.to(dtype)


@decomposes(aten._scaled_mm_v2.default)
def _scaled_mm_by_recipes(
    a: Tensor,
    b: Tensor,
    scales_a: Sequence[Tensor],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scales_b: Sequence[Tensor],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    require(list(recipe_a) in _RECIPES and list(recipe_b) in _RECIPES, "with scales for blocks")
    require(len(scales_a) == len(scales_b) == 1 and not any((*swizzle_a, *swizzle_b)), "with swizzled scales")
    require([dim % 2 for dim in contraction_dim] in ([], [1, 0]), f"with contraction_dim={contraction_dim}")
    return _scaled_mm(a, b, scales_a[0], scales_b[0], bias, None, out_dtype)

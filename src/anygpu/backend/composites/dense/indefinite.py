"""L · D · Lᵀ of symmetric and Hermitian matrices."""

from __future__ import annotations

import torch

from anygpu.backend.composites.dense import calls
from anygpu.backend.composites.dense.calls import (
    Tensor,
    by_columns,
    lower,
    mirrored,
    parts,
    require_matrices,
    run,
    serves,
)
from anygpu.backend.composites.dense.triangular import sides_for
from anygpu.backend.library import aten
from anygpu.backend.lowerings.table import require
from anygpu.compiler.dense import unblocked


@serves(aten.linalg_ldl_factor_ex)
def _factor(a: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    require_matrices(a, square=True)
    work, info = mirrored(a, hermitian), a.new_zeros(a.shape[:-2], dtype=torch.int32)
    pivots = info.new_empty(a.shape[:-1])
    run(unblocked.ldl_factor, work, pivots[..., None], info[..., None, None], hermitian=hermitian)
    if check_errors:
        calls.check_errors(info, "torch.linalg.ldl_factor_ex", a)
    if hermitian:
        parts(work.diagonal(0, -2, -1))[..., 1:].zero_()
    return lower(work), pivots, info


@serves(aten.linalg_ldl_solve)
def _solve(factors: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool = False) -> Tensor:
    x, size = sides_for(factors, b), factors.shape[-1]
    require(pivots.shape == factors.shape[:-1] and not (pivots.is_floating_point() or pivots.is_complex()))
    if not ((pivots.abs() >= 1) & (pivots.abs() <= size)).all():
        raise RuntimeError(f"Pivots given to ldl_solve must all be between 1 and {size} in magnitude")
    chosen = pivots.int().expand(x.shape[:-1]).contiguous()[..., None]
    run(unblocked.ldl_solve, by_columns(factors, x.shape[:-2]), chosen, x, hermitian=hermitian)
    return x

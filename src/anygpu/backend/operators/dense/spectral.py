"""Hermitian eigenproblems, and the singular value decomposition.

A bidiagonal matrix's singular values are the positive eigenvalues of Golub and Kahan's tridiagonal matrix, which has
twice its size. Each eigenvector holds a right and a left singular vector, interleaved.
"""

from __future__ import annotations

import torch

from anygpu.backend.library import aten
from anygpu.backend.operators.dense import qr
from anygpu.backend.operators.dense.calls import (
    Tensor,
    by_columns,
    empty_by_columns,
    identity,
    largest_parts,
    mirrored,
    parts,
    power_of_two,
    require_matrices,
    run,
    serves,
    sizes_for,
)
from anygpu.backend.operators.table import require
from anygpu.families.dense import spectral
from anygpu.families.dense.kernels import jacobi
from anygpu.families.dense.qr import multiply_by_q


def _finite_scale(a: Tensor, name: str) -> Tensor:
    """A power of two near each matrix's largest element. It waits for the device, as the check on CUDA does."""
    largest = largest_parts(a, [-2, -1])
    if not largest.max().item() < torch.inf:
        failed = int(largest.flatten().isfinite().int().argmin())
        which = f"(Batch element {failed}): " if a.ndim > 2 else ""
        raise torch.linalg.LinAlgError(
            f"{name}: {which}The algorithm failed to converge because the input matrix contained non-finite values."
        )
    return power_of_two(largest)


def _zeros(like: Tensor, rows: int, columns: int = 1, real: bool = False) -> Tensor:
    dtype = like.dtype.to_real() if real else like.dtype
    return empty_by_columns(like, (*like.shape[:-2], rows, columns), dtype).zero_()


def _tridiagonal_values(diagonal: Tensor, couplings: Tensor, count: int) -> Tensor:
    values = diagonal.new_empty((*diagonal.shape[:-2], count, 1))
    run(spectral.tridiagonal_values, diagonal, couplings, values)
    return values[..., 0]


def _tridiagonal_vectors(diagonal: Tensor, couplings: Tensor, count: int) -> tuple[Tensor, Tensor]:
    values, vectors = torch.empty_like(diagonal), empty_by_columns(diagonal, (*diagonal.shape[:-1], count))
    run(spectral.tridiagonal_vectors, diagonal, couplings, values, vectors)
    return values[..., -count:, 0], vectors


def _by_rotations(work: Tensor, hermitian: bool) -> tuple[Tensor, Tensor]:
    values, vectors = work.new_empty(work.shape[:-1], dtype=work.dtype.to_real()), empty_by_columns(work, work.shape)
    run(spectral.rotate_to_diagonal, work, vectors, values, hermitian=hermitian)
    return values, vectors


def _scaled_eigh(work: Tensor, compute_vectors: bool) -> tuple[Tensor, ...]:
    """The eigenvalues, and perhaps the vectors. `work` has a norm near one, and is overwritten."""
    size = work.shape[-1]
    if size <= jacobi.LARGEST:
        return _by_rotations(work, hermitian=True)
    v, tau, tridiagonal = _zeros(work, size, size), _zeros(work, size), _zeros(work, size, 2, real=True).split(1, -1)
    run(spectral.tridiagonalise, work, v, tau, *tridiagonal, _zeros(work, size, 2))
    if not compute_vectors:
        return (_tridiagonal_values(tridiagonal[0], tridiagonal[1], size),)
    values, vectors = _tridiagonal_vectors(tridiagonal[0], tridiagonal[1], size)
    vectors = vectors.to(work.dtype)
    run(multiply_by_q, v, tau, vectors, adjoint=False)
    return values, vectors


@serves(aten._linalg_eigh)
def _eigh(a: Tensor, triangle: str = "L", compute_vectors: bool = True) -> tuple[Tensor, Tensor]:
    require_matrices(a, square=True)
    require(triangle.upper() in ("L", "U"))
    if not a.numel():
        return a.real.new_empty(a.shape[:-1]), by_columns(a) if compute_vectors else a.new_empty(0)
    work = mirrored(a if triangle.upper() == "L" else a.mH, hermitian=True)
    scale = _finite_scale(work, "linalg.eigh")
    parts(work).div_(scale)
    values, *vectors = _scaled_eigh(work, compute_vectors)
    return values * scale[..., 0, 0], vectors[0] if compute_vectors else a.new_empty(0)


def _square_svd(work: Tensor, compute_vectors: bool) -> tuple[Tensor, ...]:
    """The singular values, and perhaps U and V. `work` has a norm near one, and is overwritten."""
    size, batch = work.shape[-1], work.shape[:-2]
    if size <= jacobi.LARGEST:
        values, v = _by_rotations(work, hermitian=False)
        return values, work, v
    reflectors, tau = (empty_by_columns(work, (2, *batch, size, columns)).zero_() for columns in (size, 1))
    diagonal, couplings = _zeros(work, 2 * size, 2, real=True).split(1, -1)
    sums = _zeros(work, size, 1 + sizes_for(work).slices(batch.numel(), size))
    run(spectral.bidiagonalise, work, reflectors[1], tau[1], reflectors[0], tau[0], couplings, sums)
    if not compute_vectors:
        return (_tridiagonal_values(diagonal, couplings, size).flip(-1).clamp_(min=0),)
    values, vectors = _tridiagonal_vectors(diagonal, couplings, size)
    # The halves of two eigenvectors are orthogonal only to within eps over the sum of their singular values. Making
    # each half orthogonal to those of larger values mends that, and moves the product by no more than eps.
    q, r = qr.explicit(vectors.flip(-1).unflatten(-2, (size, 2)).movedim(-2, 0))
    both = q.mul_(r.diagonal(0, -2, -1)[..., None, :].ge(0) * 2 - 1).to(work.dtype)
    del vectors, r
    run(multiply_by_q, reflectors, tau, both, adjoint=False)
    return values.flip(-1).clamp_(min=0), both[1], both[0]


@serves(aten._linalg_svd)
def svd(
    a: Tensor, full: bool = False, compute_vectors: bool = True, *, driver: str | None = None
) -> tuple[Tensor, ...]:
    require_matrices(a)
    require(driver is None)
    *batch, rows, columns = a.shape
    size = min(rows, columns)
    if not a.numel():
        shapes = ((rows, rows), (columns, columns)) if full else ((rows, size), (size, columns))
        left, right = (identity(a, (*batch, *shape)) if compute_vectors else a.new_empty(0) for shape in shapes)
        return left, a.real.new_empty((*batch, size)), right
    tall, scale = a if rows >= columns else a.mH, _finite_scale(a, "linalg.svd")
    work = empty_by_columns(a, tall.shape)
    torch.div(parts(tall), scale, out=parts(work))
    if not compute_vectors:
        values = _square_svd(work if rows == columns else qr.r_alone(work), compute_vectors)[0]
        return a.new_empty(0), values * scale[..., 0, 0], a.new_empty(0)
    if rows == columns:
        values, u, v = _square_svd(work, compute_vectors)
    else:
        u, r = qr.explicit(work, complete=full, signed=False)
        values, inner, v = _square_svd(by_columns(r[..., :size, :]), compute_vectors)
        u[..., :size] = (inner.mT @ u[..., :size].mT).mT
    u, v = (u, v) if rows >= columns else (v, u)
    return by_columns(u), values * scale[..., 0, 0], by_columns(v.mH)


def _from_spectrum(values: Tensor, vectors: Tensor) -> Tensor:
    """The matrix with these eigenvalues and vectors, made exactly Hermitian."""
    product = (vectors * values[..., None, :]) @ vectors.mH
    return (product + product.mH).div_(2).contiguous()


def _square_root(a: Tensor) -> Tensor:
    values, vectors = _eigh(a)
    return _from_spectrum(values.clamp(min=0).sqrt(), vectors)


def _polar(a: Tensor) -> tuple[Tensor, Tensor]:
    require_matrices(a)
    require(a.shape[-2] >= a.shape[-1])
    u, values, vh = svd(a)
    return u @ vh, _from_spectrum(values, vh.mH)


for _name, _function in (("linalg_matrix_sqrth", _square_root), ("linalg_polar", _polar)):
    # PyTorch 2.11, which the GPU checks use, has neither.
    if hasattr(aten, _name):
        serves(getattr(aten, _name))(_function)

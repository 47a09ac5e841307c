"""Conjugate gradients on the heat equation. The CPU's peer is SciPy; CUDA's is the same loop written in PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.groups import sparse
from benchmarks.inputs import integers, normal
from benchmarks.row import Case, Row

_RTOL = 1e-4


def _in_pytorch(matrix: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    x, r, p = torch.zeros_like(b), b.clone(), b.clone()
    squares = r.dot(r)
    limit = _RTOL**2 * float(squares)
    while float(squares) > limit:
        image = matrix.mv(p)
        length = squares / p.dot(image)
        x.addcmul_(length, p)
        r.addcmul_(length, image, value=-1)
        squares, before = r.dot(r), squares
        p = torch.addcmul(r, squares / before, p)
    return x


def _renumbered(structure: sparse.Structure) -> sparse.Structure:
    """Points change places within runs of 64, so that entries lie on no diagonals, as in an unstructured mesh."""
    offsets, columns = structure
    points = torch.arange(len(offsets) - 1)
    numbers = (points // 64 * 2**20 + integers(2**20, len(points))).argsort()
    places = (numbers[torch.repeat_interleave(offsets.diff())] * len(points) + numbers[columns]).sort().values
    return torch.searchsorted(places, torch.arange(len(offsets)) * len(points)), places % len(points)


def _row(side: int, dtype: torch.dtype, *, shuffled: bool = False) -> Row:
    def prepare(device: torch.device) -> Case:
        offsets, columns = structure = sparse.stencil(side**2)
        if shuffled:
            offsets, columns = structure = _renumbered(structure)
        # One implicit step, which takes about 110 iterations at any size.
        values = torch.where(columns == torch.repeat_interleave(offsets.diff()), 4.01, -1).to(dtype)
        matrix, b = sparse.csr(structure, values, device), normal(side**2, dtype=dtype, device=device)

        def error(x: torch.Tensor) -> float:
            return float((b - matrix @ x).norm() / b.norm())

        if device.type == "anygpu":
            from anygpu.linalg import cg

            remark = f"{cg(matrix, b, rtol=_RTOL)[1].iterations} iterations; the error is the residual"
            return Case(lambda: cg(matrix, b, rtol=_RTOL)[0], error, remark)
        if device.type != "cpu":
            return Case(lambda: _in_pytorch(matrix, b), error)
        import scipy.sparse.linalg

        theirs = scipy.sparse.csr_array((values.numpy(), columns.int().numpy(), offsets.int().numpy()))
        return Case(lambda: torch.from_numpy(scipy.sparse.linalg.cg(theirs, b.numpy(), rtol=_RTOL)[0]), error)

    return Row(
        f"{'mesh' if shuffled else 'grid'} {side}x{side} {dtype}".replace("torch.", ""),
        prepare,
        "ms",
        tolerance=1.1 * _RTOL,
    )


def rows(large: bool) -> Iterator[Row]:
    for side in (256, 1024, 2048) if large else (100, 316, 1000):
        yield _row(side, torch.float32)
    yield _row(1024 if large else 316, torch.float64)
    yield _row(1024 if large else 1000, torch.float32, shuffled=True)
    if not large:
        yield _row(316, torch.float64, shuffled=True)

"""Sparse products, on matrices with even rows and with very uneven ones. Both sides get int32 indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import torch

from benchmarks.inputs import integers, normal
from benchmarks.row import Case, Row

#: Offsets and columns, on the CPU.
Structure = tuple[torch.Tensor, torch.Tensor]


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def stencil(size: int) -> Structure:
    """Five points on a square grid."""
    side, points = math.isqrt(size), torch.arange(size)[:, None]
    columns = points + torch.tensor([-side, -1, 0, 1, side])
    inside = (columns >= 0) & (columns < size)
    inside[:, 1::2] &= columns[:, 1::2] // side == points // side
    return _offsets(inside.sum(1)), columns[inside]


def _scattered(lengths: torch.Tensor) -> Structure:
    """Each row has one entry in each of as many equal stretches, which keeps its columns sorted and distinct."""
    size, offsets = len(lengths), _offsets(lengths)
    rows = torch.repeat_interleave(lengths)
    stretch = (size // lengths.clamp(min=1))[rows]
    return offsets, (torch.arange(len(rows)) - offsets[rows]) * stretch + integers(size, len(rows)) % stretch


def even(size: int) -> Structure:
    return _scattered(torch.full((size,), 32))


def power_law(size: int) -> Structure:
    """About 32 entries a row, as in a social graph: half the rows have under six, and the longest is full."""
    ranks = torch.randperm(size, generator=torch.Generator().manual_seed(0)) + 1
    return _scattered((2.8 * size / ranks).long().clamp(max=size))


def csr(structure: Structure, values: torch.Tensor, device: torch.device) -> torch.Tensor:
    offsets, columns = (each.int().to(device) for each in structure)
    shape = (len(offsets) - 1,) * 2
    return torch.sparse_csr_tensor(offsets, columns, values.to(device), shape, check_invariants=False)


@functools.lru_cache(maxsize=1)
def _structure(kind: Callable[[int], Structure], size: int) -> Structure:
    return kind(size)


def _matrix(kind: Callable[[int], Structure], size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    structure = _structure(kind, size)
    return csr(structure, normal(len(structure[1]), dtype=dtype), device)


def _product(
    kind: Callable[[int], Structure], size: int, width: int, dtype: torch.dtype = torch.float32, *, first: bool = False
) -> Row:
    def prepare(device: torch.device) -> Case:
        matrix = _matrix(kind, size, dtype, device)
        dense = normal(size, width, seed=1, dtype=dtype, device=device).squeeze(1)

        def run() -> torch.Tensor:
            if first:
                # A write to the indices makes the matrix a new one.
                matrix.crow_indices()[:1].zero_()
            product = matrix @ dense
            return torch.view_as_real(product) if dtype.is_complex else product

        return Case(run)

    name = f"{kind.__name__} {size} x {width}" + f" {dtype}".replace(" torch.float32", "").replace("torch.", "")
    return Row(name + " first use" * first, prepare, "ms", tolerance=1e-4)


def _sampled(kind: Callable[[int], Structure], size: int, depth: int) -> Row:
    def prepare(device: torch.device) -> Case:
        mask = _matrix(kind, size, torch.float32, device)
        left, right = (normal(size, depth, seed=seed, device=device) for seed in (1, 2))
        return Case(lambda: torch.sparse.sampled_addmm(mask, left, right.T, beta=0).values())

    return Row(f"{kind.__name__} {size} sampled {depth}", prepare, "ms")


def _both_ways(kind: Callable[[int], Structure], size: int, width: int) -> Row:
    def prepare(device: torch.device) -> Case:
        matrix, upstream = _matrix(kind, size, torch.float32, device), normal(size, width, seed=2, device=device)
        dense = normal(size, width, seed=1, device=device).requires_grad_()
        return Case(lambda: torch.autograd.grad(matrix @ dense, dense, upstream))

    return Row(f"{kind.__name__} {size} x {width} both ways", prepare, "ms", tolerance=1e-4)


def rows(large: bool) -> Iterator[Row]:
    grid, graph = (2048**2, 1 << 19) if large else (1000**2, 100_000)
    yield _product(stencil, grid, 1)
    yield _product(stencil, grid, 1, torch.float64)
    for kind in (even, power_law):
        yield from (_product(kind, graph, width) for width in ((1, 64) if large else (1, 7, 64)))
        yield _sampled(kind, graph, 64)
    yield _both_ways(power_law, graph, 64)
    if not large:
        yield _product(power_law, graph, 1, torch.complex64)
        yield _product(power_law, graph, 1, first=True)
        yield from (_product(even, 2000, width) for width in (1, 300))

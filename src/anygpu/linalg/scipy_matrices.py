"""SciPy's sparse matrices as tensors. SciPy itself is not imported."""

from __future__ import annotations

from typing import Any

import torch


def is_scipy_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")


def from_scipy(matrix: Any, device: torch.device | str = "anygpu", dtype: torch.dtype | None = None) -> torch.Tensor:
    """A CSR tensor with a copy of a SciPy sparse matrix or array of any format. Duplicate entries are summed."""
    if not is_scipy_sparse(matrix):
        raise TypeError(f"from_scipy takes a SciPy sparse matrix or array, not {type(matrix).__name__}")
    if matrix.ndim != 2:
        raise ValueError(f"from_scipy takes a matrix, but this array has the shape {matrix.shape}")
    # SciPy's conversions trust their indices. Copying checks those of COO, and `check_format` the compressed ones.
    matrix = matrix.copy()
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    matrix = matrix.tocsr()
    matrix.sum_duplicates()
    offsets, columns = (torch.from_numpy(each).to(device) for each in (matrix.indptr, matrix.indices))
    values = torch.from_numpy(matrix.data).to(device, dtype)
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape, check_invariants=False)

import pytest
import torch


@pytest.fixture(autouse=True)
def _without_invariant_checks():
    """PyTorch's default, which it warns of unless it is chosen."""
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield

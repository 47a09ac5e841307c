"""`torch.linalg` and its older relatives. The autograd formulas are PyTorch's, and use these same operators."""

from . import exponential, general_eigen, indefinite, least_squares, lu, qr, spectral, triangular  # noqa: F401

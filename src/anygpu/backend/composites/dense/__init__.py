"""`torch.linalg` and its older relatives. The autograd formulas are PyTorch's, and use these same operators."""

from anygpu.backend.composites.dense import exponential, least_squares, lu, qr, spectral, triangular  # noqa: F401

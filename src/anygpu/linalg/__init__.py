"""Linear algebra that PyTorch has no name for. It works on any PyTorch device."""

from anygpu.linalg.conjugate_gradient import ConvergenceWarning, Info, cg
from anygpu.linalg.scipy_matrices import from_scipy

__all__ = ["ConvergenceWarning", "Info", "cg", "from_scipy"]

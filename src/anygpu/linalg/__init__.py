"""Linear algebra that PyTorch has no name for. It works on any PyTorch device."""

from anygpu.linalg.conjugate_gradient import ConvergenceWarning, Info, cg
from anygpu.linalg.distributed import distributed_matmul
from anygpu.linalg.scipy_matrices import from_scipy
from anygpu.linalg.streamed import streamed_matmul

__all__ = ["ConvergenceWarning", "Info", "cg", "distributed_matmul", "from_scipy", "streamed_matmul"]

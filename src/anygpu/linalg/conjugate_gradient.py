"""`cg`: its arguments, its report and its gradient."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from anygpu.families.sparse import statuses
from anygpu.linalg import iteration, maps
from anygpu.linalg.maps import Map
from anygpu.linalg.scipy_matrices import from_scipy, is_scipy_sparse

_DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
_DEFAULT_RTOL = 1e-5
#: By status: its name, and what a warning says of it.
_REASONS = {
    statuses.CONVERGED: ("converged", ""),
    statuses.RUNNING: ("maxiter", "it reached maxiter; raise that, or pass a preconditioner such as M='jacobi'"),
    statuses.STAGNATED: ("stagnated", "rounding keeps the residual from falling; raise rtol, or use double precision"),
    statuses.BAD_PRECONDITIONER: ("breakdown", "it broke down, as the preconditioner is not positive definite"),
    statuses.BAD_MATRIX: ("breakdown", "it broke down, as A is not positive definite or its product is not finite"),
    statuses.NOT_FINITE: ("breakdown", "it broke down, as A, b or x0 holds NaN or infinity, or a result overflowed"),
}


class ConvergenceWarning(RuntimeWarning):
    """A solver stopped short of its tolerance."""


class Info(NamedTuple):
    #: Whether the true residual of every right-hand side is within the tolerance.
    converged: bool
    #: The most that any right-hand side took.
    iterations: int
    #: The norm of `b - A @ x` for each right-hand side, computed anew from `x`. It is on the CPU.
    residual: torch.Tensor
    #: "converged", "maxiter", "stagnated" or "breakdown": the worst among the right-hand sides.
    reason: str


def _checked_operator(name: str, operator: Any, b: torch.Tensor) -> torch.Tensor | Map:
    if is_scipy_sparse(operator):
        if operator.dtype.kind == "c" and not b.is_complex():
            raise TypeError(f"{name} is complex, so b must be too")
        operator = from_scipy(operator, b.device, b.dtype)
    if not isinstance(operator, torch.Tensor):
        if not callable(operator):
            raise TypeError(
                f"{name} must be a tensor, a SciPy sparse matrix or a function, not {type(operator).__name__}"
            )
        return operator
    if operator.ndim < 2 or operator.shape[-1] != operator.shape[-2]:
        raise ValueError(f"{name} must be a square matrix or a batch of them, but has the shape {list(operator.shape)}")
    if operator.layout != torch.strided and operator.dense_dim():
        raise ValueError(
            f"{name} is a sparse tensor with dense dimensions; convert it with .to_dense().to_sparse_csr()"
        )
    if operator.shape[:-1] not in (b.shape, b.shape[:-1]):
        raise ValueError(f"{name} has the shape {list(operator.shape)}, which does not fit that of b, {list(b.shape)}")
    if (operator.dtype, operator.device) != (b.dtype, b.device):
        raise TypeError(f"{name} is {operator.dtype} on {operator.device}, but b is {b.dtype} on {b.device}")
    return operator


def _check_numbers(b: Any, x0: Any, rtol: float, atol: float, maxiter: int | None) -> None:
    if not (isinstance(b, torch.Tensor) and b.layout == torch.strided and b.dtype in _DTYPES):
        found = f"{b.layout} {b.dtype}" if isinstance(b, torch.Tensor) else type(b).__name__
        raise TypeError(f"b must be a dense tensor of float32, float64, complex64 or complex128, not {found}")
    if not b.ndim:
        raise ValueError("b must be a vector or a matrix, but has no dimensions")
    if x0 is not None and not (
        isinstance(x0, torch.Tensor) and (x0.shape, x0.dtype, x0.device) == (b.shape, b.dtype, b.device)
    ):
        raise ValueError("x0 must be a tensor with the shape, dtype and device of b")
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise ValueError(f"rtol and atol must be finite and not negative, but are {rtol} and {atol}")
    if maxiter is not None and not (0 <= maxiter < math.inf and maxiter == int(maxiter)):
        raise ValueError(f"maxiter must be a whole number that is not negative, but is {maxiter}")


def _columns(operator: torch.Tensor | Map, tensor: torch.Tensor) -> torch.Tensor:
    is_vector = tensor.ndim == (operator.ndim - 1 if isinstance(operator, torch.Tensor) else 1)
    return tensor[..., None] if is_vector else tensor


def _preconditioner(M: Any, A: torch.Tensor | Map, b: torch.Tensor) -> Map | torch.Tensor | None:
    if isinstance(M, str):
        if M != "jacobi":
            raise ValueError(f"M must be 'jacobi', a matrix or a function, not {M!r}")
        if not isinstance(A, torch.Tensor):
            raise ValueError("M='jacobi' needs A as a matrix; with a function, pass M=lambda r: r / diagonal")
        return maps.diagonal(A).real.reciprocal()[..., None]
    if M is None:
        return None
    M = _checked_operator("M", M, b)
    if isinstance(M, torch.Tensor) and M.shape[:-1] != _columns(A, b).shape[:-1]:
        raise ValueError(f"M has the shape {list(M.shape)}, which is not that of A")
    return maps.linear_map("M", M, b)


def _report(outcome: iteration.Outcome, b: torch.Tensor, is_vector: bool) -> Info:
    status, steps = int(outcome.status.max()), int(outcome.steps.max())
    reason, explanation = _REASONS[status]
    if status != statuses.CONVERGED:
        worst = outcome.status.argmax()
        residual, tolerance = (float(each.flatten()[worst]) for each in (outcome.residual, outcome.tolerance))
        warnings.warn(
            f"cg did not converge in {steps} iterations: {explanation}. The residual is {residual:.3g}, and "
            f"{tolerance:.3g} was asked for",
            ConvergenceWarning,
            stacklevel=3,
        )
    residuals = torch.from_numpy(outcome.residual).squeeze(-2).to(b.dtype.to_real())
    return Info(status == statuses.CONVERGED, steps, residuals.squeeze(-1) if is_vector else residuals, reason)


class _Implicit(torch.autograd.Function):
    """Differentiates `A @ x = b`, and not the iterations: one more solve, in memory that does not grow with them."""

    @staticmethod
    def forward(
        ctx: Any, A: torch.Tensor | Map, b: torch.Tensor, x: torch.Tensor, solve: Callable[..., Any], is_exact: bool
    ) -> torch.Tensor:
        x = x.clone()
        ctx.save_for_backward(x, *[A] * isinstance(A, torch.Tensor))
        ctx.function, ctx.solve, ctx.is_exact = None if isinstance(A, torch.Tensor) else A, solve, is_exact
        return x

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() and not ctx.is_exact:
            raise RuntimeError("cg has no second derivative through a function's parameters; pass A as a matrix")
        x, A = (*ctx.saved_tensors, ctx.function)[:2]
        of_b, _ = ctx.solve(A, upstream)
        of_matrix = (
            maps.outer_product(A, -_columns(A, of_b), _columns(A, x).conj()) if ctx.needs_input_grad[0] else None
        )
        return of_matrix, of_b, None, None, None


def cg(
    A: Any,
    b: torch.Tensor,
    *,
    x0: torch.Tensor | None = None,
    rtol: float = _DEFAULT_RTOL,
    atol: float = 0,
    maxiter: int | None = None,
    M: Literal["jacobi"] | Any = None,
) -> tuple[torch.Tensor, Info]:
    """Solve `A @ x = b` by conjugate gradients, for a Hermitian positive definite `A`.

    `A` is a dense or sparse tensor of shape (..., n, n), a SciPy sparse matrix, or a function of tensors shaped like
    `b`. `b` has the shape (..., n), or (..., n, k) for k right-hand sides; with a function, (n,) or (..., n, k). Each
    has converged when `norm(b - A @ x) <= max(rtol * norm(b), atol)`. `maxiter` is 10 n by default. `M` approximates
    the inverse of `A`, in any form that `A` can have, or is "jacobi".

    Stopping short gives a `ConvergenceWarning`. Gradients reach `b`, `A`, and whatever a function uses.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(cg)(A, b, x0=x0, rtol=rtol, atol=atol, maxiter=maxiter, M=M)
    _check_numbers(b, x0, rtol, atol, maxiter)
    A = _checked_operator("A", A, b)
    columns = _columns(A, b)
    if not b.numel():
        return b.clone(), Info(True, 0, b.detach().real.sum(columns.ndim - 2).cpu(), "converged")
    with torch.no_grad(), torch.autocast(b.device.type, enabled=False):
        problem = iteration.Problem(maps.linear_map("A", A, b), _preconditioner(M, A, b))
        guess, budget = (
            x0 if x0 is None else _columns(A, x0),
            10 * columns.shape[-2] if maxiter is None else int(maxiter),
        )
        outcome = iteration.solve(problem, columns.resolve_conj().resolve_neg().contiguous(), guess, rtol, atol, budget)
    x, info = outcome.x.view(b.shape), _report(outcome, b, columns.ndim > b.ndim)
    if not torch.is_grad_enabled():
        return x, info
    is_exact = True
    if not isinstance(A, torch.Tensor) and (image := A(x)).requires_grad:
        # The parameters move x as much as they move the residual, which autograd can follow.
        b, is_exact = b - image, False
    if b.requires_grad or getattr(A, "requires_grad", False) is True:
        # A gradient has a scale of its own, so only a relative tolerance carries over.
        solve = functools.partial(cg, rtol=rtol or _DEFAULT_RTOL, maxiter=maxiter, M=M)
        x = _Implicit.apply(A, b, x, solve, is_exact)
    return x, info

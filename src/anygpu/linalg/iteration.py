"""The conjugate gradient iteration, on columns of shape (..., n, k) that each converge by themselves.

Step lengths and the decision to stop stay on the device: a finished column stands still, and the host looks only now
and then. The residual that the iteration carries drifts from the true one, so each round ends by computing that, and a
further round starts from it if need be.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from anygpu.families.sparse.statuses import BAD_MATRIX, BAD_PRECONDITIONER, CONVERGED, NOT_FINITE, RUNNING, STAGNATED
from anygpu.linalg.maps import Map

#: The rows of the state, which has one number in each for each column.
_STATUS, _STEPS, _ALIGNMENT, _LIMIT, _LENGTH, _WEIGHT = range(6)
#: Each look stalls the device, and what runs past the end is wasted. So the host looks after this long, or after this
#: many iterations, or this share of those so far, whichever is most. Results do not depend on it.
_RUN_SECONDS, _SHORTEST_RUN, _RUN_SHARE = 2e-3, 4, 1 / 16
_ALIGNED_ROWS = 64
#: The sparse kernels count their steps in the solution's dtype.
_COUNTABLE_STEPS = 1 << 24


def _inner(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For a Hermitian matrix, all the inner products of the iteration are real."""
    return (first.conj() * second).real.sum(-2, keepdim=True)


def _is_positive(number: torch.Tensor) -> torch.Tensor:
    return (number > 0) & (number < math.inf)


def _column_norms(columns: torch.Tensor) -> torch.Tensor:
    """Scaled, so that the squares neither overflow nor vanish."""
    sizes = columns.abs()
    peak = sizes.amax(-2, keepdim=True)
    return (sizes / torch.where(peak > 0, peak, 1)).square().sum(-2, keepdim=True).sqrt() * peak


def _cg_start(
    r: torch.Tensor, scale: torch.Tensor, reduction: torch.Tensor, status: torch.Tensor
) -> list[torch.Tensor]:
    """The solution, the direction and the scaled residual, and then the state."""
    vectors = r.new_zeros(r.shape), r.new_zeros(r.shape), r / scale
    counts = status.int(), torch.zeros_like(status, dtype=torch.int32)
    return [*vectors, *counts, torch.ones_like(scale), reduction.square(), *(torch.zeros_like(scale) for _ in range(2))]


def _cg_descend(r: torch.Tensor, state: list[torch.Tensor], p: torch.Tensor, image: torch.Tensor) -> None:
    """Finds the step along `p`, and the residual after it."""
    status, length = state[_STATUS], state[_ALIGNMENT] / _inner(p, image)
    state[_LENGTH].copy_(torch.where((status == RUNNING) & _is_positive(length), length, 0))
    moves = state[_LENGTH] > 0
    state[_STEPS].add_(moves)
    status.masked_fill_((status == RUNNING) & ~moves, BAD_MATRIX)
    r.addcmul_(state[_LENGTH], image, value=-1)


def _cg_turn(
    x: torch.Tensor, p: torch.Tensor, state: list[torch.Tensor], r: torch.Tensor, z: torch.Tensor | None
) -> None:
    """Takes that step, and finds the next direction from the preconditioned residual `z`."""
    status, squares = state[_STATUS], _inner(r, r)
    alignment = squares if z is None else _inner(r, z)
    failure = BAD_MATRIX if z is None else BAD_PRECONDITIONER
    verdict = torch.where(squares <= state[_LIMIT], CONVERGED, torch.where(_is_positive(alignment), RUNNING, failure))
    status.copy_(torch.where(status == RUNNING, verdict, status))
    state[_WEIGHT].copy_(alignment / state[_ALIGNMENT])
    state[_ALIGNMENT].copy_(alignment)
    # Waiting for `squares` also puts this in one pass with the direction.
    x.addcmul_(torch.where(squares < math.inf, state[_LENGTH], 0), p)
    torch.where(status == RUNNING, torch.addcmul(r if z is None else z, state[_WEIGHT], p), p.new_zeros(()), out=p)


def _cg_step(
    x: torch.Tensor,
    p: torch.Tensor,
    r: torch.Tensor,
    state: list[torch.Tensor],
    image: torch.Tensor,
    scaling: torch.Tensor | None,
) -> None:
    _cg_descend(r, state, p, image)
    _cg_turn(x, p, state, r, None if scaling is None else scaling * r)


def _cg_banded_step(
    x: torch.Tensor,
    padded: torch.Tensor,
    r: torch.Tensor,
    state: list[torch.Tensor],
    image: torch.Tensor,
    scaling: torch.Tensor | None,
    offsets: list[int],
    bands: torch.Tensor,
) -> None:
    """`padded` is the direction between margins of zeros. Its product joins the pass that follows."""
    size = bands.shape[1]
    p, *shifted = (padded.narrow(0, (len(padded) - size) // 2 + offset, size) for offset in (0, *offsets))
    image.copy_(functools.reduce(torch.add, map(torch.mul, bands[..., None], shifted)).view(x.shape))
    _cg_step(x, p.view(x.shape), r, state, image, scaling)


#: The arguments that each of these writes.
_UPDATES: dict[Any, tuple[str, ...]] = {
    _cg_descend: ("r", "state"),
    _cg_turn: ("x", "p", "state"),
    _cg_step: ("x", "p", "r", "state"),
    _cg_banded_step: ("x", "padded", "r", "state", "image"),
}


def _for_device[Function: Callable[..., Any]](device: torch.device, function: Function) -> Function:
    if device.type != "anygpu":
        return function
    from anygpu.backend import fusing

    return fusing.fused(function, _UPDATES.get(function, ()))


class Problem(NamedTuple):
    multiply: Map
    #: A map, or the factors of a diagonal one.
    preconditioner: Map | torch.Tensor | None

    def precondition(self, r: torch.Tensor) -> torch.Tensor | None:
        if isinstance(self.preconditioner, torch.Tensor):
            return self.preconditioner * r
        return None if self.preconditioner is None else self.preconditioner(r)


def _stages(
    problem: Problem, x: torch.Tensor, p: torch.Tensor, r: torch.Tensor, state: list[torch.Tensor]
) -> list[Callable[[], object]]:
    """What makes one iteration."""
    (multiply, preconditioner), device = problem, r.device
    if callable(preconditioner):
        descend, turn = _for_device(device, _cg_descend), _for_device(device, _cg_turn)
        return [lambda: descend(r, state, p, multiply(p)), lambda: turn(x, p, state, r, preconditioner(r))]
    if device.type == "anygpu":
        from anygpu.backend.fusing import bound
        from anygpu.backend.operators.sparse.bands import find_bands
        from anygpu.backend.operators.sparse.launches import Multiplier

        # Here every tensor stays in its place, so the host has nothing to do but launch.
        if isinstance(multiply, Multiplier) and (bands := find_bands(multiply.pattern, multiply.values)):
            margin = math.ceil(max(map(abs, bands.offsets)) / _ALIGNED_ROWS) * _ALIGNED_ROWS
            padded = torch.nn.functional.pad(p.flatten(0, -2), (0, 0, margin, margin))
            return [bound(_cg_banded_step, _UPDATES[_cg_banded_step], x, padded, r, state, p, preconditioner, *bands)]
        if isinstance(multiply, Multiplier):
            image, fill = multiply.bind(p)
            return [fill, bound(_cg_step, _UPDATES[_cg_step], x, p, r, state, image, preconditioner)]
    step = _for_device(device, _cg_step)
    return [lambda: step(x, p, r, state, multiply(p), preconditioner)]


def _next_run(run: int, seconds: float, done: int, needed: float = math.inf) -> int:
    """The iterations until the next look, where the last `run` took so long, and about `needed` are still to come."""
    return int(max(min(max(run * _RUN_SECONDS / seconds, done * _RUN_SHARE), needed), _SHORTEST_RUN))


class _Round(NamedTuple):
    """A solution from zero for a residual over its `scale`."""

    x: torch.Tensor
    scale: torch.Tensor
    status: np.ndarray
    steps: np.ndarray


def _round_in_sparse_kernels(problem: Problem, r: torch.Tensor, settings: np.ndarray, budget: int) -> _Round | None:
    """Two launches an iteration, where those serve. The residual's fall so far says when to look next."""
    from anygpu.backend.operators.sparse.descent import descent_for
    from anygpu.backend.operators.sparse.launches import Multiplier

    multiply, scaling = problem
    if callable(scaling) or not isinstance(multiply, Multiplier) or not (descent := descent_for(multiply, scaling, r)):
        return None
    scale = torch.from_numpy(settings[0]).to(r.device, r.dtype)
    torch.div(r, scale, out=descent.residual)
    limit, budget = settings[1].item() ** 2, min(budget, _COUNTABLE_STEPS)
    descent.advance(1, limit)
    done, run, before = 0, 2 * _SHORTEST_RUN, 1.0
    while True:
        run, started = min(run, budget - done), time.perf_counter()
        descent.advance(run, limit)
        done, (status, steps, squares) = done + run, descent.progress()
        if done == budget or status != RUNNING:
            return _Round(descent.solution, scale, np.full(scale.shape, status), np.full(scale.shape, steps))
        needed = 1 + run * math.log(squares / limit) / math.log(before / squares) if 0 < squares < before else math.inf
        run, before = _next_run(run, time.perf_counter() - started, done, needed), squares


def _round(problem: Problem, r: torch.Tensor, settings: np.ndarray, budget: int) -> _Round:
    """`settings` has each column's scale, the reduction that is asked of it, and its status."""
    if r.device.type == "anygpu" and (found := _round_in_sparse_kernels(problem, r, settings, budget)):
        return found
    scale, *others = torch.from_numpy(settings).to(r.device, r.dtype.to_real())
    x, p, r, *state = _for_device(r.device, _cg_start)(r, scale, *others)
    _for_device(r.device, _cg_turn)(x, p, state, r, problem.precondition(r))
    stages, done, run = _stages(problem, x, p, r, state), 0, _SHORTEST_RUN
    while True:
        run, started = 1 if r.is_cpu else min(run, budget - done), time.perf_counter()
        for stage in stages * run:
            stage()
        done, status = done + run, state[_STATUS].cpu().numpy()
        if done == budget or not (status == RUNNING).any():
            return _Round(x, scale, status, state[_STEPS].cpu().numpy())
        run = _next_run(run, time.perf_counter() - started, done)


class Outcome(NamedTuple):
    """All but `x` have one number for each column. NumPy handles so few faster than PyTorch does."""

    x: torch.Tensor
    status: np.ndarray
    steps: np.ndarray
    residual: np.ndarray
    tolerance: np.ndarray


def solve(
    problem: Problem, b: torch.Tensor, x0: torch.Tensor | None, rtol: float, atol: float, maxiter: int
) -> Outcome:
    def norms(columns: torch.Tensor) -> np.ndarray:
        return _for_device(b.device, _column_norms)(columns).cpu().numpy().astype(np.float64)

    def on_device(mask: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(mask).to(b.device)

    size = norms(b)
    with np.errstate(all="ignore"):
        tolerance = np.maximum(rtol * size, atol)
    x, r = torch.zeros_like(b), b
    if x0 is not None:
        x = x0.masked_fill(on_device(size == 0), 0).contiguous()
        r = b - problem.multiply(x)
        size = norms(r)
    status = np.where(np.isfinite(size), RUNNING, NOT_FINITE)
    steps, aim = np.zeros_like(status), tolerance
    while True:
        status = np.where((size <= tolerance) & (status != NOT_FINITE), CONVERGED, status)
        running, budget = status == RUNNING, maxiter - int(steps.max())
        if not (budget and running.any()):
            return Outcome(x, status, steps, size, tolerance)
        with np.errstate(all="ignore"):
            settings = np.stack([np.where(running, size, 1), np.maximum(aim / size, torch.finfo(b.dtype).eps), status])
        correction, scale, status, taken = _round(problem, r.contiguous(), settings, budget)
        candidate = torch.addcmul(x, scale, correction)
        r = b - problem.multiply(candidate)
        reached = norms(r)
        is_finite = np.isfinite(reached)
        x = candidate if is_finite.all() else torch.where(on_device(is_finite), candidate, x)
        # A column that only seemed to converge goes on for as long as that halves its true residual.
        status = np.where(running & (status == CONVERGED), np.where(reached < size / 2, RUNNING, STAGNATED), status)
        status = np.where(is_finite, status, NOT_FINITE)
        size, steps, aim = np.where(is_finite, reached, size), steps + taken, tolerance / 2

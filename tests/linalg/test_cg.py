"""`anygpu.linalg`, against SciPy and against direct solutions."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from sparse_matrices import LAYOUTS, assert_same
from support import MINIMAL, NATIVE, run_python

from anygpu.backend.device import transfer
from anygpu.linalg import ConvergenceWarning, cg, from_scipy

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::anygpu.linalg.ConvergenceWarning")
DEVICES = ["cpu", NATIVE]


def poisson(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def badly_scaled(side):
    scales = scipy.sparse.diags_array(10 ** np.random.default_rng(0).uniform(0, 1, side**2))
    return scales @ poisson(side) @ scales


def positive(*shape, dtype=torch.float64):
    """Banded, so that all the matrices of a batch have the same entries."""
    factor = torch.randn(*shape, shape[-1], dtype=dtype).triu().tril(1)
    return factor @ factor.mH + torch.eye(shape[-1])


@pytest.mark.parametrize(
    ("device", "dtype", "rtol"),
    [
        ("cpu", torch.float64, 1e-9),
        (NATIVE, torch.float64, 1e-9),
        pytest.param(NATIVE, torch.float32, 1e-4, marks=slow),
        pytest.param(MINIMAL, torch.float32, 1e-4, marks=slow),
    ],
)
@pytest.mark.parametrize(("make", "jacobi"), [(poisson, False), (badly_scaled, False), (badly_scaled, True)])
def test_as_many_iterations_as_scipy(device, dtype, rtol, make, jacobi):
    b, steps = torch.randn(40**2, dtype=dtype), []
    matrix = make(40).astype(b.numpy().dtype)
    inverse = scipy.sparse.diags_array(1 / matrix.diagonal()) if jacobi else None
    scipy.sparse.linalg.cg(matrix, b.numpy(), rtol=rtol, M=inverse, callback=steps.append)
    x, info = cg(from_scipy(matrix, device), b.to(device), rtol=rtol, M="jacobi" if jacobi else None)
    assert (info.converged, info.reason) == (True, "converged")
    assert info.iterations == pytest.approx(len(steps), rel=0.1)
    residual = np.linalg.norm(b.numpy() - matrix @ x.cpu().double().numpy())
    assert float(info.residual) == pytest.approx(residual, rel=0.02)
    assert info.residual <= rtol * b.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param(NATIVE, marks=slow)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("form", [torch.strided, *LAYOUTS])
@pytest.mark.parametrize(("batch", "sides"), [((), ()), ((), (3,)), ((2,), (3,))])
def test_solutions_and_gradients(device, dtype, form, batch, sides):
    matrix, b = positive(*batch, 8, dtype=dtype).requires_grad_(), torch.randn(*batch, 8, *sides, dtype=dtype)
    weights, expected = torch.randn_like(b), torch.linalg.solve(matrix, b.requires_grad_())
    of_matrix, of_b = torch.autograd.grad(expected, (matrix, b), weights)
    ours = matrix.detach() if form == torch.strided else matrix.detach().to_sparse(layout=form)
    leaves = [each.detach().to(device).requires_grad_() for each in (ours, b)]
    x, info = cg(*leaves, rtol=1e-12, M="jacobi")
    assert info.residual.shape == (*batch, *sides)
    found = torch.autograd.grad(x, leaves, weights.to(device))
    assert found[0].layout == form
    wanted = expected, of_matrix if form == torch.strided else of_matrix * (matrix != 0), of_b
    torch.testing.assert_close([each.detach().cpu().to_dense() for each in (x, *found)], list(wanted))


@pytest.mark.parametrize(
    ("device", "dtype", "batch", "sides"),
    [
        (NATIVE, torch.float32, (), ()),
        pytest.param(MINIMAL, torch.float32, (), (), marks=slow),
        pytest.param(NATIVE, torch.complex128, (2,), (3,), marks=slow),
    ],
)
def test_a_matrix_of_few_diagonals_needs_no_indices(device, dtype, batch, sides):
    factor = badly_scaled(70) + 100 * scipy.sparse.eye_array(4900)
    upper = scipy.sparse.triu(factor, 1) * (0.5j if dtype.is_complex else 0)
    matrix, b = (factor + upper - upper.T).tocsr(), torch.randn(*batch, 4900, *sides, dtype=dtype)
    ours = from_scipy(matrix, "cpu", dtype)
    ours = torch.stack([ours.to_sparse()] * 2) if batch else ours
    with torch.anygpu.device(device), torch.anygpu.profile() as profile:
        x, info = cg(ours.to(device), b.to(device), M="jacobi")
    assert sum(kernel.label == "sparse product" for kernel in profile.kernels) == 2 < info.iterations
    for found, side in zip(x.cpu().view(-1, 4900, *sides), b.view(-1, 4900, *sides), strict=True):
        assert np.linalg.norm(matrix @ found.numpy() - side.numpy()) <= 1e-5 * side.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param(NATIVE, marks=slow)])
def test_functions_and_their_parameters(device):
    matrix, b = positive(8), torch.randn(8, 3, dtype=torch.float64)
    shift = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    expected = torch.linalg.solve(matrix + shift * torch.eye(8), b)
    moved, inverse = matrix.to(device), torch.linalg.inv(matrix + 0.5 * torch.eye(8)).to(device)
    for preconditioner in (inverse, inverse.matmul):
        x, info = cg(lambda v: moved @ v + shift.to(device) * v, b.to(device), rtol=1e-12, M=preconditioner)
        assert info.iterations == 1
        torch.testing.assert_close(x.cpu(), expected)
    wanted = torch.autograd.grad(expected.sum(), shift)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), shift, retain_graph=True), wanted)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(x.sum(), shift, create_graph=True)


def test_second_derivatives():
    inputs = positive(4).requires_grad_(), torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda a, b: cg(a + a.T, b, rtol=1e-13)[0], inputs, fast_mode=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param(NATIVE, marks=slow)])
def test_each_right_hand_side_has_its_own_scale_and_end(device):
    matrix, sides = positive(30, dtype=torch.float32), torch.randn(30, 1) * torch.tensor([1, 1e-30, 1e30, 0, 1])
    sides[:, 4] = torch.linalg.eigh(matrix).eigenvectors[:, 0]
    b = sides.to(device, copy=True)
    x, info = cg(matrix.to(device), b)
    assert torch.equal(b.cpu(), sides)
    assert info.converged
    assert ((sides - matrix.double() @ x.cpu().double()).norm(dim=0) <= 1e-5 * sides.double().norm(dim=0)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_start_and_an_absolute_tolerance(device):
    matrix, b = poisson(40), torch.randn(40**2, dtype=torch.float64).to(device)
    rough, first = cg(matrix, b, rtol=0, atol=1e-2)
    assert 1e-3 < first.residual <= 1e-2
    assert cg(matrix, b, x0=rough, atol=1e-2)[1].iterations == 0
    assert 0 < cg(matrix, b, x0=rough)[1].iterations < first.iterations
    assert not cg(matrix, torch.zeros_like(b), x0=rough)[0].cpu().any()


def test_the_host_seldom_waits(monkeypatch):
    matrix, b = from_scipy(badly_scaled(40), NATIVE), torch.randn(40**2, dtype=torch.float64).to(NATIVE)
    cg(matrix, b, rtol=0.1)
    reads, read = [], transfer._read
    monkeypatch.setattr(transfer, "_read", lambda *each: reads.append(1) or read(*each))
    before = torch.anygpu.kernel_stats()["launched"]
    _, info = cg(matrix, b, rtol=1e-10)
    assert 0 < len(reads) < info.iterations / 10
    assert torch.anygpu.kernel_stats()["launched"] - before < 6 * info.iterations


@slow
def test_a_gpu_takes_two_launches_an_iteration_and_stops_near_the_end():
    matrix, b = from_scipy(poisson(40), MINIMAL, torch.float32), torch.randn(40**2).to(MINIMAL)
    first, _ = cg(matrix, b, rtol=1e-4)
    with torch.anygpu.device(MINIMAL), torch.anygpu.profile() as profile:
        x, info = cg(matrix, b, rtol=1e-4)
    assert 2 * info.iterations < len(profile.kernels) < 2.2 * info.iterations + 40
    assert torch.equal(x, first)


@slow
@pytest.mark.parametrize(
    ("shift", "options", "message"),
    [
        (0, {"maxiter": 11}, "in 11 iterations: it reached maxiter"),
        (0, {"rtol": 0}, "rounding keeps"),
        (-3, {}, "A is not positive definite"),
        (-9, {"M": "jacobi"}, "preconditioner is not positive definite"),
    ],
)
def test_failure_on_a_gpu_is_that_on_the_cpu(shift, options, message):
    matrix, b, found = poisson(40) + shift * scipy.sparse.eye_array(1600), torch.randn(40**2), []
    for device in (MINIMAL, "cpu"):
        with pytest.warns(ConvergenceWarning, match=message):
            found.append(cg(matrix, b.to(device), **options)[0].cpu())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("options", "reason", "message"),
    [
        ({"maxiter": 3}, "maxiter", "in 3 iterations: it reached maxiter"),
        ({"rtol": 0}, "stagnated", "rounding keeps"),
        ({"A": poisson(40) - 4 * scipy.sparse.eye_array(1600)}, "breakdown", "A is not positive definite"),
        ({"A": poisson(40) * 0}, "breakdown", "A is not positive definite"),
        ({"A": poisson(40) * np.nan}, "breakdown", "NaN"),
        ({"M": torch.neg}, "breakdown", "preconditioner is not positive definite"),
    ],
)
def test_failure_warns_and_says_so(device, options, reason, message):
    b = torch.randn(40**2, dtype=torch.float64)
    options = {"A": poisson(40), "b": b.to(device)} | options
    with pytest.warns(ConvergenceWarning, match=message) as warned:
        x, info = cg(**options)
    assert warned.pop(ConvergenceWarning).filename == __file__
    assert (info.converged, info.reason) == (False, reason)
    assert x.cpu().isfinite().all()
    if reason == "maxiter":
        assert float(info.residual) == pytest.approx(np.linalg.norm(b.numpy() - options["A"] @ x.cpu().numpy()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"A": torch.ones(3, 2)}, "square"),
        ({"A": torch.eye(4)}, "does not fit"),
        ({"A": torch.eye(3).double()}, "float64 on cpu, but b is torch.float32"),
        ({"A": np.eye(3)}, "not ndarray"),
        ({"A": lambda v: v[:2]}, "must return the shape"),
        ({"A": torch.clone, "M": "jacobi"}, "needs A as a matrix"),
        ({"b": torch.ones(3).half()}, "float32, float64"),
        ({"x0": torch.ones(2)}, "x0 must"),
        ({"rtol": float("nan")}, "finite"),
        ({"maxiter": -1}, "whole number"),
        ({"M": "ilu"}, "must be 'jacobi'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cg(**{"A": torch.eye(3), "b": torch.ones(3)} | options)


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format_arrives(form):
    matrix = scipy.sparse.coo_matrix(([1.0, 2, 3, 4], ([2, 0, 2, 2], [3, 1, 3, 0])), shape=(3, 4))
    ours = from_scipy(matrix.asformat(form), NATIVE, torch.float32)
    assert (ours.crow_indices().tolist(), ours.col_indices().tolist()) == ([0, 1, 1, 3], [1, 0, 3])
    assert_same(ours.values(), torch.tensor([2.0, 4, 4]))


@pytest.mark.parametrize(("form", "member"), [("coo", "row"), ("csc", "indices"), ("csr", "indptr")])
def test_a_malformed_scipy_matrix_raises(form, member):
    matrix = poisson(3).asformat(form)
    getattr(matrix, member)[1] = 10**6
    with pytest.raises(ValueError):
        from_scipy(matrix)


@slow
def test_it_runs_inside_a_compiled_function():
    matrix, b = from_scipy(poisson(40), NATIVE), torch.randn(40**2, dtype=torch.float64).to(NATIVE)
    solve = torch.compile(lambda b: cg(matrix, b * 2)[0] + 1, backend="anygpu")
    assert_same(solve(b), cg(matrix, b * 2)[0].cpu() + 1)


@slow
def test_it_works_without_the_device():
    source = """
    import sys, torch, anygpu
    x, info = anygpu.linalg.cg(torch.eye(3).to_sparse() * 2, torch.ones(3))
    assert torch.allclose(x, torch.tensor(0.5)) and info.converged
    assert not {"anygpu.backend", "pyopencl", "scipy"} & set(sys.modules)
    """
    done = run_python(source, ANYGPU_REGISTER="0")
    assert done.returncode == 0, done.stderr

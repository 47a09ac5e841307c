"""Residuals and orthogonality on hard matrices, under each schedule."""

import hard_matrices as matrices
import pytest
import torch
from hard_matrices import assert_orthonormal, assert_product, assert_same_values, assert_solves, wide
from support import AMPERE, HOPPER, MINIMAL, NATIVE
from torch import linalg

from anygpu.families.dense.settings import Sizes
from anygpu.lang.dtypes import float32
from anygpu.runtime import discovery

slow = pytest.mark.slow
#: The large sizes take several blocks, with ragged ends. The small ones take every kernel but the tuned products.
each_setting = pytest.mark.parametrize(
    ("device", "dtype", "size"),
    [
        (NATIVE, torch.float32, 1),
        (NATIVE, torch.float32, 7),
        (NATIVE, torch.float32, 11),
        pytest.param(NATIVE, torch.float32, 275, marks=slow),
        pytest.param(NATIVE, torch.complex128, 7, marks=slow),
        pytest.param(NATIVE, torch.complex128, 141, marks=slow),
        pytest.param(MINIMAL, torch.float32, 7, marks=slow),
        pytest.param(MINIMAL, torch.float32, 75, marks=slow),
    ],
    ids=str,
)


def check_qr(a, device):
    q, r = linalg.qr(a.to(device))
    assert_product(a, q, r)
    assert_orthonormal(q)
    assert not r.cpu().tril(-1).any()


def check_cholesky(a, device):
    for upper in (False, True):
        # The other triangle must not be read.
        spoiled = a + torch.full_like(a, torch.nan).triu(1)
        factor = linalg.cholesky((spoiled.mH if upper else spoiled).to(device), upper=upper).cpu()
        factor = factor.mH if upper else factor
        assert_product(a, factor, factor.mH)
        assert not factor.triu(1).any()


def check_lu(a, device):
    factors, pivots, _ = linalg.lu_factor_ex(a.to(device))
    permutation, lower, upper = torch.lu_unpack(factors.cpu(), pivots.cpu())
    assert_product(a, permutation, lower, upper)
    # Pivots go by the sum of the parts' magnitudes.
    assert lower.abs().max() <= (2**0.5 if a.is_complex() else 1)


def check_eigh(a, device):
    values, vectors = linalg.eigh((a + torch.full_like(a, torch.nan).triu(1)).to(device))
    assert_product(a, vectors, values.cpu().diag_embed(), vectors.mH)
    assert_orthonormal(vectors)
    assert (values.cpu().diff() >= 0).all()
    for found in (values, linalg.eigvalsh(a.to(device), "U")):
        assert_same_values(found, linalg.eigvalsh(wide(a)))


def check_svd(a, device, full=False):
    u, values, vh = (each.cpu() for each in linalg.svd(a.to(device), full))
    size = values.shape[-1]
    assert_product(a, u[..., :size], values.diag_embed(), vh[..., :size, :])
    assert_orthonormal(u)
    assert_orthonormal(vh.mH)
    assert (values.diff() <= 0).all() and (values >= 0).all()
    for found in (values, linalg.svdvals(a.to(device))):
        assert_same_values(found, linalg.svdvals(wide(a)))


@each_setting
def test_qr(device, dtype, size):
    for shape in ((size + 6, size), (size, size + 3)):
        check_qr(matrices.general(*shape, dtype), device)


@each_setting
def test_reflectors_are_lapacks(device, dtype, size):
    a, other = torch.randn(2, size + 6, size, dtype=dtype), torch.randn(2, size + 6, 3, dtype=dtype)
    packed, tau = torch.geqrf(a.to(device))
    q = linalg.householder_product(packed.cpu(), tau.cpu())
    assert_product(a, q, packed.cpu()[:, :size].triu())
    assert_product(q, linalg.householder_product(packed, tau))
    assert packed.cpu().diagonal(0, 1, 2).real.sign().equal(torch.geqrf(a)[0].diagonal(0, 1, 2).real.sign())
    for left, adjoint in ((True, False), (True, True), (False, False), (False, True)):
        c = other if left else other.mT
        expected = torch.ormqr(wide(packed), wide(tau), wide(c), left, adjoint).to(dtype)
        assert_product(expected, torch.ormqr(packed, tau, c.to(device), left, adjoint))


@each_setting
def test_cholesky(device, dtype, size):
    check_cholesky(matrices.hermitian(size, dtype, positive=True), device)


@each_setting
def test_lu(device, dtype, size):
    for shape in ((size + 6, size), (size, size + 3)):
        check_lu(matrices.general(*shape, dtype), device)


@each_setting
def test_solutions(device, dtype, size):
    a, b = matrices.general(size, size, dtype)[:3], torch.randn(3, size, 70, dtype=dtype)
    a[1] += torch.eye(size) * 100 * torch.finfo(dtype).eps
    ours, sides = a.to(device), b.to(device)
    assert_solves(a, linalg.solve(ours, sides), b)
    assert_solves(a.mT, linalg.solve(ours, sides.mT, left=False).mT, b)
    assert_solves(a.mH, linalg.lu_solve(*linalg.lu_factor(ours), sides, adjoint=True), b)
    assert_solves(a, linalg.inv(ours), torch.eye(size))
    triangle = linalg.qr(a)[1]
    assert_solves(triangle, linalg.solve_triangular(triangle.to(device), sides, upper=True), b)
    assert_solves(triangle.mH, linalg.solve_triangular(triangle.to(device).mH, sides, upper=False), b)


@each_setting
def test_eigh(device, dtype, size):
    check_eigh(matrices.hermitian(size, dtype), device)


@each_setting
def test_svd(device, dtype, size):
    check_svd(matrices.general(size, size, dtype), device)
    check_svd(matrices.general(size, size + 3, dtype), device, full=True)


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=slow)])
def test_eigenvalues_that_nearly_agree(device):
    """Wilkinson's matrices, glued together; a Laplacian; and a diagonal with repeats."""
    size, places = 63, torch.arange(63.0)
    diagonals = [(places % 21 - 10).abs(), (places % 21 - 10).abs(), torch.full([size], 2.0), places // 5]
    glue = [torch.where(places[1:] % 21 == 0, strength, 1.0) for strength in (1e-4, 1e-7)]
    couplings = torch.stack([*glue, -torch.ones(size - 1), torch.zeros(size - 1)]).diag_embed(1)
    a = torch.stack(diagonals).diag_embed() + couplings + couplings.mT
    check_eigh(a, device)
    check_svd(a, device)


@slow
@pytest.mark.parametrize(("device", "dtype"), [(NATIVE, torch.float32), (NATIVE, torch.complex128)], ids=str)
def test_tall_matrices_in_pieces(device, dtype):
    check_qr(matrices.general(4500, 13, dtype), device)
    a = torch.randn(2, 9001, 70, dtype=dtype)
    for function in (linalg.qr, torch.geqrf, lambda a: linalg.qr(a, "r")[1]):
        torch.testing.assert_close(function(a.to(device)), function(a), check_device=False, atol=1e-4, rtol=1e-5)


@slow
def test_sweeps_shared_among_cores():
    a = torch.randn(730, 730)
    check_eigh(a + a.T, NATIVE)
    check_svd(a, NATIVE)


@slow
@pytest.mark.exhaustive
def test_several_blocks_beside_matrix_units():
    """Compensated products may store a block twice, which no update in place may let them."""
    a = torch.randn(300, 280) * torch.logspace(-12, 12, 300)[:, None]
    check_qr(a, HOPPER)
    check_lu(a, HOPPER)


@slow
def test_complex_elements_on_a_gpu():
    a = matrices.general(40, 37, torch.complex128)
    check_qr(a, AMPERE)
    check_lu(a, AMPERE)


@slow
@pytest.mark.exhaustive
def test_complex_hermitian_matrices_on_a_gpu():
    check_cholesky(matrices.hermitian(70, torch.complex128, positive=True), AMPERE)
    check_eigh(matrices.hermitian(70, torch.complex128), AMPERE)


@slow
def test_steps_that_take_turns_within_a_launch():
    a, opened = matrices.hermitian(70, torch.float32)[0], discovery.open_device(torch.device(AMPERE).index)
    assert Sizes(opened.capabilities, float32, 1).steps_in_turn(9) > 1
    assert_same_values(linalg.eigvalsh(a.to(AMPERE)), linalg.eigvalsh(wide(a)))


@slow
def test_several_blocks_of_tiles():
    root = torch.randn(2, 331, 331)
    check_cholesky(root @ root.mT + torch.eye(331), MINIMAL)


@slow
def test_a_gpu_chooses_lapacks_pivots_among_equals():
    """In the signs, each step meets ties and all arithmetic is exact. The others have columns of zeros."""
    signs = torch.ones(1, 1)
    for _ in range(7):
        signs = torch.kron(signs, torch.tensor([[1.0, 1], [1, -1]]))
    shuffled = torch.eye(128)[torch.randperm(128)]
    a = torch.stack([signs[torch.arange(128) ^ 77], shuffled, shuffled * (torch.arange(128) % 37 != 20)])
    found = linalg.lu_factor_ex(a.to(MINIMAL))
    torch.testing.assert_close(found, linalg.lu_factor_ex(a), check_device=False, rtol=0, atol=0)


@slow
def test_a_gpu_cancels_equal_rows_and_names_the_first_failure():
    twins = torch.randn(200, 12, 12)
    twins[:, 9] = twins[:, 2]
    assert linalg.lu_factor_ex(twins.to(MINIMAL)).info.tolist() == [12] * 200
    eye = torch.eye(200).repeat(3, 1, 1)
    eye[1, 166, 166] = eye[2, 166, 166] = eye[2, 5, 5] = 0
    assert linalg.cholesky_ex(eye.to(MINIMAL)).info.tolist() == [0, 167, 6]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.complex128, marks=slow)], ids=str)
def test_eig(dtype):
    size = 11
    eye, random = torch.eye(size, dtype=dtype), torch.randn(size, size, dtype=dtype)
    grading = torch.logspace(-3, 3, size)
    cycle, jordan, graded = eye.roll(1, 0), eye + eye.roll(1, 1).triu(), random * grading / grading[:, None]
    a = torch.cat([matrices.general(size, size, dtype), torch.stack([cycle, jordan, jordan.T, graded, random, eye])])
    values, vectors = (each.cpu() for each in linalg.eig(a.to(NATIVE)))
    assert_solves(a.to(values.dtype), vectors, wide(vectors) * wide(values)[..., None, :])
    torch.testing.assert_close(vectors.norm(dim=-2), torch.ones_like(values.real))
    assert values.equal(linalg.eigvals(a.to(NATIVE)).cpu())
    assert_same_values(values[-3].abs().sort()[0], linalg.eigvals(wide(graded)).abs().sort()[0])
    if not dtype.is_complex:
        assert values.imag.sort()[0].equal((-values.imag).sort()[0])


@slow
@pytest.mark.parametrize(("dtype", "hermitian"), [(torch.float32, True), *((torch.complex128, h) for h in (0, 1))])
def test_ldl(dtype, hermitian):
    half, b = torch.randn(4, 21, 21, dtype=dtype).tril(), torch.randn(4, 21, 3, dtype=dtype)
    half[0].diagonal().zero_()
    a, options = half + (half.mH if hermitian else half.mT), {"hermitian": bool(hermitian)}
    factors, pivots = linalg.ldl_factor(a.to(NATIVE), **options)
    assert pivots.cpu().equal(linalg.ldl_factor(a, **options)[1])
    assert_solves(a, linalg.ldl_solve(factors.cpu(), pivots.cpu(), b, **options), b)
    assert_solves(a, linalg.ldl_solve(factors, pivots, b.to(NATIVE), **options), b)

"""Programs that name no float64 run on a device that lacks it, though PyTorch would use it on the way."""

import math

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch import linalg
from torch.nn import functional

BOTH = pytest.mark.parametrize("device", [NATIVE, MINIMAL])


def assert_made_alike(make, device, **tolerances):
    made = make(device)
    assert made.device == torch.device(device)
    torch.testing.assert_close(made.cpu(), make("cpu"), equal_nan=True, **tolerances)


def test_the_device_lacks_float64():
    with pytest.raises(TypeError, match="has no float64"):
        torch.empty(2, dtype=torch.float64, device=MINIMAL)


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "midpoint", "nearest"])
@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantiles_take_their_ranks_exactly(function, interpolation):
    """In float32, 0.7 of 10 would round up to 7, and 0.1 of 10 down to 1."""
    x, shares = torch.randn(4, 11), torch.tensor([0, 1e-30, 0.1, 0.25, 0.35, 0.7, 0.75, 1])
    x[1, 3] = x[2] = math.nan
    actual = function(x.to(MINIMAL), shares.to(MINIMAL), 1, interpolation=interpolation)
    expected = function(x.double(), shares.double(), 1, interpolation=interpolation).float()
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)


@pytest.mark.slow
def test_quantiles_have_gradients_and_every_form():
    def quantiles(x, shares):
        out = torch.quantile(x.detach(), 0.5, 1, out=x.new_empty(0))
        return x.quantile(shares, 1, keepdim=True), x.nanquantile(0.3, keepdim=True), out

    assert_matches_cpu(quantiles, torch.randn(4, 11), torch.rand(8), device=MINIMAL)


@pytest.mark.parametrize(("shares", "options"), [(1.5, {}), (0.5, {"interpolation": "cubic"})])
def test_quantiles_refuse_what_the_cpu_refuses(shares, options):
    with pytest.raises(RuntimeError, match=r"quantile\(\) (q must be|interpolation)"):
        torch.ones(3, device=MINIMAL).quantile(shares, **options)


@pytest.mark.slow
def test_tolerances_of_singular_values():
    def inverses_and_ranks(a):
        cut, plain = a.new_full((), 0.1), a.detach()
        inverses = linalg.pinv(a), a.pinverse(), linalg.pinv(a, cut), linalg.pinv(a, atol=0.5)
        ranks = linalg.matrix_rank(a), linalg.matrix_rank(a, 0.5), linalg.matrix_rank(a, rtol=cut)
        outs = a.new_empty(0), a.new_empty(0, dtype=torch.int64)
        linalg.pinv(plain, 0.1, out=outs[0])
        linalg.matrix_rank(plain, atol=0.5, out=outs[1])
        return *inverses, *ranks, *outs, linalg.lstsq(a, plain + 1).solution

    a = linalg.qr(torch.randn(3, 3)).Q * torch.tensor([3, 1, 0.25])
    assert_matches_cpu(inverses_and_ranks, a, device=MINIMAL, rtol=1e-4, atol=1e-4)


def test_gradient_of_renorm():
    x = torch.randn(4, 5) * torch.tensor([[0], [0.1], [1], [5]])
    assert_matches_cpu(lambda x: (x.renorm(2, 0, 1), x.clone().renorm_(2, 0, 1)), x, device=MINIMAL)


def test_norms_of_an_empty_batch():
    def normalised(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True), functional.instance_norm(x)

    assert_matches_cpu(normalised, torch.randn(0, 3, 2), *torch.randn(2, 3), device=MINIMAL)


@pytest.mark.slow
def test_the_replaced_norms_can_be_compiled_and_exported():
    torch.empty(1, device=MINIMAL)
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.InstanceNorm1d(3)).eval(), torch.randn(2, 3, 4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    forms = compiled, torch.export.export(model, (x,)).module()
    for form in forms:
        torch.testing.assert_close(form(x), model(x))


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.complex64])
def test_linspace_between_tensors(device, dtype):
    start = torch.tensor(7.5 + 2j if dtype.is_complex else 7.5)
    assert_made_alike(lambda on: torch.linspace(start.to(on), -20, 9, dtype=dtype, device=on), device)


@BOTH
@pytest.mark.parametrize(
    ("start", "end", "count", "base"),
    [(-30.5, 37.25, 1001, 10), (0.125, 900, 77, 1.1), (0, -1, 64, 1e4), (30.1, 0, 1, 10), (1, 3, 5, -2), (0, 1, 0, 2)],
)
def test_logspace_is_accurate_at_every_magnitude(device, start, end, count, base):
    assert_made_alike(lambda on: torch.logspace(start, end, count, base, device=on), device, rtol=1.3e-6, atol=0)


@pytest.mark.parametrize("start", [-3.3, pytest.param(1j, marks=pytest.mark.slow)])
def test_logspace_from_a_tensor(start):
    assert_made_alike(lambda on: torch.logspace(torch.tensor(start, device=on), 1, 9, device=on), MINIMAL)


@pytest.mark.parametrize(("length", "periodic"), [(1, True), (33, True), (33, False)])
def test_kaiser_window(length, periodic):
    assert_made_alike(lambda on: torch.kaiser_window(length, periodic, 9.0, device=on), MINIMAL)


def test_hashes_of_every_kind_of_float():
    x = torch.tensor([0, -0.0, 1e-45, -3e-39, 1.2e-38, -1.5, 3e38, math.inf, -math.inf, math.nan])[:, None]
    assert torch.hash_tensor(x.to(MINIMAL), 1).cpu().tolist() == torch.hash_tensor(x, 1).tolist()


@pytest.mark.parametrize("function", [torch.tril_indices, torch.triu_indices])
@pytest.mark.parametrize("offset", [-9, -2, 1])
def test_indices_of_triangles(function, offset):
    assert_made_alike(lambda on: function(7, 5, offset, device=on), MINIMAL)


@pytest.mark.slow
def test_compiled_programs_make_no_float64_either():
    def program(x):
        return x.quantile(0.3, 1), x.renorm(2, 0, 1), x.pinverse(), torch.logspace(0, 2, 5, device=x.device)

    x = torch.eye(3) + torch.randn(3, 3) / 4
    torch.testing.assert_close(results(torch.compile(program), [x], MINIMAL), results(program, [x], "cpu"))

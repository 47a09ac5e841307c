"""`torch.fft` against NumPy in double precision, and long convolutions against direct sums."""

from unittest import mock

import numpy as np
import pytest
import torch
from oclgrind import needs_oclgrind, run_under_oclgrind
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch.nn import functional

from anygpu.backend.operators.matmul import spectral_convolution
from anygpu.compiler.graph import Graph
from anygpu.families.fourier.build import transform
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32, float64

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def case(device, name, shape, marks=(), **options):
    return pytest.param(device, name, shape, options, marks=marks, id=f"{device}-{name}-{shape}-{options}")


@pytest.mark.parametrize(
    ("device", "name", "shape", "options"),
    [
        case(NATIVE, "fft", (33, 1024)),
        case(NATIVE, "ifft", (33, 1000)),
        case(NATIVE, "rfft", (33, 1024)),
        case(NATIVE, "irfft", (33, 513)),
        case(MINIMAL, "fft", (33, 256)),
        case(NATIVE, "fft", (9, 1009), slow),
        case(NATIVE, "fft", (1, 1 << 20), slow),
        case(NATIVE, "rfft", (9, 375), slow),
        case(NATIVE, "rfft2", (3, 48, 60), slow, norm="ortho"),
        case(NATIVE, "ifft2", (53, 67), slow),
        case(MINIMAL, "ifft", (33, 61), slow),
        case(MINIMAL, "irfft", (33, 181), slow),
        case(MINIMAL, "fft", (2, 1 << 16), slow),
        case(NATIVE, "fft", (40, 7 * 11 * 13), exhaustive),
        case(NATIVE, "hfft", (9, 100), exhaustive, n=301),
        case(NATIVE, "ifftn", (12, 17, 20), exhaustive, norm="forward"),
        case(MINIMAL, "fft", (9, 1009), exhaustive),
        case(MINIMAL, "fft2", (73, 97), exhaustive),
        case(NATIVE, "ifft", (2, 10007), exhaustive),
        case(MINIMAL, "rfft2", (3, 48, 60), exhaustive),
    ],
)
def test_the_error_is_within_twice_the_cpus(device, name, shape, options):
    x = torch.randn(shape, dtype=torch.float32 if name.startswith("rfft") else torch.complex64)
    exact = getattr(np.fft, name)(x.numpy().astype(np.complex128 if x.is_complex() else np.float64), **options)
    ours, theirs = (getattr(torch.fft, name)(x.to(each), **options) for each in (device, "cpu"))
    assert (ours.dtype, ours.shape, ours.stride()) == (theirs.dtype, theirs.shape, theirs.stride())
    assert np.linalg.norm(ours.cpu().numpy() - exact) <= 2 * np.linalg.norm(theirs.numpy() - exact)


@pytest.mark.parametrize(
    ("stack_kib", "vector_bytes", "dtype"),
    [(384, 16, float32), (384, 32, float32), (384, 64, float64), (1536, 16, float64)],
)
def test_the_hungriest_kernel_fits_in_a_cpus_stack(stack_kib, vector_bytes, dtype):
    """Windows and macOS have the small stacks. Printing a kernel raises if its arrays exceed one."""
    limits = {"vector_bytes": vector_bytes, "private_bytes": stack_kib << 10}
    graph = Graph(Capabilities(compute_units=2, parallel_groups=False, float64=True, **limits))
    assert transform(
        graph.empty((5, 1024), dtype), graph.empty((5, 513, 2), dtype), 1, "from real", forward=True, scale=1
    )
    (step,) = graph.steps
    assert "fourier_in_parts" in step.call.source(graph.capabilities)


@slow
def test_gradients_in_double_precision():
    def filtered(x, gain):
        return torch.fft.irfft(torch.fft.rfft(x[:, ::2]) * gain)

    assert_matches_cpu(filtered, torch.randn(5, 120).double(), torch.randn(31).double())


def test_bad_arguments_raise_as_on_the_cpu():
    x = torch.ones(4, 6, device=NATIVE)
    with pytest.raises(RuntimeError, match="Invalid number of data points"):
        torch.fft.fft(x, n=0)
    with pytest.raises(RuntimeError, match="dims must be unique"):
        torch.fft.fftn(x, dim=(0, 0))


@slow
@needs_oclgrind
def test_no_races_and_no_stray_accesses():
    source = """
check(torch.fft.fft, torch.randn(3, 120, dtype=torch.complex64))
check(torch.fft.fft, torch.randn(3, 53, dtype=torch.complex64))
check(lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), torch.randn(20, 72))
"""
    assert run_under_oclgrind(source, "minimal") == []


@pytest.fixture
def transforms():
    with mock.patch.object(spectral_convolution, "_correlation", wraps=spectral_convolution._correlation) as spy:
        yield spy


def assert_within_the_bound_of_a_direct_sum(convolve, x, weight, device):
    actual = results(convolve, (x, weight), device, gradients=False)[0].double()
    exact, magnitudes = (convolve(*pair) for pair in ((x.double(), weight.double()), (x.abs(), weight.abs())))
    finite = exact.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert ((actual - exact).abs() <= 32 * 2**-24 * magnitudes)[finite].all()


@slow
@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=exhaustive)])
def test_a_long_convolution_keeps_each_results_own_error_bound(transforms, device):
    """A bare FFT would spread the rounding of a spike, or a NaN, over its whole block."""
    plain, weight = torch.randn(2, 2, 40_000), torch.randn(2, 1, 1000)
    spiked, silent, broken = plain.clone(), plain.clone(), plain.clone()
    spiked[..., 20_000], silent[..., 5000:9000], broken[0, 1, 777] = 1e9, 0, torch.nan
    for x in (plain, spiked, silent, broken, plain * 1e-30):
        assert_within_the_bound_of_a_direct_sum(lambda x, w: functional.conv1d(x, w, groups=2), x, weight, device)
    assert transforms.called


@pytest.mark.parametrize(
    ("convolve", "shapes"),
    [
        pytest.param(lambda x, w: functional.conv1d(x, w, padding=150), ((4, 6, 6000), (6, 6, 1000)), marks=slow),
        pytest.param(
            lambda x, w: functional.conv2d(x, w, padding=(15, 3), groups=4),
            ((2, 4, 140, 120), (4, 1, 31, 29)),
            marks=exhaustive,
        ),
    ],
)
def test_a_long_convolutions_gradients(transforms, convolve, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    exact = results(convolve, inputs, "cpu", dtype=torch.float64)
    for ours, theirs in zip(results(convolve, inputs, NATIVE), exact, strict=True):
        assert (ours - theirs).norm() < 1e-6 * theirs.norm()
    assert transforms.call_count == 3

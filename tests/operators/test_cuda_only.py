"""What PyTorch has for CUDA and not for the CPU. Libraries take any other device for CUDA, and so ask for these."""

import fnmatch
import warnings

import pytest
import torch
from support import NATIVE, assert_matches_cpu
from torch import bfloat16, complex32, float16, float32
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from .samples import copied, spread, tensors_of, transformed

aten = torch.ops.aten
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

#: The operators that the device does not serve, by the reason.
LEFT_OUT = {
    "it names a vendor's library, and callers ask for that first": "*cudnn* *miopen* _cslt_* _triton_*",
    "its operands are packed for NVIDIA's sparse matrix units": "*_sparse_semi_structured*",
    "its weights are packed for CUTLASS": "_mixed_dtypes_linear",
    "it serves the float8 units of Hopper and later, and callers ask for such a chip first": (
        "_quantize_tensor* _scaled_addmm* _scaled_grouped_mm* *flash_attention*.quantized"
    ),
    "it exposes CUDA's random stream to PyTorch's own tests": "_fill_mem_eff_dropout_mask_",
}


def test_every_operator_for_cuda_alone_is_served_or_has_a_reason():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    for_cuda = [name for name in names if has_kernel(name, "CUDA") and not has_kernel(name, "CPU")]
    if not for_cuda:
        pytest.skip("this build of PyTorch has no kernels for CUDA")
    serving = "PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
    missing = {name.removeprefix("aten::") for name in for_cuda if not any(has_kernel(name, key) for key in serving)}
    excused = {name for pattern in " ".join(LEFT_OUT.values()).split() for name in fnmatch.filter(missing, pattern)}
    assert missing == excused


def in_a_dtype_of_the_cpu(leaf):
    dtype = getattr(leaf, "dtype", leaf)
    if not isinstance(dtype, torch.dtype) or dtype not in (float16, bfloat16, complex32):
        return leaf
    wide = torch.complex64 if dtype.is_complex else float32
    return leaf.to(wide) if torch.is_tensor(leaf) else wide


def dense_results(op, sample, device):
    sample = copied(sample, device)
    leaves = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    return [leaf.cpu().to_dense().to(torch.complex128) for leaf in leaves]


def expected_results(op, sample):
    """The CPU's, in a wider dtype."""
    wide = transformed(sample, in_a_dtype_of_the_cpu)
    if not (sample.input.is_floating_point() or sample.input.is_complex()):
        wide.input = wide.input.double()
    elif op.name in ("nansum", "nanmean"):
        # The CPU has these for real numbers alone.
        wide.kwargs = {name: value for name, value in wide.kwargs.items() if name != "dtype"}
        x, sums = wide.input, lambda x: x.nansum(*wide.args, **wide.kwargs)
        total = torch.complex(*(sums(part.masked_fill(x.isnan(), 0)) for part in (x.real, x.imag)))
        return [(total / sums((~x.isnan()).float()) if op.name == "nanmean" else total).to(torch.complex128)]
    found = dense_results(op, wide, "cpu")
    # Powers overflow complex32.
    return [each.to(complex32).to(each.dtype) for each in found] if sample.input.dtype == complex32 else found


@pytest.mark.exhaustive
@pytest.mark.parametrize("of_complex_halves", [False, True])
def test_every_dtype_for_cuda_alone_gives_the_values_of_a_wider_one(of_complex_halves):
    from torch.testing._internal.common_methods_invocations import op_db

    failures, judged = [], 0
    # The CPU has no such operator in any dtype, so other tests judge these.
    for op in (op for op in op_db if op.supported_dtypes("cpu")):
        for dtype in set(op.supported_dtypes("cuda")) - set(op.supported_dtypes("cpu")):
            # float8 has tests of its own.
            if (dtype == complex32) != of_complex_halves or (dtype.is_floating_point and dtype.itemsize == 1):
                continue
            with warnings.catch_warnings(action="ignore"):
                samples = [each for each in op.sample_inputs("cpu", dtype) if not each.kwargs.get("training")]
                samples = [each for each in samples if all(tensor.numel() for tensor in tensors_of(each))]
                for sample in (samples[number] for number in spread(len(samples), 1)):
                    try:
                        for ours, theirs in zip(
                            dense_results(op, sample, NATIVE), expected_results(op, sample), strict=True
                        ):
                            rounding = torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0
                            tolerance = max(2 * rounding, 1e-5)
                            size = theirs.abs().nan_to_num(0, 0).max().item()
                            torch.testing.assert_close(
                                ours, theirs, rtol=tolerance, atol=tolerance * size, equal_nan=True
                            )
                        judged += 1
                    except Exception as error:
                        failures.append(f"{op.full_name} {dtype}: {str(error)[:200]}")
    assert not failures, "\n".join(failures)
    assert judged > 30


@pytest.mark.parametrize(
    ("dtype", "start", "arguments"),
    [
        (torch.int32, 0, (8, 0, 7)),
        pytest.param(torch.uint8, 0, (5,), marks=pytest.mark.exhaustive),
        pytest.param(torch.int64, 2**40, (3, 2**40 + 2, 2**40 + 9), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_histc_counts_integers(dtype, start, arguments):
    x = (start + torch.randint(10, (200,))).to(dtype)
    assert x.to(NATIVE).histc(*arguments).cpu().equal(x.double().histc(*arguments).to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mm", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("bmm", "addmm", "baddbmm"))]
)
def test_a_product_of_halves_can_keep_its_float32_sums(name):
    batch, function = (3,) * name.startswith("b"), getattr(torch, name)
    operands = [torch.randn(*batch, *shape).bfloat16() for shape in ((20, 40), (40, 24))]
    addends, factors = ([torch.randn(24)], {"beta": 2, "alpha": 3}) if "add" in name else ([], {})
    result = function(*(each.to(NATIVE) for each in (*addends, *operands)), out_dtype=float32, **factors)
    torch.testing.assert_close(result.cpu(), function(*addends, *(each.float() for each in operands), **factors))


def test_a_wrong_call_and_a_missing_operator_are_explained_without_the_cpu():
    x = torch.ones(4, 4).to(NATIVE)
    with pytest.raises(RuntimeError, match="out_dtype must be that of the operands"):
        torch.mm(x, x, out_dtype=float16)
    with pytest.raises(NotImplementedError, match="anygpu cannot run aten::_cslt_compress"):
        aten._cslt_compress(x)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dims", [2, 3])
def test_depthwise_convolutions_by_their_own_names(dims):
    def convolve(x, weight, bias):
        if x.is_cpu:
            return getattr(functional, f"conv{dims}d")(x, weight, bias, 2, 1, 1, groups=3)
        op = aten._conv_depthwise2d if dims == 2 else aten.conv_depthwise3d
        return op(x, weight, [3] * dims, bias, [2] * dims, [1] * dims, [1] * dims)

    inputs = torch.randn(2, 3, *[7] * dims), torch.randn(6, 1, *[3] * dims), torch.randn(6)
    assert_matches_cpu(convolve, *inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_parts_of_dropout_and_of_norms():
    x = torch.randn(4, 3, 500)
    on_device = x.to(NATIVE)
    dropped, kept = aten._fused_dropout(on_device, 0.8)
    assert abs(kept.cpu().float().mean() - 0.8) < 0.03
    for result in (dropped, aten._masked_scale(on_device, kept, 1.25)):
        torch.testing.assert_close(result.cpu(), x * kept.cpu() * 1.25)
    halves = [torch.batch_norm_stats(half, 1e-5) for half in on_device.chunk(2)]
    running = torch.zeros(3).to(NATIVE), torch.ones(3).to(NATIVE)
    found = torch.batch_norm_gather_stats(
        on_device, *map(torch.stack, zip(*halves, strict=True)), *running, 1.0, 1e-5, 1000
    )
    mean, variance = x.mean((0, 2)), x.var((0, 2), correction=0)
    expected = mean, (variance + 1e-5).rsqrt(), mean, x.var((0, 2))
    torch.testing.assert_close((*found, *running), expected, check_device=False)
    assert_matches_cpu(lambda x, weight: aten._fused_rms_norm(x, [500], weight, 1e-5)[0], x, torch.randn(500))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_filter_in_half_precision_and_its_gradient():
    def filtered(x, mask):
        spectrum = torch.fft.fftshift(torch.fft.fftn(x, dim=(-2, -1)))
        assert spectrum.dtype == x.dtype.to_complex()
        spectrum *= mask
        return torch.fft.ifftn(torch.fft.ifftshift(spectrum), dim=(-2, -1)).real

    inputs = torch.randn(2, 8, 8), torch.rand(8, 8)
    assert_matches_cpu(
        lambda *both: filtered(*(each if each.is_cpu else each.half() for each in both)).float(),
        *inputs,
        rtol=0.01,
        atol=0.01,
    )

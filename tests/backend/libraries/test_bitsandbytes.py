"""bitsandbytes on the device, against its own results on the CPU."""

import copy
import io

import pytest
import torch
from support import MINIMAL, NATIVE
from torch.autograd import forward_ad

pytestmark = pytest.mark.slow
rare = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def bnb():
    return pytest.importorskip("bitsandbytes")


def assert_near(actual, expected, share):
    """Within a share of the largest magnitude."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=share * expected.abs().max().item())


def output_and_gradient(layer, x, device):
    x = x.to(device, copy=True).requires_grad_()
    y = layer(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return y.detach(), x.grad


@pytest.mark.parametrize(
    ("kind", "shape", "size", "dtype", "storage", "device"),
    [
        ("nf4", (24, 128), 64, torch.bfloat16, torch.uint8, NATIVE),
        ("fp4", (6, 38), 32, torch.float32, torch.bfloat16, MINIMAL),
        pytest.param("nf4", (4, 6), 4096, torch.float16, torch.float32, NATIVE, marks=rare),
        pytest.param("fp4", (16, 256), 128, torch.float16, torch.uint8, NATIVE, marks=rare),
    ],
)
def test_four_bit_codes_are_the_librarys(bnb, kind, shape, size, dtype, storage, device):
    weights = torch.randn(shape).to(dtype)
    weights.view(-1)[:size] *= weights.numel() <= size
    (packed, state), (expected, its_state) = (
        bnb.functional.quantize_4bit(weights.to(each), blocksize=size, quant_type=kind, quant_storage=storage)
        for each in (device, "cpu")
    )
    assert packed.shape == expected.shape and torch.equal(packed.cpu().view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(state.absmax.cpu(), its_state.absmax)
    expanded = bnb.functional.dequantize_4bit(packed, state, out=torch.empty_like(weights, device=device))
    table = bnb.functional.get_4bit_type(kind, "cpu")
    codes = torch.stack([expected.view(torch.uint8) >> 4, expected.view(torch.uint8) & 15], -1).flatten().long()
    exact = table[codes[: weights.numel()]] * its_state.absmax.repeat_interleave(size)[: weights.numel()]
    assert torch.equal(expanded.cpu(), exact.to(dtype).view(shape))
    assert_near(expanded, bnb.functional.dequantize_4bit(expected, its_state), 1e-2)


@pytest.mark.parametrize("size", [256, pytest.param(100, marks=rare)])
def test_eight_bit_codes_are_the_nearest(bnb, size):
    x = torch.randn(3, 300) * torch.logspace(-6, 0, 300)
    codes, state = bnb.functional.quantize_blockwise(x.to(NATIVE), blocksize=size)
    expected, its_state = bnb.functional.quantize_blockwise(x, blocksize=size)
    assert torch.equal(state.absmax.cpu(), its_state.absmax)
    scaled = x.flatten() / its_state.absmax.repeat_interleave(size)[: x.numel()]
    assert torch.equal(codes.cpu().flatten().long(), (scaled[:, None] - its_state.code).abs().argmin(1))
    values = bnb.functional.dequantize_blockwise(expected.to(NATIVE), state)
    assert torch.equal(values.cpu(), bnb.functional.dequantize_blockwise(expected, its_state))


@pytest.mark.parametrize(
    ("kind", "is_double", "rows", "depth", "dtype", "device"),
    [
        ("nf4", True, 9, 128, torch.bfloat16, NATIVE),
        ("fp4", False, 1, 72, torch.float32, MINIMAL),
        pytest.param("nf4", True, 1, 1024, torch.float16, MINIMAL, marks=rare),
        pytest.param("nf4", False, 40, 192, torch.float32, MINIMAL, marks=rare),
        pytest.param("fp4", True, 1, 576, torch.float32, NATIVE, marks=rare),
    ],
)
def test_a_four_bit_layer_and_its_gradient(bnb, kind, is_double, rows, depth, dtype, device):
    layer = bnb.nn.Linear4bit(depth, 40, compute_dtype=dtype, compress_statistics=is_double, quant_type=kind)
    layer = layer.requires_grad_(False).to(device)
    x = torch.randn(1, rows, depth).to(dtype)
    found = output_and_gradient(layer, x, device)
    for actual, expected in zip(found, output_and_gradient(copy.deepcopy(layer).to("cpu"), x, "cpu"), strict=True):
        assert_near(actual, expected, 1e-5 if dtype == torch.float32 else 1e-2)


@rare
def test_a_four_bit_layer_passes_tangents_on(bnb):
    layer = bnb.nn.Linear4bit(128, 48, compute_dtype=torch.float32, quant_type="nf4").requires_grad_(False).to(NATIVE)
    x, tangent = torch.randn(2, 1, 128)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x.to(NATIVE), tangent.to(NATIVE))))
    layer.cpu()
    assert_near(found.primal, layer(x), 1e-5)
    assert_near(found.tangent, layer(tangent) - layer.bias, 1e-5)


@rare
def test_a_four_bit_layer_compiles_whole(bnb):
    layer = bnb.nn.Linear4bit(128, 40, compute_dtype=torch.float32, quant_type="nf4").requires_grad_(False).to(NATIVE)
    x = torch.randn(9, 128)
    compiled = torch.compile(lambda x: layer(x).relu(), fullgraph=True)
    torch.testing.assert_close(
        *(output_and_gradient(each, x, NATIVE) for each in (compiled, lambda x: layer(x).relu()))
    )


@pytest.mark.parametrize("rows", [1, pytest.param(24, marks=rare)])
def test_neither_pass_expands_a_large_layer(bnb, rows):
    layer = bnb.nn.Linear4bit(1024, 1024, bias=False, compute_dtype=torch.bfloat16, quant_type="nf4").to(NATIVE)
    x = torch.randn(rows, 1024).bfloat16()
    torch.anygpu.reset_peak_memory_stats(NATIVE)
    before = torch.anygpu.memory_allocated(NATIVE)
    found = output_and_gradient(layer, x, NATIVE)
    # Nor once a loop recurs, and its operators are fused.
    moved = x.to(NATIVE)
    for _ in range(7):
        assert torch.equal(layer(moved.clone()).clone().cpu(), found[0].cpu())
    assert torch.anygpu.max_memory_allocated(NATIVE) - before < 1024 * 1024
    for actual, expected in zip(found, output_and_gradient(layer.cpu(), x, "cpu"), strict=True):
        assert_near(actual, expected, 1e-2)


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=rare)])
def test_llm_int8_sets_outliers_apart(bnb, device):
    layer = bnb.nn.Linear8bitLt(64, 24, has_fp16_weights=False, threshold=6.0).requires_grad_(False).eval()
    x = torch.randn(2, 5, 64).half()
    x[0, 1, 7], x[1, 3, 40], x[1, 0] = 60, -9, 0
    ours, theirs = copy.deepcopy(layer).to(device), layer.to("cpu")
    assert torch.equal(ours.weight.data.cpu(), theirs.weight.data)
    for actual, expected in zip(
        output_and_gradient(ours, x, device), output_and_gradient(theirs, x, "cpu"), strict=True
    ):
        assert_near(actual, expected, 2e-3)
    assert ours.state.idx.tolist() == [7, 40]


@rare
def test_int8_by_rows_and_by_columns(bnb):
    """The library has this operator only for CUDA."""
    x = torch.randn(16, 64).half()
    by_rows, by_columns, of_rows, of_columns, outliers = bnb.functional.int8_double_quant(x.to(NATIVE), threshold=2.5)
    expected = bnb.functional.int8_vectorwise_quant(x, 2.5)
    torch.testing.assert_close((by_rows, of_rows, outliers), expected, check_device=False)
    integers, largest, _ = bnb.functional.int8_vectorwise_quant(x.where(x.abs() < 2.5, 0).T.contiguous())
    torch.testing.assert_close((by_columns.T, of_columns), (integers, largest), check_device=False)


def trained(bnb, name, options, device, shape, steps=3):
    generator = torch.Generator().manual_seed(0)
    p = torch.randn(shape, generator=generator).to(device).requires_grad_()
    start, optimizer = p.detach().clone(), getattr(bnb.optim, name)([p], lr=0.01, weight_decay=0.1, **options)
    for _ in range(steps):
        p.grad = torch.randn(shape, generator=generator).to(device)
        optimizer.step()
    return p.detach() - start, optimizer


MOMENTUM = {"momentum": 0.9}
OTHERS = {"SGD": MOMENTUM, "Lion": {}, "RMSprop": {}, "Adagrad": {}, "AdEMAMix": {}, "LAMB": {}, "LARS": MOMENTUM}


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW8bit", {}), ("AdamW32bit", {})]
    + [pytest.param(f"{name}{bits}bit", options, marks=rare) for name, options in OTHERS.items() for bits in (8, 32)],
)
def test_optimizers_move_as_on_the_cpu(bnb, name, options):
    actual, expected = (trained(bnb, name, options, device, (9, 500))[0].cpu() for device in (NATIVE, "cpu"))
    if "32" in name:
        assert_near(actual, expected, 1e-4)
    else:
        # The library's CPU kernel finds codes through a coarse table, and misses the nearest for a few moments.
        assert (actual - expected).abs().mean() < 5e-3 * expected.abs().mean()


@pytest.mark.filterwarnings("error:Paged")
@pytest.mark.parametrize("name", ["AdamW8bit", pytest.param("AdEMAMix32bit", marks=rare)])
def test_paged_moments_stay_on_the_host_and_are_saved(bnb, name):
    (moved, paged), (expected, plain) = (trained(bnb, each, {}, NATIVE, (200, 500)) for each in (f"Paged{name}", name))
    assert torch.equal(moved, expected)
    (state,), (plain_state,) = paged.state.values(), plain.state.values()
    assert state["state1"].is_cpu and state["state2"].is_cpu
    torch.save(paged.state_dict(), file := io.BytesIO())
    paged.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    (state,) = paged.state.values()
    assert torch.equal(state["state2"].cpu(), plain_state["state2"].cpu())


def test_a_new_rate_or_step_needs_no_new_program(bnb, nothing_fused):
    _, optimizer = trained(bnb, "AdamW8bit", {}, NATIVE, (9, 500), steps=1)
    before = torch.anygpu.kernel_stats()
    optimizer.param_groups[0]["lr"] = 0.003
    optimizer.step()
    after = torch.anygpu.kernel_stats()
    assert [name for name in after if after[name] != before[name]] == ["launched"]


def test_what_is_not_served_is_named(bnb):
    x = torch.randn(4, 64, device=NATIVE)
    with pytest.raises(ValueError, match="blocksize 48"):
        bnb.functional.quantize_4bit(x, blocksize=48)
    with pytest.raises(NotImplementedError, match="nf3"):
        torch.ops.bitsandbytes.quantize_4bit(x, 64, "nf3", torch.uint8)
    with pytest.raises(NotImplementedError, match="'adabelief'"):
        bnb.functional.optimizer_update_32bit("adabelief", x, x.clone(), x.clone(), 0.9, 1e-8, 1, 0.1)

"""float8, its products, and fake quantisation."""

import copy
import io

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu

rare = pytest.mark.exhaustive
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = [E4M3, *(pytest.param(each, marks=pytest.mark.slow) for each in (E5M2, torch.float8_e4m3fnuz))]
FORMATS += [pytest.param(each, marks=rare) for each in (torch.float8_e5m2fnuz, torch.float8_e8m0fnu)]
DEVICES = [NATIVE, pytest.param(MINIMAL, marks=rare)]


def bits(x):
    return x.cpu().view(torch.uint8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FORMATS)
def test_float8_casts_have_the_cpus_bits(dtype, device):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    torch.testing.assert_close(codes.to(device).float().cpu(), codes.float(), rtol=0, atol=0, equal_nan=True)
    # Every bfloat16 takes in each tie, and its neighbours in float32 lie to either side.
    words = (torch.arange(1 << 16, dtype=torch.int32) << 16)[:, None] + torch.tensor([-1, 0, 1], dtype=torch.int32)
    x = words.view(torch.float32)
    assert torch.equal(bits(x.to(device).to(dtype)), bits(x.to(dtype)))


MOVES = {
    "transposed": lambda x: x.T.contiguous(),
    "cat": lambda x: torch.cat([x, x[1::2]]),
    "rows": lambda x: x[torch.tensor([3, 0])],
    "filled": lambda x: x.clone().fill_(0.3),
    "where": lambda x: torch.where(torch.arange(16, device=x.device) > 4, x[:7], x[8:15]),
    "from integers": lambda x: torch.arange(-20, 20, device=x.device).to(x.dtype),
    "from half": lambda x: (x[:7].half() * 1.3).to(x.dtype),
    "to the other": lambda x: x[:7].to(E4M3),
    "repeated": lambda x: x[:7].repeat(2, 1),
    "zeros": lambda x: torch.zeros_like(x),
    "product": lambda x: x[2:5] * x[3],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name if at < 2 else pytest.param(name, marks=rare) for at, name in enumerate(MOVES)])
def test_float8_is_moved_as_on_the_cpu(name, device):
    x = torch.arange(256, dtype=torch.uint8).view(16, 16).view(E5M2)
    assert torch.equal(bits(MOVES[name](x.to(device))), bits(MOVES[name](x)))


def test_float8_is_saved_and_has_no_more_arithmetic_than_on_the_cpu():
    x = torch.randn(4, 5).to(E4M3)
    torch.save(x.to(NATIVE), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.device == torch.device(NATIVE) and torch.equal(bits(loaded), bits(x))
    with pytest.raises(NotImplementedError, match="Float8_e4m3fn"):
        loaded.cumsum(0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("by_rows", "dtype"), [(True, torch.float32), pytest.param(False, E4M3, marks=rare)])
def test_scaled_products(by_rows, dtype, device):
    a, b = torch.randn(16, 32).to(E4M3), torch.randn(48, 32).to(E4M3).T
    scales = (torch.rand(16, 1), torch.rand(1, 48)) if by_rows else (torch.tensor(0.5), torch.tensor(0.25))
    given = a, b, *scales, torch.randn(48), None if by_rows else torch.tensor(2.0)
    moved = [each if each is None else each.to(device) for each in given]
    found = torch._scaled_mm(*moved, out_dtype=dtype)
    torch.testing.assert_close(found.cpu().float(), torch._scaled_mm(*given, out_dtype=dtype).float())
    if by_rows:
        recipe = torch.nn.functional.ScalingType.RowWise
        other = torch.nn.functional.scaled_mm(
            *moved[:3], recipe, moved[3], recipe, bias=moved[4], output_dtype=torch.float32
        )
        assert torch.equal(other, found)


def zeros_for(x, *values):
    return torch.tensor(values, dtype=torch.int32, device=x.device)


FAKES = {
    "numbers": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
    "channels": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(
        x, scale.detach(), zeros_for(x, 1, -3, 0), 1, -8, 7
    ),
    "tensors": lambda x, scale, zero: torch.fake_quantize_per_tensor_affine(
        x, scale[:1].detach(), zeros_for(x, 3), 0, 15
    ),
    "float zeros": lambda x, scale, zero: torch.fake_quantize_per_channel_affine(
        x, scale.detach(), zero.detach(), 1, -8, 7
    ),
    "learned": lambda x, scale, zero: torch._fake_quantize_learnable_per_tensor_affine(
        x, scale[:1], zero[:1], -8, 7, 0.5
    ),
    "learned channels": lambda x, scale, zero: torch._fake_quantize_learnable_per_channel_affine(
        x, scale, zero, 1, -8, 7, 0.5
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name if at < 2 else pytest.param(name, marks=rare) for at, name in enumerate(FAKES)])
def test_fake_quantisation_and_its_gradients(name, device):
    x = (torch.randn(4, 3, 20) * 16).round() / 8
    assert_matches_cpu(FAKES[name], x, torch.tensor([0.25, 0.1, 0.5]), torch.tensor([-2.7, 0.5, 3.0]), device=device)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "scheme",
    [
        "per_channel_symmetric",
        *(
            pytest.param(each, marks=rare)
            for each in ("per_tensor_affine", "per_tensor_symmetric", "per_channel_affine")
        ),
    ],
)
def test_the_fused_observer_follows_the_cpus(scheme):
    from torch.ao import quantization

    options = {"qscheme": getattr(torch, scheme), "dtype": torch.qint8, "quant_min": -128, "quant_max": 127}
    if "channel" in scheme:
        options |= {"observer": quantization.MovingAveragePerChannelMinMaxObserver, "ch_axis": 0}
    theirs = quantization.FusedMovingAvgObsFakeQuantize(averaging_constant=0.25, **options)
    ours = copy.deepcopy(theirs).to(NATIVE)
    for step in range(4):
        x = torch.randn(6, 5, 7) * (1 + step)
        x[0], x[1], x[2] = 0, x[1].abs(), x[2] * 1e-4
        for each in (ours, theirs):
            each.enable_observer(step != 2)
            each.enable_fake_quant(step != 3)
        assert_matches_cpu(lambda x: (theirs if x.is_cpu else ours)(x), x)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)

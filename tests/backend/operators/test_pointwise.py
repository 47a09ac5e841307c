"""Element-wise operators against PyTorch's CPU, over every order of magnitude and every special value."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import MINIMAL, NATIVE, assert_matches_cpu
from torch.nn import functional

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 2.5, -3.0]


def floats(count=200, dtype=torch.float32):
    """Shuffled, so that special and ordinary values share vectors."""
    wide = torch.randn(count) * 10 ** torch.empty(count).uniform_(-8, 8)
    values = torch.cat([torch.tensor(SPECIAL), wide, torch.randn(count)]).to(dtype)
    return values[torch.randperm(len(values))]


def integers(dtype):
    limits = torch.iinfo(dtype)
    return torch.tensor([limits.min + 1, limits.max, 0, 1, -1, 2, -2, 3, 7, -7, 31, 64, 100]).to(dtype)


def all_pairs(values):
    order = torch.randperm(len(values) ** 2)
    return values[order // len(values)], values[order % len(values)]


def assert_values_match(function, *inputs, **options):
    assert_matches_cpu(function, *inputs, gradients=False, **options)


UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isnan lgamma log log10 log1p
    log2 neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc"""
BINARY = "add atan2 copysign div eq floor_divide fmod hypot le maximum minimum mul ne pow remainder sub"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    assert_values_match(getattr(torch, name), floats())


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name):
    assert_values_match(getattr(torch, name), *all_pairs(floats(10)))


@pytest.mark.parametrize("name", ["pow", "fmod", "tanh"])
def test_float64(name):
    inputs = all_pairs(floats(10, torch.float64))
    assert_values_match(getattr(torch, name), *inputs[: 1 + (name in BINARY.split())], rtol=1e-14, atol=1e-300)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.int64) for name in ("mul", "pow", "bitwise_xor", "bitwise_left_shift", "true_divide")),
        *((name, torch.int8) for name in ("add", "lt", "bitwise_right_shift", "floor_divide", "fmod")),
        ("sub", torch.uint8),
        ("remainder", torch.int32),
    ],
    ids=str,
)
def test_integers_are_exact(name, dtype):
    first, second = all_pairs(integers(dtype))
    if name in ("floor_divide", "fmod", "remainder"):
        second = second.where(second != 0, 5)
    assert_values_match(getattr(torch, name), first, second, rtol=0, atol=0)


def test_booleans():
    assert_values_match(lambda a, b: (a + b, a * b, a > b, ~a, a.signbit()), *all_pairs(torch.tensor([False, True])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.bool], ids=str)
@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_conversions_round_as_on_the_cpu(dtype, device):
    assert_values_match(lambda x: (x.to(dtype), x.to(dtype).float()), floats(), device=device, rtol=0, atol=0)


def test_scalars_keep_their_precision_beside_half_tensors():
    scale = torch.tensor(65536.0)
    assert_values_match(lambda x, scale: (x * scale, x * 65536.0), torch.rand(20).half() / 2, scale, rtol=0, atol=0)


def test_a_half_remainder_rounds_its_scalar_first():
    assert_values_match(lambda x: x % 0.1, torch.arange(20).bfloat16())


ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu by tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "softplus": functional.softplus,
    "logsigmoid": functional.logsigmoid,
    "clamp": lambda x: x.clamp(-0.5, 2),
}


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_and_their_gradients(activation):
    assert_matches_cpu(activation, torch.cat([3 * torch.randn(97), torch.tensor([0.0, 100.0, -100.0])]))


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
def test_broadcasting_and_promotion(device):
    def function(x, row, counts):
        return torch.where(x > row, x, row), torch.lerp(x, row, 0.75), x.addcmul(row, counts, value=2)

    inputs = torch.randn(5, 19).t(), torch.randn(5), torch.randint(9, (19, 1))
    assert_values_match(function, *inputs, device=device)


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.parametrize("part", [slice(3, 40), slice(1, 70, 3), slice(5, 5)], ids=str)
def test_updates_write_only_their_view(device, part):
    def function(x, y):
        x[part].mul_(x[part])
        torch.sub(x[part], 1, out=y[part])
        return x, y

    assert_values_match(function, torch.randn(80), torch.randn(80), device=device)


def test_an_input_that_overlaps_the_output_is_read_first():
    x = torch.randn(30, 30)
    moved = x.to(NATIVE)
    torch.testing.assert_close(moved.add_(moved[:, :1]).cpu(), x + x[:, :1])


def test_out_is_resized():
    assert_values_match(lambda x: torch.sub(x, 1, out=x.new_empty(0)), torch.randn(3, 4))


def test_factories():
    def function(x):
        options = {"device": x.device}
        ranges = (
            torch.arange(2, 30, 3, **options),
            torch.arange(0, 1, 0.1, **options),
            torch.linspace(0, 1, 7, **options),
        )
        return *ranges, torch.eye(3, **options), x.new_full((2, 3), -0.0), torch.ones_like(x).tril()

    assert_values_match(function, torch.randn(3, 4))


@st.composite
def views(draw, shape):
    """A function from a flat tensor to a view of this shape, with any order, gaps, offset and broadcast dimensions."""
    strides, step = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = step * draw(st.sampled_from([1, 1, 2, 0]))
        step = max(step, strides[dim] * shape[dim])
    return functools.partial(torch.as_strided, size=shape, stride=strides, storage_offset=draw(st.integers(0, 5)))


LAYOUT_FUNCTIONS = {
    "add": lambda a, b: a + b,
    "compare": lambda a, b: a < b,
    "sum": lambda a, b: a.sum(-1),
    "maximum": lambda a, b: a.max(0).indices if len(a) else a.clone(),
    "cumsum": lambda a, b: a.cumsum(0),
    "copy": lambda a, b: a.contiguous().copy_(b),
}
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8])


@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([7, 2, 1, 17, 33, 0]), min_size=1, max_size=3),
    dtypes=st.tuples(DTYPES, DTYPES),
    name=st.sampled_from(sorted(LAYOUT_FUNCTIONS)),
    device=st.sampled_from([NATIVE, MINIMAL]),
)
def test_any_shape_strides_and_dtypes(data, shape, dtypes, name, device):
    # Small integers, whose sums every dtype holds exactly.
    flat = [torch.randint(4, (8 * math.prod(shape) + 6,)).to(dtype) for dtype in dtypes]
    first, second = data.draw(views(shape)), data.draw(views(shape))
    actual, expected = (
        LAYOUT_FUNCTIONS[name](first(flat[0].to(each)), second(flat[1].to(each))) for each in (device, "cpu")
    )
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)
    assert actual.is_contiguous() == expected.is_contiguous()


@pytest.mark.parametrize("step", [1, 37], ids=["vectors", "single numbers"])
def test_every_float16_and_every_tie_converts_as_on_the_cpu(step):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    ties = (halves[1:].float() + halves[:-1].float()) / 2
    for x, dtype in ((halves, torch.float32), (ties, torch.float16)):
        found = x.to(NATIVE)[::step].to(dtype).cpu()
        torch.testing.assert_close(found, x[::step].to(dtype), rtol=0, atol=0, equal_nan=True)

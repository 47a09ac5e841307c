"""NaN, infinity and overflow, integers beyond float32, scalars that change, and rows with nothing left."""

import functools
import math

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .families import graded, indices

EXTREMES = [
    math.nan,
    math.inf,
    -math.inf,
    *(sign * size for size in (0, 1e-30, 17, 45, 89, 200, 1e4, 1e13, 3e38) for sign in (1, -1)),
]
_NAMES = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign sigmoid logsigmoid hardsigmoid
    hardswish hardtanh tanh tanhshrink hardshrink softshrink"""
ACTIVATIONS = {name: getattr(functional, name) for name in _NAMES.split()}
ACTIVATIONS["gelu by tanh"] = functools.partial(functional.gelu, approximate="tanh")


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(ACTIVATIONS, "gelu", "silu", "softplus", "tanh", "gelu by tanh"))
def test_activations_of_extremes(name):
    actual, expected = (results(ACTIVATIONS[name], [torch.tensor(EXTREMES)], device) for device in (NATIVE, "cpu"))
    # At NaN, the gradients of PyTorch's vector loops and scalar loops differ.
    torch.testing.assert_close((actual[0], actual[1][1:]), (expected[0], expected[1][1:]), equal_nan=True)


LOSSES = {
    "logits": lambda x: functional.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.25), reduction="none"),
    "logaddexp": lambda x: torch.logaddexp(x, x),
    "logsumexp": lambda x: torch.stack([x, x / 2]).logsumexp(0),
    "softmax": lambda x: torch.stack([x, -x], 1).softmax(1),
    "log_softmax": lambda x: torch.stack([x, torch.zeros_like(x)], 1).log_softmax(1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(LOSSES, "logits", "softmax"))
def test_exponentials_of_extremes(name):
    assert_matches_cpu(LOSSES[name], torch.tensor(EXTREMES))


BIG = (1 << 53) + 1
INTEGERS = {
    "arithmetic with scalars": lambda x: (x + BIG, (1 << 24 | 1) * x, BIG - x, x.add(x, alpha=(1 << 24) + 1), x**2),
    "division": lambda x: (x // 3, x % BIG, x.div(-7, rounding_mode="trunc"), x.fmod((1 << 24) + 1)),
    "comparison": lambda x: (x == BIG, x > BIG, x.clamp(BIG, BIG + 2), torch.where(x < BIG, x, BIG + 4)),
    "rounding": lambda x: (x.floor(), x.round(), x.abs(), x.sign(), x.relu(), x.double(), x.int()),
    "filling": lambda x: (
        torch.full_like(x, BIG),
        x.masked_fill(x > BIG, BIG),
        functional.pad(x, (1, 0), value=1 << 25),
    ),
    "ranges": lambda x: (torch.arange(BIG, BIG + 5, device=x.device), torch.arange(1, 1 << 60, BIG, device=x.device)),
    "reductions": lambda x: (x.sum(), x.prod(0), *x.max(1), x.argmin(), x.cumsum(1), x.cummax(1).values),
    "products": lambda x: (x @ x.T, x[0] @ x[1], torch.addmm(x[:, :3], x, x.T, beta=BIG)),
    "indexing": lambda x: (
        x[indices(x, 3, 5)],
        x.index_add(0, indices(x, 3, 3), x),
        x.scatter(1, indices(x, 4, 3, 1), BIG),
    ),
    "ordering": lambda x: (x.sort().values, x.topk(2).values, x.median(), x.unique(), torch.isin(x, x[0] + 1)),
    "foreach": lambda x: torch._foreach_add([x, x[0]], BIG),
    "pooling": lambda x: functional.max_pool2d(x[None], 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(INTEGERS, "arithmetic with scalars", "comparison", "filling"))
def test_integers_stay_exact(name):
    assert_matches_cpu(INTEGERS[name], BIG + torch.randperm(12).view(3, 4) - 4, rtol=0, atol=0)


WITH_A_SCALAR = {
    "add": lambda x, s: x.add(x, alpha=s) + s,
    "reflected": lambda x, s: (s - x, s / x, torch.rsub(x, 1, alpha=s)),
    "power": lambda x, s: (x.abs() ** s, abs(s) ** x),
    "fill": lambda x, s: (torch.full_like(x, s), x.masked_fill(x > 0, s), functional.pad(x, (1, 0), value=s)),
    "clamp": lambda x, s: (x.clamp(max=s), functional.hardtanh(x, -abs(s) - 1, abs(s))),
    "compare": lambda x, s: torch.where(x > s, x, s),
    "activation": lambda x, s: (functional.leaky_relu(x, s), functional.elu(x, s), functional.softplus(x, s + 4)),
    "optimizer": lambda x, s: (x.lerp(x * x, s), x.addcdiv(x, x * x + 1, value=s), *torch._foreach_mul([x], [s])),
    "product": lambda x, s: torch.addmm(x, x, x, beta=s, alpha=s + 1),
    "norm": lambda x, s: (functional.layer_norm(x, [4], eps=abs(s)), x.norm(abs(s), 1), x.var(correction=s)),
    "loss": lambda x, s: functional.cross_entropy(x, indices(x, 4, 4), label_smoothing=abs(s) / 4, ignore_index=int(s)),
    "attention": lambda x, s: functional.scaled_dot_product_attention(x, x, x, scale=s),
    "range": lambda x, s: (torch.linspace(s, 9, 5, device=x.device), torch.arange(s, s + 3.5, device=x.device)),
    "position": lambda x, s: (x.roll(int(s), 1), x.tril(int(s)), x.round(decimals=int(s))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", graded(WITH_A_SCALAR, "add", "fill", "power"))
def test_a_scalar_is_not_kept_from_an_earlier_call(name):
    """The first values are those for which a kernel is tempted to take a short cut."""
    x = torch.randn(4, 4)
    for scalar in (0.0, 1.0, 2.0, 0.5, -1.0, 0.3, 3, 2):
        assert_matches_cpu(lambda x, scalar=scalar: WITH_A_SCALAR[name](x, scalar), x, gradients=False)


def test_scalars_that_python_calls_equal_stay_apart():
    x = torch.tensor([True, False])
    for scalar in (1, True, 1.0, 0.0, -0.0, torch.tensor(2), torch.tensor(3), torch.tensor(0.5)):
        actual, expected = (x.to(NATIVE) * scalar).cpu(), x * scalar
        assert (actual.dtype, repr(actual)) == (expected.dtype, repr(expected))


@pytest.mark.slow
@pytest.mark.parametrize("case", graded([(NATIVE, 5), (NATIVE, 97), (MINIMAL, 5)], (NATIVE, 5)))
@pytest.mark.parametrize("hidden", [False, -math.inf, torch.finfo().min], ids=str)
def test_attention_with_a_fully_masked_row(case, hidden):
    device, length = case
    mask = torch.full((length, length), not hidden, dtype=torch.float32 if hidden else torch.bool)
    mask[1] = hidden

    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, mask.to(x.device))

    x = torch.randn(1, 1, length, 16)
    # The CPU's fused kernel loses the row's total beside the lowest float, which spoils its gradient.
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(attend, [x], "cpu")
    torch.testing.assert_close(results(attend, [x], device), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("device", graded([NATIVE, MINIMAL], NATIVE))
def test_other_rows_with_nothing_left(device):
    def function(x):
        ignored = torch.full((3,), -100).to(x.device)
        return x.softmax(1), x.logsumexp(1), x.argmax(1), functional.cross_entropy(x[[0, 0, 0]], ignored)

    assert_matches_cpu(function, torch.tensor([[1.0, 2.0], [-math.inf, -math.inf], [-math.inf, 3.0]]), device=device)

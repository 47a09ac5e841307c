"""Operators that are served in one call, and their gradients in another. They must behave as PyTorch's parts do."""

import pytest
import torch
from support import MINIMAL, NATIVE, assert_matches_cpu, results
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def by_head(*tensors):
    return [each.transpose(1, 2) for each in tensors]


def attention(query, key, value):
    return functional.scaled_dot_product_attention(*by_head(query, key, value), is_causal=True, enable_gqa=True)


def cross_entropy(logits):
    labels, weight = torch.tensor([3, 0, 1, 7]).to(logits.device), torch.arange(1.0, 9).to(logits.device)
    return functional.cross_entropy(logits, labels, weight, ignore_index=1)


#: By name: a function, the shapes of its inputs, and the node that autograd gets.
CASES = {
    "linear": (functional.linear, [(2, 4, 8), (8, 8), (8,)], "Product"),
    "addmm": (torch.addmm, [(8,), (8, 8), (8, 8)], "Product"),
    "matmul": (lambda x, weight: x @ weight.T, [(2, 4, 8), (8, 8)], "Product"),
    "batched": (lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), [(2, 4, 2, 8), (2, 4, 2, 8)], "Product"),
    "rms_norm": (lambda x, weight: functional.rms_norm(x, (8,), weight), [(2, 4, 8), (8,)], "RmsNorm"),
    "cross_entropy": (cross_entropy, [(4, 8)], "CrossEntropy"),
    "attention": (attention, [(2, 4, 4, 8), (2, 4, 2, 8), (2, 4, 2, 8)], "ShortAttention"),
}
cases = pytest.mark.parametrize("name", CASES)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def leaves(name, device=NATIVE):
    return [each.to(device).requires_grad_() for each in normal(*CASES[name][1])]


def with_plain_attention(function):
    """The CPU's fused attention has neither a second derivative nor a forward one."""

    def run(*inputs):
        if not inputs[0].is_cpu:
            return function(*inputs)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return function(*inputs)

    return run


@cases
def test_results_gradients_and_their_strides_are_those_of_the_cpu(name):
    function, shapes, node = CASES[name]
    assert function(*leaves(name)).grad_fn.name() == f"{node}Backward"
    actual, expected = (results(function, normal(*shapes), device) for device in (NATIVE, "cpu"))
    torch.testing.assert_close(actual, expected, check_stride=name != "batched", **CLOSE)


@pytest.mark.slow
@cases
def test_the_gpu_schedules(name):
    assert_matches_cpu(CASES[name][0], *normal(*CASES[name][1]), device=MINIMAL, **CLOSE)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "linear")) for name in CASES])
def test_second_derivatives(name):
    @with_plain_attention
    def gradients(*inputs):
        return torch.autograd.grad(CASES[name][0](*inputs).square().sum(), inputs, create_graph=True)

    assert_matches_cpu(gradients, *normal(*CASES[name][1]), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@cases
def test_transforms_and_forward_mode(name):
    function, shapes, _ = CASES[name]

    @with_plain_attention
    def derivatives(first, *others):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(first, first), *others)).tangent
        transformed = torch.func.grad(lambda x: function(x, *others).sum())(first)
        inputs = [each.clone().requires_grad_() for each in (first, *others)]
        output = function(*inputs)
        upstreams = torch.stack([output.detach(), -output.detach()])
        batched = torch.autograd.grad(output, inputs, upstreams, is_grads_batched=True, retain_graph=True)
        mapped = torch.vmap(lambda upstream: torch.autograd.grad(output, inputs, upstream))(upstreams)
        return tangent, transformed, *batched, *mapped

    assert_matches_cpu(derivatives, *normal(*shapes), gradients=False, **CLOSE)


def test_a_mode_sees_the_parts_of_either_pass():
    x, weight, bias = leaves("linear")
    with FlopCounterMode(display=False) as forward:
        functional.linear(x, weight, bias)
    output = functional.linear(x, weight, bias)
    with FlopCounterMode(display=False) as backward:
        output.backward(output.detach())
    assert (forward.get_total_flops(), backward.get_total_flops()) == (2 * 8**3, 4 * 8**3)


def test_a_subclass_sees_the_parts_of_either_pass():
    def run(x, weight, bias):
        output = functional.linear(TwoTensor(x, -x), weight, bias)
        leaf = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(functional.linear(leaf, weight, bias), leaf, output)
        return output.a, output.b, gradient.a, gradient.b

    assert_matches_cpu(run, *normal(*CASES["linear"][1]), gradients=False, **CLOSE)


def test_a_checkpoint_that_only_one_of_its_runs_shows_to_a_mode():
    def run(x, weight, bias):
        with FlopCounterMode(display=False):
            return checkpoint(functional.linear, x.flatten(0, 1), weight, bias, use_reentrant=False)

    assert_matches_cpu(run, *normal(*CASES["linear"][1]), **CLOSE)


def test_only_what_a_gradient_needs_is_saved():
    x, weight, _ = leaves("linear")
    hidden = x.clone()
    output = functional.linear(hidden, weight.detach())
    hidden.zero_()
    output.relu_().backward(output.detach())
    torch.testing.assert_close(x.grad.cpu(), output.detach().cpu() @ weight.detach().cpu())
    output = functional.linear(hidden, weight)
    hidden.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_gradient_that_nobody_asked_for_is_not_computed():
    x, weight, bias = leaves("linear")

    def operations(*inputs):
        output = functional.linear(x, weight, bias)
        with torch.anygpu.profile() as profile:
            torch.autograd.grad(output, inputs, output.detach())
        return sum(kernel.operations for kernel in profile.kernels)

    assert 2 * operations(x) == 2 * operations(weight) == operations(x, weight) > 0


def test_an_undefined_gradient_stays_undefined():
    class Blocked(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, upstream: None)

    inputs = leaves("linear")
    Blocked.apply(functional.linear(*inputs)).sum().backward()
    assert [each.grad for each in inputs] == [None] * 3


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: functional.linear(x, x[0, :, :3]),
        lambda x: functional.linear(x, x[0], x[0, 0, :3]),
        lambda x: functional.linear(x, x[0].half()),
        lambda x: torch.addmm(x[0, 0], x[0], x[0]),
        lambda x: x @ x,
        lambda x: x[None] @ x[None],
        lambda x: functional.cross_entropy(x[0], x[0, :, 0].long(), x[0, 0, :3].detach()),
        lambda x: functional.rms_norm(x, (3,)),
        lambda x: functional.rms_norm(x, (8,), x[0]),
    ],
)
def test_errors_are_those_of_the_cpu(call, is_trained):
    messages = []
    for device in (NATIVE, "cpu"):
        with pytest.raises((RuntimeError, ValueError)) as raised:
            call(torch.ones(2, 4, 8).to(device).requires_grad_(is_trained))
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


def under_autocast(function):
    """The first input stops being a leaf, as a layer's input is none."""

    def run(first, *others):
        with torch.autocast(first.device.type, torch.bfloat16):
            return function(first.clone(), *others)

    return run


def whole_numbers(*shapes):
    """Their products are exact in bfloat16."""
    return [each.sign() for each in normal(*shapes)]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        CASES["linear"][:2],
        pytest.param(
            lambda x, *layer: torch.addmm(layer[1], x, layer[0]), [(8, 8), (8, 8), (8,)], marks=pytest.mark.slow
        ),
        pytest.param(*CASES["batched"][:2], marks=pytest.mark.slow),
        pytest.param(functional.conv1d, [(2, 4, 6), (4, 4, 3), (4,)], marks=pytest.mark.slow),
        pytest.param(
            lambda x, weight: functional.conv2d(x, weight, None, (2, 1), (0, 1), (1, 2), 2),
            [(2, 4, 6, 6), (4, 2, 3, 3)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_casts_within_the_call(function, shapes):
    @under_autocast
    def run(*inputs):
        output = function(*inputs)
        assert output.is_cpu or output.grad_fn.name() == "ProductBackward"
        return output, *torch.autograd.grad(output, inputs, output.detach().sign())

    actual, expected = (run(*(x.to(to).requires_grad_() for x in whole_numbers(*shapes))) for to in (NATIVE, "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0)


@pytest.mark.slow
def test_a_loss_under_autocast_is_that_of_the_parts():
    def run(logits):
        with torch.autocast("anygpu", torch.bfloat16):
            return cross_entropy(logits), checkpoint(cross_entropy, logits, use_reentrant=False)

    whole, parts = run(logits := normal((4, 8))[0].to(NATIVE, torch.bfloat16).requires_grad_())
    assert (whole.dtype, whole.grad_fn.name()) == (torch.float32, "CrossEntropyBackward")
    torch.testing.assert_close(*([each.cpu(), torch.autograd.grad(each, logits)[0].cpu()] for each in (whole, parts)))


@pytest.mark.slow
@pytest.mark.parametrize("first_dtype", [torch.float32, torch.bfloat16])
def test_second_derivatives_pass_through_casts_that_were_kept(first_dtype):
    def run(x, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            total = sum(functional.linear((x * sign).to(first_dtype), weight).relu().sum() for sign in (1, -1))
        first = torch.autograd.grad(total, (x, weight), create_graph=True)
        return torch.autograd.grad(sum((each * each.detach().sign()).sum() for each in first), (x, weight))

    actual, expected = (
        run(*(x.to(to).requires_grad_() for x in whole_numbers((8, 8), (8, 8)))) for to in (NATIVE, "cpu")
    )
    assert all(each.any() for each in expected)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_autograd_takes_the_parts():
    inputs = [leaves("linear", device) for device in (NATIVE, "cpu")]
    for each in inputs:
        loss = functional.linear(*each).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    torch.testing.assert_close(*([leaf.grad.cpu() for leaf in each] for each in inputs), **CLOSE)

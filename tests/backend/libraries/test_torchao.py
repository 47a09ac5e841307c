"""torchao's weights on the device, against its own results on the CPU."""

import copy
import io

import pytest
import torch
from support import MINIMAL, NATIVE

pytestmark = pytest.mark.slow
rare = pytest.mark.exhaustive

CONFIGS = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "float8": lambda ao: ao.Float8WeightOnlyConfig(),
    "int8 activations": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "int8 in groups": lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "float8 with one scale": lambda ao: ao.Float8WeightOnlyConfig(granularity=ao.PerTensor()),
    "int3 in bytes": lambda ao: ao.IntxWeightOnlyConfig(torch.int3, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "int4 in bytes with int8 activations": lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4),
}
WEIGHTS_ONLY = [name for name in CONFIGS if "activations" not in name]


def cases(names, count):
    return [name if at < count else pytest.param(name, marks=rare) for at, name in enumerate(names)]


@pytest.fixture(scope="module")
def ao():
    return pytest.importorskip("torchao.quantization")


def layers(ao, config, device=NATIVE, dtype=torch.bfloat16):
    """One quantised on the device, and its twin before that."""
    plain = torch.nn.Sequential(torch.nn.Linear(128, 48, dtype=dtype))
    ours = copy.deepcopy(plain).to(device)
    ao.quantize_(ours, config)
    return ours, plain


def assert_near(actual, expected, share=1e-2):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=rare)])
@pytest.mark.parametrize("name", cases(CONFIGS, 2))
@torch.no_grad()
def test_weights_are_quantised_and_multiplied_as_on_the_cpu(ao, name, device):
    ours, theirs = layers(ao, CONFIGS[name](ao), device)
    ao.quantize_(theirs, CONFIGS[name](ao))
    assert torch.equal(ours[0].weight.qdata.cpu().view(torch.uint8), theirs[0].weight.qdata.view(torch.uint8))
    for rows in (1, 20):
        x = torch.randn(1, rows, 128).bfloat16()
        assert_near(ours(x.to(device)), theirs(x))


@pytest.mark.parametrize("name", cases(WEIGHTS_ONLY, 1))
def test_gradients_pass_through_without_a_copy_of_the_weights(ao, name):
    ours, theirs = layers(ao, CONFIGS[name](ao))
    ao.quantize_(theirs, CONFIGS[name](ao))
    x, upstream, saved = torch.randn(1, 20, 128).bfloat16().requires_grad_(), torch.randn(1, 20, 48).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda each: each):
        y = ours(x.to(NATIVE))
    assert sum(saved) < 1.3 * 128 * 48
    found = torch.autograd.grad(y, (x, ours[0].bias), upstream.to(NATIVE))
    for actual, expected in zip(found, torch.autograd.grad(theirs(x), (x, theirs[0].bias), upstream), strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("name", cases(list(CONFIGS)[:3], 0))
@torch.no_grad()
def test_compiled_after_moving_and_reloading(ao, name):
    ours, theirs = layers(ao, CONFIGS[name](ao))
    torch.save(ours.state_dict(), file := io.BytesIO())
    theirs.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"), assign=True)
    x = torch.randn(20, 128).bfloat16()
    expected = theirs(x)
    assert_near(torch.compile(theirs.to(NATIVE), fullgraph=True)(x.to(NATIVE)), expected)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=rare)])
@torch.no_grad()
def test_int4_by_the_default_config(ao, compiles):
    """torchao has no int4 product for the CPU, but it has the rounding."""
    from torchao.quantization import utils

    ours, plain = layers(ao, ao.Int4WeightOnlyConfig(group_size=32))
    assert ours[0].weight.qdata.nbytes == 48 * 1024 // 2
    numbers, grid = utils.groupwise_affine_quantize_tensor(plain[0].weight.data, 4, 32, torch.bfloat16)
    plain[0].weight.copy_(utils.groupwise_affine_dequantize_tensor(numbers, grid, 4, 32))
    x = torch.randn(3, 128).bfloat16()
    assert_near((torch.compile(ours, fullgraph=True) if compiles else ours)(x.to(NATIVE)), plain(x))


@rare
@pytest.mark.parametrize(("scales", "compiles"), [("PerRow", False), ("PerTensor", True)])
@torch.no_grad()
def test_float8_activations(ao, scales, compiles):
    ours, _ = layers(ao, ao.Float8DynamicActivationFloat8WeightConfig(granularity=getattr(ao, scales)()))
    x = torch.randn(16, 128).bfloat16()
    found = (torch.compile(ours, fullgraph=True) if compiles else ours)(x.to(NATIVE))
    assert_near(found, ours.cpu()(x))


@rare
def test_a_slice_that_ends_within_a_block_gets_torchaos_error(ao):
    ours, _ = layers(ao, CONFIGS["int8 in groups"](ao))
    with pytest.raises(AssertionError, match="divisible by block_size"):
        torch.nn.functional.linear(torch.randn(1, 48).bfloat16().to(NATIVE), ours[0].weight[:, :48])


@rare
def test_gradients_pass_through_weights_from_inference_mode(ao):
    with torch.inference_mode():
        ours, theirs = layers(ao, CONFIGS["float8"](ao), dtype=torch.float32)
        ao.quantize_(theirs, CONFIGS["float8"](ao))
    x = torch.randn(128, requires_grad=True)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours(x.to(NATIVE)), theirs(x))), 1e-5)


def test_a_format_that_is_not_served_is_named(ao):
    with pytest.raises(Exception, match="mslk"):
        layers(ao, ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="preshuffled"))
    with pytest.raises(AssertionError, match="128x128"):
        blocks = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
        layers(ao, ao.Float8DynamicActivationFloat8WeightConfig(granularity=blocks))

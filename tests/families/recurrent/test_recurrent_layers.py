"""`nn.LSTM`, `nn.GRU` and `nn.RNN` over whole sequences, against PyTorch's CPU."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from programs.deferral import undeferred
from support import HOPPER, MINIMAL, NATIVE, assert_matches_cpu, results
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from anygpu.backend.device import devices
from anygpu.backend.operators.recurrent import passes
from anygpu.compiler.plan_cache import PlanCache
from anygpu.families.recurrent import settings

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive

#: More steps than one Plan has launches for, and sizes that fill no vector, panel or tile.
INPUTS, SIZE, LENGTHS = 6, 37, [9, 19, 1, 18, 9, 4, 1]
LAYERS = {
    "gru": functools.partial(nn.GRU, INPUTS, SIZE),
    "lstm": functools.partial(nn.LSTM, INPUTS, SIZE),
    "projected": functools.partial(nn.LSTM, INPUTS, SIZE, proj_size=5),
    "tanh": functools.partial(nn.RNN, INPUTS, SIZE),
    "relu": functools.partial(nn.RNN, INPUTS, SIZE, nonlinearity="relu"),
}
ROUTES = settings.in_one_launch, settings.step_by_step, settings.after_products


def impose(monkeypatch, route):
    monkeypatch.setattr(settings, "choose", lambda *_: route)
    monkeypatch.setattr(passes, "_starts", PlanCache())
    monkeypatch.setattr(passes, "_steps", PlanCache())


def as_function(layers, lengths=None):
    """A function of a sequence, the initial states and the parameters, and such arguments."""
    names, sizes = [name for name, _ in layers.named_parameters()], [layers.proj_size or SIZE, SIZE]
    sizes, count = sizes[: 1 + isinstance(layers, nn.LSTM)], layers.num_layers * (1 + layers.bidirectional)
    x = torch.randn(max(LENGTHS), len(LENGTHS), INPUTS)

    def function(x, *rest):
        states, parameters = rest[: len(sizes)], dict(zip(names, rest[len(sizes) :], strict=True))
        x = rnn.pack_padded_sequence(x, lengths, layers.batch_first, enforce_sorted=False) if lengths else x
        output, last = torch.func.functional_call(layers, parameters, (x, states if len(sizes) > 1 else states[0]))
        output = rnn.pad_packed_sequence(output, layers.batch_first)[0] if lengths else output
        return output, *(last if len(sizes) > 1 else [last])

    states = [torch.randn(count, len(LENGTHS), size) for size in sizes]
    return function, [x.transpose(0, 1).contiguous() if layers.batch_first else x, *states, *layers.parameters()]


def assert_close_to_float64(function, inputs, device=NATIVE, tolerance=3e-6, **options):
    """Each result's error is measured against its largest element."""
    actual = results(function, inputs, device, **options)
    expected = results(function, inputs, "cpu", dtype=torch.float64, **options)
    for found, exact in zip(actual, expected, strict=True):
        assert found.dtype == inputs[0].dtype
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("gru", NATIVE),
        *(pytest.param(kind, NATIVE, marks=slow) for kind in ("lstm", "projected", "tanh", "relu")),
        *(pytest.param(kind, MINIMAL, marks=slow) for kind in ("gru", "projected")),
        *(pytest.param(kind, MINIMAL, marks=exhaustive) for kind in ("lstm", "tanh", "relu")),
    ],
)
def test_packed_sequences_in_both_directions_on_the_routes_that_multiply(kind, device, monkeypatch):
    case = as_function(LAYERS[kind](bidirectional=True), LENGTHS)
    for route in ROUTES[:2]:
        impose(monkeypatch, route)
        assert_close_to_float64(*case, device)


@pytest.mark.parametrize(
    ("kind", "device"),
    [pytest.param("projected", MINIMAL, marks=slow), pytest.param("gru", HOPPER, marks=exhaustive)],
)
def test_steps_that_follow_the_matrix_product(kind, device, monkeypatch):
    impose(monkeypatch, settings.after_products)
    assert_close_to_float64(*as_function(LAYERS[kind](bidirectional=True), LENGTHS), device)


@pytest.mark.parametrize(
    ("kind", "options", "device"),
    [
        ("lstm", {"num_layers": 2, "bidirectional": True, "batch_first": True}, NATIVE),
        pytest.param("gru", {"num_layers": 2, "bias": False}, NATIVE, marks=slow),
        pytest.param("projected", {"num_layers": 2, "bias": False}, NATIVE, marks=exhaustive),
        pytest.param("lstm", {"num_layers": 2, "bidirectional": True, "batch_first": True}, MINIMAL, marks=slow),
    ],
)
def test_several_layers(kind, options, device):
    assert_close_to_float64(*as_function(LAYERS[kind](**options)), device)


@slow
@pytest.mark.parametrize("size", [64, pytest.param(128, marks=exhaustive)])
def test_small_workgroups_and_several_turns_over_the_units(size, monkeypatch):
    layers, x, device = nn.GRU(3, 70), torch.randn(3, 9, 3), devices.opened(MINIMAL)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, group_size=size))
    for route in ROUTES[:2]:
        impose(monkeypatch, route)
        assert_matches_cpu(lambda x: layers.to(x.device)(x), x, device=MINIMAL)


def test_a_launch_that_would_be_too_long_is_cut(monkeypatch):
    impose(monkeypatch, lambda *case: settings.in_one_launch(*case)._replace(steps=5))
    assert_close_to_float64(*as_function(LAYERS["gru"](bidirectional=True), LENGTHS))


@pytest.mark.parametrize(
    ("dtype", "tolerance", "device"),
    [
        pytest.param(torch.float64, 1e-14, NATIVE, marks=slow),
        pytest.param(torch.bfloat16, 2e-2, NATIVE, marks=slow),
        pytest.param(torch.float16, 3e-3, MINIMAL, marks=slow),
        pytest.param(torch.float64, 1e-14, HOPPER, marks=exhaustive),
    ],
)
def test_other_dtypes(dtype, tolerance, device):
    function, inputs = as_function(LAYERS["lstm"]().to(dtype))
    assert_close_to_float64(function, [each.to(dtype) for each in inputs], device, tolerance)


@slow
def test_autocast_lowers_the_results_and_not_the_gradients():
    function, inputs = as_function(LAYERS["lstm"]())
    actual = results(torch.autocast("anygpu", torch.bfloat16)(function), inputs, NATIVE)
    assert [each.dtype for each in actual] == [torch.bfloat16] * 3 + [torch.float32] * len(inputs)
    for found, exact in zip(actual, results(function, inputs, "cpu"), strict=True):
        torch.testing.assert_close(found.float(), exact, rtol=0, atol=2e-2 * exact.abs().max().item())


@slow
@pytest.mark.parametrize("kind", ["gru", pytest.param("projected", marks=exhaustive)])
def test_a_single_step(kind):
    function, (x, *others) = as_function(LAYERS[kind](bidirectional=True))
    assert_close_to_float64(function, [x[:1], *others])


@slow
@pytest.mark.parametrize("used", [0, 1, 2])
def test_results_that_get_no_gradient(used):
    function, inputs = as_function(LAYERS["lstm"]())
    assert_close_to_float64(lambda *leaves: function(*leaves)[used], inputs)


@slow
def test_frozen_weights_and_an_unbatched_sequence_without_states():
    layers = LAYERS["gru"](bidirectional=True)
    layers.weight_hh_l0.requires_grad_(False)
    found = []
    for own in (layers, copy.deepcopy(layers).to(NATIVE)):
        output, last = own(torch.linspace(-2, 2, 4 * INPUTS).view(4, -1).to(own.bias_ih_l0.device))
        output.sum().backward()
        found.append([output, last, *(parameter.grad for parameter in own.parameters())])
    torch.testing.assert_close(*found, check_device=False)


@pytest.mark.parametrize("device", [pytest.param(NATIVE, marks=slow), pytest.param(MINIMAL, marks=exhaustive)])
def test_inference_has_the_cpu_s_strides_and_keeps_nan_to_its_sequence(device):
    layers, x = LAYERS["gru"](batch_first=True), torch.randn(7, 19, INPUTS)
    x[2, 5, 0], x[4, 3, 1] = torch.nan, torch.inf
    with torch.inference_mode():
        expected, actual = layers(x), layers.to(device)(x.to(device))
    torch.testing.assert_close(actual, expected, check_device=False, check_stride=True, equal_nan=True)


@slow
def test_dropout_lies_between_the_layers():
    layers, x = LAYERS["gru"](num_layers=2, dropout=0.5).to(NATIVE), torch.randn(4, 3, INPUTS).to(NATIVE)
    first, second = nn.GRU(INPUTS, SIZE), nn.GRU(SIZE, SIZE)
    for number, single in enumerate((first, second)):
        single.load_state_dict({name: getattr(layers, f"{name[:-1]}{number}") for name in single.state_dict()})
    between = first(x.cpu())[0]
    torch.manual_seed(1)
    mask = nn.functional.dropout(torch.ones_like(between, device=NATIVE), 0.5).cpu()
    torch.manual_seed(1)
    torch.testing.assert_close(layers(x)[0].cpu(), second(between * mask)[0])
    torch.testing.assert_close(layers.eval()(x)[0].cpu(), second(between)[0])


@slow
@pytest.mark.parametrize(("kind", "lengths"), [("gru", None), pytest.param("projected", LENGTHS, marks=exhaustive)])
def test_second_derivatives_where_a_state_depends_on_the_weights(kind, lengths):
    function, inputs = as_function(LAYERS[kind](), lengths)

    def slopes(x, *rest):
        _, *states = function(x, *rest)
        output = function(x, *states, *rest[len(states) :])[0]
        return torch.autograd.grad(output.square().sum(), (x, *rest), create_graph=True)

    assert_close_to_float64(slopes, inputs)


def _jacobian(layers, x):
    return torch.autograd.functional.jacobian(lambda x: layers(x)[1], x, vectorize=True)


def _counted(layers, x):
    with FlopCounterMode(display=False) as counter:
        return layers(x)[0], counter.get_total_flops()


def _checkpointed(layers, x):
    return torch.autograd.grad(checkpoint(layers, x.requires_grad_(), use_reentrant=False)[0].square().sum(), x)


def _detached(layers, x):
    output, last = layers(x)
    return output.detach_(), last.detach_()


USES = {
    "grad": lambda layers, x: torch.func.grad(lambda x: layers(x)[0].square().sum())(x),
    "jacobian": _jacobian,
    "counted": _counted,
    "checkpointed": _checkpointed,
    "detached": _detached,
    "negated": lambda layers, x: layers(x, torch._neg_view(x[:1]))[0],
    "no sequences": lambda layers, x: layers(x[:, :0]),
}


@slow
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_transforms_modes_and_other_uses(use):
    layers, x = nn.GRU(4, 4), torch.randn(3, 2, 4)
    found = [use(copy.deepcopy(layers).to(device), x.to(device, copy=True)) for device in (NATIVE, "cpu")]
    torch.testing.assert_close(*found, check_device=False)


@slow
@pytest.mark.parametrize("wrong", range(6))
def test_a_tensor_of_the_wrong_shape_is_refused(wrong, monkeypatch):
    monkeypatch.setenv("ANYGPU_STRICT", "0")
    shapes = [[3, 2, 4], [1, 2, 4], [12, 4], [12, 4], [12], [12]]
    shapes[wrong][-1] += 1
    x, state, *parameters = (torch.ones(shape).to(NATIVE) for shape in shapes)
    with pytest.raises(RuntimeError):
        torch.gru(x, state, parameters, True, 1, 0.0, False, False, False)


def test_new_lengths_take_no_more_launches_and_compile_nothing():
    layers, device = LAYERS["gru"](bidirectional=True).to(NATIVE), devices.opened(NATIVE)

    def counts(lengths):
        x = torch.randn(max(lengths), len(lengths), INPUTS).to(NATIVE).requires_grad_()
        torch.anygpu.synchronize(NATIVE)
        before = device.launch_count
        output = rnn.pad_packed_sequence(layers(rnn.pack_padded_sequence(x, lengths))[0])[0]
        torch.autograd.grad(output, [x, *layers.parameters()], output)
        torch.anygpu.synchronize(NATIVE)
        return device.launch_count - before, device.programs.compiled + device.programs.loaded

    with undeferred():
        assert counts([19, 18, 9, 9, 4, 1, 1]) == counts([30, 12, 11, 7, 5, 3, 2, 2])


@pytest.mark.parametrize("batch_first", [False, pytest.param(True, marks=slow)])
def test_packing_and_padding(batch_first):
    def repadded(x):
        packed = rnn.pack_padded_sequence(x, [4, 2, 2, 1], batch_first)
        padded, lengths = rnn.pad_packed_sequence(packed, batch_first, padding_value=-2, total_length=6)
        assert (packed.batch_sizes.tolist(), lengths.tolist()) == ([4, 3, 1, 1], [4, 2, 2, 1])
        assert padded.transpose(0, batch_first * 1).is_contiguous()
        return packed.data, padded

    assert_matches_cpu(repadded, torch.randn(5, 4, 3).transpose(0, batch_first * 1))


@pytest.mark.parametrize(
    ("lengths", "total", "message"),
    [
        ([1, 2], None, "sorted"),
        ([2, 0], None, "greater than 0"),
        ([2], None, "batch_size"),
        ([2, 1], 1, "total_length"),
    ],
)
def test_wrong_lengths_get_pytorch_s_errors(lengths, total, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        rnn.pad_packed_sequence(rnn.pack_padded_sequence(torch.ones(2, 2, 3).to(NATIVE), lengths), total_length=total)

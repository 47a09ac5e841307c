"""The gate passes what is right and fails what is wrong, and the probes name what is delivered."""

import pytest
import torch
from benching import PLANTED
from torch import nn
from torch.overrides import TorchFunctionMode

from anygpu.bench import Job, gate, models, precision, workloads
from anygpu.bench.errors import BadInput
from anygpu.bench.reference import Reference, seeded_job
from anygpu.bench.results import Settings
from anygpu.bench.worker import Worker

CPU = torch.device("cpu")


def recipe(model, batch=4, size=16, distinct=2):
    return workloads.Recipe("test", 1, "", model, None, (batch, size), (batch, size), distinct=distinct)


def expected(workload, delivered="float32"):
    reference = Reference("")
    reference.load(workload, None)
    random, _ = reference.answer()
    return random, *reference.expectation(delivered, delivered)


def observed(workload, device, asked="float32", random=False):
    worker = Worker(device, Settings(device=device, precision=asked), None)
    worker.load(workload)
    return worker.first_step(random)[0]


def deep_network(batch, side):
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)) for _ in range(8)]
    model = nn.Sequential(*(each for layer in layers for each in layer), nn.Flatten(), nn.Linear(8 * side * side, 5))
    return models.classifier(model, torch.randn(batch, 8, side, side), torch.randint(5, (batch,)))


@pytest.mark.parametrize("asked", ["float32", "bfloat16", "float16"])
def test_a_deep_network_passes_in_each_precision_and_its_faults_do_not(asked):
    workload = recipe(deep_network, batch=6, size=8)
    _, expectation, _ = expected(workload, asked)
    actual = observed(workload, "cpu", asked)
    assert gate.judge(actual, expectation).passed
    name = "the gradient of 6.weight"
    right = actual[name]
    for wrong in (right * 0, right * (1.01 if asked == "float32" else 1.5), right[::-1], right * torch.nan, right[1:]):
        verdict = gate.judge(actual | {name: wrong}, expectation)
        assert (verdict.passed, verdict.worst) == (False, name)
    assert not gate.judge({gate.LOSS: actual[gate.LOSS]}, expectation).passed
    assert gate.judge(actual | {gate.LOSS: actual[gate.LOSS] * 1.3}, expectation).worst == gate.LOSS


def test_half_precision_hidden_in_a_model_fails_the_gate_of_float32():
    workload = recipe(deep_network, size=8)
    assert not gate.judge(observed(workload, "cpu", "bfloat16"), expected(workload)[1]).passed


def test_the_gate_leaves_the_model_as_it_found_it():
    model = nn.Sequential(nn.LSTM(4, 4, 2, dropout=0.3), nn.Dropout(), nn.BatchNorm1d(4).eval())
    with gate.checkable(model, random=True):
        assert (model[0].dropout, model[0].training, model[1].training) == (0, True, False)
        assert model[2].bias.abs().tolist() == [3] * 4
    assert (model[0].dropout, model[1].training, model[2].training) == (0.3, True, False)
    assert not model[2].bias.any()


def test_dropout_is_off_for_the_check_and_other_randomness_is_refused():
    def dropping(batch, width):
        model = nn.Sequential(nn.Linear(width, width), nn.Dropout(), nn.Linear(width, 3))
        return models.classifier(model, torch.randn(batch, width), torch.randint(3, (batch,)))

    def noisy(batch, width):
        model = nn.Linear(width, 1)
        return Job(model, (torch.randn(batch, width),), lambda x: model(x + torch.randn_like(x)).mean())

    random, expectation, _ = expected(recipe(dropping))
    assert random
    assert gate.judge(observed(recipe(dropping), "cpu", random=True), expectation).passed
    with pytest.raises(BadInput, match="random numbers"):
        expected(recipe(noisy))


def test_a_planted_wrong_kernel_fails_the_gate_and_gets_no_time(bench, monkeypatch):
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        def backward(context, gradient):
            return gradient * (1.01 - context.saved_tensors[0] ** 2)

    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.tanh() if x.is_cpu else Wrong.apply(x))
    result, output = bench(PLANTED / "small.py", device="anygpu", status=1)
    (outcome,) = result.workloads
    assert (outcome.status, outcome.gate.passed, outcome.throughput) == ("wrong", False, None)
    assert "computed wrongly: the gradient of 0." in output


def cut(x, bits):
    """Rounds the significand, and keeps float32's range."""
    dropped = 24 - bits
    return ((x.view(torch.int32) + (1 << dropped - 1)) >> dropped << dropped).view(torch.float32)


class Cheating(TorchFunctionMode):
    def __init__(self, function, shorten):
        super().__init__()
        self.function, self.shorten = function, shorten

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is self.function and args[0].dtype == torch.float32:
            args = [*map(self.shorten, args[:2]), *args[2:]]
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(("operation", "function"), [("matmul", torch.matmul), ("convolution", torch.conv2d)])
@pytest.mark.parametrize(
    ("delivered", "shorten"),
    [
        ("float32", lambda x: x),
        ("16-bit significand", lambda x: cut(x, 16)),
        ("tf32", lambda x: cut(x, 11)),
        ("float16", lambda x: x.half().float()),
        ("bfloat16", lambda x: x.bfloat16().float()),
        ("below bfloat16", lambda x: x.to(torch.float8_e4m3fn).float()),
    ],
)
def test_hidden_precision_shows(operation, function, delivered, shorten):
    with Cheating(function, shorten):
        assert precision.probe(operation, CPU, "float32")[0] == delivered


def test_hidden_tf32_in_convolutions_marks_only_the_workloads_that_convolve(bench):
    with Cheating(torch.conv2d, lambda x: cut(x, 11) if x.shape[0] == 8 and x.shape[-1] == 28 else x):
        result, output = bench("mlp", "resnet-8", "--batch", 2, skip="roofline,pipeline,accuracy")
    assert [each.delivered for each in result.workloads] == ["float32", "tf32"]
    assert "A was asked for float32, and its convolution delivers tf32." in output


def test_work_is_counted_through_fused_layers():
    batch, length, width = 4, 5, 32
    *_, work = expected(recipe(lambda *sizes: models.lstm(*sizes, width), batch, length))
    forward = 2 * batch * length * (2 * 8 * width * width + width * 4096)
    # No gradient reaches either layer's first state.
    assert work.operations == 3 * forward - 2 * (2 * batch * 4 * width * width)

    def attention(batch, length):
        model = nn.TransformerEncoderLayer(width, 2, width, dropout=0, batch_first=True)
        return Job(model, (torch.randn(batch, length, width),), lambda x: model(x).exp().mean())

    *_, work = expected(recipe(attention, batch, length))
    tokens = batch * length
    assert work.operations == 2 * tokens * (3 * (6 * width * width + 2 * length * width) - 3 * width * width)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "shape"),
    [
        ("mlp", 13_130, (64, 64)),
        ("lstm", 8_400_896, (64, 129)),
        ("resnet-50", 25_557_032, (32, 3, 224, 224)),
        ("densenet", 7_978_856, (32, 3, 224, 224)),
        ("u-net", 1_979_108, (16, 3, 256, 256)),
        ("gpt-2", 124_439_808, (4, 1024)),
        ("resnet-8", 440_200, (64, 3, 28, 28)),
    ],
)
def test_a_recipe_is_what_its_version_was_and_real_data_fits_it(name, parameters, shape):
    from anygpu.bench.data import batches

    workload = workloads.RECIPES[name]
    with torch.device("meta"):
        job = seeded_job(workload, None)
    assert (workload.version, sum(each.numel() for each in job.model.parameters())) == (1, parameters)
    assert job.batch[0].shape == shape
    real = next(batches(workload.real_data(None).training, shape[0], workers=0))
    assert [(each.shape, each.dtype) for each in real] == [(each.shape, each.dtype) for each in job.batch]

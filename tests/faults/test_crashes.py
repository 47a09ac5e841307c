"""Calls that PyTorch's kernels for all devices, or the CPU fallback, could turn into a crash or a needless error."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import MINIMAL, NATIVE

from anygpu.backend import complex_halves

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
MASK = torch.tensor([[True, False, False], [False, False, False], [True, True, False]])
ROWS = torch.tensor([2, 0])


@pytest.fixture
def fallback_allowed(monkeypatch):
    monkeypatch.setenv("ANYGPU_STRICT", "0")


def assert_as_on_cpu(program, device=NATIVE):
    """`program` takes a function that puts a tensor on the device."""
    actual, expected = (program(lambda tensor, to=each: tensor.to(to, copy=True)) for each in (device, "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False)


def packed(cell, gates):
    def program(on):
        weight = on(torch.linspace(-1, 1, 4 * gates).view(-1, 2)).requires_grad_()
        state = on(torch.ones(1, 2, 2))
        states, data, sizes = [state] * 2 if gates == 4 else state, on(torch.ones(3, 2)), on(torch.tensor([2, 1]))
        output = cell(data, sizes, states, [weight, weight], False, 1, 0.0, True, False)[0]
        return output, torch.autograd.grad(output.sum(), weight)

    return program


def sobol(on):
    state = torch.quasirandom.SobolEngine(2).sobolstate
    fresh = torch._sobol_engine_initialize_state_(on(torch.zeros_like(state)), 2)
    scrambled = torch._sobol_engine_scramble_(on(state), on(torch.ones(2, 30, 30, dtype=torch.int64).tril()), 2)
    start = torch._sobol_engine_ff_(on(torch.zeros(2, dtype=torch.int64)), 3, fresh, 2, 0)
    return scrambled, torch._sobol_engine_draw(start, 4, fresh, 2, 3, torch.float32)


def sampled(on):
    image = on(torch.arange(4.0).view(1, 1, 2, 2)).requires_grad_()
    output = torch._grid_sampler_2d_cpu_fallback(image, on(torch.full((1, 1, 1, 2), 0.3)), 0, 0, False)
    return output, torch.autograd.grad(output.sum(), image)


READING_HOST_MEMORY = {
    "qparams": lambda on: torch.choose_qparams_optimized(on(torch.linspace(-1, 2, 16)), 16, 20, 0.1, 4),
    "saturate": lambda on: torch._saturate_weight_to_fp16(on(torch.tensor([[1e6, 1.0]]))),
    "prune": lambda on: torch._rowwise_prune(on(torch.eye(3)), on(MASK[:, 0]), torch.int32),
    "reshape": lambda on: torch._reshape_from_tensor(on(torch.arange(6.0)), on(torch.tensor([2, 3]))),
    "range": lambda on: aten.range.out_(1, 4, out=on(torch.empty(0))),
    "sobol": sobol,
    "grid": sampled,
    "rnn_relu": packed(torch.rnn_relu, 1),
    "rnn_tanh": pytest.param(packed(torch.rnn_tanh, 1), marks=pytest.mark.exhaustive),
    "gru": pytest.param(packed(torch.gru, 3), marks=pytest.mark.exhaustive),
    "lstm": pytest.param(packed(torch.lstm, 4), marks=pytest.mark.slow),
}


@pytest.mark.parametrize("program", READING_HOST_MEMORY.values(), ids=READING_HOST_MEMORY)
def test_kernels_that_read_host_memory_give_the_cpu_s_result(program, fallback_allowed):
    assert_as_on_cpu(program)


@pytest.mark.parametrize(
    "call",
    [
        torch.fbgemm_linear_quantize_weight,
        torch.fbgemm_pack_gemm_matrix_fp16,
        torch.fbgemm_pack_quantized_matrix,
        lambda x: torch.fbgemm_linear_fp16_weight(x, torch.ones(1), torch.ones(2)),
        lambda x: torch.fbgemm_linear_int8_weight(x, x, x, x, 1.0, 0, x),
        lambda x: torch.mkldnn_convolution(x[None, None], x[None, None], None, [0, 0], [1, 1], [1, 1], 1),
    ],
)
def test_libraries_for_cpus_refuse_the_device(call):
    with pytest.raises(RuntimeError, match="takes only CPU tensors"):
        call(torch.ones(2, 2).to(NATIVE))


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_no_kernel_for_all_devices_follows_an_address():
    sweep = [sys.executable, Path(__file__).with_name("sweep_composites.py")]
    lines = subprocess.run(sweep, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line for line in lines if not line.startswith("unreached")] == []


MOVES = {
    "index": lambda x, on: x[on(ROWS)],
    "mask": lambda x, on: x[on(MASK)],
    "masked_select": lambda x, on: x.masked_select(on(MASK)),
    "index_put": lambda x, on: x.index_put((on(ROWS),), x[1]),
    "index_put_": lambda x, on: x.index_put_((on(ROWS),), x[1].clone()),
    "out": lambda x, on: aten.index.Tensor_out(x, [on(ROWS)], out=x.new_empty(0)),
}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.complex32, torch.bits16])
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_indexing_moves_the_bits_of_dtypes_without_kernels(move, dtype):
    bits = torch.arange(9, dtype=getattr(torch, f"int{8 * dtype.itemsize}")).view(3, 3)
    moved = move(bits.to(NATIVE).view(dtype), lambda tensor: tensor.to(NATIVE))
    assert moved.dtype == dtype
    assert torch.equal(moved.cpu().view(bits.dtype), move(bits.clone(), lambda tensor: tensor))


@pytest.fixture(params=["on the device", "on the CPU"])
def complex32_either_way(request, monkeypatch):
    """Unless it is widened on the device, it stands for any dtype without kernels."""
    if request.param == "on the CPU":
        request.getfixturevalue("fallback_allowed")
        monkeypatch.setattr(complex_halves, "layouts", lambda *_: None)


def test_parts_that_lead_back_to_their_operator_come_to_an_end(complex32_either_way):
    def program(on):
        x = on(torch.arange(3.0).to(torch.complex32))
        return x.index_put_((on(ROWS),), x[1].clone(), accumulate=True).cpu().to(torch.complex64)

    assert_as_on_cpu(program)


UPDATES = {
    "zero_": lambda x, on: x.zero_(),
    "fill_": lambda x, on: x.fill_(7),
    "_foreach_zero_": lambda x, on: [torch._foreach_zero_([x]), x][1],
    "full": lambda x, on: torch.full((3, 3), 7.0, out=x),
    "threshold_": lambda x, on: torch.threshold_(x, 1.5, 7),
    "masked_fill_": lambda x, on: x.masked_fill_(on(MASK), 7),
    "index_fill_": lambda x, on: x.index_fill_(1, on(ROWS), 7),
    "index_put_": lambda x, on: x.index_put_((on(ROWS), on(ROWS)), on(torch.tensor([7.0, 8.0]))),
    "accumulating": lambda x, on: x.index_put_((on(ROWS),), on(torch.tensor(7.0)), accumulate=True),
    "triu_": lambda x, on: x.triu_(-1),
    "copy_ onto itself": lambda x, on: x.copy_(x),
}


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(1, 3), pytest.param((3, 1), marks=pytest.mark.slow)])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_updates_that_the_cpu_accepts_on_an_expanded_tensor(update, shape, device):
    def program(on):
        base = on(torch.tensor([1.0, 2.0, 3.0]).view(shape))
        target = base.expand(3, 3)
        assert update(target, on) is target
        return base

    assert_as_on_cpu(program, device)


def test_an_expanded_tensor_without_elements_can_be_updated():
    for device in ("cpu", "anygpu"):
        assert torch.ones(0, 1, device=device).expand(0, 6).neg_().shape == (0, 6)


@pytest.mark.parametrize("update", [torch.Tensor.neg_, lambda x: x.copy_(x.clone()), lambda x: torch.ones(2, out=x)])
def test_other_updates_of_an_expanded_tensor_are_refused(update):
    with pytest.raises(RuntimeError, match="single memory location"):
        update(torch.ones(3).to(NATIVE).expand(3, 3))


def test_the_fallback_writes_into_a_parameter_and_into_a_step_of_a_graph(complex32_either_way):
    def program(on):
        weight = torch.nn.Parameter(on(torch.ones(3).to(torch.complex32)))
        with torch.no_grad():
            weight.masked_fill_(on(MASK[2]), 2)
        filled = weight.clone().masked_fill_(on(MASK[0]), 4)
        return [each.detach().cpu().to(torch.complex64) for each in (weight, filled)]

    assert_as_on_cpu(program)

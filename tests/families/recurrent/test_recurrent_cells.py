"""The fused LSTM and GRU cells, against PyTorch's unfused ones in float64."""

import pytest
import torch
from support import MINIMAL, NATIVE, results

from anygpu.backend.device import devices
from anygpu.families.recurrent.record import RECURRENT

aten = torch.ops.aten
BATCH, SIZE = 5, 19


def lstm(x, hidden, cell, *weights):
    return torch.lstm_cell(x, (hidden, cell), *weights)


def gru(x, hidden, _, *weights):
    return torch.gru_cell(x, hidden, *weights)


GATES = {lstm: 4, gru: 3}


def operands(cell, has_bias=True):
    rows = GATES[cell] * SIZE
    weights = [torch.randn(rows, 7) / 3, torch.randn(rows, SIZE) / 4, *torch.randn(2 * has_bias, rows)]
    return [torch.randn(BATCH, 7), *torch.randn(2, BATCH, SIZE), *weights]


def assert_close_to_float64(function, inputs, device=NATIVE, tolerance=1e-5):
    actual, expected = results(function, inputs, device), results(function, inputs, "cpu", dtype=torch.float64)
    assert {each.dtype for each in actual} == {inputs[0].dtype}
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    ("device", "has_bias"),
    [(NATIVE, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(NATIVE, False), (MINIMAL, True)])],
)
def test_results_and_gradients(cell, device, has_bias):
    assert_close_to_float64(cell, operands(cell, has_bias), device)


@pytest.mark.slow
@pytest.mark.parametrize("used", [0, 1])
def test_an_lstm_result_that_gets_no_gradient(used):
    assert_close_to_float64(lambda *inputs: lstm(*inputs)[used], operands(lstm))


@pytest.mark.slow
@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.float64, 1e-12)])
def test_other_dtypes(cell, dtype, tolerance):
    assert_close_to_float64(cell, [each.to(dtype) for each in operands(cell)], tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("cell", GATES)
def test_second_derivatives(cell):
    def gradient(x, *others):
        outputs = cell(x, *others)
        return torch.autograd.grad(outputs[0].square().sum(), x, create_graph=True)

    assert_close_to_float64(gradient, operands(cell))


@pytest.mark.parametrize(("op", "gates"), [(aten._thnn_fused_lstm_cell, 4), (aten._thnn_fused_gru_cell, 3)])
def test_a_cell_takes_one_launch_and_its_backward_two(op, gates):
    shapes = [(BATCH, gates * SIZE)] * 2 + [(BATCH, SIZE)] + [(gates * SIZE,)] * 2
    inputs = [torch.randn(shape).to(NATIVE).requires_grad_() for shape in shapes]
    before = devices.flushed(NATIVE).launch_count
    outputs = op(*inputs)[:-1]
    assert devices.flushed(NATIVE).launch_count - before == 1
    torch.autograd.grad(outputs, inputs, outputs)
    assert devices.flushed(NATIVE).launch_count - before == 3


@pytest.mark.slow
@pytest.mark.parametrize("cell", GATES)
def test_complex_numbers_without_gradients(cell):
    inputs = [torch.complex(each, each.flip(-1)) / 4 for each in operands(cell)]
    torch.testing.assert_close(*(results(cell, inputs, device) for device in (NATIVE, "cpu")), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["recurrent cells", pytest.param("recurrent layers", marks=pytest.mark.slow)])
def test_the_known_answers(device, name):
    opened = devices.opened(device)
    assert RECURRENT.known_answers(opened.capabilities)[name].check(opened) < 1e-5

"""Random programs with views, broadcasting, mutation and reductions give the same compiled, eagerly and on the CPU."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import MINIMAL, NATIVE, results

# Each takes two tensors of 4 x 6 x 24, and gives another.
STEPS = {
    "add": lambda x, y: x + y,
    "squash": lambda x, y: x.tanh() * y,
    "broadcast a row": lambda x, y: x * y[0, 1] + y[:, :1],
    "centre rows": lambda x, y: x - y.mean(2, keepdim=True),
    "centre columns": lambda x, y: x - y.sum((0, 1)) / 24,
    "centre the middle": lambda x, y: x - y.mean((0, 2), keepdim=True),
    "total": lambda x, y: x * y.sum().tanh(),
    "softmax of merged rows": lambda x, y: (x.flatten(1) + 1).softmax(1).view(x.shape) * 9,
    "norm of split rows": lambda x, y: torch.layer_norm((x + y).reshape(-1, 8), [8], eps=0.1).view(x.shape),
    "transpose": lambda x, y: x.flatten(0, 1).t().reshape(x.shape),
    "permute": lambda x, y: (x.transpose(0, 1) * 2).reshape(x.shape),
    "flip": lambda x, y: x.flip(1),
    "rotate": lambda x, y: torch.cat([x[..., 5:], y[..., :5]], 2),
    "product": lambda x, y: x @ y.flatten(0, 1) / 5,
    "update": lambda x, y: x.clone().mul_(0.5).add_(y),
    "update a part": lambda x, y: ((z := x + 1)[1:, :, ::2].copy_(y[:-1, :, 1::2]), z)[1],
    "running total": lambda x, y: x.cumsum(1) / 3,
}
programs = st.lists(
    st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2), st.integers(0, 6)), min_size=3, max_size=9
)


def check(device, steps):
    def program(x, y, counter):
        values = [x, y]
        for name, first, second in steps:
            values.append(STEPS[name](values[-1 - first % len(values)], values[-1 - second % len(values)]))
        counter.add_((values[-2] > 100).sum(1) + 1)
        return values[-1] * 1, values[len(values) // 2] + 1, counter * 1

    torch.compiler.reset()
    inputs = *torch.randn(2, 4, 6, 24), torch.arange(96).view(4, 24)
    expected = results(program, inputs, "cpu")
    for function in (program, torch.compile(program, backend="anygpu", fullgraph=True)):
        torch.testing.assert_close(results(function, inputs, device), expected, atol=1e-3, rtol=1e-3)


@settings(max_examples=5, phases=[Phase.generate])
@given(programs)
def test_a_few(steps):
    check(NATIVE, steps)


@pytest.mark.slow
@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.exhaustive)])
@settings(max_examples=25, phases=[Phase.generate])
@given(programs)
def test_many(device, steps):
    check(device, steps)

"""Lists of tensors that grow or slide: right results, and no planning for each entry."""

import collections

import pytest
import torch
from support import MINIMAL, NATIVE, results

from anygpu.backend import eager, long_lists


@pytest.fixture(autouse=True)
def _nothing_planned_at_once(monkeypatch):
    monkeypatch.setattr(long_lists, "_PLANNED_AT_ONCE", 0)
    monkeypatch.setattr(long_lists, "_calls", collections.Counter())


@pytest.fixture
def planned(monkeypatch):
    """For each Plan that is made, the length of its longest list."""
    lengths, routine_for = [], eager.routine_for

    def counting(op, args, kwargs, *rest):
        lengths.append(max((len(each) for each in (*args, *kwargs.values()) if isinstance(each, list)), default=0))
        return routine_for(op, args, kwargs, *rest)

    monkeypatch.setattr(eager, "routine_for", counting)
    return lengths


def assert_same(function, inputs, device=NATIVE, **options):
    actual, expected = (results(function, inputs, each, **options) for each in (device, "cpu"))
    torch.testing.assert_close(actual, expected)
    assert [each.stride() for each in actual[:2] if each.ndim > 2] == [x.stride() for x in expected[:2] if x.ndim > 2]


def test_a_growing_list_plans_nothing_for_its_entries(planned):
    values = torch.randn(200)
    losses = [value.clone().to(NATIVE) for value in values]
    for length in range(33, 201):
        if length == 100:
            planned.clear()
        assert torch.equal(torch.stack(losses[:length]).cpu(), values[:length])
    assert not planned


def test_a_sliding_window_of_unlike_entries_plans_nothing_for_them(planned):
    rows = [torch.randn(length) for length in torch.randint(2, 5, (70,)).tolist()]
    moved = [row.to(NATIVE) for row in rows]
    for start in range(30):
        assert torch.equal(torch.cat(moved[start : start + 40]).cpu(), torch.cat(rows[start : start + 40]))
    assert max(planned, default=0) <= 4


def test_a_list_that_recurs_gets_one_plan(planned):
    entries = [torch.full((3,), float(number)).to(NATIVE) for number in range(37)]
    for _ in range(2 + long_lists._JOINS_IN_PIECES):
        assert torch.cat(entries)[::3].tolist() == list(range(37))
    assert planned.count(37) == 1


def test_lists_are_planned_at_once_for_as_long_as_they_recur(planned, monkeypatch):
    monkeypatch.setattr(long_lists, "_PLANNED_AT_ONCE", 1)
    monkeypatch.setattr(long_lists, "_planned_at_once", collections.Counter())
    entries = [torch.zeros(3).to(NATIVE) for _ in range(43)]
    for length, calls in ((41, 1 + long_lists._CALLS_IN_PIECES), (42, 1), (43, 1)):
        for _ in range(calls):
            torch._foreach_add_(entries[:length], 1.0)
    assert [length for length in planned if length > 32] == [41, 42]
    assert [entry[0].item() for entry in entries[-3:]] == [3 + long_lists._CALLS_IN_PIECES, 2, 1]


def _into(function, dtype):
    return lambda *xs: function([x.detach() for x in xs], 1, out=xs[0].new_empty(0, dtype=dtype))


def _channels_last(xs):
    return [x.view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last) for x in xs]


CALLS = {
    "stack": lambda *xs: (torch.stack(xs), torch.stack(xs, -1), torch.stack([x[0, 1] for x in xs]).mean()),
    "cat": lambda *xs: (torch.cat(xs, -1), torch.cat([x[: at // 14] for at, x in enumerate(xs)])),
    "legacy empty entries": lambda *xs: torch.cat([xs[0].new_empty(0), *xs, xs[0].new_empty(0).double()], 1),
    "dtypes": lambda *xs: torch.cat([*xs[:34], xs[34].long(), xs[35].half(), xs[36] > 0]),
    "complex": lambda *xs: torch.cat([*xs[:36], torch.complex(xs[36], xs[0]).conj()]),
    "channels last": lambda *xs: (torch.cat(_channels_last(xs), 1), torch.stack(_channels_last(xs), 1)),
    "layouts": lambda *xs: torch.cat([*xs[:34], xs[34].T.contiguous().T, xs[35][:1].expand(4, 6), xs[36].flip(0)]),
    "cat into": _into(torch.cat, torch.float64),
    "stack into": _into(torch.stack, torch.float32),
    "block_diag": torch.block_diag,
    "foreach": lambda *xs: (*torch._foreach_mul(xs, [at / 2 for at in range(len(xs))]), *torch._foreach_norm(xs)),
    "foreach with a table": lambda *xs: torch._foreach_addcmul(*[[x.detach() for x in xs]] * 3, torch.arange(37.0)),
}


@pytest.mark.parametrize(
    "name", [name if name == "cat" else pytest.param(name, marks=pytest.mark.slow) for name in CALLS]
)
def test_results_and_gradients_follow_the_cpu(name, planned):
    assert_same(CALLS[name], torch.randn(37, 4, 6).unbind())
    assert max(planned, default=0) <= long_lists._LONGEST_PIECE


@pytest.mark.slow
def test_large_entries_and_the_gpu_schedules(monkeypatch):
    assert_same(CALLS["stack"], torch.randn(37, 4, 6).unbind(), MINIMAL, gradients=False)
    monkeypatch.setattr(long_lists, "_LARGEST_JOINED_BYTES", 0)
    assert_same(CALLS["stack"], torch.randn(37, 4, 6).unbind(), MINIMAL, gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_optimizers(form):
    def step(*xs):
        for x in xs:
            x.grad = x * 2
        torch.optim.AdamW(xs, lr=0.1, **{form: True}).step()
        return xs

    assert_same(step, [*torch.randn(36, 5), torch.randn(3)], gradients=False)


def test_a_repeated_entry_is_updated_each_time():
    x = torch.zeros(2).to(NATIVE)
    torch._foreach_add_([x] * 40, 1.0)
    assert x.tolist() == [40, 40]


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: torch.stack([*xs, xs[0][:1]]),
        lambda xs: torch.cat([*xs, xs[0][None]]),
        lambda xs: torch.cat(xs, 1),
        lambda xs: torch.cat(xs, out=xs[0].new_empty(0, dtype=torch.int32)),
        lambda xs: torch._foreach_add(xs, xs[1:]),
    ],
)
def test_wrong_calls_raise_as_on_the_cpu(call, monkeypatch):
    monkeypatch.delenv("ANYGPU_STRICT")
    with pytest.raises((RuntimeError, IndexError, TypeError)) as expected:
        call([torch.ones(2)] * 33)
    with pytest.raises(expected.type):
        call([torch.ones(2).to(NATIVE)] * 33)

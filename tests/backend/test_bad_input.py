"""Wrong calls raise what PyTorch's users expect, touch no memory but their own, and leave the device usable."""

import warnings

import cpu_only
import pytest
import torch
from support import MINIMAL, NATIVE
from torch.nn import functional

from anygpu.backend import fallback


def ones(*shape, device=NATIVE, dtype=None):
    return torch.ones(shape, dtype=dtype).to(device)


@pytest.mark.parametrize("other", ["cpu", MINIMAL])
@pytest.mark.parametrize(
    "combine",
    [torch.add, torch.mm, torch.Tensor.mul_, lambda a, b: torch.cat([a, b]), lambda a, b: torch.neg(a, out=b)],
)
def test_mixed_devices(combine, other):
    ours, theirs = ones(2, 2), ones(2, 2, device=other)
    for operands in ((ours, theirs), (theirs, ours)):
        with pytest.raises(RuntimeError, match=r"same device.*Move the arguments.*\.to\('anygpu:\d'\)"):
            combine(*operands)


def test_cpu_scalars_and_indices_mix_with_the_device():
    assert (
        (ones(2) * torch.tensor(3.0)).tolist() == (ones(2) * torch.tensor(3.0, dtype=torch.float64)).tolist() == [3, 3]
    )
    assert ones(3)[torch.tensor([0, 2])].tolist() == [1, 1]


@pytest.mark.parametrize(
    "use", [lambda d: torch.ones(2).to(d), lambda d: torch.zeros(2, device=d), torch.anygpu.set_device]
)
def test_unknown_device(use):
    with pytest.raises(RuntimeError, match="anygpu:9"):
        use("anygpu:9")


WRONG_CALLS = {
    "broadcast": lambda t: t(2, 3) + t(4),
    "in-place broadcast": lambda t: t(3).add_(t(2, 3)),
    "in-place dtype": lambda t: t(3, dtype=torch.int64).add_(t(3)),
    "copy shape": lambda t: t(3).copy_(t(4)),
    "matmul shape": lambda t: t(2, 3) @ t(2, 3),
    "matmul dtype": lambda t: t(2, 2) @ t(2, 2, dtype=torch.float16),
    "channels": lambda t: functional.conv2d(t(1, 3, 4, 4), t(2, 2, 3, 3)),
    "cat": lambda t: torch.cat([t(2, 3), t(2, 4)]),
    "dimension": lambda t: t(2, 3).sum(2),
    "view": lambda t: t(2, 3).view(4),
    "as_strided": lambda t: t(4).as_strided((8,), (1,)),
    "empty maximum": lambda t: t(0).max(),
    "integer mean": lambda t: t(3, dtype=torch.int64).mean(),
    "float indices": lambda t: functional.embedding(t(3), t(3, 2)),
    "float labels": lambda t: functional.cross_entropy(t(3, 2), t(3)),
    "label count": lambda t: functional.cross_entropy(t(3, 2), t(4, dtype=torch.int64)),
    "class weights": lambda t: functional.cross_entropy(t(3, 4), t(3, dtype=torch.int64), t(2)),
    "gather shape": lambda t: t(2, 3).gather(1, t(5, 3, dtype=torch.int64)),
    "scatter source": lambda t: t(4, 3).scatter_(0, t(4, 3, dtype=torch.int64), t(2, 3)),
    "scatter shape": lambda t: t(4, 3).scatter_add_(0, t(4, 5, dtype=torch.int64), t(4, 5)),
    "index_put values": lambda t: t(4, 3).index_put_((t(2, dtype=torch.int64),), t(3, 3)),
    "mask shape": lambda t: t(4)[t(3, dtype=torch.bool)],
    "norm weight": lambda t: functional.layer_norm(t(2, 3), (3,), t(4)),
    "running statistics": lambda t: functional.batch_norm(t(2, 3), t(2), t(2), training=True),
    "pool window": lambda t: functional.max_pool2d(t(1, 1, 2, 2), 3),
    "list lengths": lambda t: torch._foreach_add_([t(2), t(2)], [t(2)]),
    "expanded target": lambda t: t(1).expand(3).add_(t(3)),
    "partial overlap": lambda t: (x := t(4))[1:].add_(x[:-1]),
    "overflowing fill": lambda t: t(3, dtype=torch.int8).fill_(300),
    "overflowing half": lambda t: t(3, dtype=torch.float16).masked_fill(t(3, dtype=torch.bool), -1e9),
    "probability": lambda t: t(3).bernoulli_(1.5),
    "negative size": lambda t: t(3).new_empty(-1),
}


@pytest.mark.parametrize("call", WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_wrong_shapes_and_dtypes_raise_as_on_the_cpu(call):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as on_cpu:
        call(lambda *shape, dtype=None: torch.ones(shape, dtype=dtype))
    with pytest.raises(on_cpu.type) as on_device:
        call(ones)
    assert "no device kernel" not in str(on_device.value)


INDEXED = {
    "embedding": lambda x, index: functional.embedding(index, x),
    "index_select": lambda x, index: x.index_select(0, index),
    "index": lambda x, index: x[index],
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "cross_entropy": lambda x, index: functional.cross_entropy(x, index),
    "scatter": lambda x, index: x.scatter_(0, index[:, None].expand(4, 4), ones(4, 4, device=x.device)),
    "scatter a number": lambda x, index: x.scatter_(1, index[:, None], 1.0),
    "scatter_add": lambda x, index: x.scatter_add_(0, index[:, None].expand(4, 4), ones(4, 4, device=x.device)),
    "index_put": lambda x, index: x.index_put_((index,), ones(4, device=x.device)),
    "index_put accumulating": lambda x, index: x.index_put_((index,), ones(4, device=x.device), accumulate=True),
    "index_add": lambda x, index: x.index_add_(0, index, ones(4, 4, device=x.device)),
    "index_copy": lambda x, index: x.index_copy_(0, index, ones(4, 4, device=x.device)),
}


def assert_rejects_index(use, bad, device=NATIVE):
    surroundings = torch.zeros(3, 4, 4).to(device)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for a dimension of size 4"):
        use(surroundings[1], torch.tensor([0, bad, 2, 3]).to(device)).cpu()
    assert not surroundings.cpu()[::2].any()
    good = torch.tensor([0, 1, 2, 3])
    torch.testing.assert_close(use(ones(4, 4, device=device), good.to(device)).cpu(), use(torch.ones(4, 4), good))


@pytest.mark.parametrize("bad", [4, -5, 1 << 32, -(1 << 63)])
@pytest.mark.parametrize("name", INDEXED)
def test_index_out_of_range(name, bad):
    assert_rejects_index(INDEXED[name], bad)


@pytest.mark.parametrize("name", ["embedding", "scatter_add"])
def test_index_out_of_range_on_the_minimal_profile(name):
    assert_rejects_index(INDEXED[name], 4, MINIMAL)


@pytest.mark.parametrize("name", [name for name in INDEXED if name != "index" and "index_put" not in name])
def test_only_subscripts_count_from_the_end(name):
    assert_rejects_index(INDEXED[name], -1)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder])
def test_integer_division(divide):
    lowest = torch.tensor([-(1 << 63), 7]).to(NATIVE)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(lowest, torch.tensor([1, 0]).to(NATIVE)).cpu()
    expected = [-(1 << 63), -4] if divide is torch.floor_divide else [0, -1]
    assert divide(lowest, torch.tensor([-1, -2]).to(NATIVE)).tolist() == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.float64).to(MINIMAL),
        lambda: torch.zeros(2, dtype=torch.float64, device=MINIMAL),
        lambda: ones(2, device=MINIMAL).double(),
        lambda: ones(2, device=MINIMAL).sum(dtype=torch.float64),
    ],
)
def test_float64_where_the_device_has_none(make):
    with pytest.raises(TypeError, match=r"has no float64.*\.float\(\)"):
        make()


def test_float64_on_the_host_converts_for_a_device_without_it():
    doubles = torch.tensor([1.5, 2.5], dtype=torch.float64)
    moved = doubles.to(MINIMAL, torch.float32)
    assert torch.equal((moved * doubles[0]).to("cpu", torch.float64), doubles * 1.5)


@pytest.mark.parametrize(
    "make", [lambda: torch.empty(1 << 42, device=NATIVE), lambda: ones(1).expand(1 << 21, 1 << 21).contiguous()]
)
def test_out_of_memory(make):
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch"):
        make()
    assert (ones(2) + ones(2)).tolist() == [2, 2]


def test_strict_mode_refuses_the_cpu():
    with pytest.raises(NotImplementedError, match=r"cpu_only::sine.*ANYGPU_STRICT"):
        cpu_only.sine(ones(3))


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("ANYGPU_STRICT")
    monkeypatch.setattr(fallback, "_warned", set())


def test_the_fallback_warns_once_for_each_operator(lenient):
    values = torch.rand(5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (cpu_only.sine, cpu_only.cosine):
            for length in (5, 3):
                result = function(values[:length].to(NATIVE))
                assert result.device == torch.device(NATIVE)
                assert torch.equal(result.cpu(), function(values[:length]))
    assert [warning.category for warning in caught] == [fallback.FallbackWarning] * 2
    assert all(warning.filename == __file__ for warning in caught)


@pytest.mark.filterwarnings("ignore::anygpu.backend.fallback.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: cpu_only.sine_(x.t()[1:]),
        lambda x: cpu_only.sine(x, out=x.new_empty(0)),
        lambda x: torch.view_as_complex(x.view(8, 2)).conj().resolve_conj().imag,
    ],
)
def test_the_fallback_computes_and_writes_back(lenient, function):
    host = torch.rand(4, 4)
    moved = host.to(NATIVE)
    torch.testing.assert_close([function(moved).cpu(), moved.cpu()], [function(host), host])


def test_float64_on_the_way_to_another_dtype_falls_back(lenient):
    with pytest.warns(fallback.FallbackWarning, match="float64"):
        larger = torch.arange(3).to(MINIMAL) > torch.tensor(1.5, dtype=torch.float64)
    assert larger.tolist() == [False, False, True]

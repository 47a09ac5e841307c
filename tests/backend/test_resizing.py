"""New sizes are served from templates, by the very Plans that tracing would give."""

import collections
import contextlib
import random
import warnings

import pytest
import torch
from support import AMPERE, HOPPER, MINIMAL, NATIVE
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from anygpu.backend import planning, resizing, tensor_plan
from anygpu.backend.library import KERNELS, KEY
from anygpu.backend.operators import table
from anygpu.backend.private.symbols import SymbolicTape
from anygpu.compiler import plan_cache
from anygpu.families import first_use


@pytest.fixture
def traces(monkeypatch):
    """The operators that are traced, in a process that has no Plans and no templates."""
    for cache in plan_cache._caches.values():
        cache.clear()
    traced, original = [], planning._traced
    monkeypatch.setattr(planning, "_traced", lambda call, *rest: traced.append(call.op) or original(call, *rest))
    return traced


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.mixer = nn.Embedding(23, 16), nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens) + torch.arange(tokens.size(1), device=tokens.device)[:, None] / 99)
        heads = self.mixer(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = functional.gelu(functional.scaled_dot_product_attention(*heads, is_causal=True))
        return functional.cross_entropy(x.transpose(1, 2).reshape(-1, 16), tokens.flatten() % 16)


def gradients(device, length):
    torch.manual_seed(length)
    layer = Layer().to(device)
    layer(torch.randint(23, (3, length)).to(device)).backward()
    return [parameter.grad.cpu() for parameter in layer.parameters()]


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_fused")
def test_training_at_new_lengths_soon_traces_next_to_nothing(traces):
    gradients(NATIVE, 33)
    operators, lengths = len(traces), range(51, 63)
    for length in range(34, lengths.start):
        gradients(NATIVE, length)
    traces.clear()
    from_templates = [gradients(NATIVE, length) for length in lengths]
    assert len(traces) < operators / 2
    torch.testing.assert_close(from_templates, [gradients("cpu", length) for length in lengths])
    for length, found in list(zip(lengths, from_templates, strict=True))[::4]:
        for cache in plan_cache._caches.values():
            cache.clear()
        assert all(map(torch.equal, gradients(NATIVE, length), found))


@pytest.mark.parametrize("device", [NATIVE, MINIMAL])
@pytest.mark.usefixtures("nothing_fused")
def test_a_growing_cache_and_its_wrong_calls(traces, device):
    caches = {each: torch.ones(2, 40, 8, device=each) for each in (device, "cpu")}
    for step in range(24):
        if step == 12:
            traces.clear()
        row = torch.randn(2, 1, 8)
        caches = {each: torch.cat([cache, row.to(each)], 1) * cache.size(1) % 7 for each, cache in caches.items()}
        torch.testing.assert_close(caches[device].cpu(), caches["cpu"])
    assert len(traces) <= 4
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        torch.cat([caches[device], torch.ones(3, 1, 8, device=device)], 1)


def test_an_exponent_with_a_kernel_of_its_own_keeps_that(traces):
    x = torch.rand(300, 5).to(NATIVE)
    norms = [torch.linalg.vector_norm(x, order, 1).cpu() for order in (*range(20, 28), 3)]
    for cache in plan_cache._caches.values():
        cache.clear()
    assert torch.equal(torch.linalg.vector_norm(x, 3, 1).cpu(), norms[-1])


@pytest.fixture
def only_planning(monkeypatch):
    monkeypatch.setattr(first_use, "is_at_hand", lambda *_: False)
    monkeypatch.setattr(tensor_plan.TensorPlan, "prepare", lambda _: None)


def resized(arguments, device, sizes):
    """Tensors on the device with the same order of dimensions, and with `sizes` for the old sizes."""

    def convert(value):
        if isinstance(value, torch.Tensor):
            order = sorted(range(value.ndim), key=lambda dim: -value.stride(dim))
            return torch.empty_permuted([sizes(each) for each in value.shape], order, dtype=value.dtype, device=device)
        return torch.device(device) if isinstance(value, torch.device) else value

    args, kwargs = tree_map(convert, arguments)
    return tuple(args), kwargs


def planned(op, args, kwargs):
    """The call, its pattern and its sizes, and its outline if it has one."""
    call, key, outlines = planning.Call(op, args, kwargs, table.takes_late_floats(op)), [], []
    tensor_plan.describe([*args, *kwargs.values()], key, [], [], call.floats_are_late)
    planning.routine_for(*call[:4], observer=outlines.append)
    return call, *resizing._pattern_of(call, tuple(key)), outlines[0] if outlines else None


def outcomes(op, arguments, device, chance, tries=3):
    """Makes a template for some sizes, and holds it to the Plans for others, of which some do not fit together."""

    def scaled(extra):
        return lambda size: size if size < 2 else 3 * size + extra

    call, pattern, sizes, outline = planned(op, *resized(arguments, device, scaled(first := chance.randrange(40))))
    if not outline:
        return
    with planning.dispatcher.plain_dispatch():
        try:
            recording = resizing._recording(call, outline, SymbolicTape(sizes, [size > 1 for size in sizes]))
        except Exception:
            yield "no template"
            return
    mappings = [scaled(first + chance.choice([1, 2, 4, 8, 16, 32, 64])) for _ in range(tries)]
    for mapping in (*mappings, lambda size: scaled(first + 4 * chance.randrange(2))(size)):
        _, other_pattern, other_sizes, other = planned(op, *resized(arguments, device, mapping))
        numbers = recording.replayed(other_sizes) if other_pattern is pattern else None
        if numbers is not None:
            assert other, f"{op} has no Plan for {other_sizes}"
            assert other.plan.measures() == (outline.plan.measures()[0], numbers), f"{op}: {sizes} to {other_sizes}"
        yield "refused" if numbers is None else "served"


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [*filter(torch.is_tensor, tree_leaves((args, kwargs)))]
        can_grow = tensors and all(each.layout == torch.strided and each.ndim <= 4 for each in tensors)
        if can_grow and table.is_traced(op) and (op, KEY) not in KERNELS:
            self.calls[op].append((args, kwargs or {}))
        return op(*args, **kwargs or {})


def tally(calls, device, each):
    chance, counts = random.Random(0), collections.Counter()
    for op, arguments in calls.items():
        for chosen in chance.sample(arguments, min(each, len(arguments))):
            counts.update(outcomes(op, chosen, device, chance))
    print(counts)
    return counts


@pytest.mark.parametrize("device", [NATIVE, pytest.param(MINIMAL, marks=pytest.mark.slow), HOPPER])
@pytest.mark.usefixtures("only_planning")
def test_templates_give_the_plans_of_a_training_step(device):
    with Recorder() as recorder:
        gradients("cpu", 9)
    counts = tally(recorder.calls, device, 1)
    assert counts["served"] > 3 * counts["no template"] + 10


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", [NATIVE, AMPERE])
@pytest.mark.usefixtures("only_planning")
def test_templates_give_the_plans_of_all_operators(device):
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = Recorder()
    for info in op_db:
        if torch.float32 in info.supported_dtypes("cpu"):
            for sample, _ in zip(info.sample_inputs("cpu", torch.float32), range(8), strict=False):
                # Some need CUDA.
                with contextlib.suppress(Exception), recorder, warnings.catch_warnings(action="ignore"):
                    info(sample.input, *sample.args, **sample.kwargs)
    assert tally(recorder.calls, device, 2)["served"] > 500

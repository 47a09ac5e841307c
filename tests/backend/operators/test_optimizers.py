"""Optimizers, operators over lists of tensors, and loss scaling."""

import functools

import pytest
import torch
from support import MINIMAL, NATIVE
from torch import nn, optim

SHAPES = [(40, 33), (33,), (), (0, 3), (4, 3, 2, 2)]


def random_tensors(device, seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def on_host(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


def assert_same_as_on_cpu(run, device=NATIVE):
    torch.testing.assert_close(on_host(run(device)), run("cpu"), equal_nan=True)


def set_gradients(parameters, seed):
    gradients = random_tensors(parameters[0].device, seed, [parameter.shape for parameter in parameters])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient


def trained(kind, settings, device):
    parameters = random_tensors(device, 0)
    # The reference is the CPU's plainest form.
    optimizer = kind(
        parameters, **{"lr": 0.1} | settings | ({"fused": None} if device == "cpu" and "fused" in settings else {})
    )
    for step in range(1, 4):
        set_gradients(parameters, step)
        optimizer.step()
    return parameters


def launches(function):
    before = torch.anygpu.kernel_stats()["launched"]
    function()
    return torch.anygpu.kernel_stats()["launched"] - before


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        (optim.AdamW, {}),
        (optim.Adam, {"weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.5), "eps": 1}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (optim.Adagrad, {"lr_decay": 0.1}),
        (optim.SGD, {"fused": True}),
        (optim.SGD, {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (optim.SGD, {"fused": True, "momentum": 0.9, "dampening": 0.3, "maximize": True}),
        (optim.Adam, {"fused": True, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        (optim.AdamW, {"fused": True, "weight_decay": 0.1}),
        (optim.AdamW, {"fused": True, "betas": (0.0, 0.5), "lr": torch.tensor(0.1)}),
    ],
)
def test_steps_match_the_cpu(kind, settings):
    assert_same_as_on_cpu(functools.partial(trained, kind, settings))


@pytest.mark.parametrize("irregularity", ["none", "skipped", "overlapping", "on the host"])
def test_the_default_step_of_adam_leaves_the_state_that_the_cpu_does(irregularity):
    def run(device):
        parameters = random_tensors(device, 0, SHAPES[:2])
        parameters[1] = parameters[1].cpu() if irregularity == "on the host" else parameters[1]
        if irregularity == "overlapping":
            parameters[1] = parameters[0][0]
        optimizer = optim.AdamW(parameters, lr=0.1, foreach=device != "cpu", weight_decay=0)
        for step in range(3):
            for parameter in parameters:
                set_gradients([parameter], step)
            if irregularity == "skipped" and step == 1:
                parameters[0].grad = None
            version = parameters[1]._version
            optimizer.step()
            assert parameters[1]._version > version
        assert all(state["step"].is_cpu for state in optimizer.state.values())
        return parameters + [each for state in optimizer.state.values() for each in state.values()]

    assert_same_as_on_cpu(run)


@pytest.mark.parametrize(("settings", "most"), [({}, 12), ({"amsgrad": True}, 48), ({"fused": True}, 20)])
def test_a_step_takes_few_launches(settings, most):
    parameters = random_tensors(NATIVE, 0, [(40, 33), (33,)] * 24)
    optimizer = optim.AdamW(parameters, **settings)
    set_gradients(parameters, 1)
    optimizer.step()
    assert launches(optimizer.step) <= most
    assert launches(lambda: nn.utils.clip_grad_norm_(parameters, 1.0)) <= 20


@pytest.mark.parametrize("settings", [{}, {"fused": True}])
@pytest.mark.usefixtures("nothing_fused")
def test_new_batch_sizes_and_scalars_need_no_program(settings):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).to(NATIVE)
    optimizer = optim.AdamW(model.parameters(), **settings)

    def programs_after_step(batch, scalar):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = scalar / 100
        labels = torch.randint(16, (batch,)).to(NATIVE)
        nn.functional.cross_entropy(model(torch.randn(batch, 16).to(NATIVE) * scalar), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), scalar)
        optimizer.step()
        stats = torch.anygpu.kernel_stats()
        return stats["compiled"], stats["loaded"]

    assert programs_after_step(32, 0.5) == programs_after_step(29, 0.7) == programs_after_step(48, 3.0)


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 2.0),
        lambda parameters: nn.utils.clip_grad_norm_(parameters[:2], 2.0, norm_type=float("inf")),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.5),
    ],
)
def test_clipping(clip):
    def run(device):
        parameters = random_tensors(device, 0)
        set_gradients(parameters, 1)
        norm = clip(parameters)
        return [parameter.grad for parameter in parameters] + ([] if norm is None else [norm])

    assert_same_as_on_cpu(run)


ALIASED = {
    "listed twice": lambda a, b, c: torch._foreach_add_([a, b, a], 1.5),
    "with itself": lambda a, b, c: torch._foreach_mul_([a, b], [a, b]),
    "reads an earlier result": lambda a, b, c: torch._foreach_add_([a, b], [b, a]),
    "shared input": lambda a, b, c: torch._foreach_add_([a, b], [c, c]),
    "overlapping slices": lambda a, b, c: torch._foreach_mul_([a[:600], a[400:]], 2.0),
    "slices of one buffer": lambda a, b, c: torch._foreach_add_([a[:200], a[200:400]], [a[400:600], a[600:800]]),
    "factor in the list": lambda a, b, c: torch._foreach_mul_([b, a[0], c], a[0]),
    "copies in a chain": lambda a, b, c: torch._foreach_copy_([a, b], [c, a]),
}


@pytest.mark.parametrize("update", ALIASED.values(), ids=ALIASED)
def test_lists_that_share_memory_update_in_order(update):
    def run(device):
        tensors = random_tensors(device, 0, [(1000,)] * 3)
        update(*tensors)
        return tensors

    assert_same_as_on_cpu(run)


def test_foreach_copy_converts_in_one_launch_and_crosses_devices():
    sources = random_tensors(NATIVE, 0, [(50,)] * 8)
    halves, hosts = ([torch.empty(50, dtype=torch.float16, device=each) for _ in sources] for each in (NATIVE, "cpu"))
    assert launches(lambda: torch._foreach_copy_(halves, sources)) == 1
    torch._foreach_copy_(hosts, halves)
    torch.testing.assert_close(hosts, [source.half() for source in on_host(sources)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("device", "make_optimizer"),
    [
        (NATIVE, functools.partial(optim.AdamW, lr=0.1)),
        (NATIVE, functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True)),
        (MINIMAL, functools.partial(optim.AdamW, lr=0.1, fused=True)),
    ],
)
def test_grad_scaler_skips_overflows_and_adapts_its_scale(device, make_optimizer):
    def run(device):
        parameters = random_tensors(device, 0, SHAPES[:3])
        optimizer = make_optimizer(parameters, **{"fused": None} if device == "cpu" else {})
        scaler, scales = torch.amp.GradScaler(torch.device(device).type, init_scale=4.0, growth_interval=2), []
        for step, fault in enumerate([float("inf"), 0, 0, float("nan"), 0]):
            scales.append(scaler.scale(torch.ones(()).to(device)))
            set_gradients(parameters, step)
            parameters[1].grad[-1:].copy_(torch.tensor([fault]))
            scaler.step(optimizer)
            scaler.update()
        assert [scale.item() for scale in scales] == [4, 2, 2, 4, 2]
        return parameters

    assert_same_as_on_cpu(run, device)

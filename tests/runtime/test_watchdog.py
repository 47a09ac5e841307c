"""Long launches go in parts on a GPU that may drive a display."""

from dataclasses import replace

import pytest
import torch
from support import MINIMAL, results
from torch.nn import functional
from workloads import _add, download, upload

from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import discovery, watchdog
from anygpu.runtime.device import Device
from anygpu.runtime.launch import Launch
from anygpu.runtime.profiling import Work

WATCHED = Capabilities(compute_units=24, has_watchdog=True)


def counting(groups, block=None):
    return KernelCall(_add, (Buffer(block, int32), Parameter(1)), groups, 1)


def test_only_long_launches_under_a_watchdog_are_split():
    call, budget = counting(10_000), watchdog.budget(WATCHED)
    for work, capabilities in [(Work("", 0, budget), WATCHED), (Work("", 0, 99 * budget), Capabilities())]:
        assert watchdog.in_parts(call, work, capabilities) == [(call, work)]


@pytest.mark.parametrize("work", [Work("", 0, 2 * 8192**3), Work("", 64 << 30, 0)], ids=["arithmetic", "memory"])
def test_parts_keep_to_the_budget_share_a_program_and_run_each_group_once(device, work):
    block = upload(device, [0] * 4100)
    parts = watchdog.in_parts(counting(4099, block), work, WATCHED)
    assert max(watchdog.cost(each) for _, each in parts) <= watchdog.budget(WATCHED)
    assert len({call.key for call, _ in parts}) == 1
    for call, _ in parts:
        device.run(call)
    assert download(device, block, 4100) == [1] * 4099 + [0]


def test_the_driver_gets_long_launches_one_by_one(device, monkeypatch):
    watched = Device(replace(device.description, capabilities=replace(device.capabilities, has_watchdog=True)))
    block, constants, flushes = upload(watched, [0]), [], []
    call, flush = counting(1, block), type(watched._queue).flush
    monkeypatch.setattr(type(watched._queue), "flush", lambda queue: flushes.append(flush(queue)))
    work = Work("", 0, watchdog.budget(watched.capabilities))
    launches = [Launch(watched.programs.kernels([call])[0], call, {block: -2}, constants, work) for _ in range(5)]
    watched.launch(launches, [*constants, block.buffer, block.offset])
    assert (len(flushes), download(watched, block, 1)) == (5, [5])


# Plans are kept by shape, so no other test may use these.
OPERATORS = {
    "element-wise": (torch.mul, (37, 1013), (37, 1013)),
    "product": (torch.bmm, (19, 67, 23), (19, 23, 71)),
    "softmax": (lambda x: x.softmax(1), (83, 1031)),
    "convolution": (functional.conv2d, (11, 3, 23, 19), (5, 3, 3, 3)),
    "attention": (lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True), (7, 3, 67, 16)),
    "sparse": (lambda a, b: (a * (a > 1)).to_sparse_csr() @ b, (1019, 53), (53, 36)),
}


@pytest.mark.parametrize(
    "name", [name if name == "element-wise" else pytest.param(name, marks=pytest.mark.slow) for name in OPERATORS]
)
def test_operators_give_the_same_in_parts(monkeypatch, name):
    function, *shapes = OPERATORS[name]
    inputs, device = [torch.randn(shape) for shape in shapes], discovery.open_device(1)
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, has_watchdog=True))
    # Only the operator's main kernel is long, since each kernel in parts is one more program.
    monkeypatch.setattr(watchdog, "budget", lambda _: 200_000)
    with torch.anygpu.profile(MINIMAL) as profile:
        actual = results(function, inputs, MINIMAL, gradients=False)
    assert sum("first_group" in run.source and "part_kernel" in run.source for run in profile.kernels) > 1
    torch.testing.assert_close(actual, results(function, inputs, "cpu", gradients=False), atol=1e-4, rtol=1e-4)

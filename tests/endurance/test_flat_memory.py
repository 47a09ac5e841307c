"""Long runs with changing shapes take no more and more memory."""

import gc
import random

import psutil
import pytest
import torch
from support import NATIVE

STEPS = 10_000


def memory_along(batches, marks):
    """After each step in `marks`: the host's resident bytes, the device's reserved and allocated ones, and programs."""
    layer = torch.nn.Linear(16, 8).to(NATIVE)
    optimizer, data = torch.optim.AdamW(layer.parameters(), fused=True), torch.randn(max(batches), 16)
    for number, batch in enumerate(batches, 1):
        optimizer.param_groups[0]["lr"] = 1 / (100 + number)
        optimizer.zero_grad()
        layer(data[:batch].to(NATIVE)).tanh().sum().backward()
        optimizer.step()
        if number in marks:
            torch.anygpu.synchronize()
            gc.collect()
            stats = torch.anygpu.kernel_stats()
            on_device = torch.anygpu.memory_reserved(), torch.anygpu.memory_allocated()
            yield psutil.Process().memory_info().rss, *on_device, stats["compiled"] + stats["loaded"]


def assert_flat(batches, settled, host_bytes):
    gc.collect()
    (early_host, *early), (late_host, *late) = memory_along(batches, {settled, STEPS})
    print(f"host {early_host >> 10} -> {late_host >> 10} KiB; device and programs {early} -> {late}")
    assert late == early
    assert late_host - early_host < host_bytes


@pytest.mark.slow
def test_shapes_that_recur():
    sizes = range(100, 1100, 5)
    assert_flat([*sizes, *random.Random(0).choices(sizes, k=STEPS - len(sizes))], settled=2000, host_bytes=4 << 20)


@pytest.mark.exhaustive
def test_a_new_shape_at_every_step():
    """Plans take more of the host's memory until each operator has 2,048."""
    assert_flat(random.Random(0).sample(range(100, 100 + STEPS), STEPS), settled=4000, host_bytes=16 << 20)

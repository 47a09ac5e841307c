"""Order, threads and the bound on queued work."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from workloads import add, download, spin, upload

from anygpu.runtime import device as device_module
from anygpu.runtime import staging


@pytest.mark.parametrize("count", [4, 1 << 18], ids=["small", "large"])
def test_a_write_takes_its_turn_and_leaves_its_source_free(device, count):
    block, numbers = upload(device, np.zeros(count)), np.full(count, 5, np.int32)
    spin(device, upload(device, [0, 0]), 10_000_000)
    add(device, block, count, 100)
    device.write(block, 0, numbers)
    numbers[:] = -1
    add(device, block, count, 1)
    assert download(device, block, count) == [6] * count


def test_large_writes_wait_for_no_kernel_until_they_hold_too_much(device, monkeypatch):
    count = 1 << 18
    monkeypatch.setattr(staging, "_MOST_SENDING_BYTES", 10 * count)
    blocks = [upload(device, np.zeros(count)) for _ in range(3)]
    device.empty_cache()
    spin(device, upload(device, [0, 0]), 400_000_000)
    add(device, blocks[0], count, 1)
    slow_kernel_done, has_waited = device.marker(), []
    for number, block in enumerate(blocks):
        device.write(block, 0, np.full(count, number, np.int32))
        has_waited.append(device.has_reached(slow_kernel_done))
    assert has_waited == [False, False, True]
    assert [set(download(device, block, count)) for block in blocks] == [{0}, {1}, {2}]


def test_a_large_write_waits_if_the_driver_has_no_stage_for_it(device, monkeypatch):
    def refuse(_):
        raise MemoryError

    count = 1 << 18
    block = upload(device, np.zeros(count))
    device.empty_cache()
    monkeypatch.setattr(device.stages, "_create", refuse)
    spin(device, upload(device, [0, 0]), 100_000_000)
    device.write(block, 0, np.full(count, 7, np.int32))
    assert set(download(device, block, count)) == {7}


def test_a_copy_and_a_marker_take_their_turns(device):
    source, destination = upload(device, [1, 2]), upload(device, [0, 0])
    add(device, source, 2, 10)
    device.copy(source, destination, 8)
    add(device, source, 2, 10)
    device.marker().wait()
    assert download(device, destination, 2) + download(device, source, 2) == [11, 12, 21, 22]


def test_threads_that_share_a_kernel_keep_their_own_arguments(device):
    def count_by(amount):
        block = upload(device, [0] * 8)
        for _ in range(1000):
            add(device, block, 8, amount)
        return download(device, block, 8)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            totals = list(pool.map(count_by, [1, 2, 3, 4]))
    finally:
        sys.setswitchinterval(interval)
    assert totals == [[1000 * amount] * 8 for amount in [1, 2, 3, 4]]


@pytest.mark.parametrize("command", ["launch", "write", "copy"])
def test_the_host_never_runs_far_ahead_of_the_device(device, command):
    counter, other, numbers = upload(device, [0, 0]), upload(device, [0, 0]), np.zeros(2, np.int32)
    queue = {
        "launch": lambda: add(device, other, 2, 1),
        "write": lambda: device.write(other, 0, numbers),
        "copy": lambda: device.copy(counter, other, 8),
    }[command]
    queue()
    spin(device, counter, 400_000_000)
    slow_kernel_done = device.marker()
    for _ in range((device_module._QUEUED_BATCHES + 2) * device_module._BATCH_COMMANDS):
        queue()
    assert device.has_reached(slow_kernel_done)
    device.synchronize()

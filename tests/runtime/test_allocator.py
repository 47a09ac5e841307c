import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import torch
from support import MINIMAL, NATIVE
from workloads import computes

from anygpu.runtime.allocator import GUARD_BYTES, Allocator
from anygpu.runtime.device import Device
from anygpu.runtime.errors import OutOfDeviceMemory

MIB = 1 << 20


@dataclass(eq=False)
class FakeBuffer:
    size: int


def assert_apart(blocks):
    ordered = sorted(blocks, key=lambda block: (id(block.buffer), block.offset))
    for first, second in itertools.pairwise(ordered):
        assert first.buffer is not second.buffer or first.offset + first.size <= second.offset


def churn(allocator, seed, steps, empties_cache=True):
    """Random requests of all scales. Yields the live blocks after each."""
    chance, live = random.Random(seed), []
    for _ in range(steps):
        action = chance.random()
        if empties_cache and action < 0.02:
            allocator.empty_cache()
        elif live and action < 0.5:
            allocator.release(live.pop(chance.randrange(len(live))))
        else:
            wanted = chance.choice([0, 100, 4096, int(2 ** chance.uniform(0, 23))])
            block = allocator.allocate(wanted)
            assert wanted <= block.size <= wanted + 256
            assert block.offset % 256 == 0
            assert GUARD_BYTES <= block.offset <= block.buffer.size - GUARD_BYTES - block.size
            live.append(block)
        yield live


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_the_statistics_follow_them(seed):
    allocator, peak = Allocator(FakeBuffer, 16 * MIB, 1 << 40), 0
    for live in churn(allocator, seed, 1500):
        assert_apart(live)
        in_use = sum(block.size for block in live)
        peak = max(peak, in_use)
        assert (allocator.allocated, allocator.peak_allocated) == (in_use, peak)
        assert in_use <= allocator.reserved <= allocator.peak_reserved
        assert all(block.buffer.size <= 16 * MIB for block in live)
    allocator.empty_cache()
    assert allocator.reserved == sum(buffer.size - 2 * GUARD_BYTES for buffer in {block.buffer for block in live})
    for block in live:
        allocator.release(block)
    allocator.empty_cache()
    allocator.reset_peaks()
    assert allocator.allocated == allocator.reserved == allocator.peak_allocated == allocator.peak_reserved == 0


def test_threads_get_separate_blocks():
    allocator = Allocator(FakeBuffer, 16 * MIB, 1 << 40)
    with ThreadPoolExecutor(4) as pool:
        kept = pool.map(lambda seed: list(churn(allocator, seed, 10_000))[-1], range(4))
    live = list(itertools.chain(*kept))
    assert_apart(live)
    assert allocator.allocated == sum(block.size for block in live)


def test_a_repeated_step_stops_asking_the_driver():
    allocator, created = Allocator(FakeBuffer, 1 << 30, 1 << 40), []
    for _ in range(8):
        *_, live = churn(allocator, 0, 500, empties_cache=False)
        for block in live:
            allocator.release(block)
        created.append(allocator.segments_created)
    assert created[-1] == created[3]


def test_cached_blocks_make_way_before_memory_runs_out():
    allocator = Allocator(FakeBuffer, 1 << 30, 8 * MIB)
    blocks = [allocator.allocate(4096) for _ in range(8 * MIB // 4096)]
    with pytest.raises(OutOfDeviceMemory, match=r"8\.00 MiB in use .* use a smaller batch"):
        allocator.allocate(1)
    for block in blocks:
        allocator.release(block)
    assert allocator.allocate(8 * MIB).size == allocator.allocated == 8 * MIB


def test_memory_that_was_set_aside_makes_way_too():
    allocator = Allocator(FakeBuffer, 1 << 30, 8 * MIB)
    with allocator.setting_aside(MIB):
        allocator.relieve = lambda: allocator.take_back(MIB)
    assert allocator.allocate(8 * MIB).size == allocator.reserved == 8 * MIB


def test_a_driver_that_refuses_a_generous_buffer_is_asked_for_an_exact_one():
    def create(size):
        if size > MIB:
            raise MemoryError
        return FakeBuffer(size)

    allocator = Allocator(create, 1 << 30, 1 << 30)
    assert allocator.allocate(1024).size == allocator.reserved == 1024
    with pytest.raises(OutOfDeviceMemory, match="out of memory"):
        allocator.allocate(2 * MIB)
    assert allocator.allocated == allocator.reserved == 1024


def test_no_buffer_exceeds_the_drivers_limit():
    allocator = Allocator(FakeBuffer, MIB, 1 << 30)
    assert allocator.allocate(MIB - 2 * GUARD_BYTES).buffer.size == MIB
    with pytest.raises(OutOfDeviceMemory, match="allows in one buffer"):
        allocator.allocate(MIB - 2 * GUARD_BYTES + 1)


@pytest.mark.parametrize("kind", ["CPU", "discrete GPU"])
def test_a_real_drivers_refusal_leaves_the_device_usable(device, kind):
    boundless = replace(device.capabilities, buffer_bytes=1 << 60, memory_bytes=1 << 60)
    opened = Device(replace(device.description, kind=kind, capabilities=boundless))
    with pytest.raises(OutOfDeviceMemory, match="out of memory"):
        opened.allocator.allocate(1 << 50)
    assert computes(opened)


def test_pytorch_sees_its_own_error_for_a_tensor_beyond_the_limit():
    with pytest.raises(torch.OutOfMemoryError, match="allows in one buffer"):
        torch.empty(1 << 31, dtype=torch.uint8, device=MINIMAL)


def test_pytorch_sees_the_statistics():
    tensor = torch.empty(256 * MIB, dtype=torch.uint8, device=NATIVE)
    allocated = torch.anygpu.memory_allocated(NATIVE)
    assert 256 * MIB <= allocated <= torch.anygpu.memory_reserved(NATIVE)
    del tensor
    assert torch.anygpu.memory_allocated(NATIVE) <= allocated - 256 * MIB
    assert torch.anygpu.max_memory_allocated(NATIVE) >= allocated

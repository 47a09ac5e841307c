"""`torch.anygpu`: what `torch.cuda` offers, under the same names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from anygpu.backend.deferring import queue
from anygpu.backend.device import devices, generators, streams
from anygpu.backend.device.devices import DeviceLike
from anygpu.runtime import discovery
from anygpu.runtime.allocator import Allocator
from anygpu.runtime.profiling import Profile


def device_count() -> int:
    return len(discovery.inventory().descriptions)


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return bool(discovery.opened_devices())


def init() -> None:
    devices.opened(None)


def current_device() -> int:
    return devices.current.index


def set_device(device: DeviceLike) -> None:
    """Choose what "anygpu" without an index means on this thread."""
    index = devices.index_of(device)
    if index >= 0:
        discovery.describe(index)
        devices.current.index = index


class device(contextlib.AbstractContextManager[None]):
    """Makes a device the current one for a block."""

    def __init__(self, device: DeviceLike) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._device)

    def __exit__(self, *error: object) -> None:
        devices.current.index = self._previous


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the device, and raise any index error that its kernels met."""
    if is_initialized():
        devices.flushed(device).synchronize()
    else:
        # PyTorch's profiler and timer call this around work on the CPU, which is no reason to open a device.
        discovery.describe(devices.index_of(device))


class DeviceProperties(NamedTuple):
    name: str
    kind: str
    vendor: str
    driver: str
    total_memory: int
    multi_processor_count: int
    has_float64: bool


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    found = discovery.describe(devices.index_of(device))
    limits = found.capabilities
    return DeviceProperties(
        found.name, found.kind, found.vendor, found.driver, limits.memory_bytes, limits.compute_units, limits.float64
    )


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name


def is_bf16_supported(including_emulation: bool = True) -> bool:
    instructions = discovery.describe(current_device()).capabilities.instructions
    return including_emulation or any(name.endswith("bfloat16") for name in instructions)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _allocator(device: DeviceLike) -> Allocator:
    return devices.flushed(device).allocator


def memory_allocated(device: DeviceLike = None) -> int:
    return _allocator(device).allocated


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _allocator(device).peak_allocated


def memory_reserved(device: DeviceLike = None) -> int:
    return _allocator(device).reserved


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _allocator(device).peak_reserved


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    _allocator(device).reset_peaks()


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    allocator = _allocator(device)
    return {
        "allocated_bytes.all.current": allocator.allocated,
        "allocated_bytes.all.peak": allocator.peak_allocated,
        "reserved_bytes.all.current": allocator.reserved,
        "reserved_bytes.all.peak": allocator.peak_reserved,
        "segment.all.allocated": allocator.segments_created,
    }


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    _allocator(device).segments_created = 0


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    lines = (f"{name:28} {count:>16,}" for name, count in memory_stats(device).items())
    return "\n".join([f"Memory of anygpu:{devices.index_of(device)}", *lines])


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction must be from 0 to 1, but is {fraction}")
    _allocator(device).budget = int(fraction * get_device_properties(device).total_memory)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Free and total bytes. Not all drivers tell what other processes hold, so only this one's share counts."""
    allocator = _allocator(device)
    return allocator.budget - allocator.reserved, allocator.budget


def empty_cache() -> None:
    """Give the driver back every buffer that holds no tensor."""
    queue.flush()
    for opened in discovery.opened_devices():
        opened.empty_cache()


def kernel_stats(device: DeviceLike = None) -> dict[str, int]:
    """How many programs this process compiled and loaded from the disk, and how many kernels it launched."""
    opened = devices.flushed(device)
    return {"compiled": opened.programs.compiled, "loaded": opened.programs.loaded, "launched": opened.launch_count}


def float32_stats(device: DeviceLike = None) -> dict[str, int]:
    """How many blocks of compensated float32 products each way has served, modulo 2³²."""
    opened, counts = devices.flushed(device), np.empty(3, np.uint32)
    opened.read(opened.tally, 0, counts)
    return dict(zip(("two_pieces", "three_pieces", "plain"), counts.tolist(), strict=True))


@contextlib.contextmanager
def profile(device: DeviceLike = None) -> Iterator[Profile]:
    """Record each kernel that the block launches, compiled or eager: its time, bytes, operations and source."""
    result = Profile()
    with devices.flushed(device).profiling(result.kernels):
        try:
            yield result
        finally:
            queue.flush()


def manual_seed(seed: int) -> None:
    generators.default(current_device()).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    generators.seed_all(int(seed))


def seed() -> None:
    generators.default(current_device()).seed()


def seed_all() -> None:
    manual_seed_all(torch.Generator().seed())


def initial_seed() -> int:
    return generators.default(current_device()).initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return generators.default(devices.index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    generators.default(devices.index_of(device)).set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


Event, Stream, StreamContext = streams.Event, streams.Stream, streams.StreamContext
stream, set_stream = streams.stream, streams.set_stream
current_stream = default_stream = streams.current_stream


def is_current_stream_capturing() -> bool:
    return False


def _is_in_bad_fork() -> bool:
    """PyTorch asks before it seeds. Our generators are on the host, so they work in any process."""
    return False


#: `torch.utils.checkpoint` saves the random state only of a device that says this.
_initialized = True

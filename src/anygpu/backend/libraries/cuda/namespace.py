"""`torch.cuda`, served by `torch.anygpu`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from anygpu.backend.device import devices, generators, module
from anygpu.backend.device.devices import DeviceLike
from anygpu.backend.library import is_ours
from anygpu.backend.patches.registry import ALIAS, replace
from anygpu.runtime import discovery

#: `torch.cuda` has these, and all that its submodules have.
_OF_DEVICES = """StreamContext current_device current_stream default_stream device device_count device_of
    get_device_capability get_device_name get_device_properties init is_available is_bf16_supported
    is_current_stream_capturing is_initialized set_device set_stream stream synchronize"""
_OF_MEMORY = """empty_cache max_memory_allocated max_memory_cached max_memory_reserved mem_get_info memory_allocated
    memory_cached memory_reserved memory_stats memory_summary reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_per_process_memory_fraction"""
_OF_RANDOM = """get_rng_state get_rng_state_all initial_seed manual_seed manual_seed_all seed seed_all set_rng_state
    set_rng_state_all"""
_OLD_NAMES = {
    "max_memory_cached": "max_memory_reserved",
    "memory_cached": "memory_reserved",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}
_CUDA_STATE_BYTES = 16


def device_count() -> int:
    """Programs share their work evenly among CUDA's devices, so a lesser one counts only if it was asked for."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    found = discovery.inventory().descriptions
    if os.environ.get("ANYGPU_DEVICES"):
        return len(found)
    return len(list(itertools.takewhile(lambda description: description.name == found[0].name, found)))


def is_available() -> bool:
    return device_count() > 0


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """Programs ask in order to choose between bfloat16, from 8.0 on, and float16."""
    with module.device(device):
        return (8, 0) if module.is_bf16_supported(including_emulation=False) else (7, 0)


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    major, minor = get_device_capability(device)
    return SimpleNamespace(**module.get_device_properties(device)._asdict(), major=major, minor=minor)


def device_of(tensor: Any) -> contextlib.AbstractContextManager[None]:
    return module.device(tensor.device if is_ours(tensor) else None)


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    """A state from a checkpoint made on CUDA, a seed and an offset, becomes a seed."""
    if new_state.numel() == _CUDA_STATE_BYTES:
        seed, offset = new_state.cpu().view(torch.int64).tolist()
        generators.default(devices.index_of(device)).manual_seed(hash((seed, offset)))
    else:
        module.set_rng_state(new_state, device)


def get_rng_state_all() -> list[torch.Tensor]:
    return [module.get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


class _DefaultGenerators:
    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: int) -> torch.Generator:
        return generators.default(range(len(self))[index])

    def __iter__(self) -> Iterator[torch.Generator]:
        return map(generators.default, range(len(self)))


_OWN = device_count, device_of, get_device_capability, get_device_properties, is_available
_DIFFERENT = {each.__name__: each for each in (*_OWN, get_rng_state_all, set_rng_state, set_rng_state_all)}


@replace("torch.cuda.streams", "Event Stream", ALIAS)
@replace("torch.cuda.random", _OF_RANDOM, ALIAS)
@replace("torch.cuda.memory", _OF_MEMORY, ALIAS)
@replace("torch.cuda", f"Event Stream {_OF_DEVICES} {_OF_MEMORY} {_OF_RANDOM}", ALIAS)
def _counterpart(_: object, path: str) -> Any:
    """Becomes its counterpart in `torch.anygpu`."""
    return _served(path.rpartition(".")[2])


@functools.cache
def _served(name: str) -> Any:
    if name in _DIFFERENT:
        return _DIFFERENT[name]
    ours = getattr(module, _OLD_NAMES.get(name, name))
    # Dynamo refuses one function under two of the names that it has rules for.
    return ours if isinstance(ours, type) else functools.wraps(ours)(lambda *args, **kwargs: ours(*args, **kwargs))


@replace("torch.cuda", "default_generators", ALIAS)
def _default_generators(*_: object) -> _DefaultGenerators:
    """Holds the generators of our devices."""
    return _DefaultGenerators()


@replace("torch.cuda.profiler", "start stop", ALIAS)
@replace("torch.cuda.nvtx", "mark range_end range_pop range_push range_start", ALIAS)
@replace("torch.cuda", "ipc_collect", ALIAS)
def _without_effect(*_: object) -> Callable[..., None]:
    """Does nothing. It would leave a mark for NVIDIA's profilers, or free memory that other processes share."""
    return lambda *args, **kwargs: None

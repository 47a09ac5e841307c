"""From PyTorch's ways of naming a device to the runtime's devices."""

from __future__ import annotations

import threading
from typing import Any

import torch

from anygpu.backend.deferring import queue
from anygpu.backend.library import NAME
from anygpu.backend.patches import registry
from anygpu.families import first_use
from anygpu.runtime import discovery
from anygpu.runtime.device import Device

DeviceLike = torch.device | str | int | None


class _Current(threading.local):
    index = 0


current = _Current()
#: The other device types that mean ours.
aliases: set[str] = set()


def translated(value: Any) -> Any:
    """Our name for a device that is named by an alias. Anything else stays as it is."""
    if isinstance(value, str):
        kind, colon, index = value.partition(":")
        return NAME + colon + index if kind in aliases else value
    if type(value) is torch.device and value.type in aliases:
        return torch.device(NAME, value.index)
    return value


def index_of(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return current.index if device is None else device
    device = torch.device(translated(device))
    if device.type != NAME:
        raise ValueError(f"expected an anygpu device, but got {device}")
    return current.index if device.index is None else device.index


def opened(device: DeviceLike) -> Device:
    """Opens the device if need be. Every tensor's memory comes from here, so none precedes the first use's patches."""
    found = discovery.open_device(index_of(device), first_use.can_compute)
    registry.reach(registry.FIRST_USE)
    return found


def flushed(device: DeviceLike) -> Device:
    """The device, once it has been given every operator so far."""
    queue.flush()
    return opened(device)

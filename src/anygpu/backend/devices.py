"""From PyTorch's ways of naming a device to the runtime's devices."""

from __future__ import annotations

import threading

import torch

from anygpu.backend.library import NAME
from anygpu.runtime import discovery
from anygpu.runtime.device import Device

DeviceLike = torch.device | str | int | None


class _Current(threading.local):
    index = 0


current = _Current()


def index_of(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return current.index if device is None else device
    device = torch.device(device)
    if device.type != NAME:
        raise ValueError(f"expected an anygpu device, but got {device}")
    return current.index if device.index is None else device.index


def opened(device: DeviceLike) -> Device:
    return discovery.open_device(index_of(device))

"""The private places where PyTorch takes "cuda"."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.utils._device

#: Reads the arguments of `Module.to`.
MODULE_TO = torch._C._nn, "_parse_to"

TAKING_DEVICES = [
    # `with torch.device(...)` and `torch.set_default_device`.
    (torch.utils._device.DeviceContext, "__init__"),
    # Moves a storage, as `torch.load` does.
    (torch.storage, "_to"),
    # Casts the inputs of a function under `torch.amp.custom_fwd`.
    (torch.amp.autocast_mode, "_cast"),
]


def replace_initialisation(stand_in: Callable[[], None]) -> None:
    """PyTorch's C++ looks this function up by name before it first touches CUDA."""
    for namespace in (torch.cuda, torch.cuda.memory, torch.cuda.random):
        vars(namespace)["_lazy_init"] = stand_in

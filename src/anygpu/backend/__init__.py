"""The PyTorch device "anygpu"."""

from __future__ import annotations

import torch

from anygpu.backend import autocast, composites, eager, generators, module, structure, transfer, variants  # noqa: F401
from anygpu.backend.library import KERNELS, KEY, NAME, library
from anygpu.backend.lowerings import table
from anygpu.backend.private import operators, registration


def register() -> None:
    registration.register_device(NAME, module)
    aten = library("aten")
    generated = {op for packet in table.served_packets() for op in variants.family(packet) if table.is_traced(op)}
    kernels = {(op, KEY): eager.kernel_for(op) for op in generated if operators.takes_backend_kernel(op)} | KERNELS
    for (op, key), function in kernels.items():
        aten.impl(op, function, key)
    library("_").fallback(eager.run, KEY)
    autocast.register()
    structure.serve_storages()
    torch.Generator = generators.Generator  # type: ignore[misc]
    # PyTorch's own versions go through C++ hooks that a Python device cannot provide.
    for name in ("synchronize", "device_count", "empty_cache", "memory_stats", "reset_peak_memory_stats"):
        setattr(torch.accelerator, name, getattr(module, name))
    torch.accelerator.memory.memory_stats = module.memory_stats  # type: ignore[assignment]
    torch.accelerator.get_memory_info = module.mem_get_info  # type: ignore[assignment]
    torch.accelerator.current_device_index = module.current_device
    torch.accelerator.set_device_index = module.set_device

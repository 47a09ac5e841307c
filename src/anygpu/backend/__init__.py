"""The PyTorch device "anygpu". Importing its modules declares their kernels and patches; `register` installs them."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from anygpu.backend import eager, fallback, half_totals, operators, variants, whole
from anygpu.backend.compiling import entry
from anygpu.backend.device import module, structure, transfer  # noqa: F401
from anygpu.backend.libraries import bitsandbytes, checkpoints, hugging_face, torchao, torchvision, triton  # noqa: F401
from anygpu.backend.library import KERNELS, KEY, NAME, library
from anygpu.backend.operators import autocast, table
from anygpu.backend.patches import corrections, factories, hooks, profiler, registry, torchscript  # noqa: F401
from anygpu.backend.private import compilation, dispatcher, registration, views

operators.load()


def _module_of(function: Any) -> str:
    return getattr(function, "func", function).__module__ or ""


def register() -> None:
    registration.register_device(NAME, module)
    aten = library("aten")
    generated = {op for packet in table.served_packets() for op in variants.family(packet) if table.is_traced(op)}
    kernels = {(op, KEY): eager.kernel_for(op) for op in generated if dispatcher.takes_backend_kernel(op)}
    for (op, key), function in KERNELS.items():
        computes = key.endswith(KEY) and "Sparse" not in key and _module_of(function).startswith(operators.__name__)
        kernels[op, key] = fallback.as_last_resort(op, function) if computes else function
    kernels |= half_totals.guarded(kernels)
    kernels |= torchscript.guarded(kernels)
    whole.register(kernels)
    for (op, key), function in kernels.items():
        aten.impl(op, function, key)
    library("_").fallback(eager.run, KEY)
    # After the fallback, whose registration refills every operator's entry.
    for view in structure.VIEWS:
        views.share_cpu_kernel(view, KEY)
    autocast.register()
    bitsandbytes.register()
    torchvision.register()
    compilation.offer_backend(NAME, f"{entry.__name__}:backend")
    if torch.distributed.is_available():
        importlib.import_module("anygpu.backend.distributed").register()
    registry.reach(registry.IMPORT)

"""Corrections to PyTorch's Python code, where it assumes what only its own devices have."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import DLDeviceType

from anygpu.backend.library import NAME, is_ours
from anygpu.backend.operators.without_float64 import lacks_float64
from anygpu.backend.patches.registry import FIRST_USE, replace, wrap


@wrap("torch._tensor_str", "_tensor_str", FIRST_USE)
def _print_from_host(format_values: Callable[..., str], tensor: torch.Tensor, indent: int) -> str:
    """Prints a copy on the CPU. Formatting takes a dozen operators, some in float64, which a device may lack."""
    return format_values(tensor.cpu() if is_ours(tensor) else tensor, indent)


@wrap("torch.amp.GradScaler", "_lazy_init_scale_growth_tracker", FIRST_USE)
def _create_scale(create: Callable[..., None], scaler: Any, device: torch.device) -> None:
    """Keeps the scale's inverse out of float64. Scales are powers of two by default, which float32 inverts exactly."""
    create(scaler, device)
    if device.type == NAME:
        scaler._scale.double = weakref.ref(scaler._scale)


@wrap("torch", "batch_norm instance_norm", FIRST_USE)
def _normalise_nothing(normalise: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Takes an empty batch on a device without float64, in which PyTorch would allocate its unused statistics."""
    # `torch.jit.trace` would warn of the look at the size.
    x = args[0] if args and not torch.jit.is_tracing() else None
    if not (isinstance(x, torch.Tensor) and not x.numel() and lacks_float64(x.device)):
        return normalise(*args, **kwargs)
    # The sums keep the weight and the bias in autograd's graph.
    return x + sum(each.sum().to(x.dtype) for each in args[1:3] if each is not None)


@wrap("torch.nn.LinearCrossEntropyOptions", "_adjust", FIRST_USE, optional=True)
def _as_for_the_cpu(adjust: Callable[..., Any], *args: Any, device: torch.device | None = None, **kwargs: Any) -> Any:
    """Makes `linear_cross_entropy` add up in float32. On devices unknown to it, it does so in half precision."""
    return adjust(*args, device=torch.device("cpu") if device and device.type == NAME else device, **kwargs)


@replace("torch.utils.backend_registration", "_privateuse1_backend_name", FIRST_USE)
def _forget_the_name(*_: object) -> str:
    """Puts back the default. On the device of this name, attention layers would evaluate with nested tensors."""
    return "privateuseone"


@wrap("torch.Tensor", "__dlpack_device__", FIRST_USE)
def _dlpack_device(theirs: Callable[..., Any], tensor: torch.Tensor) -> Any:
    """Names the device to DLPack. PyTorch recognises an outside device only by a name that none has."""
    return (DLDeviceType.kDLExtDev, tensor.device.index) if is_ours(tensor) else theirs(tensor)

"""Outside `torch.cuda`: the functions that take "cuda" as an argument, or assume it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.device import devices
from anygpu.backend.device.devices import translated
from anygpu.backend.library import NAME
from anygpu.backend.patches.registry import ALIAS, replace, wrap
from anygpu.backend.private.dispatcher import tree_map_only

_LEGACY_KINDS = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"


@wrap("torch.distributed.DeviceMesh", "__init__", ALIAS, optional=True)
@wrap("torch.distributed", "init_process_group new_group", ALIAS, optional=True)
@wrap("torch.amp.autocast_mode", "_cast", ALIAS)  # for `custom_fwd`
@wrap("torch.jit._serialization", "validate_map_location", ALIAS, optional=True)  # for `torch.jit.load`
@wrap("torch.storage", "_to", ALIAS)  # for `torch.load`
@wrap("torch.utils._device.DeviceContext", "__init__", ALIAS)  # for `with torch.device` and `set_default_device`
@wrap("torch._C._nn", "_parse_to", ALIAS)  # for `Module.to`
@wrap("torch.autocast", "__init__", ALIAS)
@wrap("torch.Tensor", "new to", ALIAS)
def _with_our_device(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Reads "cuda" as the device."""
    return function(*map(translated, args), **{name: translated(value) for name, value in kwargs.items()})


@wrap("torch", "get_autocast_dtype is_autocast_enabled set_autocast_dtype set_autocast_enabled", ALIAS)
def _on_ours_by_default(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Means the device's autocast where "cuda" is named, or no device is."""
    is_named = "device_type" in kwargs or (args and isinstance(args[0], str))
    return _with_our_device(function, *(args if is_named else (NAME, *args)), **kwargs)


@wrap("torch", "get_autocast_gpu_dtype set_autocast_gpu_dtype", ALIAS)
def _autocast_gpu_dtype(_: object, *dtype: torch.dtype) -> torch.dtype | None:
    """Means the dtype of the device's autocast."""
    access: Any = torch.set_autocast_dtype if dtype else torch.get_autocast_dtype
    return access(NAME, *dtype)


@wrap("torch.amp.GradScaler", "__init__", ALIAS)
def _new_scaler(init: Callable[..., None], scaler: Any, device: str = NAME, *args: Any, **kwargs: Any) -> None:
    """Scales on the device where "cuda" is named, or no device is."""
    init(scaler, translated(device), *args, **kwargs)


@wrap("torch.Tensor", "cuda", ALIAS)
def _cuda(_: Any, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Moves the tensor to the device."""
    return tensor.to(torch.device(NAME, devices.index_of(device)), non_blocking=non_blocking, **options)


@wrap("torch.Tensor", "type", ALIAS)
def _type(
    convert: Callable[..., Any], tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any
) -> torch.Tensor | str:
    """Moves the tensor to the device, given `torch.cuda.FloatTensor` or its like."""
    if legacy := _legacy_dtype(dtype):
        return tensor.to(tensor.device if tensor.device.type == NAME else NAME, legacy)
    return convert(tensor, *(() if dtype is None else (dtype,)), *args, **kwargs)


def _legacy_dtype(kind: Any) -> torch.dtype | None:
    """Of `torch.cuda.FloatTensor` and its like, given as the class or its name."""
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), None)
    return kind.dtype if isinstance(kind, _LegacyType) else None


class _LegacyType(type):
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        target = torch.device(NAME, devices.index_of(device))
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(target, cls.dtype)
        return torch.empty(0, dtype=cls.dtype, device=target).new(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and (instance.device.type, instance.dtype) == (NAME, cls.dtype)


@replace("torch.cuda", " ".join(f"{kind}Tensor" for kind in _LEGACY_KINDS), ALIAS)
def _legacy_type(_: object, path: str) -> type:
    """Makes and recognises the device's tensors of that dtype."""
    name = path.rpartition(".")[2]
    return _LegacyType(name, (), {"dtype": getattr(torch, name).dtype, "is_cuda": True, "__module__": "torch.cuda"})


@wrap("torch", "set_default_tensor_type", ALIAS)
def _set_default_tensor_type(theirs: Callable[..., None], kind: Any) -> None:
    """Makes the device the default one, given `torch.cuda.FloatTensor` or its like."""
    if dtype := _legacy_dtype(kind):
        torch.set_default_dtype(dtype)
        torch.set_default_device(NAME)
    else:
        torch.set_default_device(None)
        theirs(kind)


@wrap("torch.nn.DataParallel", "forward", ALIAS)
def _forward_on_one_device(_: object, parallel: Any, /, *inputs: Any, **kwargs: Any) -> Any:
    """Moves the whole batch to the first device. Spreading it takes operators that only CUDA has."""
    if parallel.device_ids:
        target = torch.device(NAME, parallel.device_ids[0])
        inputs, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(target), (inputs, kwargs))
    return parallel.module(*inputs, **kwargs)


def saved_location(storage: Any) -> str | None:
    """Names the device "cuda" in files, so that they load on CUDA, and the script's `map_location` tables apply."""
    return f"cuda:{storage.device.index}" if storage.device.type == NAME else None

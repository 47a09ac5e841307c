"""Corrections to Hugging Face's libraries, where they choose from a fixed list of devices."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from anygpu.backend.device import devices, module
from anygpu.backend.library import NAME
from anygpu.backend.operators.without_float64 import lacks_float64
from anygpu.backend.patches.registry import IMPORT, replace, wrap

_KERNELIZE, _ARGUMENTS = "kernels.*kernelize", "transformers.training_args"
_EXPERTS, _DIFFUSERS = "transformers.integrations.moe", "diffusers.utils.torch_utils"


def _wrap(module: str, owner: str | None, name: str) -> Any:
    """Declare a patch for when `module` is imported. A release that has renamed the function must still import."""
    return wrap(f"{module}.{owner}" if owner else module, name, IMPORT, after=module, optional=True)


@_wrap(_KERNELIZE, None, "_validate_device_type")
def _validate_device(validate: Callable[[str], None], device_type: str) -> None:
    """Adds the device to those that the hub's kernels accept."""
    if device_type != NAME:
        validate(device_type)


@_wrap(_KERNELIZE, None, "kernelize_layer")
def _kernelize_layer(kernelize: Callable[..., Any], *args: Any, device_type: Any, **kwargs: Any) -> Any:
    """Keeps the model's own layers under the alias, where CUDA's kernels would be fetched from the hub."""
    if device_type.type in devices.aliases:
        device_type = type(device_type)(type=NAME)
    return kernelize(*args, device_type=device_type, **kwargs)


@replace(f"{_ARGUMENTS}.TrainingArguments", "device", IMPORT, after=_ARGUMENTS, optional=True)
def _training_device(original: Any, _: str) -> property:
    """Names the device, where `accelerate` moves the model. `Trainer` would leave the batches on the CPU."""

    def device(arguments: Any) -> torch.device:
        chosen, state = original.fget(arguments), arguments.distributed_state
        return torch.device(NAME, module.current_device()) if state and state.device.type == NAME else chosen

    return property(device)


@_wrap(_ARGUMENTS, None, "is_torch_bf16_gpu_available")
def _has_bfloat16(asks: Callable[[], bool]) -> bool:
    """Lets `Trainer` take `bf16=True`, which it allows only on devices that it lists."""
    return asks() or module.is_available()


@replace(_EXPERTS, "_can_use_grouped_mm", IMPORT, after=_EXPERTS, optional=True)
def _grouping_experts(theirs: Callable[..., bool], _: str) -> Callable[..., bool]:
    """Keeps `grouped_mm` under `torch.compile` in any dtype. Except in bfloat16, each expert would get a launch."""
    try:
        torch.nn.functional.grouped_mm(*torch.empty(2, 1, 4, 4, dtype=torch.float32, device="meta"))
    except RuntimeError:
        # This release of PyTorch traces it in bfloat16 alone.
        return theirs

    def can_use(x: torch.Tensor, weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
        # PyTorch traces it only with lines of whole vectors.
        is_whole = weight.dtype != torch.float64 and weight.size(1) % 8 == weight.size(2) % 8 == 0
        return (weight.device.type == NAME and is_whole) or theirs(x, weight, *args, **kwargs)

    return can_use


@replace(_DIFFUSERS, "maybe_adjust_dtype_for_device", IMPORT, after=_DIFFUSERS, optional=True)
def _narrowing_dtypes(theirs: Callable[..., torch.dtype], _: str) -> Callable[..., torch.dtype]:
    """Gives rotary tables float32 on a device without float64, as `diffusers` does on the devices that it lists."""
    lacks = torch.compiler.assume_constant_result(lambda device: lacks_float64(device))

    def adjusted(dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return torch.float32 if dtype == torch.float64 and lacks(device) else theirs(dtype, device)

    return adjusted


@_wrap("accelerate.state", "PartialState", "_prepare_backend")
def _choose_backend(choose: Callable[..., Any], state: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
    """Joins the ranks in our process group. On a device that it does not list, `accelerate` trains each alone."""
    backend, kind = choose(state, cpu, *args, **kwargs)
    kinds = type(kind)
    if kind == kinds.NO and not cpu and int(os.environ.get("LOCAL_RANK", -1)) != -1:
        return backend or NAME, kinds.MULTI_GPU
    return backend, kind


@_wrap("accelerate.state", "PartialState", "set_device")
def _set_rank_device(theirs: Callable[..., None], state: Any) -> None:
    """Gives each rank a device of ours, where `accelerate` would choose one of CUDA's."""
    if state.device is None and state.distributed_type == "MULTI_GPU":
        state.device = torch.device(NAME, state.local_process_index % module.device_count())
        module.set_device(state.device)
    theirs(state)


def _random_state_file(trainer: Any, folder: str) -> Path:
    rank = trainer.args.process_index
    return Path(folder, f"rng_state_{NAME}_{rank}.pth" if rank else f"rng_state_{NAME}.pth")


@_wrap("transformers.trainer", "Trainer", "_save_rng_state")
def _save_random_state(save: Callable[..., None], trainer: Any, output_dir: str) -> None:
    """Adds the device's random state to a checkpoint. `Trainer` saves only that of devices that it lists."""
    save(trainer, output_dir)
    if trainer.args.device.type == NAME:
        torch.save(module.get_rng_state(), _random_state_file(trainer, output_dir))


@_wrap("transformers.trainer", "Trainer", "_load_rng_state")
def _load_random_state(load: Callable[..., None], trainer: Any, checkpoint: str | None) -> None:
    """Restores the device's random state, so that a resumed run draws the same numbers."""
    load(trainer, checkpoint)
    if checkpoint and (file := _random_state_file(trainer, checkpoint)).exists():
        module.set_rng_state(torch.load(file))

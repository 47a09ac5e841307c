"""Admits the device to Hugging Face's `kernels`, which `transformers` calls when a loaded model starts to train.

It refuses any device outside a fixed list. Once admitted, a device with no kernels on the hub keeps the model's own
layers.
"""

from __future__ import annotations

from types import ModuleType

from anygpu.startup.imports import after_import


def admit_device(device_type: str) -> None:
    def admit(module: ModuleType) -> None:
        if validate := getattr(module, "_validate_device_type", None):
            vars(module)["_validate_device_type"] = lambda asked: None if asked == device_type else validate(asked)

    after_import("kernels.*kernelize", admit)

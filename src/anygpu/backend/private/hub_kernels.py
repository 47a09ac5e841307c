"""Admits the device to Hugging Face's `kernels`, which `transformers` calls when a loaded model starts to train.

It refuses any device outside a fixed list. Once admitted, a device with no kernels on the hub keeps the model's own
layers. The package is patched when something else imports it, since importing it is slow.
"""

from __future__ import annotations

import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _holds_the_list(name: str) -> bool:
    return name.startswith("kernels.") and name.endswith(".kernelize")


def _admit(module: ModuleType, device_type: str) -> None:
    if validate := getattr(module, "_validate_device_type", None):
        vars(module)["_validate_device_type"] = lambda asked: None if asked == device_type else validate(asked)


class _Watcher(MetaPathFinder):
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _holds_the_list(name) else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_admit(module: ModuleType) -> None:
                execute(module)
                _admit(module, self._device_type)

            spec.loader.exec_module = execute_and_admit  # type: ignore[method-assign]
        return spec


def admit_device(device_type: str) -> None:
    for name, module in list(sys.modules.items()):
        if _holds_the_list(name):
            _admit(module, device_type)
    sys.meta_path.insert(0, _Watcher(device_type))

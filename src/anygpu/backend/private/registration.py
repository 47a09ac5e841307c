"""Makes a device of PyTorch's PrivateUse1 slot, and keeps autograd working on it."""

from __future__ import annotations

import ctypes
import threading
from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from anygpu.backend.private.compilation import hide_from_dynamo

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
_backward = threading.local()


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        """C++ destructors call this while an error from a backward hook is pending; returning with it aborts."""
        try:
            _raise_pending_error()
        except BaseException as error:
            _backward.error = error
        return _DEVICE_TYPE


class _Engine:
    """Autograd's engine, run on the calling thread: it has no worker for a second device of ours."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            # The guard took the real error away.
            if "error" in vars(_backward):
                raise vars(_backward).pop("error") from None
            raise


def register_device(name: str, module: ModuleType) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(
            f"PyTorch has one slot for an outside device, and {taken!r} has taken it; import only one of "
            f"{taken} and {name} in a process"
        )
    # C++ cannot take an error from the guard, not even one of Dynamo's.
    hide_from_dynamo(_Guard.type_)
    _setup_privateuseone_for_python_backend(name, module, device_guard=_Guard())
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)  # type: ignore[assignment]

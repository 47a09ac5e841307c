"""Makes a device of PyTorch's PrivateUse1 slot, and keeps autograd working on it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from anygpu.backend.device import gradients
from anygpu.backend.patches.registry import FIRST_USE, replace
from anygpu.backend.private import guard
from anygpu.backend.private.compilation import hide_from_dynamo


class _Engine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, tensors: Any, grad_tensors: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            leaves = gradients.leaves_without_gradient(tensors) if kwargs.get("accumulate_grad") else []
        # The arguments go on with `retain_graph`, `create_graph` and `inputs`.
        passes = gradients.selective_passes if (args[2] if len(args) > 2 else kwargs.get("inputs")) else []
        passes.append(None)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                results = self._engine.run_backward(tensors, grad_tensors, *args, **kwargs)
        except SystemError:
            guard.raise_taken_error()
            raise
        finally:
            passes.pop()
        if leaves:
            with torch._C.DisableTorchFunction():
                gradients.separate(leaves, grad_tensors)
        return results


hide_from_dynamo(gradients.leaves_without_gradient)
hide_from_dynamo(gradients.separate)


@replace("torch.autograd.Variable", "_execution_engine", FIRST_USE)
def _engine(original: Any, _: str) -> _Engine:
    """Runs backward on the calling thread, since autograd has no worker for a second device of ours. Also raises a
    hook's error, which the device guard had to put aside, and separates gradients on the device that share memory.
    """
    return _Engine(original)


def register_device(name: str, module: ModuleType) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(
            f"PyTorch has one slot for an outside device, and {taken!r} has taken it; import only one of "
            f"{taken} and {name} in a process"
        )
    _setup_privateuseone_for_python_backend(name, module, device_guard=guard.Guard())

"""Where our kernels enter PyTorch's dispatcher."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.backend.private.dispatcher import Operator

NAME = "anygpu"
KEY = "PrivateUse1"
aten: Any = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])
#: By the name that PyTorch knows before ours. It formats a device's `type` anew each time, which is slow.
_DEVICES = frozenset(torch.device("privateuseone", index) for index in range(128)) | {torch.device("privateuseone")}

#: Kernels written by hand, by operator and dispatch key. They win over generated ones.
KERNELS: dict[tuple[Operator, str], Callable[..., Any]] = {}


def kernel(*ops: Operator, keys: tuple[str, ...] = (KEY,)) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        KERNELS.update({(op, key): function for op in ops for key in keys})
        return function

    return add


class _Library(torch.library.Library):
    def impl(self, op_name: Any, fn: Callable[..., Any], dispatch_key: str = "", **options: Any) -> None:
        hide_from_dynamo(fn)
        super().impl(op_name, fn, dispatch_key, **options)

    def fallback(self, fn: Callable[..., Any], dispatch_key: str = "", **options: Any) -> None:
        hide_from_dynamo(fn)
        super().fallback(fn, dispatch_key, **options)


@functools.cache
def library(namespace: str) -> torch.library.Library:
    """Registrations last as long as their library, so it is kept."""
    return _Library(namespace, "IMPL")


def is_ours(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.device in _DEVICES


def is_strict() -> bool:
    return os.environ.get("ANYGPU_STRICT", "0") not in ("", "0")

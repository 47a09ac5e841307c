"""Serves an operator in one call, and its gradients in another, where PyTorch would make several.

PyTorch takes `linear` and its like apart above autograd, and then each part is a call and a node of its own. So the
device's kernel for such an operator stands in autograd's place. It serves only plain calls. Whatever else wants to
see an operator, such as a tensor subclass, a dispatch mode, `torch.func` or a compiler, gets PyTorch's parts as before.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.library import KEY, Function, library
from anygpu.backend.private import dispatcher
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.backend.private.dispatcher import Operator

#: Takes an operator's arguments. Gives its result, or None to leave the call to PyTorch.
Server = Callable[..., torch.Tensor | None]

_KEY = "Autograd" + KEY
_SERVERS: dict[Operator, tuple[Server, Callable[..., Any]]] = {}
#: Servers that take autocast's dtype first, and do its casts within their call.
WITH_CASTS: dict[Operator, Server] = {}


def serves(op: Operator, otherwise: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Offers the operator's plain calls to the decorated server. The others go to `otherwise`, or else to PyTorch."""

    def add(server: Function) -> Function:
        _SERVERS[op] = server, otherwise or dispatcher.autograd_kernel(op)
        return server

    return add


def recorder(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The function's `apply`, for plain calls."""
    hide_from_dynamo(function.backward)
    return dispatcher.plain_apply(function)


def _kernel(server: Server, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    is_plain = dispatcher.is_plain_call

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if is_plain(keys) and (result := server(*args, **kwargs)) is not None:
            return result
        return otherwise(*args, **kwargs)

    return kernel


def register(kernels: dict[tuple[Operator, str], Callable[..., Any]]) -> None:
    """Takes out of `kernels` those that would stand in the same place, and leaves them the other calls."""
    for op, (server, otherwise) in _SERVERS.items():
        library("aten").impl(op, _kernel(server, kernels.pop((op, _KEY), otherwise)), _KEY, with_keyset=True)

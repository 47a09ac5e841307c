"""What happens to a call that has no device kernel: PyTorch's CPU kernel takes it, and says if it is wrong.

Calls that fail PyTorch's shape or dtype rules come here too, so that users get the very error that they know.
"""

from __future__ import annotations

import inspect
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend.device import generators
from anygpu.backend.library import NAME, is_ours, is_strict
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, tree_leaves, tree_map_only
from anygpu.backend.variants import written_arguments
from anygpu.families.first_use import Barred
from anygpu.lang.ir import KernelError


class FallbackWarning(UserWarning):
    """An operator ran on the CPU."""


_warned: set[Any] = set()


def level_of_user() -> int:
    """The `stacklevel` at which a warning from the caller names the first line outside anygpu and PyTorch."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((level for level, name in enumerate(modules) if name.partition(".")[0] not in (NAME, "torch")), 1)


class _Announced(str):
    """A reason that the user has had a warning of, for all the operators that it concerns."""


def reason_for(obstacle: Exception) -> str:
    text = str(obstacle).partition("\n")[0][:200]
    return _Announced(text) if isinstance(obstacle, Barred) else text


def _report(op: Operator, reason: str) -> None:
    problem = f"anygpu has no device kernel for {op.name()}" + (f" ({reason})" if reason else "")
    if is_strict():
        raise NotImplementedError(f"{problem}, and ANYGPU_STRICT=1 forbids the CPU; unset it, or avoid the operator")
    if op.overloadpacket not in _warned and not isinstance(reason, _Announced):
        _warned.add(op.overloadpacket)
        message = f"{problem}, so it runs on the CPU, which is slow. ANYGPU_STRICT=1 makes this an error"
        warnings.warn(message, FallbackWarning, stacklevel=level_of_user())


def refill(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Give `out` the shape and the content of `result`, which has its layout."""
    if out.layout == torch.strided:
        # A tensor that needs a gradient refuses even a resize that changes nothing.
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    if out.is_sparse:
        out.sparse_resize_and_clear_(result.shape, result.sparse_dim(), result.dense_dim())
    return out.resize_as_sparse_(result).copy_(result)


def run_on_cpu(op: Operator, args: Any, kwargs: dict[str, Any], device: torch.device, reason: str) -> Any:
    originals: dict[int, torch.Tensor] = {}
    hosts: dict[int, torch.Tensor] = {}

    def to_host(value: torch.Tensor | torch.device) -> torch.Tensor | torch.device:
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type == NAME else value
        if is_ours(value) and id(value) not in hosts:
            hosts[id(value)] = torch.empty_like(value, device="cpu").copy_(value)
            originals[id(hosts[id(value)])] = value
        return hosts.get(id(value), value)

    host_args, host_kwargs = tree_map_only((torch.Tensor, torch.device), to_host, (args, kwargs))
    if any(argument.name == "generator" for argument in dispatcher.arguments(op)[len(args) :]):
        host_kwargs["generator"] = generators.of_call(args, kwargs, device.index)
    try:
        result = op(*host_args, **host_kwargs)
    except NotImplementedError:
        if op.namespace == "aten" and dispatcher.is_for_cuda_alone(op):
            problem = f"anygpu cannot run {op.name()}" + (f" ({reason})" if reason else "")
            raise NotImplementedError(f"{problem}, which PyTorch has for CUDA and not for the CPU") from None
        if op.namespace != NAME:
            raise
        # One of our own, which the CPU may lack. PyTorch's operator that it serves can go there instead.
        raise (Barred if isinstance(reason, _Announced) else KernelError)(reason) from None
    _report(op, reason)
    for host in tree_leaves(written_arguments(op, host_args, host_kwargs)):
        if id(host) in originals:
            refill(originals[id(host)], host)

    def to_device(host: torch.Tensor) -> torch.Tensor:
        return originals[id(host)] if id(host) in originals else host.to(device)

    return tree_map_only(torch.Tensor, to_device, result)


def as_last_resort(op: Operator, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Sends a call to the CPU if the device cannot run the kernels that `kernel` needs."""

    def served(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except KernelError as obstacle:
            reason = reason_for(obstacle)
        device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if is_ours(leaf))
        return run_on_cpu(op, args, kwargs, device, reason)

    return served


def unless_circular(routine: Callable[..., Any], on_cpu: Callable[..., Any]) -> Callable[..., Any]:
    """Serves a call by `routine`, and by `on_cpu` when the routine's parts lead back to that very call."""
    threads_inside: set[int] = set()

    def served(*given: Any) -> Any:
        if threading.get_ident() in threads_inside:
            return on_cpu(*given)
        try:
            threads_inside.add(threading.get_ident())
            return routine(*given)
        finally:
            threads_inside.discard(threading.get_ident())

    return served

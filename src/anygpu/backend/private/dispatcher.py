"""PyTorch's operators, their schemas and their decompositions, none of which it lists in public."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch._decomp
import torch._ops
import torch.utils._python_dispatch
import torch.utils._pytree

Operator = torch._ops.OpOverload
Packet = torch._ops.OpOverloadPacket
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode

_CONTAINERS = tuple, list, dict
_Key = torch._C.DispatchKey
_KeySet = torch._C.DispatchKeySet
_CPU = _KeySet(_Key.CPU)
_PLAIN = _KeySet(_Key.PrivateUse1).add(_Key.ADInplaceOrView).add(_Key.AutogradPrivateUse1)
_PLAIN_BITS = _PLAIN.add(_Key.AutocastPrivateUse1).raw_repr()
_ALIASES = _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional, _Key.CompositeImplicitAutograd


def tree_leaves(tree: Any) -> list[Any]:
    """PyTorch's own takes a tenth of a trace, so it gets only the containers that are not plain."""
    kind = type(tree)
    if kind is tuple or kind is list or kind is dict:
        return [leaf for child in (tree.values() if kind is dict else tree) for leaf in tree_leaves(child)]
    return torch.utils._pytree.tree_leaves(tree) if issubclass(kind, _CONTAINERS) else [tree]


def tree_map_only(wanted: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([tree_map_only(wanted, function, child) for child in tree])
    if kind is dict:
        return {name: tree_map_only(wanted, function, child) for name, child in tree.items()}
    if issubclass(kind, _CONTAINERS):
        return torch.utils._pytree.tree_map_only(wanted, function, tree)
    return function(tree) if isinstance(tree, wanted) else tree


class Argument(NamedTuple):
    name: str
    type: str
    is_written: bool
    is_out: bool
    default: Any


@functools.cache
def arguments(op: Operator) -> list[Argument]:
    return [
        Argument(
            each.name,
            str(each.type),
            bool(each.alias_info and each.alias_info.is_write),
            each.is_out,
            each.default_value,
        )
        for each in op._schema.arguments
    ]


def result_count(op: Operator) -> int:
    return len(op._schema.returns)


def decomposed_operators() -> list[Operator]:
    return [op for op in torch._decomp.decomposition_table if isinstance(op, Operator) and op.namespace == "aten"]


def decomposition(op: Operator) -> Callable[..., Any] | None:
    """The operator in terms of others. Decompositions end in "prims", each of which names its ATen operator."""
    return getattr(op, "impl_aten", None) if op.namespace == "prims" else torch._decomp.decomposition_table.get(op)


def is_dispatched(op: Operator) -> bool:
    """Some overloads exist for TorchScript only."""
    return torch._C._dispatch_has_kernel(op.name())


def takes_backend_kernel(op: Operator) -> bool:
    """A kernel for an implicitly composite operator would hide its parts from autograd, unless the CPU has one too."""
    has = op.has_kernel_for_dispatch_key
    return is_dispatched(op) and (not has(_Key.CompositeImplicitAutograd) or has(_Key.CPU))


def composite(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's C++ kernel that serves every device by calling other operators."""
    key = next((key for key in _ALIASES if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)), None)
    return None if key is None else functools.partial(op._op_dk, key)


def autograd_kernel(op: Operator) -> Callable[..., Any]:
    """PyTorch's kernel that records the operator's gradient, or else its composite. Either serves every device."""
    has_formula = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.Autograd)
    return functools.partial(op._op_dk, _Key.Autograd if has_formula else _Key.CompositeImplicitAutograd)


def cpu_kernel(op: Operator) -> Callable[..., Any]:
    """For operators that touch only metadata, PyTorch's CPU kernel is right on any device."""
    return functools.partial(op._handle.redispatch_boxed, _CPU)


def storage_identity(tensor: torch.Tensor) -> int:
    """Meta tensors have no address to tell their storages apart."""
    return tensor.untyped_storage()._cdata


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Hide the caller's modes, autograd and autocast from a trace, and let ours be seen whatever they had excluded."""
    excluded = _KeySet(_Key.ADInplaceOrView)
    for key in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastPrivateUse1"):
        excluded = excluded.add(getattr(_Key, key))
    with (
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._ForceDispatchKeyGuard(_KeySet(_Key.BackendSelect), excluded),
        torch._C.DisableTorchFunction(),
    ):
        yield


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_KeySet(_Key.AutocastPrivateUse1))


def without_autograd() -> Any:
    """Skips the Python that `torch.library` wraps around an operator with a gradient."""
    return torch._C._AutoDispatchBelowAutograd()


def version(tensor: torch.Tensor) -> int:
    """How often the tensor was updated in place."""
    return tensor._version


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. Gradients that `torch.library` registers serve neither."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def are_plain(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether these are the device's, and no mode, transform, subclass or lazy flag would see operators on them."""
    if is_transformed() or torch._C._len_torch_dispatch_stack():
        return False
    return not any(torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_BITS for tensor in tensors)


def float32_precision() -> Any:
    """What `torch.set_float32_matmul_precision` allows. The public getters are slow, or can raise."""
    allowed = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    return "high" if allowed == "tf32" else "medium" if allowed == "bf16" else "highest"

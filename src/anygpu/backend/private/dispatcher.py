"""PyTorch's operators, their schemas and their decompositions, none of which it lists in public."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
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
_ALIASES = _Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional, _Key.CompositeImplicitAutograd
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_included_keys, _keys_of = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_keys
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
is_jit_tracing = torch._C._is_tracing
_forward_ad = torch.autograd.forward_ad
_AUTOCAST = _KeySet(_Key.AutocastPrivateUse1)
#: As bits: the dispatch keys that a plain call may have or lack, and these together with those that it must have.
_OPTIONAL = (_AUTOCAST | _KeySet(_Key.ADInplaceOrView) | _KeySet(_Key.BackendSelect)).raw_repr()
_PLAIN = _OPTIONAL | (_KeySet(_Key.PrivateUse1) | _KeySet(_Key.AutogradPrivateUse1)).raw_repr()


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


@functools.cache
def takes_symbolic_ints(op: Operator) -> dict[str, bool]:
    """By each argument's name. A scalar may be given for a tensor. Ours declare every int as symbolic."""
    kinds = ("SymInt", "number", "Tensor") if op.namespace == "aten" else ()
    return {each.name: any(kind in str(each.real_type) for kind in kinds) for each in op._schema.arguments}


@functools.cache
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


def is_for_cuda_alone(op: Operator) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has(_Key.CUDA) and not has(_Key.CPU)


def composite(op: Operator) -> Callable[..., Any] | None:
    """PyTorch's C++ kernel that serves every device by calling other operators."""
    key = next((key for key in _ALIASES if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)), None)
    return None if key is None else functools.partial(op._op_dk, key)


def autograd_kernel(op: Operator) -> Callable[..., Any]:
    """PyTorch's kernel that records the operator's gradient, or else its composite. Either serves every device."""
    has_formula = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.Autograd)
    return functools.partial(op._op_dk, _Key.Autograd if has_formula else _Key.CompositeImplicitAutograd)


def parts(op: Operator) -> Callable[..., Any]:
    """What an implicitly composite operator would run. A compiler's tracing prefers a form in Python."""
    in_cpp = functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)

    def run(*args: Any, **kwargs: Any) -> Any:
        return (op.decompose if _is_included(_Key.PythonDispatcher) else in_cpp)(*args, **kwargs)

    return run


def cpu_kernel(op: Operator) -> Callable[..., Any]:
    """For operators that touch only metadata, PyTorch's CPU kernel is right on any device."""
    return functools.partial(op._handle.redispatch_boxed, _CPU)


def storage_identity(tensor: torch.Tensor) -> int:
    """Meta tensors have no address to tell their storages apart."""
    return tensor.untyped_storage()._cdata


@contextmanager
def _without_jit_tracer() -> Iterator[None]:
    """Under `torch.jit.trace` a size is a tensor, even where the tracer's dispatch key is off."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Hide the caller's modes, autograd and autocast from a trace, and let ours be seen whatever they had excluded."""
    excluded = _KeySet(_Key.ADInplaceOrView)
    for key in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastPrivateUse1"):
        excluded = excluded.add(getattr(_Key, key))
    with (
        _without_jit_tracer() if is_jit_tracing() else nullcontext(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._ForceDispatchKeyGuard(_KeySet(_Key.BackendSelect), excluded),
        torch._C.DisableTorchFunction(),
    ):
        yield


def mark_profile(name: str) -> None:
    """Leaves an event in a running `torch.profiler`. The public way calls two operators, and is far slower."""
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def script_graphs(scripted: Any) -> Iterator[Any]:
    """The graph of a TorchScript function, or those of a module's methods and its submodules'."""
    if isinstance(scripted, torch._C.ScriptFunction):
        yield scripted.graph
        return
    yield from (scripted._get_method(name).graph for name in scripted._method_names())
    for _, child in torch._C.ModuleDict(scripted).items():
        yield from script_graphs(child)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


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
    return not any(_keys_of(tensor).raw_repr() & ~_PLAIN for tensor in tensors)


def is_plain_call(keys: Any) -> bool:
    """Whether a call has only dense tensors on the device, and nothing but autograd and autocast would see its parts.

    Hooks for saved tensors see them too: `checkpoint` needs the same ones from two runs, of which one may not be plain.
    """
    return keys.raw_repr() | _OPTIONAL == _PLAIN and _forward_ad._current_level < 0 and not _saving_hooks(True)


def is_plain_gradient(gradient: torch.Tensor) -> bool:
    """The same for a step of a backward pass, which autograd must not be recording either."""
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or _forward_ad._current_level >= 0:
        return False
    return _keys_of(gradient).raw_repr() | _included_keys().raw_repr() | _OPTIONAL == _PLAIN


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """The function's `apply`, without the Python that prepares it for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def will_run(node: Any) -> bool:
    """Whether the present backward pass needs the gradient that goes to this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # It refuses to tell for a leaf whose gradient `torch.autograd.grad` returns.
        return True


def float32_precision() -> Any:
    """What `torch.set_float32_matmul_precision` allows. The public getters are slow, or can raise."""
    allowed = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    return "high" if allowed == "tf32" else "medium" if allowed == "bf16" else "highest"

"""Which kernel a sparse call gets: ours, one of PyTorch's that serves any device, or else the CPU's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from anygpu.backend import fallback, variants
from anygpu.backend.device import module
from anygpu.backend.library import KERNELS, NAME, Function, aten, is_ours, library
from anygpu.backend.operators.sparse import entries
from anygpu.backend.planning import device_of
from anygpu.backend.private import sparse
from anygpu.backend.private.dispatcher import Operator, tree_leaves
from anygpu.backend.private.sparse import COMPRESSED_KEY, COO_KEY
from anygpu.lang.ir import KernelError

BOTH_KEYS = COO_KEY, COMPRESSED_KEY
_UNSERVED = "on these sparse tensors"
_BLOCKED = {torch.sparse_bsr, torch.sparse_bsc}


class Unserved(Exception):
    """No device kernel takes these arguments. The CPU then runs the call, or explains what is wrong with it."""


def require(condition: object) -> None:
    if not condition:
        raise Unserved


def _on_cpu(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return _checked_on_cpu(op, args, kwargs, _UNSERVED)


def _checked_on_cpu(op: Operator, args: Any, kwargs: dict[str, Any], reason: str) -> Any:
    """The CPU's kernels trust indices, so they are checked first."""
    device = device_of(op, args, kwargs)
    for tensor in filter(entries.is_sparse, tree_leaves((args, kwargs))):
        if tensor.layout in _BLOCKED:
            sparse.check_invariants(tensor.cpu())
        else:
            entries.coordinates(tensor)
    return fallback.run_on_cpu(op, args, kwargs, device, reason)


def _serve(op: Operator, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    if len({tensor.device for tensor in tensors}) > 1:
        device_of(op, args, kwargs)
    try:
        require(_BLOCKED.isdisjoint([tensor.layout for tensor in tensors]))
        return function(*args, **kwargs)
    except Unserved:
        reason = _UNSERVED
    except KernelError as obstacle:
        reason = fallback.reason_for(obstacle)
    return _checked_on_cpu(op, args, kwargs, reason)


def overwrite(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    require(out.layout == result.layout and torch.can_cast(result.dtype, out.dtype))
    return fallback.refill(out, result)


def sparse_kernel(*ops: Operator, keys: tuple[str, ...] = BOTH_KEYS) -> Callable[[Function], Function]:
    """Serves the operators for COO, CSR and CSC, and their `out` and in-place variants."""

    def add(function: Function) -> Function:
        def in_place(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            result = function(tensor, *args, **kwargs)
            require(result.shape == tensor.shape)
            return overwrite(tensor, result)

        def into(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
            return overwrite(out, function(*args, **kwargs))

        for op in ops:
            served: dict[Operator, Callable[..., Any]] = {op: function}
            for other in variants.family(op.overloadpacket):
                if variants.functional(other) is op and variants.outputs(other) in ([], ["out"]):
                    served[other] = into if variants.outputs(other) else in_place
            KERNELS.update(
                {(each, key): functools.partial(_serve, each, served[each]) for each in served for key in keys}
            )
        return function

    return add


# These touch members only through other operators. An asterisk adds the in-place and `out` variants.
_ACCESSORS = "_dimI _dimV is_coalesced _coalesced_ indices _indices _values sparse_dim dense_dim _nnz values"
_SHARED = """empty.memory_format empty_like copy_ resize_as_sparse_ zero_ sum abs* asin* asinh* atan* atanh* ceil*
    deg2rad* erf* erfinv* expm1* floor* frac* log1p* neg* rad2deg* round* sgn* sign* signbit* sin* sinh* sqrt* tan*
    tanh* trunc* isposinf* isneginf* isinf isnan relu relu_ threshold_backward"""
_GENERIC = {
    COO_KEY: f"""{_SHARED} {_ACCESSORS} _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors
    sparse_resize_ sparse_resize_and_clear_ copy_sparse_to_sparse_ zeros.out _sparse_broadcast_to cat narrow_copy
    unsqueeze any nan_to_num* pow.Tensor_Scalar* native_norm native_norm.ScalarOpt_dim_dtype norm.ScalarOpt_dim
    norm.ScalarOpt_dim_dtype sum.dim_IntList""",
    COMPRESSED_KEY: f"""{_SHARED} sparse_dim dense_dim _nnz values crow_indices col_indices ccol_indices row_indices
    resize_ fill_.Scalar normal_ select.int select_copy.int angle*""",
}


def on_its_device(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PyTorch makes a COO tensor's first members on the current device, and has no guard that could set ours."""
    device = kwargs.get("device") or next((each.device for each in tree_leaves((args, kwargs)) if is_ours(each)), None)
    with module.device(device if device and device.type == NAME else None):
        return function(*args, **kwargs)


for _key, _names in _GENERIC.items():
    library("_").fallback(_on_cpu, _key)
    for _name in _names.split():
        _packet, _, _overload = _name.rstrip("*").partition(".")
        _op = getattr(getattr(aten, _packet), _overload or "default")
        _family = variants.family(_op.overloadpacket) if _name.endswith("*") else []
        for _each in (_op, *(other for other in _family if variants.functional(other) is _op)):
            KERNELS[_each, _key] = sparse.generic_kernel(_each, _key)
            if _key == COO_KEY and _name not in _ACCESSORS.split():
                KERNELS[_each, _key] = functools.partial(on_its_device, KERNELS[_each, _key])

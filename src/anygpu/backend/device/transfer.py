"""Copies between the host and a device, and between devices."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from anygpu.backend import eager
from anygpu.backend.device import devices, storage
from anygpu.backend.device.structure import WORDS
from anygpu.backend.library import KERNELS, NAME, aten, is_ours, kernel
from anygpu.backend.operators.table import COMPLEX_DTYPES, DTYPES
from anygpu.backend.overlap import is_dense
from anygpu.backend.private import dispatcher, memory
from anygpu.families import first_use

TRACED_DTYPES = DTYPES.keys() | COMPLEX_DTYPES
_copy_on_device = eager.kernel_for(aten.copy_.default)
_clone_on_device = eager.kernel_for(aten.clone.default)
_convert_on_device = eager.kernel_for(aten._to_copy.default)
_generic_to_copy = dispatcher.cpu_kernel(aten._to_copy.default)


def _bytes_of(host: torch.Tensor) -> np.ndarray:
    """The memory that a CPU tensor reaches over. `Tensor.numpy` would forbid resizing it from then on."""
    length = storage.span(host.shape, host.stride()) * host.itemsize
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(host.data_ptr())), np.uint8)


def _like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """A tensor in which the same bytes mean the same values."""
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    memory.copy_lazy_flags(tensor, result)
    return result


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    def meaning(tensor: torch.Tensor) -> tuple[Any, ...]:
        strides = [stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1]
        return tensor.dtype, tensor.shape, strides, tensor.is_conj(), tensor.is_neg()

    return meaning(first) == meaning(second) and is_dense(first)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a type that kernels can move; an element may become several, along a new last dimension."""
    size = min(tensor.itemsize, 8)
    bits = torch.empty(0, dtype=WORDS[size], device=tensor.device)
    parts = tensor.itemsize // size
    strides = [stride * parts for stride in tensor.stride()]
    return bits.set_(
        tensor.untyped_storage(), int(tensor.storage_offset()) * parts, (*tensor.shape, parts), (*strides, 1)
    )


def _move_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """A strided copy on one device between tensors of one type, which may be unknown to kernels."""
    if source.dtype in TRACED_DTYPES and not (source.is_neg() or target.is_neg()):
        _copy_on_device(target, source)
    else:
        _copy_on_device(_as_integers(target), _as_integers(source))


def _dense_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    result = torch.empty_like(tensor, device=device)
    memory.copy_lazy_flags(tensor, result)
    return result


def _read(source: torch.Tensor, host: torch.Tensor) -> torch.Tensor:
    if host.numel():
        device, block, offset = storage.locate(source, only_reads=True)
        device.read(block, offset, _bytes_of(host))
    return host


def _has_kernels(tensor: torch.Tensor) -> bool:
    """Copies between strides are what every operator on the CPU needs, so they cannot fall back to it themselves."""
    return not first_use.may_bar_copies(devices.opened(tensor.device))


def download(source: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the same values; with the same strides too, unless that would fetch mostly gaps."""
    if storage.span(source.shape, source.stride()) > 2 * source.numel() and _has_kernels(source):
        source, sparse = _dense_like(source, source.device), source
        _move_bits(source, sparse)
    return _read(source, _like(source, "cpu"))


def upload(target: torch.Tensor, host: torch.Tensor) -> None:
    """`host` is converted and broadcast to fit."""
    if is_dense(target) or _has_kernels(target):
        dense = target if is_dense(target) else _dense_like(target, target.device)
        host = host if _same_bytes(dense, host) else _like(dense, "cpu").copy_(host)
    else:
        # The gaps go there and back.
        dense, host = target, download(target).copy_(host)
    if dense.numel():
        device, block, offset = storage.locate(dense, is_upload=True)
        device.write(block, offset, _bytes_of(host))
    if dense is not target:
        _move_bits(target, dense)


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """The values that lie in memory, without a lazy negation."""
    return aten._neg_view(tensor) if tensor.is_neg() else tensor


def _copy_within(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.is_neg() or source.is_neg():
        _copy_within(_stored(target), _stored(source) if target.is_neg() == source.is_neg() else -_stored(source))
    elif target.dtype not in TRACED_DTYPES and target.dtype == source.dtype:
        _move_bits(target, source.expand(target.shape))
        if target.is_conj() != source.is_conj():
            _stored(target.imag).neg_()
    else:
        _copy_on_device(target, source)


@kernel(aten.clone.default)
def _clone(source: torch.Tensor, **options: Any) -> torch.Tensor:
    """Like copies, this must apply a lazy negation, of which plans know nothing."""
    return (
        _clone_on_device(_stored(source), **options).neg_() if source.is_neg() else _clone_on_device(source, **options)
    )


@kernel(aten.copy_.default)
def copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if target.device == source.device:
        _copy_within(target, source)
    elif is_ours(target):
        upload(target, download(source) if is_ours(source) else source.cpu())
    elif target.is_cpu and _same_bytes(target, source):
        _read(source, target)
    else:
        target.copy_(download(source))
    return target


@kernel(aten._copy_from.default)
def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return copy(target, source)


# These keys' fallbacks would resolve the flag with a copy, which comes back here without end.
KERNELS.update({(aten._copy_from.default, key): torch.library.fallthrough_kernel for key in ("Conjugate", "Negative")})


@kernel(aten._to_copy.default)
def _to_copy(
    source: torch.Tensor, *, device: Any = None, dtype: Any = None, memory_format: Any = None, **rest: Any
) -> Any:
    """Drops `non_blocking` and `pin_memory`, which ask for an allocator that only C++ can provide."""
    if torch.nn.parameter.is_lazy(source):
        # It refuses to tell its shape.
        source = source.data
    dtype = dtype or source.dtype
    if device is not None and device.type == NAME:
        device = torch.device(NAME, devices.index_of(device))
    if (
        device in (None, source.device)
        and dtype in TRACED_DTYPES
        and source.dtype in TRACED_DTYPES
        and not source.is_neg()
    ):
        return _convert_on_device(source, dtype=dtype, memory_format=memory_format)
    return _generic_to_copy(source, dtype=dtype, device=device, memory_format=memory_format, layout=rest.get("layout"))


@kernel(aten._local_scalar_dense.default)
def _item(tensor: torch.Tensor) -> Any:
    return download(tensor).item()

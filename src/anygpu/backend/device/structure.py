"""Operators that make, view and resize tensors without touching their elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.deterministic

from anygpu.backend.device import devices, storage
from anygpu.backend.library import KERNELS, KEY, NAME, aten, kernel
from anygpu.backend.private import dispatcher, memory

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_is_deterministic = torch.are_deterministic_algorithms_enabled

#: These touch only metadata, so the CPU's kernels serve. PyTorch makes every other view from them.
VIEWS = [
    getattr(aten, name).default
    for name in ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to")
]
KERNELS.update({(view, KEY): dispatcher.cpu_kernel(view) for view in VIEWS})


def _meta(shape: Sequence[int], strides: Sequence[int] | None, memory_format: Any, dtype: Any) -> torch.Tensor:
    """PyTorch checks the sizes and works out the strides."""
    with dispatcher.plain_dispatch():
        if strides is None:
            return torch.empty(shape, dtype=dtype, device="meta", memory_format=memory_format)
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


@functools.lru_cache(maxsize=4096)
def _blueprint(shape: Any, strides: Any, memory_format: Any, dtype: torch.dtype, index: int) -> storage.Blueprint:
    return storage.Blueprint(shape, _meta(shape, strides, memory_format, dtype).stride(), dtype, index)


def _fill_from(tensor: torch.Tensor, first_byte: int) -> None:
    """In deterministic mode, new memory holds what it would on the CPU: NaN, or the largest integer."""
    first, stop = (count // tensor.itemsize for count in (first_byte, tensor.untyped_storage().nbytes()))
    if first < stop and getattr(torch.utils.deterministic, "fill_uninitialized_memory", True):
        # As integers, since kernels do not know every dtype.
        words = torch.empty(1, dtype=tensor.dtype, device="cpu").view(WORDS[min(tensor.itemsize, 8)]).tolist()
        fresh = tensor.detach().as_strided((stop - first, 1), (1, 1), first).view(WORDS[min(tensor.itemsize, 8)])
        for column, word in zip(fresh.unbind(1), words, strict=True):
            column.fill_(word)


@kernel(aten.empty.memory_format, aten.empty_strided.default)
def _empty(
    shape: list[int],
    strides: list[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **_: Any,
) -> torch.Tensor:
    layout = tuple(shape), None if strides is None else tuple(strides), memory_format
    tensor = _blueprint(*layout, dtype or torch.get_default_dtype(), devices.index_of(device)).allocate()
    if _is_deterministic():
        _fill_from(tensor, 0)
    return tensor


@kernel(aten.set_.source_Storage_storage_offset)
def _set(
    tensor: torch.Tensor, source: torch.UntypedStorage, offset: int, shape: Sequence[int], strides: Sequence[int] = ()
) -> torch.Tensor:
    strides = _meta(shape, strides or None, None, tensor.dtype).stride()
    needed = (offset + storage.span(shape, strides)) * tensor.itemsize
    if 0 not in shape and needed > source.nbytes() and source.device == tensor.device:
        source = storage.resized(source, needed)
    return memory.point_at(tensor, source, offset, shape, strides)


@kernel(aten.set_.source_Storage)
def _set_storage(tensor: torch.Tensor, source: torch.UntypedStorage) -> torch.Tensor:
    return _set(tensor, source, 0, (source.nbytes() // tensor.itemsize,))


@kernel(aten.set_.source_Tensor)
def _set_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _set(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


@kernel(aten.set_.default)
def _set_nothing(tensor: torch.Tensor) -> torch.Tensor:
    return _set(tensor, storage.new_storage(0, tensor.device), 0, (0,))


@kernel(aten.resize_.default)
def _resize(tensor: torch.Tensor, shape: list[int], memory_format: torch.memory_format | None = None) -> torch.Tensor:
    if tensor.shape == tuple(shape) and memory_format is None:
        return tensor
    strides = _meta(shape, None, memory_format, tensor.dtype).stride()
    old_bytes = tensor.untyped_storage().nbytes()
    _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, strides)
    if _is_deterministic():
        _fill_from(tensor, old_bytes)
    return tensor


@kernel(aten.record_stream.default)
def _record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """A device has one queue, so memory is never reused ahead of its last use."""


@kernel(aten._has_compatible_shallow_copy_type.default, keys=(KEY, "Autograd" + KEY))
def _can_share_identity(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Otherwise `Module.to` replaces parameters instead of moving them, which unties tied weights."""
    return all(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and tensor.device.type in ("cpu", NAME)
        for tensor in (first, second)
    )

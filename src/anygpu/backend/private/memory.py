"""Tensors and storages over an address of our choosing. PyTorch lets only C++ register an allocator."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.backend.private import dispatcher

# DLPack's DLManagedTensor after its data pointer: device, rank, dtype, shape, strides, offset, context and deleter.
_DESCRIPTION = struct.Struct("iiiBBHPPQPP")
_MANAGED_TENSOR = struct.Struct(f"P{_DESCRIPTION.size}s")
_EXTENSION_DEVICE = 12
_CAPSULE_NAME = b"dltensor"
_TYPE_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0),
    **dict.fromkeys((torch.uint8, torch.uint16, torch.uint32, torch.uint64), 1),
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), 2),
    torch.bfloat16: 4,
    **dict.fromkeys((torch.complex64, torch.complex128), 5),
    torch.bool: 6,
}

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_from_dlpack = torch._C._from_dlpack
_fill_record = _MANAGED_TENSOR.pack_into
_NAME_ADDRESS = ctypes.cast(ctypes.c_char_p(_CAPSULE_NAME), ctypes.c_void_p).value
_spare_records: list[tuple[Any, object, ctypes.c_void_p]] = []


def _new_record() -> tuple[Any, object, ctypes.c_void_p]:
    """A record, a capsule that holds it, and the capsule's name. PyTorch marks a capsule as used by renaming it.

    The record is never freed: PyTorch looks for a deleter there when a storage dies, even while the interpreter exits.
    """
    record = ctypes.create_string_buffer(_MANAGED_TENSOR.size)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(record))
    capsule = _new_capsule(ctypes.addressof(record), _CAPSULE_NAME, None)
    offsets = range(0, type(capsule).__basicsize__, ctypes.sizeof(ctypes.c_void_p))
    words = (ctypes.c_void_p.from_address(id(capsule) + offset) for offset in offsets)
    return record, capsule, next(word for word in words if word.value == _NAME_ADDRESS)


def tensor_maker(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int
) -> Callable[[int, object], torch.Tensor]:
    """A function from an address to a tensor, whose storage keeps a second argument as its `lease`.

    DLPack is the quickest way in, at a fifth of the cost of `set_`.
    """
    if dtype not in _TYPE_CODES:
        same_size = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        as_bits = tensor_maker(shape, strides, same_size, index)
        return lambda address, lease: as_bits(address, lease).view(dtype).data
    numbers = (ctypes.c_int64 * (2 * len(shape)))(*shape, *strides)
    start = ctypes.addressof(numbers)
    description = _DESCRIPTION.pack(
        _EXTENSION_DEVICE,
        index,
        len(shape),
        _TYPE_CODES[dtype],
        8 * dtype.itemsize,
        1,
        start,
        start + 8 * len(shape),
        0,
        0,
        0,
    )

    def make(address: int, lease: object, _keep_alive: object = numbers) -> torch.Tensor:
        record, capsule, name = spare = _spare_records.pop() if _spare_records else _new_record()
        _fill_record(record, 0, address, description)
        name.value = _NAME_ADDRESS
        tensor = _from_dlpack(capsule)
        _spare_records.append(spare)
        tensor.untyped_storage().lease = lease  # type: ignore[attr-defined]
        return tensor

    return make


def storage_at(address: int, device: torch.device, byte_count: int) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, device, byte_count)  # type: ignore[return-value]


#: `set_` without a kernel of ours: (tensor, storage, offset, shape, strides).
point_at = dispatcher.cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def placed_like(like: torch.Tensor, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
    """A tensor over `storage` with the dtype, shape and strides of `like`, which may be a meta tensor."""
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    point_at(tensor, storage, offset, like.shape, like.stride())
    copy_lazy_flags(like, tensor)
    return tensor


def set_storage_size(storage: torch.UntypedStorage, address: int, byte_count: int) -> bool:
    """Change a storage's address and size in place. Returns False on PyTorch 2.11, which cannot."""
    swap = getattr(storage, "_swap_data_ptr_", None)
    if swap is None:
        return False
    # Only storages of one size, or an empty one, can be swapped.
    swap(storage_at(0, storage.device, 0))
    swap(storage_at(address, storage.device, byte_count))
    return True


def copy_lazy_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    """Conjugation and negation are flags on a tensor, which a copy of its bytes lacks."""
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())

"""Device memory behind tensors.

Each storage gets an address that is not real: a number of its own in the high bits, and byte offsets in the low 40.
So `data_ptr()` alone leads to its place, from any view, storage slice or DLPack import. The storage object holds
the lease, which therefore ends with the last view. Queued operators hold the place, and so keep its block for longer.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from anygpu.backend.deferring import queue
from anygpu.backend.device import devices
from anygpu.backend.library import NAME
from anygpu.backend.private import interrupts, memory
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.runtime.allocator import MemoryBlock
from anygpu.runtime.device import Device
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.startup import inheritance

OFFSET_BITS = 40
OFFSET_MASK = (1 << OFFSET_BITS) - 1
#: Real addresses stay below this number, so no other device's tensor is ever taken for one of ours.
_FIRST_NUMBER = 1 << 17
_SMALL_BYTES = 1 << 16


class Place:
    """Where a storage lies, and its snapshots with it. Like a lease it has no `__init__`, which would cost a call."""

    __slots__ = ("block", "device", "device_index", "is_held", "needs_check", "size")
    #: An operator's result gets its block only when a launch needs that.
    block: MemoryBlock | None
    #: In bytes. It is negative if the operator that was to fill the storage has failed.
    size: int
    device: Device
    device_index: int
    #: Whether its lease still runs.
    is_held: bool
    #: Whether each use must go through `check_backed`, because the storage was ever resized, lost or given a note.
    needs_check: bool

    @interrupts.shielded
    def memory(self) -> MemoryBlock:
        if self.block is None:
            self.check_values()
            self.block = self.device.allocator.allocate(self.size)
        return self.block

    def check_values(self) -> None:
        if self.size < 0:
            raise RuntimeError("this tensor has no values: the device failed on its operator, and raised that earlier")

    @interrupts.shielded
    def lose(self) -> None:
        self.__del__()
        self.block, self.size, self.needs_check = None, -1, True

    # Ctrl-C in here would be lost.
    @interrupts.shielded
    def __del__(self) -> None:
        if self.block is not None:
            self.device.allocator.release(self.block)


#: By an address's number.
PLACES: dict[int, Place] = {}
#: What was worked out from a storage's content, by its number.
_NOTES: dict[int, Any] = {}
#: By a storage's number, those of the snapshots that still share its block. Whatever writes it must `unshare` first.
SHARED: dict[int, set[int]] = {}
#: By a snapshot's number, what keeps its block: the storage that it was taken of, and later a lease of its own.
_KEEPERS: dict[int, object] = {}
_fresh_numbers = itertools.count(_FIRST_NUMBER)
_spare_numbers: list[int] = []


class Lease:
    __slots__ = ("number",)
    number: int

    # The defaults outlive this module's globals when the interpreter exits.
    @interrupts.shielded
    def __del__(self, places: Any = PLACES, spare_numbers: Any = _spare_numbers, notes: Any = _NOTES) -> None:
        notes.pop(self.number, None)
        places.pop(self.number).is_held = False
        spare_numbers.append(self.number)


class _Loan:
    """A further number for a place, which says nothing about whether the program holds that."""

    def __init__(self, place: Place) -> None:
        self.number = _new_number()
        PLACES[self.number] = place

    def __del__(self, places: Any = PLACES) -> None:
        del places[self.number]


class SharedLease:
    """A second number for the block of another storage."""

    __slots__ = ("_origin", "number")

    def __init__(self, origin: int, keeper: object) -> None:
        self._origin, self.number = origin, _new_number()
        PLACES[self.number], _KEEPERS[self.number] = PLACES[origin], keeper
        SHARED.setdefault(origin, set()).add(self.number)

    @interrupts.shielded
    def __del__(self, tables: Any = (PLACES, SHARED, _KEEPERS, _NOTES, _spare_numbers)) -> None:
        places, shared, keepers, notes, spare_numbers = tables
        sharers = shared.get(self._origin, set())
        sharers.discard(self.number)
        if not sharers:
            shared.pop(self._origin, None)
        notes.pop(self.number, None)
        del places[self.number], keepers[self.number]
        spare_numbers.append(self.number)


hide_from_dynamo(Place.__del__)
hide_from_dynamo(Lease.__del__)
hide_from_dynamo(SharedLease.__del__)


class OutOfMemoryError(OutOfDeviceMemory, torch.OutOfMemoryError):
    """An allocation, a launch or a copy found no room."""


OutOfDeviceMemory.raised_as = OutOfMemoryError


def _new_number() -> int:
    return _spare_numbers.pop() if _spare_numbers else next(_fresh_numbers)


@interrupts.shielded
def _lease(device: Device, index: int, byte_count: int, values: list[Any]) -> Lease:
    """Appends its place and offset to `values`."""
    place, lease = Place(), Lease()
    place.block, place.size, place.device = None, byte_count, device
    place.device_index, place.is_held, place.needs_check = index, True, False
    lease.number = number = _new_number()
    PLACES[number] = place
    values += place, 0
    return lease


@interrupts.shielded
def unshare(number: int) -> None:
    """Give the storage's snapshots, if it has any, a copy of its block. The queue must be flushed."""
    if number not in SHARED:
        return
    place = PLACES[number]
    copy = _lease(place.device, place.device_index, place.size, [])
    place.device.copy(place.memory(), PLACES[copy.number].memory(), place.memory().size)
    for sharer in list(SHARED.pop(number, ())):
        # It may have snapshots in turn, which would be left with the old block.
        unshare(sharer)
        PLACES[sharer], _KEEPERS[sharer] = PLACES[copy.number], copy


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor reaches over."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))


class Blueprint:
    """Makes uninitialised tensors of one layout on one device."""

    __slots__ = ("_device", "_index", "_make", "byte_count", "layout")

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int) -> None:
        self._device, self._index = devices.opened(index), index
        inheritance.note_use()
        if dtype in (torch.float64, torch.complex128) and not self._device.capabilities.float64:
            raise TypeError(
                f"{self._device.description.name} has no float64, so anygpu:{index} cannot hold {dtype}; convert the "
                "tensor with .float() first, or keep it on the CPU"
            )
        self.layout = tuple(shape), tuple(strides), dtype
        self.byte_count = span(shape, strides) * dtype.itemsize
        self._make = memory.tensor_maker(shape, strides, dtype, index)

    def lease(self, values: list[Any]) -> Lease:
        """For a tensor that has no block yet. Appends its place and offset to `values`."""
        return _lease(self._device, self._index, self.byte_count, values)

    def tensor(self, lease: Lease) -> torch.Tensor:
        return self._make(lease.number << OFFSET_BITS, lease)

    def create(self, values: list[Any]) -> torch.Tensor:
        """Both at once."""
        lease = _lease(self._device, self._index, self.byte_count, values)
        return self._make(lease.number << OFFSET_BITS, lease)

    def allocate(self) -> torch.Tensor:
        values: list[Any] = []
        tensor, allocator = self.create(values), self._device.allocator
        is_tight = allocator.allocated + self.byte_count > allocator.budget // 2
        if self.byte_count > _SMALL_BYTES or (is_tight and not queue.spares()):
            # Queued operators keep blocks that the program has dropped, and have been promised others.
            queue.flush()
        values[0].memory()
        return tensor


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: devices.DeviceLike) -> torch.Tensor:
    return Blueprint(shape, strides, dtype, devices.index_of(device)).allocate()


def borrowed(
    place: Place | None, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int
) -> torch.Tensor:
    """A tensor in a place that a queued operator holds."""
    if place is None:
        return empty(shape, strides, dtype, index)
    loan = _Loan(place)
    return memory.tensor_maker(shape, strides, dtype, index)(loan.number << OFFSET_BITS | offset, loan)


def new_storage(byte_count: int, device: torch.device) -> torch.UntypedStorage:
    if byte_count < 0:
        raise RuntimeError(f"a storage cannot have {byte_count} bytes")
    return empty((byte_count,), (1,), torch.uint8, device).untyped_storage()


def locate(
    tensor: torch.Tensor, *, only_reads: bool = False, is_upload: bool = False
) -> tuple[Device, MemoryBlock, int]:
    """The device, the block, and the byte offset in it of a tensor that has elements."""
    address = tensor.data_ptr()
    if not is_upload or address >> OFFSET_BITS in SHARED or not queue.spares(PLACES[address >> OFFSET_BITS]):
        queue.flush()
    place = PLACES[address >> OFFSET_BITS]
    check_backed(tensor)
    if not only_reads:
        unshare(address >> OFFSET_BITS)
    return place.device, place.memory(), address & OFFSET_MASK


def check_backed(tensor: torch.Tensor) -> None:
    """Precedes a use of the tensor's memory. A storage can be shrunk under its tensors, and any use may write it."""
    address, needed = tensor.data_ptr(), span(tensor.shape, tensor.stride()) * tensor.itemsize
    _NOTES.pop(address >> OFFSET_BITS, None)
    place = PLACES.get(address >> OFFSET_BITS)
    if place:
        place.check_values()
    if needed and (place is None or (address & OFFSET_MASK) + needed > place.size):
        raise RuntimeError("this tensor reaches beyond its storage, which was resized or freed; resize it back first")


def set_note(tensor: torch.Tensor, note: Any) -> None:
    """Keep `note` until the tensor's storage is next used. Version counters would miss writes through aliases."""
    number = tensor.data_ptr() >> OFFSET_BITS
    if number in PLACES:
        PLACES[number].needs_check, _NOTES[number] = True, note


def get_note(tensor: torch.Tensor) -> Any:
    return _NOTES.get(tensor.data_ptr() >> OFFSET_BITS)


def resized(storage: torch.UntypedStorage, byte_count: int) -> torch.UntypedStorage:
    """A storage of `byte_count` with the same content and address, so that existing views follow.

    It is the same object, except on PyTorch 2.11, which cannot change a storage's size.
    """
    lease = getattr(storage, "lease", None)
    if not isinstance(lease, Lease):
        raise RuntimeError("Trying to resize storage that is not resizable")
    queue.flush()
    unshare(lease.number)
    old = PLACES[lease.number]
    other, index = _lease(old.device, old.device_index, byte_count, []), old.device_index
    new = PLACES[other.number]
    old.device.copy(old.memory(), new.memory(), min(old.memory().size, new.memory().size))
    new.needs_check = True
    # `other` takes the old block with it.
    PLACES[lease.number], PLACES[other.number] = new, old
    address = lease.number << OFFSET_BITS
    if not memory.set_storage_size(storage, address, byte_count):
        storage = memory.storage_at(address, torch.device(NAME, index), byte_count)
        storage.lease = lease  # type: ignore[attr-defined]
    return storage

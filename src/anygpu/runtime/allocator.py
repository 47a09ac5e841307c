"""A caching allocator that cuts blocks out of a few large buffers.

Launches run in order, so a block can be handed out again as soon as the host has released it. Each buffer has
`GUARD_BYTES` to spare at both ends: kernels may read, but never write, that far outside a block.
"""

from __future__ import annotations

import bisect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from anygpu.runtime.errors import OutOfDeviceMemory

GUARD_BYTES = 256
_ALIGNMENT = 256
#: Released blocks wait whole for the next request of their size: up to this size until memory is short, and larger ones
#: until a block must be cut.
_SMALL_BYTES = 64 << 10
_SEGMENT_BYTES = range(2 << 20, 1 << 30)


@dataclass(eq=False)
class _Segment:
    number: int
    buffer: Any
    size: int
    #: Free ranges, as start to stop and as stop to start.
    stops: dict[int, int] = field(default_factory=dict)
    starts: dict[int, int] = field(default_factory=dict)


class MemoryBlock:
    """`size` bytes of `buffer`, from `offset` on."""

    __slots__ = ("buffer", "offset", "segment", "size")

    def __init__(self, segment: _Segment, offset: int, size: int) -> None:
        self.segment = segment
        self.buffer = segment.buffer
        self.offset = offset
        self.size = size


def _amount(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB" if count >> 30 else f"{count / (1 << 20):.2f} MiB"


class Allocator:
    def __init__(
        self,
        create_buffer: Callable[[int], Any],
        buffer_limit: int,
        budget: int,
        note_block: Callable[[Any, int, int], None] = lambda *_: None,
    ) -> None:
        """`create_buffer` raises MemoryError when the driver refuses. `note_block` is as in `Driver`."""
        self._create_buffer, self._note_block = create_buffer, note_block
        self.largest_block = (buffer_limit - 2 * GUARD_BYTES) & -_ALIGNMENT
        self.budget = budget
        self.allocated = self.peak_allocated = self.reserved = self.peak_reserved = 0
        self.segments_created = 0
        self._lock = threading.Lock()
        self._segments: dict[int, _Segment] = {}
        #: Every free range as (size, segment number, start), sorted for best fit.
        self._free: list[tuple[int, int, int]] = []
        self._small: defaultdict[int, list[MemoryBlock]] = defaultdict(list)
        self._large: defaultdict[int, list[MemoryBlock]] = defaultdict(list)
        #: Gives up memory that was `set aside`, before a request fails.
        self.relieve: Callable[[], None] = lambda: None

    def allocate(self, byte_count: int) -> MemoryBlock:
        size = (byte_count + _ALIGNMENT - 1) & -_ALIGNMENT or _ALIGNMENT
        try:
            block = (self._small if size <= _SMALL_BYTES else self._large)[size].pop()
        except IndexError:
            block = None
        block = block or self._cut(size)
        self.allocated += size
        if self.allocated > self.peak_allocated:
            self.peak_allocated = self.allocated
        return block

    def release(self, block: MemoryBlock) -> None:
        """Give a block back. Takes no lock, because the garbage collector may call it from inside `allocate`."""
        self.allocated -= block.size
        (self._small if block.size <= _SMALL_BYTES else self._large)[block.size].append(block)

    def empty_cache(self) -> None:
        with self._lock:
            self._merge_released(small_too=True)
            self._drop_unused_segments()

    @contextmanager
    def setting_aside(self, size: int) -> Iterator[None]:
        """Count a buffer that the block creates as reserved, until `take_back`."""
        if self.reserved + size > self.budget:
            self.empty_cache()
        if self.reserved + size > self.budget:
            raise self._exhausted(size)
        try:
            yield
        except MemoryError:
            raise self._exhausted(size) from None
        with self._lock:
            self.reserved += size
            self.peak_reserved = max(self.peak_reserved, self.reserved)

    def take_back(self, size: int) -> None:
        with self._lock:
            self.reserved -= size

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def _cut(self, size: int) -> MemoryBlock:
        try:
            return self._cut_once(size)
        except OutOfDeviceMemory:
            reserved = self.reserved
            self.relieve()
            if self.reserved == reserved:
                raise
        return self._cut_once(size)

    def _cut_once(self, size: int) -> MemoryBlock:
        with self._lock:
            self._merge_released(small_too=False)
            if not self._fits(size):
                self._merge_released(small_too=True)
            if not self._fits(size):
                self._grow(size)
            length, number, start = self._free[bisect.bisect_left(self._free, (size, 0, 0))]
            segment = self._segments[number]
            self._remove_range(segment, start, start + length)
            if length > size:
                self._add_range(segment, start + size, start + length)
            self._note_block(segment.buffer, start, start + size)
            return MemoryBlock(segment, start, size)

    def _fits(self, size: int) -> bool:
        return bool(self._free) and self._free[-1][0] >= size

    def _add_range(self, segment: _Segment, start: int, stop: int) -> None:
        segment.stops[start], segment.starts[stop] = stop, start
        bisect.insort(self._free, (stop - start, segment.number, start))

    def _remove_range(self, segment: _Segment, start: int, stop: int) -> None:
        # Ctrl-C strikes at calls. With none between the deletions, it may leak a range but cannot corrupt the tables.
        position = bisect.bisect_left(self._free, (stop - start, segment.number, start))
        del segment.stops[start], segment.starts[stop], self._free[position]

    def _merge_released(self, *, small_too: bool) -> None:
        for waiting in (self._large, self._small) if small_too else (self._large,):
            for size in [*waiting]:
                # Other threads take from these lists without the lock, so testing one first would not do.
                while True:
                    try:
                        block = waiting[size].pop()
                    except IndexError:
                        break
                    self._merge(block)
                if not waiting[size]:
                    del waiting[size]

    def _merge(self, block: MemoryBlock) -> None:
        segment, start, stop = block.segment, block.offset, block.offset + block.size
        if start in segment.starts:
            start, joint = segment.starts[start], start
            self._remove_range(segment, start, joint)
        if stop in segment.stops:
            joint, stop = stop, segment.stops[stop]
            self._remove_range(segment, joint, stop)
        self._add_range(segment, start, stop)

    def _drop_unused_segments(self) -> None:
        for segment in list(self._segments.values()):
            if segment.stops.get(GUARD_BYTES) == GUARD_BYTES + segment.size:
                self._remove_range(segment, GUARD_BYTES, GUARD_BYTES + segment.size)
                del self._segments[segment.number]
                self.reserved -= segment.size

    def _grow(self, size: int) -> None:
        if size > self.largest_block:
            raise OutOfDeviceMemory(
                f"a tensor of {_amount(size)} is larger than the {_amount(self.largest_block)} that this device's "
                "driver allows in one buffer; use a smaller batch, or split the tensor"
            )
        # Growing by half keeps buffers few. Unused ones were too small for this request, so they make way.
        generous = min(max(self.reserved // 2 & -_ALIGNMENT, _SEGMENT_BYTES.start), _SEGMENT_BYTES.stop)
        self._drop_unused_segments()
        for attempt in (max(size, min(generous, self.largest_block)), size):
            if self.reserved + attempt > self.budget:
                continue
            try:
                buffer = self._create_buffer(attempt + 2 * GUARD_BYTES)
            except MemoryError:
                continue
            self.segments_created += 1
            segment = self._segments[self.segments_created] = _Segment(self.segments_created, buffer, attempt)
            self._add_range(segment, GUARD_BYTES, GUARD_BYTES + attempt)
            self.reserved += attempt
            self.peak_reserved = max(self.peak_reserved, self.reserved)
            return
        raise self._exhausted(size)

    def _exhausted(self, size: int) -> OutOfDeviceMemory:
        return self.shortage(f"{_amount(size)} were asked for")

    def shortage(self, cause: str) -> OutOfDeviceMemory:
        return OutOfDeviceMemory(
            f"anygpu is out of memory: {cause}, with {_amount(self.allocated)} in use and "
            f"{_amount(self.reserved)} reserved of {_amount(self.budget)}; free tensors, or use a smaller batch"
        )

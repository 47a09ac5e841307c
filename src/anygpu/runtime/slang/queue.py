"""Records commands into batches. They run as if in order, but only those that share a block wait for each other."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from anygpu.lang.dialects.slang import INLINE_BYTES
from anygpu.runtime.driver_api import AfterEach, Event, Waiting
from anygpu.runtime.slang.kernels import Binding
from anygpu.runtime.slang.recording import Batch, Buffer, Timeline, place_of

#: A transfer that waits takes at most this much pinned memory at a time.
_PIECE_BYTES = 32 << 20


def _bytes_of(data: np.ndarray) -> np.ndarray:
    """A view of an array whose elements are dense, in the order of its memory."""
    return data.ravel("K").view(np.uint8)


def _pinned_place(data: np.ndarray) -> tuple[Buffer, int]:
    return cast(tuple[Buffer, int], place_of(data))


class Queue:
    """All queues of a device share its timeline, so each command follows all earlier ones of any queue."""

    def __init__(self, timeline: Timeline[Any], is_timed: bool) -> None:
        self._timeline, self._is_timed = timeline, is_timed

    def launch(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        timeline = self._timeline
        with timeline.lock:
            while waiting:
                # Ctrl-C strikes after calls, so `popleft` could lose an entry, and `taken` is always accurate.
                (launches, frame), taken = waiting[0], 0
                del waiting[0]
                try:
                    for launch in launches:
                        if self._is_timed:
                            timeline.submit()
                        batch = timeline.open_batch(self._is_timed)
                        batch.kept += launch, frame[:]
                        dispatches = self._prepare(batch, launch.binding, frame)
                        taken += 1
                        list(dispatches)
                        events.append(batch)
                        if self._is_timed:
                            timeline.submit()
                        if after_each:
                            after_each(launch)
                except BaseException:
                    waiting.appendleft((launches[taken:], frame))
                    raise

    #: Nothing starts before its batch is submitted.
    launch_together = launch

    def _prepare(self, batch: Batch, binding: Binding, frame: list[Any]) -> Iterator[None]:
        addresses: list[int] = []
        read: list[int] = []
        written: list[int] = []
        for place, is_written in binding.buffers:
            if (buffer := frame[place]) is None:
                addresses.append(0)
            else:
                addresses.append(buffer.address + frame[place + 1])
                (written if is_written else read).append(buffer.block_at(frame[place + 1]))
        arguments = binding.pack(*addresses, *[frame[place] for place in binding.late], binding.tail)
        if len(arguments) > INLINE_BYTES:
            memory = batch.host_memory(len(arguments))
            memory[:] = np.frombuffer(arguments, np.uint8)
            holder, offset = _pinned_place(memory)
            arguments = struct.pack("Q", holder.address + offset)
        batch.order(read, written)
        return batch.dispatches(binding.pipeline, arguments, binding.groups)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray, *, wait: bool) -> Batch:
        data = _bytes_of(data)
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            with self._timeline.lock:
                if not (source := place_of(piece)):
                    memory = self._timeline.open_batch(False).host_memory(len(piece))
                    memory[:] = piece
                    source = _pinned_place(memory)
                batch = self.copy(*source, buffer, offset + start, len(piece))
            if wait:
                batch.wait()
        return batch

    def read(self, buffer: Buffer, offset: int, into: np.ndarray, *, wait: bool, after: Event | None = None) -> Batch:
        into = _bytes_of(into)
        for start in range(0, len(into) or 1, _PIECE_BYTES):
            piece = into[start : start + _PIECE_BYTES]
            with self._timeline.lock:
                if not (target := place_of(piece)):
                    batch = self._timeline.open_batch(False)
                    batch.deliveries.append((piece, memory := batch.host_memory(len(piece))))
                    target = _pinned_place(memory)
                batch = self.copy(buffer, offset + start, *target, len(piece))
            if wait:
                batch.wait()
        return batch

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> Batch:
        with self._timeline.lock:
            batch = self._timeline.open_batch(False)
            if size:
                batch.kept += source, target
                batch.order([source.block_at(source_offset)], [target.block_at(target_offset)])
                batch.copy(source, source_offset, target, target_offset, size)
            return batch

    def marker(self) -> Batch:
        with self._timeline.lock:
            return self._timeline.open_batch(False)

    def flush(self) -> None:
        with self._timeline.lock:
            self._timeline.submit()

    def finish(self) -> None:
        self._timeline.finish()

    def create_buffer(self, size: int) -> Buffer:
        # Buffers just dropped are freed only once the work queued on them is done.
        self.finish()
        return self._timeline.create_buffer(size)

    def create_pinned(self, size: int) -> np.ndarray:
        return np.asarray(self._timeline.create_buffer(size, on_host=True))

"""Records commands into batches. They run as if in order, but only those that share a block wait for each other."""

from __future__ import annotations

import struct
from ctypes import byref
from typing import Any, cast

import numpy as np

from anygpu.lang.dialects.slang import INLINE_BYTES, ROW_GROUPS
from anygpu.runtime.driver_api import AfterEach, Event, Waiting
from anygpu.runtime.slang import vulkan
from anygpu.runtime.slang.batches import Batch, Timeline
from anygpu.runtime.slang.context import Buffer, place_of
from anygpu.runtime.slang.kernels import Binding

#: A transfer that waits takes at most this much pinned memory at a time.
_PIECE_BYTES = 32 << 20


def _bytes_of(data: np.ndarray) -> np.ndarray:
    """A view of an array whose elements are dense, in the order of its memory."""
    return data.ravel("K").view(np.uint8)


def _pinned_place(data: np.ndarray) -> tuple[Buffer, int]:
    return cast(tuple[Buffer, int], place_of(data))


class Queue:
    """All queues of a device share its timeline, so each command follows all earlier ones of any queue."""

    def __init__(self, timeline: Timeline, is_timed: bool) -> None:
        self._timeline, self._context, self._is_timed = timeline, timeline.context, is_timed

    def launch(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        timeline, vk = self._timeline, self._context.vk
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
                        self._prepare(batch, launch.binding, frame)
                        rows, rest = divmod(launch.binding.groups, ROW_GROUPS)
                        taken += 1
                        try:
                            if rows:
                                vk.vkCmdDispatch(batch.commands, ROW_GROUPS, rows, 1)
                        finally:
                            vk.vkCmdDispatchBase(batch.commands, 0, rows, 0, rest, 1, 1)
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

    def _prepare(self, batch: Batch, binding: Binding, frame: list[Any]) -> None:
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
        vk, commands, stage = self._context.vk, batch.commands, vulkan.SHADER_STAGE_COMPUTE_BIT
        batch.order(read, written)
        vk.vkCmdBindPipeline(commands, vulkan.PIPELINE_BIND_POINT_COMPUTE, binding.pipeline)
        vk.vkCmdPushConstants(commands, self._context.layout, stage, 0, len(arguments), arguments)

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
        region = vulkan.BufferCopy(srcOffset=source_offset, dstOffset=target_offset, size=size)
        with self._timeline.lock:
            batch = self._timeline.open_batch(False)
            if size:
                batch.kept += source, target
                batch.order([source.block_at(source_offset)], [target.block_at(target_offset)])
                self._context.vk.vkCmdCopyBuffer(batch.commands, source.handle, target.handle, 1, byref(region))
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
        return Buffer(self._context, size)

    def create_pinned(self, size: int) -> np.ndarray:
        return np.asarray(Buffer(self._context, size, on_host=True))

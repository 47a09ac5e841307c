"""Metal's batches, each a command buffer with one concurrent encoder, and its timeline."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from anygpu.runtime.metal.framework import LOST, NO_MEMORY, Error, made, metal, temporaries
from anygpu.runtime.metal.kernels import Pipeline
from anygpu.runtime.slang import recording

#: Metal's own copies would interrupt the encoder, and on macOS promise only to move whole words.
_COPY = """#include <metal_stdlib>
using namespace metal;
struct Span { ulong source, target, size; };
[[kernel, max_total_threads_per_threadgroup(256)]] void copy_bytes(
    uint3 group [[threadgroup_position_in_grid]], uint3 item [[thread_position_in_threadgroup]],
    constant Span *span [[buffer(0)]]) {
  const ulong start = (ulong(group.x) * 256 + item.x) * 16, source = span->source, target = span->target;
  if (start + 16 <= span->size && (source | target) % 16 == 0)
    *(device uint4 *)(target + start) = *(device uint4 *)(source + start);
  else
    for (ulong at = start; at < start + 16 && at < span->size; at++)
      *(device uchar *)(target + at) = *(device uchar *)(source + at);
}
"""
_GROUP_COPY_BYTES = 256 * 16


class Buffer(recording.Buffer):
    """Lies in the memory that the GPU shares with the host. Metal tracks which command buffers use it."""

    def __init__(self, chip: Any, size: int, on_host: bool) -> None:
        with temporaries():
            self.handle = chip.newBufferWithLength_options_(size, metal().MTLResourceStorageModeShared)
            if self.handle is None:
                raise Error(f"Metal has no room for a buffer of {size} bytes", NO_MEMORY)
            mapped = np.frombuffer(self.handle.contents().as_buffer(size), np.uint8).ctypes.data if on_host else 0
            super().__init__(size, self.handle.gpuAddress(), mapped)


class Batch(recording.Batch):
    """Only a list until it is submitted, since Metal aborts a process that drops an encoder before its end."""

    def __init__(self, timeline: Timeline, scratch: np.ndarray, is_timed: bool) -> None:
        super().__init__(timeline, scratch, is_timed)
        self._copier = timeline.copier
        #: Each launch's pipeline, arguments and count of workgroups; and None for each barrier.
        self._steps: list[tuple[Pipeline, bytes, int] | None] = []
        #: Its command buffer, while that runs.
        self.commands: Any = None
        #: If it is timed: the clock's seconds at its start and its end.
        self.seconds = 0.0, 0.0

    def dispatches(self, pipeline: Pipeline, arguments: bytes, groups: int) -> Iterator[None]:
        return map(self._steps.append, [(pipeline, arguments, groups)] if groups else [])

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> None:
        span = struct.pack("3Q", source.address + source_offset, target.address + target_offset, size)
        self._steps.append((self._copier, span, -(-size // _GROUP_COPY_BYTES)))

    def _barrier(self) -> None:
        self._steps.append(None)

    def encode(self, commands: Any, resources: list[Any]) -> None:
        """Declaring the resources makes them resident, and orders this batch after earlier ones that wrote to them."""
        api, encoders = metal(), list[Any]()
        try:
            # Ctrl-C strikes after calls, so a plain assignment could lose the encoder.
            encoders += map(commands.computeCommandEncoderWithDispatchType_, [api.MTLDispatchTypeConcurrent])
            encoder = made((encoders[0], None))
            usage = api.MTLResourceUsageRead | api.MTLResourceUsageWrite
            encoder.useResources_count_usage_(resources, len(resources), usage)
            for step in self._steps:
                if step is None:
                    encoder.memoryBarrierWithScope_(api.MTLBarrierScopeBuffers)
                    continue
                pipeline, arguments, groups = step
                encoder.setComputePipelineState_(pipeline.state)
                if arguments:
                    encoder.setBytes_length_atIndex_(arguments, len(arguments), 0)
                encoder.dispatchThreadgroups_threadsPerThreadgroup_((groups, 1, 1), (pipeline.group_size, 1, 1))
        finally:
            if encoders and encoders[0] is not None:
                encoders[0].endEncoding()

    def complete(self) -> None:
        super().complete()
        self._steps = []


class Timeline(recording.Timeline[Batch]):
    """The device's one command queue."""

    Error = Error

    def __init__(self, chip: Any) -> None:
        super().__init__()
        self._chip, self._queue = chip, made((chip.newCommandQueue(), None))
        self.copier = Pipeline(chip, _COPY)
        #: Kernels reach memory by address, so each batch may use any of these. They are few and large.
        self._buffers = weakref.WeakSet[Buffer]()
        self._idle: list[np.ndarray] = []

    def create_buffer(self, size: int, *, on_host: bool = False) -> Buffer:
        buffer = Buffer(self._chip, size, on_host)
        with self.lock:
            self._buffers.add(buffer)
        return buffer

    def _begin(self, is_timed: bool) -> Batch:
        scratch = self._idle.pop() if self._idle else self.create_buffer(recording.SCRATCH_BYTES, on_host=True)
        return Batch(self, np.asarray(scratch), is_timed)

    def _lose(self, cause: str) -> Exception:
        self._failure = Error(cause, LOST)
        return self._failure

    def submit(self) -> None:
        if self._failure:
            raise self._failure
        if not (batch := self._open):
            return
        number = self._submitted + 1
        with temporaries():
            try:
                commands = made((self._queue.commandBuffer(), None))
                batch.encode(commands, [buffer.handle for buffer in self._buffers])
            except Error as error:
                raise self._lose(f"Metal took no more work: {error}") from error
            commit = commands.commit
            # Ctrl-C strikes after calls, so there is none between these records and the submission.
            self._open, self._submitted, batch.number, batch.commands = None, number, number, commands
            self._running += [batch]
            commit()

    def _block_until(self, number: int) -> None:
        with self.lock:
            awaited = [batch.commands for batch in self._running if (batch.number or 0) <= number]
        for commands in awaited:
            commands.waitUntilCompleted()

    def _retire(self) -> None:
        if self._failure:
            raise self._failure
        api, running = metal(), self._running
        while running and (status := running[0].commands.status()) >= api.MTLCommandBufferStatusCompleted:
            batch = running[0]
            if status == api.MTLCommandBufferStatusError:
                # The text tells a timeout from a shortage or a bad address. The batch's work is lost in any case.
                raise self._lose(f"Metal aborted a command: {batch.commands.error().localizedDescription()}")
            if batch.is_timed:
                batch.seconds = batch.commands.GPUStartTime(), batch.commands.GPUEndTime()
            batch.complete()
            self._ended = batch.number or 0
            self._idle.append(running.popleft().scratch)
            batch.commands = None

"""Commands that go to the device together, and the order in which such batches end."""

from __future__ import annotations

import threading
from collections import deque
from ctypes import byref, c_uint64, sizeof

import numpy as np

from anygpu.runtime.slang import vulkan
from anygpu.runtime.slang.context import Buffer, Context

#: Each batch has this much host memory for small transfers and long arguments. What does not fit gets its own.
_SCRATCH_BYTES, _SCRATCH_ALIGNMENT = 1 << 17, 16
_WORK = vulkan.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vulkan.PIPELINE_STAGE_TRANSFER_BIT
_ALL_MEMORY = byref(
    vulkan.MemoryBarrier(
        srcAccessMask=vulkan.ACCESS_MEMORY_WRITE_BIT,
        dstAccessMask=vulkan.ACCESS_MEMORY_READ_BIT | vulkan.ACCESS_MEMORY_WRITE_BIT,
    )
)
_FOREVER = 2**64 - 1


class _Recorder:
    """What a batch borrows until it has ended."""

    def __init__(self, context: Context) -> None:
        vk = context.vk
        self.scratch = np.asarray(Buffer(context, _SCRATCH_BYTES, on_host=True))
        self.pool = context.create(
            vk.vkCreateCommandPool, vulkan.CommandPoolCreateInfo(queueFamilyIndex=context.family)
        )
        wanted = vulkan.CommandBufferAllocateInfo(commandPool=self.pool, commandBufferCount=1)
        self.commands = vulkan.fetched(vk.vkAllocateCommandBuffers, context.handle, byref(wanted))
        clock = vulkan.QueryPoolCreateInfo(queryType=vulkan.QUERY_TYPE_TIMESTAMP, queryCount=2)
        self.stamps = context.create(vk.vkCreateQueryPool, clock)


class Batch:
    """Also the event of each of its commands."""

    def __init__(self, timeline: Timeline, recorder: _Recorder, is_timed: bool) -> None:
        self._timeline, self._vk, self.recorder, self.commands = (
            timeline,
            timeline.context.vk,
            recorder,
            recorder.commands,
        )
        self.is_timed, self.is_closed, self._scratch_used = is_timed, False, 0
        #: Its place on the timeline, once it is submitted.
        self.number: int | None = None
        #: What its commands use.
        self.kept: list[object] = []
        #: Copies on the host that complete its reads, as target and source.
        self.deliveries: list[tuple[np.ndarray, np.ndarray]] = []
        #: If it is timed: the device's clock at its start and its end.
        self.ticks = (c_uint64 * 2)()
        #: The blocks that its launches have read and written since the last barrier, by their addresses.
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._cut_count = timeline.context.cut_count
        self.barrier_count = 0
        beginning = vulkan.CommandBufferBeginInfo(flags=vulkan.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self._vk.vkResetCommandPool(timeline.context.handle, recorder.pool, 0)
        self._vk.vkBeginCommandBuffer(self.commands, byref(beginning))
        if is_timed:
            self._vk.vkCmdResetQueryPool(self.commands, recorder.stamps, 0, 2)
            self._stamp(0)

    def _stamp(self, number: int) -> None:
        self._vk.vkCmdWriteTimestamp(
            self.commands, vulkan.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self.recorder.stamps, number
        )

    def _barrier(self, waiting_stages: int = _WORK) -> None:
        self._vk.vkCmdPipelineBarrier(self.commands, _WORK, waiting_stages, 0, 1, _ALL_MEMORY, 0, None, 0, None)
        self._read, self._written = set(), set()
        self.barrier_count += 1

    def order(self, read: list[int], written: list[int]) -> None:
        """Makes the next command, which uses these blocks, wait if it depends on an earlier one.

        Once blocks have been cut anew, equal memory may have different addresses here, so it waits in any case.
        """
        cut_count = self._timeline.context.cut_count
        is_apart = (
            self._written.isdisjoint(read) and self._written.isdisjoint(written) and self._read.isdisjoint(written)
        )
        if not is_apart or cut_count != self._cut_count:
            self._barrier()
            self._cut_count = cut_count
        self._read.update(read)
        self._written.update(written)

    def close(self) -> None:
        """Its last barrier orders it before the host's reads, and before every later batch."""
        self._barrier(_WORK | vulkan.PIPELINE_STAGE_HOST_BIT)
        if self.is_timed:
            self._stamp(1)
        self.is_closed = True
        self._vk.vkEndCommandBuffer(self.commands)

    def host_memory(self, size: int) -> np.ndarray:
        """Bytes that the device can reach until the batch has ended."""
        start = self._scratch_used
        if start + size > _SCRATCH_BYTES:
            self.kept.append(own := np.asarray(Buffer(self._timeline.context, size, on_host=True)))
            return own
        self._scratch_used += size + -size % _SCRATCH_ALIGNMENT
        return self.recorder.scratch[start : start + size]

    def wait(self) -> None:
        self._timeline.wait(self)


class Timeline:
    """The device's one Vulkan queue, with a semaphore that counts the batches that have ended.

    At most one batch is open. Hold `lock` to record into it.
    """

    def __init__(self, context: Context) -> None:
        self.context, self.lock, self._vk = context, threading.RLock(), context.vk
        self._queue = vulkan.fetched(self._vk.vkGetDeviceQueue, context.handle, context.family, 0)
        counting = vulkan.SemaphoreTypeCreateInfo(semaphoreType=vulkan.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = c_uint64(
            context.create(self._vk.vkCreateSemaphore, vulkan.SemaphoreCreateInfo(pNext=counting))
        )
        self._open: Batch | None = None
        self._running: deque[Batch] = deque()
        self._idle: list[_Recorder] = []
        self._submitted = self._ended = 0
        #: Commands that were accepted have been lost, so nothing later can be trusted.
        self._failure: vulkan.Error | None = None

    def open_batch(self, is_timed: bool) -> Batch:
        if self._open and self._open.is_closed:
            # Ctrl-C has interrupted its submission.
            self.submit()
        if not self._open:
            self._retire()
            self._open = Batch(self, self._idle.pop() if self._idle else _Recorder(self.context), is_timed)
        return self._open

    def submit(self) -> None:
        if self._failure:
            raise self._failure
        if not (batch := self._open):
            return
        number = self._submitted + 1
        wanted = vulkan.SubmitInfo(
            pNext=vulkan.TimelineSemaphoreSubmitInfo(
                signalSemaphoreValueCount=1, pSignalSemaphoreValues=c_uint64(number)
            ),
            commandBufferCount=1,
            pCommandBuffers=c_uint64(batch.commands),
            signalSemaphoreCount=1,
            pSignalSemaphores=self._semaphore,
        )
        reference = byref(wanted)
        try:
            if not batch.is_closed:
                batch.close()
            # Ctrl-C strikes after calls, so there is none between these records and the submission.
            self._open, self._submitted, batch.number = None, number, number
            self._running += [batch]
            self._vk.vkQueueSubmit(self._queue, 1, reference, 0)
        except vulkan.Error as error:
            self._failure = vulkan.Error(f"submitting work ({error})", vulkan.ERROR_DEVICE_LOST)
            raise self._failure from error

    def status(self, batch: Batch) -> int:
        with self.lock:
            if batch.number is None:
                return 1
            try:
                if batch.number > self._ended:
                    self._retire()
            except vulkan.Error as error:
                return error.code
            return int(batch.number > self._ended)

    def wait(self, batch: Batch) -> None:
        with self.lock:
            if batch.number is None:
                self.submit()
            number = batch.number or 0
        self._wait_for(number)

    def finish(self) -> None:
        with self.lock:
            self.submit()
        self._wait_for(self._submitted)

    def _wait_for(self, number: int) -> None:
        if self._failure:
            raise self._failure
        if number > self._ended:
            wanted = vulkan.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=self._semaphore, pValues=c_uint64(number))
            self._vk.vkWaitSemaphores(self.context.handle, byref(wanted), _FOREVER)
            with self.lock:
                self._retire()

    def _retire(self) -> None:
        """Completes the batches that the device has ended, in order."""
        if self._failure:
            raise self._failure
        vk, device, running = self._vk, self.context.handle, self._running
        reached = vulkan.fetched(vk.vkGetSemaphoreCounterValue, device, self._semaphore) if running else 0
        while running and (number := running[0].number or 0) <= reached:
            batch = running[0]
            for target, source in batch.deliveries:
                target[:] = source
            if batch.is_timed:
                stamps, size = batch.recorder.stamps, sizeof(batch.ticks)
                vk.vkGetQueryPoolResults(device, stamps, 0, 2, size, batch.ticks, size // 2, vulkan.QUERY_RESULT_64_BIT)
            batch.kept, batch.deliveries, self._ended = [], [], number
            self._idle.append(running.popleft().recorder)

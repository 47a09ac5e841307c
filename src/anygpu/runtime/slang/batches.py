"""Vulkan's batches, which are command buffers, and its timeline."""

from __future__ import annotations

from collections.abc import Iterator
from ctypes import byref, c_uint32, c_uint64, memmove, sizeof
from functools import cached_property
from itertools import starmap

import numpy as np

from anygpu.lang.dialects.slang import ROW_GROUPS
from anygpu.runtime.slang import recording, vulkan
from anygpu.runtime.slang.context import Buffer, Context

_WORK = vulkan.PIPELINE_STAGE_COMPUTE_SHADER_BIT | vulkan.PIPELINE_STAGE_TRANSFER_BIT
_ALL_MEMORY = byref(
    vulkan.MemoryBarrier(
        srcAccessMask=vulkan.ACCESS_MEMORY_WRITE_BIT,
        dstAccessMask=vulkan.ACCESS_MEMORY_READ_BIT | vulkan.ACCESS_MEMORY_WRITE_BIT,
    )
)
_ONCE = byref(vulkan.CommandBufferBeginInfo(flags=vulkan.COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT))
#: In nanoseconds. Python notices Ctrl-C only between waits.
_LONGEST_WAIT = 100_000_000
#: The longest arguments that a kernel may have, and the room for them with their padding.
ARGUMENT_BYTES, _SLOT_BYTES = 4096, 4096 + 256


class _LongArguments:
    """A uniform buffer with a slot for each launch of a batch. GPUs read it as cheaply as push constants."""

    def __init__(self, context: Context) -> None:
        vk, kind = context.vk, vulkan.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC
        self.buffer = Buffer(context, recording.MOST_LAUNCHES * _SLOT_BYTES, context.near_memory, on_host=True)
        sizes = vulkan.DescriptorPoolSize(type=kind, descriptorCount=1)
        pool = context.create(
            vk.vkCreateDescriptorPool, vulkan.DescriptorPoolCreateInfo(maxSets=1, poolSizeCount=1, pPoolSizes=sizes)
        )
        wanted = vulkan.DescriptorSetAllocateInfo(
            descriptorPool=pool, descriptorSetCount=1, pSetLayouts=context.set_layout
        )
        handle = vulkan.fetched(vk.vkAllocateDescriptorSets, context.handle, byref(wanted))
        slot = vulkan.DescriptorBufferInfo(buffer=self.buffer.handle, range=_SLOT_BYTES)
        update = vulkan.WriteDescriptorSet(dstSet=handle, descriptorCount=1, descriptorType=kind, pBufferInfo=slot)
        vk.vkUpdateDescriptorSets(context.handle, 1, byref(update), 0, None)
        self.sets = byref(c_uint64(handle))


class _Recorder:
    """What a batch borrows until it has ended."""

    def __init__(self, context: Context, semaphore: c_uint64) -> None:
        self._context, vk = context, context.vk
        self.scratch = np.asarray(Buffer(context, recording.SCRATCH_BYTES, context.host_memory, on_host=True))
        self.pool = context.create(
            vk.vkCreateCommandPool, vulkan.CommandPoolCreateInfo(queueFamilyIndex=context.family)
        )
        wanted = vulkan.CommandBufferAllocateInfo(commandPool=self.pool, commandBufferCount=1)
        self.commands = vulkan.fetched(vk.vkAllocateCommandBuffers, context.handle, byref(wanted))
        clock = vulkan.QueryPoolCreateInfo(queryType=vulkan.QUERY_TYPE_TIMESTAMP, queryCount=2)
        self.stamps = context.create(vk.vkCreateQueryPool, clock)
        #: What its submission will set the semaphore to.
        self.number = c_uint64()
        submission = vulkan.SubmitInfo(
            pNext=vulkan.TimelineSemaphoreSubmitInfo(signalSemaphoreValueCount=1, pSignalSemaphoreValues=self.number),
            commandBufferCount=1,
            pCommandBuffers=c_uint64(self.commands),
            signalSemaphoreCount=1,
            pSignalSemaphores=semaphore,
        )
        self.submission = byref(submission)

    @cached_property
    def long_arguments(self) -> _LongArguments:
        return _LongArguments(self._context)


class Batch(recording.Batch):
    def __init__(self, timeline: Timeline, recorder: _Recorder, is_timed: bool) -> None:
        super().__init__(timeline, recorder.scratch, is_timed)
        self._context, self._vk = timeline.context, timeline.context.vk
        self.recorder, self.commands = recorder, recorder.commands
        #: If it is timed: the device's clock at its start and its end.
        self.ticks = (c_uint64 * 2)()
        self._vk.vkResetCommandPool(timeline.context.handle, recorder.pool, 0)
        self._vk.vkBeginCommandBuffer(self.commands, _ONCE)
        if is_timed:
            self._vk.vkCmdResetQueryPool(self.commands, recorder.stamps, 0, 2)
            self._stamp(0)

    def _stamp(self, number: int) -> None:
        self._vk.vkCmdWriteTimestamp(
            self.commands, vulkan.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self.recorder.stamps, number
        )

    def _barrier(self, waiting_stages: int = _WORK) -> None:
        self._context.barrier(self.commands, _WORK, waiting_stages, 0, 1, _ALL_MEMORY, 0, None, 0, None)

    def dispatches(self, pipeline: int, arguments: bytes, groups: int) -> Iterator[None]:
        context, commands = self._context, self.commands
        context.bind_pipeline(commands, vulkan.PIPELINE_BIND_POINT_COMPUTE, pipeline)
        if (size := len(arguments)) > context.inline_bytes:
            long, start = self.recorder.long_arguments, self.launch_count * _SLOT_BYTES
            memmove(long.buffer.host_address + start, arguments, size)
            point = vulkan.PIPELINE_BIND_POINT_COMPUTE
            context.bind_sets(commands, point, context.layout, 0, 1, long.sets, 1, byref(c_uint32(start)))
        else:
            context.push(commands, context.layout, vulkan.SHADER_STAGE_COMPUTE_BIT, 0, size, arguments)
        rows, rest = divmod(groups, ROW_GROUPS)
        last = commands, 0, rows, 0, rest, 1, 1
        return starmap(context.dispatch, ((commands, 0, 0, 0, ROW_GROUPS, rows, 1), last) if rows else (last,))

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> None:
        region = vulkan.BufferCopy(srcOffset=source_offset, dstOffset=target_offset, size=size)
        self._vk.vkCmdCopyBuffer(self.commands, source.handle, target.handle, 1, byref(region))

    def close(self) -> None:
        """Its last barrier orders it before the host's reads, and before every later batch."""
        self._barrier(_WORK | vulkan.PIPELINE_STAGE_HOST_BIT)
        if self.is_timed:
            self._stamp(1)
        self.is_closed = True
        self._vk.vkEndCommandBuffer(self.commands)


class Timeline(recording.Timeline[Batch]):
    """The device's one Vulkan queue, with a semaphore that counts the batches that have ended."""

    Error = vulkan.Error

    def __init__(self, context: Context, compute_units: int = 1) -> None:
        super().__init__(compute_units)
        self.context, self._vk = context, context.vk
        self._queue = vulkan.fetched(self._vk.vkGetDeviceQueue, context.handle, context.family, 0)
        counting = vulkan.SemaphoreTypeCreateInfo(semaphoreType=vulkan.SEMAPHORE_TYPE_TIMELINE)
        self._semaphore = c_uint64(
            context.create(self._vk.vkCreateSemaphore, vulkan.SemaphoreCreateInfo(pNext=counting))
        )
        self._idle: list[_Recorder] = []

    def create_buffer(self, size: int, *, on_host: bool = False) -> Buffer:
        context = self.context
        return Buffer(context, size, context.host_memory if on_host else context.own_memory, on_host=on_host)

    def _begin(self, is_timed: bool) -> Batch:
        return Batch(self, self._idle.pop() if self._idle else _Recorder(self.context, self._semaphore), is_timed)

    def submit(self) -> None:
        if self._failure:
            raise self._failure
        if not (batch := self._open):
            return
        number = batch.recorder.number.value = self._submitted + 1
        try:
            if not batch.is_closed:
                batch.close()
            # Ctrl-C strikes after calls, so there is none between these records and the submission.
            self._open, self._submitted, batch.number = None, number, number
            self._running += [batch]
            self._vk.vkQueueSubmit(self._queue, 1, batch.recorder.submission, 0)
        except vulkan.Error as error:
            self._failure = vulkan.Error(f"submitting work ({error})", vulkan.ERROR_DEVICE_LOST)
            raise self._failure from error

    def _block_until(self, number: int) -> None:
        wanted = vulkan.SemaphoreWaitInfo(semaphoreCount=1, pSemaphores=self._semaphore, pValues=c_uint64(number))
        while self._vk.vkWaitSemaphores(self.context.handle, byref(wanted), _LONGEST_WAIT) == vulkan.TIMEOUT:
            pass

    def _retire(self) -> None:
        if self._failure:
            raise self._failure
        vk, device, running = self._vk, self.context.handle, self._running
        reached = vulkan.fetched(vk.vkGetSemaphoreCounterValue, device, self._semaphore) if running else 0
        while running and (number := running[0].number or 0) <= reached:
            batch = running[0]
            if batch.is_timed:
                stamps, size = batch.recorder.stamps, sizeof(batch.ticks)
                flags = vulkan.QUERY_RESULT_64_BIT | vulkan.QUERY_RESULT_WAIT_BIT
                vk.vkGetQueryPoolResults(device, stamps, 0, 2, size, batch.ticks, size // 2, flags)
            batch.complete()
            self._ended = number
            self._idle.append(running.popleft().recorder)

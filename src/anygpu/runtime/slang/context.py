"""A logical Vulkan device, and the buffers in it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_float
from typing import Any

from anygpu.lang.dialects.slang import INLINE_BYTES
from anygpu.runtime.slang import recording, vulkan
from anygpu.runtime.slang.chip import Chip

_USAGE = (
    vulkan.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vulkan.BUFFER_USAGE_TRANSFER_DST_BIT
    | vulkan.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vulkan.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
_ON_HOST = vulkan.MEMORY_PROPERTY_HOST_VISIBLE_BIT | vulkan.MEMORY_PROPERTY_HOST_COHERENT_BIT


class Context:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.vk, self.family = chip, vulkan.loader(), chip.compute_family()
        queues = vulkan.DeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=c_float(1))
        wanted = vulkan.DeviceCreateInfo(
            pNext=chip.features_to_enable(), queueCreateInfoCount=1, pQueueCreateInfos=queues
        )
        self.handle = vulkan.created(self.vk.vkCreateDevice, chip.handle, wanted)
        inline = vulkan.PushConstantRange(stageFlags=vulkan.SHADER_STAGE_COMPUTE_BIT, size=INLINE_BYTES)
        layout = vulkan.PipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=inline)
        #: Of every kernel: none has descriptors, since all memory is reached by its address.
        self.layout = self.create(self.vk.vkCreatePipelineLayout, layout)

    def create(self, function: Callable[..., Any], description: Any) -> int:
        return vulkan.created(function, self.handle, description)

    def destroy_with(self, owner: object, function: Callable[..., None], handle: int) -> None:
        """Destroys the handle once its owner is gone; but not at exit or in a forked child, which lacks the driver."""
        process_id, device = os.getpid(), self.handle

        def destroy() -> None:
            if os.getpid() == process_id:
                function(device, handle, None)

        weakref.finalize(owner, destroy).atexit = False


class Buffer(recording.Buffer):
    """A buffer with memory of its own."""

    def __init__(self, context: Context, size: int, *, on_host: bool = False) -> None:
        vk, device, needs = context.vk, context.handle, vulkan.MemoryRequirements()
        self.handle = context.create(vk.vkCreateBuffer, vulkan.BufferCreateInfo(size=size, usage=_USAGE))
        context.destroy_with(self, vk.vkDestroyBuffer, self.handle)
        vk.vkGetBufferMemoryRequirements(device, self.handle, byref(needs))
        cached = _ON_HOST | vulkan.MEMORY_PROPERTY_HOST_CACHED_BIT
        kinds = context.chip.memory_types(*(cached, _ON_HOST) if on_host else [vulkan.MEMORY_PROPERTY_DEVICE_LOCAL_BIT])
        wanted = vulkan.MemoryAllocateInfo(
            pNext=vulkan.MemoryAllocateFlagsInfo(flags=vulkan.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT),
            allocationSize=needs.size,
            memoryTypeIndex=next(kind for kind in kinds if needs.memoryTypeBits >> kind & 1),
        )
        memory = context.create(vk.vkAllocateMemory, wanted)
        context.destroy_with(self, vk.vkFreeMemory, memory)
        vk.vkBindBufferMemory(device, self.handle, memory, 0)
        address = vk.vkGetBufferDeviceAddress(device, byref(vulkan.BufferDeviceAddressInfo(buffer=self.handle)))
        mapped = vulkan.fetched(vk.vkMapMemory, device, memory, 0, size, 0) if on_host else 0
        super().__init__(size, address, mapped)

"""A logical Vulkan device, and the buffers in it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_float, c_uint64
from typing import Any

from anygpu.runtime.slang import recording, vulkan
from anygpu.runtime.slang.chip import Chip

_USAGE = (
    vulkan.BUFFER_USAGE_TRANSFER_SRC_BIT
    | vulkan.BUFFER_USAGE_TRANSFER_DST_BIT
    | vulkan.BUFFER_USAGE_UNIFORM_BUFFER_BIT
    | vulkan.BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vulkan.BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
)
_ON_HOST = vulkan.MEMORY_PROPERTY_HOST_VISIBLE_BIT | vulkan.MEMORY_PROPERTY_HOST_COHERENT_BIT
#: Drivers that take longer arguments within a command keep them in memory in any case.
_MOST_INLINE_BYTES = 256


class Context:
    def __init__(self, chip: Chip) -> None:
        self.chip, self.vk, (self.family, self.clock_bits) = chip, vulkan.loader(), chip.compute_family()
        self.modes, self.own_memory = chip.float_modes(), chip.own_memory_types()
        #: The memory types for what the host reads, and for what it only writes and kernels read many times.
        self.host_memory = chip.memory_types(_ON_HOST | vulkan.MEMORY_PROPERTY_HOST_CACHED_BIT, _ON_HOST)
        self.near_memory = chip.memory_types(_ON_HOST | vulkan.MEMORY_PROPERTY_DEVICE_LOCAL_BIT, _ON_HOST)
        queues = vulkan.DeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=c_float(1))
        extensions = [name.encode() for name in chip.matrices.extensions]
        wanted = vulkan.DeviceCreateInfo(
            pNext=chip.features_to_enable(),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queues,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=(c_char_p * len(extensions))(*extensions),
        )
        self.handle = vulkan.created(self.vk.vkCreateDevice, chip.handle, wanted)
        #: Arguments up to this size travel within a command, and longer ones in a uniform buffer.
        self.inline_bytes = min(chip.properties.limits.maxPushConstantsSize, _MOST_INLINE_BYTES)
        inline = vulkan.PushConstantRange(stageFlags=vulkan.SHADER_STAGE_COMPUTE_BIT, size=self.inline_bytes)
        uniform = vulkan.DescriptorSetLayoutBinding(
            descriptorType=vulkan.DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
            descriptorCount=1,
            stageFlags=vulkan.SHADER_STAGE_COMPUTE_BIT,
        )
        one_set = vulkan.DescriptorSetLayoutCreateInfo(bindingCount=1, pBindings=uniform)
        self.set_layout = c_uint64(self.create(self.vk.vkCreateDescriptorSetLayout, one_set))
        layout = vulkan.PipelineLayoutCreateInfo(
            setLayoutCount=1, pSetLayouts=self.set_layout, pushConstantRangeCount=1, pPushConstantRanges=inline
        )
        #: Of every kernel, since all memory is reached by its address.
        self.layout = self.create(self.vk.vkCreatePipelineLayout, layout)
        self.bind_pipeline, self.bind_sets, self.push, self.dispatch, self.barrier = (
            vulkan.command(self.handle, f"vkCmd{name}")
            for name in ("BindPipeline", "BindDescriptorSets", "PushConstants", "DispatchBase", "PipelineBarrier")
        )

    def create(self, function: Callable[..., Any], description: Any) -> int:
        return vulkan.created(function, self.handle, description)

    def allocate(self, size: int, memory_types: Sequence[int]) -> int:
        """Memory of the first of these types that has room. Vulkan forbids asking a heap for more than its size."""
        flags = vulkan.MemoryAllocateFlagsInfo(flags=vulkan.MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        for kind in (kind for kind in memory_types if size <= self.chip.heap_bytes(kind)):
            wanted = vulkan.MemoryAllocateInfo(pNext=flags, allocationSize=size, memoryTypeIndex=kind)
            try:
                return self.create(self.vk.vkAllocateMemory, wanted)
            except vulkan.Error as error:
                if error.code != vulkan.ERROR_OUT_OF_DEVICE_MEMORY:
                    raise
        raise vulkan.Error("vkAllocateMemory", vulkan.ERROR_OUT_OF_DEVICE_MEMORY)

    def destroy_with(self, owner: object, function: Callable[..., None], handle: int) -> None:
        """Destroys the handle once its owner is gone; but not at exit or in a forked child, which lacks the driver."""
        process_id, device = os.getpid(), self.handle

        def destroy() -> None:
            if os.getpid() == process_id:
                function(device, handle, None)

        weakref.finalize(owner, destroy).atexit = False


class Buffer(recording.Buffer):
    """A buffer with memory of its own."""

    def __init__(self, context: Context, size: int, memory_types: Sequence[int], *, on_host: bool) -> None:
        vk, device, needs = context.vk, context.handle, vulkan.MemoryRequirements()
        self.handle = context.create(vk.vkCreateBuffer, vulkan.BufferCreateInfo(size=size, usage=_USAGE))
        context.destroy_with(self, vk.vkDestroyBuffer, self.handle)
        vk.vkGetBufferMemoryRequirements(device, self.handle, byref(needs))
        memory = context.allocate(needs.size, [kind for kind in memory_types if needs.memoryTypeBits >> kind & 1])
        context.destroy_with(self, vk.vkFreeMemory, memory)
        vk.vkBindBufferMemory(device, self.handle, memory, 0)
        address = vk.vkGetBufferDeviceAddress(device, byref(vulkan.BufferDeviceAddressInfo(buffer=self.handle)))
        mapped = vulkan.fetched(vk.vkMapMemory, device, memory, 0, size, 0) if on_host else 0
        super().__init__(size, address, mapped)

"""Compiled kernels, and how their arguments reach the driver: one struct, which starts with the buffers' addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import byref
from typing import Any

from anygpu.lang.accesses import accesses_of
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import footprint
from anygpu.runtime.slang import vulkan
from anygpu.runtime.slang.context import Context

#: What a launch holds, and what each of its buffers adds.
_LAUNCH_BYTES, _BUFFER_BYTES = 600, 100


class Bindable:
    """A kernel of Vulkan's or Metal's."""

    functions: frozenset[tuple[str, DType]]
    pipeline: Any

    def __init__(self, source: str) -> None:
        self.source = source
        self._written: frozenset[int] | None = None

    def bind(self, call: KernelCall, places: Mapping[Any, int], constants: list[Any]) -> Binding:
        if self._written is None:
            self._written = accesses_of(call).written
        return Binding(self.pipeline, call, places, self._written)


class Kernel(Bindable):
    def __init__(self, context: Context, code: bytes, source: str) -> None:
        super().__init__(source)
        vk = context.vk
        words = ctypes.create_string_buffer(code)
        module = context.create(vk.vkCreateShaderModule, vulkan.ShaderModuleCreateInfo(codeSize=len(code), pCode=words))
        stage = vulkan.PipelineShaderStageCreateInfo(
            stage=vulkan.SHADER_STAGE_COMPUTE_BIT, module=module, pName=ctypes.create_string_buffer(b"main")
        )
        wanted = vulkan.ComputePipelineCreateInfo(flags=vulkan.PIPELINE_CREATE_DISPATCH_BASE_BIT, layout=context.layout)
        wanted.stage = stage
        try:
            self.pipeline = vulkan.fetched(vk.vkCreateComputePipelines, context.handle, 0, 1, byref(wanted), None)
        finally:
            vk.vkDestroyShaderModule(context.handle, module, None)
        context.destroy_with(self, vk.vkDestroyPipeline, self.pipeline)


class Binding:
    """Where a call's arguments lie in a frame."""

    __slots__ = ("buffers", "groups", "late", "pack", "pipeline", "tail")

    def __init__(self, pipeline: Any, call: KernelCall, places: Mapping[Any, int], written: frozenset[int]) -> None:
        packer, self.tail = call.packing()
        self.pipeline, self.groups, self.pack = pipeline, call.groups, packer.pack
        #: Each one's place, and whether the kernel may write to it.
        self.buffers = [(places[buffer.handle], at in written) for at, buffer in enumerate(call.buffers)]
        self.late = [places[late] for late in call.late]
        footprint.note(_LAUNCH_BYTES + _BUFFER_BYTES * len(self.buffers) + len(self.tail))

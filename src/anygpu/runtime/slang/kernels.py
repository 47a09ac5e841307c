"""Compiled kernels, and how their arguments reach the driver: one struct, which starts with the buffers' addresses."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t
from typing import Any

from anygpu.lang.arguments import FAULT, TALLY
from anygpu.lang.dialects.slang import written_buffers
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import footprint
from anygpu.runtime.slang import spirv, vulkan
from anygpu.runtime.slang.context import Context

#: What a launch holds, and what each of its buffers adds.
_LAUNCH_BYTES, _BUFFER_BYTES = 600, 100


class Bindable:
    """A kernel of Vulkan's or Metal's."""

    functions: frozenset[tuple[str, DType]]
    pipeline: Any

    def __init__(self, source: str) -> None:
        self.source, self._written = source, written_buffers(source)

    def bind(self, call: KernelCall, places: Mapping[Any, int], constants: list[Any]) -> Binding:
        return Binding(self.pipeline, call, places, self._written)


@contextmanager
def pipeline_cache(context: Context, content: bytes = b"") -> Iterator[int]:
    """A driver ignores content that another driver or chip made."""
    wanted = vulkan.PipelineCacheCreateInfo(
        initialDataSize=len(content), pInitialData=ctypes.create_string_buffer(content)
    )
    cache = context.create(context.vk.vkCreatePipelineCache, wanted)
    try:
        yield cache
    finally:
        context.vk.vkDestroyPipelineCache(context.handle, cache, None)


def content_of(context: Context, cache: int) -> bytes:
    size, fetch = c_size_t(), context.vk.vkGetPipelineCacheData
    fetch(context.handle, cache, byref(size), None)
    fetch(context.handle, cache, byref(size), content := ctypes.create_string_buffer(size.value))
    return content.raw[: size.value]


def create_pipeline(context: Context, code: bytes, cache: int = 0) -> int:
    """From SPIR-V as Slang made it."""
    vk, patched = context.vk, spirv.Module(code)
    patched.keep_arithmetic(context.modes)
    if context.chip.properties.deviceType == vulkan.PHYSICAL_DEVICE_TYPE_CPU:
        patched.guard_loads()
    patched.order_accesses()
    patched.limit_push_constants(context.inline_bytes)
    words = ctypes.create_string_buffer(code := bytes(patched))
    module = context.create(vk.vkCreateShaderModule, vulkan.ShaderModuleCreateInfo(codeSize=len(code), pCode=words))
    teams = context.chip.matrices.stage_fields() if b"SPV_KHR_cooperative_matrix" in code else {}
    stage = vulkan.PipelineShaderStageCreateInfo(
        stage=vulkan.SHADER_STAGE_COMPUTE_BIT, module=module, pName=ctypes.create_string_buffer(b"main"), **teams
    )
    wanted = vulkan.ComputePipelineCreateInfo(flags=vulkan.PIPELINE_CREATE_DISPATCH_BASE_BIT, layout=context.layout)
    wanted.stage = stage
    try:
        return vulkan.fetched(vk.vkCreateComputePipelines, context.handle, cache, 1, byref(wanted), None)
    finally:
        vk.vkDestroyShaderModule(context.handle, module, None)


class Kernel(Bindable):
    def __init__(self, context: Context, code: bytes, cached: bytes, source: str) -> None:
        super().__init__(source)
        with pipeline_cache(context, cached) as cache:
            self.pipeline = create_pipeline(context, code, cache)
        context.destroy_with(self, context.vk.vkDestroyPipeline, self.pipeline)


class Binding:
    """Where a call's arguments lie in a frame."""

    __slots__ = ("buffers", "claimed", "distance", "groups", "late", "pack", "pipeline", "tail")

    def __init__(self, pipeline: Any, call: KernelCall, places: Mapping[Any, int], written: frozenset[int]) -> None:
        packer, self.tail = call.packing()
        self.pipeline, self.groups, self.pack = pipeline, call.groups, packer.pack
        #: Each one's place, and whether it counts as written. Launches may report faults and tally in any order.
        self.buffers = [
            (places[buffer.handle], at in written and buffer.handle not in (FAULT, TALLY))
            for at, buffer in enumerate(call.buffers)
        ]
        #: For `Batch.order`, with places for blocks.
        self.claimed: Sequence[int] = ()
        self.distance = 0
        self.late = [places[late] for late in call.late]
        footprint.note(_LAUNCH_BYTES + _BUFFER_BYTES * len(self.buffers) + len(self.tail))

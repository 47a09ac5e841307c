"""An open Vulkan device: its compiler, its programs, and what its errors mean."""

from __future__ import annotations

from typing import Any

from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dialects.slang import Slang
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError, Unsupported
from anygpu.runtime.slang import binaries, compiler, vulkan
from anygpu.runtime.slang.batches import Batch, Timeline
from anygpu.runtime.slang.binaries import Program
from anygpu.runtime.slang.context import Buffer, Context
from anygpu.runtime.slang.kernels import Kernel, content_of, create_pipeline, pipeline_cache
from anygpu.runtime.slang.queue import Queue

_SHORTAGES = vulkan.ERROR_OUT_OF_HOST_MEMORY, vulkan.ERROR_OUT_OF_DEVICE_MEMORY, vulkan.ERROR_TOO_MANY_OBJECTS


class Driver:
    """A binary is an archive of each kernel's SPIR-V, and of what the driver made of that."""

    Error: type[Exception] = vulkan.Error
    dialect: type[Printer] = Slang

    def __init__(self, description: Description) -> None:
        chip = description.handle
        if chip.missing_features:
            raise Unsupported(f"it needs Vulkan 1.2 with {', '.join(chip.missing_features)}; update its driver")
        self._context = Context(chip)
        self._timeline = Timeline(self._context, description.capabilities.compute_units)
        self.target = f"SPIR-V by slangpy {compiler.version()} for {description.name}, {description.driver}"

    def create_queue(self, *, timed: bool = False) -> Queue:
        if timed and not self._context.clock_bits:
            raise RuntimeError("this device's Vulkan driver has no clock, so its kernels cannot be profiled")
        return Queue(self._timeline, timed)

    def note_block(self, buffer: Buffer, start: int, stop: int) -> None:
        self._timeline.note_block(buffer, start, stop)

    def compile(self, source: str, effort: Effort) -> tuple[Program, bytes]:
        program, context = compiler.compile_kernels(source, "spirv"), self._context
        for name in [*program]:
            try:
                with pipeline_cache(context) as cache:
                    context.vk.vkDestroyPipeline(context.handle, create_pipeline(context, program[name], cache), None)
                    program[f"{name}.cache"] = content_of(context, cache)
            except vulkan.Error as error:
                raise BuildError(f"the driver rejected a kernel: {error}") from None
        return program, binaries.packed(program)

    def load(self, binary: bytes) -> Program:
        return binaries.unpacked(binary)

    def kernel(self, program: Program, name: str, source: str) -> Kernel:
        return Kernel(self._context, program[name], program[f"{name}.cache"], source)

    def group_limit(self, kernel: Kernel) -> int | None:
        return None

    def status(self, event: Batch) -> int:
        return self._timeline.status(event)

    def times(self, event: Batch, origin: Batch) -> tuple[float, float]:
        tick, (start, end) = self._context.chip.properties.limits.timestampPeriod * 1e-9, event.ticks
        period = 1 << self._context.clock_bits
        return (start - origin.ticks[0]) % period * tick, (end - start) % period * tick

    def is_shortage(self, error: Exception) -> bool:
        return isinstance(error, vulkan.Error) and error.code in _SHORTAGES

    def is_fatal(self, error: Any) -> bool:
        return bool(error.code == vulkan.ERROR_DEVICE_LOST)

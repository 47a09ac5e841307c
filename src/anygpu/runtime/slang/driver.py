"""An open Vulkan device: its compiler, its programs, and what its errors mean."""

from __future__ import annotations

from typing import Any

from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dialects.slang import Slang
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import Unsupported
from anygpu.runtime.slang import binaries, compiler, spirv, vulkan
from anygpu.runtime.slang.batches import Batch, Timeline
from anygpu.runtime.slang.binaries import Program
from anygpu.runtime.slang.context import Buffer, Context
from anygpu.runtime.slang.kernels import Kernel
from anygpu.runtime.slang.queue import Queue

_SHORTAGES = vulkan.ERROR_OUT_OF_HOST_MEMORY, vulkan.ERROR_OUT_OF_DEVICE_MEMORY


class Driver:
    """A binary is an archive of SPIR-V, which serves any chip. Drivers cache what they make of it themselves."""

    Error: type[Exception] = vulkan.Error
    dialect: type[Printer] = Slang

    def __init__(self, description: Description) -> None:
        chip = description.handle
        if chip.missing_features:
            raise Unsupported(f"it needs Vulkan 1.2 with {', '.join(chip.missing_features)}; update its driver")
        self._context = Context(chip)
        self._timeline, self._modes = Timeline(self._context), chip.float_modes()
        self.target = f"SPIR-V by slangpy {compiler.version()}"

    def create_queue(self, *, timed: bool = False) -> Queue:
        return Queue(self._timeline, timed)

    def note_block(self, buffer: Buffer, start: int, stop: int) -> None:
        self._timeline.note_block(buffer, start, stop)

    def compile(self, source: str, effort: Effort) -> tuple[Program, bytes]:
        program = {name: spirv.as_written(code) for name, code in compiler.compile_kernels(source, "spirv").items()}
        return program, binaries.packed(program)

    def load(self, binary: bytes) -> Program:
        return binaries.unpacked(binary)

    def kernel(self, program: Program, name: str, source: str) -> Kernel:
        return Kernel(self._context, spirv.with_modes(program[name], self._modes), source)

    def group_limit(self, kernel: Kernel) -> int | None:
        return None

    def status(self, event: Batch) -> int:
        return self._timeline.status(event)

    def times(self, event: Batch, origin: Batch) -> tuple[float, float]:
        tick, (start, end) = self._context.chip.properties.limits.timestampPeriod * 1e-9, event.ticks
        return (start - origin.ticks[0]) * tick, (end - start) * tick

    def is_shortage(self, error: Exception) -> bool:
        return isinstance(error, vulkan.Error) and error.code in _SHORTAGES

    def is_fatal(self, error: Any) -> bool:
        return bool(error.code == vulkan.ERROR_DEVICE_LOST)

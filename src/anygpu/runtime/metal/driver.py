"""An open Metal device: its compiler, its programs, and what its errors mean."""

from __future__ import annotations

from typing import Any

from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dialects.slang_for_metal import SlangForMetal
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError
from anygpu.runtime.metal import framework, kernels, sources
from anygpu.runtime.metal.batches import Batch, Buffer, Timeline
from anygpu.runtime.slang import binaries, compiler
from anygpu.runtime.slang.binaries import Program
from anygpu.runtime.slang.queue import Queue


class Driver:
    """A binary is an archive of Metal's source. The system caches what it makes of that itself."""

    Error: type[Exception] = framework.Error
    dialect: type[Printer] = SlangForMetal

    def __init__(self, description: Description) -> None:
        self._chip, self._timeline = description.handle, Timeline(description.handle)
        self.target = f"Metal by slangpy {compiler.version()}, mended as in revision {sources.REVISION}"

    def create_queue(self, *, timed: bool = False) -> Queue:
        return Queue(self._timeline, timed)

    def note_block(self, buffer: Buffer, start: int, stop: int) -> None:
        self._timeline.note_block(buffer, start, stop)

    def compile(self, source: str, effort: Effort) -> tuple[Program, bytes]:
        texts = sources.translated(source)
        try:
            for text in texts.values():
                kernels.library(self._chip, text)
        except framework.Error as error:
            raise BuildError(f"Metal's compiler rejected a kernel: {error}") from None
        program = {name: text.encode() for name, text in texts.items()}
        return program, binaries.packed(program)

    def load(self, binary: bytes) -> Program:
        return binaries.unpacked(binary)

    def kernel(self, program: Program, name: str, source: str) -> kernels.Kernel:
        return kernels.Kernel(self._chip, program[name].decode(), source)

    def group_limit(self, kernel: kernels.Kernel) -> int | None:
        return int(kernel.pipeline.state.maxTotalThreadsPerThreadgroup())

    def status(self, event: Batch) -> int:
        return self._timeline.status(event)

    def times(self, event: Batch, origin: Batch) -> tuple[float, float]:
        start, end = event.seconds
        return start - origin.seconds[0], end - start

    def is_shortage(self, error: Exception) -> bool:
        return isinstance(error, framework.Error) and error.code == framework.NO_MEMORY

    def is_fatal(self, error: Any) -> bool:
        return bool(error.code == framework.LOST)

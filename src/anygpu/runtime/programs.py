"""Compiled programs, cached in memory by what their call bakes in, and on disk by their source."""

from __future__ import annotations

import re
import threading
from collections.abc import Hashable
from typing import cast

import pyopencl as cl
from pyopencl._cl import _Program

from anygpu.lang.atoms.hopper import HIDDEN
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import cache, pocl
from anygpu.runtime.description import Description
from anygpu.runtime.errors import BuildError


def reveal_hopper_instructions(ptx: bytes) -> bytes:
    """NVIDIA's binaries are PTX text, so a target that no build option selects can be written in."""
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(HIDDEN.encode(), b"")


class Programs:
    """Uses pyopencl's bare program class, since `cl.Program` adds a second cache, of pickles."""

    def __init__(self, context: cl.Context, description: Description) -> None:
        self._context = context
        self._description = description
        self._kernels: dict[Hashable, cl.Kernel] = {}
        self._lock = threading.Lock()
        #: How many programs the driver compiled from source, and how many came from the disk.
        self.compiled = self.loaded = 0
        device = description.handle
        self._options = "-cl-std=CL1.2 -w"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        self._target = "\n".join([device.platform.version, device.name, device.version, device.driver_version])
        if description.kind == "CPU":
            # A cache in a shared home folder must not hand AVX-512 code to a machine without it.
            self._target += f"\n{device.native_vector_width_float}"

    def kernel(self, call: KernelCall) -> cl.Kernel:
        key = call.key
        with self._lock:
            if key not in self._kernels:
                with pocl.keeping_signal_handlers():
                    program = self._program(call.source(self._description.capabilities))
                self._kernels[key] = cl.Kernel(program, call.name)
            return self._kernels[key]

    def _program(self, source: str) -> _Program:
        key = "\n".join([self._target, self._options, source])
        if binary := cache.read("programs", key):
            try:
                program = self._from_binary(binary)
            except (cl.Error, BuildError):
                pass  # The driver changed without saying so; the source still serves.
            else:
                self.loaded += 1
                return program
        program = self._build(_Program(self._context, source))
        self.compiled += 1
        binary = cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]
        if HIDDEN in source:
            binary = reveal_hopper_instructions(binary)
            program = self._from_binary(binary)
        cache.write("programs", key, binary)
        return program

    def _from_binary(self, binary: bytes) -> _Program:
        return self._build(_Program(self._context, [self._description.handle], [binary]))

    def _build(self, program: _Program) -> _Program:
        device = self._description.handle
        try:
            program._build(self._options.encode(), [device])
        except cl.Error as error:
            log = program.get_build_info(device, cl.program_build_info.LOG)
            raise BuildError(f"the driver of {self._description.name} rejected a kernel: {log or error}") from None
        return program

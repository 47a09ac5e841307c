"""An open OpenCL device: its context, its compiler, and what its errors mean."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any, cast

import pyopencl as cl
from pyopencl._cl import _Program

from anygpu.lang.atoms.hopper import HIDDEN
from anygpu.lang.atoms.hopper_copies import REGISTERS_AT_START
from anygpu.lang.dialects.opencl import OpenCL
from anygpu.lang.dialects.printer import Printer
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError
from anygpu.runtime.opencl import intel, pocl, pocl_sources
from anygpu.runtime.opencl.kernels import Kernel
from anygpu.runtime.opencl.queue import Queue

#: NVIDIA's driver gives the second for a reset too.
_SHORTAGES = frozenset(
    {cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY}
)
_WAITS = frozenset({"clFinish", "clFlush", "clWaitForEvents"})


def reveal_hopper_instructions(ptx: bytes) -> bytes:
    """Uncomments them in NVIDIA's binary, which is PTX text, and writes in a target that no build option selects."""
    if b"tensormap" in ptx:
        ptx = re.sub(rb"\.version 8\.[012]\b", b".version 8.3", ptx)
        # Warps can trade registers only if their kernel's heading says how many they start with.
        heading = f"\n.maxnreg {REGISTERS_AT_START}\n{{".encode()
        kernels = ptx.split(b".entry ")
        ptx = b".entry ".join(each.replace(b"\n{", heading, 1) if b"setmaxnreg." in each else each for each in kernels)
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(HIDDEN.encode(), b"")


class Driver:
    """An open device. Uses pyopencl's bare program class, since `cl.Program` adds a second cache, of pickles."""

    Error: type[Exception] = cl.Error
    dialect: type[Printer] = OpenCL

    def __init__(self, description: Description) -> None:
        self._device = device = description.handle
        pocl.let_forked_children_exit(self._device)
        self._name, self._is_cpu = description.name, description.kind == "CPU"
        self._context = cl.Context([device])
        self._options = "-cl-std=CL1.2 -w"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        if description.capabilities.flushes_subnormals:
            self._options += " -cl-denorms-are-zero"
        self._large_buffer_flag = 0
        if intel.needs_large_buffers(device):
            self._options += f" {intel.LARGE_BUFFER_OPTION}"
            self._large_buffer_flag = intel.LARGE_BUFFER_FLAG
        # CPUs have no registers to run out of, and NVIDIA's compiler fits them to a kernel's required workgroup.
        self._limits_each_kernel = not self._is_cpu and "cl_nv_device_attribute_query" not in device.extensions
        versions = device.platform.version, device.name, device.version, device.driver_version
        # A cache in a shared home folder must not hand AVX-512 code to a machine without it.
        self.target = "\n".join([*versions, *[str(device.native_vector_width_float)] * self._is_cpu, self._options])

    def create_queue(self, *, timed: bool = False) -> Queue:
        return Queue(self._context, self._is_cpu, timed, self._large_buffer_flag)

    def note_block(self, buffer: cl.Buffer, start: int, stop: int) -> None:
        """OpenCL orders all commands by itself."""

    def compile(self, source: str, effort: Effort) -> tuple[_Program, bytes]:
        with pocl.hiding_message_counts(self._device):
            program = self._compiled(source, effort)
        binary = cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]
        if HIDDEN in source:
            binary = reveal_hopper_instructions(binary)
            program = self.load(binary)
        return program, binary

    def _compiled(self, source: str, effort: Effort) -> _Program:
        if effort is Effort.NONE:
            return self._build(_Program(self._context, source), " -cl-opt-disable")
        if self._is_cpu and (release := pocl.release(self._device)):
            if release < 7:
                source = pocl_sources.with_bodies_apart(source, hastily=effort is Effort.HASTY)
            # This fails at once for a rare function.
            with suppress(BuildError):
                declared = pocl_sources.with_declarations(source)
                return self._build(_Program(self._context, declared), pocl_sources.WITHOUT_HEADER)
        return self._build(_Program(self._context, source))

    def load(self, binary: bytes) -> _Program:
        return self._build(_Program(self._context, [self._device], [binary]))

    def _build(self, program: _Program, more_options: str = "") -> _Program:
        try:
            program._build((self._options + more_options).encode(), [self._device])
        except cl.Error as error:
            log = program.get_build_info(self._device, cl.program_build_info.LOG)
            raise BuildError(f"the driver of {self._name} rejected a kernel: {log or error}") from None
        return program

    def kernel(self, program: _Program, name: str, source: str) -> Kernel:
        kernel = Kernel(program, name)
        kernel.source = source
        return kernel

    def group_limit(self, kernel: Any) -> int | None:
        if not self._limits_each_kernel:
            return None
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def status(self, event: cl.Event) -> int:
        return event.command_execution_status

    def times(self, event: cl.Event, origin: cl.Event) -> tuple[float, float]:
        # Apple's GPUs count ticks of 24 MHz, where others count nanoseconds.
        tick = 125e-9 / 3 if self._name.startswith("Apple") and not self._is_cpu else 1e-9
        return (event.profile.start - origin.profile.start) * tick, (event.profile.end - event.profile.start) * tick

    def is_shortage(self, error: Exception) -> bool:
        return isinstance(error, cl.Error) and error.code in _SHORTAGES

    def is_fatal(self, error: Any) -> bool:
        return bool(error.routine in _WAITS or error.code == cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST)

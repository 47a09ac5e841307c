"""Compiled programs, cached in memory by what their call bakes in, and on disk by their source."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, cast

import pyopencl as cl
from pyopencl._cl import _Program

from anygpu.lang.atoms.hopper import HIDDEN
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import cache, pocl
from anygpu.runtime.description import Description
from anygpu.runtime.errors import BuildError

_BATCH_KERNELS = 8
_PROGRESS_SECONDS = 5

_log = logging.getLogger("anygpu")


class _Wanted(NamedTuple):
    key: Hashable
    name: str
    source: str
    printed: Callable[[str], str]


def reveal_hopper_instructions(ptx: bytes) -> bytes:
    """NVIDIA's binaries are PTX text, so a target that no build option selects can be written in."""
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(HIDDEN.encode(), b"")


class Programs:
    """Uses pyopencl's bare program class, since `cl.Program` adds a second cache, of pickles."""

    def __init__(self, context: cl.Context, description: Description) -> None:
        self._context = context
        self._description = description
        self._kernels: dict[Hashable, cl.Kernel] = {}
        self._programs: dict[str, _Program] = {}
        self.sources: dict[cl.Kernel, str] = {}
        self._lock = threading.RLock()
        #: How many kernels the driver compiled from source, and how many came from the disk.
        self.compiled = self.loaded = 0
        device = description.handle
        self._options = "-cl-std=CL1.2 -w"
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options += " -cl-fp32-correctly-rounded-divide-sqrt"
        if description.capabilities.flushes_subnormals:
            self._options += " -cl-denorms-are-zero"
        self._target = "\n".join([device.platform.version, device.name, device.version, device.driver_version])
        if description.kind == "CPU":
            # A cache in a shared home folder must not hand AVX-512 code to a machine without it.
            self._target += f"\n{device.native_vector_width_float}"

    def kernels(self, calls: Sequence[KernelCall]) -> list[cl.Kernel]:
        keys = [call.key for call in calls]
        with self._lock:
            if missing := {key: call for key, call in zip(keys, calls, strict=True) if key not in self._kernels}:
                with pocl.keeping_signal_handlers():
                    self._provide(missing)
            return [self._kernels[key] for key in keys]

    def _provide(self, calls: dict[Hashable, KernelCall]) -> None:
        unbuilt = []
        for key, call in calls.items():
            printed = call.traced(self._description.capabilities)
            wanted = _Wanted(key, call.name, printed(""), printed)
            if not self._load(wanted):
                unbuilt.append(wanted)
        # Each program costs a fixed time, for the headers. Drivers that compile in parallel get several at once.
        batches = [unbuilt[start : start + _BATCH_KERNELS] for start in range(0, len(unbuilt), _BATCH_KERNELS)]
        threads = 1 if self._description.kind == "CPU" else os.cpu_count()
        pool, done, reported = ThreadPoolExecutor(threads), 0, time.monotonic()
        try:
            for batch, program in zip(
                batches, (pool.map if len(batches) > 1 else map)(self._compile, batches), strict=True
            ):
                for number, wanted in enumerate(batch):
                    self._keep(wanted, program, f"_{number}")
                self.compiled, done = self.compiled + len(batch), done + len(batch)
                if done < len(unbuilt) and time.monotonic() - reported > _PROGRESS_SECONDS:
                    _log.warning(
                        "anygpu: compiled %d of %d kernels; later runs load them from disk", done, len(unbuilt)
                    )
                    reported = time.monotonic()
        finally:
            pool.shutdown(cancel_futures=True)

    def _cache_key(self, source: str) -> str:
        return "\n".join([self._target, self._options, source])

    def _keep(self, wanted: _Wanted, program: _Program, suffix: str) -> None:
        kernel = self._kernels[wanted.key] = cl.Kernel(program, wanted.name + suffix)
        self.sources[kernel] = wanted.source

    def _load(self, wanted: _Wanted) -> bool:
        """A kernel's entry names the program that it was compiled in."""
        digest, _, suffix = (cache.read("kernels", self._cache_key(wanted.source)) or b"").decode().partition(" ")
        try:
            if digest not in self._programs and (binary := digest and cache.read("programs", digest)):
                self._programs[digest] = self._from_binary(binary)
            if digest not in self._programs:
                return False
            self._keep(wanted, self._programs[digest], suffix)
        except (cl.Error, BuildError):
            # The driver changed without saying so; the source still serves.
            return False
        self.loaded += 1
        return True

    def _compile(self, batch: Sequence[_Wanted]) -> _Program:
        source = "\n".join(wanted.printed(f"_{number}") for number, wanted in enumerate(batch))
        program = self._build(_Program(self._context, source))
        binary = cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]
        if HIDDEN in source:
            binary = reveal_hopper_instructions(binary)
            program = self._from_binary(binary)
        digest = hashlib.sha256(self._cache_key(source).encode()).hexdigest()
        cache.write("programs", digest, binary)
        for number, wanted in enumerate(batch):
            cache.write("kernels", self._cache_key(wanted.source), f"{digest} _{number}".encode())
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

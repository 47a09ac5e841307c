"""OpenCL's in-order command queue."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np
import pyopencl as cl

from anygpu.runtime.driver_api import AfterEach, Event, Waiting

_enqueue = cl.enqueue_nd_range_kernel


class Queue(cl.CommandQueue):
    runs_beside_others = True

    def __init__(self, context: cl.Context, is_on_cpu: bool, is_timed: bool, buffer_flags: int) -> None:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if is_timed else 0
        super().__init__(context, properties=properties)
        self._context, self._is_on_cpu = context, is_on_cpu
        self._flags: Any = cl.mem_flags.READ_WRITE | buffer_flags

    def launch(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        while waiting:
            # Ctrl-C strikes after calls, so `popleft` could lose an entry, and `offered` is always accurate.
            (launches, frame), offered = waiting[0], None
            del waiting[0]
            try:
                for launch in launches:
                    binding = launch.binding
                    kernel = binding.kernel
                    # pyopencl's public setters try each argument type in turn, at 11 µs a scalar.
                    kernel._set_arg_multi(binding.pick_buffers(frame))
                    kernel._set_arg_buf(binding.struct_position, binding.pack(*binding.pick_numbers(frame)))
                    offered = launch
                    events.append(_enqueue(self, kernel, binding.work_items, binding.group_size))
                    if after_each:
                        after_each(launch)
            except BaseException as error:
                was_refused = isinstance(error, cl.Error) and error.routine == "clEnqueueNDRangeKernel"
                taken = launches.index(offered) + (not was_refused) if offered else 0
                waiting.appendleft((launches[taken:], frame))
                raise

    def launch_together(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        gate = cl.UserEvent(self._context)
        try:
            cl.enqueue_marker(self, wait_for=[gate])
            self.launch(waiting, events, after_each)
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def note_shared_block(self, launches: object, extents: object) -> None:
        """Launches run one after another in any case."""

    def write(self, buffer: cl.Buffer, offset: int, data: np.ndarray, *, wait: bool) -> cl.Event:
        return cl.enqueue_copy(self, buffer, data, dst_offset=offset, is_blocking=wait)

    def read(self, buffer: cl.Buffer, offset: int, into: np.ndarray, *, wait: bool, after: Any = None) -> cl.Event:
        awaited = None if after is None else [after]
        return cl.enqueue_copy(self, into, buffer, src_offset=offset, is_blocking=wait, wait_for=awaited)

    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> cl.Event:
        offsets: dict[str, Any] = {"src_offset": source_offset, "dst_offset": target_offset}
        return cl.enqueue_copy(self, target, source, byte_count=size, **offsets)

    def marker(self) -> cl.Event:
        return cl.enqueue_marker(self)

    def create_buffer(self, size: int) -> cl.Buffer:
        if self._is_on_cpu:
            # Without this flag PoCL allocates at first use, and aborts the process if it cannot.
            buffer = cl.Buffer(self._context, self._flags | cl.mem_flags.ALLOC_HOST_PTR, size)
            self._prefer_huge_pages(buffer)
            return buffer
        buffer = cl.Buffer(self._context, self._flags, size)
        # GPU drivers allocate at first use, which must be here for a refusal to count as out of memory.
        # Buffers just dropped are freed only once the work queued on them is done.
        self.finish()
        self.write(buffer, 0, np.zeros(4, np.uint8), wait=True)
        return buffer

    def create_pinned(self, size: int) -> np.ndarray:
        # Drivers pin the memory that they allocate for mapping.
        buffer = cl.Buffer(self._context, self._flags | cl.mem_flags.ALLOC_HOST_PTR, size)
        return self._mapped(buffer, cl.map_flags.READ | cl.map_flags.WRITE)

    def _mapped(self, buffer: cl.Buffer, access: Any) -> np.ndarray:
        return cl.enqueue_map_buffer(self, buffer, access, 0, (buffer.size,), np.dtype("B"))[0]

    def _prefer_huge_pages(self, buffer: cl.Buffer) -> None:
        """Asks Linux for huge pages. Many systems give them only on request, and large tensors overrun the TLB."""
        if advice := getattr(mmap, "MADV_HUGEPAGE", None):
            host: Any = self._mapped(buffer, cl.map_flags.READ)
            with host.base:
                start = host.ctypes.data & -mmap.PAGESIZE
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(buffer.size), advice)

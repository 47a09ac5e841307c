"""Buffers whose memory exists once they are created. Drivers would put that off, and then fail at some launch."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np
import pyopencl as cl


def create(queue: cl.CommandQueue, size: int, on_cpu: bool) -> cl.Buffer:
    flags: Any = cl.mem_flags.READ_WRITE
    if on_cpu:
        # Without this flag PoCL allocates at first use, and aborts the process if it cannot.
        buffer = cl.Buffer(queue.context, flags | cl.mem_flags.ALLOC_HOST_PTR, size)
        _prefer_huge_pages(queue, buffer)
        return buffer
    buffer = cl.Buffer(queue.context, flags, size)
    # GPU drivers allocate at first use, which must be here for a refusal to count as out of memory.
    # Buffers just dropped are freed only once the work queued on them is done.
    queue.finish()
    cl.enqueue_copy(queue, buffer, np.zeros(4, np.uint8))
    return buffer


def _prefer_huge_pages(queue: cl.CommandQueue, buffer: cl.Buffer) -> None:
    """Many Linux systems give them only on request, and without them large tensors overrun the TLB."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        mapped: Any = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.dtype("B"))
        host = mapped[0]
        with host.base:
            start = host.ctypes.data & -mmap.PAGESIZE
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(buffer.size), advice)

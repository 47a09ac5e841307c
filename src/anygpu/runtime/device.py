"""An open device: one in-order queue, its memory and its programs.

Launches and small writes return at once. Reads and `synchronize` wait, and raise what kernels have reported.
"""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np
import pyopencl as cl

from anygpu.lang.kernel import KernelCall
from anygpu.runtime import pocl
from anygpu.runtime.allocator import Allocator, Block
from anygpu.runtime.description import Description
from anygpu.runtime.errors import ForkError, fault_error
from anygpu.runtime.profiling import KernelRun, Work
from anygpu.runtime.programs import Programs
from anygpu.runtime.staging import Stages

#: Commands go to the driver in batches, and a launch waits while too many batches are queued.
_BATCH_COMMANDS = 32
_QUEUED_BATCHES = 64
#: Brief launches gather up to the first number. At least as many as the second are queued behind a gate.
_MOST_WAITING, _FEWEST_GATED = 128, 8
#: Ctrl-C cannot end a wait in the driver, so none covers more commands than this.
_COMMANDS_A_WAIT = 4
_ASYNCHRONOUS_WRITE_BYTES = 1 << 18

_enqueue = cl.enqueue_nd_range_kernel


class _ForkedLock:
    """Replaces a device's locks in a forked child, where the driver's threads are gone and any call would hang."""

    def __enter__(self) -> NoReturn:
        raise ForkError

    def __exit__(self, *error: object) -> None:
        pass


def _wait_for(events: list[cl.Event]) -> None:
    """Wait, in steps, for all but the last few events."""
    if len(events) >= _COMMANDS_A_WAIT and events[-1].command_execution_status > cl.command_execution_status.COMPLETE:
        for event in events[_COMMANDS_A_WAIT - 1 :: _COMMANDS_A_WAIT]:
            event.wait()


class Launch:
    """A kernel call, ready to take its memory and late numbers from a frame: a flat list.

    `places` maps each buffer's handle, and each `Late`, to its place in the frame. A buffer takes two places:
    the driver's buffer, then a byte offset. What never changes is appended to `constants`, with which the frame
    must begin.
    """

    __slots__ = (
        "group_size",
        "kernel",
        "pack",
        "pick_buffers",
        "pick_numbers",
        "struct_position",
        "work",
        "work_items",
    )

    def __init__(
        self, kernel: cl.Kernel, call: KernelCall, places: Mapping[Any, int], constants: list[Any], work: Work
    ) -> None:
        def constant(value: object) -> int:
            constants.append(value)
            return len(constants) - 1

        packer, tail = call.packing()
        buffers = [places[buffer.handle] for buffer in call.buffers]
        pairs = [place for position, buffer in enumerate(buffers) for place in (constant(position), buffer)]
        self.kernel, self.work = kernel, work
        self.pick_buffers: Callable[[list[Any]], Any] = itemgetter(*pairs)
        numbers = [*(buffer + 1 for buffer in buffers), *(places[late] for late in call.late), constant(tail)]
        self.pick_numbers: Callable[[list[Any]], Any] = itemgetter(*numbers)
        self.pack = packer.pack
        self.struct_position = len(buffers)
        self.work_items = (call.groups * call.group_size,)
        self.group_size = (call.group_size,)


class Device:
    def __init__(self, description: Description) -> None:
        self.description = description
        self.capabilities = description.capabilities
        pocl.name_unknown_processor(description.handle)
        with pocl.keeping_signal_handlers():
            self._context = cl.Context([description.handle])
        self._queue = cl.CommandQueue(self._context)
        # Threads share kernel objects, so setting arguments and enqueuing must happen as one.
        self._lock: Any = threading.RLock()
        self._waiting: deque[tuple[list[Launch], list[Any]]] = deque()
        self._batch: list[cl.Event] = []
        self._batches: deque[list[cl.Event]] = deque()
        self.launch_count = 0
        self._profiled: list[tuple[Launch, cl.Event]] | None = None
        self.programs = Programs(self._context, description)
        self.allocator = Allocator(self._create_buffer, self.capabilities.buffer_bytes, self.capabilities.memory_bytes)
        has_copy_engine = self.capabilities.parallel_groups
        self.stages = Stages(self._context, self._enqueue_now, self.allocator, self._create_buffer, has_copy_engine)
        #: Where kernels report a fault, as three int64.
        self.fault = Allocator(self._create_buffer, 1024, 1024).allocate(24)
        #: Where float32 products count their blocks by the way that each took, as three uint32.
        self.tally = Allocator(self._create_buffer, 1024, 1024).allocate(12)
        self.write(self.tally, 0, np.zeros(3, np.uint32))
        self._may_have_faulted = False
        self._clear_fault()
        atexit.register(self._finish_at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _finish_at_exit(self) -> None:
        """PoCL crashes when the process exits with work in its queue. Ctrl-C during this wait ends the process."""
        with pocl.keeping_signal_handlers():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            self._queue.finish()

    def _disown(self) -> None:
        atexit.unregister(self._finish_at_exit)
        # Destroying a pending write's event waits for it, here forever, so the child never frees this object.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._lock = self.programs._lock = self.allocator._lock = _ForkedLock()  # type: ignore[assignment]

    def _create_buffer(self, size: int) -> cl.Buffer:
        flags: Any = cl.mem_flags.READ_WRITE
        if self.description.kind == "CPU":
            # Without this flag PoCL allocates at first use, and aborts the process if it cannot.
            flags |= cl.mem_flags.ALLOC_HOST_PTR
        try:
            buffer = cl.Buffer(self._context, flags, size)
            if self.description.kind == "CPU":
                self._prefer_huge_pages(buffer)
            else:
                # GPU drivers allocate at first use, which must be here for a refusal to count as out of memory.
                # Buffers just dropped are freed only once the work queued on them is done.
                self._queue.finish()
                cl.enqueue_copy(self._queue, buffer, np.zeros(4, np.uint8))
        except cl.Error as error:
            raise MemoryError from error
        return buffer

    def _prefer_huge_pages(self, buffer: cl.Buffer) -> None:
        """Many Linux systems give them only on request, and without them large tensors overrun the TLB."""
        if hasattr(mmap, "MADV_HUGEPAGE"):
            mapped: Any = cl.enqueue_map_buffer(
                self._queue, buffer, cl.map_flags.READ, 0, (buffer.size,), np.dtype("B")
            )
            host = mapped[0]
            with host.base:
                start = host.ctypes.data & -mmap.PAGESIZE
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(buffer.size), mmap.MADV_HUGEPAGE)

    def launch(
        self, launches: list[Launch], frame: list[Any], reports_faults: bool = False, brief: bool = False
    ) -> None:
        """`brief` launches may wait for company: waking a CPU driver's threads costs more than they do."""
        with self._lock:
            self._may_have_faulted |= reports_faults
            self.launch_count += len(launches)
            self._waiting.append((launches, frame))
            if not brief or len(self._waiting) >= _MOST_WAITING:
                self._enqueue_waiting()

    def _enqueue_waiting(self) -> None:
        if len(self._waiting) < _FEWEST_GATED:
            self._enqueue_all()
        else:
            # Otherwise the driver's threads wake for each launch, and contend with this one for its locks.
            gate = cl.UserEvent(self._context)
            try:
                cl.enqueue_marker(self._queue, wait_for=[gate])
                self._enqueue_all()
            finally:
                gate.set_status(cl.command_execution_status.COMPLETE)
        if len(self._batch) >= _BATCH_COMMANDS:
            self._submit()

    def _enqueue_all(self) -> None:
        waiting, queue = self._waiting, self._queue
        while waiting:
            launches, frame = waiting.popleft()
            for launch in launches:
                kernel: Any = launch.kernel
                # pyopencl's public setters try each argument type in turn, at 11 µs a scalar.
                kernel._set_arg_multi(launch.pick_buffers(frame))
                kernel._set_arg_buf(launch.struct_position, launch.pack(*launch.pick_numbers(frame)))
                self._batch.append(_enqueue(queue, kernel, launch.work_items, launch.group_size))
                if self._profiled is not None:
                    self._profiled.append((launch, self._batch[-1]))

    def run(self, call: KernelCall) -> None:
        """Launch one call whose buffers' handles are blocks."""
        blocks: list[Any] = [buffer.handle for buffer in call.buffers]
        memory = [part for block in blocks for part in (block.buffer, block.offset)]
        constants: list[Any] = []
        places = {block: 2 * position - len(memory) for position, block in enumerate(blocks)}
        self.launch(
            [Launch(self.programs.kernels([call])[0], call, places, constants, Work(call.name))], constants + memory
        )

    def _record(self, event: cl.Event) -> None:
        self._batch.append(event)
        if len(self._batch) >= _BATCH_COMMANDS:
            self._submit()

    def _submit(self) -> None:
        self._queue.flush()
        self._batches.append(self._batch)
        self._batch = []
        if len(self._batches) > _QUEUED_BATCHES:
            _wait_for(self._batches[0])
            self._batches.popleft()

    def _wait_for_batches(self) -> None:
        self._enqueue_waiting()
        while self._batches:
            _wait_for(self._batches[0])
            self._batches.popleft()
        _wait_for(self._batch)

    def write(self, block: Block, offset: int, data: np.ndarray) -> None:
        """The caller may change `data` as soon as this returns."""
        small = data.nbytes <= _ASYNCHRONOUS_WRITE_BYTES
        with self._lock:
            self._enqueue_waiting()
            if not small:
                self._wait_for_batches()
            source = data.copy() if small else data
            event = cl.enqueue_copy(
                self._queue, block.buffer, source, dst_offset=block.offset + offset, is_blocking=not small
            )
            if small:
                # The event keeps the copy alive until the driver has read it.
                self._record(event)

    def read(self, block: Block, offset: int, into: np.ndarray) -> None:
        with self._lock:
            self._wait_for_batches()
            cl.enqueue_copy(self._queue, into, block.buffer, src_offset=block.offset + offset)
            self._settle()

    def copy(self, source: Block, destination: Block, byte_count: int) -> None:
        with self._lock:
            self._enqueue_waiting()
            offsets: dict[str, Any] = {"src_offset": source.offset, "dst_offset": destination.offset}
            event = cl.enqueue_copy(self._queue, destination.buffer, source.buffer, byte_count=byte_count, **offsets)
            self._record(event)

    def marker(self) -> cl.Event:
        """An event that completes once everything queued so far has."""
        return self._enqueue_now(cl.enqueue_marker)

    def _enqueue_now(self, command: Callable[[cl.CommandQueue], cl.Event]) -> cl.Event:
        with self._lock:
            self._enqueue_waiting()
            event = command(self._queue)
            self._queue.flush()
            return event

    @contextmanager
    def profiling(self, runs: list[KernelRun]) -> Iterator[None]:
        """Time stamps slow a queue down, so another one stands in meanwhile."""
        with self._lock:
            if self._profiled is not None:
                raise RuntimeError("this device is being profiled already")
            self.synchronize()
            usual = self._queue
            profiled: list[tuple[Launch, cl.Event]] = []
            self._queue = cl.CommandQueue(self._context, properties=cl.command_queue_properties.PROFILING_ENABLE)
            self._profiled = profiled
        try:
            yield
        finally:
            with self._lock:
                try:
                    self.synchronize()
                finally:
                    self._queue, self._profiled = usual, None
        # Apple's GPUs count ticks of 24 MHz, where others count nanoseconds.
        tick = 125e-9 / 3 if self.description.name.startswith("Apple") and self.description.kind != "CPU" else 1e-9
        for launch, event in profiled:
            start, stop, origin = event.profile.start, event.profile.end, profiled[0][1].profile.start
            (label, byte_count, operations), source = launch.work, self.programs.sources[launch.kernel]
            since, seconds = (start - origin) * tick, (stop - start) * tick
            runs.append(KernelRun(label, self.description.name, since, seconds, byte_count, operations, source))

    def synchronize(self) -> None:
        with self._lock:
            self._wait_for_batches()
            self._queue.finish()
            self._settle()

    def _settle(self) -> None:
        self._batch = []
        if self._may_have_faulted:
            self._may_have_faulted = False
            report = np.empty(3, np.int64)
            cl.enqueue_copy(self._queue, report, self.fault.buffer, src_offset=self.fault.offset)
            if report[0]:
                self._clear_fault()
                raise fault_error(*report.tolist())

    def _clear_fault(self) -> None:
        self.write(self.fault, 0, np.zeros(3, np.int64))

"""An open device: one in-order queue, its memory and its programs.

Launches and most writes return at once. Reads and `synchronize` wait, and raise what the kernels of the calling
thread have reported.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, cast

import numpy as np

from anygpu.lang.kernel import KernelCall
from anygpu.runtime import exiting, watchdog
from anygpu.runtime.allocator import Allocator, MemoryBlock
from anygpu.runtime.description import Description
from anygpu.runtime.driver_api import Event, Queue, Waiting
from anygpu.runtime.errors import DeviceLostError, ForkError
from anygpu.runtime.faults import Faults, Record
from anygpu.runtime.launch import BoundCalls, Launch
from anygpu.runtime.profiling import KernelRun, Work
from anygpu.runtime.programs import Programs
from anygpu.runtime.signals import keeping_signal_handlers
from anygpu.runtime.staging import Stages

#: Commands go to the driver in batches, and a launch waits while too many batches are queued.
_BATCH_COMMANDS = 32
_QUEUED_BATCHES = 64
#: Brief launches gather up to the first number. On a CPU, as many as the second are queued behind a gate.
_MOST_WAITING, _FEWEST_GATED = 128, 8
#: Ctrl-C cannot end a wait in the driver, so none covers more commands than this.
_COMMANDS_A_WAIT = 4
_ASYNCHRONOUS_WRITE_BYTES = 1 << 18


def _explaining_errors[Method: Callable[..., Any]](method: Method) -> Method:
    @functools.wraps(method)
    def explained(device: Device, *arguments: Any) -> Any:
        try:
            return method(device, *arguments)
        except device._driver.Error as error:
            raise device._explained(error) from error

    return cast(Method, explained)


class _Refusal:
    """Replaces the locks of a device that must not be used again, so that launches need no check of their own."""

    def __init__(self, error: Callable[[], Exception]) -> None:
        self._error = error

    def __enter__(self) -> NoReturn:
        raise self._error()

    def __exit__(self, *error: object) -> None:
        pass


class Device:
    def __init__(self, description: Description, *, compiles_in_children: bool = False) -> None:
        self.description = description
        self.capabilities = description.capabilities
        with keeping_signal_handlers():
            self._driver = description.open_driver(description)
        self._queue = self._driver.create_queue()
        # Threads share kernel objects, so setting arguments and enqueuing must happen as one.
        self._lock: Any = threading.RLock()
        self._waiting: Waiting = deque()
        self._waiting_count, self._most_waiting = 0, _MOST_WAITING
        self._batch: list[Event] = []
        self._batches: deque[list[Event]] = deque()
        self.launch_count = 0
        self._gates = description.kind == "CPU" or not self.capabilities.parallel_groups
        self._profiled: list[tuple[Launch, Event]] | None = None
        self._on_launch: Callable[[], None] | None = None
        self._watcher = self._watch if self.capabilities.has_watchdog else None
        self._unflushed_cost = 0
        self._budget = watchdog.budget(self.capabilities)
        self.programs = Programs(self._driver, description, in_children=compiles_in_children)
        limits = self.capabilities.buffer_bytes, self.capabilities.memory_bytes
        self.allocator = Allocator(self._create_buffer, *limits, self._driver.note_block)
        has_copy_engine = self.capabilities.parallel_groups
        self.stages = Stages(self._driver, self._enqueue_now, self.allocator, self._create_buffer, has_copy_engine)
        self.faults = Faults(self._create_buffer, self.write, self._driver.status)
        #: Where float32 products count their blocks by the way that each took, as three uint32.
        self.tally = Allocator(self._create_buffer, 1024, 1024).allocate(12)
        self.write(self.tally, 0, np.zeros(3, np.uint32))
        exiting.after_exit_handlers(self._finish_at_exit)
        exiting.check_forked_worker(self._unraised_faults)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disown)

    def _finish_at_exit(self) -> None:
        """Waits for the queue, since PoCL crashes at an exit with work in it. Ctrl-C meanwhile ends the process."""
        if isinstance(self._lock, _Refusal):
            return
        with keeping_signal_handlers(), suppress(self._driver.Error):
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            # For good: a daemon thread that is inside the driver when Python ends aborts the process.
            self.programs._lock.acquire()
            self._lock.acquire()
            exiting.fail_for(self._unraised_faults())

    def _unraised_faults(self) -> list[str]:
        """Waits for all that is in the driver's queue."""
        with self._lock:
            self._start_reading_faults()
            self._queue.finish()
            self.faults.collect()
            return [f"anygpu: no wait for the device raised this error: {fault}" for fault in self.faults.unraised]

    def _disown(self) -> None:
        """Bars this device. In a forked child the driver's threads are gone, and any call would hang."""
        self._abandon(ForkError)
        self.allocator._lock = self.stages._lock = self._lock

    def _abandon(self, error: Callable[[], Exception]) -> None:
        # Destroying a pending write's event waits for it, now perhaps forever, so this object is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._lock = self.programs._lock = _Refusal(error)  # type: ignore[assignment]

    def _lose(self, cause: str) -> Exception:
        lost = functools.partial(DeviceLostError.of, self.description.name, cause)
        self._abandon(lost)
        return lost()

    def _raise_if_lost(self, error: Exception) -> None:
        """Tries the queue, since a driver may report a reset as a mere refusal or shortage."""
        if not self._driver.is_fatal(error):
            with suppress(self._driver.Error):
                self._queue.marker().wait()
                if all(self._driver.status(event) >= 0 for batch in (*self._batches, self._batch) for event in batch):
                    return
        raise self._lose(str(error)) from error

    def _explained(self, error: Exception) -> Exception:
        self._raise_if_lost(error)
        if self._driver.is_shortage(error):
            return self.allocator.shortage(f"the driver had no room for a command ({error})")
        return RuntimeError(
            f"the driver of {self.description.name} refused a command ({error}); `anygpu doctor` writes a bug report"
        )

    def _create_buffer(self, size: int) -> Any:
        try:
            return self._queue.create_buffer(size)
        except self._driver.Error as error:
            self._raise_if_lost(error)
            raise MemoryError from error

    def launch(
        self, launches: list[Launch], frame: list[Any], reports_faults: bool = False, brief: bool = False
    ) -> None:
        """Queue launches. If they report faults, the frame's first two places are left for the record.

        `brief` launches may wait for company: waking a CPU driver's threads costs more than they do.
        """
        with self._lock:
            if reports_faults:
                self.faults.lend_record(frame)
            self.launch_count += len(launches)
            self._waiting.append((launches, frame))
            self._waiting_count += len(launches)
            if not brief or self._waiting_count >= self._most_waiting:
                try:
                    self._enqueue_waiting()
                except self._driver.Error as error:
                    if self._driver.is_shortage(error) and self._waiting:
                        # Only this call fails. The callers of earlier ones count on their results.
                        self._waiting.pop()
                    raise self._explained(error) from error

    def _enqueue_waiting(self, is_retry: bool = False) -> None:
        waiting, count, self._waiting_count = self._waiting, self._waiting_count, 0
        try:
            if count < _FEWEST_GATED or is_retry or not self._gates:
                self._queue.launch(waiting, self._batch, self._watcher)
            else:
                # Otherwise the driver's threads wake for each launch, and contend with this one for its locks.
                self._queue.launch_together(waiting, self._batch, self._watcher)
        except Exception as error:
            is_shortage = self._driver.is_shortage(error)
            if waiting and not is_shortage:
                # After Ctrl-C or a shortage, each launch must yet run exactly once. Any other error would only recur.
                waiting.popleft()
            if is_retry or not is_shortage:
                raise
            # Some drivers find room for a buffer only when a launch uses it.
            self._queue.finish()
            self.empty_cache()
            self._enqueue_waiting(is_retry=True)
        if len(self._batch) >= _BATCH_COMMANDS:
            self._submit()

    def _watch(self, launch: Launch) -> None:
        if self._profiled is not None:
            self._profiled.append((launch, self._batch[-1]))
            if self._on_launch:
                self._on_launch()
        self._unflushed_cost += launch.cost
        if 2 * self._unflushed_cost > self._budget:
            # A watchdog times all that the driver hands the device in one piece.
            self._queue.flush()
            self._unflushed_cost = 0

    def note_shared_block(self, launches: list[Launch], extents: dict[int, range]) -> None:
        """As in `Queue`."""
        self._queue.note_shared_block(launches, extents)

    def empty_cache(self) -> None:
        self.stages.empty_cache()
        self.allocator.empty_cache()

    def run(self, call: KernelCall) -> None:
        """Launch one call whose buffers' handles are blocks."""
        blocks: list[Any] = [buffer.handle for buffer in call.buffers]
        memory = [part for block in blocks for part in (block.buffer, block.offset)]
        BoundCalls(self, [(call, Work(call.name))], blocks).run(memory)

    def _record(self, event: Event) -> None:
        self._batch.append(event)
        if len(self._batch) >= _BATCH_COMMANDS:
            self._submit()

    def _submit(self) -> None:
        self._queue.flush()
        self._batches.append(self._batch)
        self._batch = []
        if len(self._batches) > _QUEUED_BATCHES:
            self._wait_for(self._batches[0])
            self._batches.popleft()

    def _wait_for(self, events: list[Event]) -> None:
        """Wait, in steps, for all but the last few events."""
        if len(events) >= _COMMANDS_A_WAIT and self._driver.status(events[-1]) != 0:
            for event in events[_COMMANDS_A_WAIT - 1 :: _COMMANDS_A_WAIT]:
                event.wait()

    def _wait_for_batches(self) -> None:
        self._enqueue_waiting()
        while self._batches:
            self._wait_for(self._batches[0])
            self._batches.popleft()
        self._wait_for(self._batch)

    def _is_busy(self) -> bool:
        with self._lock:
            latest = self._batch or (self._batches[-1] if self._batches else ())
            return bool(self._waiting or (latest and self._driver.status(latest[-1]) > 0))

    @_explaining_errors
    def write(self, block: MemoryBlock, offset: int, data: np.ndarray) -> None:
        """Queue a copy from the host. The caller may change `data` as soon as this returns."""
        small = data.nbytes <= _ASYNCHRONOUS_WRITE_BYTES
        if not small and self._is_busy() and self.stages.try_sending(data.reshape(-1).view(np.uint8), block, offset):
            return
        with self._lock:
            self._enqueue_waiting()
            if not small:
                self._wait_for_batches()
            source = data.copy() if small else data
            event = self._queue.write(block.buffer, block.offset + offset, source, wait=not small)
            if small:
                # The event keeps the copy alive until the driver has read it.
                self._record(event)

    @_explaining_errors
    def read(self, block: MemoryBlock, offset: int, into: np.ndarray) -> None:
        with self._lock:
            self._wait_for_batches()
            self._start_reading_faults()
            self._queue.read(block.buffer, block.offset + offset, into, wait=True)
            self._settle()

    @_explaining_errors
    def copy(self, source: MemoryBlock, target: MemoryBlock, byte_count: int) -> None:
        with self._lock:
            self._enqueue_waiting()
            self._record(self._queue.copy(source.buffer, source.offset, target.buffer, target.offset, byte_count))

    def marker(self) -> Event:
        """An event that completes once everything queued so far has."""
        return self._enqueue_now(lambda queue: queue.marker())

    def fault_record(self) -> Record:
        """That of the calling thread."""
        with self._lock:
            return self.faults.own_record()

    def has_reached(self, marker: Event) -> bool:
        return self._driver.status(marker) <= 0

    @_explaining_errors
    def wait(self, marker: Event, recorder: Record | None) -> None:
        """Wait for a marker. `recorder` is the fault record of the thread that placed the marker."""
        marker.wait()
        self.raise_arrived_fault(recorder)

    def raise_arrived_fault(self, awaited: Record | None = None) -> None:
        """Raise a fault that has been read. Follows a wait for a marker or a stage, and waits for nothing itself."""
        if self.faults.is_expecting(awaited):
            with self._lock:
                self.faults.raise_arrived(awaited)

    @_explaining_errors
    def _enqueue_now(self, command: Callable[[Queue], Event]) -> Event:
        with self._lock:
            self._enqueue_waiting()
            self._start_reading_faults()
            event = command(self._queue)
            self._queue.flush()
            return event

    @contextmanager
    def profiling(self, runs: list[KernelRun], on_launch: Callable[[], None] | None = None) -> Iterator[None]:
        """Adds each launch in the block to `runs`. A second queue serves meanwhile, as time stamps slow one down.

        `on_launch` is called for each, before `launch` returns. Brief launches then wait for no company.
        """
        with self._lock:
            if self._profiled is not None:
                raise RuntimeError("this device is being profiled already")
            self.synchronize()
            usual = self._queue, self._watcher
            profiled: list[tuple[Launch, Event]] = []
            self._queue = self._driver.create_queue(timed=True)
            self._profiled, self._watcher = profiled, self._watch
            self._on_launch, self._most_waiting = on_launch, 1 if on_launch else _MOST_WAITING
        try:
            yield
        finally:
            with self._lock:
                try:
                    self.synchronize()
                finally:
                    (self._queue, self._watcher), self._profiled = usual, None
                    self._on_launch, self._most_waiting = None, _MOST_WAITING
        for launch, event in profiled:
            (label, byte_count, operations), source = launch.work, launch.kernel.source
            since, seconds = self._driver.times(event, profiled[0][1])
            runs.append(KernelRun(label, self.description.name, since, seconds, byte_count, operations, source))

    @_explaining_errors
    def synchronize(self) -> None:
        with self._lock:
            self._wait_for_batches()
            self._start_reading_faults()
            self._queue.finish()
            self._settle()

    def _settle(self) -> None:
        # `finish` need not report a command that was aborted.
        if self._batch and (status := self._driver.status(self._batch[-1])) < 0:
            raise self._lose(f"a command ended with status {status}")
        self._batch = []
        self.faults.raise_arrived()

    def _start_reading_faults(self) -> None:
        if self.faults.unread:
            self._enqueue_waiting()
            self.faults.start_reading(self._queue)

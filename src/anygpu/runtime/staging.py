"""Reused host memory through which data reaches and leaves a device while it computes.

A GPU's copy engines overlap with kernels only for pinned memory, and from another queue. OpenCL leaves undefined what
two queues do to one buffer at once, and tensors share buffers, so each stage has a device buffer of its own, which
the main queue copies to or from. A CPU has no copy engine, and its main queue moves the data directly.
So does that of a driver with one timeline, to and from pinned memory.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu.runtime.allocator import Allocator, MemoryBlock
from anygpu.runtime.driver_api import Driver, Event, Queue
from anygpu.runtime.errors import OutOfDeviceMemory

#: Puts a command into the device's main queue, after everything that was launched so far.
Enqueue = Callable[[Callable[[Queue], Event]], Event]
_SMALLEST_BYTES = 4096
_MOST_SENDING_BYTES = 512 << 20


class Stage:
    """Host memory for transfers. Its holder may touch `host` only between `wait` and the next transfer."""

    def __init__(self, host: np.ndarray, enqueue: Enqueue) -> None:
        self.host, self._enqueue = host, enqueue
        self._events: list[Event] = []

    def is_busy(self, status: Callable[[Event], int]) -> bool:
        return any(status(event) > 0 for event in self._events)

    def wait(self) -> None:
        for event in self._events:
            event.wait()
        self._events.clear()

    def fetch(self, block: MemoryBlock, offset: int, size: int) -> None:
        """Start to bring what the block will hold after the launches so far."""
        start, into = block.offset + offset, self.host[:size]
        self._events.append(self._enqueue(lambda queue: queue.read(block.buffer, start, into, wait=False)))

    def deliver(self, block: MemoryBlock, offset: int, size: int) -> None:
        """Launches from now on see the host's bytes in the block."""
        start, data = block.offset + offset, self.host[:size]
        self._events.append(self._enqueue(lambda queue: queue.write(block.buffer, start, data, wait=False)))

    def send(self, data: np.ndarray, block: MemoryBlock, offset: int) -> None:
        """Like `deliver`, for other bytes of the host, which may change once this returns."""
        self.host[: len(data)] = data
        self.deliver(block, offset, len(data))


class _PinnedStage(Stage):
    def __init__(self, size: int, enqueue: Enqueue, buffer: Any, queues: list[Queue]) -> None:
        self._buffer, (self._down, self._up) = buffer, queues
        super().__init__(self._up.create_pinned(size), enqueue)

    def fetch(self, block: MemoryBlock, offset: int, size: int) -> None:
        start = block.offset + offset
        self._events.append(self._enqueue(lambda queue: queue.copy(block.buffer, start, self._buffer, 0, size)))
        self._events.append(self._down.read(self._buffer, 0, self.host[:size], wait=False, after=self._events[-1]))
        self._down.flush()

    def deliver(self, block: MemoryBlock, offset: int, size: int) -> None:
        self.send(self.host[:size], block, offset)

    def send(self, data: np.ndarray, block: MemoryBlock, offset: int) -> None:
        start, size = block.offset + offset, len(data)
        self._up.write(self._buffer, 0, data, wait=True)
        self._events.append(self._enqueue(lambda queue: queue.copy(self._buffer, 0, block.buffer, start, size)))


class Stages:
    """One device's pool. It holds as many stages as were ever in use at once."""

    def __init__(
        self,
        driver: Driver,
        enqueue: Enqueue,
        allocator: Allocator,
        create_buffer: Callable[[int], Any],
        has_copy_engine: bool,
    ) -> None:
        self._driver, self._enqueue, self._allocator, self._create_buffer = driver, enqueue, allocator, create_buffer
        self._has_copy_engine = has_copy_engine
        self._idle: list[Stage] = []
        self._lock = threading.RLock()
        self.created = 0
        allocator.relieve = self.empty_cache

    @functools.cached_property
    def _queues(self) -> list[Queue]:
        """One each way, since a download that waits for kernels would hold up the uploads behind it."""
        return [self._driver.create_queue() for _ in range(2)]

    def take(self, size: int) -> Stage:
        """An idle or new stage of at least `size` bytes. The stage may still be delivering for its last holder."""
        with self._lock:
            self._idle.sort(key=lambda stage: len(stage.host))
            for position, stage in enumerate(self._idle):
                if len(stage.host) >= size:
                    return self._idle.pop(position)
            if self._idle:
                self._drop(self._idle[-1])
            return self._create(max(size, _SMALLEST_BYTES))

    def try_sending(self, data: np.ndarray, block: MemoryBlock, offset: int) -> bool:
        """Uploads bytes without waiting for the device, and says so; unless that would take too much memory."""
        with self._lock:
            ready = [stage for stage in self._idle if not stage.is_busy(self._driver.status)]
            fitting = (stage for stage in ready if len(stage.host) >= len(data))
            if stage := min(fitting, key=lambda stage: len(stage.host), default=None):
                self._idle.remove(stage)
            else:
                # Batches of varying size should not each need a stage of their own.
                size, allocator = len(data) + len(data) // 8, self._allocator
                busy = sum(len(stage.host) for stage in self._idle if stage not in ready)
                if busy + size > min(allocator.budget // 16, _MOST_SENDING_BYTES):
                    return False
                for stage in ready:
                    self._drop(stage)
                try:
                    stage = self._create(size)
                except (OutOfDeviceMemory, MemoryError, self._driver.Error):
                    return False
        try:
            stage.wait()
            stage.send(data, block, offset)
        finally:
            self.give_back(stage)
        return True

    def give_back(self, stage: Stage) -> None:
        with self._lock:
            self._idle.append(stage)

    def empty_cache(self) -> None:
        with self._lock:
            while self._idle:
                self._drop(self._idle[-1])

    def _create(self, size: int) -> Stage:
        self.created += 1
        if not self._has_copy_engine:
            return Stage(np.empty(size, np.uint8), self._enqueue)
        with self._allocator.setting_aside(size):
            if not self._queues[0].runs_beside_others:
                return Stage(self._queues[0].create_pinned(size), self._enqueue)
            return _PinnedStage(size, self._enqueue, self._create_buffer(size), self._queues)

    def _drop(self, stage: Stage) -> None:
        # Ctrl-C during the wait leaves it in the pool.
        stage.wait()
        self._idle.remove(stage)
        if self._has_copy_engine:
            self._allocator.take_back(len(stage.host))

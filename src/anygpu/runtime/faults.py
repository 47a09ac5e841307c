"""Brings each fault that a kernel reports to the thread that launched the kernel.

Every thread has a record of its own on the device, three int64. A reading copies a record to the host and clears it,
in queue order, so a wait for part of the queue learns of exactly the faults in that part. Callers hold the
device's lock.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from anygpu.runtime.allocator import Allocator, MemoryBlock
from anygpu.runtime.driver_api import Event, Queue
from anygpu.runtime.errors import fault_error

Write = Callable[[MemoryBlock, int, np.ndarray], None]
_log = logging.getLogger("anygpu")
_NO_FAULT = np.zeros(3, np.int64)
_BUFFER_BYTES, _ALL_RECORDS_BYTES = 1 << 12, 1 << 30


@dataclass(eq=False)
class Fault:
    thread_name: str
    report: list[int]
    was_logged: bool = False

    def __str__(self) -> str:
        return f"in the thread {self.thread_name}, {fault_error(*self.report)}"


@dataclass(eq=False)
class Record:
    block: MemoryBlock
    thread_name: str = field(default_factory=lambda: threading.current_thread().name)
    #: The first that has been read, until this record's thread raises it.
    fault: Fault | None = None


class _Reading(NamedTuple):
    record: Record
    report: np.ndarray
    event: Event


class _ThisThread(threading.local):
    record: Record | None = None


class Faults:
    """The faults of one device. `write` queues a copy from the host."""

    def __init__(self, create_buffer: Callable[[int], Any], write: Write, status: Callable[[Event], int]) -> None:
        self._allocator, self._write = Allocator(create_buffer, _BUFFER_BYTES, _ALL_RECORDS_BYTES), write
        self._status = status
        self.here = _ThisThread()
        #: The records that a launch may have written since their last reading.
        self.unread: set[Record] = set()
        self._readings: deque[_Reading] = deque()
        #: What has been read, and raised in no thread.
        self.unraised: list[Fault] = []

    def lend_record(self, frame: list[Any]) -> None:
        """Put this thread's record in the first two places of a launch's frame."""
        record = self.own_record()
        frame[0], frame[1] = record.block.buffer, record.block.offset
        self.unread.add(record)

    def own_record(self) -> Record:
        return self.here.record or self._create_record()

    @contextmanager
    def lending(self, record: Record | None) -> Iterator[None]:
        """For launches that this thread makes on behalf of the record's."""
        own, self.here.record = self.here.record, record
        try:
            yield
        finally:
            self.here.record = own

    def _create_record(self) -> Record:
        record = Record(self._allocator.allocate(_NO_FAULT.nbytes))
        weakref.finalize(record, self._allocator.release, record.block).atexit = False
        self._write(record.block, 0, _NO_FAULT)
        self.here.record = record
        return record

    def start_reading(self, queue: Queue) -> None:
        """Queue a reading of each unread record.

        Every launch so far must be in the queue. Ctrl-C may cause a record to be read twice, but never skipped.
        """
        self.collect()
        for record in list(self.unread):
            block, report = record.block, np.empty_like(_NO_FAULT)
            event = queue.read(block.buffer, block.offset, report, wait=False)
            self._readings.append(_Reading(record, report, event))
            self._write(block, 0, _NO_FAULT)
            self.unread.remove(record)

    def collect(self) -> None:
        """Take in the readings that have arrived."""
        while self._readings and self._status(self._readings[0].event) == 0:
            record, report, _ = self._readings[0]
            if report[0] and not record.fault:
                record.fault = Fault(record.thread_name, report.tolist())
                self.unraised.append(record.fault)
            self._readings.popleft()

    def is_expecting(self, awaited: Record | None) -> bool:
        """Whether `raise_arrived` may have anything to do. Needs no lock, which another thread may hold for long."""
        return bool(self._readings or any(record and record.fault for record in (self.here.record, awaited)))

    def raise_arrived(self, awaited: Record | None = None) -> None:
        """Raise this thread's fault, or else that of the thread whose event it has `awaited`, which keeps it too."""
        self.collect()
        own = self.here.record
        fault = (own and own.fault) or (awaited and awaited.fault)
        if fault:
            if own:
                own.fault = None
            if fault in self.unraised:
                self.unraised.remove(fault)
            raise fault_error(*fault.report)
        for other in self.unraised:
            if not other.was_logged:
                other.was_logged = True
                # Nothing tells whether this thread reads what the other computed.
                _log.warning("anygpu: do not trust what another thread computed: %s", other)

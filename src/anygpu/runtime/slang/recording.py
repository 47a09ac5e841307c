"""What Vulkan and Metal share: buffers reached by address, commands in batches, and the order in which those end."""

from __future__ import annotations

import bisect
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

#: Each batch has this much host memory for small transfers. Beyond that it borrows pieces, of which some are kept.
SCRATCH_BYTES, _SCRATCH_ALIGNMENT, PIECE_BYTES, _SPARE_PIECES = 1 << 17, 16, 4 << 20, 8
#: Of a batch, so that the device can start while the host records the next.
MOST_LAUNCHES = 32
#: Each holds a few allocations, of which a driver may allow only 4,096.
_MOST_RUNNING = 128
#: Launches of this cost keep a compute unit busy for longer than it takes the host to submit them.
_WORTH_STARTING = 1 << 24


class Buffer:
    """NumPy can view one that has an address on the host."""

    def __init__(self, size: int, address: int, host_address: int = 0) -> None:
        self.address, self.host_address = address, host_address
        #: The addresses at which its blocks start, in order. Launches that share no block are independent.
        self.starts = [address]
        if host_address:
            self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (host_address, False)}

    def block_at(self, offset: int) -> int:
        starts = self.starts
        return starts[bisect.bisect(starts, self.address + offset) - 1]

    def cut(self, start: int, stop: int) -> None:
        """Makes this range one block. The list is replaced whole, since another thread may be searching it."""
        starts, start, stop = self.starts, self.address + start, self.address + stop
        self.starts = [
            *starts[: bisect.bisect_left(starts, start)],
            start,
            stop,
            *starts[bisect.bisect(starts, stop) :],
        ]


def place_of(data: np.ndarray) -> tuple[Buffer, int] | None:
    """The buffer that an array views and its offset there, if it views one."""
    owner: object = data
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return (owner, data.ctypes.data - owner.host_address) if isinstance(owner, Buffer) else None


class Batch(ABC):
    """Commands that go to the device together. It is also the event of each."""

    def __init__(self, timeline: Timeline[Any], scratch: np.ndarray, is_timed: bool) -> None:
        self._timeline, self.scratch = timeline, scratch
        #: The host memory that it has yet to use, and the pieces that it has borrowed.
        self._room, self._pieces = scratch, list[np.ndarray]()
        self.launch_count = self.cost = 0
        #: Stands for a buffer that a kernel does not use. It can be read.
        self.spare_address: int = cast(Buffer, scratch.base).address
        self.is_timed, self.is_closed = is_timed, False
        #: Its place on the timeline, once it is submitted.
        self.number: int | None = None
        #: What its commands use.
        self.kept: list[object] = []
        #: Copies on the host that complete its reads, as target and source.
        self.deliveries: list[tuple[np.ndarray, np.ndarray]] = []
        #: The blocks that its launches have read and written since the last barrier, by their addresses.
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._cut_count = timeline.cut_count
        #: How many launches precede the last barrier.
        self._fenced_count = self.barrier_count = 0

    @abstractmethod
    def dispatches(self, pipeline: Any, arguments: bytes, groups: int) -> Iterator[None]:
        """Readies a launch. Exhausting the result records it, and runs no Python, so Ctrl-C cannot strike midway."""

    @abstractmethod
    def copy(self, source: Any, source_offset: int, target: Any, target_offset: int, size: int) -> None: ...

    @abstractmethod
    def _barrier(self) -> None:
        """Makes later commands wait for earlier ones."""

    def order(self, read: list[int], written: list[int], claimed: Sequence[int] = (), distance: int = 0) -> None:
        """Makes the next command, which uses these blocks, wait if it depends on an earlier one.

        It waits for all users of the `claimed` blocks, and for the launch that lies `distance` launches back.
        Once blocks have been cut anew, equal memory may have different addresses here, so it waits in any case.
        """
        cut_count, were_read, were_written = self._timeline.cut_count, self._read, self._written
        if (
            not (were_written.isdisjoint(read) and were_written.isdisjoint(written) and were_read.isdisjoint(written))
            or 0 < distance <= self.launch_count - self._fenced_count
            or (claimed and not were_read.isdisjoint(claimed))
            or cut_count != self._cut_count
        ):
            self._barrier()
            self._read, self._written = {*read}, {*written}
            self._cut_count, self._fenced_count = cut_count, self.launch_count
            self.barrier_count += 1
        else:
            were_read.update(read)
            were_written.update(written)

    def host_memory(self, size: int) -> np.ndarray:
        """Bytes that the device can reach until the batch has ended; at most a piece."""
        if size > len(self._room):
            self._pieces.append(self._timeline.take_piece())
            self._room = self._pieces[-1]
        memory, self._room = self._room[:size], self._room[size + -size % _SCRATCH_ALIGNMENT :]
        return memory

    def wait(self) -> None:
        self._timeline.wait(self)

    def complete(self) -> None:
        """Follows its end on the device."""
        for target, source in self.deliveries:
            target[:] = source
        pieces, self._pieces, self._room, self.kept, self.deliveries = self._pieces, [], self.scratch, [], []
        self._timeline.spare_pieces += pieces


class Timeline[Kind: Batch](ABC):
    """A device's batches, each of which follows all earlier ones.

    At most one batch is open. Hold `lock` to record into it.
    """

    #: What the API's calls raise. Each has a negative `code`.
    Error: type[Any]

    def __init__(self, compute_units: int = 16) -> None:
        self.lock, self.worth_starting = threading.RLock(), _WORTH_STARTING * compute_units
        self.spare_pieces: deque[np.ndarray] = deque(maxlen=_SPARE_PIECES)
        #: The buffers that its queues have pinned. Those of other devices are ordinary memory to it.
        self.pinned = weakref.WeakSet[Buffer]()
        #: How often a buffer's blocks have changed.
        self.cut_count = 0
        #: Whether they have since the last time that no launch was waiting to be recorded.
        self.has_new_cuts = False
        self._open: Kind | None = None
        self._running: deque[Kind] = deque()
        self._submitted = self._ended = 0
        #: Commands that were accepted have been lost, so nothing later can be trusted.
        self._failure: Exception | None = None

    @abstractmethod
    def create_buffer(self, size: int, *, on_host: bool = False) -> Buffer: ...

    @abstractmethod
    def _begin(self, is_timed: bool) -> Kind: ...

    @abstractmethod
    def submit(self) -> None:
        """Numbers the open batch, if there is one, and starts it."""

    @abstractmethod
    def _block_until(self, number: int) -> None:
        """Returns once the device has ended this batch."""

    @abstractmethod
    def _retire(self) -> None:
        """Completes the batches that the device has ended, in order."""

    def note_block(self, buffer: Buffer, start: int, stop: int) -> None:
        with self.lock:
            self.cut_count, self.has_new_cuts = self.cut_count + 1, True
            buffer.cut(start, stop)

    def take_piece(self) -> np.ndarray:
        spare = self.spare_pieces
        return spare.pop() if spare else np.asarray(self.create_buffer(PIECE_BYTES, on_host=True))

    def is_running_dry(self) -> bool:
        """Whether the device has nothing to do beyond the batch that it may be working on."""
        if len(self._running) > 1:
            self._retire()
        return len(self._running) < 2

    def open_batch(self, is_timed: bool) -> Kind:
        if self._open and (self._open.is_closed or self._open.launch_count >= MOST_LAUNCHES):
            # If it is closed, Ctrl-C has interrupted its submission.
            self.submit()
        if not self._open:
            if len(self._running) >= _MOST_RUNNING:
                self._wait_for(self._running[0].number or 0)
            self._retire()
            self._open = self._begin(is_timed)
        return self._open

    def status(self, batch: Batch) -> int:
        with self.lock:
            if batch.number is None:
                return 1
            try:
                if batch.number > self._ended:
                    self._retire()
            except self.Error as error:
                return error.code
            return int(batch.number > self._ended)

    def wait(self, batch: Batch) -> None:
        with self.lock:
            if batch.number is None:
                self.submit()
            number = batch.number or 0
        self._wait_for(number)

    def finish(self) -> None:
        with self.lock:
            self.submit()
        self._wait_for(self._submitted)

    def _wait_for(self, number: int) -> None:
        if self._failure:
            raise self._failure
        if number > self._ended:
            self._block_until(number)
            with self.lock:
                self._retire()

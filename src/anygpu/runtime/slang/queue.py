"""Records commands into batches. They run as if in order, but only those that share a block wait for each other."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from anygpu.runtime.driver_api import AfterEach, Event, Waiting
from anygpu.runtime.slang.kernels import Binding
from anygpu.runtime.slang.recording import MOST_LAUNCHES, PIECE_BYTES, Batch, Buffer, Timeline, place_of

if TYPE_CHECKING:
    from anygpu.runtime.launch import Launch


def _bytes_of(data: np.ndarray) -> np.ndarray:
    """A view of an array whose elements are dense, in the order of its memory."""
    return data.ravel("K").view(np.uint8)


def _clash(uses: list[tuple[range, bool]], others: list[tuple[range, bool]]) -> bool:
    """Each use is a range of bytes, and whether it is written."""
    return any(a.start < b.stop and b.start < a.stop for a, x in uses for b, y in others if x or y)


class Queue:
    """All queues of a device share its timeline, so each command follows all earlier ones of any queue."""

    runs_beside_others = False

    def __init__(self, timeline: Timeline[Any], is_timed: bool) -> None:
        self._timeline, self._is_timed = timeline, is_timed

    def launch(self, waiting: Waiting, events: list[Event], after_each: AfterEach) -> None:
        timeline = self._timeline
        with timeline.lock:
            while waiting:
                # Ctrl-C strikes after calls, so `popleft` could lose an entry, and `taken` is always accurate.
                (launches, frame), taken = waiting[0], 0
                del waiting[0]
                try:
                    for launch in launches:
                        if self._is_timed:
                            timeline.submit()
                        batch = timeline.open_batch(self._is_timed)
                        batch.kept.append(launch)
                        dispatches = self._prepare(batch, launch.binding, frame)
                        # If its blocks were cut anew while it waited, nothing tells what it shares with the next.
                        timeline.cut_count += timeline.has_new_cuts
                        batch.launch_count += 1
                        batch.cost += launch.cost
                        taken += 1
                        list(dispatches)
                        events.append(batch)
                        if self._is_timed or (batch.cost > timeline.worth_starting and timeline.is_running_dry()):
                            timeline.submit()
                        if after_each:
                            after_each(launch)
                except BaseException:
                    waiting.appendleft((launches[taken:], frame))
                    raise
            timeline.has_new_cuts = False

    #: Nothing starts before its batch is submitted.
    launch_together = launch

    def _prepare(self, batch: Batch, binding: Binding, frame: list[Any]) -> Iterator[None]:
        numbers: list[Any] = []
        read: list[int] = []
        written: list[int] = []
        kept = batch.kept
        for place, is_written in binding.buffers:
            if (buffer := frame[place]) is None:
                numbers.append(batch.spare_address)
            else:
                starts, address = buffer.starts, buffer.address + frame[place + 1]
                (written if is_written else read).append(starts[bisect(starts, address) - 1])
                numbers.append(address)
                kept.append(buffer)
        for place in binding.late:
            numbers.append(frame[place])
        claimed = binding.claimed and [frame[place].block_at(frame[place + 1]) for place in binding.claimed]
        batch.order(read, written, claimed, binding.distance)
        return batch.dispatches(binding.pipeline, binding.pack(*numbers, binding.tail), binding.groups)

    def note_shared_block(self, launches: Sequence[Launch], extents: Mapping[int, range]) -> None:
        """Works out once how these launches depend on each other through the block.

        To all other commands they are then only its readers, and the first of them waits for its earlier users.
        """
        earlier: list[list[tuple[range, bool]]] = []
        is_claimed = False
        for binding in (launch.binding for launch in launches):
            places = [place for place, _ in binding.buffers if extents.get(place)]
            uses = [(extents[place], is_written) for place, is_written in binding.buffers if place in places]
            recent = enumerate(reversed(earlier[-MOST_LAUNCHES:]), 1)
            binding.distance = next((distance for distance, others in recent if _clash(uses, others)), 0)
            binding.buffers = [(place, is_written and place not in places) for place, is_written in binding.buffers]
            if places and not is_claimed:
                binding.claimed, is_claimed = places[:1], True
            earlier.append(uses)

    def write(self, buffer: Buffer, offset: int, data: np.ndarray, *, wait: bool) -> Batch:
        return self._transfer(buffer, offset, _bytes_of(data), is_upload=True, wait=wait)

    def read(self, buffer: Buffer, offset: int, into: np.ndarray, *, wait: bool, after: Event | None = None) -> Batch:
        return self._transfer(buffer, offset, _bytes_of(into), is_upload=False, wait=wait)

    def _transfer(self, buffer: Buffer, offset: int, data: np.ndarray, *, is_upload: bool, wait: bool) -> Batch:
        """What is not pinned goes in pieces, so that the host copies one while the device copies another."""
        timeline, place, previous = self._timeline, place_of(data), None
        pinned = place is not None and place[0] in timeline.pinned
        step = len(data) if pinned else PIECE_BYTES
        for start in range(0, len(data) or 1, step or 1):
            piece = data[start : start + step]
            with timeline.lock:
                batch = timeline.open_batch(False)
                memory = piece if pinned else batch.host_memory(len(piece))
                ends = (buffer, offset + start), cast(tuple[Buffer, int], place_of(memory))
                if not pinned and is_upload:
                    memory[:] = piece
                elif not pinned:
                    batch.deliveries.append((piece, memory))
                self.copy(*ends[is_upload], *ends[not is_upload], len(piece))
                if wait:
                    timeline.submit()
            if wait and previous:
                previous.wait()
            previous = batch
        if wait:
            batch.wait()
        return batch

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, size: int) -> Batch:
        with self._timeline.lock:
            batch = self._timeline.open_batch(False)
            if size:
                batch.kept += source, target
                # Launches that report faults count as the record's readers, so its readers proper must claim it.
                read = [source.block_at(source_offset)]
                batch.order(read, [target.block_at(target_offset)], read if target.host_address else ())
                batch.copy(source, source_offset, target, target_offset, size)
            return batch

    def marker(self) -> Batch:
        with self._timeline.lock:
            return self._timeline.open_batch(False)

    def flush(self) -> None:
        with self._timeline.lock:
            self._timeline.submit()

    def finish(self) -> None:
        self._timeline.finish()

    def create_buffer(self, size: int) -> Buffer:
        # Buffers just dropped are freed only once the work queued on them is done.
        self.finish()
        return self._timeline.create_buffer(size)

    def create_pinned(self, size: int) -> np.ndarray:
        self._timeline.pinned.add(buffer := self._timeline.create_buffer(size, on_host=True))
        return np.asarray(buffer)

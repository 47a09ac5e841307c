"""Events and streams. All streams of a device are its one queue, which orders more than they ask for."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from anygpu.backend.device import devices
from anygpu.backend.device.devices import DeviceLike
from anygpu.backend.library import NAME
from anygpu.backend.private.guard import DEVICE_TYPE

_Event: Any = torch.Event
_Stream: Any = torch.Stream


class Event(_Event):
    """A point in a device's queue. With `enable_timing`, recording waits for the device and reads the host's clock."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Event:
        return super().__new__(cls, NAME)

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, external: bool = False
    ) -> None:
        self._enable_timing = enable_timing
        self._device: Any = None
        self._marker: Any = None
        self._recorder: Any = None
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._device = devices.flushed(None if stream is None else stream.device)
        self._marker, self._recorder = self._device.marker(), self._device.faults.here.record
        if self._enable_timing:
            self.synchronize()
            self._time = time.perf_counter()

    def query(self) -> bool:
        return self._marker is None or self._device.has_reached(self._marker)

    def synchronize(self) -> None:
        if self._marker is not None:
            self._device.wait(self._marker, self._recorder)

    def wait(self, stream: Any = None) -> None:
        """A device runs its work in order, and copies between devices wait, so there is nothing to do."""

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be created with enable_timing=True, and recorded")
        return 1000 * (end_event._time - self._time)


class Stream(_Stream):
    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> Stream:
        # Given a device, PyTorch's constructor forgets its index.
        kind = int(DEVICE_TYPE)  # type: ignore[call-overload]
        return super().__new__(cls, stream_id=0, device_index=devices.index_of(device), device_type=kind)

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self._outer_devices: list[int] = []

    def __enter__(self) -> Stream:
        self._outer_devices.append(devices.current.index)
        devices.current.index = self.device_index
        return self

    def __exit__(self, *error: object) -> None:
        devices.current.index = self._outer_devices.pop()

    def synchronize(self) -> None:
        devices.flushed(self.device).synchronize()

    def query(self) -> bool:
        return self.record_event().query()

    def record_event(self, event: Event | None = None) -> Event:
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        """As `wait_event`."""


def current_stream(device: DeviceLike = None) -> Stream:
    return Stream(device)


def set_stream(stream: Stream) -> None:
    devices.current.index = stream.device_index


class StreamContext(contextlib.AbstractContextManager[None]):
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        if self.stream is not None:
            self.stream.__enter__()

    def __exit__(self, *error: object) -> None:
        if self.stream is not None:
            self.stream.__exit__()


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)

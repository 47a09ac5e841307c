"""What a driver's error means: too little memory, one bad command, or a device that is gone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NoReturn

import pyopencl as cl

from anygpu.runtime.launch import Launch

#: NVIDIA's driver gives the second for a reset too, so these count only while the device still works.
SHORTAGES = frozenset(
    {cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_RESOURCES, cl.status_code.OUT_OF_HOST_MEMORY}
)
#: Their errors concern commands that the driver had accepted, so nothing in the device's memory can be trusted.
_WAITS = frozenset({"clFinish", "clFlush", "clWaitForEvents"})


def is_loss(error: cl.Error, queue: cl.CommandQueue, accepted: Iterable[cl.Event]) -> bool:
    if error.routine in _WAITS or error.code == cl.status_code.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST:
        return True
    try:
        cl.enqueue_marker(queue).wait()
        return any(event.command_execution_status < 0 for event in accepted)
    except cl.Error:
        return True


def still_due(launches: list[Launch], offered: Launch | None, error: BaseException) -> list[Launch]:
    """After Ctrl-C or a shortage, each launch must yet run exactly once. Any other error would only recur."""
    is_shortage = isinstance(error, cl.Error) and error.code in SHORTAGES
    if isinstance(error, Exception) and not is_shortage:
        return []
    was_refused = isinstance(error, cl.Error) and error.routine == "clEnqueueNDRangeKernel"
    return launches[launches.index(offered) + (not was_refused) :] if offered else launches


class Refusal:
    """Replaces the locks of a device that must not be used again, so that launches need no check of their own."""

    def __init__(self, error: Callable[[], Exception]) -> None:
        self._error = error

    def __enter__(self) -> NoReturn:
        raise self._error()

    def __exit__(self, *error: object) -> None:
        pass

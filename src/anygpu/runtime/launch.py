"""Binds kernel calls to a device. Every kernel reaches the queue through `BoundCalls`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from anygpu.lang.arguments import FAULT, TALLY, Late
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import watchdog
from anygpu.runtime.driver_api import Kernel
from anygpu.runtime.profiling import Work

if TYPE_CHECKING:
    from anygpu.runtime.device import Device


class Launch:
    """A kernel call, ready to take its memory and late numbers from a frame: a flat list.

    `places` maps each buffer's handle, and each `Late`, to its place in the frame. A buffer takes two places:
    the driver's buffer, then a byte offset. What never changes is appended to `constants`, with which the frame
    must begin.
    """

    __slots__ = ("binding", "cost", "kernel", "work")

    def __init__(
        self,
        kernel: Kernel,
        call: KernelCall,
        places: Mapping[Any, int],
        constants: list[Any],
        work: Work,
        slowdown: int = 1,
    ) -> None:
        self.kernel, self.work, self.cost = kernel, work, watchdog.cost(work) * slowdown
        #: Only the driver looks inside.
        self.binding = kernel.bind(call, places, constants)


class BoundCalls:
    """Compiled calls, with everything bound but the memory and the late numbers of one run.

    A run takes one flat list, in the order of `signature`: a number for each `Late`, and for each buffer's handle the
    driver's buffer and a byte offset. The handle None is for a buffer that the kernel does not touch.
    """

    __slots__ = ("constants", "device", "is_brief", "launches", "parts", "places", "reports_faults")

    def __init__(
        self,
        device: Device,
        calls: Iterable[tuple[KernelCall, Work]],
        signature: Sequence[Hashable],
        like: BoundCalls | None = None,
    ) -> None:
        """The kernels of `like` serve again, if it is given. Neither's calls may be too long for a watchdog."""
        self.device = device
        #: A frame is these and then a run's list, whose places count from the end.
        self.constants: list[Any] = [None, 0, device.tally.buffer, device.tally.offset]
        self.places: dict[Hashable, int] = {None: 0, FAULT: 0, TALLY: 2}
        end = 0
        for entry in reversed(signature):
            end -= 1 if isinstance(entry, Late) else 2
            self.places[entry] = end
        split = [watchdog.in_parts(call, work, device.capabilities) for call, work in calls]
        queued = [call for parts in split for call, _ in parts]
        kernels = iter([launch.kernel for launch in like.launches] if like else device.programs.kernels(queued))

        def bound(call: KernelCall, work: Work) -> Launch:
            slowdown = watchdog.slowdown(call, device.capabilities)
            return Launch(next(kernels), call, self.places, self.constants, work, slowdown)

        #: Each call's launches: one, unless it is too long for a watchdog.
        self.parts = [[bound(call, work) for call, work in parts] for parts in split]
        self.launches: list[Launch] = [launch for parts in self.parts for launch in parts]
        self.reports_faults = any(buffer.handle == FAULT for call in queued for buffer in call.buffers)
        #: Whether each keeps to one core of a CPU.
        self.is_brief = not device.capabilities.parallel_groups and all(call.groups == 1 for call in queued)

    def run(self, values: list[Any]) -> None:
        self.device.launch(self.launches, self.constants + values, self.reports_faults, self.is_brief)

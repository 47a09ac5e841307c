"""Several steps in one launch, each of which waits for all the workgroups of the step before.

A workgroup draws a ticket when it starts, which says what step it works on. So it waits only for workgroups that have
started. That cannot hang on NVIDIA's chips from Volta on, where those are promised progress. OpenCL promises neither
that nor that one workgroup sees another's stores, so the ordering is PTX's. Its twin counts on a CPU's coherent caches.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from anygpu.families.dense.kernels.matrices import Matrices
from anygpu.lang import ir
from anygpu.lang.arguments import Divisor
from anygpu.lang.control import assembly, barrier, thread_id, when
from anygpu.lang.dtypes import int32
from anygpu.lang.jumps import escapable, forever
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, literal

#: The rows of the counters. Each that is used has a cache line of its own.
_FINISHED, _TICKETS, COUNTERS = 0, 32, 64


def clear_counters(step: Value, counters: Matrices) -> None:
    for row in (_FINISHED, _TICKETS):
        counters.of(0).put(row, step, 0)


class Turns(NamedTuple):
    #: Cleared, with a column for each of the launch's steps.
    counters: Matrices
    is_emulated: bool

    def _acquire(self, counter: Pointer) -> Value:
        if not self.is_emulated:
            return assembly("ld.acquire.gpu.global.s32 %0, [%1];", counter, results=[int32], touches_memory=True)[0]
        count = counter.atomic("add", literal(0, int32))
        ir.current_trace().emit(ir.Fence())
        return count

    def _release(self, counter: Pointer) -> None:
        if self.is_emulated:
            ir.current_trace().emit(ir.Fence())
            counter.increment(0)
        else:
            assembly("red.release.gpu.global.add.s32 [%0], 1;", counter, touches_memory=True)

    @contextmanager
    def own_turn(self, groups: Divisor) -> Iterator[tuple[Value, Value]]:
        """Gives the step, and this workgroup's number among the `groups` of each step."""
        counters, ticket = self.counters.of(0), array("local", int32, 1, "ticket")
        with when(thread_id().equals(0)):
            ticket[0] = counters.at(_TICKETS, 0).pointer.atomic("increment")
            step = groups.divide(ticket[0])[0]
            with when(step > 0), escapable() as go_on, forever():
                finished = self._acquire(counters.at(_FINISHED, step - 1).pointer)
                with when(finished.equals(groups.value)):
                    go_on()
        barrier(orders_global=True)
        step, group = groups.divide(ticket[0])
        yield step, group
        barrier(orders_global=True)
        with when(thread_id().equals(0)):
            self._release(counters.at(_FINISHED, step).pointer)

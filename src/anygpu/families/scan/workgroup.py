"""Running totals across a workgroup, with one value from each work-item."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.lang.control import barrier, group_size, thread_id
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, where

#: Each round extends a total over this many times as many work-items.
_FAN = 4


def totals_before(
    combine: Callable[[Value, Value], Value], nothing: Value, value: Value, cells: Pointer
) -> tuple[Value, Value]:
    """The total of the earlier work-items' values, and that of all.

    `cells` is local memory for two values of each work-item. Its next use must follow a barrier.
    """
    thread, size = thread_id(), group_size()

    def behind(line: Pointer, distance: int) -> Value:
        return where(thread >= distance, line.load(thread - distance, valid=thread >= distance), nothing)

    line, other, reach = cells, cells + size, 1
    while True:
        line[thread] = value
        barrier()
        if reach >= size:
            return behind(line, 1), line[size - 1]
        for distance in range(reach, min(_FAN * reach, size), reach):
            value = combine(behind(line, distance), value)
        line, other, reach = other, line, _FAN * reach

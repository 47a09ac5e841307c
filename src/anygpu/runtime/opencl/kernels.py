"""Compiled kernels, and how their arguments reach the driver: each buffer, then one struct."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import pyopencl as cl

from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import footprint

#: What a launch holds, and what each of its buffers adds.
_LAUNCH_BYTES, _BUFFER_BYTES = 1000, 200


class Kernel(cl.Kernel):
    source: str
    functions: frozenset[tuple[str, DType]]

    def bind(self, call: KernelCall, places: Mapping[Any, int], constants: list[Any]) -> Binding:
        return Binding(self, call, places, constants)


class Binding:
    """Picks a call's arguments from a frame, in the form that pyopencl's fastest setters take."""

    __slots__ = ("group_size", "kernel", "pack", "pick_buffers", "pick_numbers", "struct_position", "work_items")

    def __init__(self, kernel: Any, call: KernelCall, places: Mapping[Any, int], constants: list[Any]) -> None:
        def constant(value: object) -> int:
            constants.append(value)
            return len(constants) - 1

        packer, tail = call.packing()
        buffers = [places[buffer.handle] for buffer in call.buffers]
        pairs = [place for position, buffer in enumerate(buffers) for place in (constant(position), buffer)]
        numbers = [*(buffer + 1 for buffer in buffers), *(places[late] for late in call.late), constant(tail)]
        self.kernel, self.pack, self.struct_position = kernel, packer.pack, len(buffers)
        self.pick_buffers, self.pick_numbers = itemgetter(*pairs), itemgetter(*numbers)
        self.work_items, self.group_size = (call.groups * call.group_size,), (call.group_size,)
        footprint.note(_LAUNCH_BYTES + _BUFFER_BYTES * len(buffers) + len(tail))

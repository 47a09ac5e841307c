"""The plain twins of Hopper's tensor copies and `mbarrier`, from the PTX ISA's descriptions.

Nothing runs in the background here. The whole workgroup makes each copy, and each work-item keeps every count. A wait
that would never end on the chip turns all later copies into NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from anygpu.lang.atoms.hopper_copies import TensorMap
from anygpu.lang.atoms.hopper_twins import address
from anygpu.lang.control import Variable, group_size, loop, thread_id
from anygpu.lang.dtypes import int32, int64, uint16
from anygpu.lang.memory import Pointer, array, scratch
from anygpu.lang.streams.staged import STAGES
from anygpu.lang.values import Int, Value, as_value, where
from anygpu.lang.view import is_below

#: In float16 and in bfloat16.
_NAN = 0x7FFF


class Signals:
    def __init__(self, count: int, arrivals: int, hangs: Variable) -> None:
        self._arrivals, self._hangs = arrivals, hangs
        self._pending, self._bytes, self._phases = (array("private", int32, count, "signals") for _ in range(3))
        for number in range(count):
            self._pending[number], self._bytes[number], self._phases[number] = arrivals, 0, 0

    def _count(self, number: Int, arrivals: int, byte_count: int) -> None:
        pending, awaited = self._pending[number] - arrivals, self._bytes[number] + byte_count
        ends = pending.equals(0) & awaited.equals(0)
        self._pending[number], self._bytes[number] = where(ends, self._arrivals, pending), awaited
        self._phases[number] = self._phases[number] + ends.to(int32)

    def wait(self, number: Int, parity: Value) -> None:
        self._hangs.set(self._hangs.get() | (self._phases[number] & 1).equals(parity))

    def arrive_by_warps(self, number: Int) -> None:
        self._count(number, group_size() // 32, 0)

    def announce(self, number: Int, byte_count: int) -> None:
        self._count(number, 1, byte_count)

    def copy(self, number: Int, tensor: TensorMap, home: Pointer, corner: Sequence[Int], target: Pointer) -> None:
        (length, lines), start = tensor.box, address(target).view(int32)
        for element in loop(thread_id(), length * lines, group_size(), name="element", unroll=1):
            index = corner[0] + element % length, corner[1] + element // length, *corner[2:]
            exists, place = as_value(True), as_value(0, int64)
            for entry, extent, stride in zip(index, tensor.extents, (1, *tensor.strides), strict=True):
                exists &= is_below(entry, extent)
                place += as_value(entry).to(int64) * as_value(stride).to(int64)
            byte = start + 2 * element
            byte ^= (byte >> 7 & (1 << tensor.swizzle_mode) - 1) << 4
            bits = tensor.pointer.view(uint16).load(place, valid=exists)
            scratch(STAGES, uint16, 0)[byte // 2] = where(self._hangs.get(), _NAN, bits)
        self._count(number, 0, -2 * length * lines)

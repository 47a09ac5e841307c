"""Runs instructions in the kernel language, at one point of a kernel's loops."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from anygpu.compiler.instructions import ALIGNED_BYTES, Access, Form, Instruction, Write
from anygpu.lang.control import otherwise, when
from anygpu.lang.dtypes import DType, int64
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, fold_lanes, lane_numbers, literal, maximum, minimum, vector, where
from anygpu.lang.view import is_below
from anygpu.runtime.allocator import GUARD_BYTES
from anygpu.runtime.errors import BAD_INDEX

#: A CPU's own prefetcher does not run far enough ahead of a loop with a single stream. An odd number of cache
#: lines keeps what is fetched from evicting what is in use, where rows lie a power of two apart.
_PREFETCH_BYTES = 33 * 64
_OVERREAD = range(1, GUARD_BYTES + 1)


def _is(step: Int, number: int) -> bool:
    return isinstance(step, int) and step == number


@dataclass(frozen=True)
class Point:
    """A vector of `width` elements along one loop, of which the first `count` exist: all, if that is None.

    Values that do not change along that loop stay scalars. Lanes beyond `count` hold arbitrary numbers, and so may all
    lanes unless the point `exists`. Such numbers must neither be followed as addresses nor be reported as faults.
    """

    instructions: tuple[Instruction, ...]
    index_type: DType
    #: Whether reading a little beyond a row is cheaper than avoiding it, as it is on CPUs.
    overreads: bool
    digits: dict[int, Value] = field(default_factory=dict)
    vector_loop: int | None = None
    width: int = 1
    count: Int | None = 1
    #: For a vector that may begin before its row: how many of the first lanes do not exist either.
    skipped: Value | None = None
    values: dict[int, Value] = field(default_factory=dict)
    exists: Value | bool = True

    def inside(self, first_loop: int, digits: Sequence[Value], width: int = 1, count: Int | None = 1) -> Point:
        """The point within further loops, with vectors along the last of them if `width` is above one."""
        added = {first_loop + position: digit.to(self.index_type) for position, digit in enumerate(digits)}
        point = replace(self, digits=self.digits | added, values=dict(self.values))
        return replace(point, vector_loop=max(added), width=width, count=count) if width > 1 else point

    def live_lanes(self) -> Value:
        exists = as_value(self.exists)
        if self.width == 1 or self.count is None:
            return exists.spread(self.width)
        live = exists & (self._lanes() < as_value(self.count).to(self.index_type))
        return live if self.skipped is None else live & (self._lanes() >= self.skipped)

    def in_any_lane(self, condition: Value) -> Value:
        if condition.width == 1:
            return condition & self.exists
        return fold_lanes(condition & self.live_lanes(), operator.or_)

    def _lanes(self) -> Value:
        return lane_numbers(self.width, self.index_type)

    def value(self, number: int) -> Value:
        if number not in self.values:
            self.values[number] = self._evaluate(self.instructions[number])
        return self.values[number]

    def hoist(self, numbers: Iterable[int]) -> None:
        """Evaluate now whatever these instructions need that stays the same along the row."""
        pending, seen = list(numbers), set()
        while pending:
            number = pending.pop()
            if number not in seen:
                seen.add(number)
                if self.instructions[number].varies:
                    pending += self.instructions[number].operands
                else:
                    self.value(number)

    def _evaluate(self, instruction: Instruction) -> Value:
        operands = [self.value(number) for number in instruction.operands]
        match instruction.kind:
            case "apply":
                return instruction.detail(*operands)
            case "constant":
                return instruction.detail
            case "position":
                return self._in_each_lane(instruction.detail)
            case "load":
                access, mask = instruction.detail
                return self._load(access, as_value(True) if mask is None else self.value(mask))
            case "checked":
                return self._checked(operands[0], operands[1], *instruction.detail)
            case "required":
                value, holds, code = operands
                with when(self.in_any_lane(~holds)):
                    instruction.detail[0] = code.to(int64)
                return value
        raise AssertionError(f"{instruction.kind} gets its value from the kernel")

    def start(self, form: Form) -> Value:
        """The form's value in the first lane; a vector only if a computed term is."""
        total = literal(0, self.index_type)
        for loop, step in enumerate(form.steps):
            if not _is(step, 0):
                total += self.digits[loop] * step
        for number, step in form.computed:
            total += self.value(number).to(self.index_type) * step
        return total + form.constant

    def _vector_step(self, form: Form) -> Int:
        return 0 if self.vector_loop is None else form.steps[self.vector_loop]

    def _in_each_lane(self, form: Form) -> Value:
        step = self._vector_step(form)
        if _is(step, 0):
            return self.start(form)
        start, lanes = self.start(form), self._lanes()
        if self.count is None:
            return start + lanes * step
        # Lanes beyond an end repeat the element there, so that any address made from them exists.
        lanes = lanes if self.skipped is None else maximum(lanes, self.skipped)
        return start + minimum(lanes, as_value(self.count).to(self.index_type) - 1) * step

    def _is_indirect(self, access: Access) -> bool:
        return any(self.value(number).width > 1 for number, _ in access.address.computed)

    def _piece(self, access: Access) -> int:
        """The lanes of one access. Storages are aligned for no more than `ALIGNED_BYTES`."""
        return min(self.width, ALIGNED_BYTES // access.dtype.size) if access.aligned else self.width

    def _load(self, access: Access, mask: Value) -> Value:
        step = self._vector_step(access.address)
        if access.address.computed:
            mask &= self.exists
        if self._is_indirect(access):
            mask &= self.live_lanes()
        elif _is(step, 1) and access.aligned and mask.width == 1:
            pointer, start, piece = access.pointer, where(mask, self.start(access.address), 0), self._piece(access)
            return vector([pointer.load(start + at, piece, aligned=True) for at in range(0, self.width, piece)])
        elif _is(step, 1) and self.count is None and mask.literal:
            return access.pointer.load(self.start(access.address), self.width)
        elif self.overreads and _is(step, -1) and access.length is None:
            start = self.start(access.address) - (self.width - 1)
            access.pointer.prefetch(start - _PREFETCH_BYTES // access.dtype.size)
            return access.pointer.load(start, self.width)[::-1]
        elif self.overreads and isinstance(step, int) and step * self.width * access.dtype.size in _OVERREAD:
            start = self.start(access.address)
            if access.length is not None:
                # A vector with a lane inside the tensor stays put, and any other moves to within the allocator's guard.
                reach, unsigned = step * self.width, self.index_type.bits
                start = minimum((start + reach).view(unsigned), as_value(access.length + reach).view(unsigned))
                start = start.view(self.index_type) - reach
            else:
                access.pointer.prefetch(start + _PREFETCH_BYTES // access.dtype.size)
            return access.pointer.load_every(step, start, self.width)
        return access.pointer.gather(where(mask, self._in_each_lane(access.address), 0))

    def _checked(self, index: Value, size: Value, fault: Pointer, wraps: bool) -> Value:
        wrapped = where(index < 0, index + size, index) if wraps else index
        valid = is_below(wrapped, size)
        with when(self.in_any_lane(~valid)):
            bad = ~valid & self.live_lanes()
            fault[0] = BAD_INDEX
            fault[1] = fold_lanes(where(bad, index, int64.lowest), maximum)
            fault[2] = size
        return where(valid, wrapped, -1)

    def _store(self, access: Access, start: Value, value: Value) -> None:
        pointer, piece = access.pointer, self._piece(access)
        if self.skipped is None and piece == self.width:
            pointer.store(start, value, aligned=access.aligned, count=self.count)
            return
        is_whole = as_value(True) if self.count is None else as_value(self.count) >= self.width
        with when(is_whole if self.skipped is None else is_whole & self.skipped.equals(0)):
            for at in range(0, self.width, piece):
                pointer.store(start + at, value[at : at + piece], aligned=access.aligned)
        if self.count is not None:
            with otherwise():
                pointer.scatter(start + self._lanes(), value, self.live_lanes())

    def write(self, writes: Sequence[Write], shift: Int = 0) -> None:
        """Makes the stores. Everything is read first, since a store may overwrite another's input."""
        if len(writes) == 1 and writes[0].mask is not None and self.value(writes[0].mask).width == 1:
            with when(self.value(writes[0].mask)):
                self.inside(0, ()).write([writes[0]._replace(mask=None)], shift)
            return
        values = [self.value(write.value) for write in writes]
        pending = [
            (write, value.to(write.access.dtype.computed_as).spread(self.width))
            for write, value in zip(writes, values, strict=True)
        ]
        while pending:
            write, value = pending.pop(0)
            access, mask = write.access, as_value(True) if write.mask is None else self.value(write.mask)
            step, is_regular = self._vector_step(access.address), mask.width == 1 and not self._is_indirect(access)
            if write.alternates and pending:
                start = self.start(access.address) + shift
                access.pointer.store_pairs(start, value, pending.pop(0)[1], aligned=access.aligned, count=self.count)
            elif is_regular and _is(step, 1):
                with when(mask):
                    start = self.start(access.address) + shift
                    if self.overreads:
                        access.pointer.prefetch(start + _PREFETCH_BYTES // access.dtype.size)
                    self._store(access, start, value)
            elif is_regular and self.overreads and self.width > 1:
                assert self.count is not None
                with when(mask):
                    access.pointer.store_every(step, self.start(access.address) + shift, value, self.count)
            else:
                addresses = (self._in_each_lane(access.address) + shift).spread(self.width)
                access.pointer.scatter(addresses, value, mask & self.live_lanes())

"""Views: from a matrix coordinate to an address, and whether that element exists.

Each coordinate is a number of several digits, and each digit moves the address by its own step. That covers
strides, transposition and batches. Digits can also move bounded coordinates, which covers padding and so im2col.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from anygpu.lang.arguments import Divisor, Parameter, split_index
from anygpu.lang.control import loop
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, maximum, minimum

if TYPE_CHECKING:
    from anygpu.lang.streams.computed import Prologue

#: An address, then the bounded coordinates.
Position = tuple[Int, ...]


class Run(NamedTuple):
    """A stretch of an axis in which only the last digit changes, from `first` up to `stop`."""

    outer_digits: list[Value]
    first: Value
    stop: Value
    #: The axis's own index where the last digit is zero.
    base: Int


class Axis(NamedTuple):
    """An index from 0 to `size`, read as digits. `inner` holds the extents of all digits but the slowest."""

    size: Value
    inner: tuple[Divisor, ...]

    @classmethod
    def of(cls, extents: Sequence[int], dtype: DType = int32) -> Axis:
        return cls(Parameter(math.prod(extents), dtype), tuple(Divisor.of(extent, dtype) for extent in extents[1:]))

    def digits(self, index: Int) -> list[Value]:
        return split_index(as_value(index, self.size.dtype), self.inner)

    def runs(self, start: Value, stop: Value) -> Iterator[Run]:
        """A loop over the runs from `start` to `stop`."""
        if not self.inner:
            yield Run([], start, stop, 0)
            return
        last = self.inner[-1]
        # Nested loops, so that the compiler can hoist what the slower digits decide.
        slower = Axis(self.size, self.inner[:-1])
        for outer in slower.runs(last.divide(start)[0], last.divide(stop + (last.value - 1))[0]):
            for digit in loop(outer.first, outer.stop, name="digit"):
                base = (digit + outer.base) * last.value
                yield Run(
                    [*outer.outer_digits, digit], maximum(start - base, 0), minimum(stop - base, last.value), base
                )


def moved(position: Position, by: Position) -> Position:
    return tuple(first + second for first, second in zip(position, by, strict=True))


class Direction(NamedTuple):
    """How one axis moves through a view: `steps` has a position's worth of steps for each digit."""

    axis: Axis
    steps: tuple[Position, ...]
    address_type: DType

    def offset_of_digits(self, digits: Sequence[Value]) -> Position:
        total: Position = (0,) * len(self.steps[0])
        for digit, (address_step, *steps) in zip(digits, self.steps, strict=True):
            total = moved(total, (digit.to(self.address_type) * address_step, *(digit * step for step in steps)))
        return total

    def offset(self, index: Int) -> Position:
        return self.offset_of_digits(self.axis.digits(index))


class View(NamedTuple):
    """An operand of a product, as `outer` rows or columns that each run along the summed axis, `depth`."""

    pointer: Pointer
    origin: Position
    #: An element exists where each bounded coordinate is from zero up to its limit. Others read as zero.
    limits: tuple[Int, ...]
    batch: Direction
    outer: Direction
    depth: Direction
    #: Whether neighbours in memory lie along `depth`, rather than along `outer`.
    depth_is_fast: bool
    #: That many neighbours can be read as one aligned vector, which exists whole or not at all.
    alignment: int
    #: Further pieces of each element, at the same addresses in other memory.
    more_planes: tuple[Pointer, ...] = ()
    #: What computes the elements, if they are not in memory. The pointer then only tells their dtype.
    prologue: Prologue | None = None

    def of_batch(self, index: Int) -> View:
        return self._replace(origin=moved(self.origin, self.batch.offset(index)))

    def exists(self, position: Position) -> Value:
        result = as_value(True)
        for coordinate, limit in zip(position[1:], self.limits, strict=True):
            result &= is_below(coordinate, limit)
        return result


def is_below(index: Int, limit: Int) -> Value:
    """Whether 0 <= index < limit, in one comparison."""
    index = as_value(index)
    return index.view(index.dtype.bits) < as_value(limit, index.dtype).view(index.dtype.bits)


class Span(NamedTuple):
    start: Value
    stop: Value

    @property
    def length(self) -> Value:
        return self.stop - self.start

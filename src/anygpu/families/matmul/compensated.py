"""float32 products on half-precision matrix units, to float32's accuracy. docs/internals/float32.md derives the bound.

Each block tries up to three ways, and checks its own result. Small and thin products start at the second:

1. two float16 pieces of operands scaled row by row, in three products;
2. three bfloat16 pieces, which have float32's range, in six products;
3. plain FMA, for infinity, NaN and the ends of the exponent range.

Matrix units cut their sums off instead of rounding them, so each slice is summed from zero and added outside.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from anygpu.families.matmul import three_pieces
from anygpu.families.matmul.kernel import Epilogue, Grid, Output, OutputBlock, ProductSchedule, multiply_block
from anygpu.families.matmul.schedules.gpu import GpuSchedule, RegisterSums
from anygpu.lang.control import Variable, barrier, thread_id, when
from anygpu.lang.dtypes import DType, float16, float32, int32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, Value, as_value, call, minimum, multiply_add, where
from anygpu.lang.view import View

_INFINITY = float("inf")
#: Where the tally counts the last way.
_PLAIN = 2
#: The low piece is stored this much larger, which keeps it clear of float16's underflow.
_LOW_SCALE = 2.0**11
#: After scaling, smaller numbers than this lose bits to that underflow all the same.
_FAINT = 2.0**-13
#: Such a number is off by at most 2⁻³⁵, and meets one of at most 2¹⁵. Beside a sum this large, that is a quarter of
#: a rounding error.
_DROWNS_FAINT = 2.0**6


def magnitude(x: Value) -> Value:
    return call("fabs", x)


def nonzero_magnitude(x: Value) -> Value:
    return where(x.equals(0), _INFINITY, magnitude(x))


def _scale_exponent(largest: Value) -> Value:
    """Brings a row's largest magnitude just below 2¹⁵."""
    return minimum(141 - (magnitude(largest).view(int32) >> 23), 126)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).view(float32)


def scaled(x: Value, largest: Value) -> Value:
    return x * _power_of_two(_scale_exponent(largest))


def unscale_factor(largest: Value) -> Value:
    return where(largest.equals(0), 0, _power_of_two(-_scale_exponent(largest)))


def low_piece(x: Value, tie_direction: Value) -> Value:
    """What float16 drops of `x`, before it is rounded to float16 in turn.

    That can lose one bit, always as a tie. A direction of 1 breaks it away from the zero of `x`, and -1 toward it.
    With one for each operand, their losses never add up.
    """
    rest = (x - x.to(float16)) * _LOW_SCALE
    return multiply_add(call("copysign", rest, x), tie_direction * 2.0**-13, rest)


def faintness(largest: Value, smallest: Value) -> Value:
    """1 for a row with faint elements, else 0. A row of zeros gives minus infinity: it excuses its partner's too."""
    return where(largest.equals(0), -_INFINITY, (scaled(smallest, largest) < _FAINT).to(float32))


def unscaled(sums: Value, row_factor: Value, column_factor: Value) -> Value:
    return sums * (row_factor * column_factor)


def is_not_finite(x: Value) -> Value:
    return ~(magnitude(x) < _INFINITY)


def two_pieces_fail(
    result: Value,
    evidence: Value,
    row_factor: Value,
    column_factor: Value,
    row_faintness: Value,
    column_faintness: Value,
    root_of_depth: Value,
) -> Value:
    """The losses of faint elements add up like a random walk, as FMA's rounding errors do."""
    needed = (row_faintness + column_faintness) * (root_of_depth * _DROWNS_FAINT)
    factor_underflows = row_factor * column_factor < 2.0**-126
    return is_not_finite(result) | (evidence < needed + where(factor_underflows, 2.0**100, 0.0))


def both_have_faint(row_faintness: Value, column_faintness: Value) -> Value:
    return row_faintness + column_faintness > 1


def _update(target: RegisterTile, source: RegisterTile, function: Callable[[Value, Value], Value]) -> None:
    for register, other in zip(target.registers, source.registers, strict=True):
        register.set(function(register.get(), other.get()))


def _corrected(sums: Value, corrections: Value) -> Value:
    return multiply_add(corrections, 1 / _LOW_SCALE, sums)


def _evidence(last_slice: Value, sums: Value) -> Value:
    """A lower bound on the sum of magnitudes. One sum may cancel by chance; two hardly do."""
    return call("fmax", magnitude(last_slice), magnitude(sums))


class _TwoPieceSums(RegisterSums):
    def __init__(self, schedule: GpuSchedule, block: OutputBlock, dtype: DType) -> None:
        super().__init__(schedule, block, dtype)
        # The corrections are 2¹¹ times smaller than the sums, so cutting them off does no harm.
        self._slice, self._corrections = schedule.registers(dtype), schedule.registers(dtype)

    def add_product(self, a: Tile, b: Tile) -> None:
        self._slice.add_product(a, b, afresh=True)
        self._corrections.add_product(a, b.plane(1))
        self._corrections.add_product(a.plane(1), b)
        self._slice.wait(2)
        _update(self._sums, self._slice, Value.__add__)

    def finish(self) -> list[RegisterTile]:
        self._corrections.wait()
        _update(self._sums, self._corrections, _corrected)
        _update(self._slice, self._sums, _evidence)
        return [self._sums, self._slice]


class _LeanTwoPieceSums(RegisterSums):
    """With two sets of sums in place of three, which leaves registers for a larger block and for its next slice.

    The corrections are added in each turn, which is one more rounding a slice.
    """

    def __init__(self, schedule: GpuSchedule, block: OutputBlock, dtype: DType) -> None:
        super().__init__(schedule, block, dtype)
        self._slice = schedule.registers(dtype)

    def add_product(self, a: Tile, b: Tile) -> None:
        self._slice.add_product(a, b.plane(1), afresh=True)
        self._slice.add_product(a.plane(1), b)
        _update(self._sums, self._slice, _corrected)
        self._slice.add_product(a, b, afresh=True)
        _update(self._sums, self._slice, Value.__add__)

    def finish(self) -> list[RegisterTile]:
        _update(self._slice, self._sums, _evidence)
        return [self._sums, self._slice]


class _ThreePieceSums(RegisterSums):
    def __init__(self, schedule: GpuSchedule, block: OutputBlock, dtype: DType) -> None:
        super().__init__(schedule, block, dtype)
        self._slice = schedule.registers(dtype)

    def add_product(self, a: Tile, b: Tile) -> None:
        """The slice is collected a turn later, so that the next one is split while it is multiplied."""
        self.finish()
        for position, (first, second) in enumerate(three_pieces.TERMS):
            self._slice.add_product(a.plane(first), b.plane(second), afresh=position == 0)

    def finish(self) -> list[RegisterTile]:
        self._slice.wait()
        _update(self._sums, self._slice, Value.__add__)
        return [self._sums]


class TwoPieces(GpuSchedule):
    planes = 2

    def accumulator(self, block: OutputBlock, dtype: DType) -> RegisterSums:
        return (_LeanTwoPieceSums if self.atom.is_opaque else _TwoPieceSums)(self, block, dtype)


class ThreePieces(GpuSchedule):
    planes = 3

    def splitter(self) -> Callable[[Value], list[Value]]:
        lanes = self.atom.lanes
        return functools.partial(three_pieces.of_vector, lanes=lanes) if lanes else three_pieces.of_operand

    def accumulator(self, block: OutputBlock, dtype: DType) -> RegisterSums:
        return _ThreePieceSums(self, block, dtype)


class Way(NamedTuple):
    schedule: ProductSchedule
    a: View
    b: View
    output: Output
    #: Whether to skip it, from the digits of a block's first element.
    hopeless: Epilogue | None

    def is_hopeless(self, block: OutputBlock) -> Value:
        corner = self.output.digits(block, block.rows.start, block.columns.start)
        return self.hopeless(corner, 1, 1)(()) if self.hopeless else as_value(False)


def compensated_matmul(grid: Grid, ways: tuple[Way, ...], tally: Pointer) -> None:
    """`tally` counts the blocks that each way served."""
    serve_block(grid.block(ways[0].output, ways[0].a.depth.axis.size), ways, tally)


def serve_block(block: OutputBlock, ways: tuple[Way, ...], tally: Pointer) -> None:
    """The block keeps the first result that passes its check."""
    failures = array("local", int32, len(ways), "failures")
    with when(thread_id() < len(ways)):
        failures[thread_id()] = 0
    served_by = Variable(_PLAIN, "served_by")

    def try_from(number: int) -> None:
        way = ways[number]
        if number == len(ways) - 1:
            multiply_block(way.schedule, block, way.a, way.b, way.output)
            return
        with when(~way.is_hopeless(block) if way.hopeless else True):
            with when(multiply_block(way.schedule, block, way.a, way.b, way.output)):
                failures.increment(number)
            # The next way stores to the same addresses, maybe from other work-items.
            barrier(orders_global=True)
            served_by.set(where(failures[number].equals(0), int(isinstance(way.schedule, ThreePieces)), _PLAIN))
        with when(served_by.get().equals(_PLAIN)):
            try_from(number + 1)

    try_from(0)
    count_block(tally, served_by.get())


def count_block(tally: Pointer, way: Int) -> None:
    with when(thread_id().equals(0)):
        tally.increment(way)

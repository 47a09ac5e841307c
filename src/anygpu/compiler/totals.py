"""Running totals inside a kernel. Each turn waits for one operation of the turn before, and the rest overlaps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu.compiler.combines import MAXIMUM, MEAN, MINIMUM, SPREAD, SUM
from anygpu.compiler.expressions import Combine
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Value, call, literal, maximum, where


class Total:
    def __init__(self, combine: Combine, dtype: DType, width: int) -> None:
        self._combine = combine
        self._total = Variable(literal(combine.identity(dtype), dtype, width), "total")

    def include(self, value: Value) -> None:
        self._total.set(self._combine.function(self._total.get(), value))

    def get(self) -> Value:
        return self._total.get()


class _FloatSum(Total):
    """A sum that carries its rounding errors along, so that long ones do not drift."""

    def __init__(self, combine: Combine, dtype: DType, width: int) -> None:
        super().__init__(combine, dtype, width)
        self._lost = Variable(literal(0, dtype, width), "lost")

    def include(self, value: Value) -> None:
        before = self._total.get()
        super().include(value)
        self._lost.set(self._lost.get() + (value - (self._total.get() - before)))

    def get(self) -> Value:
        # After an infinity the errors are NaN.
        corrected = self._total.get() + self._lost.get()
        return where(call("fabs", corrected) < float("inf"), corrected, self._total.get())


class _FloatExtreme(Total):
    """A maximum or minimum that keeps NaN aside, which leaves a single instruction between turns."""

    def __init__(self, combine: Combine, dtype: DType, width: int) -> None:
        super().__init__(combine, dtype, width)
        self._nan = Variable(literal(0, dtype, width), "nan")

    def include(self, value: Value) -> None:
        total = self._total.get()
        self._total.set(where(value > total if self._combine == MAXIMUM else value < total, value, total))
        self._nan.set(where(value.differs(value), value, self._nan.get()))

    def get(self) -> Value:
        nan = self._nan.get()
        return where(nan.differs(nan), nan, self._total.get())


class Moments:
    """A mean and the squared distances from it, by Welford's updates, which do not cancel as a sum of squares does.

    It counts each lane's elements apart only if it `has_gaps`.
    """

    def __init__(self, dtype: DType, width: int, *, has_gaps: bool) -> None:
        self._count = Variable(literal(0, dtype, width if has_gaps else 1), "count")
        self._mean = Variable(literal(0, dtype, width), "mean")
        self._spread = _FloatSum(SUM, dtype, width)

    def include(self, value: Value, live: Value | bool) -> None:
        count, mean = self._count.get() + where(live, literal(1, value.dtype), 0), self._mean.get()
        value = where(live, value, mean)
        distance = value - mean
        mean += distance * (1 / maximum(count, 1))
        self._spread.include(distance * (value - mean))
        self._count.set(count)
        self._mean.set(mean)

    def joined(self, add_up: Callable[[Sequence[Value]], Sequence[Value]], lanes: int) -> dict[Combine, Value]:
        """The moments of a whole row. `add_up` sums each value over all who share the row, `lanes` lanes included."""
        own_mean, own_count = self._mean.get(), self._count.get().spread(lanes)
        total, count = add_up([own_count * own_mean, own_count])
        mean = total / count
        distance = own_mean - mean
        return {MEAN: mean, SPREAD: add_up([self._spread.get() + own_count * distance * distance])[0]}


def running_total(combine: Combine, dtype: DType, width: int) -> Total:
    for_floats = {SUM: _FloatSum, MAXIMUM: _FloatExtreme, MINIMUM: _FloatExtreme}
    return (for_floats.get(combine, Total) if dtype.is_float else Total)(combine, dtype, width)

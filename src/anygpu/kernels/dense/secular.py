"""The eigenvalues and eigenvectors of a real symmetric tridiagonal matrix whose norm is near one.

Cuppen's divide and conquer tears the matrix into single elements, and merges neighbours level by level. A merge is a
diagonal matrix plus rho · z · zᵀ. Its eigenvalues are the roots of the secular function, and its eigenvectors come
from the z for which those roots are exact, as Gu and Eisenstat showed: that keeps them orthogonal.

A block-diagonal matrix is stored with each block's columns counted from zero.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from anygpu.kernels.dense.elements import Running, absolute, limits
from anygpu.kernels.dense.matrices import Matrices, Rows
from anygpu.kernels.dense.team import Team, for_each_item
from anygpu.lang.control import Variable, loop, otherwise, when
from anygpu.lang.dtypes import DType, int32, int64
from anygpu.lang.values import Value, as_value, call, fold_lanes, lane_numbers, literal, maximum, minimum, where

# The columns of a level's numbers. Slots are sorted poles, and after them the deflated eigenvalues.
_POLE, _WEIGHT, _COSINE, _SINE, _RHO, _ORIGIN, _GAP, _EXACT_WEIGHT, _VALUE, NUMBERS = range(10)
# The columns of its integers: the eigenvector behind a slot, the one that it was rotated with, and a merge's poles.
_SOURCE, _PARTNER, _POLES, INTEGERS = range(4)
#: A merge with a smaller norm is treated as having this one, so that no distance to a pole underflows.
_SMALLEST_NORM = 2.0**-30


def _ordinals(dtype: DType) -> DType:
    """The integers whose order is that of the positive floats with the same bits."""
    return int32 if dtype.size == 4 else int64


def _fold(
    team: Team,
    start: Value,
    stop: Value,
    neutral: Value,
    combine: Callable[[Value, Value], Value],
    term: Callable[[Rows], Value],
) -> Value:
    result = Variable(neutral.spread(team.width))
    for rows in team.share(start, stop):
        result.set(combine(result.get(), rows.masked(term(rows), neutral)))
    return fold_lanes(result.get(), combine)


class Level(NamedTuple):
    """2 ** `depth` merges of nearly equal size."""

    team: Team
    numbers: Matrices
    integers: Matrices
    size: Value
    depth: Value

    def of(self, batch: Value) -> Level:
        return self._replace(numbers=self.numbers.of(batch), integers=self.integers.of(batch))

    def bounds(self, merge: Value) -> list[Value]:
        """Where it starts, where its second half does, and where it stops."""
        halves = (2 * merge.to(int64) + half for half in range(3))
        return [((half * self.size.to(int64)) >> (self.depth + 1).to(int64)).to(int32) for half in halves]

    def bounds_around(self, slot: Value) -> list[Value]:
        return self.bounds((((slot + 1).to(int64) << self.depth.to(int64)) - 1) // self.size.to(int64))

    def sum(self, start: Value, stop: Value, term: Callable[[Rows], Value]) -> Value:
        return _fold(self.team, start, stop, literal(0, self.numbers.dtype), operator.add, term)

    def distance(self, slot: Rows | Value, origin: Value, gap: Value) -> Value:
        """A pole less the point `origin + gap`, without cancellation."""
        return (self.numbers.get(slot, _POLE) - origin) - gap


@for_each_item
def tear(
    batch: Value, i: Value, values: Matrices, q: Matrices, diagonal: Matrices, couplings: Matrices, size: Value
) -> None:
    joins = couplings.of(batch)
    after = where(i + 1 < size, absolute(joins.get(minimum(i + 1, size - 1))), 0)
    values.of(batch).put(i, 0, diagonal.of(batch).get(i) - absolute(joins.get(i)) - after)
    q.of(batch).put(i, 0, 1.0)


@for_each_item
def deflate(batch: Value, merge: Value, level: Level, values: Matrices, q: Matrices, couplings: Matrices) -> None:
    """Merge the halves' sorted eigenvalues. Set aside those with no weight, and one of any two that nearly agree."""
    own, old, vectors = level.of(batch), values.of(batch), q.of(batch)
    numbers, integers, (start, middle, stop) = own.numbers, own.integers, own.bounds(merge)
    coupling = where((start < middle) & (middle < stop), couplings.of(batch).get(minimum(middle, stop - 1)), 0)
    rho, norm = 2 * absolute(coupling), Variable(call("fmax", 2 * absolute(coupling), _SMALLEST_NORM))
    for end in (start, maximum(middle - 1, start), minimum(middle, stop - 1), stop - 1):
        norm.set(call("fmax", norm.get(), absolute(old.get(end))))
    tolerance = 2 * limits(rho.dtype)[0] * norm.get()
    left, right, free, aside = (Variable(each) for each in (start, middle, start, stop))

    def set_aside(value: Value, source: Value, partner: Value, cosine: Value | float, sine: Value | float) -> None:
        aside.set(aside.get() - 1)
        for column, number in ((_POLE, value), (_COSINE, cosine), (_SINE, sine)):
            numbers.put(aside.get(), column, number)
        integers.put(aside.get(), _SOURCE, source)
        integers.put(aside.get(), _PARTNER, partner)

    def keep(slot: Value, pole: Value, weight: Value, source: Value) -> None:
        numbers.put(slot, _POLE, pole)
        numbers.put(slot, _WEIGHT, weight)
        integers.put(slot, _SOURCE, source)

    for _ in loop(start, stop):
        heads = old.get(left.get()), old.get(minimum(right.get(), stop - 1))
        is_left = (left.get() < middle) & ((right.get() >= stop) | (heads[0] <= heads[1]))
        source, pole = where(is_left, left.get(), right.get()), where(is_left, *heads)
        left.set(left.get() + is_left.to(int32))
        right.set(right.get() + (~is_left).to(int32))
        edge = vectors.get(middle - is_left.to(int32), source - where(is_left, start, middle))
        weight = where(is_left | (coupling >= 0), edge, -edge) * 0.5**0.5
        with when(rho * absolute(weight) <= tolerance):
            set_aside(pole, source, source, 1.0, 0.0)
        with otherwise():
            is_new = Variable(True)
            with when(free.get() > start):
                last = free.get() - 1
                last_pole, last_weight = numbers.get(last, _POLE), numbers.get(last, _WEIGHT)
                length = call("sqrt", weight * weight + last_weight * last_weight)
                cosine, sine = weight / length, -last_weight / length
                with when(absolute((pole - last_pole) * cosine * sine) <= tolerance):
                    shift = (pole - last_pole) * sine * sine
                    set_aside(last_pole + shift, integers.get(last, _SOURCE), source, cosine, sine)
                    keep(last, pole - shift, length, source)
                    is_new.set(False)
            with when(is_new.get()):
                keep(free.get(), pole, weight, source)
                free.set(free.get() + 1)
    numbers.put(start, _RHO, rho)
    integers.put(start, _POLES, free.get())


@for_each_item
def find_roots(batch: Value, j: Value, level: Level) -> None:
    """Each root is kept as its distance from the nearer pole. Bisecting that distance's bits finds all its digits."""
    own = level.of(batch)
    numbers, start = own.numbers, own.bounds_around(j)[0]
    end, rho, pole = own.integers.get(start, _POLES), numbers.get(start, _RHO), numbers.get(j, _POLE)

    def secular(origin: Value, gap: Value) -> Value:
        def term(rows: Rows) -> Value:
            weight = numbers.get(rows, _WEIGHT)
            return weight * weight / own.distance(rows, origin, gap)

        return 1 + rho * own.sum(start, end, term)

    with when(j < end):
        following = numbers.get(minimum(j + 1, end - 1), _POLE)
        reach = where(j + 1 < end, (following - pole) * 0.5, 2 * rho)
        is_high = (j + 1 < end) & (secular(pole, reach) < 0)
        origin, sign = where(is_high, following, pole), where(is_high, literal(-1, rho.dtype), 1)
        high = Variable(reach.view(_ordinals(rho.dtype)))
        low = Variable(literal(0, high.dtype))
        for _ in loop(1, 8 * rho.dtype.size, unroll=1):
            halfway = call("hadd", low.get(), high.get())
            is_beyond = sign * secular(origin, sign * halfway.view(rho.dtype)) >= 0
            high.set(where(is_beyond, halfway, high.get()))
            low.set(where(is_beyond, low.get(), halfway))
        gap = sign * high.get().view(rho.dtype)
        for column, number in ((_ORIGIN, origin), (_GAP, gap), (_VALUE, origin + gap)):
            numbers.put(j, column, number)
    with otherwise():
        numbers.put(j, _VALUE, pole)


@for_each_item
def find_exact_weights(batch: Value, i: Value, level: Level) -> None:
    own = level.of(batch)
    numbers, start = own.numbers, own.bounds_around(i)[0]
    end, rho, pole = own.integers.get(start, _POLES), numbers.get(start, _RHO), numbers.get(i, _POLE)

    def ratio(rows: Rows) -> Value:
        to_root = (numbers.get(rows, _ORIGIN) - pole) + numbers.get(rows, _GAP)
        return to_root / where(rows.numbers.equals(i), rho, numbers.get(rows, _POLE) - pole)

    with when(i < end):
        square = _fold(own.team, start, end, literal(1, rho.dtype), operator.mul, ratio)
        numbers.put(i, _EXACT_WEIGHT, call("copysign", call("sqrt", absolute(square)), numbers.get(i, _WEIGHT)))


@for_each_item
def form_vectors(batch: Value, j: Value, level: Level, values: Matrices, u: Matrices, skipped: Value) -> None:
    """Sort the eigenvalues, and give `u` the merge's eigenvectors in that order, but for the first `skipped`."""
    own = level.of(batch)
    numbers, integers, (start, _, stop) = own.numbers, own.integers, own.bounds_around(j)
    end, value = integers.get(start, _POLES), numbers.get(j, _VALUE)

    def precedes(rows: Rows) -> Value:
        other = numbers.get(rows, _VALUE)
        return ((other < value) | (other.equals(value) & (rows.numbers < j))).to(int32)

    rank = _fold(own.team, start, stop, as_value(0), operator.add, precedes)
    values.of(batch).put(start + rank, 0, value)
    with when(rank >= skipped):
        vector, filled = u.of(batch).at(0, rank - skipped), where(j < end, end, start)
        with when(j < end):
            origin, gap = numbers.get(j, _ORIGIN), numbers.get(j, _GAP)

            def entry(slot: Rows | Value) -> Value:
                return numbers.get(slot, _EXACT_WEIGHT) * (gap / own.distance(slot, origin, gap))

            scale = 1 / call("sqrt", own.sum(start, end, lambda rows: entry(rows) * entry(rows)))
            for slot in loop(start, end, name="slot"):
                vector.put(integers.get(slot, _SOURCE), 0, entry(slot) * scale)
        for slot in loop(filled, stop, name="slot"):
            vector.put(integers.get(slot, _SOURCE), 0, slot.equals(j).to(value.dtype))
        for slot in loop(end, stop, name="slot"):
            sine = numbers.get(slot, _SINE)
            with when(sine.differs(0)):
                places, cosine = (
                    [integers.get(slot, each) for each in (_SOURCE, _PARTNER)],
                    numbers.get(slot, _COSINE),
                )
                first, second = map(vector.get, places)
                vector.put(places[0], 0, cosine * first - sine * second)
                vector.put(places[1], 0, sine * first + cosine * second)


@for_each_item
def multiply_halves(
    batch: Value, column: Value, i: Value, level: Level, merged: Matrices, q: Matrices, u: Matrices, skipped: Value
) -> None:
    """All of a level's products in one launch, while they are small."""
    start, middle, stop = level.bounds_around(i)
    with when(column + skipped < stop - start):
        first, last, total = where(i < middle, start, middle), where(i < middle, middle, stop), Running(q.zero)
        halves, vectors = q.of(batch), u.of(batch)
        for k in loop(first, last, name="k"):
            total.add_product(halves.load(i, k - first), vectors.load(k, column))
        merged.of(batch).store(i, column, total.get())


@for_each_item
def bisect_values(
    batch: Value,
    task: Value,
    width: int,
    values: Matrices,
    diagonal: Matrices,
    couplings: Matrices,
    size: Value,
    skipped: Value,
) -> None:
    """Eigenvalues alone, by Sturm's count of those up to a point. Each task finds `width` neighbours."""
    dtype, ordinals = values.dtype, _ordinals(values.dtype)
    tiny = limits(dtype)[1]

    def number(ordinal: Value) -> Value:
        return where(ordinal < 0, -(-ordinal).view(dtype), ordinal.view(dtype))

    own, joins, bound = (
        diagonal.of(batch),
        couplings.of(batch),
        literal(2.0**60, dtype).view(ordinals).spread(width),
    )
    low, high = Variable(-bound), Variable(bound)
    for _ in loop(0, 8 * dtype.size, unroll=1):
        halfway = call("hadd", low.get(), high.get())
        point, pivot, count = (
            number(halfway),
            Variable(literal(1, dtype, width)),
            Variable(literal(0, int32, width)),
        )
        for i in loop(0, size, unroll=1):
            coupling = joins.get(i)
            exact = (own.get(i) - point) - coupling * coupling / pivot.get()
            pivot.set(where(absolute(exact) < tiny, -tiny, exact))
            count.set(count.get() + (exact < tiny).to(int32))
        is_beyond = count.get() > skipped + task * width + lane_numbers(width)
        high.set(where(is_beyond, halfway, high.get()))
        low.set(where(is_beyond, low.get(), halfway))
    found = number(high.get())
    rows = Rows(task * width, width, size - skipped - task * width)
    values.of(batch).put(rows, 0, where(absolute(found) <= tiny, 0, found))

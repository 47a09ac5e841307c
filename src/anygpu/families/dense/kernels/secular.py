"""The eigenvalues and eigenvectors of a real symmetric tridiagonal matrix whose norm is near one.

Cuppen's divide and conquer tears the matrix into single elements, and merges neighbours level by level. A merge is a
diagonal matrix plus rho · z · zᵀ. Its eigenvalues are the roots of the secular function, and its eigenvectors come
from the z for which those roots are exact, as Gu and Eisenstat showed: that keeps them orthogonal.

A block-diagonal matrix is stored with each block's columns counted from zero.

A team's barriers lie under no condition, where PoCL miscompiles them. What has no work gets empty loops instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running, absolute, limits, ordinals_of
from anygpu.families.dense.kernels.matrices import Matrices, Rows
from anygpu.families.dense.kernels.team import Team
from anygpu.families.items import bisect
from anygpu.lang.control import Variable, loop, otherwise, when
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.jumps import escapable, forever
from anygpu.lang.values import Value, as_value, call, literal, minimum, where

# The columns of a level's numbers. Slots are sorted poles, and after them the deflated eigenvalues.
_POLE, _WEIGHT, _COSINE, _SINE, _RHO, _ORIGIN, _GAP, _EXACT_WEIGHT, _VALUE, NUMBERS = range(10)
# The columns of its integers: the eigenvector behind a slot, the one that it was rotated with, and a merge's poles.
_SOURCE, _PARTNER, _POLES, _SORTED_SOURCE, INTEGERS = range(5)
# Until the roots are sought, two of their columns hold all the poles and weights in order.
_SORTED_POLE, _SORTED_WEIGHT = _ORIGIN, _GAP
#: A merge with a smaller norm is treated as having this one, so that no distance to a pole underflows.
_SMALLEST_NORM = 2.0**-30
#: After this many steps towards a root, every other one bisects.
_FREE_STEPS = 8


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
    return team.fold(result.get(), combine)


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
        """Where a merge starts, where its second half does, and where it stops."""
        halves = (2 * merge.to(int64) + half for half in range(3))
        return [((half * self.size.to(int64)) >> (self.depth + 1).to(int64)).to(int32) for half in halves]

    def bounds_around(self, slot: Value) -> list[Value]:
        return self.bounds((((slot + 1).to(int64) << self.depth.to(int64)) - 1) // self.size.to(int64))

    def sum(self, start: Value, stop: Value, term: Callable[[Rows], Value]) -> Value:
        return _fold(self.team, start, stop, literal(0, self.numbers.dtype), operator.add, term)

    def distance(self, slot: Rows | Value, origin: Value, gap: Value) -> Value:
        """A pole less the point `origin + gap`, without cancellation."""
        return (self.numbers.get(slot, _POLE) - origin) - gap


def tear(
    batch: Value, i: Value, values: Matrices, q: Matrices, diagonal: Matrices, couplings: Matrices, size: Value
) -> None:
    joins = couplings.of(batch)
    after = where(i + 1 < size, absolute(joins.get(minimum(i + 1, size - 1))), 0)
    values.of(batch).put(i, 0, diagonal.of(batch).get(i) - absolute(joins.get(i)) - after)
    q.of(batch).put(i, 0, 1.0)


class Halves(NamedTuple):
    """What a level merges: each half's sorted eigenvalues and its eigenvectors."""

    values: Matrices
    vectors: Matrices
    couplings: Matrices

    def coupling(self, batch: Value, start: Value, middle: Value, stop: Value) -> Value:
        return where((start < middle) & (middle < stop), self.couplings.of(batch).get(minimum(middle, stop - 1)), 0)


def _place_pole(batch: Value, slot: Value, source: Value, level: Level, halves: Halves, bounds: list[Value]) -> None:
    own, (start, middle, _) = level.of(batch), bounds
    is_left = source < middle
    edge = halves.vectors.of(batch).get(middle - is_left.to(int32), source - where(is_left, start, middle))
    keeps_sign = is_left | (halves.coupling(batch, *bounds) >= 0)
    own.numbers.put(slot, _SORTED_POLE, halves.values.of(batch).get(source))
    own.numbers.put(slot, _SORTED_WEIGHT, where(keeps_sign, edge, -edge) * 0.5**0.5)
    own.integers.put(slot, _SORTED_SOURCE, source)


def sort_poles(batch: Value, source: Value, level: Level, halves: Halves) -> None:
    """Puts an eigenvalue of one half, with its weight, in its place among those of both."""
    old, bounds = halves.values.of(batch), level.bounds_around(source)
    (start, middle, stop), pole = bounds, old.get(source)
    is_left = source < middle

    def precedes(other: Value) -> Value:
        return (old.get(other) < pole) | (old.get(other).equals(pole) & ~is_left)

    slot = source - middle + bisect(where(is_left, middle, start), where(is_left, stop, middle), precedes)
    _place_pole(batch, slot, source, level, halves, bounds)


def _sort_alone(batch: Value, level: Level, halves: Halves, bounds: list[Value]) -> None:
    """What `sort_poles` does for a whole merge, in one pass."""
    old, (start, middle, stop) = halves.values.of(batch), bounds
    left = Variable(start, "left")
    for slot in loop(start, stop, name="slot"):
        right = middle + slot - left.get()
        is_smaller = old.get(left.get()) <= old.get(minimum(right, stop - 1))
        is_left = (left.get() < middle) & ((right >= stop) | is_smaller)
        _place_pole(batch, slot, where(is_left, left.get(), right), level, halves, bounds)
        left.set(left.get() + is_left.to(int32))


def deflate(batch: Value, merge: Value, level: Level, halves: Halves, is_sorted: bool) -> None:
    """Sets aside the poles with no weight, and one of any two that nearly agree."""
    own, bounds = level.of(batch), level.bounds(merge)
    numbers, integers, (start, _, stop) = own.numbers, own.integers, bounds
    if not is_sorted:
        _sort_alone(batch, level, halves, bounds)
    rho = 2 * absolute(halves.coupling(batch, *bounds))
    norm = call("fmax", rho, _SMALLEST_NORM)
    for end in (start, stop - 1):
        norm = call("fmax", norm, absolute(numbers.get(end, _SORTED_POLE)))
    tolerance, free, aside = 2 * limits(rho.dtype)[0] * norm, Variable(start), Variable(stop)
    # The last pole that was kept, its weight and its source. A GPU would wait long to read them back.
    last = Variable(rho), Variable(rho), Variable(start)

    def set_aside(value: Value, source: Value, partner: Value, cosine: Value | float, sine: Value | float) -> None:
        aside.set(aside.get() - 1)
        for column, number in ((_POLE, value), (_COSINE, cosine), (_SINE, sine)):
            numbers.put(aside.get(), column, number)
        integers.put(aside.get(), _SOURCE, source)
        integers.put(aside.get(), _PARTNER, partner)

    def keep(pole: Value, weight: Value, source: Value) -> None:
        numbers.put(free.get() - 1, _POLE, pole)
        numbers.put(free.get() - 1, _WEIGHT, weight)
        integers.put(free.get() - 1, _SOURCE, source)
        for variable, number in zip(last, (pole, weight, source), strict=True):
            variable.set(number)

    for slot in loop(start, stop, name="slot"):
        pole, weight = (numbers.get(slot, each) for each in (_SORTED_POLE, _SORTED_WEIGHT))
        source, (last_pole, last_weight, last_source) = integers.get(slot, _SORTED_SOURCE), map(Variable.get, last)
        with when(rho * absolute(weight) <= tolerance):
            set_aside(pole, source, source, 1.0, 0.0)
        with otherwise():
            square, apart = weight * weight + last_weight * last_weight, pole - last_pole
            with when((free.get() > start) & (absolute(apart * weight * last_weight) <= tolerance * square)):
                length = call("sqrt", square)
                cosine, sine = weight / length, -last_weight / length
                shift = apart * sine * sine
                set_aside(last_pole + shift, last_source, source, cosine, sine)
                keep(pole - shift, length, source)
            with otherwise():
                free.set(free.get() + 1)
                keep(pole, weight, source)
    numbers.put(start, _RHO, rho)
    integers.put(start, _POLES, free.get())


def _better_distance(value: Value, near: Value, far: Value, distance: Value, width: Value) -> Value:
    """The root of c - near / x + far / (width - x), which has this `value` at `distance`."""
    near, far, fraction = near / width, far / width, distance / width
    constant = value + near / fraction - far / (1 - fraction)
    linear = constant + near + far
    root = call("sqrt", absolute(linear * linear - 4 * constant * near))
    return width * where(linear > 0, 2 * near / (linear + root), (linear - root) / (2 * constant))


def _find_root(level: Level, j: Value, start: Value, end: Value) -> tuple[Value, Value]:
    """The nearer pole, and the way from there to the root.

    Each step fits one pole on either side, as in Li's middle way. Bisecting the distance's bits makes the end certain.
    """
    numbers, dtype = level.numbers, level.numbers.dtype
    rho, pole, following = (
        numbers.get(start, _RHO),
        numbers.get(j, _POLE),
        numbers.get(where(j + 1 < end, j + 1, j), _POLE),
    )
    width, epsilon = where(j + 1 < end, following - pole, 4 * rho), limits(dtype)[0]
    is_high, distance = Variable(False, "is_high"), Variable(width * 0.5, "distance")
    low, high = Variable(literal(0, dtype), "low"), Variable(distance.get(), "high")

    def side(first: Value, stop: Value, origin: Value, gap: Value, reach: Value) -> list[Running]:
        """Those poles' sum, and the weight that one pole, `reach` away, would need for the same slope."""
        sums = level.team.sums(numbers.zero, 2)
        for rows in level.team.share(first, stop):
            weight = Element(numbers.get(rows, _WEIGHT))
            ratio = Element(rows.masked(weight.real / level.distance(rows, origin, gap)))
            sums[0].add_product(weight, ratio)
            sums[1].add_product(ratio * reach, ratio * reach)
        return sums

    steps = Variable(0, "steps")
    with escapable() as found, forever(unroll=1):
        step, now, was_high = steps.get(), distance.get(), is_high.get()
        origin, gap = where(was_high, following, pole), where(was_high, -now, now)
        sums = side(start, where(j < end, j + 1, start), origin, gap, where(was_high, width - now, now))
        sums += side(j + 1, end, origin, gap, where(was_high, now, width - now))
        below, below_weight, above, above_weight = (rho * total.real for total in level.team.totals(sums))
        value = 1 + below + above
        is_root = absolute(value) <= epsilon * (1 + above - below)
        # The first step is halfway between the poles, and tells which is nearer.
        is_high.set(was_high | (step.equals(0) & (j + 1 < end) & (value < 0) & ~is_root))
        rising = where(is_high.get(), -value, value)
        high.set(where(rising >= 0, now, high.get()))
        low.set(where(rising >= 0, low.get(), now))
        near = where(is_high.get(), above_weight, below_weight)
        far = where(is_high.get(), below_weight, above_weight)
        fitted = _better_distance(rising, near, far, now, width)
        halfway = call("hadd", *(each.get().view(ordinals_of(dtype)) for each in (low, high))).view(dtype)
        is_done = is_root | (absolute(fitted - now) <= epsilon * now) | halfway.equals(low.get())
        trusts = (low.get() < fitted) & (fitted < high.get()) & ((step < _FREE_STEPS) | (step & 1).equals(0))
        distance.set(where(is_done, now, where(trusts, fitted, halfway)))
        steps.set(step + 1)
        with when(is_done | (j >= end) | (steps.get() >= _FREE_STEPS + 16 * dtype.size)):
            found()
    return where(is_high.get(), following, pole), where(is_high.get(), -distance.get(), distance.get())


def find_roots(batch: Value, j: Value, level: Level) -> None:
    own = level.of(batch)
    numbers, start = own.numbers, own.bounds_around(j)[0]
    end = own.integers.get(start, _POLES)
    origin, gap = Variable(numbers.get(j, _POLE)), Variable(numbers.zero.real)
    # A team takes one idle step for a deflated value.
    with when(own.team.size > 1 or j < end):
        for variable, number in zip((origin, gap), _find_root(own, j, start, end), strict=True):
            variable.set(where(j < end, number, variable.get()))
    with own.team.leader():
        for column, number in ((_ORIGIN, origin.get()), (_GAP, gap.get()), (_VALUE, origin.get() + gap.get())):
            numbers.put(j, column, number)


def find_exact_weights(batch: Value, i: Value, level: Level) -> None:
    own = level.of(batch)
    numbers, start = own.numbers, own.bounds_around(i)[0]
    end, rho, pole = own.integers.get(start, _POLES), numbers.get(start, _RHO), numbers.get(i, _POLE)

    def ratio(rows: Rows) -> Value:
        to_root = (numbers.get(rows, _ORIGIN) - pole) + numbers.get(rows, _GAP)
        return to_root / where(rows.numbers.equals(i), rho, numbers.get(rows, _POLE) - pole)

    square = _fold(own.team, start, where(i < end, end, start), literal(1, rho.dtype), operator.mul, ratio)
    with own.team.leader(), when(i < end):
        numbers.put(i, _EXACT_WEIGHT, call("copysign", call("sqrt", absolute(square)), numbers.get(i, _WEIGHT)))


def form_vectors(batch: Value, j: Value, level: Level, values: Matrices, u: Matrices, skipped: Value) -> None:
    """Sort the eigenvalues, and give `u` the merge's eigenvectors in that order, but for the first `skipped`."""
    own = level.of(batch)
    numbers, integers, (start, _, stop) = own.numbers, own.integers, own.bounds_around(j)
    end, value = integers.get(start, _POLES), numbers.get(j, _VALUE)

    def precedes(rows: Rows) -> Value:
        other = numbers.get(rows, _VALUE)
        return ((other < value) | (other.equals(value) & (rows.numbers < j))).to(int32)

    def entry(slot: Rows | Value) -> Value:
        return numbers.get(slot, _EXACT_WEIGHT) * (gap / own.distance(slot, origin, gap))

    team, origin, gap = own.team, numbers.get(j, _ORIGIN), numbers.get(j, _GAP)
    rank = _fold(team, start, stop, as_value(0), operator.add, precedes)
    with team.leader():
        values.of(batch).put(start + rank, 0, value)
    vector, is_wanted = u.of(batch).at(0, rank - skipped), rank >= skipped
    filled, last = where(is_wanted & (j < end), end, start), where(is_wanted, stop, start)
    scale = 1 / call("sqrt", own.sum(start, filled, lambda rows: entry(rows) * entry(rows)))
    for slot in team.each(start, filled):
        vector.put(integers.get(slot, _SOURCE), 0, entry(slot) * scale)
    for slot in team.each(filled, last):
        vector.put(integers.get(slot, _SOURCE), 0, slot.equals(j).to(value.dtype))
    team.sync()
    # Each rotation may take the result of the one before, so one member makes them all.
    for slot in loop(end, where(team.member.equals(0), last, end), name="slot"):
        sine = numbers.get(slot, _SINE)
        with when(sine.differs(0)):
            places = [integers.get(slot, each) for each in (_SOURCE, _PARTNER)]
            cosine = numbers.get(slot, _COSINE)
            first, second = map(vector.get, places)
            vector.put(places[0], 0, cosine * first - sine * second)
            vector.put(places[1], 0, sine * first + cosine * second)


def multiply_halves(
    batch: Value, column: Value, i: Value, level: Level, merged: Matrices, q: Matrices, u: Matrices, skipped: Value
) -> None:
    """Makes one element of a level's merged eigenvectors, so that one launch serves all its small products."""
    start, middle, stop = level.bounds_around(i)
    with when(column + skipped < stop - start):
        first, last, total = where(i < middle, start, middle), where(i < middle, middle, stop), Running(q.zero)
        halves, vectors = q.of(batch), u.of(batch)
        for k in loop(first, last, name="k"):
            total.add_product(halves.load(i, k - first), vectors.load(k, column))
        merged.of(batch).store(i, column, total.get())

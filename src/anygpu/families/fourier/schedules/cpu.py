"""Transforms on a CPU. A work-item brings lines into its private memory, transforms them there, and writes them out.

The lanes of its vectors hold either several lines, or the interleaved parts of one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anygpu.families.fourier.butterflies import Circle, Number, butterfly, powers, real_if, times, untangled
from anygpu.families.fourier.lines import Chirps, Lines, Side
from anygpu.families.fourier.schedules.cpu_stages import Stages, Work
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.control import Variable, group_id, loop, when
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, lane_numbers, literal, minimum, vector

#: How many elements ahead lines that run across memory are asked for.
_PREFETCH_ELEMENTS = 6
_CACHE_LINE_BYTES = 64


class CpuTransform(NamedTuple):
    stages: Stages
    #: Of a line's length, and of twice that.
    circles: tuple[Circle, Circle]
    #: A bundle is so many neighbours in the last digit of the lines' numbers, which `Lines.numbers` counts in bundles.
    bundle: Value
    last_extent: Value
    #: The bundles of one work-item.
    share: Value

    def bundles(self, lines: Lines) -> Iterator[list[Value]]:
        """A loop over this work-item's bundles, giving the digits of each one's first line."""
        start = group_id().to(self.share.dtype) * self.share
        for number in loop(start, minimum(start + self.share, lines.numbers.size), name="number", unroll=1):
            *digits, last = lines.numbers.digits(number)
            yield [*digits, last * self.bundle]


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square of vectors. Each round swaps corners of 2 x 2 blocks, a single instruction for each."""
    rows, size = list(rows), len(rows)
    for block in (1 << bit for bit in reversed(range(size.bit_length() - 1))):
        left = [lane + size - block if lane & block else lane for lane in range(size)]
        for upper in (row for row in range(size) if not row & block):
            both = vector([rows[upper], rows[upper + block]])
            rows[upper], rows[upper + block] = both[left], both[[lane + block for lane in left]]
    return rows


class _Bundle(NamedTuple):
    """A few vectors of lines. Where lines run across memory, they then use whole stretches of it."""

    lines: Lines
    digits: Sequence[Value]
    line_count: Value
    work: Work
    length: Value

    def vectors(self) -> Iterator[tuple[Work, list[Value], Value]]:
        """A loop over the vectors, giving each one's memory, its first line's digits, and its lanes with a line."""
        lanes = self.work.lanes
        for first in loop(0, self.line_count, lanes, name="first", unroll=1):
            work = self.work.after(first.to(int32) // lanes * (self.length + 1))
            yield work, [*self.digits[:-1], self.digits[-1] + first], minimum(self.line_count - first, lanes)

    def _offsets(self, side: Side, live: Value) -> Value:
        return minimum(lane_numbers(self.work.lanes, live.dtype), live - 1) * side.line_steps[-1]

    def _squares(self, side: Side, count: Value) -> Iterator[tuple[Work, list[Value], list[Pointer], Value]]:
        """A loop over the square blocks in which lines along memory are transposed. The last overlaps another."""
        half = self.work.lanes // 2
        for work, digits, live in self.vectors():
            first, offsets = side.line(digits), self._offsets(side, live)
            rows = [first + offsets[lane] for lane in range(self.work.lanes)]
            for start in loop(0, count, half, name="start", unroll=1):
                yield work, digits, rows, minimum(start, count - half)

    def _across(self, side: Side, count: Value) -> Iterator[tuple[Work, list[Value], Value, Value, Pointer]]:
        for j in loop(0, count, name="j", unroll=1):
            for work, digits, live in self.vectors():
                at = side.line(digits) + j.to(live.dtype) * side.step
                at.prefetch(side.step * _PREFETCH_ELEMENTS + (2 * work.lanes - 1))
                yield work, digits, live, j, at

    def read(self, count: Value) -> None:
        side, lanes, started = self.lines.source, self.work.lanes, self.lines.started
        if side.is_contiguous:
            for work, _, rows, start in self._squares(side, count):
                parts = _transposed([row.load(2 * start, lanes) for row in rows])
                for j in range(lanes // 2):
                    work[start + j] = started(Complex(*parts[2 * j : 2 * j + 2]))
            return
        for work, _, live, place, at in self._across(side, count):
            if isinstance(apart := side.line_steps[-1], int):
                parts = [at.load_every(apart, part, lanes) for part in (0, side.gap)]
            else:
                parts = [at.gather(self._offsets(side, live) + part) for part in (0, side.gap)]
            work[place] = started(Complex(*parts))

    def write(self, count: Value, places: Pointer) -> None:
        side, lanes = self.lines.target, self.work.lanes

        def result(work: Work, digits: Sequence[Value], k: Value) -> Number:
            in_each_lane = [*digits[:-1], digits[-1] + lane_numbers(lanes, digits[-1].dtype)]
            return self.lines.finished(work[places[k]], k, in_each_lane)

        if side.is_contiguous:
            for work, digits, rows, start in self._squares(side, count):
                parts = _transposed([part for k in range(lanes // 2) for part in result(work, digits, start + k)])
                # Backwards, so that the last line's own lane overwrites what the idle ones put there.
                for lane in reversed(range(lanes)):
                    rows[lane].store(2 * start, parts[lane])
            return
        for work, digits, live, k, at in self._across(side, count):
            z = result(work, digits, k)
            if (side.line_steps[-1], side.gap) == (2, 1):
                at.store_pairs(0, *z, count=live)
            else:
                for part, value in zip((0, side.gap), z, strict=True):
                    at.store_every(side.line_steps[-1], as_value(part, live.dtype), value, live)


def _fetcher(lines: Lines, digits: Sequence[Value], count: int) -> Callable[[int], None]:
    """A function that prefetches these lines' targets and the next ones' sources, for the butterflies to overlap."""
    following = [*digits[:-1], digits[-1] + count]
    starts = [side.line(at) for side, at in ((lines.source, following), (lines.target, digits)) if side.is_contiguous]
    fetched = Variable(literal(0, int64), "fetched")

    def fetch(radix: int) -> None:
        # A vector of elements is a cache line, and each meets about three butterflies.
        for _ in range(-(-radix // 3)):
            for start in starts:
                start.prefetch(fetched.get())
            fetched.set(fetched.get() + _CACHE_LINE_BYTES // lines.sign.dtype.size)

    return fetch


def _untangle(work: Work, roots: Work, length: Value, places: Pointer | None) -> None:
    for k in loop(0, (length >> 1) + 1, name="k", unroll=1):
        own, mirror = (k, length - k) if places is None else (places[k], places[length - k])
        work[own], work[mirror] = untangled(work[own], work[mirror], roots[k])


def fourier_in_bundles(lines: Lines, schedule: CpuTransform) -> None:
    stages, length, dtype = schedule.stages, schedule.stages.length, lines.sign.dtype
    room = Work.of(dtype, stages.room + 1, stages.lanes, "work")
    roots, places = stages.roots(stages.circle, length), stages.places()
    half_roots = roots if lines.kind == "complex" else stages.roots(schedule.circles[1], (length >> 1) + 1)
    for digits in schedule.bundles(lines):
        bundle = _Bundle(lines, digits, minimum(schedule.last_extent - digits[-1], schedule.bundle), room, length)
        bundle.read(length + int(lines.kind == "to real"))
        for work, own_digits, _ in bundle.vectors():
            if lines.kind == "to real":
                for end in (as_value(0), length):
                    work[end] = Complex(work[end].real, literal(0, dtype))
                _untangle(work, half_roots, length, None)
            stages.transform(work, roots, _fetcher(lines, own_digits, stages.lanes))
            if lines.kind == "from real":
                work[length] = work[0]
                _untangle(work, half_roots, length, places)
        bundle.write(length + int(lines.kind == "from real"), places)


def chirps_in_bundles(lines: Lines, schedule: CpuTransform, chirps: Chirps) -> None:
    """Transforms lines by Bluestein's method. The stages are the convolution's, which takes half the room at most."""
    stages, length, zero = schedule.stages, schedule.stages.length, literal(0, lines.sign.dtype)
    room = Work.of(zero.dtype, stages.room + 1, stages.lanes, "work")
    roots, places, spare = stages.roots(stages.circle, length), stages.places(), room.after(stages.room + 1 - length)
    for digits in schedule.bundles(lines):
        bundle = _Bundle(lines, digits, minimum(schedule.last_extent - digits[-1], schedule.bundle), room, length)
        bundle.read(chirps.length)
        for work, own_digits, _ in bundle.vectors():
            for j in loop(0, chirps.length, name="j", unroll=1):
                work[j] = chirps.chirped(work[j], j)
            for j in loop(chirps.length, length, name="j", unroll=1):
                work[j] = Complex(zero, zero)
            fetch = _fetcher(lines, own_digits, stages.lanes)
            # A loop, so that the stages are compiled once.
            for turn in loop(0, 2, name="turn", unroll=1):
                stages.transform(Work(work.cells.unless(turn > 0, spare.cells), stages.lanes), roots, fetch)
                with when(turn.equals(0)):
                    for k in loop(0, length, name="k", unroll=1):
                        spare[k] = chirps.filtered(work[places[k]], k)
            for k in loop(0, chirps.length, name="k", unroll=1):
                work[places[k]] = chirps.chirped(spare[places[k]].conjugate(), k)
        bundle.write(chirps.length, places)


def _neighbours(line: Pointer, start: Int, lanes: int) -> Number:
    if lanes == 1:
        return Complex(line[2 * start], line[2 * start + 1])
    both = vector([(line + 2 * start).load(half * lanes, lanes) for half in range(2)])
    return Complex(both[::2], both[1::2])


def _backwards(z: Number) -> Number:
    return z.map(lambda part: part[::-1])


def _half_roots(schedule: CpuTransform) -> Callable[[Value], Number]:
    """For the elements of each vector, their roots of twice the line's order."""
    stages, circle = schedule.stages, schedule.circles[1]
    table = stages.roots(circle, stages.length, stages.lanes)
    within = circle.root(lane_numbers(stages.lanes))
    return lambda j: times(table[j], within)


def _untangle_in_place(lines: Lines, line: Pointer, stages: Stages, half_roots: Callable[[Value], Number]) -> None:
    lanes, length = stages.lanes, stages.length * stages.lanes
    line.store_pairs(2 * length, *_neighbours(line, 0, 1))
    for j in loop(0, stages.length >> 1, name="j", unroll=1):
        start, mirrored = j * lanes, length + 1 - (j + 1) * lanes
        pair = _neighbours(line, start, lanes), _backwards(_neighbours(line, mirrored, lanes))
        own, mirror = untangled(*pair, half_roots(j))
        for at, z in ((start, own), (mirrored, _backwards(mirror))):
            (line + 2 * at).store_pairs(0, *lines.scaled(z))
    line.store_pairs(length, *lines.scaled(_neighbours(line, length >> 1, 1).conjugate() * 2))


def fourier_in_parts(lines: Lines, schedule: CpuTransform) -> None:
    """Transforms contiguous lines, a multiple of two vectors long: a part in each lane, joined by a last stage."""
    stages, circle = schedule.stages, schedule.circles[0]
    lanes, part_length, length = stages.lanes, stages.length, stages.length * stages.lanes
    work = Work.of(lines.sign.dtype, stages.room, lanes, "work")
    roots, places = stages.roots(stages.circle, part_length), stages.places()

    def blocks() -> Iterator[tuple[Value, Value]]:
        for block in loop(0, part_length, lanes, name="block", unroll=1):
            yield block, minimum(block, part_length - lanes)

    half_roots = _half_roots(schedule)
    twiddles = Work.of(lines.sign.dtype, stages.room, lanes, "twiddles")
    for block, start in blocks():
        for part, root in enumerate(powers(circle, start + lane_numbers(lanes), lanes)):
            twiddles[block + part] = root
    for digits in schedule.bundles(lines):
        source, target = lines.source.line(digits), lines.target.line(digits)
        for j in loop(0, part_length, name="j", unroll=1):
            z, k = lines.started(_neighbours(source, j * lanes, lanes)), j * lanes + lane_numbers(lanes)
            if lines.kind == "to real":
                mirror = lines.started(_backwards(_neighbours(source, length + 1 - (j + 1) * lanes, lanes)))
                z, _ = untangled(real_if(k.equals(0), z), real_if(k.equals(0), mirror), half_roots(j))
            work[j] = z
        stages.transform(work, roots, _fetcher(lines, digits, 1))
        for block, start in blocks():
            reals, imags = map(_transposed, zip(*(work[places[start + k]] for k in range(lanes)), strict=True))
            first, *others = map(Complex, reals, imags)
            joined = butterfly([first, *(times(z, twiddles[block + part]) for part, z in enumerate(others))])
            for part, z in enumerate(joined):
                place = 2 * (start + part * part_length)
                target.store_pairs(place, *(z if lines.kind == "from real" else lines.scaled(z)))
        if lines.kind == "from real":
            _untangle_in_place(lines, target, stages, half_roots)

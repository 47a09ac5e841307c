"""Transforms on a CPU. Each lane of a vector has a line of its own, so butterflies need no shuffles.

A work-item brings a few lines into its private memory, transforms them there in place, and writes them out. The
length is a parameter: a program serves every length that its radices can make.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygpu.kernels.fourier.butterflies import Circle, Number, butterfly, times, untangled
from anygpu.kernels.fourier.lines import Lines, Side
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.control import Variable, group_id, loop, otherwise, when
from anygpu.lang.dtypes import DType, int32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Int, Value, as_value, lane_numbers, literal, minimum, vector

#: How many elements ahead a line that runs across memory is asked for.
_PREFETCH_ELEMENTS = 16


class Schedule(NamedTuple):
    lanes: int
    #: The longest line that the program has room for.
    room: int
    length: Value
    #: Each radix, and how many stages have it.
    stages: tuple[tuple[int, Value], ...]
    #: Of the line's length, and of twice that.
    circles: tuple[Circle, Circle]
    #: Lanes run along the last digit of the lines' numbers. `Lines.numbers` counts it in vectors, and this in lines.
    last_extent: Value
    #: The vectors of one work-item.
    share: Value


class _Work(NamedTuple):
    """A vector of lines, or with one lane a table."""

    cells: Pointer
    lanes: int

    @classmethod
    def of(cls, dtype: DType, length: int, lanes: int, name: str) -> _Work:
        return cls(array("private", dtype, 2 * lanes * length, name), lanes)

    def __getitem__(self, index: Int) -> Number:
        return Complex(0, 1).map(
            lambda part: self.cells.load((2 * index + part) * self.lanes, self.lanes, aligned=True)
        )

    def __setitem__(self, index: Int, z: Number) -> None:
        for part, value in enumerate(z):
            self.cells.store((2 * index + part) * self.lanes, value.spread(self.lanes), aligned=True)


def _transposed(rows: Sequence[Value]) -> list[Value]:
    """In rounds that each swap the corners of 2 x 2 blocks, which vector units do in single instructions."""
    rows, size = list(rows), len(rows)
    for block in (1 << bit for bit in reversed(range(size.bit_length() - 1))):
        left = [lane + size - block if lane & block else lane for lane in range(size)]
        for upper in (row for row in range(size) if not row & block):
            both = vector([rows[upper], rows[upper + block]])
            rows[upper], rows[upper + block] = both[left], both[[lane + block for lane in left]]
    return rows


def _roots(circle: Circle, count: Value, schedule: Schedule) -> _Work:
    table = _Work.of(circle.dtype, schedule.room + schedule.lanes, 1, "roots")
    for start in loop(0, count, schedule.lanes):
        table.cells.store_pairs(2 * start, *circle.root(start + lane_numbers(schedule.lanes)))
    return table


def _stages(schedule: Schedule) -> Iterator[tuple[int, Value, Value]]:
    """Each stage's radix, into how many blocks the earlier ones have cut the line, and a butterfly's spacing."""
    blocks = Variable(1, "blocks")
    for radix, count in schedule.stages:
        for _ in loop(0, count, name="stage", unroll=1):
            yield radix, blocks.get(), schedule.length // (blocks.get() * radix)
            blocks.set(blocks.get() * radix)


def _places(schedule: Schedule) -> Pointer:
    """Where the stages leave each result: its digits are reversed."""
    places = array("private", int32, schedule.room + 1 + schedule.lanes, "places")
    places[0] = 0
    for radix, blocks, spacing in _stages(schedule):
        for digit in loop(1, radix, unroll=1):
            for k in loop(0, blocks, schedule.lanes, unroll=1):
                places.store(digit * blocks + k, places.load(k, schedule.lanes) + digit * spacing)
    places[schedule.length] = schedule.length
    return places


def _transform(work: _Work, roots: _Work, schedule: Schedule) -> None:
    def stage(radix: int, blocks: Value, spacing: Int) -> None:
        for start in loop(0, schedule.length, spacing * radix, name="start", unroll=1):
            for j in loop(0, spacing, name="j", unroll=1):
                places = [start + j + digit * spacing for digit in range(radix)]
                for digit, z in enumerate(butterfly([work[place] for place in places])):
                    is_plain = digit == 0 or isinstance(spacing, int)
                    work[places[digit]] = z if is_plain else times(z, roots[j * blocks * digit])

    for radix, blocks, spacing in _stages(schedule):
        if radix != schedule.stages[-1][0]:
            stage(radix, blocks, spacing)
            continue
        with when(spacing > 1):
            stage(radix, blocks, spacing)
        with otherwise():
            stage(radix, blocks, 1)


def _untangle(work: _Work, roots: _Work, length: Value, places: Pointer | None) -> None:
    for k in loop(0, (length >> 1) + 1, name="k", unroll=1):
        own, mirror = (k, length - k) if places is None else (places[k], places[length - k])
        work[own], work[mirror] = untangled(work[own], work[mirror], roots[k])


class _Vector(NamedTuple):
    """The lines of one vector, in memory. Lanes from `live` on have none."""

    side: Side
    first: Pointer
    lanes: int
    live: Value

    def _blocks(self, count: Value) -> Iterator[Value]:
        """The starts of square blocks. The last overlaps its neighbour."""
        for start in loop(0, count, self.lanes // 2, name="start", unroll=1):
            yield minimum(start, count - self.lanes // 2)

    def _offset(self, element: Value) -> Value:
        return element.to(self.live.dtype) * self.side.step

    def _line_offsets(self) -> Value:
        return minimum(lane_numbers(self.lanes, self.live.dtype), self.live - 1) * self.side.line_steps[-1]

    def read(self, count: Value) -> Iterator[tuple[Value, Number]]:
        side, first, lanes, offsets = self.side, self.first, self.lanes, self._line_offsets()
        if side.is_contiguous:
            lines = [first + offsets[lane] for lane in range(lanes)]
            for start in self._blocks(count):
                parts = _transposed([line.load(2 * start, lanes) for line in lines])
                yield from ((start + j, Complex(*parts[2 * j : 2 * j + 2])) for j in range(lanes // 2))
            return
        for j in loop(0, count, name="j", unroll=1):
            at = self._offset(j)
            first.prefetch(self._offset(j + _PREFETCH_ELEMENTS) + (2 * lanes - 1))
            first.prefetch(self._offset(j + _PREFETCH_ELEMENTS))
            if isinstance(apart := side.line_steps[-1], int) and apart:
                yield j, Complex(at, at + side.gap).map(lambda part, apart=apart: first.load_every(apart, part, lanes))
            else:
                yield j, Complex(at, at + side.gap).map(lambda part: first.gather(part + offsets))

    def write(self, count: Value, lines: Lines, work: _Work, places: Pointer, digits: Sequence[Value]) -> None:
        side, first, lanes, offsets = self.side, self.first, self.lanes, self._line_offsets()

        def result(k: Value) -> Number:
            return lines.finished(work[places[k]], k, digits)

        if side.is_contiguous:
            rows = [first + offsets[lane] for lane in range(lanes)]
            for start in self._blocks(count):
                parts = _transposed([part for k in range(lanes // 2) for part in result(start + k)])
                # Backwards, so that the last line's own lane overwrites what the idle ones put there.
                for lane in reversed(range(lanes)):
                    rows[lane].store(2 * start, parts[lane])
            return
        for k in loop(0, count, name="k", unroll=1):
            at, z = self._offset(k), result(k)
            first.prefetch(self._offset(k + _PREFETCH_ELEMENTS) + (2 * lanes - 1))
            first.prefetch(self._offset(k + _PREFETCH_ELEMENTS))
            if (side.line_steps[-1], side.gap) == (2, 1):
                first.store_pairs(at, *z, count=self.live)
            else:
                for part, value in zip((at, at + side.gap), z, strict=True):
                    first.store_every(side.line_steps[-1], part, value, self.live)


def fourier_on_vectors(lines: Lines, schedule: Schedule) -> None:
    lanes, length, dtype = schedule.lanes, schedule.length, lines.sign.dtype
    work = _Work.of(dtype, schedule.room + 1, lanes, "work")
    roots, places = _roots(schedule.circles[0], length, schedule), _places(schedule)
    half_roots = roots if lines.kind == "complex" else _roots(schedule.circles[1], (length >> 1) + 1, schedule)
    start = group_id().to(schedule.share.dtype) * schedule.share
    for number in loop(start, minimum(start + schedule.share, lines.numbers.size), name="number", unroll=1):
        *digits, last = lines.numbers.digits(number)
        last *= lanes
        live = minimum(schedule.last_extent - last, lanes)
        source, target = (_Vector(side, side.line([*digits, last]), lanes, live) for side in lines[1:3])
        for j, z in source.read(length + int(lines.kind == "to real")):
            work[j] = lines.started(z)
        if lines.kind == "to real":
            for end in (as_value(0), length):
                work[end] = Complex(work[end].real, literal(0, dtype))
            _untangle(work, half_roots, length, None)
        _transform(work, roots, schedule)
        if lines.kind == "from real":
            work[length] = work[0]
            _untangle(work, half_roots, length, places)
        digits.append(last + lane_numbers(lanes, last.dtype))
        target.write(length + int(lines.kind == "from real"), lines, work, places, digits)

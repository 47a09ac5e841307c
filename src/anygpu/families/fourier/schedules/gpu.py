"""Transforms on a GPU, in Stockham's order. A line is read once and written once.

A team of work-items holds a line in its registers. Each stage is butterflies there, and between stages the elements
change hands through local memory. The length is part of the program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.families.fourier.butterflies import (
    Circle,
    Number,
    butterfly,
    powers,
    real_if,
    select,
    times,
    turned,
    untangled,
)
from anygpu.families.fourier.lines import Chirps, Lines, Side
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.control import barrier, group_id, thread_id, when
from anygpu.lang.dtypes import DType, int32, uint32
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.values import Value, as_value, literal, minimum, vector, where


class GpuTransform(NamedTuple):
    radices: tuple[int, ...]
    team_size: int
    #: The lines of one workgroup.
    teams: int
    #: Whether real and imaginary parts change hands one after the other, in half the local memory.
    takes_turns: bool

    @property
    def length(self) -> int:
        return math.prod(self.radices)

    def padded(self, index: Value | int) -> Value | int:
        """An element's place in local memory. The first stage's stride is made odd, so that it meets every bank."""
        return index if self.radices[0] % 2 else index + index // self.radices[0]

    @property
    def pitch(self) -> int:
        """The elements of local memory for one line: odd too, for teams that work side by side."""
        padded = self.padded(self.length)
        assert isinstance(padded, int)
        return padded | 1


class _Member(NamedTuple):
    """A work-item's place in a stage. Neighbours follow whichever of elements and lines are neighbours in memory."""

    team: Value
    lane: Value
    digits: list[Value]
    has_line: Value

    @classmethod
    def of(cls, side: Side, lines: Lines, schedule: GpuTransform) -> _Member:
        thread, size, teams = thread_id().to(uint32), schedule.team_size, schedule.teams
        if teams == 1:
            team, lane = literal(0, uint32), thread
        else:
            team, lane = (thread // size, thread % size) if side.is_contiguous else (thread % teams, thread // teams)
        count = lines.numbers.size
        number = group_id().to(count.dtype) * teams + team.to(count.dtype)
        # Teams beyond the last line repeat it, since they have to reach the barriers.
        return cls(team, lane, lines.numbers.digits(minimum(number, count - 1)), number < count)

    def butterflies(self, count: int, team_size: int) -> list[tuple[Value, Value]]:
        """The numbers of its butterflies, each with whether it exists."""
        numbers = [(self.lane + start, start + team_size <= count) for start in range(0, count, team_size)]
        return [(b, as_value(True)) if is_sure else (minimum(b, count - 1), b < count) for b, is_sure in numbers]


class _Held(NamedTuple):
    """The results of one butterfly, and their places in local memory."""

    exists: Value
    places: Sequence[Value]
    values: Sequence[Number]


def _exchanged(held: Sequence[_Held], wanted: Sequence[Sequence[Value]], schedule: GpuTransform) -> list[list[Number]]:
    """Passes `held` through local memory, and reads the `wanted` places. Two exchanges need a barrier between."""
    width, found = 1 if schedule.takes_turns else 2, []
    cells = scratch("cells", held[0].values[0].real.dtype, schedule.teams * schedule.pitch * width)
    for first in range(0, 2, width):
        if first:
            barrier()
        for exists, places, values in held:
            with when(exists):
                for place, z in zip(places, values, strict=True):
                    cells.store(place.to(int32) * width, vector([*z][first : first + width]), aligned=True)
        barrier()
        found.append([[cells.load(place.to(int32) * width, width, aligned=True) for place in each] for each in wanted])
    return [
        [Complex(real[0], imag[width - 1]) for real, imag in zip(reals, imags, strict=True)]
        for reals, imags in zip(found[0], found[-1], strict=True)
    ]


def _load(side: Side, line: Pointer, index: Value) -> Number:
    at = index.to(side.origin.dtype) * side.step
    if side.is_paired:
        pair = line.load(at, 2, aligned=True)
        return Complex(pair[0], pair[1])
    return Complex(line[at], line[at + side.gap])


def _store(side: Side, line: Pointer, index: Value, z: Number) -> None:
    at = index.to(side.origin.dtype) * side.step
    if side.is_paired:
        line.store(at, vector([*z]), aligned=True)
    else:
        line[at], line[at + side.gap] = z


def _untangled(own: Sequence[Number], mirrors: Sequence[Number], number: Value, length: int) -> list[Number]:
    """`untangled`, for the evenly spaced elements of the first or the last butterfly."""
    root = Circle.of(2 * length, own[0].real.dtype).root(number.to(int32))
    return [untangled(z, mirrors[j], turned(root, j, 2 * len(own)))[0] for j, z in enumerate(own)]


def _read(lines: Lines, line: Pointer, number: Value, radix: int, length: int) -> list[Number]:
    places = [number + j * (length // radix) for j in range(radix)]
    own = [lines.started(_load(lines.source, line, place)) for place in places]
    if lines.kind != "to real":
        return own
    mirrors = [lines.started(_load(lines.source, line, length - place)) for place in places]
    own[0], mirrors[0] = (real_if(number.equals(0), z) for z in (own[0], mirrors[0]))
    return _untangled(own, mirrors, number, length)


def _write(lines: Lines, member: _Member, held: Sequence[_Held], schedule: GpuTransform, dtype: DType) -> None:
    length, radix = schedule.length, schedule.radices[-1]
    spacing, line = length // radix, lines.target.line(member.digits)
    numbers = [number for number, _ in member.butterflies(spacing, schedule.team_size)]
    mirrors = []
    if lines.kind == "from real":
        places = [[length - number - j * spacing for j in range(radix)] for number in numbers]
        for each, number in zip(places, numbers, strict=True):
            each[0] = where(number.equals(0), 0, each[0])
        barrier()
        start = member.team * schedule.pitch
        mirrors = _exchanged(held, [[start + schedule.padded(place) for place in each] for each in places], schedule)
    for turn, (number, (exists, _, values)) in enumerate(zip(numbers, held, strict=True)):
        with when(exists & member.has_line):
            if mirrors and turn == 0:
                with when(number.equals(0)):
                    last = Complex((values[0].real - values[0].imag) * 2, literal(0, dtype))
                    _store(lines.target, line, as_value(length), lines.finished(last, number, member.digits))
            for j, z in enumerate(_untangled(values, mirrors[turn], number, length) if mirrors else values):
                k = number + j * spacing
                _store(lines.target, line, k, lines.finished(z, k, member.digits))


_Reader = Callable[[list[Value]], list[list[Number]]]


def _stages(
    lines: Lines,
    schedule: GpuTransform,
    member: _Member,
    read: _Reader,
    circle: Callable[[int, DType], Circle] = Circle.of,
) -> tuple[_Member, list[_Held]]:
    """Runs all stages. `read` gives the inputs of the first one's butterflies, from their numbers."""
    length, span, padded = schedule.length, 1, schedule.padded
    held: list[_Held] = []
    for stage, radix in enumerate(schedule.radices):
        if stage == 1:
            member = _Member.of(lines.target, lines, schedule)
        spacing, start = length // radix, member.team * schedule.pitch
        butterflies = member.butterflies(spacing, schedule.team_size)
        if stage == 0:
            inputs = read([number for number, _ in butterflies])
        else:
            if stage > 1:
                barrier()
            # Spacings and spans are multiples of the first radix, so their padding is a constant.
            wanted = [[start + padded(number) + padded(j * spacing) for j in range(radix)] for number, _ in butterflies]
            inputs = _exchanged(held, wanted, schedule)
        held = []
        for (number, exists), x in zip(butterflies, inputs, strict=True):
            k = number % span
            first = start + padded((number - k) * radix + k)
            if stage:
                x[1:] = map(times, x[1:], powers(circle(radix * span, lines.sign.dtype), k.to(int32), radix))
            held.append(_Held(exists, [first + padded(j * span) for j in range(radix)], butterfly(x)))
        span *= radix
    return member, held


def fourier_in_local_memory(lines: Lines, schedule: GpuTransform) -> None:
    reader = _Member.of(lines.source, lines, schedule)

    def read(numbers: list[Value]) -> list[list[Number]]:
        line = lines.source.line(reader.digits)
        return [_read(lines, line, number, schedule.radices[0], schedule.length) for number in numbers]

    _write(lines, *_stages(lines, schedule, reader, read), schedule, lines.sign.dtype)


def chirps_in_local_memory(lines: Lines, schedule: GpuTransform, chirps: Chirps) -> None:
    """Transforms lines by Bluestein's method. The schedule is that of the convolution, which never reaches memory."""
    length, reader, zero = schedule.length, _Member.of(lines.source, lines, schedule), literal(0, lines.sign.dtype)
    count, first_steps = chirps.length.to(uint32), range(0, length, length // schedule.radices[0])

    def chirped(place: Value) -> Number:
        at = minimum(place, count - 1)
        z = chirps.chirped(lines.started(_load(lines.source, lines.source.line(reader.digits), at)), at)
        return select(place < count, z, Complex(zero, zero))

    def read(numbers: list[Value]) -> list[list[Number]]:
        return [
            [chirped(b + step) if 2 * step < length else Complex(zero, zero) for step in first_steps] for b in numbers
        ]

    member, spectrum = _stages(lines, schedule, reader, read)

    def filtered(numbers: list[Value]) -> list[list[Number]]:
        places, start = [[number + step for step in first_steps] for number in numbers], member.team * schedule.pitch
        barrier()
        found = _exchanged(spectrum, [[start + schedule.padded(place) for place in each] for each in places], schedule)
        barrier()
        return [[*map(chirps.filtered, *pair)] for pair in zip(found, places, strict=True)]

    def anew(order: int, dtype: DType) -> Circle:
        """The same circle. A compiler that saw that would keep the first transform's roots, in too many registers."""
        circle = Circle.of(order, dtype)
        return circle._replace(angle=lines.sign * lines.sign * circle.angle)

    member, held = _stages(lines, schedule, member, filtered, anew)
    spacing, line = length // schedule.radices[-1], lines.target.line(member.digits)
    for (number, exists), (_, _, values) in zip(member.butterflies(spacing, schedule.team_size), held, strict=True):
        for step, z in zip(range(0, (length + 1) // 2, spacing), values, strict=False):
            place = number + step
            result = lines.scaled(chirps.chirped(z.conjugate(), minimum(place, count - 1)))
            with when(exists & member.has_line & (place < count)):
                _store(lines.target, line, place, result)

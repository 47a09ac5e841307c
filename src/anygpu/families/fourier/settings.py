"""How a Fourier transform is cut into launches and stages."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.families.fourier.schedules.gpu import GpuTransform
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType

#: A butterfly's code grows with the square of a prime radix. Up to here it is twice as exact as the way by chirps.
PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)
#: Lines that run across memory need this many neighbours in a workgroup to fill whole transfers, and prefer more.
_FEWEST_NEIGHBOURS, _ENOUGH_NEIGHBOURS = 4, 16
_GROUP_SIZE = 256
#: A CPU's lines should stay in its second-level cache.
_CACHE_BYTES = 1 << 19
_SHORTEST_IN_PARTS = 256
_MOST_VECTORS = 8


class Shape(NamedTuple):
    length: int
    lines: int
    #: Whether both the sources and the targets run along memory.
    are_contiguous: bool
    dtype: DType


def _multiplicity(factor: int, number: int) -> int:
    return next(count for count in itertools.count() if number % factor ** (count + 1))


def is_smooth(length: int) -> bool:
    """Whether butterflies alone can transform it."""
    return math.prod(prime ** _multiplicity(prime, length) for prime in PRIMES) == length


def fast_length(least: int) -> int:
    """The first length from `least` on that is mostly twos."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def _divisors(number: int) -> Iterator[int]:
    powers = ([prime**count for count in range(_multiplicity(prime, number) + 1)] for prime in PRIMES)
    return map(math.prod, itertools.product(*powers))


def cpu_lanes(length: int, dtype: DType, capabilities: Capabilities) -> int:
    """The lanes of a CPU's vectors. Two vectors must fit in one value, and a square block of elements in a line."""
    return min(8, capabilities.vector_bytes // dtype.size) if length >= 4 else 2


def cpu_stages(length: int) -> list[tuple[int, int]]:
    """Each radix with its count. The common ones are always there, so that most lengths share a program."""
    eights, rest = divmod(_multiplicity(2, length), 3)
    odd = [(prime, count) for prime in PRIMES[1:] if (count := _multiplicity(prime, length)) or prime <= 5]
    return [*odd, (2, int(rest == 1)), (4, int(rest == 2)), (8, eights)]


def room(dtype: DType, capabilities: Capabilities) -> int:
    """The elements that one workgroup of a GPU, or one lane of a CPU, can hold."""
    if not capabilities.parallel_groups:
        lanes = cpu_lanes(4, dtype, capabilities)
        element_bytes = 2 * dtype.size * lanes
        # The stack also holds each element's twiddles, two roots and place. The tables run a vector past the line.
        on_stack = capabilities.private_bytes // (2 * element_bytes + 4 * dtype.size + 4) - lanes
        return min(_CACHE_BYTES // element_bytes, 1 << on_stack.bit_length() - 1)
    register_bytes = min(capabilities.group_size, 512) * (128 if capabilities.few_registers else 256)
    # Padding takes an eighth of local memory at most.
    return min(register_bytes // 2, capabilities.local_bytes * 7 // 8) // dtype.size


def goes_in_parts(shape: Shape, capabilities: Capabilities) -> bool:
    """Whether a CPU gives its lanes the parts of one line, which then take no more of its caches than that line."""
    lanes = cpu_lanes(shape.length, shape.dtype, capabilities)
    fits = lanes * lanes <= shape.length <= lanes * room(shape.dtype, capabilities) and shape.length % (2 * lanes) == 0
    return shape.are_contiguous and fits and (shape.length >= _SHORTEST_IN_PARTS or shape.lines < lanes)


def cpu_bundle(shape: Shape, capabilities: Capabilities) -> int:
    """How many lines a CPU's work-item takes at once."""
    lanes, fitting = cpu_lanes(shape.length, shape.dtype, capabilities), room(shape.dtype, capabilities) // 2
    return lanes * (1 if shape.are_contiguous else max(1, min(_MOST_VECTORS, fitting // shape.length)))


def first_factor(shape: Shape, capabilities: Capabilities) -> int:
    """The length of the first launch's lines. Where that is not the whole, further launches do the rest."""
    length, lines, is_contiguous, dtype = shape
    whole = part = room(dtype, capabilities)
    if capabilities.parallel_groups:
        whole, part = whole // (1 if is_contiguous else _FEWEST_NEIGHBOURS), whole // (2 * _FEWEST_NEIGHBOURS)
    elif goes_in_parts(shape, capabilities):
        whole = length
    elif lines < 4:
        # As many short lines, they fill the lanes.
        whole = min(whole, 1024)
    if length <= whole:
        return length
    launches = next(count for count in itertools.count(2) if part**count >= length)
    fitting = (divisor for divisor in _divisors(length) if 1 < divisor <= part and divisor < length)
    return min(fitting, key=lambda divisor: abs(math.log(divisor**launches / length)))


def holds_convolution(shape: Shape, capabilities: Capabilities) -> bool:
    """Whether one launch can take lines of this shape through a transform and back."""
    if capabilities.parallel_groups:
        return first_factor(shape, capabilities) == shape.length
    return 2 * shape.length <= room(shape.dtype, capabilities)


@functools.lru_cache(maxsize=4096)
def _radices(length: int, largest: int) -> tuple[int, ...]:
    """Radices whose product is `length`: as few as can be, and then as alike, largest first."""
    if length <= largest or length in PRIMES:
        return (length,)
    firsts = (each for each in _divisors(length) if 1 < each <= largest or each in PRIMES)
    options = (tuple(sorted((first, *_radices(length // first, largest)), reverse=True)) for first in firsts)
    return min(options, key=lambda radices: (len(radices), sum(radices)))


def on_gpu(shape: Shape, capabilities: Capabilities) -> GpuTransform:
    length, _, are_contiguous, dtype = shape
    most = min(capabilities.group_size, 512)
    radices = _radices(length, 32 if length > 4096 and dtype.size == 4 else 16)
    butterflies = length // radices[0]
    neighbours = 1 if are_contiguous else max(1, min(_ENOUGH_NEIGHBOURS, room(dtype, capabilities) // 2 // length))
    if not are_contiguous:
        neighbours = max(_FEWEST_NEIGHBOURS, 1 << neighbours.bit_length() - 1)
    turns = -(-butterflies // (most // neighbours))
    team_size = -(-butterflies // turns)
    schedule = GpuTransform(radices, team_size, neighbours, takes_turns=False)
    line_bytes = 2 * dtype.size * schedule.pitch
    fitting = min(min(_GROUP_SIZE, most) // team_size, min(capabilities.local_bytes, 36 << 10) // line_bytes)
    teams = max(neighbours, fitting // neighbours * neighbours)
    return schedule._replace(teams=teams, takes_turns=teams * line_bytes > capabilities.local_bytes)

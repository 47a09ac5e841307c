"""What one launch transforms. Both schedules take this record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from anygpu.families.fourier.butterflies import Circle, Number, times
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value
from anygpu.lang.view import Axis

#: A real line of 2n counts as n complex elements, and its spectrum has n + 1.
Kind = Literal["complex", "from real", "to real"]


def _offset(digits: Sequence[Value], steps: Sequence[Int]) -> Value:
    first, *rest = (digit * step for digit, step in zip(digits, steps, strict=True))
    return sum(rest, first)


class Side(NamedTuple):
    """Where the lines lie, counted in real numbers."""

    buffer: Pointer
    origin: Value
    #: For each digit of a line's number.
    line_steps: tuple[Int, ...]
    #: From an element to the next, and from its real to its imaginary part.
    step: Int
    gap: Int
    #: Whether the two parts make an aligned vector.
    is_paired: bool

    @property
    def is_contiguous(self) -> bool:
        return (self.step, self.gap) == (2, 1)

    def line(self, digits: Sequence[Value]) -> Pointer:
        return self.buffer + (self.origin + _offset(digits, self.line_steps))


class Twist(NamedTuple):
    """Multiplies result k of line c by root k · c, where the lines are parts of a longer one, for the next launch."""

    circle: Circle
    #: From the digits of a line's number to c.
    line_steps: tuple[int, ...]


class Chirps(NamedTuple):
    """The tables of Bluestein's method, which transforms lines of any `length` by a convolution of twice that or more.

    A line is multiplied by `chirp` before the convolution and after it. `spectrum` is the transform of the filter, over
    its length. Both hold aligned pairs.
    """

    length: Value
    chirp: Pointer
    spectrum: Pointer

    def chirped(self, z: Number, place: Value) -> Number:
        return times(z, _entry(self.chirp, place))

    def filtered(self, z: Number, place: Value) -> Number:
        """The conjugate of the product, so that a second forward transform leads back, to conjugates."""
        return times(z, _entry(self.spectrum, place)).conjugate()


def _entry(table: Pointer, place: Value) -> Number:
    pair = table.load(2 * place, 2, aligned=True)
    return Complex(pair[0], pair[1])


class Lines(NamedTuple):
    kind: Kind
    source: Side
    target: Side
    numbers: Axis
    #: Multiplies the imaginary parts as they are read. A backward transform is a forward one between conjugations.
    sign: Value
    #: Multiply the real and the imaginary parts as they are written.
    scales: tuple[Value, Value]
    twist: Twist | None

    def started(self, z: Number) -> Number:
        return Complex(z.real, z.imag * self.sign)

    def scaled(self, z: Number) -> Number:
        return Complex(z.real * self.scales[0], z.imag * self.scales[1])

    def finished(self, z: Number, k: Value, digits: Sequence[Value]) -> Number:
        if self.twist:
            part = _offset(digits, self.twist.line_steps)
            z = times(z, self.twist.circle.root(part * k.to(part.dtype)))
        return self.scaled(z)

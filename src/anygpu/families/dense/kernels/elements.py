"""Matrix elements that are real or complex, so that one kernel serves both."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType, int32, int64
from anygpu.lang.values import Operand, Value, call, literal, multiply_add, where


def limits(dtype: DType) -> tuple[float, float]:
    """The distance from one to the next number, and the smallest normal number."""
    facts = np.finfo(dtype.name)
    return float(facts.eps), float(facts.tiny)


def ordinals_of(dtype: DType) -> DType:
    """The integers whose order is that of the positive floats with the same bits."""
    return int32 if dtype.size == 4 else int64


def power_of_two(largest: Value) -> Value:
    """The power of two just below a magnitude, as far as it and its reciprocal are normal numbers."""
    ordinals, tiny = ordinals_of(largest.dtype), limits(largest.dtype)[1]
    exponent = largest.view(ordinals) & literal(float("inf"), largest.dtype).view(ordinals)
    return call("clamp", exponent.view(largest.dtype), tiny, 1 / tiny)


def absolute(value: Value) -> Value:
    return call("fabs", value)


class Element:
    """A real part, and perhaps an imaginary one. Each may be a vector."""

    def __init__(self, *parts: Value) -> None:
        self.parts = parts
        self.real = parts[0]
        self.is_complex = len(parts) > 1

    @property
    def imag(self) -> Value:
        return self.parts[1] if self.is_complex else literal(0, self.real.dtype)

    def map(self, function: Callable[..., Value], *others: Element) -> Element:
        return Element(*(function(*each) for each in zip(self.parts, *(o.parts for o in others), strict=True)))

    def like(self, real: Operand) -> Element:
        """A real number as an element of this kind."""
        parts = real if isinstance(real, Value) else literal(real, self.real.dtype), literal(0, self.real.dtype)
        return Element(*parts[: len(self.parts)])

    def __add__(self, other: Element) -> Element:
        return self.map(operator.add, other)

    def __sub__(self, other: Element) -> Element:
        return self.map(operator.sub, other)

    def __neg__(self) -> Element:
        return self.map(operator.neg)

    def __mul__(self, other: Element | Operand) -> Element:
        if not isinstance(other, Element):
            return self.map(lambda part: part * other)
        if not self.is_complex:
            return Element(self.real * other.real)
        return Element(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: Element | Operand) -> Element:
        if not isinstance(other, Element):
            return self.map(lambda part: part / other)
        if not self.is_complex:
            return Element(self.real / other.real)
        # Scaled, since the divisor's squared magnitude may be out of range.
        unit = other / call("fmax", absolute(other.real), absolute(other.imag))
        return self * unit.conjugate() / (other * unit.conjugate()).real

    def plus_product(self, first: Element, second: Element) -> Element:
        real = multiply_add(first.real, second.real, self.real)
        if not self.is_complex:
            return Element(real)
        imag = multiply_add(first.real, second.imag, self.imag)
        return Element(multiply_add(-first.imag, second.imag, real), multiply_add(first.imag, second.real, imag))

    def minus_product(self, first: Element, second: Element) -> Element:
        return self.plus_product(-first, second)

    def conjugate(self) -> Element:
        return Element(self.real, -self.imag) if self.is_complex else self

    def squared_magnitude(self) -> Value:
        return functools.reduce(operator.add, (part * part for part in self.parts))

    def size(self) -> Value:
        """The sum of the parts' magnitudes, by which LAPACK picks pivots."""
        return functools.reduce(operator.add, map(absolute, self.parts))

    def unless(self, condition: Value, other: Element | Operand) -> Element:
        """`other` where the condition holds."""
        replacement = other if isinstance(other, Element) else self.like(other)
        return self.map(lambda own, theirs: where(condition, theirs, own), replacement)


def dividing_by(divisor: Element) -> Callable[[Element], Element]:
    """Divides elements that are no larger than the divisor, by its reciprocal and one correction.

    That costs a GPU far less than a true division each. The divisor itself still gives exactly one.
    """
    dtype = divisor.real.dtype
    largest = functools.reduce(functools.partial(call, "fmax"), map(absolute, divisor.parts))
    one, ordinals = literal(1, dtype), ordinals_of(dtype)
    scale = ((one.view(ordinals) - power_of_two(largest).view(ordinals)) + one.view(ordinals)).view(dtype)
    unit = divisor * scale
    length = (unit * unit.conjugate()).real if divisor.is_complex else unit.real
    reciprocal, finite_length = 1 / length, where(largest < float("inf"), length, 0)

    def divide(number: Value) -> Value:
        quotient = number * reciprocal
        return multiply_add(multiply_add(-quotient, finite_length, number), reciprocal, quotient)

    return lambda element: (element * scale * unit.conjugate() if unit.is_complex else element * scale).map(divide)


def pick(elements: Sequence[Element], index: Value) -> Element:
    chosen = elements[0]
    for position, element in enumerate(elements[1:], start=1):
        chosen = chosen.unless(index.equals(position), element)
    return chosen


class Running:
    """An element that changes from one pass of a loop to the next."""

    def __init__(self, initial: Element, width: int | None = None) -> None:
        self._parts = [Variable(part.spread(width or part.width), "running") for part in initial.parts]

    def get(self) -> Element:
        return Element(*(part.get() for part in self._parts))

    def set(self, element: Element) -> None:
        for variable, part in zip(self._parts, element.parts, strict=True):
            variable.set(part)

    def add_product(self, first: Element, second: Element) -> None:
        self.set(self.get().plus_product(first, second))

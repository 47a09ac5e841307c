"""Index arithmetic over loop variables, with concrete coefficients. Code generation turns those into parameters."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from anygpu.lang.formulas import gcd

_serials = itertools.count()


class Term:
    """What an index can be a multiple of: a loop variable, or a computed value."""

    def __init__(self) -> None:
        self.serial = next(_serials)


class Var(Term):
    """A loop variable, which runs from zero up to `extent`."""

    def __init__(self, extent: int) -> None:
        super().__init__()
        self.extent = extent


@dataclass(frozen=True)
class Affine:
    terms: tuple[tuple[Term, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, term: Term) -> Affine:
        return cls() if isinstance(term, Var) and term.extent == 1 else cls(((term, 1),))

    @classmethod
    def sum(cls, terms: Iterable[tuple[Term, int]], constant: int) -> Affine:
        totals: dict[Term, int] = {}
        for term, coefficient in terms:
            totals[term] = totals.get(term, 0) + coefficient
        nonzero = (item for item in totals.items() if item[1])
        return cls(tuple(sorted(nonzero, key=lambda item: item[0].serial)), constant)

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        return Affine.sum(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        return Affine.sum(((term, coefficient * factor) for term, coefficient in self.terms), self.constant * factor)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def coefficient(self, term: Term) -> int:
        return next((coefficient for candidate, coefficient in self.terms if candidate is term), 0)

    @property
    def computed_terms(self) -> list[Term]:
        return [term for term, _ in self.terms if not isinstance(term, Var)]

    def renamed(self, names: Mapping[Var, Affine]) -> Affine:
        if not names:
            return self
        forms = [
            names.get(term) or Affine.of(term) if isinstance(term, Var) else Affine.of(term) for term, _ in self.terms
        ]
        return dot(forms, [factor for _, factor in self.terms], self.constant)

    def at(self, values: Mapping[Var, int]) -> Affine:
        """The same form with these variables fixed at these values."""
        rest = tuple((term, factor) for term, factor in self.terms if term not in values)
        fixed = sum(self.coefficient(variable) * value for variable, value in values.items())
        return Affine(rest, self.constant + fixed)

    def alternates_with(self, other: Affine) -> bool:
        """Whether one is always even and the other always odd, as the addresses of a complex number's parts are."""
        steps = (factor for _, factor in (*self.terms, *other.terms))
        return (self.constant - other.constant) % 2 == 1 and gcd(*steps) % 2 == 0

    def stays_below(self, limit: int) -> bool:
        """Whether it is certain to be from zero up to `limit`."""
        if self.computed_terms:
            return False
        reaches = [factor * (term.extent - 1) for term, factor in self.terms if isinstance(term, Var)]
        lowest = self.constant + sum(reach for reach in reaches if reach < 0)
        return lowest >= 0 and lowest + sum(map(abs, reaches)) < limit


Index = tuple[Affine, ...]
Shape = tuple[int, ...]


def variables(shape: Iterable[int]) -> tuple[Var, ...]:
    return tuple(map(Var, shape))


def index_of(loop_variables: Iterable[Var]) -> Index:
    return tuple(map(Affine.of, loop_variables))


def volume(loop_variables: Iterable[Var]) -> int:
    return math.prod(variable.extent for variable in loop_variables)


def dot(index: Sequence[Affine], strides: Sequence[int], offset: int = 0) -> Affine:
    pairs = list(zip(index, strides, strict=True))
    terms = ((term, factor * stride) for entry, stride in pairs for term, factor in entry.terms)
    return Affine.sum(terms, offset + sum(entry.constant * stride for entry, stride in pairs))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    trailing = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(extent in (1, full) for extent, full in trailing)


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides agree in every dimension that has more than one element."""
    return all(extent == 1 or a == b for extent, a, b in zip(shape, first, second, strict=True))


def dense_strides(shape: Sequence[int], like: Sequence[float] | None = None) -> Shape:
    """Strides without gaps: row-major, or with the dimensions in the order of the strides `like`."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like[dim] if like else 0, -dim)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def row_major(loop_variables: Sequence[Var]) -> Affine:
    """The number of each turn of these nested loops."""
    return dot(index_of(loop_variables), dense_strides([variable.extent for variable in loop_variables]))


def in_memory_order(loop_variables: Iterable[Var], address: Affine) -> tuple[Var, ...]:
    """The variables by their steps in `address`, slowest first, without those of extent one."""
    moving = (variable for variable in loop_variables if variable.extent > 1)
    return tuple(sorted(moving, key=lambda variable: -abs(address.coefficient(variable)) or -math.inf))


def coalesce(loop_variables: Sequence[Var], forms: Sequence[Affine]) -> list[tuple[Var, int]]:
    """Merge neighbours that every form steps through as one. Each loop is its fastest variable and its extent."""
    loops: list[tuple[Var, int]] = []
    for variable in loop_variables:
        if loops and all(
            form.coefficient(loops[-1][0]) == form.coefficient(variable) * variable.extent for form in forms
        ):
            loops[-1] = variable, loops[-1][1] * variable.extent
        else:
            loops.append((variable, variable.extent))
    return loops or [(Var(1), 1)]


def coordinates(address: int, shape: Shape, strides: Shape) -> list[int]:
    """The index at `address` in a dense layout. The slowest entry may lie beyond its dimension."""
    index = [0] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: -strides[dim]):
        if shape[dim] > 1:
            index[dim], address = divmod(address, strides[dim])
    return index


def carries_cleanly(index: Index, dims: Sequence[Var], strides: Shape, forms: Sequence[Affine]) -> bool:
    """Whether the forms over `dims` come out right where entries of `index` run on into the next slower dimension."""
    fastest_first = sorted((dim for dim, each in enumerate(dims) if each.extent > 1), key=strides.__getitem__)
    carry = 0
    for dim, slower in itertools.pairwise(fastest_first):
        reach = sum(factor * (term.extent - 1) for term, factor in index[dim].terms if isinstance(term, Var))
        carry = (index[dim].constant + reach + carry) // dims[dim].extent
        if carry and len(coalesce([dims[slower], dims[dim]], forms)) > 1:
            return False
    return True

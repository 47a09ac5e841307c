"""The value of one element, as a graph over loads and indices. Expressions are compared by identity."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.compiler.index import Affine, Term, Var
from anygpu.lang import float8
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import DType, Float8, Number, bool_, float32, float64, int32, int64
from anygpu.lang.values import Value, where
from anygpu.lang.view import is_below


@dataclass(eq=False)
class Storage:
    """A stretch of device memory: an input, an output or a temporary."""

    dtype: DType
    length: int
    #: What its address is known to be a multiple of, in bytes.
    alignment: int = 16


class Place(NamedTuple):
    """An element of a storage, which counts as an array of `dtype`."""

    storage: Storage
    address: Affine
    dtype: DType

    def renamed(self, names: Mapping[Var, Affine]) -> Place:
        return Place(self.storage, self.address.renamed(names), self.dtype) if names else self


class Expr(Term):
    def __init__(self, dtype: DType, *operands: Expr) -> None:
        super().__init__()
        self.dtype = dtype
        self.operands = operands

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.operands


class Apply(Expr):
    """A call of a kernel-language function. It keys programs, so make it once, or get it from `baked`."""

    def __init__(self, function: Callable[..., Value], dtype: DType, *operands: Expr) -> None:
        super().__init__(dtype, *operands)
        self.function = function


@functools.cache
def baked(function: Callable[..., Value], **constants: Hashable) -> Callable[..., Value]:
    """`function` with these arguments fixed, as the same object for the same arguments."""
    return functools.partial(function, **constants)


class Constant(Expr):
    """A number that reaches the kernel as a parameter, so that another one compiles nothing."""

    def __init__(self, number: Number | Late, dtype: DType) -> None:
        super().__init__(dtype)
        self.number = number


class Position(Expr):
    """An index as a value. Kernels compute it in 32 bits where they can; `Cast` gives it a definite type."""

    def __init__(self, form: Affine) -> None:
        super().__init__(int64)
        self.form = form

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return tuple(term for term in self.form.computed_terms if isinstance(term, Expr))


class Load(Position):
    """The element at `form`. Where `mask` fails nothing is touched, and the value is arbitrary.

    A `dtype` reinterprets the storage's bytes.
    """

    def __init__(self, storage: Storage, address: Affine, mask: Expr | None = None, dtype: DType | None = None) -> None:
        super().__init__(address)
        self.dtype, self.storage, self.mask = dtype or storage.dtype, storage, mask
        self.place = Place(storage, address, self.dtype)

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return super().inputs + ((self.mask,) if self.mask else ())


class Checked(Expr):
    """An index from a user's tensor, or -1 and a report to the host if it is not below `size`."""

    def __init__(self, index: Expr, size: int, *, wraps: bool) -> None:
        super().__init__(int64, cast(index, int64), Constant(size, int64))
        self.wraps = wraps


class Required(Expr):
    """`value`, and a report of the fault `code` to the host unless `holds`."""

    def __init__(self, value: Expr, holds: Expr, code: int) -> None:
        super().__init__(value.dtype, value, holds, Constant(code, int32))


class Combine(NamedTuple):
    function: Callable[[Value, Value], Value]
    identity: Callable[[DType], Number]


class Reduce(Expr):
    """`body` combined over a loop's columns: all of them, or those up to the current one if `running`."""

    def __init__(self, combine: Combine, body: Expr, *, running: bool = False) -> None:
        super().__init__(body.dtype, body)
        self.combine, self.running = combine, running


class Sums(Expr):
    """The result of a matrix product, in its epilogue; or, as number 1, the evidence for its check."""

    def __init__(self, dtype: DType, number: int = 0) -> None:
        super().__init__(dtype)
        self.number = number


@dataclass(frozen=True)
class Cast:
    dtype: DType

    def __call__(self, value: Value) -> Value:
        if isinstance(self.dtype, Float8):
            return float8.decode(float8.encode(value.to(float32), self.dtype), self.dtype)
        if value.dtype.is_float and self.dtype.kind in ("signed", "unsigned") and self.dtype.size < 4:
            # As on the CPU, where narrow integers wrap around instead of being undefined.
            value = value.to(int64)
        return value.to(self.dtype)


def cast(expr: Expr, dtype: DType) -> Expr:
    if isinstance(expr, Constant) and expr.dtype is float64 and dtype.is_float and dtype is not float64:
        # Python's floats are doubles, which the device may lack.
        expr = Constant(expr.number, float32)
    is_index = isinstance(expr, Position) and not isinstance(expr, Load)
    return expr if expr.dtype is dtype and not is_index else Apply(Cast(dtype), dtype, expr)


def both(first: Expr | None, second: Expr | None) -> Expr | None:
    """The conjunction of two masks, where None always holds."""
    return Apply(Value.__and__, bool_, first, second) if first and second else first or second


def position_of(value: Affine | int) -> Expr:
    return Position(value if isinstance(value, Affine) else Affine(constant=value))


def computed_index(function: Callable[..., Value], *operands: Affine | int) -> Affine:
    return Affine.of(Apply(function, int64, *map(position_of, operands)))


def within(index: Affine, limit: int) -> Expr | None:
    if index.stays_below(limit):
        return None
    return Apply(is_below, bool_, Position(index), position_of(limit))


def masked(value: Expr, mask: Expr | None, elsewhere: Number) -> Expr:
    return Apply(where, value.dtype, mask, value, Constant(elsewhere, value.dtype)) if mask else value


def walk(*roots: Expr | None) -> Iterator[Expr]:
    """Each expression once, after its inputs."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots) if root]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((operand, False) for operand in reversed(expr.inputs))


def renamed(root: Expr, names: Mapping[Var, Affine]) -> Expr:
    """The same expression in other variables."""
    made: dict[Term, Expr] = {}
    for expr in walk(root):
        twin = copy.copy(expr)
        twin.operands = tuple(made[operand] for operand in expr.operands)
        if isinstance(expr, Position):
            form = expr.form.renamed(names)
            form = Affine.sum(((made.get(term, term), factor) for term, factor in form.terms), form.constant)
            twin = (
                Load(expr.storage, form, expr.mask and made[expr.mask], expr.dtype)
                if isinstance(expr, Load)
                else Position(form)
            )
        made[expr] = twin
    return made[root]

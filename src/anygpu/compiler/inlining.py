"""Looks back through the element-wise loops that fill a storage, to the expression of one of its elements.

Reshapes, stacks and concatenations put a value into memory, since their indices need divisions and choices. Here those
are spelled out, so that a product can compute a matrix which then need never be stored. Divisions vanish wherever the
variables' extents allow, so callers should cut the fastest axis into binary digits.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from anygpu.compiler.combines import is_not_negative, shift_left, shift_right
from anygpu.compiler.expressions import Apply, Cast, Checked, Constant, Expr, Load, Position, baked, cast, position_of
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import Affine, Term, Var, coalesce, in_memory_order, volume
from anygpu.compiler.steps import Handwritten, Loop, Step
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import DType, bool_, int64, uint8
from anygpu.lang.values import Value, maximum, minimum, where

_MOST_PIECES, _MOST_EXPRESSIONS = 8, 600
_HOLDS = Constant(True, bool_)

Names = Mapping[Var, Affine]


class Opaque(Exception):
    """The value must come from memory."""


class Division(Position):
    """The quotient or the remainder of a form that is not negative."""

    def __init__(self, form: Affine, divisor: int, is_remainder: bool) -> None:
        super().__init__(form)
        self.divisor, self.is_remainder = divisor, is_remainder


class Piece(Position):
    """`inside` where the form is from zero up to `count`, and else `outside`. Both are safe to compute anywhere."""

    def __init__(self, form: Affine, count: int, inside: Expr, outside: Expr) -> None:
        super().__init__(form)
        self.dtype = inside.dtype if inside.dtype is outside.dtype else inside.dtype.computed_as
        self.count, self.operands = count, (inside, outside)

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.operands + super().inputs


class Code(Expr):
    """An index from data that is certain to be from zero to `largest`, and so needs no check."""

    def __init__(self, index: Expr, largest: int) -> None:
        super().__init__(int64, index)
        self.largest = largest


def _clamped(index: Value, largest: Value) -> Value:
    return minimum(maximum(index, 0), largest)


def _viewed(value: Value, dtype: DType) -> Value:
    return value.view(dtype)


def is_element_wise(step: Step | Handwritten) -> bool:
    return isinstance(step, Loop) and not (step.columns or step.store.mask or step.store.address.computed_terms)


def _fill(loops: Sequence[Loop], length: int) -> bool:
    """Whether the loops together store each element of their storage once."""
    are_apart = not any(loop.overwrites for loop in loops) or all(
        first.store.address.alternates_with(second.store.address) for first, second in itertools.combinations(loops, 2)
    )
    return are_apart and sum(volume(loop.rows) for loop in loops) == length


def _whole_number(expr: Expr) -> int | None:
    is_known = isinstance(expr, Constant) and not expr.dtype.is_float and not isinstance(expr.number, Late)
    return int(expr.dtype.convert(expr.number)) if is_known else None  # type: ignore[attr-defined]


class Inliner:
    """Equal expressions come out as one object. All sizes become plain numbers, so a template serves only those."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._times = graph, {step: time for time, step in enumerate(graph.steps)}
        self._made: dict[Hashable, Expr] = {}
        self._inlined: dict[Hashable, Expr] = {}
        #: For integers that are known not to be negative.
        self._largest: dict[Term, float] = {}

    def value(self, expr: Expr, names: Names, time: float = math.inf) -> Expr:
        """The expression in other variables, for a step at that time, and from memory that is still the same now."""
        key = expr, tuple(names.items()), time
        if key not in self._inlined:
            if len(self._inlined) > _MOST_EXPRESSIONS:
                raise Opaque
            self._inlined[key] = self._rewritten(expr, names, time)
        return self._inlined[key]

    def _once[Made: Expr](self, kind: Callable[..., Made], *arguments: Hashable, largest: float | None = None) -> Made:
        made = self._made.setdefault((kind, *arguments), kind(*arguments))
        if largest is not None:
            self._largest[made] = largest
        return made  # type: ignore[return-value]

    def _rewritten(self, expr: Expr, names: Names, time: float) -> Expr:
        operands = [self.value(operand, names, time) for operand in expr.operands]
        match expr:
            case Constant():
                number = _whole_number(expr)
                is_natural = number is not None and number >= 0
                return self._once(Constant, number, expr.dtype, largest=number) if is_natural else expr
            case Load():
                if expr.mask and self.value(expr.mask, names, time) is not _HOLDS:
                    raise Opaque
                return self._loaded(expr, self._form(expr.form, names, time), time)
            case Position():
                return self._once(Position, self._form(expr.form, names, time))
            case Checked() if self._largest.get(operands[0], math.inf) < self._largest[operands[1]]:
                largest = self._largest[operands[0]]
                return self._once(Code, operands[0], largest, largest=largest)
            case Apply():
                return self._applied(expr.function, expr.dtype, *operands)
        raise Opaque

    def _form(self, form: Affine, names: Names, time: float) -> Affine:
        total = Affine(constant=int(form.constant))
        for term, factor in form.terms:
            entry = Affine.of(self.value(term, names, time)) if isinstance(term, Expr) else names.get(term)  # type: ignore[call-overload]
            total += (entry or Affine()) * int(factor)
        return total

    def _applied(self, function: Callable[..., Value], dtype: DType, *operands: Expr) -> Expr:
        first = operands[0] if operands else None
        if function is is_not_negative and first in self._largest:
            return _HOLDS
        if first is _HOLDS and function in (where, Value.__and__):
            return operands[1]
        if first and first.dtype.is_float and function == Cast(first.dtype.computed_as):
            # It is computed so already, and its own dtype tells how few bits it has.
            return first
        return self._once(Apply, function, dtype, *operands, largest=self._bound(function, dtype, operands))

    def _bound(self, function: Callable[..., Value], dtype: DType, operands: Sequence[Expr]) -> float | None:
        if dtype.is_float:
            return None
        bounds, largest = [self._largest.get(operand, math.inf) for operand in operands], math.inf
        count = _whole_number(operands[-1]) if operands else None
        if isinstance(function, Cast) or function is shift_right:
            largest = bounds[0] // 2**count if function is shift_right and count and count > 0 else bounds[0]
        elif function is shift_left and count is not None and 0 <= count < 64:
            largest = bounds[0] * 2**count
        elif function is operator.and_:
            largest = min(bounds)
        elif function in (operator.or_, operator.xor) and max(bounds) < math.inf:
            largest = (1 << int(max(bounds)).bit_length()) - 1
        return largest if largest <= dtype.highest else uint8.highest if dtype is uint8 else None

    def _loaded(self, load: Load, address: Affine, time: float) -> Expr:
        storage, dtype, writers = load.storage, load.dtype, self._graph.writers(load.storage)
        earlier = [step for step in writers if self._times[step] < time]
        are_integers = {dtype.kind, storage.dtype.kind} <= {"signed", "unsigned"} and dtype.size == storage.dtype.size
        try:
            if dtype is not storage.dtype and not are_integers:
                raise Opaque
            value = self._stored(earlier, storage.length, address)
            return value if dtype is storage.dtype else self._applied(baked(_viewed, dtype=dtype), dtype, value)
        except Opaque:
            if len(earlier) < len(writers):
                raise
        return self._once(Load, storage, address, None, dtype, largest=uint8.highest if dtype is uint8 else None)

    def _stored(self, writers: Sequence[Step | Handwritten], length: int, address: Affine) -> Expr:
        pieces: list[Loop] = []
        for step in itertools.takewhile(is_element_wise, writers[: -_MOST_PIECES - 1 : -1]):
            pieces.append(step)  # type: ignore[arg-type]
            if _fill(pieces, length):
                break
        else:
            raise Opaque
        choices: list[Expr] = []
        for loop in pieces:
            names, conditions = self._turn_of(loop, address, is_certain=len(pieces) == 1)
            value = self.value(cast(loop.store.value, loop.store.storage.dtype), names, self._times[loop])
            for (form, count), other in itertools.product(conditions, choices[-1:]):
                largest = max(self._largest.get(each, math.inf) for each in (value, other))
                value = self._once(Piece, form, count, value, other, largest=largest if largest < math.inf else None)
            choices.append(value)
        return choices[-1]

    def _turn_of(self, loop: Loop, address: Affine, *, is_certain: bool) -> tuple[Names, list[tuple[Affine, int]]]:
        """The loop's variables where it stores at `address`, and the conditions of a `Piece` under which it does."""
        place, names, conditions = loop.store.address, {}, []
        loops = [(last, int(extent)) for last, extent in coalesce(in_memory_order(loop.rows, place), loop.forms)]
        strides, corner = [int(place.coefficient(last)) or 1 for last, _ in loops], int(place.constant)
        if strides[-1] > 1:
            loops, strides = [*loops, (Var(1), 1)], [*strides, 1]
        for dim, ((variable, extent), stride) in enumerate(zip(loops, strides, strict=True)):
            (entry, address), (start, corner) = self._divided(address, stride), divmod(corner, stride)
            inner = zip(loops[dim + 1 :], strides[dim + 1 :], strict=True)
            if corner + sum((count - 1) * step for (_, count), step in inner) >= stride:
                raise Opaque
            lowest, highest = self._range(entry - start)
            if is_certain or (lowest >= 0 and highest < extent):
                names[variable] = entry - start
                continue
            unit = math.gcd(start, extent)
            (high, low), count = self._divided(entry, unit), extent // unit
            conditions.append((high - start // unit, count))
            if count > 1:
                operands = self._once(Position, high - start // unit), position_of(count - 1)
                low += Affine.of(self._once(Apply, _clamped, int64, *operands, largest=count - 1)) * unit
            names[variable] = low
        return names, conditions

    def _range(self, form: Affine) -> tuple[float, float]:
        reaches = [
            factor * (term.extent - 1 if isinstance(term, Var) else self._largest.get(term, math.inf))
            for term, factor in form.terms
        ]
        return form.constant + sum(min(each, 0) for each in reaches), form.constant + sum(max(r, 0) for r in reaches)

    def _divided(self, form: Affine, divisor: int) -> tuple[Affine, Affine]:
        """Quotient and remainder. Only the terms that can carry into a multiple of the divisor are really divided."""
        if divisor <= 0:
            raise Opaque
        factors = sorted((abs(factor) for _, factor in form.terms), reverse=True)
        for unit in itertools.accumulate(factors, math.gcd, initial=divisor):
            high, low = _parted(form, unit)
            lowest, highest = self._range(low)
            if (carry := lowest // unit) == highest // unit:
                break
        high, low, divisor = high + int(carry), low - int(carry) * unit, divisor // unit
        if divisor == 1:
            return high, low
        whole, rest = _parted(high, divisor)
        if self._range(rest)[0] < 0:
            whole, rest = Affine(), high
        highest = self._range(rest)[1]
        quotient = self._once(
            Division, rest, divisor, False, largest=highest // divisor if highest < math.inf else None
        )
        remainder = self._once(Division, rest, divisor, True, largest=divisor - 1)
        return whole + Affine.of(quotient), low + Affine.of(remainder) * unit


def _parted(form: Affine, unit: int) -> tuple[Affine, Affine]:
    """The terms that are multiples of the unit, divided by it; and the rest."""
    multiples = tuple((term, factor // unit) for term, factor in form.terms if factor % unit == 0)
    return Affine(multiples), Affine(tuple(each for each in form.terms if each[1] % unit), form.constant)

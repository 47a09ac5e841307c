"""Numbers that record what is done with them, so that work done for some sizes can be repeated cheaply for others.

A `Formula` stands in for an int or a float. Its arithmetic goes onto a `Tape`. So does, as a condition, the outcome of
each comparison. Any other use, such as `range` or `math.sqrt`, adds the condition that the number has just this value.
Code that is given other numbers therefore takes the same course if they meet all conditions. The one gap is a
dict or set with plain keys beyond `_KEYS_OF_TABLES`, so search a tuple for such numbers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

type _Function = Callable[[Any, Any], Any]
#: A function, the registers of its operands, and that of its result. A condition has none, and must give True.
type _Step = tuple[_Function, int, int, int | None]

_OPPOSITES = {operator.eq: operator.ne, operator.lt: operator.ge, operator.gt: operator.le}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
#: The right operand that changes nothing.
_NEUTRAL = {operator.add: 0, operator.sub: 0, operator.mul: 1, operator.floordiv: 1, operator.lshift: 0}
#: A Formula cannot see the plain keys of a table in which it is not found. These count as keys of every table.
_KEYS_OF_TABLES = frozenset({*range(17), *(1 << power for power in range(5, 17))})


class Formula:
    """`isinstance` takes it for its value's type. Python's C code does not, so no use of it goes unrecorded."""

    tape: Tape
    register: int
    value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        """The plain number."""
        self.tape.holds(operator.eq, self, self.value)
        return self.value

    def __hash__(self) -> int:
        self.tape.hashed[self.register] = self.value
        return hash(self.value)

    def __bool__(self) -> bool:
        return self.tape.holds(operator.ne, self, 0)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, specification: str) -> str:
        return format(self.fixed(), specification)

    def __getattr__(self, name: str) -> Any:
        # Asking for what no number has, such as a dtype, must not tie the recording to this value.
        getattr(self.__class__, name)
        return getattr(self.fixed(), name)


def applied(function: Callable[[Any], Any], number: Any) -> Any:
    """`function(number)`. For a Formula that is one step, whatever the function compares, and must give a number."""
    return number.tape.result(operator.call, function, number) if isinstance(number, Formula) else function(number)


def combined(function: _Function, first: Any, second: Any) -> Any:
    """The same for a function of two numbers."""
    formula = first if isinstance(first, Formula) else second
    return formula.tape.result(function, first, second) if isinstance(formula, Formula) else function(first, second)


def gcd(*numbers: int) -> int:
    """`math.gcd` would fix each Formula."""
    return functools.reduce(functools.partial(combined, math.gcd), numbers, 0)


def _method(record: str, function: _Function, *, is_reflected: bool = False) -> Callable[[Formula, Any], Any]:
    def method(formula: Formula, other: Any) -> Any:
        if (other := formula.tape.operand(other)) is None:
            return NotImplemented
        return getattr(formula.tape, record)(function, *((other, formula) if is_reflected else (formula, other)))

    return method


for _name in ["add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]:
    setattr(Formula, f"__{_name}__", _method("result", getattr(operator, f"__{_name}__")))
    setattr(Formula, f"__r{_name}__", _method("result", getattr(operator, f"__{_name}__"), is_reflected=True))
for _function in _OPPOSITES:
    setattr(Formula, f"__{_function.__name__}__", _method("holds", _function))
for _unary in (operator.neg, operator.pos, operator.invert, abs, math.ceil, math.floor, math.trunc):
    setattr(Formula, f"__{_unary.__name__}__", lambda formula, function=_unary: applied(function, formula))
Formula.bit_length = lambda formula: applied(int.bit_length, formula)  # type: ignore[attr-defined]


class Recording(NamedTuple):
    """A finished tape."""

    registers: list[Any]
    steps: list[_Step]
    outputs: list[int]
    #: Registers whose values were keys of a dict or a set, or might have been; and those values.
    keys: list[int]
    key_values: list[Any]

    def replayed(self, inputs: Sequence[int]) -> list[Any] | None:
        """The outputs for these inputs, or None if they break a condition."""
        registers = [*inputs, *self.registers[len(inputs) :]]
        try:
            for function, first, second, target in self.steps:
                if target is not None:
                    registers[target] = function(registers[first], registers[second])
                elif not function(registers[first], registers[second]):
                    return None
        except (ArithmeticError, ValueError):
            return None
        # A look-up that missed has compared nothing, so keys that differed must still differ.
        keys = [*map(registers.__getitem__, self.keys)]
        if len(set(keys)) < len(set(zip(keys, self.key_values, strict=True))):
            return None
        return [*map(registers.__getitem__, self.outputs)]


class Tape:
    def __init__(self, inputs: Sequence[int], varying: Sequence[bool]) -> None:
        """Inputs that are not `varying` must stay as they are, and those that are equal must stay equal."""
        self._registers: list[Any] = [*inputs]
        self._steps: list[_Step] = []
        self._constants: dict[tuple[type, Any], int] = {}
        self._known: dict[tuple[_Function, int, int], Any] = {}
        #: By their registers.
        self.hashed: dict[int, Any] = {}
        self.inputs: list[Any] = []
        firsts: dict[int, Formula] = {}
        for register, (value, varies) in enumerate(zip(inputs, varying, strict=True)):
            formula = self._formula(register, value)
            self.inputs.append(firsts.setdefault(value, formula) if varies else value)
            self.holds(operator.eq, formula, self.inputs[-1])

    def kind(self, value: Any) -> type[Formula]:
        return Formula

    def operand(self, value: Any) -> Any:
        """A number or a Formula, or else None."""
        return value if isinstance(value, int | float) else None

    def _formula(self, register: int, value: Any) -> Formula:
        formula = object.__new__(self.kind(value))
        formula.tape, formula.register, formula.value = self, register, value
        return formula

    def _register(self, operand: Any) -> int:
        if isinstance(operand, Formula):
            if operand.tape is not self:
                raise TypeError("a cache has kept a formula of another tape")
            return operand.register
        # By its text, since 0.0 equals -0.0.
        key = type(operand), operand.hex() if isinstance(operand, float) else operand
        if key not in self._constants:
            self._constants[key] = len(self._registers)
            self._registers.append(operand)
        return self._constants[key]

    def result(self, function: _Function, first: Any, second: Any) -> Any:
        if function in (operator.add, operator.mul) and type(first) is int:
            first, second = second, first
        if type(second) is int and isinstance(first, int):
            if second == _NEUTRAL.get(function):
                return first
            if (function, second) in ((operator.mul, 0), (operator.mod, 1)):
                return 0
        key = _, left, right = function, self._register(first), self._register(second)
        if key not in self._known:
            self._registers.append(function(self._registers[left], self._registers[right]))
            self._steps.append((*key, len(self._registers) - 1))
            self._known[key] = self._formula(len(self._registers) - 1, self._registers[-1])
        return self._known[key]

    def holds(self, comparison: _Function, first: Any, second: Any) -> bool:
        key = _, left, right = comparison, self._register(first), self._register(second)
        if key not in self._known:
            outcome = self._known[key] = comparison(self._registers[left], self._registers[right])
            if left != right:
                self._steps.append((comparison if outcome else _OPPOSITES[comparison], left, right, None))
        return self._known[key]

    def finished(self, outputs: Sequence[Any]) -> Recording:
        wanted = [*map(self._register, outputs)]
        literals = {*_KEYS_OF_TABLES, *(value for kind, value in self._constants if kind is int)}
        keys = [*self.hashed, *map(self._register, literals)] if self.hashed else []
        needed, steps = {*wanted, *keys}, []
        for step in reversed(self._steps):
            if step[3] is None or step[3] in needed:
                needed.update(step[1:3])
                steps.append(step)
        return Recording(self._registers.copy(), steps[::-1], wanted, keys, [self._registers[key] for key in keys])

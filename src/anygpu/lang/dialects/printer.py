"""Prints the statements and operators that all of C's relatives spell alike, and gives each value its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence

from anygpu.lang import ir
from anygpu.lang.capabilities import Capabilities

COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
_OPERATORS = COMPARISONS | {"+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>"}
_FORMS = {
    "copy": "{0}",
    "negate": "-{0}",
    "not": "!{0}",
    "invert": "~{0}",
    "multiply_add": "{0} * {1} + {2}",
    "select": "{0} ? {1} : {2}",
}


class Printer(ABC):
    """Prints one kernel. A dialect fills in the abstract methods, and extends `_statement` and `_expression`."""

    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        """`suffix` ends each global name, so that several kernels can share a program."""
        self._trace, self._capabilities, self._suffix = trace, capabilities, suffix
        self.uses_float64 = False
        self._gives_hints = not capabilities.through_spirv and ir.Safeguard.NO_OPTIMISATION not in trace.safeguards
        self._names: dict[ir.Symbol, str] = {}
        self._counts: Counter[str] = Counter()

    @abstractmethod
    def kernel(self, name: str, buffers: Sequence[ir.Symbol], parameters: Sequence[ir.Symbol]) -> str:
        """The whole source, which takes its arguments as `KernelCall` packs them."""

    @abstractmethod
    def _type_of(self, symbol: ir.Symbol) -> str: ...

    @abstractmethod
    def _literal(self, symbol: ir.Symbol) -> str: ...

    @abstractmethod
    def _element(self, pointer: ir.Symbol, index: ir.Symbol, value: ir.Symbol, aligned: bool) -> str:
        """The place that a load or store of `value` accesses."""

    @abstractmethod
    def _unrolling(self, count: int) -> str:
        """The line before a loop. Zero leaves the count to the compiler."""

    def _declare(self, symbol: ir.Symbol) -> str:
        self._names[symbol] = f"{symbol.name}_{self._counts[symbol.name]}"
        self._counts[symbol.name] += 1
        return f"{self._type_of(symbol)} {self._names[symbol]}".replace("* ", "*")

    def _text(self, symbol: ir.Symbol) -> str:
        if symbol.literal is not None:
            return self._literal(symbol)
        if symbol not in self._names:
            raise ir.KernelError(f"{symbol.name} is not among this kernel's arguments; pass it in, inside tuples")
        return self._names[symbol]

    def _block(self, block: ir.Scope) -> list[str]:
        return [f"  {line}" for statement in block.statements for line in self._statement(statement)]

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        text = self._text
        match statement:
            case ir.Let(result, _, operands, _, mutable):
                expression = self._expression(statement, [text(operand) for operand in operands])
                yield f"{'' if mutable or result.space else 'const '}{self._declare(result)} = {expression};"
            case ir.Assign(variable, value):
                yield f"{text(variable)} = {text(value)};"
            case ir.Store(pointer, index, value, aligned):
                yield f"{self._element(pointer, index, value, aligned)} = {text(value)};"
            case ir.For(counter, start, stop, step, unroll, body, never_empty):
                first = f"{self._declare(counter)} = {text(start)};"
                test, advance = f"{text(counter)} < {text(stop)}", f"{text(counter)} += {text(step)}"
                yield from [first] * never_empty + ([self._unrolling(unroll)] if unroll and self._gives_hints else [])
                yield "do {" if never_empty else f"for ({first} {test}; {advance}) {{"
                yield from self._block(body)
                yield from [f"  {advance};", f"}} while ({test});"] if never_empty else ["}"]
            case ir.If(condition, body, otherwise):
                yield from [f"if ({text(condition)}) {{", *self._block(body)]
                yield from ["} else {", *self._block(otherwise), "}"] if otherwise else ["}"]
            case ir.Forever(body, unroll):
                yield from [] if unroll is None or not self._gives_hints else [self._unrolling(unroll)]
                yield from ["for (;;) {", *self._block(body), "}"]
            case _:
                raise ir.KernelError(f"{type(self).__name__} has no statement {type(statement).__name__}")

    def _expression(self, let: ir.Let, texts: list[str]) -> str:
        """`texts` are those of the operands."""
        if let.operation in _OPERATORS:
            return f"{texts[0]} {let.operation} {texts[1]}"
        if let.operation not in _FORMS:
            raise ir.KernelError(f"{type(self).__name__} has no operation {let.operation}")
        return _FORMS[let.operation].format(*texts)

"""The dialect Slang, from which its compiler makes SPIR-V for Vulkan and source for Metal.

This prints kernels, statements and arithmetic. It builds on `slang_memory`, and that on `slang_values`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from anygpu.lang import intrinsics, ir, library
from anygpu.lang.accesses import accesses_in
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects.printer import COMPARISONS
from anygpu.lang.dialects.slang_memory import SlangMemory
from anygpu.lang.dtypes import DType, bool_, float32, int32, uint32, uint64
from anygpu.lang.values import Value

#: A launch with more workgroups than this has rows of this many, since drivers may allow only 65,535 in a row.
ROW_GROUPS = 1 << 15

_ON_ANY_FLOAT = {
    **{name: f"{name}({{0}})" for name in ("floor", "ceil")},
    "fabs": "abs({0})",
    "native_divide": "{0} / {1}",
    "native_sqrt": "sqrt({0})",
    "native_rsqrt": "rsqrt({0})",
}
_ON_FLOAT32 = {f"native_{name}": f"{name}({{0}})" for name in ("exp", "exp2", "log", "log2")}
_ON_INTEGERS = {"min": "min({0}, {1})", "max": "max({0}, {1})"}
_WRITTEN = "// It may write to these buffers:"
_FORMS = {
    "group_id": f"int(group.x + group.y * {ROW_GROUPS}u)",
    "thread_id": "int(item.x)",
    # `f16tof32` would need float16 arithmetic, which older GPUs lack.
    "half_to_float": "unpackHalf2x16ToFloat(uint({0})).x",
    "select": "select({0}, {1}, {2})",
}
_LOGIC = {"&": "and({0}, {1})", "|": "or({0}, {1})", "^": "{0} != {1}"}


def _is_power_of_two(symbol: ir.Symbol) -> bool:
    fraction, exponent = math.frexp(symbol.literal or 0)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def written_buffers(source: str) -> frozenset[int]:
    """The positions of the buffers that a printed kernel may write to."""
    return frozenset(map(int, re.findall(r"\d+", source[source.index(_WRITTEN) :].partition("\n")[0])))


class Slang(SlangMemory):
    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        super().__init__(trace, capabilities, suffix)
        self._uncut: dict[ir.Symbol, ir.Symbol] = {}
        self._labels: dict[ir.Escapable, str] = {}

    def kernel(self, name: str, buffers: Sequence[ir.Symbol], parameters: Sequence[ir.Symbol]) -> str:
        fields, end = [], 0
        for number, buffer in enumerate(buffers):
            fields.append(f"uint64_t address{number}")
            self._lanes[buffer] = [self._named(uint64, f"address{number}", buffer.name)]
        for parameter in parameters:
            # As words, since narrower fields need features of their own.
            size = parameter.dtype.size
            start = end + -end % size
            end = start + size
            words = [f"word{number}" for number in range(start // 4, -(-end // 4))]
            if parameter.dtype is bool_:
                text = f"({words[0]} >> {start % 4 * 8} & 255u) != 0u"
            else:
                text = self._recut(words, uint32, parameter.dtype)[start % 4 // size]
            self._lanes[parameter] = [self._named(parameter.dtype, text, parameter.name)]
        # Slang gathers these into one struct. Of a struct that is given, it would copy the whole for each field.
        fields += [f"uint word{number}" for number in range(-(-end // 8) * 2)]
        shared = list(self._declare_pools())
        prologue, self._before = self._before, []
        body = self._block(self._trace.body)
        given = ["uint3 group : SV_GroupID", "uint3 item : SV_GroupThreadID", *(f"uniform {each}" for each in fields)]
        lines = [
            " ".join([_WRITTEN, *map(str, sorted(accesses_in(self._trace, buffers).written))]),
            *shared,
            *(line for function in self._functions.values() for line in function),
            f'[shader("compute")] [numthreads({self._trace.group_size}, 1, 1)]',
            f"void {name}{self._suffix}({', '.join(given)}) {{",
            *(f"  {line}" for line in prologue),
            *body,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _unrolling(self, count: int) -> str:
        return "[loop]" if count == 1 else f"[unroll({count})]" if count else "[unroll]"

    def _on_floats(self, name: str, form: str, dtype: DType, texts: list[str], *, is_opaque: bool = False) -> str:
        kind = self._type(dtype)
        function = self._helper(f"{name}_{kind}", kind, f"return {form}", *[kind] * len(texts), is_opaque=is_opaque)
        return f"{function}({', '.join(texts)})"

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        lines = list(self._own_lines(statement))
        before, self._before = self._before, []
        yield from before + lines

    def _own_lines(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(result, "spread", (value,)):
                self._lanes[result] = self._lanes_of(value) * result.width
            case ir.Let(result, "join", parts):
                self._lanes[result] = [lane for part in parts for lane in self._lanes_of(part)]
            case ir.Let(result, "lanes", (value,), chosen):
                self._lanes[result] = [self._lanes_of(value)[lane] for lane in cast(tuple[int, ...], chosen)]
            case ir.Let(result, "load", (pointer, index, valid), aligned):
                zero = f"{self._type_of(result)}(0)"
                self._lanes[result] = [self._named(result.dtype, zero, is_constant=False) for _ in range(result.width)]
                self._before.append(f"if ({self._text(valid)}) {{")
                loaded = self._load(pointer, index, result, bool(aligned))
                yield from (f"  {name} = {text};" for name, text in zip(self._lanes[result], loaded, strict=True))
                yield "}"
            case ir.Let(result, "function", _, name) if name in intrinsics.ACROSS_LANES:
                lines, self._lanes[result] = self._expanded(library.DEFINITIONS[str(name)], statement, whole=True)
                yield from lines
            case ir.Let(result, _, _, _, mutable):
                named = partial(self._named, self._held_as(result), is_constant=not (mutable or result.space))
                self._lanes[result] = [named(text, result.name) for text in self._values(statement)]
            case ir.Assign(variable, value):
                pairs = zip(self._lanes_of(variable), self._lanes_of(value), strict=True)
                yield from (f"{name} = {text};" for name, text in pairs)
            case ir.Store(pointer, index, value, aligned):
                yield from self._store(pointer, index, value, aligned)
            case ir.Cooperation():
                yield self._cooperation(statement)
            case ir.Escapable(body):
                label = self._labels[statement] = f"end{len(self._labels)}"
                yield from [f"{label}: for (;;) {{", *self._block(body), "  break;", "}"]
            case ir.Escape(target):
                yield f"break {self._labels[target]};"
            case ir.Fence():
                yield "AllMemoryBarrier();"
            case ir.Barrier(orders_global):
                yield f"{'All' if orders_global else 'Group'}MemoryBarrierWithGroupSync();"
            case ir.Prefetch() | ir.FreeRegisters():
                pass
            case _:
                yield from super()._statement(statement)

    def _values(self, let: ir.Let) -> list[str]:
        """The text of each lane."""
        result, operands = let.result, let.operands
        if let.operation == "load":
            return self._load(operands[0], operands[1], result, bool(let.detail))
        if let.operation == "atomic":
            return [self._atomic(str(let.detail), operands[0], operands[1:])]
        if let.operation == "reinterpret":
            # Words that are cut and joined again stay whole, so that nothing waits for their load before their store.
            source = self._uncut[result] = self._uncut.get(operands[0], operands[0])
            return self._recut(self._lanes_of(source), source.dtype, result.dtype)
        if any(each.space for each in (result, *operands)) and let.operation not in ("copy", "select"):
            return [self._pointer_arithmetic(let)]
        lanes = [self._lanes_of(each) * (result.width // each.width) for each in operands]
        return [self._expression(let, [each[lane] for each in lanes]) for lane in range(result.width)]

    def _expression(self, let: ir.Let, texts: list[str]) -> str:
        operation, kind = let.operation, self._type_of(let.result)
        dtype = let.operands[-1].dtype if let.operands else int32
        match operation:
            case "multiply_add" if not dtype.is_float:
                return super()._expression(let, texts)
            case "multiply_add":
                return self._on_floats("fused", "fma(a, b, c)", dtype, texts)
            case _ if operation in _FORMS:
                return _FORMS[operation].format(*texts)
            case "function":
                return self._function(str(let.detail), let, texts)
            case "float_to_half" if self._capabilities.rounds_to_half:
                return f"bit_cast<uint16_t>(half({texts[0]}))"
            case "float_to_half":
                return self._call(operation, library.exact.float_to_half, let, texts)
            case "convert":
                through_word = dtype.is_float and let.result.dtype.size < 4
                return f"{kind}(int({texts[0]}))" if through_word else f"{kind}({texts[0]})"
            case "/" if dtype.is_float and not _is_power_of_two(let.operands[1]):
                return self._call("divide", library.exact.divide, let, texts)
            case "+" | "-" if dtype.is_float:
                # Slang would take x - x for 0, and x + 0 for x. That is wrong for infinities, NaN and -0.
                name = "sum" if operation == "+" else "difference"
                return self._on_floats(name, f"a {operation} b", dtype, texts, is_opaque=True)
            case "%" if dtype.kind == "signed":
                # Vulkan leaves the remainder of a negative number open.
                return "{0} - {0} / {1} * {1}".format(*texts)
            case "<<" | ">>":
                # As in C, narrow numbers are widened first. As in OpenCL, the count wraps around.
                wide, last = ("int", 31) if dtype.size < 4 else (kind, 8 * dtype.size - 1)
                known = let.operands[1].literal
                count = f"(int({texts[1]}) & {last})" if known is None else int(known) & last
                return f"{kind}({wide}({texts[0]}) {operation} {count})"
            case _ if dtype is bool_ and operation in _LOGIC:
                return _LOGIC[operation].format(*texts)
            case _ if dtype is bool_ and operation in COMPARISONS | {"+", "-", "*"}:
                return f"bool(int({texts[0]}) {operation} int({texts[1]}))"
        return super()._expression(let, texts)

    def _function(self, name: str, let: ir.Let, texts: list[str]) -> str:
        dtype = let.operands[0].dtype
        forms = _ON_ANY_FLOAT if dtype.is_float else {} if dtype is bool_ else _ON_INTEGERS
        if form := forms.get(name) or (dtype is float32 and _ON_FLOAT32.get(name)):
            return form.format(*texts)
        if name == "fma" and not self._capabilities.splits_fma:
            return self._on_floats("fused", "fma(a, b, c)", dtype, texts)
        definition = library.DEFINITIONS.get(name) or partial(library.CONVERSIONS[name], let.result.dtype)
        return self._call(name, definition, let, texts)

    def _call(self, name: str, definition: Callable[..., Value], let: ir.Let, texts: list[str]) -> str:
        name = "_".join([name, *dict.fromkeys(each.dtype.name for each in (*let.operands, let.result))]) + self._suffix
        if name not in self._functions:
            body, (result,) = self._expanded(definition, let, whole=False)
            signature = ", ".join(f"{self._type_of(each)} operand{at}" for at, each in enumerate(let.operands))
            self._functions[name] = [f"{self._type_of(let.result)} {name}({signature}) {{", *body]
            self._functions[name] += [f"  return {result};", "}"]
        return f"{name}({', '.join(texts)})"

    def _expanded(self, definition: Callable[..., Value], let: ir.Let, *, whole: bool) -> tuple[list[str], list[str]]:
        """The lines of a definition and its result: for the statement's own operands, or else for one lane's."""
        operands = [Value(each.dtype, each.width if whole else 1) for each in let.operands]
        for at, (operand, given) in enumerate(zip(operands, let.operands, strict=True)):
            self._lanes[operand] = self._lanes_of(given) if whole else [f"operand{at}"]
        with ir.tracing(self._trace.group_size) as trace:
            result = definition(*operands).to(let.result.dtype).spread(let.result.width if whole else 1)
        before, self._before = self._before, []
        lines, self._before = self._block(trace.body), before
        return lines, self._lanes_of(result)

"""How Slang spells types, literals and values. A vector is a list of its lanes, as GPUs compute it.

Slang is slow to resolve generic functions and casts, so the commonest stand in small functions of the kernel's own.
"""

from __future__ import annotations

import struct
from typing import cast

from anygpu.lang import ir
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dtypes import DType, bool_, float32, float64, int32, uint32, uint64


class SlangValues(Printer):
    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        super().__init__(trace, capabilities, suffix)
        self._lanes: dict[ir.Symbol, list[str]] = {}
        #: The source of each function that is called, after those that it calls.
        self._functions: dict[str, list[str]] = {}
        #: The lines that the present statement needs before its own.
        self._before: list[str] = []

    def _type(self, dtype: DType) -> str:
        self.uses_float64 |= dtype is float64
        plain = {bool_: "bool", int32: "int", uint32: "uint", float32: "float", float64: "double"}
        return plain.get(dtype) or f"{dtype.name}_t"

    def _held_as(self, symbol: ir.Symbol) -> DType:
        return uint64 if symbol.space == "global" else int32 if symbol.space else symbol.dtype

    def _type_of(self, symbol: ir.Symbol) -> str:
        return self._type(self._held_as(symbol))

    def _literal(self, symbol: ir.Symbol) -> str:
        number, dtype, kind = cast(float, symbol.literal), symbol.dtype, self._type(symbol.dtype)
        if dtype is bool_:
            return "true" if number else "false"
        if dtype is float32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        if dtype is int32 and number > dtype.lowest:
            return f"({number})" if number < 0 else str(number)
        if dtype is float32 and (1e-30 < abs(number) < 1e30 or repr(number) == "0.0"):
            return f"({number:#.9g}f)" if number < 0 else f"{number:#.9g}f"
        if dtype.is_float:
            bits = int.from_bytes(struct.pack("<d" if dtype is float64 else "<f", number), "little")
            return f"bit_cast<{kind}>({bits:#x}u{'ll' * (dtype is float64)})"
        text = f"{int(number) % (1 << 8 * dtype.size)}u{'ll' * (dtype.size == 8)}"
        return text if dtype in (uint32, uint64) else f"{kind}({text})"

    def _lanes_of(self, symbol: ir.Symbol) -> list[str]:
        return self._lanes.get(symbol) or [super()._text(symbol)] * symbol.width

    def _text(self, symbol: ir.Symbol) -> str:
        return self._lanes_of(symbol)[0]

    def _fresh(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}_{self._counts[name] - 1}"

    def _named(self, dtype: DType, text: str, name: str = "t", *, is_constant: bool = True) -> str:
        name = self._fresh(name)
        # Slang would try to evaluate a `const`, and gives up with an error on a long chain of them.
        self._before.append(f"{'let' if is_constant else 'var'} {name}: {self._type(dtype)} = {text};")
        return name

    def _helper(self, name: str, result: str, body: str, *kinds: str, is_opaque: bool = False) -> str:
        """Names a function of `a`, `b` and `c`. Slang inlines it, unless it is opaque; then only the driver does."""
        name, signature = name + self._suffix, ", ".join(map("{} {}".format, kinds, "abc"))
        self._functions[name] = [f"{'' if is_opaque else '[ForceInline] '}{result} {name}({signature}) {{ {body}; }}"]
        return name

    def _as(self, dtype: DType, text: str, source: DType) -> str:
        """Converts between integers, and else keeps the bits."""
        if dtype is source:
            return text
        kind = self._type(dtype)
        return f"bit_cast<{kind}>({text})" if dtype.is_float or source.is_float else f"{kind}({text})"

    def _recut(self, lanes: list[str], source: DType, target: DType) -> list[str]:
        """The same bits in lanes of another type."""
        if source.size == target.size:
            return [self._as(target, lane, source) for lane in lanes]
        lanes, kind = [self._as(source.bits, lane, source) for lane in lanes], self._type(target.bits)
        if source.size > target.size:
            shifts = range(0, 8 * source.size, 8 * target.size)
            cut = [f"{kind}({lane} >> {shift})" for lane in lanes for shift in shifts]
        else:
            count = target.size // source.size
            parts = [f"{kind}({lane}) << {8 * source.size * (at % count)}" for at, lane in enumerate(lanes)]
            cut = [f"{kind}({' | '.join(parts[at : at + count])})" for at in range(0, len(parts), count)]
        return [self._as(target, lane, target.bits) for lane in cut]

"""Slang from which its compiler makes right source for Metal.

That compiler prints its expressions as they stand, although Metal's rules are those of C++. So a few are spelled out
here, as functions whose body is Metal's text.
"""

from __future__ import annotations

from collections.abc import Iterator

from anygpu.lang import ir
from anygpu.lang.dialects.slang import Slang
from anygpu.lang.dtypes import DType, bool_

_BOTH_SPACES = "mem_flags::mem_device | mem_flags::mem_threadgroup"
FENCE = f"atomic_thread_fence({_BOTH_SPACES}, memory_order_seq_cst, thread_scope_device)"


class SlangForMetal(Slang):
    def _verbatim(self, result: str, name: str, parameters: str, text: str) -> str:
        name += self._suffix
        self._functions.setdefault(name, [f'{result} {name}({parameters}) {{ __intrinsic_asm "{text}"; }}'])
        return name

    def _narrowed(self, dtype: DType, text: str) -> str:
        """Metal computes on integers of 8 and 16 bits as on `int`, so they would neither wrap nor keep their type."""
        if dtype.size >= 4 or dtype.is_float or dtype is bool_:
            return text
        kind = self._type(dtype)
        return f"{self._verbatim(kind, f'as_{dtype.name}', f'{kind} number', '$TR($0)')}({text})"

    def _named(self, dtype: DType, text: str, name: str = "t", *, is_constant: bool = True) -> str:
        return super()._named(dtype, self._narrowed(dtype, text), name, is_constant=is_constant)

    def _literal(self, symbol: ir.Symbol) -> str:
        return self._narrowed(symbol.dtype, super()._literal(symbol))

    def _own_lines(self, statement: ir.Statement) -> Iterator[str]:
        if isinstance(statement, ir.Fence):
            # Slang's own fence becomes a barrier, which all work-items would have to reach.
            yield f"{self._verbatim('void', 'fence', '', FENCE)}();"
        else:
            yield from super()._own_lines(statement)

"""Fields of packed words, and the tables of 16 numbers that four-bit codes select from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from anygpu.lang import ir
from anygpu.lang.control import assembly, barrier, group_size, thread_id, when
from anygpu.lang.dtypes import DType, bfloat16, float32, int32, uint8, uint32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, lane_numbers, let, literal, vector

ENTRIES = 16
#: Interleaving takes the first or the last eight of 16 bytes. In this order, each word's own bytes come back to it.
_BEFORE_INTERLEAVING = 0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A

#: From codes to their numbers.
Entries = Callable[[Value], Value]


class BitField(NamedTuple):
    """An integer that still lies in its word of 32 bits."""

    word: Value
    shift: int
    bits: int
    is_signed: bool

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        return self.lowest + (1 << self.bits) - 1

    def number(self) -> Value:
        if self.is_signed:
            return (self.word << 32 - self.shift - self.bits).view(int32) >> 32 - self.bits
        return (self.word >> self.shift & self.highest).view(int32)

    def as_float(self) -> Value:
        if self.word.width > 1:
            return self.number().to(float32)
        # GPUs convert slowly. So the field becomes the low digits of 2²³, which is then taken away.
        digits = self.word >> self.shift & (1 << self.bits) - 1
        return (digits ^ 0x4B000000 - self.lowest).view(float32) - float((1 << 23) - self.lowest)


class Table(Protocol):
    def at(self, code: Value | BitField) -> Value: ...


class _Stored(NamedTuple):
    entries: Pointer

    def at(self, code: Value | BitField) -> Value:
        return self.entries.gather(code.number() if isinstance(code, BitField) else code.to(int32))


class _ByBytes(NamedTuple):
    """For PTX, whose `prmt` takes a code's offset out of its word in one instruction, where C takes three."""

    stored: _Stored

    def at(self, code: Value | BitField) -> Value:
        if not isinstance(code, BitField):
            return self.stored.at(code)
        byte, shift = divmod(code.shift, 8)
        offsets = (code.word >> shift - 2 if shift > 2 else code.word << 2 - shift) & code.highest * 0x04040404
        (offset,) = assembly(f"prmt.b32 %0, %1, 0, 0x444{byte};", offsets, results=[uint32])
        return (self.stored.entries.view(uint8) + offset).view(float32)[0]


def _permuted(mnemonic: str, first: Value, second: Value) -> Value:
    return let(uint32, 8, "permute_bytes", first, second, detail=mnemonic)


class _InRegisters:
    """A register for each byte of the entries. AVX2's `vpshufb` then looks up that byte for 32 codes at once."""

    def __init__(self, entries: Value, dtype: DType, stored: _Stored) -> None:
        bytes_ = (2, 3) if dtype is bfloat16 else (2, 3, 0, 1)
        planes = [(entries.view(uint32) >> 8 * byte).to(uint8).view(uint32) for byte in bytes_]
        self._planes, self._stored = [vector([plane, plane]) for plane in planes], stored
        self._halves = functools.cache(self._looked_up)

    def _looked_up(self, word: Value, shift: int, mask: int, upper: bool) -> list[Value]:
        """For two of each word's bytes, the entries' high 16 bits side by side; and then any low ones."""
        order = vector([literal(each, uint32) for each in _BEFORE_INTERLEAVING * 2])
        codes = _permuted("vpshufb", word, order) >> shift & mask * 0x01010101
        found = [_permuted("vpshufb", plane, codes) for plane in self._planes]
        mnemonic = "vpunpckhbw" if upper else "vpunpcklbw"
        return [_permuted(mnemonic, *found[at : at + 2]) for at in range(0, len(found), 2)]

    def at(self, code: Value | BitField) -> Value:
        field = code if isinstance(code, BitField) else BitField(code.to(uint32), 0, 4, False)
        if field.word.width != 8:
            return self._stored.at(code)
        byte, shift = divmod(field.shift, 8)
        high, *low = self._halves(field.word, shift, field.highest, byte >= 2)
        bits = high & 0xFFFF0000 if byte % 2 else high << 16
        for rest in low:
            bits |= rest >> 16 if byte % 2 else rest & 0xFFFF
        return bits.view(float32)


def _private(entries: Entries, dtype: DType, permutes: bool) -> Table:
    stored, values = _Stored(array("private", float32, ENTRIES, "table")), entries(lane_numbers(ENTRIES))
    stored.entries.store(0, values, aligned=True)
    return _InRegisters(values, dtype, stored) if permutes else stored


def tables_of(sources: Sequence[tuple[Entries, DType]], permutes: bool) -> list[Table]:
    """Each dtype holds its table's entries exactly. The whole workgroup must call this."""
    if group_size() == 1 or not sources:
        return [_private(*each, permutes) for each in sources]
    # Sixteen words lie in as many banks, so no look-up waits for another.
    tables = [_Stored(array("local", float32, ENTRIES, "table")) for _ in sources]
    with when(thread_id() < ENTRIES):
        for table, (entries, _) in zip(tables, sources, strict=True):
            table.entries[thread_id()] = entries(thread_id())
    barrier()
    return [*map(_ByBytes, tables)] if ir.current_trace().packs_bfloat16 else [*tables]

"""Adds to a SPIR-V module what holds a driver to IEEE arithmetic. Slang leaves this out even in its precise mode."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_HEADER_WORDS = 5
_OP_EXT_INST, _OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY, _OP_DECORATE = 12, 15, 16, 17, 71
#: Negation, sum, difference, product and quotient.
_FLOAT_ARITHMETIC = frozenset({127, 129, 131, 133, 136})
_FMA, _NO_CONTRACTION = 50, 42


class Mode(NamedTuple):
    number: int
    capability: int


KEEPS_SUBNORMALS, KEEPS_SPECIAL_VALUES, ROUNDS_TO_EVEN = Mode(4459, 4464), Mode(4461, 4466), Mode(4462, 4467)


def _instruction(opcode: int, *operands: int) -> array[int]:
    return array("I", [(len(operands) + 1) << 16 | opcode, *operands])


def _instructions(words: array[int]) -> Iterator[tuple[int, int]]:
    """The position and the opcode of each."""
    at = _HEADER_WORDS
    while at < len(words):
        yield at, words[at] & 0xFFFF
        at += words[at] >> 16


def _first(words: array[int], wanted: int) -> int:
    return next(at for at, opcode in _instructions(words) if opcode == wanted)


def as_written(module: bytes) -> bytes:
    """Forbids fusing and reordering. Mesa would otherwise take (a + b) - a for b."""
    words, decorations = array("I", module), array("I")
    for at, opcode in _instructions(words):
        if opcode in _FLOAT_ARITHMETIC or (opcode == _OP_EXT_INST and words[at + 4] == _FMA):
            decorations += _instruction(_OP_DECORATE, words[at + 2], _NO_CONTRACTION)
    if decorations:
        at = _first(words, _OP_DECORATE)
        words[at:at] = decorations
    return words.tobytes()


def with_modes(module: bytes, modes: Sequence[tuple[Mode, int]]) -> bytes:
    """Each mode comes with the bits of the floats that it is for. The module has one entry point."""
    words = array("I", module)
    at = _first(words, _OP_ENTRY_POINT)
    entry, end = words[at + 2], at + (words[at] >> 16)
    for mode, bits in modes:
        words[end:end] = _instruction(_OP_EXECUTION_MODE, entry, mode.number, bits)
    for mode in dict(modes):
        words[_HEADER_WORDS:_HEADER_WORDS] = _instruction(_OP_CAPABILITY, mode.capability)
    return words.tobytes()

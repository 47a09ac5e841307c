"""Adds to a SPIR-V module the modes without which a driver may ignore NaN, infinity and subnormal numbers."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

_HEADER_WORDS = 5
_OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY = 15, 16, 17


class Mode(NamedTuple):
    number: int
    capability: int


KEEPS_SUBNORMALS, KEEPS_SPECIAL_VALUES, ROUNDS_TO_EVEN = Mode(4459, 4464), Mode(4461, 4466), Mode(4462, 4467)


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def with_modes(module: bytes, modes: Sequence[tuple[Mode, int]]) -> bytes:
    """Each mode comes with the bits of the floats that it is for. The module has one entry point."""
    words, at = array("I", module), _HEADER_WORDS
    while words[at] & 0xFFFF != _OP_ENTRY_POINT:
        at += words[at] >> 16
    entry, end = words[at + 2], at + (words[at] >> 16)
    settings = [word for mode, bits in modes for word in _instruction(_OP_EXECUTION_MODE, entry, mode.number, bits)]
    needed = [word for mode in dict(modes) for word in _instruction(_OP_CAPABILITY, mode.capability)]
    words[end:end] = array("I", settings)
    words[_HEADER_WORDS:_HEADER_WORDS] = array("I", needed)
    return words.tobytes()

"""Adds to a SPIR-V module what Slang leaves out: IEEE arithmetic, and the order of accesses around barriers.

Modules are stored as Slang made them, and patched as they are loaded. Each has one entry point.
"""

from __future__ import annotations

from array import array
from collections.abc import Container, Sequence
from itertools import chain
from typing import NamedTuple

_HEADER_WORDS, _ID_BOUND = 5, 3
_EXT_INST, _MEMORY_MODEL, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 12, 14, 15, 16, 17
_TYPE_POINTER, _CONSTANT, _FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = 32, 43, 54, 59, 71, 72
_CONTROL_BARRIER, _MEMORY_BARRIER = 224, 225
#: Negation, sum, difference, product and quotient.
_FLOAT_ARITHMETIC = frozenset({127, 129, 131, 133, 136})
#: A variable, three kinds of access chain, and two casts.
_MAKING_POINTERS = frozenset({_VARIABLE, 65, 66, 67, 120, 124})
#: Loads and stores, plain and of cooperative matrices: the positions of the pointer, and of the access's flags.
_ACCESSES = {61: (3, 4), 62: (1, 3), 4457: (3, 6), 4458: (1, 5)}
_FMA = 50
_BINDING, _DESCRIPTOR_SET, _OFFSET, _NO_CONTRACTION = 33, 34, 35, 42
_UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _PHYSICAL_BUFFER = 2, 4, 9, 5349
_VULKAN_MODEL, _MODEL_CAPABILITIES = 3, (5345, 5346)
_ORDERS_BUFFERS, _AVAILABLE_AND_VISIBLE, _NON_PRIVATE = 0x40, 0x6000, 0x20


class Mode(NamedTuple):
    number: int
    capability: int


KEEPS_SUBNORMALS, KEEPS_SPECIAL_VALUES, ROUNDS_TO_EVEN = Mode(4459, 4464), Mode(4461, 4466), Mode(4462, 4467)


class Module:
    """Each instruction is a list of its opcode and its operands."""

    def __init__(self, code: bytes) -> None:
        words, at = array("I", code).tolist(), _HEADER_WORDS
        self._header, self.instructions = words[:at], []
        while at < len(words):
            end = at + (words[at] >> 16)
            words[at] &= 0xFFFF
            self.instructions.append(words[at:end])
            at = end

    def __bytes__(self) -> bytes:
        counted = ([len(each) << 16 | each[0], *each[1:]] for each in self.instructions)
        return array("I", chain(self._header, *counted)).tobytes()

    def _all(self, opcodes: Container[int]) -> list[list[int]]:
        return [each for each in self.instructions if each[0] in opcodes]

    def _first(self, *opcodes: int) -> int:
        return next(at for at, each in enumerate(self.instructions) if each[0] in opcodes)

    def _insert(self, at: int, instructions: Sequence[list[int]]) -> None:
        self.instructions[at:at] = instructions

    def _decorate(self, decorations: Sequence[tuple[int, ...]]) -> None:
        if decorations:
            self._insert(self._first(_DECORATE, _MEMBER_DECORATE), [[_DECORATE, *each] for each in decorations])

    def _require(self, capabilities: Sequence[int]) -> None:
        self._insert(0, [[_CAPABILITY, each] for each in dict.fromkeys(capabilities)])

    def keep_arithmetic(self, modes: Sequence[tuple[Mode, int]]) -> None:
        """Sets these modes, each for floats of so many bits, and forbids fusing and reordering.

        Mesa would otherwise take (a + b) - a for b.
        """
        fused = [each for each in self._all({_EXT_INST}) if each[4] == _FMA]
        self._decorate([(each[2], _NO_CONTRACTION) for each in self._all(_FLOAT_ARITHMETIC) + fused])
        entry = self.instructions[at := self._first(_ENTRY_POINT)][2]
        self._insert(at + 1, [[_EXECUTION_MODE, entry, mode.number, bits] for mode, bits in modes])
        self._require([mode.capability for mode, _ in modes])

    def order_accesses(self) -> None:
        """Makes barriers cover loads and stores through addresses, as those of OpenCL and CUDA do.

        That takes Vulkan's own memory model, in which each access must opt in, those to local memory too.
        A barrier at which a group meets orders only that group's accesses.
        """
        (model,), barriers = self._all({_MEMORY_MODEL}), self._all({_CONTROL_BARRIER, _MEMORY_BARRIER})
        constants = {each[2]: each for each in self._all({_CONSTANT})}
        if model[2] != _VULKAN_MODEL and not any(constants[each[-1]][3] & _ORDERS_BUFFERS for each in barriers):
            return
        model[2] = _VULKAN_MODEL
        self._require(_MODEL_CAPABILITIES)
        stronger: dict[int, list[int]] = {}
        for barrier in barriers:
            _, kind, old, semantics = constants[barrier[-1]]
            if old not in stronger:
                stronger[old] = [_CONSTANT, kind, self._header[_ID_BOUND], semantics | _AVAILABLE_AND_VISIBLE]
                self._header[_ID_BOUND] += 1
            barrier[-1] = stronger[old][2]
            if barrier[0] == _CONTROL_BARRIER:
                barrier[2] = barrier[1]
        self._insert(self._first(_FUNCTION), [*stronger.values()])
        kinds = {each[1] for each in self._all({_TYPE_POINTER}) if each[2] in (_WORKGROUP, _PHYSICAL_BUFFER)}
        shared = {each[2] for each in self._all(_MAKING_POINTERS) if each[1] in kinds}
        for access in self._all(_ACCESSES):
            pointer, flags = _ACCESSES[access[0]]
            if access[pointer] in shared:
                access += [0] * (len(access) == flags)
                access[flags] |= _NON_PRIVATE

    def limit_push_constants(self, byte_count: int) -> None:
        """Takes arguments that are longer than this from the uniform buffer at the first binding of the first set."""
        pointed_at = {each[3] for each in self._all({_TYPE_POINTER}) if each[2] == _PUSH_CONSTANT}
        offsets = (each[4] for each in self._all({_MEMBER_DECORATE}) if each[1] in pointed_at and each[3] == _OFFSET)
        if max(offsets, default=0) < byte_count:
            return
        for kind in self._all({_TYPE_POINTER}):
            kind[2] = _UNIFORM if kind[2] == _PUSH_CONSTANT else kind[2]
        for variable in self._all({_VARIABLE}):
            if variable[3] == _PUSH_CONSTANT:
                variable[3] = _UNIFORM
                self._decorate([(variable[2], _DESCRIPTOR_SET, 0), (variable[2], _BINDING, 0)])

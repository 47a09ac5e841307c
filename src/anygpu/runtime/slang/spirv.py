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
_TYPE_BOOL, _TYPE_INT, _TYPE_VECTOR, _TRUE, _LOAD, _ACCESS_CHAIN, _EXTRACT = 20, 21, 23, 41, 61, 65, 81
_TO_ADDRESS, _TO_POINTER, _SELECT, _DIFFERS, _LABEL, _BALLOT = 117, 120, 169, 171, 248, 339
_CONTROL_BARRIER, _MEMORY_BARRIER = 224, 225
#: Negation, sum, difference, product and quotient.
_FLOAT_ARITHMETIC = frozenset({127, 129, 131, 133, 136})
#: A variable, three kinds of access chain, and two casts.
_MAKING_POINTERS = frozenset({_VARIABLE, _ACCESS_CHAIN, 66, 67, _TO_POINTER, 124})
#: Loads and stores, plain and of cooperative matrices: the positions of the pointer, and of the access's flags.
_ACCESSES = {_LOAD: (3, 4), 62: (1, 3), 4457: (3, 6), 4458: (1, 5)}
_FMA = 50
_BINDING, _DESCRIPTOR_SET, _OFFSET, _NO_CONTRACTION = 33, 34, 35, 42
_UNIFORM, _WORKGROUP, _PUSH_CONSTANT, _PHYSICAL_BUFFER = 2, 4, 9, 5349
_VULKAN_MODEL, _MODEL_CAPABILITIES = 3, (5345, 5346)
_SUBGROUP, _BALLOT_CAPABILITY = 3, 64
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

    def _new_id(self) -> int:
        self._header[_ID_BOUND] += 1
        return self._header[_ID_BOUND] - 1

    def _type(self, opcode: int, *operands: int) -> int:
        for each in self._all({opcode}):
            if each[2:] == [*operands]:
                return each[1]
        self._insert(self._first(_FUNCTION), [[opcode, made := self._new_id(), *operands]])
        return made

    def _constant(self, opcode: int, kind: int, *words: int) -> int:
        self._insert(self._first(_FUNCTION), [[opcode, kind, made := self._new_id(), *words]])
        return made

    def _pointers(self, *storages: int) -> dict[int, int]:
        """The type of each pointer into these classes of storage."""
        kinds = {each[1] for each in self._all({_TYPE_POINTER}) if each[2] in storages}
        return {each[2]: each[1] for each in self._all(_MAKING_POINTERS) if each[1] in kinds}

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
        stronger = {
            old: self._constant(_CONSTANT, constants[old][1], constants[old][3] | _AVAILABLE_AND_VISIBLE)
            for old in sorted({each[-1] for each in barriers})
        }
        for barrier in barriers:
            barrier[-1] = stronger[barrier[-1]]
            if barrier[0] == _CONTROL_BARRIER:
                barrier[2] = barrier[1]
        shared = self._pointers(_WORKGROUP, _PHYSICAL_BUFFER)
        for access in self._all(_ACCESSES):
            pointer, flags = _ACCESSES[access[0]]
            if access[pointer] in shared:
                access += [0] * (len(access) == flags)
                access[flags] |= _NON_PRIVATE

    def guard_loads(self) -> None:
        """Where no work-item is active, makes loads read from the first argument, which must be a valid address.

        lavapipe runs short branches that nobody takes, and a loop's body after all have left it. It masks the loads
        there only if their addresses differ between work-items, so one beyond a buffer's end could end the process.
        """
        if not (pointers := self._pointers(_PHYSICAL_BUFFER)):
            return
        self._require([_BALLOT_CAPABILITY])
        truth, word, wide = self._type(_TYPE_BOOL), self._type(_TYPE_INT, 32, 0), self._type(_TYPE_INT, 64, 0)
        votes, field = self._type(_TYPE_VECTOR, word, 4), self._type(_TYPE_POINTER, _PUSH_CONSTANT, wide)
        zero, scope = (self._constant(_CONSTANT, word, each) for each in (0, _SUBGROUP))
        yes, arguments = self._constant(_TRUE, truth), next(iter(self._pointers(_PUSH_CONSTANT)))
        old, self.instructions, is_active = self.instructions, [], 0

        def emit(opcode: int, kind: int, *operands: int) -> int:
            self.instructions.append([opcode, kind, made := self._new_id(), *operands])
            return made

        for each in old:
            if each[0] == _LABEL:
                is_active = 0
            elif each[0] == _LOAD and each[3] in pointers:
                if not is_active:
                    is_active = emit(_DIFFERS, truth, emit(_EXTRACT, word, emit(_BALLOT, votes, scope, yes), 0), zero)
                    safe = emit(_LOAD, wide, emit(_ACCESS_CHAIN, field, arguments, zero))
                address = emit(_SELECT, wide, is_active, emit(_TO_ADDRESS, wide, each[3]), safe)
                each[3] = emit(_TO_POINTER, pointers[each[3]], address)
            self.instructions.append(each)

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

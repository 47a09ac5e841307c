"""Runs a prologue's instructions in the kernel language, for a run of neighbouring elements.

The places within the run are known while tracing. So whatever several elements share, such as a word or a scale, is
computed once, and a choice between pieces costs nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from anygpu.compiler.combines import multiply, shift_right
from anygpu.compiler.expressions import Cast
from anygpu.compiler.instructions import Form
from anygpu.lang.arguments import Buffer
from anygpu.lang.dtypes import DType, bool_, float32, uint32
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.computed import Place, Scaled
from anygpu.lang.tables import BitField, Table, tables_of
from anygpu.lang.values import Int, Value, as_value, encode_half, literal, minimum, vector, where
from anygpu.lang.view import is_below

#: For each lane, its element's place in the run. There is only one if all lanes agree.
Lanes = tuple[int, ...]
Result = Value | BitField

_PREFETCH_BYTES = 33 * 64
#: The digits that tell eight neighbours apart.
_NEIGHBOURS = 7


class Source(NamedTuple):
    buffer: Buffer
    #: On GPUs, the bytes that its addresses are multiples of, apart from their baked steps.
    alignment: int


class Instruction(NamedTuple):
    kind: Literal["apply", "constant", "literal", "code", "load", "piece", "quotient", "remainder", "position"]
    detail: Any
    dtype: DType
    operands: tuple[int, ...]
    #: Its steps follow the digits of a `Recipe`.
    form: Form | None
    #: A mask of the digits that it changes with.
    moves: int


class Tabulated(NamedTuple):
    """An instruction that depends on nothing but a code of up to four bits."""

    number: int
    code: int
    #: The first instruction that has the same table.
    first: int


class Prologue(NamedTuple):
    """The last instruction gives the element."""

    instructions: tuple[Instruction, ...]
    tables: tuple[Tabulated, ...]
    period: int
    index_type: DType
    #: On CPUs, the lanes of a vector, and how many elements apart they are.
    width: int
    lane_step: int
    #: Whether tables are looked up by permuting bytes.
    permutes: bool

    def tabulate(self) -> dict[int, Table]:
        def entries(number: int, code: int, codes: Value) -> Value:
            reading = self.reading(Place(0, 0, 0), 1)
            return reading.given(code, minimum(codes, self.instructions[code].detail), number).spread(codes.width)

        codes = {number: code for number, code, first in self.tables if number == first}
        sources = [(functools.partial(entries, *each), self.instructions[each[0]].dtype) for each in codes.items()]
        made = dict(zip(codes, tables_of(sources, self.permutes), strict=True))
        return {number: made[first] for number, _, first in self.tables}

    def reading(self, place: Place, count: int, tables: dict[int, Table] | None = None) -> Reading:
        return Reading(self, place, count, tables or {})


class _Chunk(NamedTuple):
    """What one access loads for an instruction: `length` elements from `first` on."""

    number: int
    base: Lanes
    first: int
    length: int
    #: The places in the run that it serves, each with its element's offset.
    serves: list[tuple[int, int]]


def _collapsed(lanes: Sequence[int]) -> Lanes:
    return tuple(lanes[:1] if len(set(lanes)) == 1 else lanes)


def _is_zero(step: Int) -> bool:
    return isinstance(step, int) and step == 0


class Reading:
    """`count` elements along the fast axis, which must exist. It divides both the period and the place's start."""

    def __init__(self, prologue: Prologue, place: Place, count: int, tables: dict[int, Table]) -> None:
        self._prologue, self._instructions, self._count, self._tables = prologue, prologue.instructions, count, tables
        self._place = Place(*(as_value(each).to(prologue.index_type) for each in place))
        self._known_bits, self._bits = count.bit_length() - 1, prologue.period.bit_length() - 1
        self._codes, self._last = {number: code for number, code, _ in prologue.tables}, len(prologue.instructions) - 1
        self._results: dict[tuple[int, Lanes], Result] = {}
        self._shared: dict[Hashable, Any] = {}

    def given(self, code: int, codes: Value, number: int) -> Value:
        """An instruction's value for these codes."""
        self._results[code, (0,)] = codes
        return self._value(number, (0,))

    def fetch(self) -> list[Value]:
        """On a GPU, starts the loads whose addresses depend on no data, in the widest accesses that they allow."""
        registers = []
        for number, base, first, length, _ in self._chunks:
            dtype, address = self._instructions[number].dtype, self._base(number, base) + first
            loaded = self._pointer(number).view(dtype.bits).load(address, length, aligned=True)
            registers.append(loaded.view(uint32 if length * dtype.size >= 4 else dtype.bits))
        return registers

    def take(self, registers: Sequence[Value]) -> Reading:
        """Takes what `fetch` gave for the same place."""
        for (number, _, first, _, serves), register in zip(self._chunks, registers, strict=True):
            dtype = self._instructions[number].dtype
            elements = {offset: _element(register, offset - first, dtype) for offset in {each for _, each in serves}}
            self._results.update({(number, (at,)): elements[offset] for at, offset in serves})
        return self

    def scalars(self) -> list[Value]:
        return [self._value(self._last, (at,)) for at in range(self._count)]

    def halves(self, dtype: DType) -> list[Value]:
        """The elements' bits in half precision: in words, unless there is only one."""
        wide = []
        for at in range(self._count):
            last = self._instructions[number := self._outermost((at,))]
            rounds = (
                last.detail == Cast(dtype)
                and last.dtype is dtype
                and self._instructions[last.operands[0]].dtype.is_float
            )
            wide.append(
                self._value(last.operands[0] if rounds and number not in self._tables else number, (at,)).to(float32)
            )
        pairs = [encode_half(vector(wide[at : at + 2]), dtype) for at in range(0, self._count, 2)]
        return [pair.view(uint32) for pair in pairs] if self._count > 1 else pairs

    def _vectors(self) -> Iterator[Lanes]:
        width, step = self._prologue.width, self._prologue.lane_step
        for first, at in itertools.product(range(0, self._count, width * step), range(step)):
            yield tuple(range(first + at, first + width * step, step))

    def vectors(self) -> Iterator[Value]:
        """Of each `width * lane_step` neighbours, the vectors that begin with the first, the second, and so on."""
        return (self._value(self._last, lanes).spread(len(lanes)) for lanes in self._vectors())

    def factored(self) -> Iterator[Scaled]:
        """The `vectors`, with any factor that neighbours share kept apart. Those then give the same object."""
        for lanes in self._vectors():
            last = self._instructions[number := self._outermost(lanes)]
            shared = [each for each in last.operands if not self._instructions[each].moves & _NEIGHBOURS]
            if last.detail is multiply and shared and number not in self._tables:
                other = last.operands[last.operands[0] == shared[0]]
                yield Scaled(self._value(other, lanes).spread(len(lanes)), self._value(shared[0], lanes))
            else:
                yield Scaled(self._value(self._last, lanes).spread(len(lanes)), None)

    def _outermost(self, lanes: Lanes) -> int:
        """The last instruction that these lanes compute, leaving out known choices between pieces."""
        number = self._last
        while self._instructions[number].kind == "piece" and (chosen := self._chosen(number, lanes)) is not None:
            number = chosen
        return number

    def _own(self, number: int, lanes: Lanes) -> Lanes:
        return _collapsed([at & self._instructions[number].moves for at in lanes])

    def _value(self, number: int, lanes: Lanes) -> Value:
        result = self._result(number, lanes)
        return result.number().to(self._instructions[number].dtype) if isinstance(result, BitField) else result

    def _result(self, number: int, lanes: Lanes) -> Result:
        key = number, self._own(number, lanes)
        if key not in self._results:
            self._results[key] = self._evaluate(*key)
        return self._results[key]

    def _evaluate(self, number: int, lanes: Lanes) -> Result:
        kind, detail, dtype, operands, _, _ = self._instructions[number]
        if number in self._tables:
            return self._tables[number].at(self._result(self._codes[number], lanes))
        match kind:
            case "constant":
                return detail
            case "literal":
                return literal(detail, dtype)
            case "code":
                return self._result(operands[0], lanes)
            case "apply":
                if (shortcut := self._on_field(number, lanes)) is not None:
                    return shortcut
                return detail(*(self._value(each, lanes) for each in operands))
            case "load":
                return self._load(number, lanes)
            case "piece" if (chosen := self._chosen(number, lanes)) is not None:
                return self._result(chosen, lanes)
        index = self._index(number, lanes)
        if kind == "piece":
            return where(is_below(index, detail), *(self._value(each, lanes) for each in operands))
        if kind == "position":
            return index
        if isinstance(detail, Value):
            # The divisor is two to this power.
            return index & (1 << detail) - 1 if kind == "remainder" else index >> detail
        return vector([detail.divide(index[lane])[kind == "remainder"] for lane in range(index.width)])

    def _on_field(self, number: int, lanes: Lanes) -> Result | None:
        """Shifts, masks and conversions of a field leave it in its word."""
        _, function, dtype, operands, _, _ = self._instructions[number]
        if not (operands and isinstance(field := self._result(operands[0], lanes), BitField)):
            return None
        if isinstance(function, Cast):
            if dtype.is_float:
                # Half precision holds every byte exactly.
                return field.as_float() if dtype.computed_as is float32 and dtype.size > 1 else None
            return field if dtype.lowest <= field.lowest and field.highest <= dtype.highest else None
        kind, other, *_ = self._instructions[operands[-1]]
        if kind == "literal" and function is shift_right and 0 <= other < field.bits:
            return field._replace(shift=field.shift + other, bits=field.bits - other)
        if kind == "literal" and function is operator.and_ and 0 < other < 1 << field.bits and not other & other + 1:
            return field._replace(bits=other.bit_length(), is_signed=False)
        return None

    def _form(self, number: int) -> Form:
        form = self._instructions[number].form
        assert form is not None
        return form

    def _offset(self, number: int, at: int) -> int:
        """The part of a form that is known while tracing."""
        form = self._form(number)
        steps = (step for bit, step in enumerate(form.steps[: self._known_bits]) if at >> bit & 1)
        return sum(each for each in (form.constant, *steps) if isinstance(each, int))

    def _base_lanes(self, number: int, lanes: Lanes) -> Lanes:
        form = self._form(number)
        moves = [1 << bit for bit, step in enumerate(form.steps) if not isinstance(step, int)]
        mask = functools.reduce(operator.or_, (self._instructions[each].moves for each, _ in form.computed), sum(moves))
        return _collapsed([at & mask for at in lanes])

    def _base(self, number: int, lanes: Lanes) -> Value:
        """The rest of a form."""
        form, key = self._form(number), (number, lanes := self._base_lanes(number, lanes))
        if key not in self._shared:
            total = self._start(form)
            for bit, step in enumerate(form.steps[: self._known_bits]):
                if not isinstance(step, int):
                    total += vector([literal(at >> bit & 1, total.dtype) for at in lanes]) * step
            for each, step in form.computed:
                result = self._result(each, lanes)
                total += (result.number() if isinstance(result, BitField) else result).to(total.dtype) * step
            self._shared[key] = total
        return self._shared[key]

    def _start(self, form: Form) -> Value:
        batch, line, start = self._place
        total = literal(0, self._prologue.index_type) + (0 if isinstance(form.constant, int) else form.constant)
        for digit, step in zip((batch, line, start >> self._bits), form.steps[::-1], strict=False):
            total += digit * step
        bit = self._known_bits
        while bit < self._bits:
            step, run = form.steps[bit], 1
            while isinstance(step, int) and bit + run < self._bits and form.steps[bit + run] == step << run:
                run += 1
            total += 0 if _is_zero(step) else (as_value(start) >> bit & (1 << run) - 1) * step
            bit += run
        return total

    def _index(self, number: int, lanes: Lanes) -> Value:
        offsets = _collapsed([self._offset(number, at) for at in lanes])
        return self._base(number, lanes) + vector([literal(each, self._prologue.index_type) for each in offsets])

    def _chosen(self, number: int, lanes: Lanes) -> int | None:
        """The operand that a piece takes in all lanes, if that is known."""
        form, (_, count, _, operands, _, _) = self._form(number), self._instructions[number]
        is_baked = all(isinstance(each, int) for each in (count, form.constant, *form.steps)) and not form.computed
        if not is_baked or any(form.steps[self._known_bits :]):
            return None
        chosen = {operands[not 0 <= self._offset(number, at) < count] for at in lanes}
        return chosen.pop() if len(chosen) == 1 else None

    def _pointer(self, number: int) -> Pointer:
        return self._instructions[number].detail.buffer.view(self._instructions[number].dtype)

    def _load(self, number: int, lanes: Lanes) -> Result:
        """Vectors are only for CPUs, which may read a little beyond their elements."""
        dtype, pointer, base = self._instructions[number].dtype, self._pointer(number), self._base(number, lanes)
        offsets = [self._offset(number, at) for at in lanes]
        first, width, is_byte = offsets[0], len(lanes), dtype.size == 1 and dtype.kind in ("signed", "unsigned")
        relative = [offset - first for offset in offsets]
        if base.width > 1 or not all(0 <= each < 4 * width for each in relative) or width == 1:
            return pointer.gather(self._index(number, lanes))
        corner = first - self._offset(number, 0)
        if corner >= 0 and corner * dtype.size % 64 == 0:
            pointer.prefetch(base + (first + _PREFETCH_BYTES // dtype.size))
        if is_byte and corner >= 0 and relative == [*range(0, 4 * width, 4)]:
            key = number, base, first - corner % 4
            if key not in self._shared:
                self._shared[key] = (pointer + (base + key[2])).view(uint32).load(0, width)
            return BitField(self._shared[key], 8 * (corner % 4), 8, dtype.kind == "signed")
        if max(relative) >= 16:
            return pointer.gather(self._index(number, lanes))
        loaded = pointer.load(base + first, 1 << max(relative).bit_length())[relative]
        return BitField(loaded.to(uint32), 0, 8, False) if is_byte and dtype.kind == "unsigned" else loaded

    def _reads_data(self, number: int) -> bool:
        kind, _, _, operands, form, _ = self._instructions[number]
        return kind == "load" or any(map(self._reads_data, (*operands, *dict(form.computed if form else ()))))

    @functools.cached_property
    def _chunks(self) -> list[_Chunk]:
        wanted: dict[int, set[int]] = defaultdict(set)
        wanted[self._last] = set(range(self._count))
        groups: dict[tuple[int, Lanes], list[tuple[int, int]]] = defaultdict(list)
        for number in range(self._last, -1, -1):
            kind, _, _, operands, form, moves = self._instructions[number]
            computed = [each for each, _ in form.computed] if form else []
            is_direct = kind == "load" and not any(map(self._reads_data, computed))
            for at in sorted({each & moves for each in wanted[number]}):
                if is_direct:
                    groups[number, self._base_lanes(number, (at,))].append((at, self._offset(number, at)))
                chosen = self._chosen(number, (at,)) if kind == "piece" else None
                for each in (*operands, *computed) if chosen is None else (chosen,):
                    wanted[each].add(at)
        return [chunk for (number, base), serves in groups.items() for chunk in self._cut(number, base, serves)]

    def _cut(self, number: int, base: Lanes, serves: list[tuple[int, int]]) -> Iterator[_Chunk]:
        """Into aligned accesses that read nothing else."""
        size, offsets = self._instructions[number].dtype.size, {offset for _, offset in serves}
        steps = (step for step in self._form(number).steps[self._known_bits : self._bits] if isinstance(step, int))
        length = math.gcd(max(self._instructions[number].detail.alignment // size, 1), *steps)
        while len(firsts := sorted({offset & -length for offset in offsets})) * length != len(offsets):
            length //= 2
        for first in firsts:
            yield _Chunk(number, base, first, length, [each for each in serves if each[1] & -length == first])


def _element(register: Value, position: int, dtype: DType) -> Result:
    if dtype.size == 1 and dtype.kind in ("signed", "unsigned"):
        word, byte = divmod(position, register.dtype.size)
        return BitField(register[word].to(uint32), 8 * byte, 8, dtype.kind == "signed")
    bits = register.view(dtype.bits)[position]
    return bits.view(dtype) if dtype.computed_as is dtype is not bool_ else Pointer(dtype, "global").decode(bits)

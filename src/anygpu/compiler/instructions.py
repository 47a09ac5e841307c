"""Flattens a kernel's expressions into instructions in which every size, stride and constant is a parameter.

Equal work is numbered once, and a load of what the kernel itself stores takes the value directly.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from anygpu.compiler import expressions as ex
from anygpu.compiler.expressions import Place, Storage
from anygpu.compiler.index import Affine, Term, Var
from anygpu.compiler.steps import Store
from anygpu.lang.arguments import FAULT, Buffer, Parameter, stride_argument
from anygpu.lang.dtypes import DType, int32, int64
from anygpu.lang.formulas import gcd
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int

#: The most that is known of a storage's alignment, and the most that a GPU moves in one access.
ALIGNED_BYTES = 16


def index_type(largest: int) -> DType:
    """The type for indices up to `largest`: 32 bits where those leave room for a loop's last step beyond its end."""
    return int32 if largest < (1 << 31) - (1 << 24) else int64


class Form(NamedTuple):
    """constant + the sum of step · digit over the loops + the sum of step · value over `computed` instructions."""

    steps: tuple[Int, ...]
    computed: tuple[tuple[int, Int], ...]
    constant: Int


class Access(NamedTuple):
    buffer: Buffer
    dtype: DType
    address: Form
    #: Whether a vector that starts at any of its addresses is aligned.
    aligned: bool
    #: The buffer's length, for masked loads on CPUs.
    length: Int | None = None

    @property
    def pointer(self) -> Pointer:
        return self.buffer.view(self.dtype)


class Instruction(NamedTuple):
    kind: Literal["apply", "constant", "position", "load", "checked", "required", "reduce", "scan", "sums"]
    dtype: DType
    operands: tuple[int, ...]
    detail: Any
    #: Whether it changes along a row.
    varies: bool


class Write(NamedTuple):
    access: Access
    value: int
    mask: int | None
    #: Whether its lanes alternate in memory with those of the next write. `Access.aligned` then speaks of both.
    alternates: bool = False


class _Number(Term):
    """An instruction's result, as a term of an address."""

    def __init__(self, number: int) -> None:
        self.serial = -1 - number
        self.number = number


def is_aligned(
    place: Place, loops: Sequence[Var], vector_loops: Sequence[Var], width: int, grid: Affine | None = None
) -> bool:
    """Whether the place comes in aligned vectors. The other arguments are those of `Flattener.finish`."""
    storage, address, element = place
    offset = address if grid is None else address - grid
    steps = [*map(offset.coefficient, (v for v in loops if v not in vector_loops)), offset.constant]
    steps += map(offset.coefficient, offset.computed_terms)
    return (
        any(address.coefficient(variable) == 1 for variable in vector_loops)
        and storage.alignment >= min(width * element.size, ALIGNED_BYTES)
        and all(step % width == 0 for step in steps)
    )


class Flattener:
    """Numbers expressions as instructions: `add_store` for each store in order, and `finish` once loops are settled."""

    def __init__(self, columns: Sequence[Var] = (), carried: Container[Storage] = ()) -> None:
        self._columns, self._carried = set(columns), carried
        self._instructions: list[Instruction] = []
        self._terms: list[_Number] = []
        self._numbers: dict[Hashable, int] = {}
        self._stored: dict[Place, int] = {}
        self._writes: list[tuple[Place, int, int | None]] = []

    def _number(self, key: Hashable, instruction: Instruction) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._instructions)
            self._terms.append(_Number(len(self._instructions)))
            self._instructions.append(instruction)
        return self._numbers[key]

    def _form(self, form: Affine, names: Mapping[Var, Affine], known: Mapping[Any, int]) -> Affine:
        terms = (
            (t if isinstance(t, Var) else self._terms[known[t]], factor) for t, factor in form.renamed(names).terms
        )
        return Affine.sum(terms, form.constant)

    def _flatten(
        self, expr: ex.Expr, names: Mapping[Var, Affine], known: Mapping[ex.Expr, int], columns: Hashable
    ) -> int:
        operands = tuple(known[operand] for operand in expr.inputs)
        varies = any(self._instructions[operand].varies for operand in operands)
        kind: Any
        detail: Any
        identity: Hashable = None
        match expr:
            case ex.Position():
                form = self._form(expr.form, names, known)
                varies |= any(term in self._columns for term, _ in form.terms)
                kind, detail = "position", form
                if isinstance(expr, ex.Load):
                    place = Place(expr.storage, form, expr.dtype)
                    kind, detail = "load", (place, known[expr.mask] if expr.mask else None)
                    varies |= expr.storage in self._carried
                    if place in self._stored:
                        return self._stored[place]
            case ex.Apply():
                kind, detail = "apply", expr.function
            case ex.Constant():
                # Two constants that happen to be equal must not make another program than two that differ.
                kind, detail, identity = "constant", expr.number, expr
            case ex.Checked():
                kind, detail = "checked", expr.wraps
            case ex.Required():
                kind, detail = "required", None
            case ex.Reduce():
                kind, detail = "scan" if expr.running else "reduce", expr.combine
                identity, varies = columns, expr.running
            case ex.Sums():
                kind, detail = "sums", expr.number
        key = kind, expr.dtype, operands, None if kind == "constant" else detail, identity
        return self._number(key, Instruction(kind, expr.dtype, operands, detail, varies))

    def _numbered(self, roots: Sequence[Any], names: Mapping[Var, Affine], columns: Hashable) -> dict[ex.Expr, int]:
        known: dict[ex.Expr, int] = {}
        for expr in ex.walk(*roots):
            known[expr] = self._flatten(expr, names, known, columns)
        return known

    def add_store(self, store: Store, names: Mapping[Var, Affine], columns: Hashable, *, kept: bool) -> list[int]:
        """Flattens a store, and returns its reductions and scans. One that is not `kept` only serves later loads."""
        known = self._numbered(store.roots, names, columns)
        place, value = store.place._replace(address=self._form(store.address, names, known)), known[store.value]
        self._stored[place] = value
        if kept:
            last = self._instructions[value]
            if last.dtype.is_narrow and last.detail == ex.Cast(last.dtype):
                source = last.operands[0]
                # The store itself rounds.
                value = source if self._instructions[source].dtype.computed_as is last.dtype.computed_as else value
            elif last.dtype.is_narrow and last.dtype is place.dtype and self._is_in_memory(last):
                # A copy moves bits: on the way through float32, a NaN would lose its own.
                place, value = place._replace(dtype=last.dtype.bits), self._as_bits(last)
            self._writes.append((place, value, known[store.mask] if store.mask else None))
        return [number for expr, number in known.items() if isinstance(expr, ex.Reduce)]

    def _is_in_memory(self, instruction: Instruction) -> bool:
        return instruction.kind == "load" and instruction.detail[0] not in self._stored

    def _as_bits(self, load: Instruction) -> int:
        place, mask = load.detail
        bits = load._replace(dtype=load.dtype.bits, detail=(place._replace(dtype=load.dtype.bits), mask))
        return self._number(bits, bits)

    def loads_from(self, storages: Container[Storage]) -> tuple[int, ...]:
        numbered = enumerate(self._instructions)
        return tuple(at for at, each in numbered if each.kind == "load" and each.detail[0].storage in storages)

    def forget(self, storages: Container[Storage]) -> None:
        """Makes later loads from these storages read memory, instead of taking the stored value."""
        self._stored = {place: value for place, value in self._stored.items() if place.storage not in storages}

    def add_value(self, root: ex.Expr) -> int:
        return self._numbered([root], {}, ())[root]

    @property
    def write_count(self) -> int:
        return len(self._writes)

    @property
    def places(self) -> list[Place]:
        return self.loaded_places + self.stored_places

    @property
    def loaded_places(self) -> list[Place]:
        return [instruction.detail[0] for instruction in self._instructions if instruction.kind == "load"]

    @property
    def stored_places(self) -> list[Place]:
        return [place for place, _, _ in self._writes]

    @property
    def forms(self) -> list[Affine]:
        positions = [instruction.detail for instruction in self._instructions if instruction.kind == "position"]
        return positions + [place.address for place in self.places]

    def largest_index(self) -> int:
        def reach(form: Affine) -> int:
            return abs(form.constant) + sum(abs(f) * term.extent for term, f in form.terms if isinstance(term, Var))

        def elements(place: Place) -> int:
            return place.storage.length * place.storage.dtype.size // place.dtype.size

        return max([0, *map(reach, self.forms), *map(elements, self.places)])

    def finish(
        self,
        loops: Sequence[Var],
        vector_loops: Sequence[Var],
        width: int,
        dtype: DType,
        *,
        on_gpu: bool,
        grid: Affine | None = None,
    ) -> tuple[tuple[Instruction, ...], tuple[Write, ...]]:
        """Gives the instructions and the writes. `loops` are the kernel's digits; vectors run along `vector_loops`.

        Vectors begin with their row, or else wherever the address `grid` is a multiple of the width.
        """
        # GPUs load aligned vectors whole. CPUs need no alignment, and shuffle for a step of -1 or 2.
        uses_alignment, shuffles = on_gpu and width > 1, not on_gpu
        buffers: dict[Storage, Buffer] = {}
        shared_steps: dict[tuple[int, ...], tuple[Int, ...]] = {}

        def to_form(form: Affine) -> Form:
            steps = tuple(map(form.coefficient, loops))
            if steps not in shared_steps:
                shared_steps[steps] = tuple(
                    step if step in (-1, 2) and shuffles and variable in vector_loops else stride_argument(step, dtype)
                    for step, variable in zip(steps, loops, strict=True)
                )
            computed = tuple((t.number, stride_argument(f, dtype)) for t, f in form.terms if isinstance(t, _Number))
            return Form(shared_steps[steps], computed, Parameter(form.constant, dtype, "start"))

        def to_access(place: Place) -> Access:
            storage, address, element = place
            if storage not in buffers:
                buffers[storage] = Buffer(storage, storage.dtype)
            aligned = uses_alignment and is_aligned(place, loops, vector_loops, width, grid)
            return Access(buffers[storage], element, to_form(address), aligned)

        length_of = functools.cache(lambda storage: Parameter(storage.length, dtype, "length"))

        def to_load(place: Place, mask: int | None) -> tuple[Access, int | None]:
            return to_access(place)._replace(length=None if mask is None or on_gpu else length_of(place.storage)), mask

        fault = Buffer(FAULT, int64, "fault")
        converters = {
            "constant": lambda instruction: Parameter(instruction.detail, instruction.dtype, "constant"),
            "position": lambda instruction: to_form(instruction.detail),
            "load": lambda instruction: to_load(*instruction.detail),
            "checked": lambda instruction: (fault, instruction.detail),
            "required": lambda instruction: fault,
        }
        instructions = tuple(
            instruction._replace(detail=converters[instruction.kind](instruction))
            if instruction.kind in converters
            else instruction
            for instruction in self._instructions
        )

        def to_write(write: tuple[Place, int, int | None], following: Any) -> Write:
            place, value, mask = write
            (storage, address, _), access = place, to_access(place)
            neighbour = place._replace(address=address + 1)
            is_pair = following and (following[0], mask, following[2]) == (neighbour, None, None)
            if not is_pair or address.computed_terms or {*map(address.coefficient, vector_loops)} != {2}:
                return Write(access, value, mask)
            steps = [*map(address.coefficient, (v for v in loops if v not in vector_loops)), address.constant]
            aligned = on_gpu and gcd(storage.alignment // storage.dtype.size, *steps) % max(width, 2) == 0
            return Write(access._replace(aligned=aligned), value, mask, alternates=True)

        return instructions, tuple(itertools.starmap(to_write, itertools.pairwise([*self._writes, None])))

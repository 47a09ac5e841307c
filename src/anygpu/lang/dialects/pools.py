"""Lays out local and private arrays for a language that has no pointers to them.

Arrays that one pointer may point into share a pool, which is an array of integers. A pointer is then only a count of
its own elements from the pool's start. A local pool that is accessed in aligned vectors is an array of vectors, so that
such an access stays one instruction.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from anygpu.lang import ir
from anygpu.lang.dtypes import DType, int32, uint8, uint16, uint32, uint64

_UNSIGNED = {dtype.size: dtype for dtype in (uint8, uint16, uint32, uint64)}
_WIDEST_ACCESS = 16


@dataclass(eq=False)
class Pool:
    space: ir.Space
    byte_count: int = 0
    #: In bytes.
    starts: dict[ir.Symbol, int] = field(default_factory=dict)
    #: The size of the smallest store, up to a word.
    smallest_store: int = 4
    #: The type on which atomic operations work here, if any do.
    atomic: DType | None = None
    #: The size of the widest aligned access to a local pool, up to 16 bytes.
    widest_access: int = 0
    #: The pointers that are a fixed number of elements beyond another: that one, and the number.
    origins: dict[ir.Symbol, tuple[ir.Symbol, int]] = field(default_factory=dict)

    @property
    def cell(self) -> DType:
        """The type of a cell's lanes. No store covers only part of one, unless atomic operations need wide ones."""
        return self.atomic or _UNSIGNED[self.smallest_store]

    @property
    def cell_width(self) -> int:
        return 1 if self.atomic else min(max(self.widest_access // self.cell.size, 1), 4)

    @property
    def cell_bytes(self) -> int:
        return self.cell.size * self.cell_width

    @property
    def cell_count(self) -> int:
        return max(1, -(-self.byte_count // self.cell_bytes))


def _statements(scope: ir.Scope) -> Iterator[ir.Statement]:
    for statement in scope.statements:
        yield statement
        for inner in vars(statement).values():
            if isinstance(inner, ir.Scope):
                yield from _statements(inner)


def _is_to_array(symbol: ir.Symbol) -> bool:
    return symbol.space in ("local", "private")


def _note_vectors(statements: list[ir.Statement], pools: dict[ir.Symbol, Pool]) -> None:
    changing = {each.variable for each in statements if isinstance(each, ir.Assign)}
    for statement in statements:
        match statement:
            case ir.Let(result, "+", (pointer, step)) if pointer in pools and step.literal is not None:
                origin, elements = pools[pointer].origins.get(pointer, (pointer, 0))
                if origin not in changing and result not in changing:
                    pools[pointer].origins[result] = origin, elements + int(step.literal)
                continue
            case ir.Let(value, "load", (pointer, *_), True) | ir.Store(pointer, _, value, True):
                size = min(value.dtype.size * value.width, _WIDEST_ACCESS)
            case ir.Cooperation("load" | "store", (pointer, *_)):
                size = _WIDEST_ACCESS
            case _:
                continue
        if pointer.space == "local":
            pools[pointer].widest_access = max(pools[pointer].widest_access, size)


def pools_of(trace: ir.Trace, *, in_vectors: bool) -> dict[ir.Symbol, Pool]:
    """The pool of each pointer to local or private memory. Cooperative matrices need them `in_vectors`."""
    statements = list(_statements(trace.body)) if trace.arrays else []
    parents: dict[ir.Symbol, ir.Symbol] = {array.pointer: array.pointer for array in trace.arrays}

    def root(pointer: ir.Symbol) -> ir.Symbol:
        while parents[pointer] is not pointer:
            pointer = parents[pointer]
        return pointer

    for statement in statements:
        match statement:
            case ir.Let(result, _, operands) if _is_to_array(result):
                sources = [root(each) for each in operands if each.space]
                # One that is made from an integer may point anywhere in its space.
                sources = sources or [root(each.pointer) for each in trace.arrays if each.pointer.space == result.space]
                parents.update(dict.fromkeys([result, *sources], sources[0]))
            case ir.Assign(variable, value) if _is_to_array(variable):
                parents[root(value)] = root(variable)
    by_root = {root(array.pointer): Pool(array.pointer.space or "private") for array in trace.arrays}
    pools = {pointer: by_root[root(pointer)] for pointer in parents}
    for array in trace.arrays:
        pool = pools[array.pointer]
        pool.starts[array.pointer] = start = pool.byte_count + -pool.byte_count % array.alignment
        pool.byte_count = start + array.length * array.pointer.dtype.size
    atomics: dict[Pool, list[tuple[DType, object]]] = {}
    for statement in statements:
        match statement:
            case ir.Store(pointer, _, value) if pointer in pools:
                pools[pointer].smallest_store = min(pools[pointer].smallest_store, value.dtype.size)
            case ir.Let(result, "atomic", (pointer, *_), name) if pointer in pools:
                atomics.setdefault(pools[pointer], []).append((result.dtype, name))
    for pool, uses in atomics.items():
        compared = {dtype for dtype, name in uses if name in ("min", "max")}
        if len(compared) > 1 or len({dtype.size for dtype, _ in uses}) > 1:
            raise ir.KernelError("on this device, the atomic operations on one local array must have one type")
        pool.atomic = int32 if int32 in compared else uses[0][0].bits
    if in_vectors:
        _note_vectors(statements, pools)
    return pools

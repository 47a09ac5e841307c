"""The steps of a loop graph. A generated one fills part of one storage, and could run as a kernel of its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from anygpu.compiler.expressions import Expr, Load, Position, Reduce, Storage, both, cast, masked, walk, within
from anygpu.compiler.index import Affine, Var
from anygpu.kernels.matmul import Blocks, Schedule, Shape
from anygpu.lang.kernel import KernelCall


class Store(NamedTuple):
    storage: Storage
    address: Affine
    value: Expr
    mask: Expr | None = None

    @property
    def roots(self) -> tuple[Expr | None, ...]:
        return self.value, self.mask, *Position(self.address).inputs


@dataclass(eq=False, kw_only=True)
class Step:
    store: Store
    #: Whether the elements held values before. Steps that only initialise a storage touch disjoint parts of it.
    overwrites: bool = False

    @cached_property
    def expressions(self) -> list[Expr]:
        return list(walk(*self.store.roots))

    @cached_property
    def loads(self) -> list[Load]:
        return [expr for expr in self.expressions if isinstance(expr, Load)]

    @property
    def reads(self) -> set[Storage]:
        return {load.storage for load in self.loads}

    @property
    def writes(self) -> tuple[Storage, ...]:
        return (self.store.storage,)


@dataclass(eq=False)
class Handwritten:
    """A call of a kernel written by hand. Its buffers' handles are storages: it may read all, and fills `writes`."""

    call: KernelCall
    writes: tuple[Storage, ...]
    overwrites = False

    @property
    def reads(self) -> set[Storage]:
        return {buffer.handle for buffer in self.call.buffers if isinstance(buffer.handle, Storage)}


@dataclass(eq=False, kw_only=True)
class Loop(Step):
    """Rows are independent. A row's columns are either reduced to one store, or visited in order with a store each."""

    rows: tuple[Var, ...]
    columns: tuple[Var, ...] = ()
    #: Whether vectors run along the last column variable, rather than the last row variable.
    along_columns: bool = False
    #: A reduction in that many parts. Part p stores its results p times `split_stride` further on.
    splits: int = 1
    split_stride: int = 0

    @cached_property
    def reduces(self) -> bool:
        return any(isinstance(expr, Reduce) and not expr.running for expr in self.expressions)

    @property
    def in_order(self) -> bool:
        return bool(self.columns) and not self.reduces


class Operand(NamedTuple):
    """One side of a product. It is zero where a bounded coordinate is not from zero up to its limit."""

    storage: Storage
    address: Affine
    bounds: tuple[tuple[Affine, int], ...] = ()

    def element(self) -> Expr:
        mask = reduce(both, (within(*bound) for bound in self.bounds), None)
        return masked(cast(Load(self.storage, self.address, mask), self.storage.dtype.computed_as), mask, 0)


@dataclass(eq=False, kw_only=True)
class Product(Step):
    """Sums a · b over `depth`. `a` moves with the rows, `b` with the columns, and the store's value sees `Sums`."""

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]
    split: Var
    a: Operand
    b: Operand
    shape: Shape
    schedule: Schedule
    blocks: Blocks

    @property
    def reads(self) -> set[Storage]:
        return super().reads | {self.a.storage, self.b.storage}

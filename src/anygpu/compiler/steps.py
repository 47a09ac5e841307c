"""The steps of a loop graph. A generated one fills part of one storage, and could run as a kernel of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from anygpu.compiler.combines import MAXIMUM, MINIMUM
from anygpu.compiler.expressions import Checked, Constant, Expr, Load, Place, Position, Reduce, Required, Storage, walk
from anygpu.compiler.index import Affine, Var
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall


class Store(NamedTuple):
    storage: Storage
    address: Affine
    value: Expr
    mask: Expr | None = None
    #: Whether the elements held values before.
    overwrites: bool = False

    @property
    def place(self) -> Place:
        return Place(self.storage, self.address, self.storage.dtype)

    @property
    def roots(self) -> tuple[Expr | None, ...]:
        return self.value, self.mask, *Position(self.address).inputs


@dataclass(eq=False, kw_only=True)
class Step:
    store: Store
    #: The operators that it computes, for profiles.
    origins: tuple[str, ...] = ()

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

    @property
    def overwrites(self) -> bool:
        return self.store.overwrites

    @property
    def may_fault(self) -> bool:
        return any(isinstance(expr, Checked | Required) for expr in self.expressions)


def storages_of(call: KernelCall) -> list[Storage]:
    return [buffer.handle for buffer in call.buffers if isinstance(buffer.handle, Storage)]


@dataclass(eq=False)
class Handwritten:
    """A call of a kernel written by hand. Its buffers' handles are storages: it may read all, and fills `writes`."""

    call: KernelCall
    writes: tuple[Storage, ...]
    operations: int = 0
    origins: tuple[str, ...] = ()
    overwrites: bool = False

    @property
    def reads(self) -> set[Storage]:
        return set(storages_of(self.call))


@dataclass(eq=False, kw_only=True)
class Loop(Step):
    """Loops over independent rows. A row's columns are reduced to one store, or visited in order with a store each."""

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
    def rounds(self) -> bool:
        """Whether it has a reduction whose result depends on the order of the elements."""
        totals = (expr for expr in self.expressions if isinstance(expr, Reduce))
        return any(total.dtype.is_float and total.combine not in (MAXIMUM, MINIMUM) for total in totals)

    @property
    def forms(self) -> list[Affine]:
        return [self.store.address, *(expr.form for expr in self.expressions if isinstance(expr, Position))]

    @cached_property
    def parameter_keys(self) -> set[Hashable]:
        """Keys for estimating a kernel's parameters: roughly one for each that this loop brings."""
        keys: set[Hashable] = {expr for expr in self.expressions if isinstance(expr, Constant)}
        for form in self.forms:
            steps = tuple(factor for _, factor in form.terms)
            keys.update((steps, position) for position, step in enumerate(steps) if step != 1)
        places = [(load.storage, load.form) for load in self.loads] + [self.store[:2]]
        positions = {expr.form for expr in self.expressions if type(expr) is Position}
        return keys | positions | {(storage, form.constant) for storage, form in places}

    @property
    def in_order(self) -> bool:
        return bool(self.columns) and not self.reduces


#: Stores that follow a producer's own, each with its variables in terms of the producer's.
LaterStores = Sequence[tuple[Store, Mapping[Var, Affine]]]


@dataclass(eq=False, kw_only=True)
class Producer(Step, ABC):
    """A written kernel, such as the matrix product, that hands each result to its store and then to an epilogue."""

    @property
    @abstractmethod
    def results(self) -> tuple[Var, ...] | None:
        """The variables of its results, if it makes each whole and so can take an epilogue."""

    @property
    @abstractmethod
    def attempt_count(self) -> int:
        """How often it may store a result. Only the last time is that certain to be right."""

    @property
    @abstractmethod
    def operations(self) -> int: ...

    def most_read(self, storage: Storage) -> int:
        """How many of the storage's elements it can need."""
        return storage.length

    @abstractmethod
    def call(self, epilogue: LaterStores, kept: Container[Storage], capabilities: Capabilities) -> KernelCall:
        """The kernel's call, with the epilogue fused in. Only stores to `kept` storages reach memory."""

"""The parts of a product in a loop graph: its operands in memory, its axes, and each attempt at computing it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

from anygpu.compiler.expressions import Expr, Load, Storage, both, cast, masked, within
from anygpu.compiler.index import Affine, Var
from anygpu.compiler.prologue import Recipe
from anygpu.compiler.steps import Store
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule


class Operand(NamedTuple):
    """One side of a product. It is zero where a bounded coordinate is not from zero up to its limit."""

    storage: Storage
    address: Affine
    bounds: tuple[tuple[Affine, int], ...] = ()
    #: Further pieces of each element, at the same addresses.
    more_planes: tuple[Storage, ...] = ()
    #: Whether each line of its memory is filled up to whole vectors with zeros.
    padded: bool = False
    #: Whether the sum omits what is out of bounds, so that an infinite partner makes no NaN of it.
    omits: bool = False
    #: How it is computed, if its storage and address only say where it would lie.
    recipe: Recipe | None = None

    @property
    def reads(self) -> set[Storage]:
        return self.recipe.storages if self.recipe else {self.storage, *self.more_planes}

    def at(self, values: Mapping[Var, int]) -> Operand:
        bounds = tuple((form.at(values), limit) for form, limit in self.bounds)
        return self._replace(address=self.address.at(values), bounds=bounds)

    def element(self) -> tuple[Expr, Expr | None]:
        """The element's value, and any condition without which its term is omitted and the value means nothing."""
        mask = reduce(both, (within(*bound) for bound in self.bounds), None)
        value = cast(Load(self.storage, self.address, mask), self.storage.dtype.computed_as)
        return (value, mask) if self.omits else (masked(value, mask, 0), None)


class Attempt(NamedTuple):
    """One way to compute a block of a product. `a` moves with the rows and `b` with the columns."""

    schedule: ProductSchedule
    a: Operand
    b: Operand
    #: Its value sees `Sums`.
    store: Store
    #: Where this holds for any element, the next attempt takes the block.
    fails: Expr | None = None
    #: Where this holds for the block's first element, the attempt is skipped.
    hopeless: Expr | None = None
    #: What serves instead, with its blocks, once other operators have joined the store. It gives the same bits.
    if_fused: tuple[ProductSchedule, BlockSizes] | None = None


class Axes(NamedTuple):
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]

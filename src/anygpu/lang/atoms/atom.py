"""The record of one matrix instruction, and the instruction that every device has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.streams.staged import Split, Staging
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Value, multiply_add, multiply_matrices, vector

Issue = Callable[[Sequence[Value], Sequence[Value], Sequence[Variable]], None]


@dataclass(frozen=True)
class Atom:
    """c += a · bᵀ, by as many lanes as the layouts name. `a` maps to (m, k), `b` to (n, k), `c` to (m, n).

    Schedules ask it how operands lie in local memory, where the sums live and which tilings it allows. An instruction
    that differs in these overrides the methods.
    """

    name: str
    #: What operand tiles hold. Half precision is held as its bits.
    operand: DType
    a: Layout
    b: Layout
    c: Layout
    issue: Issue
    #: Reads one lane's registers of an operand.
    load: Callable[[Tile, Layout], list[Value]] = Tile.load
    #: Instructions for its results, if every chip that has it has those too.
    lanes: Lanes | None = field(default=None, kw_only=True)
    #: For how many more turns of a stream a product may go on in the background.
    lag: ClassVar[int] = 0
    #: Whether only the driver knows which lane holds which element.
    is_opaque: ClassVar[bool] = False

    def __post_init__(self) -> None:
        (m, k), (n, b_depth) = self.a.shape, self.b.shape
        if b_depth != k or self.c.shape != (m, n):
            raise ValueError(f"{self.name}: {self.a.shape} times {self.b.shape} transposed is not {self.c.shape}")
        if not self.a.lane_count == self.b.lane_count == self.c.lane_count:
            raise ValueError(f"{self.name}: its layouts disagree on the number of lanes")

    @property
    def depth(self) -> int:
        return self.a.shape[1]

    def staging(self, rows: int, depth: int, row_major: bool, planes: int = 1, split: Split | None = None) -> Staging:
        """How an operand's slice must lie in local memory."""
        return Staging(rows, depth, self.operand, row_major, planes, split)

    def reads_lines_of(self, length: int) -> bool:
        """Whether a staged slice may have lines of this many elements."""
        return length % self.depth == 0

    def sums(self, grid: Layout, dtype: DType, unroll: int | None) -> RegisterTile:
        """Zeros, for a copy of this atom at each element of `grid`."""
        return RegisterTile(self, grid, dtype, unroll)

    def check(self, grid: Layout, depth: int) -> None:
        """Raises ValueError unless copies on `grid` can multiply slices of this depth."""
        if depth % self.depth:
            raise ValueError(f"a slice of {depth} is no multiple of the depth of {self.name}")


def issue_builtin(name: str, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    """For a function that takes each operand and the sums as one vector, and returns the new sums."""
    (sums,) = c
    sums.set(multiply_matrices(name, vector(a), vector(b), sums.get()))


def _outer_product(a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    for row, total in enumerate(c):
        total.set(multiply_add(a[0][row], b[0], total.get()))


@functools.cache
def fma(dtype: DType, rows: int, columns: int) -> Atom:
    """One lane adds the outer product of two vectors."""
    return Atom(
        name=f"fma.{rows}x{columns}.{dtype}",
        operand=dtype,
        a=Layout(elements=(Digit(rows, rows=1),), width=rows),
        b=Layout(elements=(Digit(columns, rows=1),), width=columns),
        c=Layout(elements=(Digit(columns, columns=1), Digit(rows, rows=1)), width=columns),
        issue=_outer_product,
    )

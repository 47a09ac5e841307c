"""What each stream needs to take an operand that is not in memory, but computed by its view's *prologue*."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from anygpu.lang.dtypes import DType
from anygpu.lang.tables import Table
from anygpu.lang.values import Int, Value

if TYPE_CHECKING:
    from anygpu.lang.view import View


class Place(NamedTuple):
    """`start` counts along the fast axis, and `line` along the other."""

    batch: Int
    line: Int
    start: Int

    @classmethod
    def of(cls, view: View, outer: Int, depth: Int) -> Place:
        """A computed view's address is the number of its batch."""
        return cls(view.origin[0], *((outer, depth) if view.depth_is_fast else (depth, outer)))


class Scaled(NamedTuple):
    value: Value
    scale: Value | None


class Reading(Protocol):
    """A run of neighbours. GPUs `fetch` its memory early and `take` that later; CPUs ask for vectors at once."""

    def fetch(self) -> list[Value]: ...

    def take(self, registers: Sequence[Value]) -> Self: ...

    def scalars(self) -> list[Value]: ...

    def halves(self, dtype: DType) -> list[Value]: ...

    def vectors(self) -> Iterator[Value]: ...

    def factored(self) -> Iterator[Scaled]: ...


class Prologue(Protocol):
    @property
    def period(self) -> int:
        """The longest run. It is a power of two that divides the fast axis."""

    @property
    def width(self) -> int: ...

    @property
    def lane_step(self) -> int: ...

    def tabulate(self) -> dict[int, Table]:
        """Prepares faster look-ups, which are optional. The whole workgroup must call it."""

    def reading(self, place: Place, count: int, tables: dict[int, Table] | None = None) -> Reading: ...

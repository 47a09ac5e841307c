"""What the attention passes ask of a schedule.

A workgroup owns a block of rows, of queries or of keys, and streams the other side past them in chunks. Its sheets
have a row for each row that it owns. A work-item sees some of those rows, singly or as vectors of neighbours, and
keeps whatever belongs to a whole row in a list with an entry for each.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from anygpu.families.attention.masks import ANY_STATE
from anygpu.lang.control import Variable, thread_id
from anygpu.lang.layout import Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.streams.rows import Matrix
from anygpu.lang.values import Int, Value, as_value
from anygpu.lang.view import Span

Combine = Callable[[Value, Value], Value]


class Visit(NamedTuple):
    """A chunk's first row, and what the mask does there, as `masks` names it."""

    start: Value
    state: Value


class Route(NamedTuple):
    """The steps along the other side that a block takes: all of a span, or those that a line of `Visits` lists."""

    span: Span
    step: int
    line: Pointer | None = None

    def positions(self) -> Span:
        """What a stream counts through, `step` at a time."""
        if self.line is None:
            return self.span
        return Span(as_value(0), self.line.load(0, valid=self.span.start < self.span.stop) * self.step)

    def visit(self, position: Value, *, exists: Value | bool = True) -> Visit:
        if self.line is None:
            return Visit(position, as_value(ANY_STATE))
        entry = self.line.load(1 + position // self.step, valid=exists)
        return Visit(entry & ~ANY_STATE, entry & ANY_STATE)


class Cell(NamedTuple):
    #: A position in `Block.rows`.
    row: int
    column: Int
    #: Where sheets of this shape keep the cell.
    place: Any
    #: The column in two parts: the work-item's first, and an offset that all work-items have in common.
    first_column: Int
    offset: Int


class Sheet(Protocol):
    """A float32 matrix that the workgroup computes."""

    def cells(self) -> Iterator[Cell]:
        """This work-item's cells, column by column. The loop may run on the device: keep results in Variables."""

    def __getitem__(self, cell: Cell) -> Value: ...

    def __setitem__(self, cell: Cell, value: Value) -> None: ...


class OpaqueSheet(ABC):
    """Sums whose cells no work-item can tell apart."""

    @abstractmethod
    def scale_rows(self, factors: list[Value]) -> None: ...


class RowBlock(Protocol):
    #: The numbers of the rows that this work-item sees.
    rows: list[Value]

    def hold(self, matrix: Matrix) -> Any:
        """The block's own rows of a matrix, ready for `dots`."""

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, Sequence[Any]]]:
        """Each chunk's place, and the chunk of each matrix."""

    def dots(self, held: Any, chunk: Any) -> Sheet:
        """held · chunkᵀ"""

    def wait(self, sheet: Any) -> None:
        """Lets the sheet's product finish, and all earlier ones. Until then, or the turn's end, they may run on."""

    def zeros(self, size: int) -> Sheet: ...

    def add_product(self, sums: Any, weights: Any, chunk: Any) -> None:
        """sums += weights · chunk"""

    def row_of(self, chunk: Any, row: Int) -> Value:
        """A row of a chunk of summaries."""

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        """Combine what the work-items that share a row have found for it."""

    def exp2(self, exponent: Value) -> Value:
        """For exponents up to about zero. Results below 2⁻¹²⁵ may be zero."""

    def write(self, matrix: Matrix, sums: Any) -> None: ...

    def write_columns(self, matrix: Matrix, *columns: list[Value]) -> None:
        """Fill the block's rows of a narrow matrix."""


class AddingBlock(RowBlock, Protocol):
    def adder(self, matrix: Matrix) -> Callable[[Matrix, Value, Any], None]:
        """A function of (target, start, weights) that adds weightsᵀ · the block's rows of `matrix` at row `start`.

        The target needs room for a multiple of `SIZE_MULTIPLE` rows.
        """


class Total:
    """Adds up weights · chunk over a stream."""

    def __init__(self, block: RowBlock, size: int) -> None:
        self._block, self.sums = block, block.zeros(size)

    def catch_up(self, chunk: Any) -> None:
        """Called in each turn, once its scores are under way. A product that was put off starts here."""

    def add(self, weights: Any, chunk: Any) -> None:
        self._block.add_product(self.sums, weights, chunk)

    def finished(self) -> Sheet:
        return self.sums


class OverlappingBlock(RowBlock, Protocol):
    """Keeps the matrix units busy during the softmax. Its stream starts to load when it is made."""

    def late_total(self, size: int) -> Total:
        """One that puts each product off until the next turn."""

    def row_dots(self, first: Matrix, second: Matrix) -> list[Value]:
        """For each of the block's rows, the dot product of that row in two matrices."""


class AttentionSchedule(Protocol):
    @property
    def group_size(self) -> int: ...

    @property
    def rows(self) -> int:
        """How many rows a workgroup owns."""

    @property
    def chunk(self) -> int:
        """How many rows it meets at a time."""

    @property
    def step(self) -> int:
        """How many rows it loads at a time, or skips."""

    @property
    def overlaps(self) -> bool:
        """Whether its blocks are `OverlappingBlock`s."""

    def block(self, first_row: Value) -> RowBlock: ...


class RegisterSheet:
    """A sheet in the registers of a workgroup. Any vectors run down the rows."""

    def __init__(self, layout: Layout, registers: Sequence[Variable]) -> None:
        self.layout = layout
        self.registers = dict(zip(layout.register_offsets(), registers, strict=True))

    def cells(self) -> Iterator[Cell]:
        rows = sorted({row for row, _ in self.registers})
        _, lane_column = self.layout.lane_offset(thread_id())
        for column in sorted({column for _, column in self.registers}):
            index = lane_column + column
            for position, row in enumerate(rows):
                yield Cell(position, index, (row, column), lane_column, column)

    def __getitem__(self, cell: Cell) -> Value:
        return self.registers[cell.place].get()

    def __setitem__(self, cell: Cell, value: Value) -> None:
        self.registers[cell.place].set(value)

"""Tiles: small matrices in fast memory, and in the registers of a workgroup."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from anygpu.lang.control import Variable, loop, thread_id, when
from anygpu.lang.dtypes import DType, uint32
from anygpu.lang.layout import Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, literal, vector

if TYPE_CHECKING:
    from anygpu.lang.atoms.atom import Atom


@dataclass(frozen=True)
class Tile:
    """A matrix in local or private memory. Whoever makes one keeps its lines aligned for the vectors read from it.

    An operand's rows are its outer axis and its columns the summed one, for both sides of a product.
    """

    pointer: Pointer
    columns: Int
    pitch: int
    row_major: bool
    #: The distance to the next piece, where each number is held as several.
    plane_length: int = 0

    def index(self, row: Int, column: Int) -> Int:
        return row * self.pitch + column if self.row_major else column * self.pitch + row

    def at(self, row: Int, column: Int) -> Self:
        return replace(self, pointer=self.pointer + self.index(row, column))

    def beside(self, lane: tuple[Int, Int], offset: tuple[int, int]) -> Tile:
        """Where to write one register: at a lane's place, plus a fixed offset."""
        return self.at(*lane).at(*offset)

    def transposed(self, columns: Int) -> Self:
        """The same memory, with `columns` of its rows as columns."""
        return replace(self, columns=columns, row_major=not self.row_major)

    def plane(self, number: int) -> Self:
        return replace(self, pointer=self.pointer + number * self.plane_length)

    def _vector_step(self, layout: Layout) -> int:
        """The distance in memory between the elements of one register."""
        row, column = layout.element_offset(1) if layout.width > 1 else (0, 0)
        return row * self.pitch + column if self.row_major else column * self.pitch + row

    def load(self, layout: Layout) -> list[Value]:
        """This lane's registers of the matrix at the tile's corner."""
        mine, step = self.at(*layout.lane_offset(thread_id())).pointer, self._vector_step(layout)
        starts = [self.index(*offset) for offset in layout.register_offsets()]
        if step <= 1:
            return [mine.load(start, layout.width, aligned=True) for start in starts]
        return [vector([mine[start + lane * step] for lane in range(layout.width)]) for start in starts]

    def store(self, row: Int, column: Int, register: Value, layout: Layout) -> None:
        start, step = self.index(row, column), self._vector_step(layout)
        if step <= 1:
            self.pointer.store(start, register, aligned=True)
        else:
            for lane in range(register.width):
                self.pointer[start + lane * step] = register[lane]


class RegisterTile:
    """A sum of products, held in registers: one copy of `atom` at each element of `grid`."""

    #: `store_rows` takes a multiple of this many.
    least_rows = 1

    def __init__(self, atom: Atom, grid: Layout, dtype: DType, unroll: int | None) -> None:
        self._atom, self._grid, self._unroll = atom, grid, unroll
        self.layout = atom.c.repeated(grid)
        zero = literal(0, dtype, self.layout.width)
        self.registers = [Variable(zero, "sum") for _ in range(self.layout.register_count)]

    def wait(self, pending: int = 0) -> None:
        """Let all but the latest `pending` products finish, of this tile and of others. Most finish at once."""

    def add_product(self, a: Tile, b: Tile, *, afresh: bool = False) -> None:
        """Add a · bᵀ; to zero, if `afresh`."""
        for register in self.registers if afresh else ():
            register.set(0)
        for k in loop(0, a.columns, self._atom.depth, name="k", unroll=self._unroll):
            self._issue(*self._load(a, b, k))

    @property
    def _sides(self) -> tuple[tuple[Layout, Layout], ...]:
        """For each operand, its layout in the atom and where the copies of that lie."""
        return (self._atom.a, self._grid.rows_only()), (self._atom.b, self._grid.transposed().rows_only())

    def _load(self, a: Tile, b: Tile, k: Int) -> list[list[Value]]:
        sides = zip((a, b), self._sides, strict=True)
        return [self._atom.load(tile.at(0, k), layout.repeated(grid)) for tile, (layout, grid) in sides]

    def _issue(self, *operands: list[Value]) -> None:
        a, b = (self._fragments(registers, *side) for registers, side in zip(operands, self._sides, strict=True))
        count = self._atom.c.register_count
        for copy, (row, column) in enumerate(self._grid.register_offsets()):
            self._atom.issue(a[row], b[column], self.registers[copy * count : (copy + 1) * count])

    @staticmethod
    def _fragments(registers: list[Value], layout: Layout, grid: Layout) -> dict[int, list[Value]]:
        count, offsets = layout.register_count, grid.register_offsets()
        return {row: registers[copy * count : (copy + 1) * count] for copy, (row, _) in enumerate(offsets)}

    def store_rows(self, tile: Tile, first_row: Int, row_count: int) -> None:
        """Write `row_count` rows, from `first_row` on, to the top of `tile`."""
        lane_row, lane_column = self.layout.lane_offset(thread_id())
        by_row: dict[int, list[tuple[int, Value]]] = {}
        # Scalars that are neighbours in a row are stored as one.
        joined = 2 if self.layout.width == 1 and self.layout.elements[0] == (2, 0, 1) else 1
        layout = replace(self.layout, width=self.layout.width * joined)
        for position, (row, column) in enumerate(layout.register_offsets()):
            registers = self.registers[position * joined : (position + 1) * joined]
            by_row.setdefault(row, []).append((column, vector([register.get() for register in registers])))
        for row, values in by_row.items():
            target = lane_row + row - first_row
            with when((target >= 0) & (target < row_count)):
                for column, value in values:
                    tile.store(target, lane_column + column, value, layout)


class OverlappedTile(RegisterTile):
    """Sums whose last step of each product waits in registers, a word each, until the next product or `wait`.

    The matrix units then have work right after a stream's barrier, while copies start and the first fragments load.
    """

    def __init__(self, atom: Atom, grid: Layout, dtype: DType, unroll: int | None) -> None:
        super().__init__(atom, grid, dtype, unroll)
        counts = (layout.repeated(copies).register_count for layout, copies in self._sides)
        self._waiting = [[Variable(literal(0, uint32), "fragment") for _ in range(count)] for count in counts]

    def _held(self) -> list[list[Value]]:
        return [[word.get() for word in side] for side in self._waiting]

    def add_product(self, a: Tile, b: Tile, *, afresh: bool = False) -> None:
        assert isinstance(a.columns, int) and not afresh
        held = self._held()
        for k in range(0, a.columns, self._atom.depth):
            loaded = self._load(a, b, k)
            self._issue(*held)
            held = loaded
        for side, words in zip(self._waiting, held, strict=True):
            for variable, word in zip(side, words, strict=True):
                variable.set(word)

    def wait(self, pending: int = 0) -> None:
        """No product may follow a wait for all."""
        if not pending:
            self._issue(*self._held())

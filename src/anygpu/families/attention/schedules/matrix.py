"""Attention on matrix units whose results can be their next left operand with no exchange between lanes.

Each warp owns whole rows. With several pieces, a row of an operand holds its first pieces, then its second, and so on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.families.attention.block import Combine, RegisterSheet, Route, Visit
from anygpu.families.attention.operands import SUMMARY_SIZE
from anygpu.families.matmul import three_pieces
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia import AsyncCopy
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.control import Variable, loop, thread_id, when
from anygpu.lang.dtypes import DType, float32, uint16, uint32
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.streams import Slices
from anygpu.lang.streams.rows import Matrix, RowCopier
from anygpu.lang.streams.staged import Staging, asynchronous_stream, stage_bytes
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value, literal, minimum, multiply_add, vector

#: A lane's registers of one step along the summed axis: for each copy of the atom, for each piece.
Fragments = list[list[list[Value]]]


def chains(atom: Atom) -> bool:
    """Whether each lane's results are just the elements that it needs of a left operand."""
    (_, columns), depth = atom.c.shape, atom.depth
    results = atom.c.repeated(Layout(elements=(Digit(depth // columns, columns=1),)))
    return atom.a.lanes == results.lanes and set(atom.a.elements) == {f for f in results.elements if f.extent > 1}


@dataclass(frozen=True)
class MatrixSchedule:
    atom: Atom
    #: What the atom multiplies, and how many such pieces add up to one number: one or three.
    dtype: DType
    pieces: int
    lanes: Lanes
    copy: AsyncCopy
    #: Of the keys and the values.
    head_sizes: tuple[int, int]
    warps: int
    #: Copies of the atom down one warp's rows.
    repeats: int
    chunk: int
    #: The rows that arrive between two barriers, and how many such stages local memory holds.
    stage_rows: int
    stages: int
    #: Whether the owned rows stay in registers, rather than in local memory.
    holds_in_registers: bool
    #: Whether the owned rows are keys. Pieces are then multiplied in mirrored order, for the very same scores.
    by_key: bool = False
    overlaps = False

    def __post_init__(self) -> None:
        if not chains(self.warp_atom):
            raise ValueError(f"the results of {self.atom.name} do not lie as its left operand does")
        if self.chunk % self.atom.depth or self.stage_rows % self.chunk:
            raise ValueError("a stage must hold whole chunks, and a chunk whole atoms")

    @property
    def warp_atom(self) -> Atom:
        """The atom by whose layouts one warp holds its rows."""
        return self.atom

    @property
    def group_size(self) -> int:
        return self.warps * self.warp_atom.c.lane_count

    @property
    def rows(self) -> int:
        return self.warps * self.repeats * self.warp_atom.c.shape[0]

    @property
    def step(self) -> int:
        return self.stage_rows

    @property
    def terms(self) -> list[tuple[int, int]]:
        """Which piece of an owned row meets which of a streamed one, in order."""
        pairs = three_pieces.TERMS if self.pieces > 1 else [(0, 0)]
        return [pair if self.by_key else pair[::-1] for pair in pairs]

    def staging(self, rows: int, size: int) -> Staging:
        """For rows of `size` elements, pieces included. A summary is a single vector, which needs no padding."""
        if size == SUMMARY_SIZE:
            return Staging(rows, size, float32, row_major=True, padding=0)
        return self.atom.staging(rows, size, row_major=True)

    def streamed_bytes(self, with_summaries: bool) -> int:
        sizes = [size * self.pieces for size in self.head_sizes] + [SUMMARY_SIZE] * with_summaries
        return self.stages * stage_bytes([self.staging(self.stage_rows, size) for size in sizes])

    def local_bytes(self, held: Sequence[int]) -> int:
        """If it holds operands of these head sizes, with room for streamed summaries."""
        own = sum(self.staging(self.rows, size * self.pieces).byte_count for size in held)
        return self.streamed_bytes(with_summaries=True) + (0 if self.holds_in_registers else own)

    def block(self, first_row: Value) -> WarpBlock:
        return WarpBlock(self, first_row)


class _OnRoute(NamedTuple):
    """A copier that takes a route's positions in place of rows."""

    route: Route
    copier: RowCopier

    @property
    def staging(self) -> Staging:
        return self.copier.staging

    def start(self, copy: AsyncCopy, k: Value, stop: Value, tile: Tile) -> None:
        self.copier.start(copy, self.route.visit(k).start, stop, tile)

    def fetch(self, k: Value, stop: Value) -> list[list[Value]]:
        return self.copier.fetch(self.route.visit(k, exists=k < stop).start, is_wanted=k < stop)

    def commit(self, fetched: list[list[Value]], tile: Tile) -> None:
        self.copier.commit(fetched, tile)


class WarpBlock:
    def __init__(self, schedule: MatrixSchedule, first_row: Value) -> None:
        self._schedule, self._atom, self._first_row = schedule, schedule.warp_atom, first_row
        self._height, self._breadth = self._atom.c.shape
        self._taken_bytes = schedule.streamed_bytes(with_summaries=schedule.by_key)
        self._warps = (Digit(schedule.warps, rows=schedule.repeats),)
        self._down = Layout(self._warps, (Digit(schedule.repeats, rows=1),))
        layout = self._atom.c.repeated(self._down)
        lane_row, self._lane_column = layout.lane_offset(thread_id())
        self.rows = [first_row + lane_row + row for row in sorted({row for row, _ in layout.register_offsets()})]

    def _held_tile(self, matrix: Matrix) -> Tile:
        """Start to copy the block's rows into local memory. The stream's first wait and barrier cover this too."""
        staging = self._schedule.staging(self._schedule.rows, matrix.size)
        tile = staging.tile_at(self._taken_bytes)
        self._taken_bytes += staging.byte_count
        RowCopier(matrix, staging).start(self._schedule.copy, self._first_row, matrix.rows, tile)
        return tile

    def hold(self, matrix: Matrix) -> Callable[[int], Fragments]:
        schedule, atom = self._schedule, self._atom
        size, layout, count = matrix.size // schedule.pieces, atom.a.repeated(self._down), atom.a.register_count

        def fragments(load: Callable[[int], list[Value]], k: int) -> Fragments:
            pieces = [load(column) for column in range(k, matrix.size, size)]
            return [[piece[i : i + count] for piece in pieces] for i in range(0, layout.register_count, count)]

        if not schedule.holds_in_registers:
            tile = self._held_tile(matrix)
            return lambda k: fragments(lambda column: atom.load(tile.at(0, column), layout), k)
        bits = matrix._replace(pointer=matrix.pointer.view(uint16))
        lane_row, lane_column = layout.lane_offset(thread_id())

        def from_global(first: int) -> list[Value]:
            return [
                bits.load(self._first_row + lane_row + row, lane_column + first + column, layout.width).view(uint32)
                for row, column in layout.register_offsets()
            ]

        return {k: fragments(from_global, k) for k in range(0, size, atom.depth)}.__getitem__

    def _stages(self, copiers: Sequence[_OnRoute], route: Route) -> Slices:
        copy, stages = self._schedule.copy, self._schedule.stages
        return asynchronous_stream(copiers, route.positions(), route.step, copy, stages=stages, short=True)

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, list[Tile]]]:
        schedule, step = self._schedule, route.step
        copiers = [_OnRoute(route, RowCopier(matrix, schedule.staging(step, matrix.size))) for matrix in matrices]
        for position, tiles in self._stages(copiers, route):
            first, state = route.visit(position)
            count = minimum(step, route.span.stop - first)
            for row in loop(0, count, schedule.chunk, name="row", unroll=1) if schedule.chunk < step else [0]:
                yield Visit(first + row, state), [tile.at(row, 0) for tile in tiles]
                # The stage may be refilled next.
                self.wait()

    def wait(self, sheet: RegisterSheet | None = None) -> None:
        """Products finish at once."""

    def zeros(self, size: int) -> RegisterSheet:
        copies = Digit(size // self._breadth, columns=1), *self._down.elements
        layout = self._atom.c.repeated(Layout(self._warps, copies))
        return RegisterSheet(layout, [Variable(literal(0, float32), "sum") for _ in range(layout.register_count)])

    def _multiply(self, sums: RegisterSheet, left: Fragments, right: Sequence[Tile], lift: float = 1) -> None:
        """Add one step of a product. `right` has a tile for each piece. Pieces on the left are `lift` too large."""
        atom, count = self._atom, self._atom.b.register_count
        two = atom.b.repeated(Layout(elements=(Digit(2, rows=1),)))
        for first in range(0, sums.layout.shape[1], 2 * self._breadth):
            loaded = [atom.load(tile.at(first, 0), two) for tile in right]
            for (copy, a), side in itertools.product(enumerate(left), range(2)):
                top, edge = copy * self._height, first + side * self._breadth
                c = [sums.registers[top + row, edge + column] for row, column in atom.c.register_offsets()]
                self._issue(a, [piece[side * count : (side + 1) * count] for piece in loaded], c, lift)

    def _issue(self, a: list[list[Value]], b: list[list[Value]], c: list[Variable], lift: float) -> None:
        if len(a) == 1:
            self._atom.issue(a[0], b[0], c)
            return
        # Matrix units truncate as they accumulate, so each step starts from zero and is added outside them.
        step = [Variable(literal(0, float32), "step") for _ in c]
        for own, other in self._schedule.terms:
            self._atom.issue(a[own], b[other], step)
        for total, part in zip(c, step, strict=True):
            total.set(multiply_add(part.get(), 1 / lift, total.get()))

    def dots(self, held: Callable[[int], Fragments], chunk: Tile) -> RegisterSheet:
        assert isinstance(chunk.columns, int)
        sheet, size = self.zeros(self._schedule.chunk), chunk.columns // self._schedule.pieces
        for k in range(0, size, self._atom.depth):
            self._multiply(sheet, held(k), [chunk.at(0, column) for column in range(k, chunk.columns, size)])
        return sheet

    def _split(self, pair: Value) -> list[Value]:
        """Each piece of two numbers, in one word."""
        schedule = self._schedule
        if schedule.pieces == 1:
            return [schedule.lanes.pack(pair, schedule.dtype)]
        return three_pieces.of_weights(pair, schedule.lanes)

    def _as_operand(self, weights: RegisterSheet, k: int) -> Fragments:
        left: Fragments = []
        for top in range(0, self._schedule.repeats * self._height, self._height):
            words = [
                self._split(vector([weights.registers[top + row, k + column + i].get() for i in range(2)]))
                for row, column in self._atom.a.register_offsets()
            ]
            left.append([list(piece) for piece in zip(*words, strict=True)])
        return left

    def add_product(self, sums: RegisterSheet, weights: RegisterSheet, chunk: Tile) -> None:
        size, turned = sums.layout.shape[1], chunk.transposed(self._schedule.chunk)
        for k in range(0, self._schedule.chunk, self._atom.depth):
            right = [turned.at(piece * size, k) for piece in range(self._schedule.pieces)]
            self._multiply(sums, self._as_operand(weights, k), right, three_pieces.LIFT)

    def row_of(self, chunk: Tile, row: Int) -> Value:
        return chunk.pointer.load(chunk.index(row, 0), SUMMARY_SIZE, aligned=True)

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        layout = self._atom.c
        for distance in (1 << bit for bit in range(layout.lane_count.bit_length() - 1)):
            if layout.coordinate(distance, 0)[1]:
                parts = list(map(combine, parts, self._schedule.lanes.exchange(parts, distance)))
        return parts

    def exp2(self, exponent: Value) -> Value:
        return self._schedule.lanes.exp2(exponent)

    def write(self, matrix: Matrix, sums: RegisterSheet) -> None:
        dtype, cells = matrix.pointer.dtype, list(sums.cells())
        target = matrix._replace(pointer=matrix.pointer.view(uint16)) if dtype.is_half else matrix
        for position, row in enumerate(self.rows):
            line = [cell for cell in cells if cell.row == position]
            with when(row < matrix.rows):
                for first, second in zip(line[::2], line[1::2], strict=True):
                    pair = vector([sums[first], sums[second]])
                    stored = self._schedule.lanes.pack(pair, dtype).view(uint16) if dtype.is_half else pair
                    target.store(row, first.column, stored)

    def write_columns(self, matrix: Matrix, *columns: list[Value]) -> None:
        for row, *entries in zip(self.rows, *columns, strict=True):
            with when((row < matrix.rows) & as_value(self._lane_column).equals(0)):
                matrix.store(row, 0, vector(entries))

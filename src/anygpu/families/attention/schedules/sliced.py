"""Attention in half precision on any matrix instruction, and for any head size.

Operands pass through local memory in slices of a row, and so do the weights. So the instruction's results need not lie
as its operands do, and teams can share the columns of sums that are too wide for one team's registers. Every product
is computed as its transpose: AMD's and Intel's lanes each hold a column of the results, which is then an owned row.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from anygpu.compiler.index import ceil_div
from anygpu.families.attention.block import Combine, RegisterSheet, Route, Visit
from anygpu.families.attention.operands import SIZE_MULTIPLE, SUMMARY_SIZE
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.control import Variable, barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import DType, float32, uint16
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.streams.rows import Matrix
from anygpu.lang.streams.staged import STAGES
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value, call, encode_half, literal, vector

#: The half-precision numbers in the widest access.
_VECTOR = 8
#: Up to this many lanes that share a row each read what all the others found.
_FEW_MEMBERS = 4


def _runs(places: Sequence[int], longest: int) -> Iterator[slice]:
    """Divides a list of places into aligned runs of neighbours, each of which one access can move."""
    first = 0
    while first < len(places):
        length, start = longest, places[first]
        while start % length or places[first : first + length] != list(range(start, start + length)):
            length //= 2
        yield slice(first, first + length)
        first += length


@dataclass(frozen=True)
class _Strips(Tile):
    """Strips of `breadth` columns, each of which lies row after row.

    A strip is as broad as a lane's part of a row of an operand, so lanes read whole vectors, and neighbours in a team
    meet different banks.
    """

    breadth: int = _VECTOR

    @classmethod
    def of(cls, memory: Pointer, rows: int, columns: int, breadth: int) -> _Strips:
        return cls(memory, columns, rows * breadth + _VECTOR, row_major=True, breadth=breadth)

    def index(self, row: Int, column: Int) -> Int:
        return column // self.breadth * self.pitch + row * self.breadth + column % self.breadth

    def _places(self, offsets: Sequence[tuple[int, int]]) -> list[int]:
        return [self.index(*offset) for offset in offsets]  # type: ignore[misc]

    def load(self, layout: Layout) -> list[Value]:
        mine = self.at(*layout.lane_offset(thread_id())).pointer
        places = self._places([layout.element_offset(element) for element in range(layout.element_count)])
        runs = [mine.load(places[run.start], len(places[run]), aligned=True) for run in _runs(places, _VECTOR)]
        return [run[first : first + layout.width] for run in runs for first in range(0, run.width, layout.width)]

    def write(self, elements: Mapping[tuple[int, int], Value]) -> None:
        by_place = dict(zip(self._places(list(elements)), elements.values(), strict=True))
        places = sorted(by_place)
        for run in _runs(places, _VECTOR):
            self.pointer.store(places[run.start], vector([by_place[place] for place in places[run]]), aligned=True)


def _breadth(atom: Atom, operand: Layout) -> int:
    """Of the strips from which the atom reads this operand. A loading instruction takes lines of one vector."""
    if atom.load is not Tile.load:
        return _VECTOR
    return min(operand.elements[0].extent, _VECTOR) if operand.elements[0].columns else 1


@dataclass(frozen=True)
class SlicedSchedule:
    atom: Atom
    dtype: DType
    #: Where the chip has its own exponential to offer.
    lanes: Lanes | None
    #: The teams with rows of their own, and how many teams share those rows, each with a part of the columns.
    teams: int
    sharers: int
    #: Copies of the atom along one team's rows.
    repeats: int
    chunk: int
    #: The columns of a slice.
    depth: int
    #: Whether the owned rows stay in registers, rather than being read again for each chunk.
    holds_in_registers: bool
    #: Whether the first slices of a chunk's operands are loaded together, and kept in registers for all its products.
    loads_early: bool
    overlaps = False

    def __post_init__(self) -> None:
        if self.chunk % self.multiple or self.depth % self.multiple:
            raise ValueError(f"chunks and slices must be multiples of {self.multiple}, for every team to have a part")

    @property
    def multiple(self) -> int:
        """Of the columns of a sheet."""
        return max(self.sharers * self.atom.c.shape[0], SIZE_MULTIPLE)

    @property
    def group_size(self) -> int:
        return self.teams * self.sharers * self.atom.c.lane_count

    @property
    def rows(self) -> int:
        return self.teams * self.repeats * self.atom.c.shape[1]

    @property
    def step(self) -> int:
        return self.chunk

    @property
    def tile_lengths(self) -> tuple[int, int]:
        """The room for a slice of the streamed side, either way round, and for one of the owned side or the weights."""
        longest, own = max(self.chunk, self.depth), _breadth(self.atom, self.atom.b)
        streamed = self.chunk * self.depth + longest // _breadth(self.atom, self.atom.a) * _VECTOR
        return streamed, self.rows * longest + longest // own * _VECTOR

    def grid(self, columns: int) -> Layout:
        """The copies of the atom in the transpose of a sheet."""
        copies = columns // self.sharers // self.atom.c.shape[0]
        teams = Digit(self.teams, columns=self.repeats), Digit(self.sharers, rows=1)
        return Layout(teams, (Digit(self.repeats, columns=1), Digit(copies, rows=self.sharers)))

    def members(self) -> Layout:
        """Maps a work-item to its first row, and to its number among those that share that row."""
        digits, count = [], 1
        for digit in self.atom.c.repeated(self.grid(self.chunk)).transposed().lanes:
            digits.append(digit._replace(columns=count if digit.columns else 0))
            count *= digit.extent if digit.columns else 1
        return Layout(tuple(digits))

    def local_bytes(self, held: Sequence[int]) -> int:
        return 2 * sum(self.tile_lengths) + 4 * (self.rows * (self.members().shape[1] + 1) + SUMMARY_SIZE * self.chunk)

    def block(self, first_row: Value) -> _Block:
        return _Block(self, first_row)


class _Slice:
    """Some columns of some rows, on their way through the registers. A lane takes a vector of two rows at a time."""

    def __init__(self, matrix: Matrix, first_row: Value, rows: int, columns: range) -> None:
        self._rows, self._columns = rows, len(columns)
        bits = matrix.pointer.view(uint16)
        self._patches = []
        for first in range(0, count := rows * len(columns) // (2 * _VECTOR), group_size()):
            number = thread_id() + first
            # Two neighbours read 32 bytes in a row, and the others go down, where they meet different banks.
            row, column = number % rows & -2, (number // rows * 2 + number % 2) * _VECTOR
            is_mine = as_value(first + group_size() <= count or number < count)
            exists = is_mine & (columns.stop <= matrix.size or column < matrix.size - columns.start)
            # All slices of a row share its address, which spares registers.
            starts = {line: bits + matrix.address(line, column) for line in (first_row + row, first_row + row + 1)}
            lines = [
                start.load(columns.start, _VECTOR, aligned=True, valid=exists & (line < matrix.rows))
                for line, start in starts.items()
            ]
            self._patches.append((row, column, is_mine, lines))

    def staged(self, memory: Pointer, breadth: int, *, turned: bool = False) -> _Strips:
        def oriented[Place](row: Place, column: Place) -> tuple[Place, Place]:
            return (column, row) if turned else (row, column)

        tile = _Strips.of(memory, *oriented(self._rows, self._columns), breadth)
        for row, column, is_mine, lines in self._patches:
            with when(is_mine):
                offsets = itertools.product(range(2), range(_VECTOR))
                tile.at(*oriented(row, column)).write({oriented(i, j): lines[i][j] for i, j in offsets})
        return tile


class _Rows(NamedTuple):
    """Rows that stay in global memory until a product needs them. Their first slice may be on its way already."""

    matrix: Matrix
    first: Value
    height: int
    early: _Slice | None = None


#: From a step along the summed axis to a lane's registers of the owned side, for all its copies of the atom.
_Fragments = dict[int, list[Value]]


class _Block:
    def __init__(self, schedule: SlicedSchedule, first_row: Value) -> None:
        self._schedule, self._atom, self._first_row = schedule, schedule.atom, first_row
        grid = schedule.grid(schedule.chunk)
        self._own_layout = self._atom.b.repeated(grid.transposed().rows_only())
        self._other_layout = self._atom.a.repeated(Layout(grid.rows_only().lanes))
        self._lane_row, self._member = schedule.members().lane_offset(thread_id())
        self._offsets = sorted({row for row, _ in self._layout(schedule.chunk).register_offsets()})
        self.rows = [first_row + self._lane_row + offset for offset in self._offsets]
        self._streamed = scratch(STAGES, uint16, sum(schedule.tile_lengths))
        self._own = self._streamed + schedule.tile_lengths[0]
        self._summaries = scratch("summaries", float32, SUMMARY_SIZE * schedule.chunk)

    def _layout(self, columns: int) -> Layout:
        turned = self._atom.c.repeated(self._schedule.grid(columns)).transposed()
        return Layout(turned.lanes, turned.elements)

    def _padded(self, size: int) -> int:
        return ceil_div(size, self._schedule.multiple) * self._schedule.multiple

    def _parts(self, matrix: Matrix) -> list[range]:
        """The columns of each slice."""
        size, depth = self._padded(matrix.size), self._schedule.depth
        return [range(first, min(first + depth, size)) for first in range(0, size, depth)]

    def _slices(self, *operands: _Rows) -> Iterator[tuple[range, list[_Slice], Callable[[], None]]]:
        """Each slice's columns, that slice of each operand, and what to call once those are staged."""
        parts = self._parts(operands[0].matrix)
        coming = [each.early or _Slice(*each[:3], parts[0]) for each in operands]

        def hand_over(later: list[range]) -> None:
            barrier()
            coming[:] = [_Slice(*each[:3], part) for part in later for each in operands]

        for number, part in enumerate(parts):
            yield part, coming[:], functools.partial(hand_over, parts[number + 1 : number + 2])
            # The next slice, or the next product, overwrites this one.
            barrier()

    def _load(self, tile: _Strips, layout: Layout) -> list[Value]:
        return tile.load(layout) if self._atom.load is Tile.load else self._atom.load(tile, layout)

    def hold(self, matrix: Matrix) -> _Rows | _Fragments:
        if not self._schedule.holds_in_registers:
            return _Rows(matrix, self._first_row, self._schedule.rows)
        layout, bits = self._own_layout, matrix._replace(pointer=matrix.pointer.view(uint16))
        lane_row, lane_column = layout.lane_offset(thread_id())
        return {
            k: [
                bits.load(self._first_row + lane_row + row, lane_column + k + column, layout.width)
                for row, column in layout.register_offsets()
            ]
            for k in range(0, matrix.size, self._atom.depth)
        }

    def _chunk(self, matrix: Matrix, start: Value) -> _Rows | None:
        chunk = self._schedule.chunk
        if matrix.pointer.dtype.is_half:
            early = _Slice(matrix, start, chunk, self._parts(matrix)[0]) if self._schedule.loads_early else None
            return _Rows(matrix, start, chunk, early)
        # Summaries are read between the turn's first product and its last, whose barriers cover them.
        for first in range(0, chunk, group_size()):
            with when(first + group_size() <= chunk or thread_id() < chunk - first):
                summary = matrix.load(start + first + thread_id(), 0, SUMMARY_SIZE)
                self._summaries.store((first + thread_id()) * SUMMARY_SIZE, summary, aligned=True)
        return None

    def stream(self, route: Route, *matrices: Matrix) -> Iterator[tuple[Visit, list[_Rows | None]]]:
        for position in loop(*route.positions(), route.step, name="position", unroll=1):
            visit = route.visit(position)
            yield visit, [self._chunk(matrix, visit.start) for matrix in matrices]

    def zeros(self, size: int) -> RegisterSheet:
        layout = self._layout(self._padded(size))
        return RegisterSheet(layout, [Variable(literal(0, float32), "sum") for _ in range(layout.register_count)])

    def _multiply(
        self, sheet: RegisterSheet, columns: range, other: _Strips, own: _Strips | _Fragments, steps: range
    ) -> None:
        """Adds own · otherᵀ to these columns of the sheet. The tiles' columns count from the first of the `steps`."""
        atom, schedule = self._atom, self._schedule
        (height, breadth), width, count = atom.c.shape, atom.c.width, atom.b.register_count
        offsets = [atom.c.element_offset(element) for element in range(atom.c.element_count)]
        tops = range(0, len(columns), schedule.sharers * height)
        cells = {
            (top, copy): [sheet.registers[copy * breadth + n, columns.start + top + m] for m, n in offsets]
            for top, copy in itertools.product(tops, range(schedule.repeats))
        }
        sums = {
            place: [Variable(vector([cell.get() for cell in each[i : i + width]])) for i in range(0, len(each), width)]
            for place, each in cells.items()
        }
        # Unrolled, AMD's products would sink past the barriers, and keep all their operands in registers until then.
        is_unrolled = isinstance(own, dict) or schedule.lanes is not None or len(steps) == 1
        along = 0, len(steps) * atom.depth, atom.depth
        for k in range(*along) if is_unrolled else loop(*along, name="k", unroll=1):
            b = own[steps.start + cast(int, k)] if isinstance(own, dict) else self._load(own.at(0, k), self._own_layout)
            for top in tops:
                a = self._load(other.at(top, k), self._other_layout)
                for copy in range(schedule.repeats):
                    atom.issue(a, b[copy * count : (copy + 1) * count], sums[top, copy])
        for place, each in cells.items():
            found = [register.get() for register in sums[place]]
            for element, cell in enumerate(each):
                cell.set(found[element // width][element % width])

    def dots(self, held: _Rows | _Fragments, chunk: _Rows) -> RegisterSheet:
        atom, sheet = self._atom, self.zeros(chunk.height)
        for part, slices, hand_over in self._slices(chunk, *([held] if isinstance(held, _Rows) else [])):
            other = slices[0].staged(self._streamed, _breadth(atom, atom.a))
            own = slices[1].staged(self._own, _breadth(atom, atom.b)) if isinstance(held, _Rows) else held
            hand_over()
            steps = range(part.start, min(part.stop, chunk.matrix.size), atom.depth)
            self._multiply(sheet, range(chunk.height), other, own, steps)
        return sheet

    def wait(self, sheet: RegisterSheet) -> None:
        """Products finish at once."""

    def add_product(self, sums: RegisterSheet, weights: RegisterSheet, chunk: _Rows) -> None:
        atom, schedule = self._atom, self._schedule
        own = _Strips.of(self._own, schedule.rows, chunk.height, _breadth(atom, atom.b))
        rounded = {place: encode_half(weight.get(), schedule.dtype) for place, weight in weights.registers.items()}
        own.at(*weights.layout.lane_offset(thread_id())).write(rounded)
        for part, (coming,), hand_over in self._slices(chunk):
            other = coming.staged(self._streamed, _breadth(atom, atom.a), turned=True)
            hand_over()
            self._multiply(sums, part, other, own, range(0, chunk.height, atom.depth))

    def row_of(self, chunk: None, row: Int) -> Value:
        return self._summaries.load(row * SUMMARY_SIZE, SUMMARY_SIZE, aligned=True)

    def across(self, parts: list[Value], combine: Combine) -> list[Value]:
        """A product must come between two calls: its barriers keep the second from overwriting the first."""
        rows, members = self._schedule.rows, self._schedule.members().shape[1]
        if members == 1:
            return parts
        meeting = scratch("meeting", float32, (members + 1) * rows)
        for offset, part in zip(self._offsets, parts, strict=True):
            meeting[self._member * rows + self._lane_row + offset] = part
        barrier()

        def combined(row: Value) -> Value:
            return functools.reduce(combine, [meeting[row + member * rows] for member in range(members)])

        if members <= _FEW_MEMBERS:
            return [combined(as_value(self._lane_row + offset)) for offset in self._offsets]
        for first in range(0, rows, group_size()):
            with when(thread_id() < rows - first):
                meeting[members * rows + first + thread_id()] = combined(first + thread_id())
        barrier()
        return [meeting[members * rows + self._lane_row + offset] for offset in self._offsets]

    def exp2(self, exponent: Value) -> Value:
        lanes = self._schedule.lanes
        return lanes.exp2(exponent) if lanes else call("native_exp2", exponent)

    def write(self, matrix: Matrix, sums: RegisterSheet) -> None:
        lane_column = as_value(sums.layout.lane_offset(thread_id())[1])
        columns = sorted({column for _, column in sums.registers})
        for row, offset in zip(self.rows, self._offsets, strict=True):
            with when(row < matrix.rows):
                for run in map(columns.__getitem__, _runs(columns, _VECTOR)):
                    is_inside = run[0] + self._schedule.multiple < matrix.size or lane_column < matrix.size - run[0]
                    with when(sums.layout.shape[1] == matrix.size or is_inside):
                        matrix.store(row, lane_column + run[0], vector([sums.registers[offset, i].get() for i in run]))

    def write_columns(self, matrix: Matrix, *columns: list[Value]) -> None:
        for row, *entries in zip(self.rows, *columns, strict=True):
            with when((row < matrix.rows) & as_value(self._member).equals(0)):
                matrix.store(row, 0, vector(entries))

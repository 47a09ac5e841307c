"""The stream for CPUs: one work-item packs panels into its own memory, with no barriers.

Rows beyond an operand's span hold stale numbers, so the caller must discard those parts of the product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.lang.control import loop
from anygpu.lang.memory import Pointer, array
from anygpu.lang.streams import Slices
from anygpu.lang.streams.computed import Place
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value, lane_numbers, minimum, vector, where
from anygpu.lang.view import Direction, Position, Span, View, is_below, moved

#: Of computed elements, which mostly share their scale with this many neighbours.
_LEAST_RUN = 32


def padded_pitch(length: int, width: int) -> int:
    """Room for a vector that runs over, in an odd number of cache lines so that lines spread over the cache's sets."""
    unit = max(width, 16) if width > 4 else width
    return (-(-length // unit) + 1 | 1) * unit


def _load_along(view: View, position: Position, steps: Position, count: Value, width: int) -> Value:
    """`width` elements from `position` on, of which only the first `count` matter."""
    lanes = lane_numbers(width)
    in_line, moving = as_value(True), []
    for coordinate, step, limit in zip(position[1:], steps[1:], view.limits, strict=True):
        if isinstance(step, int) and step == 0:
            in_line &= is_below(coordinate, limit)
        else:
            moving.append((coordinate, step, limit))
    exists = near = as_value(True) if moving else in_line
    for coordinate, step, limit in moving:
        # What holds for the whole line goes into the limit, which leaves one comparison of vectors.
        exists &= is_below(coordinate + lanes * step, where(in_line, limit, 0))
        # Where this holds the vector overlaps the tensor, so reading it stays within the allocator's guard.
        near &= is_below(coordinate + (width - 1) * step, where(in_line, limit + (width - 1) * step, 0))
    address, stride = as_value(position[0]), steps[0]
    if isinstance(stride, int) and stride > 0:
        # A branch around the loads would keep the compiler from joining their shuffles.
        loaded = view.pointer.load_every(stride, where(near, address, 0), width)
    else:
        loaded = view.pointer.gather(where(exists & (lanes < count), address + lanes.to(address.dtype) * stride, 0))
    return where(exists, loaded, 0)


class _Packer:
    """Copies a rectangle of a view, line by line along the view's fast axis."""

    def __init__(self, view: View, most_lines: int, width: int) -> None:
        self._view, self._width = view, width
        self._slow, self._fast = (view.outer, view.depth) if view.depth_is_fast else (view.depth, view.outer)
        # Splitting an index into digits costs more than copying a short run, so do it once for each line.
        tabulated = bool(self._slow.axis.inner)
        types = [self._slow.address_type, *(as_value(limit).dtype for limit in view.limits)]
        self._table = [array("private", dtype, most_lines, "line") for dtype in types] if tabulated else []

    def _line_offset(self, slow: Direction, lines: Span, line: Value) -> Position:
        return tuple(column[line] for column in self._table) if self._table else slow.offset(lines.start + line)

    def copy(self, lines: Span, along: Span, destination: Pointer, pitch: int) -> None:
        view, fast, width = self._view, self._fast, self._width
        if self._table:
            for line in loop(0, lines.length, name="line"):
                for column, entry in zip(self._table, self._slow.offset(lines.start + line), strict=True):
                    column[line] = entry
        for run in fast.axis.runs(*along):
            start = moved(view.origin, fast.offset_of_digits([*run.outer_digits, run.first]))
            target, length = destination + (run.base + run.first - along.start), run.stop - run.first
            for line in loop(0, lines.length, name="line"):
                position = moved(start, self._line_offset(self._slow, lines, line))
                for i in loop(0, length, width):
                    address_step, *steps = fast.steps[-1]
                    here = moved(position, (i.to(fast.address_type) * address_step, *(i * step for step in steps)))
                    # What spills over the run's end is overwritten by the next run, or lands in the padding.
                    target.store(line * pitch + i, _load_along(view, here, fast.steps[-1], length - i, width))


class _ComputingPacker:
    """Like a `_Packer`, for a view with a prologue. It computes whole runs, and copies the part that is wanted."""

    def __init__(self, view: View, longest: int, width: int) -> None:
        assert view.prologue
        self._prologue, self._batch, self._width = view.prologue, view.origin[0], width
        self._run = max(min(view.prologue.period, _LEAST_RUN), view.prologue.width * view.prologue.lane_step)
        self._tables = view.prologue.tabulate()
        self._line = array("private", view.pointer.dtype.computed_as, longest + 2 * self._run + width, "computed")

    def copy(self, lines: Span, along: Span, destination: Pointer, pitch: int) -> None:
        prologue, first, step = self._prologue, along.start & -self._run, self._prologue.lane_step
        for line in loop(0, lines.length, name="line"):
            for start in loop(first, along.stop, self._run, name="start", unroll=1):
                place = Place(self._batch, lines.start + line, start)
                vectors = [*prologue.reading(place, self._run, self._tables).vectors()]
                in_order = (each for at in range(0, len(vectors), step) for each in transposed(vectors[at : at + step]))
                for number, each in enumerate(in_order):
                    self._line.store(start - first + number * prologue.width, each, aligned=True)
            for i in loop(0, along.length, self._width):
                destination.store(line * pitch + i, self._line.load(along.start - first + i, self._width))


def transposed(rows: list[Value]) -> list[Value]:
    """Takes the vectors' lanes in turn, and so transposes a square. Each round moves one bit from row to lane."""
    half, pairs = rows[0].width // 2, len(rows) // 2
    interleaved = [lane for pair in zip(range(half), range(half, 2 * half), strict=True) for lane in pair]
    for _ in range(pairs.bit_length()):
        rows = [
            vector([rows[row][lanes], rows[row + pairs][lanes]])[interleaved]
            for row in range(pairs)
            for lanes in (slice(half), slice(half, None))
        ]
    return rows


def _room(view: View, rows: int, depth: int, width: int, *, row_major: bool) -> tuple[Pointer, int]:
    lines, pitch = (rows, padded_pitch(depth, width)) if row_major else (depth + width, padded_pitch(rows, width))
    return array("private", view.pointer.dtype.computed_as, lines * pitch, "panel"), pitch


class Panel(NamedTuple):
    """Which rows of a view are packed, and how they are to lie."""

    view: View
    rows: Span
    most_rows: int
    #: Of the vectors that move them.
    width: int
    row_major: bool

    def pack(self, depth: Span, most_depth: int) -> Tile:
        view, rows, most_rows, width, row_major = self
        panel, pitch = _room(view, most_rows, most_depth, width, row_major=row_major)

        def packer_of(most_lines: int) -> _Packer | _ComputingPacker:
            longest = most_depth if view.depth_is_fast else most_rows
            return _ComputingPacker(view, longest, width) if view.prologue else _Packer(view, most_lines, width)

        if row_major == view.depth_is_fast:
            lines, along = (rows, depth) if row_major else (depth, rows)
            packer_of(most_rows if row_major else most_depth).copy(lines, along, panel, pitch)
            return Tile(panel, depth.length, pitch, row_major)
        strip, strip_pitch = _room(view, width, most_depth, width, row_major=True)
        packer = packer_of(width)
        for row in loop(rows.start, rows.stop, width, name="row"):
            packer.copy(Span(row, minimum(row + width, rows.stop)), depth, strip, strip_pitch)
            for k in loop(0, depth.length, width, name="k"):
                square = [strip.load(line * strip_pitch + k, width, aligned=True) for line in range(width)]
                target = panel + (k * pitch + row - rows.start)
                for line, column in enumerate(transposed(square)):
                    target.store(line * pitch, column, aligned=True)
        return Tile(panel, depth.length, pitch, row_major)


def pack_abreast(panels: Sequence[Panel], depth: Span, most_depth: int) -> list[Tile]:
    """Packs a line of each panel in turn, so that memory serves them all at once.

    That needs panels whose columns are contiguous, both in the view and as they are to lie.
    """
    rooms = [_room(each.view, each.most_rows, most_depth, each.width, row_major=False) for each in panels]
    for line in loop(0, depth.length, name="line"):
        for panel, (room, pitch) in zip(panels, rooms, strict=True):
            one = Span(depth.start + line, depth.start + line + 1)
            _Packer(panel.view, 1, panel.width).copy(one, panel.rows, room + line * pitch, pitch)
    return [Tile(room, depth.length, pitch, row_major=False) for room, pitch in rooms]


def packed_stream(panels: Sequence[Panel], span: Span, step: Int, *, most_step: int) -> Slices:
    for k in loop(*span, step, name="k"):
        part = Span(k, minimum(k + step, span.stop))
        yield k, [each.pack(part, most_step) for each in panels]

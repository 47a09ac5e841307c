"""A mask, its map of blocks, and the lists by which a pass skips what the mask hides.

The map has a state for each square of `CELL` queries by `CELL` keys. A state is a set of flags, so that of a larger
block is the union of its squares'. From the map, each pass gets a list of the steps that each of its blocks must visit.
Both are made on the device. A mask that comes as lists of blocks has a map whose squares are those blocks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.compiler.graph import Node
from anygpu.compiler.index import ceil_div
from anygpu.compiler.instructions import index_type
from anygpu.compiler.loop_settings import group_size
from anygpu.compiler.steps import Handwritten
from anygpu.families.launching import buffer_of, for_each
from anygpu.lang import control
from anygpu.lang.arguments import Buffer, Divisor, Parameter, split_index, stride_argument
from anygpu.lang.control import Variable, barrier, group_id, loop, thread_id, when
from anygpu.lang.dtypes import bool_, int32, uint8
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Int, Value, as_value, fold_lanes, lane_numbers, literal, minimum, where
from anygpu.lang.view import is_below

CELL = 64
#: Some pair counts. Some pair's score is changed or hidden. That is other than by hiding just the keys after a query.
SHOWS, ALTERS, IRREGULAR = 1, 2, 4
ANY_STATE = SHOWS | ALTERS | IRREGULAR
HIDDEN = ALTERS | IRREGULAR
_CPU_LANES = 16


class Mask(NamedTuple):
    """Added to the scaled scores. A boolean mask adds minus infinity where it is false."""

    pointer: Pointer
    origin: Value
    #: Along batches, heads, queries and keys.
    strides: tuple[Int, ...]

    @classmethod
    def of(cls, node: Node) -> Mask:
        place = node.graph.realize(node)
        dtype = index_type(place.storage.length)
        batch, head, *inner = (s if extent > 1 else 0 for s, extent in zip(place.strides, node.shape, strict=True))
        strides = Parameter(batch, dtype), Parameter(head, dtype), *(stride_argument(each, dtype) for each in inner)
        return cls(Buffer(place.storage, node.dtype, "mask"), Parameter(place.offset, dtype), strides)

    def _address(self, *index: Value) -> Value:
        address = self.origin
        for entry, stride in zip(index, self.strides, strict=True):
            if as_value(stride).literal != 0:
                address = address + entry.to(address.dtype) * stride
        return address

    @staticmethod
    def _added(entries: Value) -> Value:
        return where(entries, 0.0, -math.inf) if entries.dtype is bool_ else entries

    def at(self, *index: Value) -> Value:
        return self._added(self.pointer.gather(self._address(*index)))

    def beside(self, index: Sequence[Value], dim: int, offset: Int, exists: Value) -> Value:
        """The entry `offset` further along `dim`, if it `exists`. Neighbours then share one address in registers."""
        first = self.pointer + self._address(*index)
        return self._added(first.load(as_value(offset, self.origin.dtype) * self.strides[dim], valid=exists))

    def run(self, width: int, *index: Value) -> Value:
        """The entries of `width` keys, which must be neighbours in memory."""
        return self._added(self.pointer.load(self._address(*index), width))


def _state(query: Value, key: Value, added: Value) -> Value:
    shows, alters = where(added.differs(-math.inf), ANY_STATE, 0), where(added.differs(0), ANY_STATE, 0)
    return shows & SHOWS | alters & ALTERS | where(key <= query, alters, shows) & IRREGULAR


def classify(
    mask: Mask, width: int, cells: tuple[Divisor, ...], queries: Value, keys: Value, given: Value, states: Pointer
) -> None:
    """Each workgroup finds one square's state, on top of the flags that are `given`.

    Past the mask's edge it reads earlier entries again, which can only make a state more cautious.
    """
    batch, head, down, across = split_index(group_id(), cells)
    top, left, lanes = down * CELL, across * CELL, control.group_size()
    side = min(lanes, CELL)
    found, corner = Variable(literal(ANY_STATE, int32, width), "found"), mask.at(batch, head, top, left)
    # One entry gives a bias away, and the rest of it need not be read.
    with when(corner.equals(0) | corner.equals(-math.inf)):
        found.set(given)
        for row in loop(0, CELL, lanes // side, name="row", unroll=16 if lanes > 1 else None):
            query = minimum(top + thread_id() // side + row, queries - 1)
            for column in range(0, CELL, side * width):
                key = minimum(left + thread_id() % side * width + column, keys - width)
                added = mask.run(width, batch, head, query, key)
                found.set(found.get() | _state(query, key + lane_numbers(width), added))
    state = fold_lanes(found.get(), operator.or_)
    if lanes > 1:
        meeting = array("local", int32, lanes, "meeting")
        meeting[thread_id()] = state
        barrier()
    with when(thread_id().equals(0)):
        for first in range(0, lanes if lanes > 1 else 0, 4):
            state |= fold_lanes(meeting.load(first, 4, aligned=True), operator.or_)
        states[group_id()] = state.to(uint8)


def block_map(mask: Node) -> Node:
    """The states, by batch, head, queries and keys. It is broadcast where the mask is, and made once in a graph."""
    graph, place = mask.graph, mask.graph.realize(mask)
    if (key := (block_map, place, mask.shape)) not in graph.shared:
        batch, heads, queries, keys = (n if stride else 1 for n, stride in zip(mask.shape, place.strides, strict=True))
        states = graph.shared[key] = graph.empty((batch, heads, ceil_div(queries, CELL), ceil_div(keys, CELL)), uint8)
        lanes = group_size(graph.capabilities)
        width = _CPU_LANES if lanes == 1 and place.strides[3] == 1 and keys >= _CPU_LANES else 1
        # An entry that stands for many queries or keys cannot tell whether it follows the diagonal.
        numbers = map(Parameter, (queries, keys, IRREGULAR * (1 in (queries, keys))))
        arguments = Mask.of(mask), width, tuple(map(Divisor.of, states.shape[1:])), *numbers, buffer_of(states)
        graph.add(Handwritten(KernelCall(classify, arguments, states.size, lanes), (graph.realize(states).storage,)))
    return graph.shared[key]


class BlockLists(NamedTuple):
    """For each batch, head and block of queries, the blocks of keys that it sees. Batches and heads may broadcast."""

    #: A block's queries and keys.
    size: tuple[int, int]
    #: The blocks of keys that there are.
    across: int
    #: The counts and the numbers of the blocks that are seen in part, and then of any that are seen in full.
    lists: tuple[Node, ...]


def _mark_listed(row: Value, across: Value, lists: tuple[tuple[Pointer, Pointer, Value], ...], states: Pointer) -> None:
    line = states + row * across
    for block in loop(0, across, name="block"):
        line[block] = HIDDEN
    for (counts, numbers, length), state in zip(lists, (ANY_STATE, SHOWS), strict=False):
        for place in loop(0, minimum(counts[row].to(row.dtype), length), name="place"):
            block = numbers[row * length + place].to(row.dtype)
            with when(is_below(block, across)):
                line[block] = state


def listed_map(blocks: BlockLists) -> Node:
    """Like `block_map`, with a state for each of these blocks."""
    graph, counts, numbers = blocks.lists[0].graph, blocks.lists[::2], blocks.lists[1::2]
    if (key := (listed_map, blocks.across, *((graph.realize(n), n.shape) for n in blocks.lists))) not in graph.shared:
        states = graph.shared[key] = graph.empty((*counts[0].shape, blocks.across), uint8)
        lists = tuple((count, number, number.shape[3]) for count, number in zip(counts, numbers, strict=True))
        for_each(_mark_listed, [counts[0].size], (blocks.across, lists, states), [states], cost=2 * blocks.across)
    return graph.shared[key]


class Visits(NamedTuple):
    """For each block, a line: its number of steps, and then each step's first row with its state in the low bits."""

    lines: Pointer
    #: Along batches, heads and blocks.
    strides: tuple[Value, ...]

    def line(self, *index: Value) -> Pointer:
        return self.lines + sum(at.to(stride.dtype) * stride for at, stride in zip(index, self.strides, strict=True))


class Side(NamedTuple):
    """The queries or the keys, as a pass divides them."""

    length: int
    part: int
    #: The side of the map's squares, unless that is `CELL`.
    cell: int | None = None


class _Cells(NamedTuple):
    """A side, in the kernel that lists visits."""

    length: Value
    part: Value
    cell: Value | None
    #: Of the map.
    stride: Value

    def under(self, first: Value) -> tuple[Value, Value]:
        """The squares that the part from `first` on covers."""
        cell = CELL if self.cell is None else self.cell
        return first // cell, (minimum(first + self.part, self.length) + (cell - 1)) // cell


def _list_visits(
    line: Value,
    states: Pointer,
    blocks: Value,
    head_stride: Value,
    own: _Cells,
    other: _Cells,
    lookahead: Value,
    by_key: Value,
    line_length: Value,
    lines: Pointer,
) -> None:
    first, count = line % blocks * own.part, Variable(literal(0, line.dtype), "count")
    states, lines = states + line // blocks * head_stride, lines + line * line_length
    for start in loop(0, other.length, other.part, name="start"):
        union = Variable(0, "state")
        for down in loop(*own.under(first), name="down"):
            for across in loop(*other.under(start), name="across"):
                union.set(union.get() | states[down * own.stride + across * other.stride].to(int32))
        state = union.get()
        nearest = where(by_key.equals(0), start - first - own.part, first - start - other.part) + 1
        with when((state & SHOWS).differs(0) & (nearest <= where(is_triangle(state), 0, lookahead))):
            count.set(count.get() + 1)
            lines[count.get()] = start.to(int32) | state
    lines[0] = count.get().to(int32)


def is_triangle(state: Value) -> Value:
    """Whether the block is hidden as causality would hide it, so that the mask need not be read."""
    return (state & (ALTERS | IRREGULAR)).equals(ALTERS)


def needs_reading(state: Value) -> Value:
    return as_value(True) if state.literal == ANY_STATE else state.equals(ANY_STATE)


def visit_lists(states: Node, own: Side, other: Side, lookahead: int, *, by_key: bool) -> Node:
    """The lines of `Visits`, by batch, head and block, for a pass that owns queries or, if `by_key`, keys."""
    graph = states.graph
    if (key := (visit_lists, states, own, other, lookahead, by_key)) not in graph.shared:
        batch, heads, down, across = states.shape
        blocks, steps = (ceil_div(side.length, side.part) for side in (own, other))
        lines = graph.shared[key] = graph.empty((batch, heads, blocks, 1 + steps), int32)
        strides = (across * (down > 1), int(across > 1))[:: -1 if by_key else 1]
        sides = (_Cells(*side, stride) for side, stride in zip((own, other), strides, strict=True))  # type: ignore[arg-type]
        arguments = states, blocks, down * across, *sides, lookahead, int(by_key), 1 + steps, lines
        for_each(_list_visits, [batch * heads * blocks], arguments, [lines], cost=8 * steps)
    return graph.shared[key]


def visits(lines: Node) -> Visits:
    dtype = index_type(lines.size)
    strides = (stride * (extent > 1) for stride, extent in zip(lines.strides[:3], lines.shape, strict=False))
    return Visits(buffer_of(lines), tuple(Parameter(stride, dtype, "stride") for stride in strides))

"""The matmul schedule for a driver that runs each work-item in one lane of a CPU's vectors, as Mesa's lavapipe does.

There, a load whose address differs between lanes is a gather, from local memory too, and costs as much as twenty
products. One whose address is the same is nearly free. So all work-items share their rows, and nothing is staged.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.families.matmul.schedules.gpu import finish_cells
from anygpu.lang.control import Variable, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.values import Value, literal, minimum, multiply_add, vector, where
from anygpu.lang.view import Position, Span, View, moved

#: For each line of an operand, its elements in one turn. They are loaded as they are asked for.
type Terms = Iterable[list[Value]]
#: The most elements that one load brings.
_WIDTH = 4


def _load(view: View, position: Position, width: int) -> list[Value]:
    if view.limits:
        exists = view.exists(position)
        loaded = where(exists, view.pointer.load(where(exists, position[0], 0), width, aligned=True), 0)
    else:
        loaded = view.pointer.load(position[0], width, aligned=True)
    return [loaded[lane] for lane in range(width)] if width > 1 else [loaded]


class _Reader:
    """Reads `count` neighbouring lines from `first` on, in vectors where the view has them."""

    def __init__(self, view: View, span: Span, first: Value | int, count: int) -> None:
        width = min(view.alignment, _WIDTH if view.depth_is_fast else min(_WIDTH, count))
        self._view, (self._down, self._along) = view, (1, width) if view.depth_is_fast else (width, 1)
        last = (span.stop - 1) & -self._down
        lines = (minimum(span.start + first + line, last) for line in range(0, count, self._down))
        self._starts = [moved(view.origin, view.outer.offset(line)) for line in lines]

    def terms(self, k: Value, count: int) -> Terms:
        view, down, along = self._view, self._down, min(self._along, count)
        steps = [view.depth.offset(k + ahead) for ahead in range(0, count, along)]
        for start in self._starts:
            elements = [each for step in steps for each in _load(view, moved(start, step), down * along)]
            yield from (elements[line::down] for line in range(down))


def _own(choices: Sequence[Value]) -> Value:
    """Picks the one at this work-item's position."""
    if (half := len(choices) // 2) == 0:
        return choices[0]
    return where((thread_id() & half).equals(0), _own(choices[:half]), _own(choices[half:]))


def _picked(terms: Terms, run: int) -> Terms:
    """This work-item's columns, out of those of the whole workgroup."""
    lines = list(terms)
    return ([_own(choices) for choices in zip(*lines[column::run], strict=True)] for column in range(run))


def _handed_out(values: list[Value], count: int) -> Iterator[tuple[Value, list[Value]]]:
    """A loop over the values, `count` at a time. They move up in each turn, since indexing them would gather."""
    waiting = [Variable(value, "waiting") for value in values]
    for first in loop(0, len(values), count, name="first", unroll=1, never_empty=True):
        yield first, [each.get() for each in waiting[:count]]
        for earlier, later in zip(waiting, waiting[count:], strict=False):
            earlier.set(later.get())


@dataclass(frozen=True)
class Broadcast:
    rows: int = 32
    #: The neighbouring columns of a work-item.
    run: int = 2
    #: The terms that a turn adds to each sum, which lives on the stack between turns.
    depth: int = 4
    group_size: int = 8

    @property
    def columns(self) -> int:
        return self.run * self.group_size

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        return Grid.of(shape, blocks, baked=True, band=8)

    def accumulator(self, block: OutputBlock, dtype: DType) -> _Sums:
        return _Sums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Sequence[Terms]]]:
        """Lines beyond an operand's end repeat its last."""
        assert not (a.prologue or b.prologue)
        # Loading all columns in vectors, and picking among them, costs less than gathering one's own.
        picks = b.alignment > 1
        rows = _Reader(a, block.rows, 0, self.rows)
        columns = _Reader(b, block.columns, *((0, self.columns) if picks else (thread_id() * self.run, self.run)))
        first, stop = block.depth
        middle = stop - block.depth.length % self.depth
        for count, span in (self.depth, (first, middle)), (1, (middle, stop)):
            # lavapipe runs the body once more if a loop's test comes first.
            with when(span[0] < span[1]):
                for k in loop(*span, count, name="k", unroll=1, never_empty=True):
                    terms = columns.terms(k, count)
                    yield k, [rows.terms(k, count), _picked(terms, self.run) if picks else terms]


class _Sums:
    def __init__(self, schedule: Broadcast, block: OutputBlock, dtype: DType) -> None:
        self._block, self._run = block, schedule.run
        self._sums = [Variable(literal(0, dtype), "sum") for _ in range(schedule.rows * schedule.run)]

    def add_product(self, a: Terms, b: Terms) -> None:
        columns = list(b)
        for total, pair in zip(self._sums, ((row, column) for row in a for column in columns), strict=True):
            value = total.get()
            for x, y in zip(*pair, strict=True):
                value = multiply_add(x, y, value)
            total.set(value)

    def write(self, output: Output, mend: Mend | None) -> Value:
        """In loops, so that the epilogue is compiled once."""
        block, run, failed = self._block, self._run, Variable(False, "failed")
        output = output._replace(width=min(output.width, run))
        # Two levels move far fewer sums than one would.
        for band, some in _handed_out([total.get() for total in self._sums], len(self._sums) // 4):
            for first, sums in _handed_out(some, output.width):
                row, column = block.rows.start + (band + first) // run, thread_id() * run + first % run
                finish_cells(output, block, block.columns.start + column, [(row, [vector(sums)].copy)], mend, failed)
        return failed.get()

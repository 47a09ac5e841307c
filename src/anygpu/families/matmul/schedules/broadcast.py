"""The matmul schedule for a driver that runs each work-item in one lane of a CPU's vectors, as Mesa's lavapipe does.

There, a load whose address differs between lanes is a gather, from local memory too, and costs as much as twenty
products. One whose address is the same is nearly free. So all work-items share their rows, and nothing is staged.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from anygpu.families.matmul.kernel import BlockSizes, Grid, Mend, Output, OutputBlock, Shape
from anygpu.families.matmul.schedules.gpu import finish_cells
from anygpu.lang.control import Variable, barrier, loop, thread_id, when
from anygpu.lang.dtypes import DType
from anygpu.lang.memory import scratch
from anygpu.lang.values import Value, literal, minimum, multiply_add, where
from anygpu.lang.view import Position, Span, View, moved

#: For each line of an operand, its elements in one turn. They are loaded as they are asked for.
type Terms = Iterable[list[Value]]


def _element(view: View, position: Position) -> Value:
    if not view.limits:
        return view.pointer[position[0]]
    exists = view.exists(position)
    return where(exists, view.pointer[where(exists, position[0], 0)], 0)


def _terms(view: View, lines: list[Position], k: Value, count: int) -> Terms:
    steps = [view.depth.offset(k + ahead) for ahead in range(count)]
    return ([_element(view, moved(line, step)) for step in steps] for line in lines)


@dataclass(frozen=True)
class Broadcast:
    rows: int = 32
    columns: int = 32
    #: The terms that a turn adds to each sum, which lives on the stack between turns.
    depth: int = 4
    group_size: int = 8

    def grid(self, shape: Shape, blocks: BlockSizes) -> Grid:
        return Grid.of(shape, blocks, baked=True, band=8)

    def accumulator(self, block: OutputBlock, dtype: DType) -> _Sums:
        return _Sums(self, block, dtype)

    def stream(self, a: View, b: View, block: OutputBlock) -> Iterator[tuple[Value, Sequence[Terms]]]:
        """Lines beyond an operand's end repeat its last."""
        assert not (a.prologue or b.prologue)

        def start(view: View, span: Span, line: Value | int) -> Position:
            return moved(view.origin, view.outer.offset(minimum(span.start + line, span.stop - 1)))

        rows = [start(a, block.rows, row) for row in range(self.rows)]
        columns = [start(b, block.columns, thread_id() + first) for first in range(0, self.columns, self.group_size)]
        first, stop = block.depth
        middle = stop - block.depth.length % self.depth
        for count, span in (self.depth, (first, middle)), (1, (middle, stop)):
            # lavapipe runs the body once more if a loop's test comes first.
            with when(span[0] < span[1]):
                for k in loop(*span, count, name="k", unroll=1, never_empty=True):
                    yield k, [_terms(a, rows, k, count), _terms(b, columns, k, count)]


class _Sums:
    def __init__(self, schedule: Broadcast, block: OutputBlock, dtype: DType) -> None:
        self._schedule, self._block, self._dtype = schedule, block, dtype
        count = schedule.rows * schedule.columns // schedule.group_size
        self._sums = [Variable(literal(0, dtype), "sum") for _ in range(count)]

    def add_product(self, a: Terms, b: Terms) -> None:
        columns = list(b)
        for total, pair in zip(self._sums, ((row, column) for row in a for column in columns), strict=True):
            value = total.get()
            for x, y in zip(*pair, strict=True):
                value = multiply_add(x, y, value)
            total.set(value)

    def write(self, output: Output, mend: Mend | None) -> Value:
        """Through local memory, so that the epilogue is compiled once."""
        block, lanes, columns = self._block, self._schedule.group_size, self._schedule.columns
        slab, failed = scratch("sums", self._dtype, lanes * len(self._sums)), Variable(False, "failed")
        for number, total in enumerate(self._sums):
            slab[thread_id() + number * lanes] = total.get()
        barrier()
        first, stop = thread_id() * output.width, block.rows.length * columns
        for cell in loop(first, stop, lanes * output.width, name="cell", unroll=1):
            sums = [slab.load(cell, output.width, aligned=True)]
            cells = [(block.rows.start + cell // columns, sums.copy)]
            finish_cells(output, block, block.columns.start + cell % columns, cells, mend, failed)
        return failed.get()

"""LU with partial pivoting on a GPU, with one launch for each strip of columns.

A launch applies the strip before it to the panel's later strips, each in the registers of one workgroup. The first of
those goes on to factor its own. Further workgroups meanwhile move the rows of all the matrix's other columns.

A strip's exchanges are kept as moves that can all be made at once. For each of the strip's top rows, the two columns
of `moves` say which row comes there, and where the row that was there goes. Both count from the strip's diagonal.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running, dividing_by, ordinals_of
from anygpu.families.dense.kernels.matrices import Matrices
from anygpu.families.dense.kernels.team import Holding
from anygpu.lang.arguments import Divisor
from anygpu.lang.control import Variable, barrier, group_id, loop, thread_id, when
from anygpu.lang.dtypes import int32, uint32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, as_value, call, literal, minimum, where

_SOURCE, _TARGET, MOVES = range(3)
#: The columns in which a work-item moves one row.
_MOVED_COLUMNS = 4
_NO_ROW = int(int32.highest)


def moved_columns(holding: Holding) -> int:
    """Those that one workgroup moves the rows of."""
    return _MOVED_COLUMNS * holding.size // holding.columns


class Strip(NamedTuple):
    """One launch. The columns from `earlier` to `first` are factored but not applied, and the panel ends at `stop`."""

    a: Matrices
    pivots: Matrices
    moves: Matrices
    #: Gets the first zero pivot.
    info: Matrices
    rows: Value
    columns: Value
    earlier: Value
    first: Value
    stop: Value
    batch: Divisor

    def of(self, batch: Value) -> Strip:
        a, pivots, moves, info = (each.of(batch) for each in (self.a, self.pivots, self.moves, self.info))
        return self._replace(a=a, pivots=pivots, moves=moves, info=info)

    def move_rows(
        self,
        holding: Holding,
        top: Value,
        count: Value,
        column_at: Callable[[Value], Value],
        arriving: Callable[[Element, Value, Value], Element],
    ) -> None:
        """Makes the moves of the strip at `top` in `count` columns. `arriving` gives what a top row then holds."""
        a, row = self.a.at(top, 0), thread_id() % holding.columns
        has_row = (top + row < self.rows) & (count > 0)
        source, target = (self.moves.get(top + row, each, has_row) for each in (_SOURCE, _TARGET))
        step = holding.size // holding.columns
        places = [thread_id() // holding.columns + offset for offset in range(0, moved_columns(holding), step)]
        columns = [(column_at(place), has_row & (place < count)) for place in places]
        found = [[a.load(each, column, exists) for each in (source, row)] for column, exists in columns]
        barrier(orders_global=True)
        for place, (column, exists), (comes, goes) in zip(places, columns, found, strict=True):
            with when(exists):
                a.store(row, column, arriving(comes, row, place))
                with when(target >= holding.columns):
                    a.store(target, column, goes)


def _largest(size: Value, words: Pointer) -> tuple[Value, Value]:
    """Whether no work-item has a larger size, and whether any is positive. `words` must hold two zeros.

    Sizes are ordered as their bits are, and integer atomics give the same result in any order.
    """
    bits, is_largest, found = size.view(ordinals_of(size.dtype)), as_value(True), literal(0, uint32)
    for position, shift in enumerate(range(8 * size.dtype.size - 32, -1, -32)):
        word = where(is_largest, (bits >> shift).to(uint32), 0)
        (words + position).atomic("max", word)
        barrier()
        is_largest, found = is_largest & word.equals(words[position]), found | words[position]
    return is_largest, found.differs(0)


def _factor(holding: Holding, job: Strip, held: Sequence[Sequence[Running]], upper: Matrices, marks: Pointer) -> None:
    """Rows stay in their registers, where a pivot's is cleared, and move only at the end.

    Each step shifts the registers by a column, so that all steps share their code. Only the top rows can be displaced,
    and those are their work-items' first. A row is known by twice its position, plus one unless it is such a first.
    """
    first, member, rows = job.first, thread_id(), holding.own_rows()
    a, moves, count = job.a.at(first, first), job.moves.at(first, 0), minimum(job.stop - first, holding.columns)
    position, failure = Variable(member, "position"), Variable(0, "failure")
    for j in loop(0, count, name="j", unroll=1, never_empty=True):
        sizes, codes = [line[0].get().size() for line in held], [2 * position.get(), *(2 * i + 1 for i in rows[1:])]
        best = functools.reduce(functools.partial(call, "fmax"), sizes)
        is_largest, is_positive = _largest(where(best > 0, best, 0), marks + 4 * j)
        chosen = marks + (4 * j + 2)
        with when(is_largest & is_positive):
            candidates = (where(size.equals(best), code, _NO_ROW) for size, code in zip(sizes, codes, strict=True))
            chosen.atomic("max", (_NO_ROW - functools.reduce(minimum, candidates)).view(uint32))
        barrier()
        winner = where(is_positive, _NO_ROW - chosen[0].view(int32), 2 * j)
        wins = [winner.equals(code) for code in codes]
        with when(functools.reduce(operator.or_, wins)):
            for row, line, is_pivot in zip(rows, held, wins, strict=True):
                with when(is_pivot):
                    upper.store_run(0, j, [each.get() for each in line])
                    moves.put(j, _SOURCE, row)
                    for each in line:
                        each.set(a.zero)
            job.pivots.put(first + j, 0, first + (winner >> 1) + 1)
        position.set(where(wins[0], j, where(position.get().equals(j), winner >> 1, position.get())))
        barrier()
        pivot, *heads = upper.load_run(0, j, holding.columns)
        is_zero = pivot.size().equals(0)
        failure.set(where(is_zero & failure.get().equals(0), first + j + 1, failure.get()))
        divide = dividing_by(pivot.unless(is_zero, 1))
        for row, line in zip(rows, held, strict=True):
            factor = divide(line[0].get())
            with when(first + row < job.rows):
                a.store(row, j, factor)
            for target, source, head in zip(line, line[1:], heads, strict=False):
                target.set(source.get().minus_product(factor, head))
    with when(member < holding.columns):
        moves.put(member, _TARGET, position.get())
        with when((count <= position.get()) & (position.get() < holding.columns)):
            moves.put(position.get(), _SOURCE, member)
    with when(member.equals(0)), when(first.equals(0) | job.info.get(0).equals(0)):
        job.info.put(0, 0, failure.get())
    barrier(orders_global=True)

    def finished(element: Element, row: Value, column: Value) -> Element:
        return element.unless(column >= row, upper.load(column - row, row, column >= row))

    job.move_rows(holding, first, count, lambda place: first + place, finished)


def eliminate_strip(holding: Holding, strip: Strip) -> None:
    (group, batch), width, member = strip.batch.divide(group_id()), holding.columns, thread_id()
    job, left, pending = strip.of(batch), strip.first + group * width, strip.first - strip.earlier
    a, is_strip = job.a, left < job.stop
    lower, upper = (a.scratch("local", width, width) for _ in range(2))
    # For each step, two words of the largest size, and one that is largest for the first row of that size.
    marks = array("local", uint32, 4 * width, "marks")
    # The other columns are numbered without those from `earlier` to `stop`.
    others = (group - (job.stop - job.first + width - 1) // width) * moved_columns(holding)
    count = where(is_strip, minimum(job.stop - left, width), job.columns - (job.stop - job.earlier) - others)
    solves = is_strip & (pending > 0)

    def column_at(place: Value) -> Value:
        other = others + place
        return where(is_strip, left + place, where(other < job.earlier, other, other + job.stop - job.earlier))

    def noted(element: Element, row: Value, place: Value) -> Element:
        with when(is_strip):
            upper.store(place, row, element)
        return element

    for place in loop(member, 4 * width, holding.size):
        marks[place] = 0
    for place in loop(member, where(solves, width * width, 0), holding.size):
        row, column = place % width, place // width
        lower.store(column, row, a.load(job.earlier + row, job.earlier + column))
    job.move_rows(holding, job.earlier, where(pending > 0, count, 0), column_at, noted)
    barrier(orders_global=True)
    with when(solves & (member < width)):
        solved: list[Element] = []
        for top in range(width):
            element = upper.load(member, top, member < count)
            for factor, known in zip(lower.load_run(0, top, top), solved, strict=True):
                element = element.minus_product(factor, known)
            solved.append(element)
            upper.store(member, top, element)
            with when(member < count):
                a.store(job.earlier + top, left + member, element)
    rows = [(job.first + row, is_strip & (job.first + row < job.rows)) for row in holding.own_rows()]
    # The last column stands in for any beyond it, since a condition for each element would take the registers.
    columns = [left + minimum(count - 1, k) for k in range(width)]
    held = [[Running(a.load(row, column, exists)) for column in columns] for row, exists in rows]
    barrier()
    for k in loop(0, where(solves, width, 0), name="k", unroll=2):
        factors, heads = [a.load(row, job.earlier + k, exists) for row, exists in rows], upper.load_run(0, k, width)
        for line, factor in zip(held, factors, strict=True):
            for each, head in zip(line, heads, strict=True):
                each.set(each.get().minus_product(factor, head))
    for offset in range(width):
        for (row, exists), line in zip(rows, held, strict=True):
            with when(exists & (offset < where(group > 0, count, 0))):
                a.store(row, left + offset, line[offset].get())
    with when(is_strip & group.equals(0)):
        _factor(holding, job, held, upper, marks)

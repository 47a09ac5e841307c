"""Cholesky's factor on a GPU, with one launch for each column of square tiles.

A launch subtracts what the column before it left pending from all later tiles. The workgroups of its own column go on
to factor theirs, so the serial work hides the rest. Each of those factors the diagonal tile too, and so waits for none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element, Running
from anygpu.families.dense.kernels.matrices import Matrices
from anygpu.lang.arguments import Divisor
from anygpu.lang.control import Variable, barrier, group_id, loop, thread_id, when
from anygpu.lang.values import Int, Value, call, minimum, where


class Tiling(NamedTuple):
    """A workgroup of `lanes` by `lanes` holds two tiles, and each work-item `held` by `held` elements of both.

    A work-item's columns are neighbours. Its rows lie `lanes` apart, so that neighbours follow global memory.
    """

    lanes: int
    held: int

    @property
    def side(self) -> int:
        return self.lanes * self.held

    def staged_row(self, row: Value) -> Value:
        """Where a row of the two tiles lies in local memory, in which those of one work-item are neighbours."""
        return (row & self.side) + (row & (self.lanes - 1)) * self.held + (row & (self.side - 1)) // self.lanes


class TileColumn(NamedTuple):
    """One launch. `a` starts at its diagonal tile, and the `pending` columns lie just before that."""

    a: Matrices
    rows: Value
    columns: Value
    pending: Value
    #: Gets the diagonal tile's factor. Other workgroups may be reading the tile itself.
    diagonal: Matrices
    info: Matrices
    #: The rows that are factored already.
    above: Value
    batch: Divisor
    #: A matrix's first workgroups factor. The others come in runs, each of which shares a long column and a short one.
    factoring: Value
    run: Divisor

    def own_tiles(self, group: Value, side: int) -> tuple[Value, list[Value]]:
        """The first column of a workgroup's tiles, and the first row of each. Spare workgroups are beyond the end."""
        factors = group < self.factoring
        down, across = ((each + side - 1) // side for each in (self.rows, self.columns))
        pair, place = self.run.divide(where(factors, 0, group - self.factoring))
        long, short = 1 + pair, across - 1 - pair
        beyond = place - (down - long + 1) // 2
        top = where(beyond < 0, long + 2 * place, where(short > long, short + 2 * beyond, down))
        tops = where(factors, 0, top), where(factors, group, top) + 1
        return where(factors, 0, where(beyond < 0, long, short)) * side, [each * side for each in tops]


class _Tiles:
    """A work-item's part of two tiles, and the local memory through which their updates pass."""

    def __init__(self, tiling: Tiling, job: TileColumn, left: Value, tops: Sequence[Value]) -> None:
        self.tiling, self.job, self.left, self.tops = tiling, job, left, tops
        self.down, self.across = thread_id() % tiling.lanes, thread_id() // tiling.lanes
        self.rows = [row for top in tops for row in self._own_rows(top)]
        self.columns = [left + self.across * tiling.held + offset for offset in range(tiling.held)]
        existing = (minimum(j, job.columns - 1) for j in self.columns)
        self.sums = [[Running(job.a.load(i, j, i < job.rows)) for i in self.rows] for j in existing]
        self.for_rows, self.for_columns = (job.a.scratch("local", n * tiling.side, tiling.lanes) for n in (2, 1))

    def _own_rows(self, top: Value) -> list[Value]:
        return [top + self.down + offset for offset in range(0, self.tiling.side, self.tiling.lanes)]

    def _exists(self, row: Value, column: Value) -> Value:
        return (row < self.job.rows) & (column < self.job.columns)

    def _stage(self, staged: Matrices, column: Int, elements: Sequence[Element]) -> None:
        held = self.tiling.held
        for tile in range(2):
            staged.store_run(tile * self.tiling.side + self.down * held, column, elements[tile * held :][:held])

    def _subtract_staged(self, k: Int) -> None:
        held, side = self.tiling.held, self.tiling.side
        column = [x for top in (0, side) for x in self.for_rows.load_run(top + self.down * held, k, held)]
        for sums, factor in zip(self.sums, self.for_columns.load_run(self.across * held, k, held), strict=True):
            for total, element in zip(sums, column, strict=True):
                total.add_product(element, factor)

    def subtract_pending(self) -> None:
        job, lanes, count = self.job, self.tiling.lanes, len(self.rows)
        rows = [*self.rows, *self._own_rows(self.left)]
        depth = where(self.tops[0] < job.rows, job.pending, 0)

        def fetch(start: Int) -> list[Element]:
            return [job.a.load(i, start + self.across - depth, (i < job.rows) & (start < depth)) for i in rows]

        fetched = [Running(each) for each in fetch(0)]
        for start in loop(0, depth, lanes, name="start", unroll=1):
            self._stage(self.for_rows, self.across, [each.get() for each in fetched[:count]])
            for position, each in enumerate(fetched[count:]):
                self.for_columns.store(self.down + position * lanes, self.across, -each.get().conjugate())
            for each, element in zip(fetched, fetch(start + lanes), strict=True):
                each.set(element)
            barrier()
            for k in loop(0, lanes, name="k", unroll=4):
                self._subtract_staged(k)
            barrier(orders_global=True)

    def store(self) -> None:
        for j, sums in zip(self.columns, self.sums, strict=True):
            for i, total in zip(self.rows, sums, strict=True):
                with when(self._exists(i, j)):
                    self.job.a.store(i, j, total.get())

    def factor(self, count: Value, reports: Value) -> None:
        """Factors `count` columns, `held` at a time: a work-item for each row finishes those, and all subtract them."""
        job, (_, held), side = self.job, self.tiling, self.tiling.side
        raw, failure, own = job.a.scratch("local", 2 * side, held), Variable(0, "failure"), thread_id()
        row = where(own < side, own, self.tops[1] + own - side)
        for first in loop(0, count, held, name="first", unroll=1):
            with when((self.across * held).equals(first)):
                for column, sums in enumerate(self.sums):
                    self._stage(raw, column, [total.get() for total in sums])
            barrier(orders_global=True)
            with when(own < 2 * side):
                places = [self.tiling.staged_row(each) for each in (*(first + k for k in range(held)), own)]
                lines = [[raw.load(place, k) for k in range(held)] for place in places]
                for k, square in enumerate(_factor_corner(lines)):
                    j = first + k
                    fails = failure.get().equals(0) & ~(square > 0) & (j < count)
                    failure.set(where(fails, job.above + j + 1, failure.get()))
                    element = lines[-1][k].unless(own.equals(j), lines[k][k]).unless(own < j, 0)
                    self.for_rows.store(places[-1], k, element)
                    with when(own < side):
                        self.for_columns.store(own, k, -element.conjugate())
                    with when(self._exists(row, j) & (own >= side)):
                        job.a.store(row, j, element)
                    with when(self._exists(row, j) & (own < side) & reports):
                        job.diagonal.store(row, j, element)
            barrier()
            with when(self.across * held > first):
                for k in range(held):
                    self._subtract_staged(k)
        with when(reports & own.equals(0)), when(job.above.equals(0) | job.info.get(0).equals(0)):
            job.info.put(0, 0, failure.get())


def _factor_corner(lines: list[list[Element]]) -> list[Value]:
    """Replaces a few rows from the diagonal on by those of the factor. Gives the squares of its diagonal."""
    squares = []
    for k in range(len(lines[0])):
        squares.append(lines[k][k].real)
        root = call("sqrt", squares[-1])
        lines[k][k], reciprocal = lines[k][k].like(root), 1 / root
        for i, line in enumerate(lines[k + 1 :], start=k + 1):
            line[k] = line[k] * reciprocal
            for j in range(k + 1, min(i + 1, len(line))):
                line[j] = line[j].minus_product(line[k], lines[j][k].conjugate())
    return squares


def cholesky_tiles(tiling: Tiling, job: TileColumn) -> None:
    group, batch = job.batch.divide(group_id())
    own = job._replace(a=job.a.of(batch), diagonal=job.diagonal.of(batch), info=job.info.of(batch))
    tiles, factors = _Tiles(tiling, own, *job.own_tiles(group, tiling.side)), group < job.factoring
    tiles.subtract_pending()
    with when(~factors):
        tiles.store()
    tiles.factor(where(factors, minimum(job.columns, tiling.side), 0), reports=group.equals(0))


def place_diagonal_tiles(batch: Value, column: Value, row: Value, side: int, a: Matrices, tiles: Matrices) -> None:
    a.of(batch).store(row, (row & -side) + column, tiles.of(batch).load(row, column))

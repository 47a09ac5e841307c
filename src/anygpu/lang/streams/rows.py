"""Matrices whose rows are streamed whole, as attention's are.

Unlike a view's, their addresses need no table for each lane, which leaves the registers to the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.lang.atoms.nvidia import AsyncCopy
from anygpu.lang.control import barrier, group_size, loop, thread_id, when
from anygpu.lang.dtypes import uint32
from anygpu.lang.memory import Pointer
from anygpu.lang.streams import Slices
from anygpu.lang.streams.staged import VECTOR_BYTES, Staging
from anygpu.lang.tile import Tile
from anygpu.lang.values import Int, Value, as_value
from anygpu.lang.view import Axis, Direction, View, moved


class Matrix(NamedTuple):
    """Contiguous rows of `size` numbers, aligned for 16-byte vectors. Rows beyond the end read as zeros."""

    pointer: Pointer
    stride: Value
    rows: Value
    size: int

    def address(self, row: Int, column: Int) -> Value:
        return as_value(row).to(self.stride.dtype) * self.stride + as_value(column).to(self.stride.dtype)

    def _is_aligned(self, width: int) -> bool:
        return width * self.pointer.dtype.size <= VECTOR_BYTES

    def load(self, row: Int, column: Int, width: int) -> Value:
        address = self.address(row, column)
        return self.pointer.load(address, width, aligned=self._is_aligned(width), valid=self.rows > row)

    def store(self, row: Int, column: Int, value: Value) -> None:
        self.pointer.store(self.address(row, column), value, aligned=self._is_aligned(value.width))

    def view(self) -> View:
        """As an operand that is summed along each row."""
        down = Direction(Axis(self.rows, ()), ((self.stride,),), self.stride.dtype)
        along = Direction(Axis(as_value(self.size), ()), ((1,),), self.stride.dtype)
        return View(self.pointer, (0,), (), down, down, along, depth_is_fast=True, alignment=4)

    def transposed_view(self) -> View:
        """As an operand that is summed down each column, with zeros beyond the last row."""
        down = Direction(Axis(self.rows, ()), ((self.stride, 1),), self.stride.dtype)
        along = Direction(Axis(as_value(self.size), ()), ((1, 0),), self.stride.dtype)
        return View(self.pointer, (0, 0), (self.rows,), along, along, down, depth_is_fast=False, alignment=4)


class RowCopier(NamedTuple):
    """Copies a slice of a matrix's rows into a row-major tile."""

    matrix: Matrix
    staging: Staging

    def _shares(self, width: int, most_across: int = 8) -> Iterator[tuple[tuple[Value, Value], tuple[int, int]]]:
        """The vectors that this lane moves: its place, and each one's offset."""
        for lane, row, columns, is_mine in self._lines(width, most_across):
            with when(is_mine):
                for column in columns:
                    yield lane, (row, column)

    def _lines(self, width: int, most_across: int = 8) -> Iterator[tuple[tuple[Value, Value], int, range, Value]]:
        """The same by rows, each with whether the slice has it."""
        rows, size = self.staging.rows, self.matrix.size
        across = math.gcd(size // width, most_across)
        down = group_size() // across
        lane = thread_id() // across, thread_id() % across * width
        for row in range(0, rows, down):
            yield lane, row, range(0, size, across * width), as_value(row + down <= rows or lane[0] < rows - row)

    def fetch(self, k: Value, is_wanted: Value) -> list[list[Value]]:
        """This lane's share of the slice at `k`, as words. Nothing is read unless it `is_wanted`."""
        matrix, fetched = self.matrix, []
        for lane, row, columns, is_mine in self._lines(VECTOR_BYTES // matrix.pointer.dtype.size):
            line = matrix.pointer + matrix.address(k + lane[0], lane[1]) + matrix.address(row, 0)
            exists = is_wanted & is_mine & (matrix.rows - k - lane[0] > row)
            fetched += [[(line + at).view(uint32).load(0, 4, aligned=True, valid=exists)] for at in columns]
        return fetched

    def commit(self, fetched: list[list[Value]], tile: Tile) -> None:
        vectors = iter(fetched)
        for lane, offset in self._shares(VECTOR_BYTES // self.matrix.pointer.dtype.size):
            tile.beside(lane, offset).pointer.store(0, next(vectors)[0].view(self.staging.dtype), aligned=True)

    def start(self, copy: AsyncCopy, k: Value, stop: Value, tile: Tile) -> None:
        """Only rows beyond the matrix arrive as zeros, wherever the span stops."""
        matrix = self.matrix
        for lane, (down, across) in self._shares(VECTOR_BYTES // matrix.pointer.dtype.size):
            # Apart, the lane's share and the offsets that all lanes have in common take few registers.
            source = matrix.pointer + matrix.address(k + lane[0], lane[1]) + matrix.address(down, 0) + across
            exists = matrix.rows - k - lane[0] > down
            copy.start(tile.beside(lane, (down, across)).pointer, source, exists)

    def copy(self, k: Value, tile: Tile) -> None:
        """At once, through the registers, which widen half precision to float32."""
        width = VECTOR_BYTES // self.staging.dtype.size
        # Few long rows would leave most lanes idle.
        for lane, offset in self._shares(width, max(8, group_size() // self.staging.rows)):
            row, column = moved(lane, offset)
            copied = self.matrix.load(k + row, column, width)
            tile.pointer.store(tile.index(row, column), copied, aligned=True)


def unbuffered_stream(copier: RowCopier, first: Value, count: int) -> Slices:
    """For local memory with room for one slice only. It counts the slices' starts from the row `first`."""
    tile = copier.staging.tile_at(0)
    for k in loop(0, count, copier.staging.rows, name="slice"):
        copier.copy(first + k, tile)
        barrier()
        yield k, [tile]
        # The next slice, or the next user of the local array, overwrites this one.
        barrier()

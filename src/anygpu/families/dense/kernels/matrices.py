"""A kernel's view of a batch of matrices. The parts of a complex element are neighbours in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.families.dense.kernels.elements import Element
from anygpu.lang import ir
from anygpu.lang.dtypes import DType
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Int, Operand, Value, as_value, lane_numbers, literal, vector, where

#: The most that a GPU's work-item loads or stores at once.
_RUN_BYTES = 16


class Rows(NamedTuple):
    """`width` neighbouring rows, taken as one vector. If there is a `valid` count, only that many exist."""

    first: Value
    width: int = 1
    valid: Value | None = None

    @property
    def numbers(self) -> Value:
        return self.first if self.width == 1 else self.first + lane_numbers(self.width)

    def masked(self, value: Value, otherwise: Operand = 0) -> Value:
        return value if self.valid is None else where(lane_numbers(self.width) < self.valid, value, otherwise)


def _scaled(index: Int, step: Int) -> Value:
    return as_value(index).to(as_value(step).dtype) * step


class Matrices(NamedTuple):
    """A batch of matrices in memory. Steps count real numbers, and vectors need rows that are neighbours."""

    pointer: Pointer
    origin: Int
    batch_step: Int
    row_step: Int
    column_step: Int
    parts: int
    #: Loads multiply the imaginary part by this, which conjugates an operand without another program.
    imaginary_sign: Value | None = None

    @property
    def dtype(self) -> DType:
        return self.pointer.dtype

    @property
    def zero(self) -> Element:
        return Element(*[literal(0, self.dtype)] * self.parts)

    @property
    def T(self) -> Matrices:
        return self._replace(row_step=self.column_step, column_step=self.row_step)

    def of(self, batch: Int) -> Matrices:
        """One matrix. The methods below need this first."""
        return self._replace(pointer=self.pointer + self.origin + _scaled(batch, self.batch_step), origin=0)

    def scratch(self, space: ir.Space, pitch: int, columns: int) -> Matrices:
        """An uninitialised matrix of such elements in fast memory."""
        memory = array(space, self.dtype, pitch * columns * self.parts, "staged")
        return Matrices(memory, 0, 0, self.parts, pitch * self.parts, self.parts)

    def at(self, row: Int, column: Int) -> Matrices:
        """The matrix that starts there."""
        return self._replace(pointer=self.pointer + _scaled(column, self.column_step) + _scaled(row, self.row_step))

    def load(self, row: Rows | Int, column: Int = 0, valid: Value | bool = True) -> Element:
        """The element at this row, or a vector of them at these rows. What does not exist or is not `valid` is zero."""
        rows = row if isinstance(row, Rows) else Rows(as_value(row))
        both = self.at(rows.first, column).pointer.load(0, rows.width * self.parts, valid=valid)
        loaded = Element(*(rows.masked(both[part :: self.parts]) for part in range(self.parts)))
        return loaded if self.imaginary_sign is None else Element(loaded.real, loaded.imag * self.imaginary_sign)

    def store(self, row: Rows | Int, column: Int, element: Element) -> None:
        rows = row if isinstance(row, Rows) else Rows(as_value(row))
        side_by_side = vector([part.spread(rows.width) for part in element.parts])
        alternating = [part * rows.width + lane for lane in range(rows.width) for part in range(self.parts)]
        count = None if rows.valid is None else rows.valid * self.parts
        self.at(rows.first, column).pointer.store(0, side_by_side[alternating], count=count)

    def _run_width(self, count: int) -> int:
        return min(_RUN_BYTES // self.dtype.size, 1 << (count * self.parts - 1).bit_length())

    def load_run(self, row: Int, column: Int, count: int) -> list[Element]:
        """Neighbouring rows, in wide loads. They start at a multiple of the least power of two that holds them."""
        start, width, parts = self.at(row, column).pointer, self._run_width(count), self.parts
        loaded = [start.load(at, width, aligned=True) for at in range(0, count * parts, width)]
        numbers = [each[lane] for each in loaded for lane in range(width)]
        return [Element(*numbers[at : at + parts]) for at in range(0, count * parts, parts)]

    def store_run(self, row: Int, column: Int, elements: Sequence[Element]) -> None:
        """The reverse of `load_run`, for a power of two of elements."""
        start, width = self.at(row, column).pointer, self._run_width(len(elements))
        numbers = [part for element in elements for part in element.parts]
        for at in range(0, len(numbers), width):
            start.store(at, vector(numbers[at : at + width]), aligned=True)

    def get(self, row: Rows | Int, column: Int = 0, valid: Value | bool = True) -> Value:
        """An element of a real or an integer matrix."""
        return self.load(row, column, valid).real

    def put(self, row: Rows | Int, column: Int, value: Operand) -> None:
        self.store(row, column, Element(as_value(value, self.dtype)))

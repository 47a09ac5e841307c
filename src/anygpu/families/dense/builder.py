"""Blocks of matrices in a graph's storages, and the steps that work on them in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import Shape
from anygpu.compiler.instructions import index_type
from anygpu.compiler.steps import Handwritten
from anygpu.families.dense.kernels.matrices import Matrices
from anygpu.families.dense.settings import CPU_GRAIN, Sizes
from anygpu.families.items import own_items
from anygpu.lang.arguments import Buffer, Late, Parameter
from anygpu.lang.control import group_id
from anygpu.lang.dtypes import DType, int32, int64
from anygpu.lang.kernel import KernelCall
from anygpu.lang.values import Value
from anygpu.lang.view import Axis

#: An algorithm that returns a count is run that many times, with the number of each run here.
STEP = Late(0)

_ITEMS_IN_A_GROUP = 64
_LINE_BYTES = 64


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices. Its offset and strides count elements, each of which is `parts` numbers of the storage."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    parts: int = 1
    is_conjugated: bool = False

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def rows(self) -> int:
        return self.shape[1]

    @property
    def columns(self) -> int:
        return self.shape[2]

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def __getitem__(self, spans: slice | tuple[slice, slice]) -> Matrix:
        down, across = spans if isinstance(spans, tuple) else (spans, slice(None))
        rows, columns = range(self.rows)[down], range(self.columns)[across]
        batch_stride, row_stride, column_stride = self.strides
        offset = self.offset + rows.start * row_stride + columns.start * column_stride
        strides = batch_stride, row_stride * rows.step, column_stride * columns.step
        return replace(self, offset=offset, shape=(self.batch, len(rows), len(columns)), strides=strides)

    @property
    def T(self) -> Matrix:
        shape, strides = ((each[0], each[2], each[1]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def conjugate(self) -> Matrix:
        return replace(self, is_conjugated=not self.is_conjugated) if self.parts > 1 else self

    @property
    def H(self) -> Matrix:
        return self.T.conjugate()

    def diagonal(self) -> Matrix:
        """The diagonal, as a column."""
        strides = self.strides[0], self.strides[1] + self.strides[2], 0
        return replace(self, shape=(self.batch, min(self.shape[1:]), 1), strides=strides)

    def _argument(self, row_step: Parameter | int, sign: Parameter | None) -> Matrices:
        origin, batch_step, column_step = (
            Parameter(number * self.parts, int64, "step") for number in (self.offset, self.strides[0], self.strides[2])
        )
        pointer = Buffer(self.storage, self.storage.dtype, "matrix")
        return Matrices(pointer, origin, batch_step, row_step, column_step, self.parts, sign)

    def by_columns(self) -> Matrices:
        """The matrix as the argument of a kernel that needs each column in one piece."""
        assert (self.strides[1] == 1 or self.rows == 1) and not self.is_conjugated
        return self._argument(self.parts, None)

    def strided(self) -> Matrices:
        sign = Parameter(-1 if self.is_conjugated else 1, self.storage.dtype, "sign") if self.parts > 1 else None
        return self._argument(Parameter(self.strides[1] * self.parts, int64, "step"), sign)


@functools.cache
def _over_items(task: Callable[..., None]) -> Callable[..., None]:
    """A kernel of the task's name that calls it on each item, with the item's index in 32 bits."""

    @functools.wraps(task)
    def kernel(items: Axis, share: Value, *arguments: Any) -> None:
        for index in own_items(items, share):
            task(*(digit.to(int32) for digit in index), *arguments)

    return kernel


@functools.cache
def _over_groups(task: Callable[..., None]) -> Callable[..., None]:
    """A kernel of the task's name, in which each workgroup calls it on one item."""

    @functools.wraps(task)
    def kernel(items: Axis, *arguments: Any) -> None:
        task(*items.digits(group_id()), *arguments)

    return kernel


class Builder:
    def __init__(self, graph: Graph, dtype: DType, parts: int) -> None:
        self.graph, self.dtype, self.parts = graph, dtype, parts
        self.sizes = Sizes(graph.capabilities, dtype, parts)

    def empty(self, batch: int, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        """New matrices, laid out by columns, with the algorithm's own elements unless there is a `dtype`."""
        parts, dtype = 1 if dtype else self.parts, dtype or self.dtype
        line = _LINE_BYTES // (dtype.size * parts)
        # An odd number of cache lines spreads the columns over the cache's sets.
        pitch = (-(-rows // line) | 1) * line if rows > 4 * line else rows
        storage = Storage(dtype, batch * pitch * columns * parts)
        return Matrix(storage, 0, (batch, rows, columns), (pitch * columns, 1, pitch), parts)

    def launch(
        self, kernel: Callable[..., None], *arguments: Any, groups: int, size: int, writes: Sequence[Matrix]
    ) -> None:
        """Adds a call of `kernel`. A `Matrix` among the arguments goes by columns."""
        if groups <= 0:
            return
        arguments = tuple(each.by_columns() if isinstance(each, Matrix) else each for each in arguments)
        storages = tuple(dict.fromkeys(matrix.storage for matrix in writes))
        call = KernelCall(kernel, arguments, groups, size)
        self.graph.add(Handwritten(call, storages, origins=(kernel.__name__,), overwrites=True))

    def for_each(
        self,
        shape: Sequence[int],
        cost: int,
        task: Callable[..., None],
        *arguments: Any,
        writes: Sequence[Matrix],
        team_size: int = 1,
    ) -> None:
        """Runs `task(*index, *arguments)` at each index below `shape`. Each takes about `cost` multiply-adds.

        With a `team_size`, each call is made by a whole workgroup of that size.
        """
        total = math.prod(shape)
        if total == 0:
            return
        if team_size > 1:
            self.launch(
                _over_groups(task), Axis.of(shape, int32), *arguments, groups=total, size=team_size, writes=writes
            )
            return
        if self.sizes.on_gpu:
            grain = size = _ITEMS_IN_A_GROUP
        else:
            grain, size = max(CPU_GRAIN // max(cost, 1), total // (8 * self.graph.capabilities.compute_units), 1), 1
        dtype = index_type(2 * total)
        items = Axis.of(shape, dtype), Parameter(grain, dtype, "share")
        self.launch(_over_items(task), *items, *arguments, groups=-(-total // grain), size=size, writes=writes)

"""A product of random matrices whose answer is known, compiled the way that a user's product is."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from anygpu.compiler.expressions import Expr, Storage, cast
from anygpu.compiler.graph import Graph
from anygpu.compiler.index import dot, index_of, variables
from anygpu.compiler.plan import Plan
from anygpu.compiler.steps import Operand, Store
from anygpu.kernels.matmul import Blocks, Schedule, Shape
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float64, tfloat32
from anygpu.runtime.device import Device

#: The relative error of rounding to nearest.
_ROUNDING = {bfloat16: 2.0**-8, float16: 2.0**-11, tfloat32: 2.0**-11, float32: 2.0**-24, float64: 2.0**-53}
#: A result is compared with the answer in this many rows and as many columns.
_COMPARED_LINES = 64


def encode(numbers: np.ndarray, dtype: DType) -> np.ndarray:
    """NumPy has no bfloat16, so that comes as bits, cut off."""
    if dtype is bfloat16:
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return numbers.astype(dtype.name)


def decode(stored: np.ndarray, dtype: DType) -> np.ndarray:
    return ((stored.astype(np.uint32) << 16).view(np.float32) if dtype is bfloat16 else stored).astype(np.float64)


class KnownProduct:
    """a · bᵀ. `transposed` says, for each operand, whether neighbours in memory lie across the summed axis."""

    def __init__(self, device: Device, dtype: DType, shape: Shape, transposed: tuple[bool, bool]) -> None:
        self._device, self._dtype, self._shape, self._transposed = device, dtype, shape, transposed
        self._stored = stored = float32 if dtype is tfloat32 else dtype
        self._random = np.random.default_rng(0)
        # Only without cancellation would float32 sums that drift toward zero show.
        lowest = 0 if dtype is float32 else -1
        self._a, self._b = (
            encode(self._random.uniform(lowest, 1, (shape.batch, lines, shape.depth)), stored)
            for lines in (shape.rows, shape.columns)
        )
        self._blank = np.full(shape[:3], encode(np.array([np.nan]), stored)[0])
        arrays = self._a, self._b, self._blank
        self._storages = [Storage(stored, array.size) for array in arrays]
        self._blocks = [device.allocator.allocate(array.nbytes) for array in arrays]
        for block, array, turned in zip(self._blocks, (self._a, self._b), transposed, strict=False):
            device.write(block, 0, np.ascontiguousarray(array.swapaxes(1, 2) if turned else array))

    def compile(self, schedule: Schedule, blocks: Blocks) -> Callable[[], None]:
        """Returns what launches the product."""
        shape, graph = self._shape, Graph(self._device.capabilities)
        batch, row, column, k = variables(shape)
        a, b = (
            Operand(
                storage,
                dot(
                    index_of((batch, line, k)),
                    (line.extent * k.extent, *((1, line.extent) if turned else (k.extent, 1))),
                ),
            )
            for storage, line, turned in zip(self._storages, (row, column), self._transposed, strict=False)
        )

        def finish(sums: Expr) -> Store:
            address = dot(index_of((batch, row, column)), (shape.rows * shape.columns, shape.columns, 1))
            return Store(self._storages[2], address, cast(sums, self._stored))

        choice = schedule, blocks
        graph.product(a, b, batch=[batch], rows=[row], columns=[column], depth=[k], finish=finish, choice=choice)
        memory = [part for block in self._blocks for part in (block.buffer, block.offset)]
        return partial(Plan(graph, self._device, self._storages).run, memory)

    def is_computed_by(self, launch: Callable[[], None]) -> bool:
        result = np.empty_like(self._blank)
        self._device.write(self._blocks[2], 0, self._blank)
        launch()
        self._device.read(self._blocks[2], 0, result)
        a, b, result = (decode(array, self._stored) for array in (self._a, self._b, result))
        return (
            bool(np.isfinite(result).all()) and self._agrees(result, a, b) and self._agrees(result.swapaxes(1, 2), b, a)
        )

    def _agrees(self, result: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
        rows = self._random.permutation(a.shape[1])[:_COMPARED_LINES]
        a, b, rounding = a[:, rows], b.swapaxes(1, 2), _ROUNDING[self._stored.computed_as]
        exact, scale = a @ b, np.abs(a) @ np.abs(b)
        error = result[:, rows] - exact
        operands = 2 * _ROUNDING[tfloat32] if self._dtype is tfloat32 else 0
        sums = (16 + 4 * math.sqrt(self._shape.depth)) * rounding
        close = np.abs(error) <= (operands + sums) * scale + _ROUNDING[self._stored] * np.abs(exact)
        drifts = self._dtype is float32 and abs((error / scale).mean()) > 8 * rounding
        return bool(close.all()) and not drifts

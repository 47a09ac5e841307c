"""Products and convolutions of random operands whose answers are known, compiled the way that a user's are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from anygpu.compiler.combines import multiply, shift_right
from anygpu.compiler.expressions import Checked, Expr, Load
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Index, Var, index_of, variables
from anygpu.compiler.steps import Store
from anygpu.families.matmul.build import Choice, add_product, store
from anygpu.families.matmul.convolution import Convolution
from anygpu.families.matmul.kernel import BlockSizes, ProductSchedule, Shape
from anygpu.families.matmul.operands import Axes
from anygpu.families.matmul.packing import Factor, split
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.settings import choice
from anygpu.families.trial import ROUNDING, Trial, compare, decode, encode
from anygpu.lang.dtypes import DType, float32, float32_pieces, tfloat32, uint8
from anygpu.runtime import findings
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import Fault

WRONG = "computed a known product wrongly"
#: A result is compared with the answer in this many rows and as many columns.
_COMPARED_LINES = 64
#: Ragged, in whole vectors, and longer than any pipeline.
_PROOF = Shape(1, 136, 200, 328)


def _operand(trial: Trial, numbers: np.ndarray, dtype: DType, transposed: bool = False) -> Node:
    return trial.given(np.ascontiguousarray(numbers.swapaxes(1, 2)).swapaxes(1, 2) if transposed else numbers, dtype)


def _multiply(a: Node, b: Node, result: Node, imposed: Choice | None = None) -> Node:
    """Fills `result` with a · bᵀ."""
    batch, row, column, k = variables((*result.shape, a.shape[2]))

    def finish(sums: Expr) -> Store:
        return store(result, index_of((batch, row, column)), sums)

    factors = Factor(a, index_of((batch, row, k))), Factor(b, index_of((batch, column, k)))
    add_product(*factors, Axes((batch,), (row,), (column,), (k,)), finish, a.graph.capabilities, choice=imposed)
    return result


def products(device: Device, dtype: DType, side: int) -> float:
    """With the operands lying as in a linear layer, and as in the gradients of its input and of its weight."""
    trial = Trial(device)
    a, b = (trial.normal(1, lines, side + 24, dtype=dtype) for lines in (side, side - 8))
    results = []
    for turned in ((False, False), (False, True), (True, True)):
        operands = (_operand(trial, each, dtype, way) for each, way in zip((a, b), turned, strict=True))
        results.append(_multiply(next(operands), next(operands), trial.blank(1, side, side - 8, dtype=dtype)))
    return compare(trial.run(*results), [a @ b.swapaxes(1, 2)] * 3, dtype)


def thin_products(device: Device, dtype: DType, shape: Shape) -> float:
    """With the second operand lying by rows, and by columns."""
    trial = Trial(device)
    a, b = (trial.normal(shape.batch, lines, shape.depth, dtype=dtype) for lines in (shape.rows, shape.columns))
    ways = (_operand(trial, b, dtype, way) for way in (False, True))
    results = [_multiply(trial.given(a, dtype), each, trial.blank(*shape[:3], dtype=dtype)) for each in ways]
    return compare(trial.run(*results), [a @ b.swapaxes(1, 2)] * 2, dtype)


def computed_products(device: Device, dtype: DType, vectors: int, is_turned: bool) -> float:
    """By four-bit codes that select from a table, with a scale for each 64."""
    trial, side = Trial(device), 320
    graph, shape = trial.graph, (side * side // 64, 32)
    packed, table, scales = trial.random.integers(256, size=shape), trial.normal(16), trial.normal(shape[0], 1)
    pairs, entries, codes = (
        trial.given(packed.astype(np.uint8), uint8),
        trial.given(table),
        graph.empty((*shape, 2), uint8),
    )
    for place, (function, number) in enumerate([(shift_right, 4), (operator.and_, 15)]):
        half = graph.placed(graph.place(codes).storage, shape, (64, 2), place)
        graph.write(half, graph.map(function, uint8, pairs, graph.constant(number, uint8)), overwrites=False)
    codes = graph.view(codes, (shape[0], 64), (64, 1), 0)

    def entry(index: Index) -> Expr:
        return entries.at([Affine.of(Checked(codes.at(index), 16, wraps=False))])

    weights = graph.map(multiply, float32, Node(graph, codes.shape, float32, entry, [codes]), trial.given(scales))
    weights, x = graph.cast(weights, dtype), trial.normal(1, vectors, side, dtype=dtype)
    exact = (table[np.stack([packed >> 4, packed & 15], -1)].reshape(-1, 64) * scales).reshape(side, side)
    matrix = graph.view(weights, (1, side, side), (0, 1, side) if is_turned else (0, side, 1), 0)
    result = _multiply(trial.given(x, dtype), matrix, trial.blank(1, vectors, side, dtype=dtype))
    return compare(trial.run(result), [x @ (exact if is_turned else exact.T)], dtype)


def convolutions(device: Device, dtype: DType, channels: int) -> float:
    """One with 3 x 3 taps and padding, and both its gradients."""
    trial = Trial(device)
    shapes = (3, channels, 13, 11), (channels + 8, channels, 3, 3), (3, channels + 8, 13, 11)
    x, weight, upstream = arrays = [trial.normal(*shape, dtype=dtype) for shape in shapes]
    given, blanks = [trial.given(each, dtype) for each in arrays], [trial.blank(*each, dtype=dtype) for each in shapes]
    methods = Convolution.compute_input, Convolution.compute_weight, Convolution.compute_output
    for wanted, compute in enumerate(methods):
        images, taps, output = (blanks[at] if at == wanted else given[at] for at in range(3))
        compute(Convolution(images, taps, output, [1], [1], [1], 1, False, device.capabilities))

    def windows(images: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(np.pad(images, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))

    exact = (
        np.einsum("noyxuv,oiuv->niyx", windows(upstream), weight[..., ::-1, ::-1], optimize=True),
        np.einsum("niyxuv,noyx->oiuv", windows(x), upstream, optimize=True),
        np.einsum("niyxuv,oiuv->noyx", windows(x), weight, optimize=True),
    )
    return compare(trial.run(*blanks), exact, dtype)


def pieces(device: Device) -> None:
    """Packed matrices must add up to what they were: with scales for rows and for columns, whole and in chunks."""
    if not device.capabilities.compensates:
        return
    trial, cases = Trial(device), []
    for shape, dims in ((37, 70), (1, 0)), ((20000, 16), (0, 0)), ((2, 300000), (1, 1)):
        axes, k = variables(shape), Var(2)
        matrices, factors = [], []
        for summed in dims:
            octaves = np.expand_dims(trial.random.integers(-40, 40, shape[1 - summed]), summed)
            matrices.append(trial.normal(*shape) * 2.0**octaves)
            factor = Factor(trial.given(matrices[-1]), index_of([k if at == summed else axes[at] for at in (0, 1)]))
            factors.append((factor, factor.arrangements()[1]))
        for matrix, summed, (_, layout), found in zip(matrices, dims, factors, split(factors, [k]), strict=True):
            planes = [trial.graph.placed(each, *layout) for each in (found.operand.storage, *found.operand.more_planes)]
            scales = trial.graph.placed(cast(Load, found.unscale_factor).storage, [shape[1 - summed]], [1])
            cases.append((matrix, summed, (*planes, scales)))
    trial.compile(*(node for *_, nodes in cases for node in nodes))()
    for matrix, summed, nodes in cases:
        high, low, factors_found = map(trial.read, nodes)
        joined, scaled = high + low / 2**11, matrix / np.expand_dims(factors_found, summed)
        inside, largest = joined[:, : matrix.shape[1]], np.abs(scaled).max(summed)
        is_close = np.abs(inside - scaled) <= 2**-23 * np.abs(inside) + 2**-34
        if not (is_close.all() and (np.floor(np.log2(largest)) == 14).all()) or joined[:, matrix.shape[1] :].any():
            raise Fault("split a known matrix wrongly")


def compensation(device: Device, without: frozenset[str] = frozenset()) -> None:
    """float32 in pieces must keep its bound. It would not if the units flushed float16's subnormals."""
    # Large enough to be packed in two pieces. The rows of a wider range go on to three.
    trial, (side, depth) = Trial(device), (72, 136) if device.capabilities.emulated else (3072, 1024)
    trial.graph = Graph(findings.without(device.capabilities, device.capabilities.turned_off | without))
    # Each result is a single term, from anywhere in the range that its row's pieces must cover.
    octaves = np.where(np.arange(side)[:, None] < side // 2 + 28, 27, 90)
    mantissas = trial.random.uniform(1, 2, (side, depth))
    a = (mantissas * 2 ** -np.floor(trial.random.uniform(0, octaves, (side, depth)))).astype(np.float32)
    chosen, weights, b = np.arange(side) % depth, trial.random.uniform(1, 2, side).astype(np.float32), np.zeros_like(a)
    b[np.arange(side), chosen] = weights
    (result,) = trial.run(_multiply(trial.given(a[None]), trial.given(b[None]), trial.blank(1, side, side)))
    exact = a[:, chosen].astype(np.float64) * weights
    if not (np.abs(result - exact) <= 8 * ROUNDING[float32] * exact).all():
        raise Fault(WRONG)


def prove_schedule(
    device: Device,
    dtype: DType,
    schedule: ProductSchedule,
    shape: Shape = _PROOF,
    transposed: tuple[bool, bool] = (False, True),
) -> None:
    product = KnownProduct(device, dtype, shape, transposed)
    if not product.is_computed_by(product.compile(schedule, choice.blocks_for(schedule, shape, device.capabilities))):
        raise Fault(WRONG)


def _scattered(trial: Trial, shape: tuple[int, int, int], dtype: DType, transposed: bool) -> tuple[Node, np.ndarray]:
    """A view amid other numbers: after an offset, with lines that overlap, and with its matrices interleaved."""
    start, pitch = 40, shape[1 if transposed else 2] - 8
    strides = (16, 1, pitch) if transposed else (16, pitch, 1)
    pool = trial.normal(2 * start + math.prod(shape), dtype=dtype)
    node = trial.graph.placed(trial.graph.place(trial.given(pool, dtype)).storage, shape, strides, start)
    return node, np.lib.stride_tricks.as_strided(pool[start:], shape, [step * pool.itemsize for step in strides])


def _faint_at_first(trial: Trial, shape: tuple[int, int, int], transposed: bool) -> tuple[Node, np.ndarray]:
    """With two such operands, the first block skips the product in two pieces."""
    numbers = trial.normal(*shape)
    numbers[0, 0, 0] *= 2.0**-40
    return _operand(trial, numbers, float32, transposed), numbers


def ragged_blocks(
    device: Device, dtype: DType, schedule: GpuSchedule, batch: int, transposed: tuple[bool, bool]
) -> float:
    """Three blocks by three, as if on two compute units, so that workgroups which stay get several each."""
    trial, (rows, columns) = Trial(device), (2 * side + 24 for side in schedule.shape)
    trial.graph = Graph(replace(device.capabilities, compute_units=2))
    # Seven stages of 64, which no ring of stages divides. The last is less than half full.
    depth, stored = 408, dtype if dtype.is_half else float32
    (left, a), (right, b) = (
        _scattered(trial, shape, dtype, way) if dtype.is_half else _faint_at_first(trial, shape, way)
        for shape, way in zip(((batch, rows, depth), (batch, columns, depth)), transposed, strict=True)
    )
    result = trial.blank(batch, rows, columns, dtype=stored)
    _multiply(left, right, result, (schedule, BlockSizes(*schedule.shape, depth)))
    return compare(trial.run(result), [a @ b.swapaxes(1, 2)], stored)


class KnownProduct:
    """a · bᵀ. `transposed` says, for each operand, whether neighbours in memory lie across the summed axis."""

    def __init__(self, device: Device, dtype: DType, shape: Shape, transposed: tuple[bool, bool]) -> None:
        self._trial, self._dtype, self._shape = Trial(device), dtype, shape
        self._stored = stored = dtype if dtype.is_half else dtype.computed_as
        # Only without cancellation would float32 sums that drift toward zero show.
        self._in_float32 = dtype in (float32, float32_pieces)
        lowest = 0 if self._in_float32 else -1
        self._a, self._b = (
            decode(encode(self._trial.random.uniform(lowest, 1, (shape.batch, lines, shape.depth)), stored), stored)
            for lines in (shape.rows, shape.columns)
        )
        operands = zip((self._a, self._b), transposed, strict=True)
        self._nodes = [_operand(self._trial, numbers, stored, turned) for numbers, turned in operands]
        self._nodes.append(self._trial.blank(*shape[:3], dtype=stored))

    def compile(self, schedule: ProductSchedule, blocks: BlockSizes) -> Callable[[], None]:
        """Returns what launches the product. All that it returns work on the same memory."""
        graph = self._trial.graph = Graph(self._trial.graph.capabilities)
        a, b, result = (graph.placed(graph.place(node).storage, node.shape, node.strides) for node in self._nodes)
        return self._trial.compile(_multiply(a, b, result, (schedule, blocks)))

    def is_computed_by(self, launch: Callable[[], None]) -> bool:
        self._trial.write(self._nodes[2], np.full(self._shape[:3], np.nan))
        launch()
        a, b, result = self._a, self._b, self._trial.read(self._nodes[2])
        return (
            bool(np.isfinite(result).all()) and self._agrees(result, a, b) and self._agrees(result.swapaxes(1, 2), b, a)
        )

    def _agrees(self, result: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
        rows = self._trial.random.permutation(a.shape[1])[:_COMPARED_LINES]
        a, b, rounding = a[:, rows], b.swapaxes(1, 2), ROUNDING[self._stored.computed_as]
        exact, scale = a @ b, np.abs(a) @ np.abs(b)
        error = result[:, rows] - exact
        operands = 2 * ROUNDING[tfloat32] if self._dtype is tfloat32 else 0
        sums = (16 + 4 * math.sqrt(self._shape.depth)) * rounding
        close = np.abs(error) <= (operands + sums) * scale + ROUNDING[self._stored] * np.abs(exact)
        drifts = self._in_float32 and abs((error / scale).mean()) > 8 * rounding
        return bool(close.all()) and not drifts

"""Runs the sparse family's products on a pattern. What they need beyond it is prepared at first use, and kept."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.device import storage
from anygpu.backend.operators.sparse.patterns import Pattern, counting, owners
from anygpu.backend.operators.table import dtype_of
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe, planned
from anygpu.compiler.expressions import Storage
from anygpu.compiler.index import dense_strides
from anygpu.families.sparse import build, settings
from anygpu.families.sparse.build import Level
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import int32

#: The kernels' own types. Any other is converted.
_EXACT = torch.float32, torch.float64, torch.complex64, torch.complex128, torch.int64


class _Routine:
    """A plan whose inputs are a pattern's own tensors, which are described only once, two operands, and its results."""

    def __init__(self, inputs: Inputs, held: Sequence[Tensor], shapes: Sequence[Sequence[int]], like: Tensor) -> None:
        self._plan, self._held = TensorPlan(inputs), held
        self._blueprints = [
            storage.Blueprint(shape, dense_strides(shape), like.dtype, inputs.device_index) for shape in shapes
        ]
        self._values: list[Any] = []
        self._numbers: list[int] = []
        describe(held, [], self._values, self._numbers, False)

    def bind(self, first: Tensor, second: Tensor) -> tuple[Tensor, Callable[[], object]]:
        """The result's tensor, and what fills it from the operands as they then are."""
        values, numbers = self._values.copy(), self._numbers.copy()
        describe((first, second), [], values, numbers, False)
        results = [blueprint.create(values) for blueprint in self._blueprints]
        return results[0], lambda _keep_alive=(first, second, results): self._plan.run(values, numbers)


def _shares(starts: Tensor, count: int, capabilities: Capabilities) -> Tensor:
    pieces = len(starts) - 1
    cost = settings.share_cost(count + pieces, capabilities)
    marks = torch.arange(0, count + pieces + cost, cost, device=starts.device)
    firsts = torch.searchsorted(starts[:-1] + counting(pieces, marks), marks, out_int32=True)
    return torch.stack([firsts, starts[firsts]], 1)


def _totals_before(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=counts.dtype)])


def _levels(starts: Tensor, targets: Tensor | None, count: int, capabilities: Capabilities) -> list[Level[Tensor]]:
    longest, lengths = settings.longest_piece(capabilities), starts[1:] - starts[:-1]
    if count <= longest or lengths.max() <= longest:
        return [Level(starts, targets, _shares(starts, count, capabilities), 0)]
    piece_counts = (lengths - 1).clamp_(min=0) // longest + 1
    first_pieces, cut_rows = _totals_before(piece_counts), (lengths > longest).nonzero()[:, 0].int()
    rows = owners(first_pieces, int(first_pieces[-1]))
    within = counting(len(rows), rows) - first_pieces[rows]
    piece_starts = torch.cat([starts[rows] + within * longest, starts[-1:]])
    is_partial = piece_counts[rows] > 1
    piece_targets = torch.where(
        is_partial, -is_partial.cumsum(0, dtype=torch.int32), rows if targets is None else targets[rows]
    )
    partial_count = len(rows) - len(lengths) + len(cut_rows)
    level = Level(piece_starts, piece_targets, _shares(piece_starts, count, capabilities), partial_count)
    next_targets = cut_rows if targets is None else targets[cut_rows]
    return [level, *_levels(_totals_before(piece_counts[cut_rows]), next_targets, partial_count, capabilities)]


def _prepare_product(pattern: Pattern, values: Tensor, dense: Tensor, shape: Sequence[int], inputs: Inputs) -> _Routine:
    real = dtype_of(dense.dtype.to_real())
    levels = pattern.prepared.get("levels") or pattern.prepared.add(
        "levels", _levels(pattern.starts, None, pattern.count, inputs.graph.capabilities)
    )
    held: list[Tensor] = []

    def hold(indices: Tensor) -> Storage:
        held.append(indices)
        return inputs.add_tensor(indices, int32)

    pieces = [
        Level(hold(starts), None if targets is None else hold(targets), hold(shares), partial_count)
        for starts, targets, shares, partial_count in levels
    ]
    matrix = build.SparseMatrix(pieces, hold(pattern.columns), inputs.add_tensor(values, real), dense.is_complex())
    factor, width, parts = inputs.add_tensor(dense, real), dense.numel() // pattern.width, 1 + dense.is_complex()
    shapes = [shape, *((level.partial_count, width) for level in levels[:-1])]
    results = [inputs.add(Storage(real, math.prod(each) * parts)) for each in shapes]
    build.product(inputs.graph, matrix, factor, width * parts, *results)
    return _Routine(inputs, held, shapes, dense)


def _plain(tensor: Tensor) -> Tensor:
    """As the kernels read it."""
    if tensor.dtype not in _EXACT:
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
    is_aligned = tensor.ndim == 1 or tensor.shape[-1] == 1 or tensor.data_ptr() % settings.GPU_VECTOR_BYTES == 0
    if tensor.is_contiguous() and is_aligned and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Multiplier:
    """Products of a matrix, or a batch, with dense tensors whose shape and dtype the caller has checked."""

    def __init__(self, pattern: Pattern, values: Tensor, height: int) -> None:
        """`values` are in the tensor's order."""
        self.pattern, self.values, self._height = pattern, _plain(pattern.arranged(values)), height

    def bind(self, dense: Tensor) -> tuple[Tensor, Callable[[], object]]:
        """The product's tensor, and what fills it. `dense` must be as the kernels read it."""
        pattern, key = self.pattern, (dense.shape, dense.dtype)
        routine = pattern.prepared.get(key)
        if routine is None:
            shape = (*dense.shape[:-2], self._height, *dense.shape[1:][-1:])
            if not (pattern.count and dense.numel()):
                return dense.new_zeros(shape), lambda: None
            prepare = partial(_prepare_product, pattern, self.values, dense, shape)
            routine = pattern.prepared.add(key, planned(dense.device, "sparse product", prepare))
        return routine.bind(self.values, dense)

    def __call__(self, dense: Tensor) -> Tensor:
        result, run = self.bind(_plain(dense))
        run()
        return result if result.dtype is dense.dtype else result.to(dense.dtype)


def _prepare_samples(pattern: Pattern, left: Tensor, right: Tensor, inputs: Inputs) -> _Routine:
    dtype, held = dtype_of(left.dtype), (pattern.rows, pattern.columns)
    rows, columns = (inputs.add_tensor(each, int32) for each in held)
    first, second = (inputs.add_tensor(each, dtype) for each in (left, right))
    result = inputs.add(Storage(dtype, pattern.count))
    build.sampled_product(inputs.graph, rows, columns, first, second, result, left.shape[1])
    return _Routine(inputs, held, [(pattern.count,)], left)


def sample(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """The pattern's entries of `left @ right.T`, in its order."""
    if not (pattern.count and left.shape[1]):
        return left.new_zeros(pattern.count)
    if left.is_complex():
        pairs = torch.view_as_real(_plain(left)).flatten(1)
        real, imaginary = right.real, right.imag
        factors = torch.stack([real, -imaginary], 2), torch.stack([imaginary, real], 2)
        return torch.complex(*(sample(pattern, pairs, factor.flatten(1)) for factor in factors))
    dtype, left, right = left.dtype, _plain(left), _plain(right)
    key = "samples", left.shape[1], left.dtype
    routine = pattern.prepared.get(key) or pattern.prepared.add(
        key, planned(left.device, "sampled product", partial(_prepare_samples, pattern, left, right))
    )
    result, run = routine.bind(left, right)
    run()
    return result.to(dtype)

"""From PyTorch's operators to the blocked algorithms, and the tensors that those work in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from anygpu.backend import variants
from anygpu.backend.device import devices
from anygpu.backend.library import KERNELS, KEY, Function, aten
from anygpu.backend.operators.table import Unsupported, dtype_of, require
from anygpu.backend.outputs import call_and_store
from anygpu.backend.private.dispatcher import Operator, Packet
from anygpu.backend.tensor_plan import Inputs, TensorPlan, describe, planned
from anygpu.compiler.index import dense_strides
from anygpu.compiler.plan_cache import PlanCache
from anygpu.families.dense import copies
from anygpu.families.dense.builder import STEP, Builder, Matrix
from anygpu.families.dense.copies import Part
from anygpu.families.dense.settings import Sizes

Tensor = torch.Tensor
_DTYPES = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})
Algorithm = Callable[..., int | None]
_Routine = Callable[[Sequence[Tensor], list[Any], list[int]], None]
_ROUTINES: PlanCache[_Routine] = PlanCache()


def _kernel(op: Operator, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = {each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, found)))}! Move the arguments of {op.name()} to one with .to()"
        )
    return call_and_store(op, function, found.pop(), args, kwargs)


def serves(*targets: Any) -> Callable[[Function], Function]:
    """The function serves the `out` variants too. A call that fails a `require` gets the CPU's error."""

    def add(function: Function) -> Function:
        for op in (op for each in targets for op in (variants.overloads(each) if isinstance(each, Packet) else [each])):
            KERNELS[op, KEY] = functools.partial(_kernel, op, function)
        return function

    return add


def require_matrices(first: Tensor, *others: Tensor, square: bool = False) -> None:
    """Only the first need be `square`."""
    require(first.dtype in _DTYPES and all(each.ndim >= 2 and each.dtype == first.dtype for each in (first, *others)))
    require(not square or first.shape[-1] == first.shape[-2])


def common_batch(*matrices: Tensor) -> tuple[int, ...]:
    shapes = {each.shape[:-2] for each in matrices}
    try:
        return tuple(shapes.pop() if len(shapes) == 1 else torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise Unsupported from None


def check_errors(info: Tensor, name: str, a: Tensor) -> None:
    aten._linalg_check_errors(info, name, is_matrix=a.ndim == 2)


def sizes_for(a: Tensor) -> Sizes:
    return Sizes(devices.opened(a.device).capabilities, dtype_of(a.dtype.to_real()), 1 + a.is_complex())


def empty_by_columns(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    order = (*range(len(shape), 2, -1), 1, 2)
    return torch.empty_strided(shape, dense_strides(shape, order), dtype=dtype or like.dtype, device=like.device)


def by_columns(matrix: Tensor, batch: Sequence[int] | None = None, part: Part = "all") -> Tensor:
    """A copy in LAPACK's layout, which is also that of PyTorch's results."""
    source = matrix if batch is None else matrix.expand(*batch, -1, -1)
    result = empty_by_columns(matrix, source.shape)
    run(copies.copy, result, source, part=part)
    return result


def identity(like: Tensor, shape: Sequence[int]) -> Tensor:
    result = empty_by_columns(like, shape)
    run(copies.fill_identity, result)
    return result


def new_info(a: Tensor) -> Tensor:
    """A number for each matrix, which the kernels fill if any run."""
    return (a.new_empty if a.numel() else a.new_zeros)(a.shape[:-2], dtype=torch.int32)


def parts(tensor: Tensor) -> Tensor:
    """With a last dimension for the real and any imaginary part."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor[..., None]


def mirrored(a: Tensor, hermitian: bool) -> Tensor:
    """Both triangles, from the lower one."""
    whole = by_columns(a, part="lower").add_((a.mH if hermitian else a.mT).triu(1))
    if hermitian and a.is_complex():
        whole.diagonal(0, -2, -1).imag.zero_()
    return whole


def largest_parts(a: Tensor, dims: Sequence[int]) -> Tensor:
    """The dimensions count from the end of `a`. The result broadcasts against `parts(a)`."""
    return torch.linalg.vector_norm(parts(a), torch.inf, (*(dim - 1 for dim in dims), -1), keepdim=True)


def power_of_two(largest: Tensor) -> Tensor:
    """The one just below, as far as it and its reciprocal are normal numbers."""
    ordinals, exponent = (torch.int32, 0xFF << 23) if largest.itemsize == 4 else (torch.int64, 0x7FF << 52)
    tiny = torch.finfo(largest.dtype).tiny
    return (largest.view(ordinals) & exponent).view(largest.dtype).clamp_(tiny, 1 / tiny)


def _matrix(inputs: Inputs, tensor: Tensor, batch_rank: int) -> Matrix | None:
    """None if the batch is not evenly spaced."""
    padding = batch_rank + 2 - tensor.ndim
    *batch, rows, columns = zip((*tensor.shape, *[1] * padding), (*tensor.stride(), *[0] * padding), strict=True)
    moving = [(extent, stride) for extent, stride in batch if extent > 1] or [(1, 0)]
    if any(outer[1] != math.prod(inner) for outer, inner in itertools.pairwise(moving)):
        return None
    memory = inputs.add_tensor(tensor, dtype_of(tensor.dtype.to_real()))
    shape, strides = zip((math.prod(extent for extent, _ in moving), moving[-1][1]), rows, columns, strict=True)
    return Matrix(memory, 0, shape, strides, 1 + tensor.is_complex(), tensor.is_conj())


def _routine(algorithm: Algorithm, tensors: Sequence[Tensor], options: dict[str, Any], inputs: Inputs) -> _Routine:
    found = [_matrix(inputs, tensor, tensors[0].ndim - 2) for tensor in tensors]
    matrices = [matrix for matrix in found if matrix]
    if len(matrices) < len(found):
        return lambda given, *_: run(
            algorithm,
            *(each if matrix else each.contiguous() for each, matrix in zip(given, found, strict=True)),
            **options,
        )
    inputs.add(STEP)
    runs = algorithm(Builder(inputs.graph, matrices[0].storage.dtype, matrices[0].parts), *matrices, **options) or 1
    plan = TensorPlan(inputs)

    def routine(_: Sequence[Tensor], values: list[Any], numbers: list[int]) -> None:
        for step in range(runs):
            plan.run([*values, step], numbers)

    return routine


def run(algorithm: Algorithm, *tensors: Tensor, **options: Any) -> None:
    """All of an algorithm's launches, as one Plan, unless a tensor is empty.

    The first tensor is a batch of matrices. The others have the same batch, of matrices, columns or numbers. Those
    that are written must be new, since any other may be replaced by a copy.
    """
    if not all(map(Tensor.numel, tensors)):
        return
    resolved = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in tensors]
    key: list[Any] = [algorithm, *options.items()]
    values: list[Any] = []
    numbers: list[int] = []
    describe(resolved, key, values, numbers, False)
    signature = tuple(key)
    routine = _ROUTINES.get(signature) or _ROUTINES.add(
        signature, planned(tensors[0].device, algorithm.__name__, partial(_routine, algorithm, resolved, options))
    )
    routine(resolved, values, numbers)

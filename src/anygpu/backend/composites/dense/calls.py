"""From PyTorch's operators to the blocked algorithms, and the tensors that those work in."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anygpu.backend import devices, eager, fallback, storage, variants
from anygpu.backend.library import KERNELS, KEY, Function, aten
from anygpu.backend.lowerings.table import Unsupported, dtype_of, require
from anygpu.backend.private.operators import Operator, Packet
from anygpu.compiler.dense.builder import STEP, Builder, Matrix
from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph
from anygpu.compiler.plan import Plan, PlanCache
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.tuning.dense import Sizes

Tensor = torch.Tensor
_DTYPES = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})
_PLANS: PlanCache[tuple[Plan, int]] = PlanCache()


def _into(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    require(all(out.dtype == result.dtype for out, result in zip(outputs, results, strict=True)), "for this output")
    for out, result in zip(outputs, results, strict=True):
        if out.shape != result.shape:
            if out.numel():
                message = f"An output with one or more elements was resized to {list(result.shape)}"
                warnings.warn(message, stacklevel=fallback.level_of_user())
            out.resize_(result.shape).as_strided_(result.shape, torch.empty_like(result, device="meta").stride())
        out.copy_(result)


def _kernel(op: Operator, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = {each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    if len(found) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{' and '.join(sorted(map(str, found)))}! Move the arguments of {op.name()} to one with .to()"
        )
    names = variants.outputs(op)
    try:
        result = function(*args, **{name: value for name, value in kwargs.items() if name not in names})
        if not names:
            return result
        outputs = tuple(kwargs[name] for name in names)
        _into(outputs, result if isinstance(result, tuple) else [result])
        return outputs if isinstance(result, tuple) else outputs[0]
    except Unsupported as reason:
        return fallback.run_on_cpu(op, args, kwargs, found.pop(), str(reason))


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
    return like.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT


def by_columns(matrix: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """A copy in LAPACK's layout, which is also that of PyTorch's results."""
    return empty_by_columns(matrix, matrix.shape if batch is None else (*batch, *matrix.shape[-2:])).copy_(matrix)


def identity(like: Tensor, shape: Sequence[int]) -> Tensor:
    result = empty_by_columns(like, shape).zero_()
    result.diagonal(0, -2, -1).fill_(1)
    return result


def lower(matrix: Tensor, diagonal: int = 0) -> Tensor:
    """Like `tril`, by columns."""
    return torch.tril(matrix, diagonal, out=empty_by_columns(matrix, matrix.shape))


def upper(matrix: Tensor) -> Tensor:
    return torch.triu(matrix, out=empty_by_columns(matrix, matrix.shape))


def parts(tensor: Tensor) -> Tensor:
    """With a last dimension for the real and any imaginary part."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor[..., None]


def mirrored(a: Tensor, hermitian: bool) -> Tensor:
    """Both triangles, from the lower one."""
    whole = lower(a).add_((a.mH if hermitian else a.mT).triu(1))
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


def _plan(algorithm: Callable[..., int | None], tensors: Sequence[Tensor], options: dict[str, Any]) -> tuple[Plan, int]:
    matrices = []
    for tensor in tensors:
        count, address = 1 + tensor.is_complex(), tensor.data_ptr() | 16
        length = count * storage.span(tensor.shape, tensor.stride())
        memory = Storage(dtype_of(tensor.dtype.to_real()), length, alignment=address & -address)
        matrices.append(Matrix(memory, 0, tuple(tensor.shape), tensor.stride(), count, tensor.is_conj()))
    device = devices.opened(tensors[0].device)
    builder = Builder(Graph(device.capabilities), matrices[0].storage.dtype, matrices[0].parts)
    builder.graph.origin = algorithm.__name__
    runs = algorithm(builder, *matrices, **options)
    return Plan(builder.graph, device, [*(matrix.storage for matrix in matrices), STEP]), runs or 1


def run(algorithm: Callable[..., int | None], *tensors: Tensor, **options: Any) -> None:
    """All of an algorithm's launches, as one Plan. It gets each tensor as a `Matrix`.

    The tensors share their batch. Those that it writes must be new, so that they can be viewed with a flat one.
    """
    if not all(tensor.numel() for tensor in tensors):
        return
    flat = [each if each.ndim == 3 else each.reshape(-1, *each.shape[-2:]) for each in map(Tensor.resolve_neg, tensors)]
    key: list[Any] = [algorithm, *options.items()]
    values: list[Any] = []
    eager.describe(flat, key, values, [], False)
    signature = tuple(key)
    plan, runs = _PLANS.get(signature) or _PLANS.add(signature, _plan(algorithm, flat, options))
    try:
        for step in range(runs):
            plan.run([*values, step])
    except OutOfDeviceMemory as error:
        raise storage.out_of_memory(error) from None

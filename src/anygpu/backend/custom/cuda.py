"""`anygpu.cuda_kernel`: CUDA C, launched on tensors."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anygpu.backend.custom.launcher import Arguments, Launcher, StandIns, as_tuple, count_of, eagerly
from anygpu.backend.device import devices
from anygpu.compiler.plan_cache import PlanCache
from anygpu.cuda_c import tree
from anygpu.cuda_c.block import has_warps
from anygpu.cuda_c.program import Program
from anygpu.lang import dtypes
from anygpu.lang.arguments import FAULT, Buffer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import footprint

_MOST_THREADS = 1024


def _extents(given: Any, what: str, least: int) -> tuple[int, ...]:
    extents = tuple(count_of(extent, f"the {what}'s extent", least) for extent in as_tuple(given))
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"a {what} has one to three dimensions, not {len(extents)}")
    return extents + (1,) * (3 - len(extents))


def _holds(tensor_dtype: torch.dtype, scalar: DType) -> bool:
    """Integers may differ in sign, and a complex number is two floats."""
    real = tensor_dtype.to_real()
    if scalar.is_float:
        return str(real) == f"torch.{scalar.name}"
    return not real.is_floating_point and real.itemsize == scalar.size


class CudaKernel:
    """`kernel[grid, block](*arguments)` or `kernel[grid, block, shared_bytes](*arguments)` queues it, as `<<<...>>>`.

    A pointer takes a contiguous tensor or None. Keywords give tensors for `__constant__` and `__device__` variables.
    """

    def __init__(self, source: str, name: str) -> None:
        self._program = functools.cache(functools.partial(Program, source, name))
        # Errors in the source show now, and on every machine alike.
        self._kernel = self._program(False).kernel
        self._launcher = Launcher()

    def __call__(self, *arguments: Any, **symbols: torch.Tensor) -> None:
        raise TypeError(f"say how many threads run: {self._kernel.name}[grid, block](...)")

    def __getitem__(self, geometry: tuple[Any, ...]) -> Callable[..., None]:
        return eagerly(self._launch, geometry)

    def _launch(self, geometry: tuple[Any, ...], /, *arguments: Any, **symbols: torch.Tensor) -> None:
        kernel = self._kernel
        if not (isinstance(geometry, tuple) and len(geometry) in (2, 3)):
            raise TypeError(f"launch it as {kernel.name}[grid, block](...) or [grid, block, shared_bytes](...)")
        grid, block = _extents(geometry[0], "grid", 0), _extents(geometry[1], "block", 1)
        blocks = count_of(math.prod(grid), "the number of blocks", 0)
        count_of(math.prod(block), "the number of threads in a block", 1, _MOST_THREADS)
        shared_bytes = count_of(geometry[2], "shared_bytes", 0) if len(geometry) == 3 else 0
        self._check_names(arguments, symbols)
        checked = Arguments(kernel.name)
        for wanted, given in zip(kernel.parameters, arguments, strict=True):
            (self._add_number if wanted.target is None else self._add_tensor)(checked, wanted, given)
        for wanted in kernel.symbols:
            self._add_symbol(checked, wanted, symbols[wanted.variable.name])
        device = devices.opened(checked.device)
        program = self._program(has_warps(device.capabilities))
        if not device.capabilities.float64:
            for wanted in kernel.parameters:
                if wanted.variable.type is dtypes.float64:
                    raise TypeError(f"this device has no float64, so `{wanted.variable.name}` cannot be a double")

        def make_call(given: StandIns, capabilities: Capabilities) -> KernelCall:
            # A launch that may report a fault makes the next wait read the report.
            fault = Buffer(FAULT if program.may_fault else None, dtypes.int64)
            return program.call(capabilities, grid, block, shared_bytes, given, fault)

        if blocks:
            self._launcher.launch((grid, block, shared_bytes), checked, make_call)

    def _check_names(self, arguments: tuple[Any, ...], symbols: dict[str, torch.Tensor]) -> None:
        kernel = self._kernel
        if len(arguments) != len(kernel.parameters):
            declared = ", ".join(f"{each.spelling} {each.variable.name}" for each in kernel.parameters)
            raise TypeError(f"{kernel.name}({declared}) takes {len(kernel.parameters)} arguments, not {len(arguments)}")
        wanted = {each.variable.name for each in kernel.symbols}
        for name in wanted - symbols.keys():
            raise TypeError(f"{kernel.name} uses the variable `{name}`; give its memory as a keyword: {name}=tensor")
        for name in symbols.keys() - wanted:
            raise TypeError(f"{kernel.name} uses no __constant__ or __device__ variable `{name}` that lacks a value")

    def _described(self, wanted: tree.Input) -> str:
        return f"`{wanted.spelling} {wanted.variable.name}` of {self._kernel.name}"

    def _add_number(self, checked: Arguments, wanted: tree.Input, given: Any) -> None:
        dtype = wanted.variable.type
        assert isinstance(dtype, DType)
        if not isinstance(given, (numbers.Real if dtype.is_float else numbers.Integral) | np.bool_):
            kind = "a number" if dtype.is_float else "an integer"
            raise TypeError(f"{self._described(wanted)} takes {kind}, not a {type(given).__name__}")
        if not dtype.is_float and not dtype.lowest <= int(given) <= dtype.highest:  # type: ignore[arg-type, operator]
            raise OverflowError(f"{self._described(wanted)} cannot hold {given}")
        checked.add_number(given, dtype)  # type: ignore[arg-type]

    def _add_tensor(self, checked: Arguments, wanted: tree.Input, given: Any) -> None:
        if given is None:
            checked.add_absent()
            return
        if not isinstance(given, torch.Tensor):
            raise TypeError(f"{self._described(wanted)} takes a tensor or None, not a {type(given).__name__}")
        assert wanted.target is not None
        scalars = tree.scalars_of(wanted.target)
        scalar = scalars.pop() if len(scalars) == 1 else dtypes.uint8
        assert isinstance(scalar, DType)
        # void *, and structs of several types, take any memory.
        if len(tree.scalars_of(wanted.target)) == 1 and not _holds(given.dtype, scalar):
            raise TypeError(f"{self._described(wanted)} takes {scalar}, not {given.dtype}; use .to() or .view()")
        checked.add_tensor(given, scalar, wanted.variable.name, empty_is_absent=True)
        if given.data_ptr() % (alignment := tree.alignment_of(wanted.target)):
            raise ValueError(f"{self._described(wanted)} must start at a multiple of {alignment} bytes; pass .clone()")

    def _add_symbol(self, checked: Arguments, wanted: tree.Input, given: Any) -> None:
        assert wanted.target is not None
        if not isinstance(given, torch.Tensor) or given.nbytes < wanted.target.size:
            raise ValueError(f"{self._described(wanted)} takes a tensor of at least {wanted.target.size} bytes")
        self._add_tensor(checked, wanted, given)


_kernels: PlanCache[CudaKernel] = PlanCache(256)


def cuda_kernel(source: str, name: str) -> CudaKernel:
    """The `__global__` function `name` of CUDA C `source`, for any anygpu device. A template is named as `sum<256>`."""
    if not (isinstance(source, str) and isinstance(name, str)):
        raise TypeError("cuda_kernel takes the source's text and a kernel's name; read a file with Path.read_text()")
    if kernel := _kernels.get((source, name)):
        return kernel
    footprint.note(len(source))
    return _kernels.add((source, name), CudaKernel(source, name))

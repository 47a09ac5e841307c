"""`anygpu.kernel`: a function in the kernel language, launched on tensors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from anygpu.backend.custom.launcher import Arguments, Launcher, count_of, eagerly
from anygpu.lang import dtypes
from anygpu.lang.arguments import Leaves
from anygpu.lang.dtypes import DType
from anygpu.lang.kernel import KernelCall

_NUMBERS: dict[type, DType] = {bool: dtypes.bool_, int: dtypes.int32, float: dtypes.float32}
_BY_NAME = {dtype.name: dtype for dtype in dtypes.ALL}


class Kernel:
    """`kernel[groups, group_size](*arguments, **constants)` queues the function on its tensors' device.

    A tensor arrives as a `Pointer`. A number arrives as a `Value`: bool, int32 or float32, or a NumPy scalar's own
    type. Keyword arguments arrive as they are, and each new value of one compiles a new program.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._launcher = function, Launcher()
        self._names = list(inspect.signature(function).parameters) or ["?"]

        def traced(arguments: tuple[Any, ...], constants: tuple[tuple[str, Any, type], ...]) -> None:
            function(*arguments, **{name: value for name, value, _ in constants})

        traced.__name__ = function.__name__ if function.__name__.isascii() and function.__name__[0] != "<" else "custom"
        self._traced = traced

    def __call__(self, *arguments: Any, **constants: Any) -> None:
        raise TypeError(f"say how many work-items run: {self._function.__name__}[groups, group_size](...)")

    def __getitem__(self, geometry: tuple[int, int]) -> Callable[..., None]:
        return eagerly(self._launch, geometry)

    def _launch(self, geometry: tuple[int, int], /, *arguments: Any, **constants: Any) -> None:
        name = self._function.__name__
        if not (isinstance(geometry, tuple) and len(geometry) == 2):
            raise TypeError(f"launch it as {name}[groups, group_size](...), not with [{geometry!r}]")
        groups, group_size = count_of(geometry[0], "groups", 0), count_of(geometry[1], "group_size", 1)
        checked = Arguments(name)
        for position, argument in enumerate(arguments):
            self._add(checked, position, argument)
        if checked.device is None:
            raise TypeError(f"{name} needs a tensor among its positional arguments")
        # 1, 1.0 and True are equal, but trace differently.
        baked = tuple((key, value, type(value)) for key, value in constants.items())
        for key, value, _ in baked:
            if isinstance(value, torch.Tensor) or not isinstance(value, Hashable):
                raise TypeError(f"the keyword `{key}` is baked into {name}, so it must be hashable, and not a tensor")
        if groups:
            signature = groups, group_size, Leaves.of(baked).key if baked else None
            self._launcher.launch(
                signature, checked, lambda given, _: KernelCall(self._traced, (given, baked), groups, group_size)
            )

    def _add(self, checked: Arguments, position: int, argument: Any) -> None:
        name = self._names[min(position, len(self._names) - 1)]
        if argument is None:
            return checked.add_absent()
        if isinstance(argument, torch.Tensor):
            dtype = _BY_NAME.get(str(argument.dtype).removeprefix("torch."))
            if dtype is None:
                raise TypeError(f"kernels have no {argument.dtype}, which `{name}` is; pass a view of another dtype")
            return checked.add_tensor(argument, dtype, name)
        is_numpy = isinstance(argument, np.generic)
        dtype = _BY_NAME.get(argument.dtype.name) if is_numpy else _NUMBERS.get(type(argument))
        if dtype is None:
            raise TypeError(f"`{name}` is a {type(argument).__name__}; pass a tensor or a number, or use a keyword")
        if not dtype.lowest <= argument <= dtype.highest and not dtype.is_float:
            raise OverflowError(f"`{name}` is {argument}, which does not fit in an int32; pass numpy.int64({name})")
        return checked.add_number(argument, dtype)

"""Runs a graph on NumPy arrays, and compares its results with an answer that is known."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.compiler.expressions import Storage
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.plan import Plan
from anygpu.compiler.scheduling import schedule
from anygpu.families import safeguards
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float64, tfloat32
from anygpu.runtime.allocator import MemoryBlock
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import Fault

#: The relative error of rounding to nearest.
ROUNDING = {bfloat16: 2.0**-8, float16: 2.0**-11, tfloat32: 2.0**-11, float32: 2.0**-24, float64: 2.0**-53}
#: Of an element's error, against its own size plus the typical size in its array.
_TOLERANCES = {float64: 1e-12, float32: 1e-4, float16: 2**-6, bfloat16: 2**-3}


class KnownAnswer(NamedTuple):
    #: Raises Fault, or returns the largest error if it measures one. It is pickled, and runs in a child process.
    check: Callable[[Device], float | None]
    #: The fast paths that it may take, from the least to the most costly to lose.
    paths: tuple[str, ...] = ()
    #: Whose code is made safer if it fails.
    family: str = safeguards.LOOPS
    #: What goes if nothing else helps, where that is less than all the family's kernels.
    last_resort: str = ""


def encode(numbers: np.ndarray, dtype: DType) -> np.ndarray:
    """NumPy has no bfloat16, so that comes as bits, cut off."""
    if dtype is bfloat16:
        return (numbers.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return numbers.astype(dtype.name)


def decode(stored: np.ndarray, dtype: DType) -> np.ndarray:
    wide = (stored.astype(np.uint32) << 16).view(np.float32) if dtype is bfloat16 else stored
    return wide.astype(np.float64) if dtype.is_float else wide


def _error(actual: np.ndarray, exact: np.ndarray, source: str) -> float:
    if actual.shape != exact.shape:
        raise Fault(f"gave the shape {list(actual.shape)} where {source} has {list(exact.shape)}")
    is_rounded = np.isfinite(exact) & np.issubdtype(exact.dtype, np.inexact)
    if not np.array_equal(actual[~is_rounded], exact[~is_rounded], equal_nan=True):
        raise Fault(f"differs from {source} in an integer, an infinity or a NaN")
    if not is_rounded.any():
        return 0
    sizes = np.abs(exact[is_rounded])
    errors = np.abs(actual[is_rounded] - exact[is_rounded]) / (sizes + np.sqrt(np.mean(sizes**2)))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def compare(
    actual: Iterable[np.ndarray], exact: Iterable[np.ndarray], dtype: DType = float32, source: str = "the known answer"
) -> float:
    """Returns the largest error, or raises Fault if that is too large for results computed in `dtype`."""
    error = max(_error(*pair, source) for pair in zip(actual, exact, strict=True))
    if error > _TOLERANCES[dtype]:
        raise Fault(f"differs from {source} by {error:.1e}, where {_TOLERANCES[dtype]:.1e} is allowed")
    return error


class _Held(NamedTuple):
    block: MemoryBlock

    def memory(self) -> MemoryBlock:
        return self.block


class Trial:
    """A graph, with device memory behind the nodes that it was given and those that it is asked for."""

    def __init__(self, device: Device) -> None:
        self.graph, self.random = Graph(device.capabilities), np.random.default_rng(0)
        self._device, self._memory = device, dict[Storage, MemoryBlock]()

    def normal(self, *shape: int, dtype: DType = float32) -> np.ndarray:
        """Random numbers that `dtype` holds exactly."""
        return decode(encode(self.random.normal(size=shape), dtype), dtype)

    def given(self, numbers: np.ndarray, dtype: DType = float32) -> Node:
        """A node with these numbers, which must lie without gaps, and with the same strides."""
        node = self.graph.empty(numbers.shape, dtype, [stride // numbers.itemsize for stride in numbers.strides])
        self.write(node, numbers)
        return node

    def write(self, node: Node, numbers: np.ndarray) -> None:
        self._device.write(self._block(node), 0, encode(numbers, node.dtype).ravel("K"))

    def blank(self, *shape: int, dtype: DType = float32) -> Node:
        """Room for a result, in which an element that no kernel writes shows as NaN."""
        return self.given(np.full(shape, np.nan), dtype)

    def _block(self, node: Node) -> MemoryBlock:
        storage, allocator = self.graph.place(node).storage, self._device.allocator
        if storage not in self._memory:
            self._memory[storage] = allocator.allocate(storage.length * storage.dtype.size)
            weakref.finalize(self, allocator.release, self._memory[storage]).atexit = False
        return self._memory[storage]

    def compile(self, *results: Node, numbers: Sequence[Late] = ()) -> Callable[..., None]:
        """Returns what launches the graph. That takes a value for each of the `numbers`."""
        for result in results:
            self._block(result)
        plan = Plan(schedule(self.graph, self._memory), self._device, [*self._memory, *numbers], safeguards.bind)
        owners = [part for block in self._memory.values() for part in (_Held(block), 0)]
        return lambda *values: plan.run([*owners, *values])

    def read(self, node: Node) -> np.ndarray:
        """What lies now in the node's memory, with floats as float64."""
        storage, offset, strides, _ = self.graph.place(node)
        stored = encode(np.zeros(storage.length), node.dtype)
        self._device.read(self._block(node), 0, stored)
        steps = [stride * node.dtype.size for stride in strides]
        return decode(np.lib.stride_tricks.as_strided(stored[offset:], node.shape, steps), node.dtype)

    def run(self, *results: Node) -> list[np.ndarray]:
        self.compile(*results)()
        return [self.read(result) for result in results]

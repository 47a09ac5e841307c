"""A pixel's channels, which lie side by side. An item takes a block of them, so that it works out its places once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.lang.capabilities import Capabilities
from anygpu.lang.control import Variable
from anygpu.lang.dtypes import DType, Number
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, literal, multiply_add

#: The most vectors in a CPU's block. Their sums and four weights fit into 16 registers.
_MOST_PARTS = 8
#: Every device's vectors divide this many lanes.
_WIDEST = 16


def padded_count(channels: int) -> int:
    """How many channels a pixel must have for the kernels, which take only whole vectors."""
    unit = min(_WIDEST, 1 << max(channels - 1, 0).bit_length())
    return -(-channels // unit) * unit


class Channels(NamedTuple):
    blocks: Value
    parts: range
    lanes: range
    aligned: bool

    @classmethod
    def of(cls, count: int, dtype: DType, capabilities: Capabilities) -> Channels:
        on_gpu, dividing = capabilities.parallel_groups, count & -count
        width = min(dividing, (16 if on_gpu else capabilities.vector_bytes) // dtype.computed_as.size)
        parts = 1 if on_gpu else min(dividing // width, _MOST_PARTS)
        return cls(count // (parts * width), range(parts), range(width), on_gpu)  # type: ignore[arg-type]

    def _start(self, memory: Pointer, pixel: Value, block: Value) -> Pointer:
        return memory + (pixel * self.blocks + block) * (len(self.parts) * len(self.lanes))

    def load(self, memory: Pointer, pixel: Value, block: Value, valid: Value | bool = True) -> list[Value]:
        start, width = self._start(memory, pixel, block), len(self.lanes)
        return [start.load(part * width, width, aligned=self.aligned, valid=valid) for part in self.parts]

    def store(self, memory: Pointer, pixel: Value, block: Value, values: Sequence[Value]) -> None:
        start = self._start(memory, pixel, block)
        for part, value in enumerate(values):
            start.store(part * len(self.lanes), value, aligned=self.aligned)

    def variables(self, initial: Number, dtype: DType) -> list[Variable]:
        return [Variable(literal(initial, dtype.computed_as, len(self.lanes)), "total") for _ in self.parts]


def accumulate(totals: Sequence[Variable], values: Sequence[Value], weight: Value | float) -> None:
    for total, value in zip(totals, values, strict=True):
        total.set(multiply_add(value, weight, total.get()))

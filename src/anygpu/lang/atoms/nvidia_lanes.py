"""NVIDIA's instructions for work on a product's results, where they lie, after the PTX ISA. Each has a plain twin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from anygpu.lang.control import assembly, barrier, group_size, thread_id
from anygpu.lang.dtypes import DType, bfloat16, float32, uint32
from anygpu.lang.memory import scratch
from anygpu.lang.values import Value, call, encode_half, where


class Lanes(NamedTuple):
    emulated: bool
    #: Whether one instruction rounds two numbers, as from Ampere on.
    packs: bool = True

    def exchange(self, values: Sequence[Value], distance: int) -> list[Value]:
        """The float32 values of the lane whose number differs in the bits of `distance`."""
        if not self.emulated:
            template = f"shfl.sync.bfly.b32 %0, %1, {distance}, 31, 0xffffffff;"
            return [assembly(template, value, results=[float32])[0] for value in values]
        count = len(values)
        meeting = scratch("exchanged", float32, count * group_size())
        for position, value in enumerate(values):
            meeting[thread_id() * count + position] = value
        barrier()
        received = [meeting[(thread_id() ^ distance) * count + position] for position in range(count)]
        barrier()
        return received

    def pack(self, pair: Value, dtype: DType) -> Value:
        """Two float32 rounded to half precision, in one word with the first in its low half."""
        if self.emulated or not self.packs:
            return encode_half(pair, dtype).view(uint32)
        template = f"cvt.rn.{'bf16' if dtype is bfloat16 else 'f16'}x2.f32 %0, %1, %2;"
        return assembly(template, pair[1], pair[0], results=[uint32])[0]

    def exp2(self, exponent: Value) -> Value:
        """Within 2 ulp, and zero for subnormal results. OpenCL's spends three more instructions on those."""
        if self.emulated:
            return where(exponent < -126, 0, call("exp2", exponent))
        return assembly("ex2.approx.ftz.f32 %0, %1;", exponent, results=[float32])[0]

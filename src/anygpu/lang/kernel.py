"""A call of a kernel, and the source that tracing it gives."""

from __future__ import annotations

import copy
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from anygpu.lang import ir
from anygpu.lang.arguments import Buffer, Late, Leaves, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects.opencl import OpenCL
from anygpu.lang.dialects.printer import Printer
from anygpu.lang.dtypes import DType

# PoCL keeps one copy for each work-item of what lives across a barrier, on a stack of fixed size.
_PRIVATE_BYTES_ACROSS_BARRIER = 4096


def _pack_code(dtype: DType) -> str:
    if dtype.is_float:
        return "f" if dtype.size == 4 else "d"
    code = {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.size]
    return code if dtype.kind == "signed" else code.upper()


class Traced(NamedTuple):
    #: Gives the source, with a suffix on its global names.
    printed: Callable[[str], str]
    #: As in `Trace`.
    functions: frozenset[tuple[str, DType]]


@dataclass(frozen=True, eq=False)
class KernelCall:
    """`function(*arguments)`, run by `groups` workgroups of `group_size` work-items.

    The device receives each buffer, then one struct: the buffers' byte offsets, the late parameters, and the
    other parameters. One struct costs the host one call, where each scalar argument would cost its own.
    """

    function: Callable[..., None]
    arguments: tuple[Any, ...]
    groups: int
    group_size: int
    #: Whether one workgroup may wait for another, so that all must be in one launch.
    groups_may_wait: bool = False
    safeguards: ir.Safeguard = ir.Safeguard.NONE

    @cached_property
    def _leaves(self) -> Leaves:
        return Leaves.of(self.arguments)

    @property
    def key(self) -> Hashable:
        """Equal for calls that share a program."""
        return self.function, self.group_size, self.safeguards, self._leaves.key

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(self._leaves.buffers)

    @property
    def argument_bytes(self) -> int:
        return self._leaves.argument_bytes

    @cached_property
    def _fields(self) -> tuple[list[Parameter], list[Parameter]]:
        widest_first = sorted(self._leaves.parameters, key=lambda parameter: -parameter.dtype.size)
        late = [parameter for parameter in widest_first if isinstance(parameter.bound, Late)]
        return late, [parameter for parameter in widest_first if not isinstance(parameter.bound, Late)]

    @cached_property
    def late(self) -> list[Late]:
        return [parameter.bound for parameter in self._fields[0] if isinstance(parameter.bound, Late)]

    @cached_property
    def numbers(self) -> list[Any]:
        """The values of the parameters that are not late."""
        return [parameter.bound for parameter in self._fields[1]]

    def resized(self, groups: int, numbers: list[Any]) -> KernelCall:
        """The same program's call with other `numbers`. It is only for binding: its `arguments` keep the old ones."""
        call = copy.copy(self)
        call.__dict__.update(groups=groups, numbers=numbers)
        return call

    @cached_property
    def _formats(self) -> tuple[str, str]:
        late, fixed = ("".join(_pack_code(parameter.dtype) for parameter in each) for each in self._fields)
        head = "q" * len(self.buffers) + late
        return head, f"{head}{fixed}0q"

    def packing(self) -> tuple[struct.Struct, bytes]:
        """A packer for (*offsets, *late numbers, tail), and that tail."""
        head, whole = self._formats
        tail = struct.pack(whole, *[0] * len(head), *self.numbers)[struct.calcsize(head) :]
        return struct.Struct(f"{head}{len(tail)}s"), tail

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_") + "_kernel"

    def source(self, capabilities: Capabilities, dialect: type[Printer] = OpenCL) -> str:
        return self.traced(capabilities, dialect).printed("")

    def traced(self, capabilities: Capabilities, dialect: type[Printer]) -> Traced:
        """Also checks the call against the device's limits."""
        with ir.tracing(self.group_size, self.safeguards) as trace:
            trace.packs_bfloat16 = capabilities.packs_bfloat16 and not self.safeguards
            self.function(*self.arguments)
        private_limit = _PRIVATE_BYTES_ACROSS_BARRIER if trace.has_barrier else capabilities.private_bytes
        local_limit = max(capabilities.local_bytes, capabilities.large_local_bytes)
        for what, needed, limit in (
            ("work-items in a group", self.group_size, capabilities.group_size),
            ("bytes of local memory", trace.array_bytes("local"), local_limit),
            ("bytes of private arrays", trace.array_bytes("private"), private_limit),
            ("bytes of arguments", self.argument_bytes, capabilities.argument_bytes),
        ):
            if needed > limit:
                raise ir.KernelError(f"{self.name} needs {needed} {what}, and the device allows {limit}")

        def printed(suffix: str) -> str:
            printer = dialect(trace, capabilities, suffix)
            source = printer.kernel(self.name, self.buffers, [*self._fields[0], *self._fields[1]])
            if printer.uses_float64 and not capabilities.float64:
                raise TypeError("this device has no float64; convert the tensors to float32, or keep them on the CPU")
            return source

        return Traced(printed, frozenset(trace.functions))

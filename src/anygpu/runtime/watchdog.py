"""Keeps launches short on a GPU that may drive a display.

Windows resets a GPU that is busy with one piece of work for two seconds; Linux and macOS wait little longer. No clock
is read here: a launch's length is bounded from its work, at the speed of the slowest GPUs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anygpu.lang import ir
from anygpu.lang.arguments import Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float64
from anygpu.lang.kernel import KernelCall
from anygpu.lang.values import Value
from anygpu.runtime.profiling import Work

#: Under a second's work for the weakest compute unit, that of an entry-level integrated GPU.
_OPERATIONS_A_UNIT = 1 << 31
_OPERATIONS_A_BYTE = 8
#: OpenCLOn12 reports one unit for any GPU, and chips that have fewer have larger ones.
_FEWEST_UNITS = 8


def cost(work: Work) -> int:
    return work.operations + _OPERATIONS_A_BYTE * work.bytes


def slowdown(call: KernelCall, capabilities: Capabilities) -> int:
    """What a call's cost is multiplied by. The budget counts on the matrix units, which float64 never reaches."""
    is_slow = capabilities.has_watchdog and any(buffer.dtype is float64 for buffer in call.buffers)
    return capabilities.matrix_speedup if is_slow else 1


def budget(capabilities: Capabilities) -> int:
    """The cost that the driver may be given at once."""
    return _OPERATIONS_A_UNIT * max(capabilities.compute_units, _FEWEST_UNITS) * capabilities.matrix_speedup


def is_too_long(call: KernelCall, work: Work, capabilities: Capabilities) -> bool:
    return capabilities.has_watchdog and cost(work) * slowdown(call, capabilities) > budget(capabilities)


def _part(kernel: Callable[..., None], first_group: Value, arguments: tuple[Any, ...]) -> None:
    ir.current_trace().first_group = first_group
    kernel(*arguments)


def in_parts(call: KernelCall, work: Work, capabilities: Capabilities) -> list[tuple[KernelCall, Work]]:
    """Splits a call that is too long into ranges of workgroups. Where those are independent, the results are equal."""
    if call.groups_may_wait or not is_too_long(call, work, capabilities):
        return [(call, work)]
    whole = cost(work) * slowdown(call, capabilities)
    units = max(capabilities.compute_units, _FEWEST_UNITS)
    # In whole waves. Less than one would take no less time.
    share = units * max(call.groups * budget(capabilities) // whole // units, 1)
    parts = []
    for first in range(0, call.groups, share):
        groups = min(share, call.groups - first)
        arguments = call.function, Parameter(first, name="first_group"), call.arguments
        amounts = (amount * groups // call.groups for amount in (work.bytes, work.operations))
        parts.append((replace(call, function=_part, arguments=arguments, groups=groups), Work(work.label, *amounts)))
    return parts if len(parts) > 1 and parts[0][0].argument_bytes <= capabilities.argument_bytes else [(call, work)]

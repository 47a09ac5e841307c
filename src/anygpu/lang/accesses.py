"""Reads from a kernel's trace what it may do to global memory. In doubt, the answer is that it may."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anygpu.lang import ir
from anygpu.lang.kernel import KernelCall

#: Any other operation that makes a number of a pointer is an atomic one.
_HARMLESS = frozenset({"load", "convert", "address"})


class Accesses(NamedTuple):
    #: The positions, among the call's buffers, of those that it may store to.
    written: frozenset[int]
    #: Whether a loop without a fixed end has an atomic operation or a fence, as one that waits for other groups must.
    may_wait: bool


def _walk(scope: ir.Scope, is_endless: bool = False) -> Iterator[tuple[ir.Statement, bool]]:
    for statement in scope.statements:
        yield statement, is_endless
        for inner in vars(statement).values():
            if isinstance(inner, ir.Scope):
                yield from _walk(inner, is_endless or isinstance(statement, ir.Forever))


def _updated(statement: ir.Statement) -> list[ir.Symbol]:
    """The pointers through which it may write, other than by a plain store."""
    match statement:
        case ir.Let(result, operation, operands) if not result.space and operation not in _HARMLESS:
            return [each for each in operands if each.space]
        case ir.Assembly(inputs=inputs):
            return [each for each in inputs if each.space]
    return []


def _targets(roots: list[ir.Symbol], statements: list[ir.Statement]) -> defaultdict[ir.Symbol, set[ir.Symbol]]:
    """The buffers and arrays that each symbol may point into. CUDA C keeps pointers in integers and in arrays too."""
    targets = defaultdict(set, {root: {root} for root in roots})
    contents: defaultdict[ir.Symbol, set[ir.Symbol]] = defaultdict(set)
    known = -1
    while known < (known := sum(map(len, (*targets.values(), *contents.values())))):
        for statement in statements:
            match statement:
                case ir.Let(result, "load", (pointer, *_)):
                    targets[result].update(*(contents[root] for root in targets[pointer]))
                case ir.Let(result, _, operands):
                    # An index does not change what a pointer points into, even if it came from an address.
                    sources = [each for each in operands if each.space] or operands
                    targets[result].update(*(targets[each] for each in sources))
                case ir.Assign(variable, value):
                    targets[variable] |= targets[value]
                case ir.Store(pointer, _, value):
                    for root in targets[pointer]:
                        contents[root] |= targets[value]
    return targets


def accesses_of(call: KernelCall) -> Accesses:
    with ir.tracing(call.group_size) as trace:
        call.function(*call.arguments)
    return accesses_in(trace, call.buffers)


def accesses_in(trace: ir.Trace, buffers: Sequence[ir.Symbol]) -> Accesses:
    walked = list(_walk(trace.body))
    statements = [statement for statement, _ in walked]
    targets = _targets([*buffers, *(array.pointer for array in trace.arrays)], statements)
    pointers = [each.pointer for each in statements if isinstance(each, ir.Store)]
    pointers += [pointer for statement in statements for pointer in _updated(statement)]
    written = {root for pointer in pointers for root in targets[pointer]}
    may_wait = any(
        isinstance(statement, ir.Fence) or any(each.space == "global" for each in _updated(statement))
        for statement, is_endless in walked
        if is_endless
    )
    return Accesses(frozenset(at for at, buffer in enumerate(buffers) if buffer in written), may_wait)

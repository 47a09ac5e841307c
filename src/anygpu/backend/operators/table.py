"""The one table of lowerings, and of the decompositions that lead to them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from anygpu.backend import variants
from anygpu.backend.library import Function
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import Operator, Packet
from anygpu.compiler.graph import Graph, Node
from anygpu.lang import dtypes
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import DType, Number

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL + dtypes.FLOAT8}
FLOAT8_DTYPES = frozenset(getattr(torch, dtype.name) for dtype in dtypes.FLOAT8)
#: No node has these dtypes: a complex tensor is traced as its two real parts.
COMPLEX_DTYPES = frozenset({torch.complex64, torch.complex128})

#: The key in `Graph.shared` of the float32 precision that a graph was made for, if that mattered.
PRECISION = "precision"

Operand = Node | Number | Late


class Unsupported(Exception):
    """No device kernel serves these arguments. The CPU then runs the call, or explains what is wrong with it."""


def require(condition: object, otherwise: str = "") -> None:
    if not condition:
        raise Unsupported(otherwise)


def dtype_of(dtype: torch.dtype) -> DType:
    require(dtype in DTYPES, f"with {dtype}")
    return DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


class Tracing(Protocol):
    graph: Graph

    def call(self, op: Operator, *args: Any, **kwargs: Any) -> Any: ...

    def target(self, tensor: torch.Tensor) -> Node: ...

    def seed(self) -> Node: ...

    def constant(self, number: Number, dtype: torch.dtype) -> torch.Tensor: ...

    def __enter__(self) -> Any:
        """Traces PyTorch's operators on meta tensors, until the exit."""

    def __exit__(self, *error: Any) -> Any: ...


class Call(NamedTuple):
    """What a lowering knows beside its arguments: the same as meta tensors, and PyTorch's result for those."""

    tracer: Tracing
    op: Operator
    meta_args: Sequence[Any]
    result: Any

    @property
    def graph(self) -> Graph:
        return self.tracer.graph

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.result.shape)

    def node(self, operand: Operand, dtype: DType) -> Node:
        if isinstance(operand, Node):
            return self.graph.cast(operand, dtype)
        require(not isinstance(operand, complex), "with a complex number")
        if isinstance(operand, Late) and not dtype.is_float:
            # Late numbers are floats, so the device converts.
            wide = dtypes.float64 if self.graph.capabilities.float64 else dtypes.float32
            return self.graph.cast(self.graph.constant(operand, wide), dtype)
        return self.graph.constant(operand, dtype)

    def empty(self, like: torch.Tensor) -> Node:
        return self.graph.empty(like.shape, dtype_of(like.dtype), like.stride())


class Lowering(NamedTuple):
    """An operator as graph nodes: `function(call, *args, **kwargs)` gets nodes for tensors, and returns nodes.

    For an in-place operator it returns the new value, or None if it did the writing itself.
    """

    function: Callable[..., Any]
    #: Whether floats may arrive as `Late`, so that a new value finds the same plan.
    late_floats: bool
    #: Replaces PyTorch's meta kernel.
    meta: Callable[..., Any] | None


_LOWERINGS: dict[Operator, Lowering] = {}
_DECOMPOSITIONS: dict[Operator, Callable[..., Any] | None] = {}
#: What serves a call that has a complex argument or result; see `on_complex`.
COMPLEX_RULES: dict[Operator, Callable[..., Any]] = {}
#: Operators that stand for many calls: `function(tracer, op, *args, **kwargs)`, on meta tensors.
EXPANSIONS: dict[Packet, Callable[..., Any]] = {}
#: Expansions that hand their floats only to lowerings that take them late.
LATE_EXPANSIONS: set[Packet] = set()


def _without_out_variants(targets: Sequence[Operator | Packet]) -> list[Operator]:
    ops = (op for each in targets for op in (variants.overloads(each) if isinstance(each, Packet) else [each]))
    return [op for op in ops if not variants.outputs(op) and "Dimname" not in op.name() and "name" not in op.name()]


def _adding(
    table: dict[Operator, Any],
    targets: Sequence[Operator | Packet],
    entry: Callable[[Operator, Any], Any] = lambda op, function: function,
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        table.update({op: entry(op, function) for op in _without_out_variants(targets)})
        return function

    return add


def lowers(
    *targets: Operator | Packet, late_floats: bool = False, meta: Callable[..., Any] | None = None
) -> Callable[[Function], Function]:
    return _adding(_LOWERINGS, targets, lambda op, function: Lowering(function, late_floats, meta))


def decomposes(*targets: Operator | Packet) -> Callable[[Function], Function]:
    """A decomposition of ours, in PyTorch operations, for an operator where PyTorch has none or a slow one."""

    def add(function: Function) -> Function:
        _DECOMPOSITIONS.update(dict.fromkeys(_without_out_variants(targets), function))
        return function

    return add


def amends(*targets: Operator) -> Callable[[Function], Function]:
    """Like `decomposes`, for a function that gets PyTorch's decomposition as its first argument."""

    def add(function: Function) -> Function:
        _DECOMPOSITIONS.update({op: functools.partial(function, dispatcher.decomposition(op)) for op in targets})
        return function

    return add


def on_complex(*targets: Operator | Packet) -> Callable[[Function], Function]:
    """`function(call, *args, **kwargs)` gets meta tensors, and gives each result as one, or as a `Complex` of two.

    Results are broadcast and converted to fit. For an in-place operator, None says that it did the writing itself.
    """

    def add(function: Function) -> Function:
        COMPLEX_RULES.update(dict.fromkeys(_without_out_variants(targets), function))
        return function

    return add


def use_cpp_composite(*targets: Operator | Packet) -> None:
    """Trace PyTorch's C++ composite of these operators, and not its Python decomposition."""
    _DECOMPOSITIONS.update(dict.fromkeys(_without_out_variants(targets)))


def find(op: Operator) -> Lowering | None:
    return _LOWERINGS.get(op)


def decomposition(op: Operator) -> Callable[..., Any] | None:
    return _DECOMPOSITIONS[op] if op in _DECOMPOSITIONS else dispatcher.decomposition(op)


def takes_late_floats(op: Operator) -> bool:
    lowering = find(op) or find(variants.functional(op) or op)
    return lowering.late_floats if lowering else op.overloadpacket in LATE_EXPANSIONS


def served_packets() -> set[Packet]:
    ops = (*_LOWERINGS, *_DECOMPOSITIONS, *COMPLEX_RULES, *dispatcher.decomposed_operators())
    return {op.overloadpacket for op in ops if op.namespace == "aten"} | set(EXPANSIONS)


#: The lowerings that take float8: as on the CPU, little more than copies, fills and casts.
_ON_FLOAT8 = """_to_copy _unsafe_index abs alias_copy cat clone convert_element_type copy embedding empty empty_like
    empty_permuted empty_strided eq fill flip full full_like gather ge gt index index_select isnan le lift_fresh_copy lt
    masked_fill mul ne new_empty new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor stored where
    zero zeros zeros_like"""


def takes_float8(op: Operator) -> bool:
    return op.overloadpacket.__name__.removesuffix("_") in _ON_FLOAT8.split()


# These return views or plain values, read beyond their input's elements, or only allocate.
_LEFT_TO_PYTORCH = """_chunk_cat _unsafe_view as_strided_copy as_strided_scatter empty_like empty_permuted is_coalesced
    is_same_size lift new_empty new_empty_strided resize resize_ resize_as resize_as_ split_with_sizes_copy sym_numel
    sym_size sym_storage_offset sym_stride unbind_copy unsafe_chunk unsafe_split unsafe_split_with_sizes"""


def is_traced(op: Operator) -> bool:
    """Whether the operator gets a kernel that traces it. The others reach one through PyTorch's composites."""
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return not is_view and op.overloadpacket.__name__ not in _LEFT_TO_PYTORCH.split()

"""Runs operators on meta tensors, through PyTorch's decompositions and our lowerings, into a loop graph.

PyTorch works out every shape, dtype and stride. A graph node stands behind each meta storage, so a view needs no
lowering: its strides say which elements of that node it means.
"""

from __future__ import annotations

from typing import Any

import torch

from anygpu.backend import variants
from anygpu.backend.library import aten
from anygpu.backend.lowerings import table
from anygpu.backend.lowerings.table import Call, Lowering, Unsupported, dtype_of
from anygpu.backend.overlap import OverlapError, is_dense
from anygpu.backend.private import operators
from anygpu.backend.private.operators import Operator, tree_leaves, tree_map_only
from anygpu.backend.storage import span
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import dense_strides
from anygpu.lang.arguments import Late
from anygpu.lang.dtypes import uint64

_META = torch.device("meta")
#: Some decompositions call themselves once for each dimension. Others lead back to their operator without end.
_DEEPEST_RECURSION = 5


class LateFloat(float):
    """A float argument that changes from run to run. PyTorch's checks see this run's value; lowerings, `late`."""

    late: Late


class NeedsResize(Exception):
    """The `out` arguments must first take these shapes."""

    def __init__(self, layouts: dict[str, torch.Tensor]) -> None:
        self.layouts = layouts


class LoweringFailed(Exception):
    """Carries a fault of ours past the handler that treats PyTorch's complaints as bad input."""


class Tracer(operators.DispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.seeds: list[Late] = []
        #: For each meta storage, the node that fills it, and a tensor that keeps its identity from being reused.
        self._bases: dict[int, tuple[Node, torch.Tensor]] = {}
        self._active: list[Operator] = []

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(op, *args, **kwargs or {})

    def bind(self, tensor: torch.Tensor, node: Node) -> None:
        """Make `node` the content of the new meta tensor's storage."""
        if node.placement:
            self.graph.claimed.add(node.placement.storage)
        self._bases[operators.storage_identity(tensor)] = node, tensor

    def base(self, tensor: torch.Tensor) -> Node:
        return self._bases[operators.storage_identity(tensor)][0]

    def read(self, tensor: torch.Tensor) -> Node:
        dtype = dtype_of(tensor.dtype)
        if not tensor.is_meta:
            if tensor.ndim:
                raise Unsupported("its decomposition uses a table on the CPU")
            return self.graph.constant(tensor.item(), dtype)
        base, offset = self.base(tensor), int(tensor.storage_offset())
        beyond = tensor.numel() and offset + span(tensor.shape, tensor.stride()) > span(base.shape, base.strides)
        if base.dtype is not dtype or beyond or tensor.is_neg():
            raise Unsupported("its decomposition reinterprets memory")
        return self.graph.view(base, tuple(tensor.shape), tensor.stride(), offset)

    def target(self, tensor: torch.Tensor) -> Node:
        """The tensor's place in memory, to be written."""
        if any(stride == 0 and extent > 1 for stride, extent in zip(tensor.stride(), tensor.shape, strict=True)):
            raise OverlapError("more than one element of the written-to tensor refers")
        self.graph.place(self.base(tensor))
        return self.read(tensor)

    def write(self, tensor: torch.Tensor, value: Node) -> None:
        base = self.base(tensor)
        if base.placement is None and (base.shape, base.strides) == (tuple(tensor.shape), tensor.stride()):
            self._define(tensor, value)
        else:
            self.graph.write(self.target(tensor), value)

    def _define(self, tensor: torch.Tensor, value: Node) -> None:
        """Like `bind`, for a value that may have another layout, or be some other tensor's memory."""
        shape, strides, dtype = tuple(tensor.shape), tensor.stride(), dtype_of(tensor.dtype)
        place = value.placement
        fits = (value.shape, value.dtype) == (shape, dtype) and place and place.storage not in self.graph.claimed
        if fits and place and all(a == b or n == 1 for a, b, n in zip(place.strides, strides, shape, strict=True)):
            node = self.graph.placed(place.storage, shape, strides)
        else:
            source = self.graph.broadcast(self.graph.cast(value, dtype), shape)
            node = self.graph.reindex(source, shape, lambda index: index)
            node.strides = strides
        self.bind(tensor, node)

    def seed(self) -> Node:
        self.seeds.append(Late(-1 - len(self.seeds)))
        return self.graph.constant(self.seeds[-1], uint64)

    def call(self, op: Operator, *args: Any, **kwargs: Any) -> Any:
        if lowering := table.find(op):
            return self._lower(op, lowering, args, kwargs)
        is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
        # Composites such as `reshape` and `to` are views only sometimes.
        if is_view and operators.takes_backend_kernel(op):
            return op(*args, **kwargs)
        if self._active.count(op) > _DEEPEST_RECURSION:
            raise Unsupported("" if op is self._active[0] else f"it needs {op.name()}")
        self._active.append(op)
        try:
            return self._decompose(op, args, kwargs)
        finally:
            self._active.pop()

    def _decompose(self, op: Operator, args: Any, kwargs: Any) -> Any:
        if expansion := table.EXPANSIONS.get(op.overloadpacket):
            return expansion(self, op, *args, **kwargs)
        if (functional := variants.functional(op)) and not variants.is_factory(functional):
            return self._through_functional(op, functional, args, kwargs)
        if (in_place := variants.in_place(op)) and table.find(in_place):
            return self.call(in_place, self.call(aten.clone.default, args[0]), *args[1:], **kwargs)
        if functional:
            options = {"dtype": kwargs[variants.outputs(op)[0]].dtype, "device": _META}
            return self._through_functional(op, functional, args, kwargs | options)
        function = table.decomposition(op) or operators.composite(op)
        if function is None:
            raise Unsupported("" if op is self._active[0] else f"it needs {op.name()}")
        with self:
            result = function(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported("for these sizes")
        return result

    def _through_functional(self, op: Operator, functional: Operator, args: Any, kwargs: Any) -> Any:
        names = variants.outputs(op)
        targets = [kwargs[name] for name in names] or [args[0]]
        results = tree_leaves(self.call(functional, *args, **{k: v for k, v in kwargs.items() if k not in names}))
        if not all(isinstance(each, torch.Tensor) for each in (*targets, *results)):
            raise Unsupported
        pairs = list(zip(targets, results, strict=True))
        converts = torch.Tag.pointwise in functional.tags or not names or functional is aten.cat.default
        if any(t.dtype != r.dtype and not (converts and torch.can_cast(r.dtype, t.dtype)) for t, r in pairs):
            raise Unsupported("its output has another dtype than its result")
        if any(target.shape != result.shape for target, result in pairs):
            if not names:
                raise Unsupported("its result has another shape than the tensor that it updates")
            if len(self._active) == 1:
                raise NeedsResize(dict(zip(names, results, strict=True)))
            raise Unsupported
        for target, value in [(target, self.read(result)) for target, result in pairs]:
            self.write(target, value)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _lower(self, op: Operator, lowering: Lowering, args: Any, kwargs: Any) -> Any:
        if "device" in kwargs or variants.is_factory(op):
            kwargs = kwargs | {"device": _META, "pin_memory": None}
        result = (lowering.meta or op)(*args, **kwargs)

        def lower_argument(value: torch.Tensor | LateFloat) -> Node | Late:
            return value.late if isinstance(value, LateFloat) else self.read(value)

        try:
            nodes, named_nodes = tree_map_only((torch.Tensor, LateFloat), lower_argument, (args, kwargs))
            values = lowering.function(Call(self, op, args, result), *nodes, **named_nodes)
        except (Unsupported, OverlapError):
            raise
        except Exception as error:
            raise LoweringFailed(f"anygpu failed to lower {op.name()}; please report this") from error
        if variants.is_in_place(op):
            if values is not None:
                self.write(args[0], values)
            return args[0]
        # Some meta kernels return their input, or a view, where real kernels return new memory.
        result = tree_map_only(torch.Tensor, self._fresh, result)
        for tensor, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
            if tensor is not None:
                self._define(tensor, value)
        return result

    @staticmethod
    def _fresh(tensor: torch.Tensor) -> torch.Tensor:
        strides = tensor.stride() if is_dense(tensor) else dense_strides(tensor.shape, tensor.stride())
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=_META)

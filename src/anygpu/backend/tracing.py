"""Runs operators on meta tensors, through PyTorch's decompositions and our lowerings, into a loop graph.

PyTorch works out every shape, dtype and stride. A graph node stands behind each meta storage, so a view needs no
lowering: its strides say which elements of that node it means.

No node is complex. Behind a complex storage stands either one real node, in which the parts alternate as they do in
PyTorch's memory, or a `Complex` of two. The second form stays lazy, and turns into the first when memory is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch

from anygpu.backend import variants
from anygpu.backend.device.storage import span
from anygpu.backend.library import aten
from anygpu.backend.operators import functions, scalars, table
from anygpu.backend.operators.table import COMPLEX_DTYPES, Call, Lowering, Unsupported, dtype_of
from anygpu.backend.overlap import OverlapError, is_dense, refuse_expanded
from anygpu.backend.private import dispatcher, interrupts
from anygpu.backend.private.dispatcher import Operator, tree_leaves, tree_map_only
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import dense_strides, same_layout
from anygpu.lang.arguments import Late
from anygpu.lang.complex_numbers import Complex
from anygpu.lang.dtypes import DType, Number, uint64

Content = Node | Complex[Node]

_META = torch.device("meta")
#: Of the operators that update a copy of their first argument, those that do not keep its layout.
_CONTIGUOUS_RESULTS = frozenset(
    {aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_add, aten.index_copy, aten.bernoulli}
)
#: Some decompositions call themselves once for each dimension. Others lead back to their operator without end.
_DEEPEST_RECURSION = 5


class LateFloat(float):
    """A float argument that changes from run to run. PyTorch's checks see this run's value; lowerings, `late`."""

    late: Late


class NeedsResize(Exception):
    """Asks the caller to give the `out` arguments these layouts, and to call again."""

    def __init__(self, layouts: dict[str, torch.Tensor]) -> None:
        self.layouts = layouts


class LoweringFailed(Exception):
    """Carries a fault of ours past the handler that treats PyTorch's complaints as bad input."""


def _has_complex(values: Any) -> bool:
    return any(
        _has_complex(value)
        if isinstance(value, list | tuple)
        else getattr(value, "dtype", value) in COMPLEX_DTYPES or type(value) is complex
        for value in values
        if isinstance(value, torch.Tensor | torch.dtype | complex | list | tuple)
    )


def _float8_among(values: Any) -> torch.dtype | None:
    for value in values:
        dtype = _float8_among(value) if isinstance(value, list | tuple) else getattr(value, "dtype", value)
        if isinstance(dtype, torch.dtype) and dtype in table.FLOAT8_DTYPES:
            return dtype
    return None


def _parts(tensor: torch.Tensor) -> Complex[torch.Tensor]:
    if tensor.dtype not in COMPLEX_DTYPES:
        raise Unsupported(f"with {tensor.dtype}")
    return Complex(tensor.real, tensor.imag)


class Tracer(dispatcher.DispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.seeds: list[Late] = []
        #: The late numbers that every run must check.
        self.limits: list[tuple[Late, scalars.Limits]] = []
        #: For each meta storage, the node that fills it, and a tensor that keeps its identity from being reused.
        self._bases: dict[int, tuple[Content, torch.Tensor]] = {}
        self._active: list[Operator] = []

    # Ctrl-C inside these would leave the mode active for the program's own operators.
    @interrupts.shielded
    def __enter__(self) -> Any:
        return super().__enter__()

    @interrupts.shielded
    def __exit__(self, *error: Any) -> Any:
        return super().__exit__(*error)

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(op, *args, **kwargs or {})

    def bind(self, tensor: torch.Tensor, content: Content) -> None:
        """Make `content` that of the new meta tensor's storage."""
        for node in content if isinstance(content, Complex) else [content]:
            if node.placement:
                self.graph.claimed.add(node.placement.storage)
        self._bases[dispatcher.storage_identity(tensor)] = content, tensor

    def sized(self, values: Any) -> Any:
        """Meta tensors and numbers, in the form in which the compiler may see their sizes."""
        return values

    def on_meta(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def content(self, tensor: torch.Tensor) -> Content:
        return self._bases[dispatcher.storage_identity(tensor)][0]

    def base(self, tensor: torch.Tensor) -> Node:
        content = self.content(tensor)
        if isinstance(content, Node):
            return content
        shape, strides = content.real.shape, [2 * stride for stride in content.real.strides]
        node = self.graph.empty((*shape, 2), content.real.dtype, (*strides, 1))
        for offset, part in enumerate(content):
            place = self.graph.placed(self.graph.place(node).storage, shape, strides, offset)
            self.graph.write(place, part, overwrites=False)
        self.bind(tensor, node)
        return node

    def constant(self, number: Number, dtype: torch.dtype) -> torch.Tensor:
        with dispatcher.plain_dispatch():
            tensor = torch.empty((), dtype=dtype, device=_META)
        self.bind(tensor, self.graph.constant(getattr(number, "late", number), dtype_of(dtype)))
        return tensor

    def read(self, tensor: torch.Tensor) -> Node:
        dtype = dtype_of(tensor.dtype)
        if not tensor.is_meta:
            if tensor.ndim:
                raise Unsupported("its decomposition uses a table on the CPU")
            return self.graph.constant(tensor.item(), dtype)
        content, strides, offset = self.content(tensor), tensor.stride(), cast(int, tensor.storage_offset())
        if isinstance(content, Complex) and content.real.dtype is dtype and not any(stride % 2 for stride in strides):
            base = content.imag if offset % 2 else content.real
            strides, offset = tuple(stride // 2 for stride in strides), offset // 2
        else:
            base = self.base(tensor)
        reach = (offset + span(tensor.shape, strides)) * dtype.size
        if tensor.numel() and reach > span(base.shape, base.strides) * base.dtype.size:
            raise Unsupported("its decomposition reads beyond its input")
        if base.dtype is dtype:
            return self._signed(tensor, self.graph.view(base, tuple(tensor.shape), strides, offset))
        if self.graph.place(base).storage.alignment < dtype.size:
            raise Unsupported("it views memory that is not aligned for its new dtype")
        return self._signed(tensor, self.graph.reinterpreted(base, dtype, tuple(tensor.shape), strides, offset))

    def _signed(self, tensor: torch.Tensor, node: Node) -> Node:
        """From what a tensor stores to what it means, or back."""
        return self.graph.map(functions.negate, node.dtype, node) if tensor.is_neg() else node

    def _value(self, value: torch.Tensor | Complex[torch.Tensor]) -> Content:
        if isinstance(value, torch.Tensor) and not value.is_complex():
            return self.read(value)
        return (value if isinstance(value, Complex) else _parts(value)).map(self.read)

    def _paired(self, value: Content) -> Complex[Node]:
        return value if isinstance(value, Complex) else Complex(value, self.graph.constant(0, value.dtype))

    def target(self, tensor: torch.Tensor) -> Node:
        """The tensor's place in memory, to be written."""
        refuse_expanded(tensor)
        if tensor.is_neg():
            raise Unsupported("it writes to a negated view")
        if self.graph.place(self.base(tensor)).storage.dtype is not dtype_of(tensor.dtype):
            raise Unsupported("it writes through a view of another dtype")
        return self.read(tensor)

    def write(self, tensor: torch.Tensor, value: Content) -> None:
        content = self.content(tensor)
        base = content.real if isinstance(content, Complex) else content
        is_whole = (base.shape, base.strides) == (tuple(tensor.shape), tensor.stride())
        is_lazy = isinstance(content, Complex) if tensor.is_complex() else base is content and not base.placement
        if is_whole and is_lazy and not (tensor.is_conj() or tensor.is_neg()):
            self.define(tensor, value)
        elif tensor.is_complex():
            # Each new part may need both old ones, so both exist before either is stored. Fusion spares the copies.
            parts = self._paired(value).map(lambda part: self.graph.copy(part) if part.weight()[1] else part)
            _parts(tensor).map(self.write, parts)
        else:
            assert isinstance(value, Node)
            stored = aten._neg_view(tensor) if tensor.is_neg() else tensor
            self.graph.write(self.target(stored), self._signed(tensor, value))

    def define(self, tensor: torch.Tensor, value: Content) -> None:
        """Like `bind`, for a value that may have another layout, or be some other tensor's memory."""
        if tensor.is_complex():
            dtype = _parts(tensor).real.dtype
            self.bind(tensor, self._paired(value).map(lambda part: self._laid_out(tensor, dtype_of(dtype), part)))
        else:
            assert isinstance(value, Node)
            self.bind(tensor, self._laid_out(tensor, dtype_of(tensor.dtype), value))

    def _laid_out(self, tensor: torch.Tensor, dtype: DType, value: Node) -> Node:
        shape, strides = tuple(tensor.shape), tensor.stride()
        place = value.placement
        fits = (value.shape, value.dtype) == (shape, dtype) and place and place.storage not in self.graph.claimed
        fits = fits and place and place.offset == 0
        if fits and place and same_layout(shape, place.strides, strides):
            node = self.graph.placed(place.storage, shape, strides)
        else:
            source = self.graph.broadcast(self.graph.cast(value, dtype), shape)
            node = self.graph.reindex(source, shape, lambda index: index)
            node.strides = strides
        return node

    def seed(self) -> Node:
        self.seeds.append(Late(-1 - len(self.seeds)))
        return self.graph.constant(self.seeds[-1], uint64)

    def call(self, op: Operator, *args: Any, **kwargs: Any) -> Any:
        result = self._traced(op, args, kwargs)
        self.limits += scalars.check(op, args, kwargs, result)
        return result

    def _traced(self, op: Operator, args: Any, kwargs: Any) -> Any:
        lowering, rule = table.find(op), table.COMPLEX_RULES.get(op)
        is_complex = op is aten.complex.default or ((lowering or rule) and _has_complex((*args, *kwargs.values())))
        if is_complex and rule:
            return self._lower_complex(op, lowering, rule, args, kwargs)
        if lowering and not is_complex:
            return self._lower(op, lowering, args, kwargs)
        if lowering and lowering.late_floats:
            # Its decomposition would keep this run's floats for every run.
            raise Unsupported("with complex numbers")
        is_view = op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags
        # Composites such as `reshape` and `to` are views only sometimes.
        if is_view and dispatcher.takes_backend_kernel(op):
            return self.on_meta(op, args, kwargs)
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
            return self.through_functional(op, functional, args, kwargs)
        if (in_place := variants.in_place(op)) and table.find(in_place):
            layout = torch.contiguous_format if op.overloadpacket in _CONTIGUOUS_RESULTS else torch.preserve_format
            copy = self.call(aten.clone.default, args[0], memory_format=layout)
            return self.call(in_place, copy, *args[1:], **kwargs)
        if functional:
            options = {"dtype": kwargs[variants.outputs(op)[0]].dtype, "device": _META}
            return self.through_functional(op, functional, args, kwargs | options)
        function = table.decomposition(op) or dispatcher.composite(op)
        if function is None:
            raise Unsupported("" if op is self._active[0] else f"it needs {op.name()}")
        with self:
            result = function(*args, **kwargs)
        if result is NotImplemented:
            raise Unsupported("for these sizes")
        return result

    def through_functional(self, op: Operator, functional: Operator, args: Any, kwargs: Any) -> Any:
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
        for target, value in [(target, self._value(result)) for target, result in pairs]:
            self.write(target, value)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _meta_result(self, op: Operator, lowering: Lowering | None, args: Any, kwargs: Any) -> Any:
        if "device" in kwargs or variants.is_factory(op):
            kwargs = kwargs | {"device": _META, "pin_memory": None}
        return self.on_meta((lowering and lowering.meta) or op, args, kwargs)

    def _lower_complex(self, op: Operator, lowering: Lowering | None, rule: Callable[..., Any], *given: Any) -> Any:
        args, kwargs = given
        result = self._meta_result(op, lowering, args, kwargs)
        values = rule(Call(self, op, args, result), *args, **kwargs)
        if isinstance(values, torch.Tensor) and values.is_complex() and self._can_adopt(op, values, result):
            result = self._fresh(result)
            reals = torch.view_as_real(result)
            self.define(reals, self.read(torch.view_as_real(values)))
            return result
        return self._results(op, args, result, tree_map_only((torch.Tensor, Complex), self._value, values))

    def _can_adopt(self, op: Operator, value: torch.Tensor, result: torch.Tensor) -> bool:
        """Whether a value's parts alternate already as the result's will. Parting them would cost a pass."""
        is_alike = (value.shape, value.dtype) == (result.shape, result.dtype) and not value.is_conj()
        return is_alike and isinstance(self.content(value), Node) and not variants.is_in_place(op)

    def _lower(self, op: Operator, lowering: Lowering, args: Any, kwargs: Any) -> Any:
        result = self._meta_result(op, lowering, args, kwargs)
        if (narrow := _float8_among((*args, *kwargs.values()))) and not table.takes_float8(op):
            raise Unsupported(f"with {narrow}")

        def lower_argument(value: torch.Tensor | LateFloat) -> Node | Late:
            return value.late if isinstance(value, LateFloat) else self.read(value)

        try:
            nodes, named_nodes = tree_map_only((torch.Tensor, LateFloat), lower_argument, self.sized((args, kwargs)))
            values = lowering.function(Call(self, op, *self.sized((args, result))), *nodes, **named_nodes)
        except (Unsupported, OverlapError):
            raise
        except Exception as error:
            raise LoweringFailed(f"anygpu failed to lower {op.name()}; please report this") from error
        return self._results(op, args, result, values)

    def _results(self, op: Operator, args: Any, result: Any, values: Any) -> Any:
        if variants.is_in_place(op):
            if values is not None:
                self.write(args[0], values)
            return args[0]
        # Some meta kernels return their input, or a view, where real kernels return new memory.
        result = tree_map_only(torch.Tensor, self._fresh, result)
        for tensor, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
            if tensor is not None:
                self.define(tensor, value)
        return result

    @staticmethod
    def _fresh(tensor: torch.Tensor) -> torch.Tensor:
        strides = tensor.stride() if is_dense(tensor) else dense_strides(tensor.shape, tensor.stride())
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=_META)

"""The loop graph. Tensors are lazy nodes; work becomes a step only when its result must lie in memory.

A node that is not in memory is computed anew inside each step that uses it. That alone fuses element-wise work and
indexing into their consumers; `fusion` then joins steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from anygpu.compiler import loop_settings
from anygpu.compiler.combines import MEAN, SPREAD
from anygpu.compiler.effects import Footprint, History
from anygpu.compiler.expressions import Apply, Combine, Constant, Expr, Load, Position, Reduce, Storage, cast, walk
from anygpu.compiler.index import (
    Affine,
    Index,
    Shape,
    Var,
    carries_cleanly,
    coalesce,
    coordinates,
    dense_strides,
    dot,
    in_memory_order,
    index_of,
    row_major,
    variables,
    volume,
)
from anygpu.compiler.steps import Handwritten, Loop, Step, Store
from anygpu.compiler.tiling import tiled_loops
from anygpu.lang.arguments import Late
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, Number, int64
from anygpu.lang.values import Value

#: The cost of a division or a transcendental function, where an addition or a load costs one.
EXPENSIVE = 8
#: Beyond this a node goes to memory, which bounds a kernel's size and its number of arguments.
_LARGEST_COST = 160
_MOST_STORAGES = 6
#: Vectors run across the rows of a reduction whose columns come in shorter runs than this.
_SHORTEST_RUN = 8


class Placement(NamedTuple):
    """Where a node's elements lie, and how often that storage had been overwritten when they did."""

    storage: Storage
    offset: int
    strides: Shape
    version: int = 0

    def address(self, index: Sequence[Affine]) -> Affine:
        return dot(index, self.strides, self.offset)


class Node:
    """A tensor of `graph`. If it goes to memory it takes `strides`: by default dense, and ordered as `like` is."""

    def __init__(
        self,
        graph: Graph,
        shape: Sequence[int],
        dtype: DType,
        compute: Callable[[Index], Expr] | Placement,
        sources: Sequence[Node] = (),
        cost: int = 0,
        like: Sequence[int] | None = None,
    ) -> None:
        self.serial, self.origin = next(graph.serials), graph.origin
        self.graph, self.shape, self.dtype = graph, tuple(shape), dtype
        self.placement = compute if isinstance(compute, Placement) else None
        self.strides = self.placement.strides if self.placement else dense_strides(shape, like)
        self._compute = compute
        self._sources, self._cost = sources, cost
        #: For a lazy view: the node whose memory it shares once it needs any, and its place there.
        self.viewed: tuple[Node, int, Shape] | None = None
        self._values: dict[tuple[Index, int], Expr] = {}

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _inlined(self) -> set[Node]:
        """The nodes that computing this one visits, down to those in memory."""
        seen, stack = {self}, [self]
        while stack:
            node = stack.pop()
            if not node.placement:
                stack += [source for source in node._sources if source not in seen]
                seen.update(node._sources)
        return seen

    def storages(self) -> set[Storage]:
        """The storages that computing the node reads."""
        return {node.placement.storage for node in self._inlined() if node.placement}

    def weight(self) -> tuple[int, int]:
        """What computing one element costs, and how many storages that reads."""
        nodes = self._inlined()
        storages = {node.placement.storage for node in nodes if node.placement}
        return sum(node._cost for node in nodes if not node.placement) + len(storages), len(storages)

    def plain_loads(self, index: Sequence[Affine]) -> list[Affine] | None:
        """The addresses that one element reads, if it depends on its index in no other way."""
        found = [expr for expr in walk(self.at(index)) if isinstance(expr, Position)]
        is_plain = all(isinstance(expr, Load) and not expr.inputs for expr in found)
        return [expr.form for expr in found] if is_plain else None

    def origins(self) -> tuple[str, ...]:
        working = sorted((node.serial, node.origin) for node in self._inlined() if node._cost and not node.placement)
        return tuple(dict.fromkeys(origin for _, origin in working))

    def at(self, index: Sequence[Affine], mask: Expr | None = None) -> Expr:
        """One element. With a mask the index may be out of range where that fails, so the node goes to memory."""
        if mask or self.placement:
            placement = self.graph.realize(self)
            return Load(placement.storage, placement.address(index), mask)
        # Expressions from before an overwrite would load the new values.
        key = tuple(index), self.graph.history.length
        if key not in self._values:
            assert not isinstance(self._compute, Placement)
            self._values[key] = self._compute(key[0])
        return self._values[key]


class Graph:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._steps: list[Step | Handwritten] = []
        self.serials = itertools.count()
        self.history = History()
        #: Storages that stand for some tensor already, so that another cannot take them over and write to them.
        self.claimed: set[Storage] = set()
        #: The operator that is being added.
        self.origin = ""
        #: Whether each kernel's inputs may be freed after it, so that large results should not be made side by side.
        self.frees_inputs = False
        #: Work that several steps can share, by whatever key its maker chose.
        self.shared: dict[Hashable, Any] = {}
        #: Whether a product may compute an operand as it loads it, which can change the order of its sums.
        self.computes_operands = True
        self._writers: dict[Storage, list[Step | Handwritten]] = {}
        self._snapshots: dict[tuple[Storage, int], Storage] = {}

    @property
    def steps(self) -> Sequence[Step | Handwritten]:
        return self._steps

    def add(self, step: Step | Handwritten, before: Step | Handwritten | None = None) -> None:
        """Appends a step, or inserts it `before` another. As the one way in, it lets the history see overwrites."""
        step.origins = step.origins or (self.origin,)
        self._steps.insert(len(self._steps) if before is None else self._steps.index(before), step)
        for storage in step.writes:
            self._writers.setdefault(storage, []).append(step)
            if step.overwrites:
                self.history.end_version(storage, step)

    def writers(self, storage: Storage) -> Sequence[Step | Handwritten]:
        return self._writers.get(storage, ())

    def is_overwritten(self, storage: Storage) -> bool:
        return self.history.version(storage) > 0

    def placed(self, storage: Storage, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
        placement = Placement(storage, offset, tuple(strides), self.history.version(storage))
        return Node(self, shape, storage.dtype, placement)

    def empty(self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None) -> Node:
        strides = dense_strides(shape) if strides is None else strides
        reach = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return self.placed(Storage(dtype, 0 if 0 in shape else 1 + reach), shape, strides)

    def constant(self, number: Number | Late, dtype: DType, shape: Sequence[int] = ()) -> Node:
        value = cast(Constant(number, dtype.computed_as), dtype)
        return Node(self, shape, dtype, lambda index: value)

    def element_numbers(self, shape: Shape, dtype: DType = int64, strides: Shape | None = None) -> Node:
        """Each element's number in row-major order, or its offset under `strides`."""
        steps = dense_strides(shape) if strides is None else strides
        return Node(self, shape, dtype, lambda index: cast(Position(dot(index, steps)), dtype))

    def places_along(self, shape: Shape, dim: int, dtype: DType) -> Node:
        """Each element's index in one dimension."""
        return self.element_numbers(shape, dtype, tuple(int(each == dim) for each in range(len(shape))))

    def reindex(self, node: Node, shape: Sequence[int], source_index: Callable[[Index], Sequence[Affine]]) -> Node:
        if math.prod(shape) > node.size > 1 and node.weight()[0] >= EXPENSIVE:
            self.realize(node)
        return Node(self, shape, node.dtype, lambda index: node.at(source_index(index)), [node])

    def broadcast(self, node: Node, shape: Sequence[int]) -> Node:
        if node.shape == tuple(shape):
            return node

        def source_index(index: Index) -> list[Affine]:
            trailing = zip(index[len(shape) - node.rank :], node.shape, strict=True)
            return [entry if extent > 1 else Affine() for entry, extent in trailing]

        return self.reindex(node, shape, source_index)

    def map(self, function: Callable[..., Value], dtype: DType, *nodes: Node, cost: int = 1) -> Node:
        """Applies `function` element by element, with broadcasting."""
        rank = max(node.rank for node in nodes)
        extents = zip(*((1,) * (rank - node.rank) + node.shape for node in nodes), strict=True)
        shape = [0 if 0 in along else max(along) for along in extents]
        for node in nodes:
            weight, storages = node.weight()
            if weight > _LARGEST_COST or storages > _MOST_STORAGES:
                self.realize(node)
        operands = [self.broadcast(node, shape) for node in nodes]
        return Node(
            self, shape, dtype, lambda index: Apply(function, dtype, *(n.at(index) for n in operands)), operands, cost
        )

    def cast(self, node: Node, dtype: DType) -> Node:
        if node.dtype is dtype:
            return node
        return Node(self, node.shape, dtype, lambda index: cast(node.at(index), dtype), [node], like=node.strides)

    def view(self, base: Node, shape: Shape, strides: Shape, offset: int) -> Node:
        """What lies now at these strides in the memory that `base` has, or would have."""
        if base.placement is None and 0 not in shape:
            if (shape, strides, offset) == (base.shape, base.strides, 0):
                return base
            origin = coordinates(offset, base.shape, base.strides)
            moves = [coordinates(stride, base.shape, base.strides) for stride in strides]

            def base_index(index: Index) -> list[Affine]:
                return [dot(index, [move[dim] for move in moves], start) for dim, start in enumerate(origin)]

            corner = tuple(base_index(index_of(variables(shape))))
            if all(map(Affine.stays_below, corner, base.shape)):
                result = self.reindex(base, shape, base_index)
                result.strides = dense_strides(shape, strides)
                return result
            if math.prod(shape) == base.size and self._merges(base, corner):

                def element(index: Index) -> Expr:
                    # One of its sources may have gone to memory since, in another layout.
                    if not (base.placement or self._merges(base, corner)):
                        self.place(base)
                    return base.at(base_index(index))

                result = Node(self, shape, base.dtype, element, [base], like=strides)
                result.viewed = base, offset, strides
                return result
        placement = self.place(base)
        return self.placed(placement.storage, shape, strides, placement.offset + offset)

    @staticmethod
    def _merges(base: Node, index: Index) -> bool:
        """Whether a view can cross the base's dimensions without divisions: only if all that the base reads merges."""
        dims = variables(base.shape)
        forms = base.plain_loads(index_of(dims))
        return (
            forms is not None
            and carries_cleanly(index, dims, base.strides, forms)
            and base.plain_loads(index) is not None
        )

    def place(self, node: Node) -> Placement:
        """Put the node in memory, and say where. That memory may have been overwritten since."""
        if node.placement is None and node.viewed:
            base, offset, node.strides = node.viewed
            whole = self.place(base)
            node.placement = whole._replace(offset=whole.offset + offset, strides=node.strides)
        if node.placement is None:
            node.placement = self.place(self.copy(node, node.strides))
            self.claimed.add(node.placement.storage)
        return node.placement

    def realize(self, node: Node) -> Placement:
        """Memory that holds the node's values now: a copy from before, if its own was overwritten."""
        placement = self.place(node)
        if placement.version < self.history.version(placement.storage):
            return placement._replace(storage=self._snapshot(placement.storage, placement.version), version=0)
        return placement

    def _snapshot(self, storage: Storage, version: int) -> Storage:
        if (storage, version) not in self._snapshots:
            self.add(self._copying(storage, version), before=self.history.end_of(storage, version))
        return self._snapshots[storage, version]

    def _copying(self, storage: Storage, version: int) -> Loop:
        copy = self._snapshots[storage, version] = Storage(storage.dtype, storage.length)
        element = Var(storage.length)
        address = Affine.of(element)
        return Loop(store=Store(copy, address, Load(storage, address)), rows=in_memory_order([element], address))

    def set_aside(self, storage: Storage) -> None:
        """Make the nodes that lie in the storage read a copy from now on, so that a step may read them and write it."""
        step = self._copying(storage, self.history.version(storage))
        self.add(step)
        self.history.end_version(storage, step)

    def reinterpreted(self, base: Node, dtype: DType, shape: Shape, strides: Shape, offset: int) -> Node:
        """Like `view`, where the strides and the offset count elements of another dtype."""

        def element(index: Index) -> Expr:
            place = self.realize(base)
            start = place.offset * base.dtype.size // dtype.size + offset
            return Load(place.storage, dot(index, strides, start), dtype=dtype)

        self.place(base)
        base = self.view(base, base.shape, base.strides, 0)
        return Node(self, shape, dtype, element, [base], like=strides)

    def write(self, target: Node, value: Node, *, overwrites: bool = True) -> None:
        """Store `value` where the placed node `target` lies."""
        assert target.placement is not None
        if target.size == 0:
            return
        value = self.broadcast(self.cast(value, target.dtype), target.shape)
        place, storage = target.placement, target.placement.storage

        def loop_over(index: Index, loop_variables: Sequence[Var]) -> Loop:
            store = Store(storage, place.address(index), value.at(index), overwrites=overwrites)
            return Loop(store=store, rows=tuple(loop_variables), origins=value.origins())

        dims = variables(target.shape)
        address = place.address(index_of(dims))
        step = loop_over(index_of(dims), in_memory_order(dims, address))
        if tiling := tiled_loops(step):
            replacements, loop_variables = tiling
            step = loop_over(tuple(replacements.get(dim, Affine.of(dim)) for dim in dims), loop_variables)
        if Footprint.of(step).reads_other_turns():
            self.write(target, self.copy(value), overwrites=overwrites)
        else:
            self.add(step)

    def copy(self, node: Node, strides: Sequence[int] | None = None) -> Node:
        """The node's present value, in memory of its own: by default dense, in the node's order."""
        result = self.empty(node.shape, node.dtype, strides or dense_strides(node.shape, node.strides))
        self.write(result, node, overwrites=False)
        return result

    def reduce(self, combine: Combine, node: Node, dims: Sequence[int], *, keepdim: bool = True) -> Node:
        """Combines the node's elements along `dims`. Half precision is combined as float32, and stays so."""
        dtype = node.dtype.computed_as
        kept = [dim for dim in range(node.rank) if keepdim or dim not in dims]
        shape = [1 if dim in dims else node.shape[dim] for dim in kept]
        if node.size == 0:
            return self.constant(combine.identity(dtype), dtype, shape)
        loop_variables = variables(node.shape)
        body = cast(node.at(index_of(loop_variables)), dtype)
        result = self.empty(shape, dtype, dense_strides(shape, [node.strides[dim] for dim in kept]))
        place = self.place(result)
        address = place.address([Affine() if dim in dims else Affine.of(loop_variables[dim]) for dim in kept])
        rows = [variable for dim, variable in enumerate(loop_variables) if dim not in dims]
        columns = [loop_variables[dim] for dim in dims]
        self.reduce_over(combine, body, rows, columns, lambda total: Store(place.storage, address, total))
        return result

    def reduce_over(
        self, combine: Combine, body: Expr, rows: Sequence[Var], columns: Sequence[Var], finish: Callable[[Expr], Store]
    ) -> None:
        """Combine `body` over the columns. `finish` makes the store from a row's total."""
        store = finish(Reduce(combine, body))

        def coverage(load: Load) -> int:
            return volume(variable for variable in (*rows, *columns) if load.form.coefficient(variable))

        # The largest read decides the order of the loops, and which way vectors run.
        largest = max(Step(store=store._replace(value=body)).loads, key=coverage, default=None)
        order = in_memory_order((*rows, *columns), largest.form if largest else store.address)
        ordered_rows, ordered_columns = (tuple(v for v in order if v in group) for group in (rows, columns))
        if not ordered_columns:
            self.add(Loop(store=finish(body), rows=ordered_rows))
            return
        run = coalesce(ordered_columns, [largest.form] if largest else [])[-1][1]
        along_columns = order[-1] in columns and (run >= _SHORTEST_RUN or not ordered_rows)
        splits, split_stride = 1, 0
        if combine not in (MEAN, SPREAD):
            splits = loop_settings.splits(volume(rows), volume(columns), along_columns, self.capabilities)
        if splits > 1:
            part = Var(splits)
            # Vectors along the rows must stay aligned in every part.
            partial = self.partial_results(part, ordered_rows, body.dtype, 1 if along_columns else 16)
            split_stride = partial.form.coefficient(part)
            own_part = partial.form - Affine.of(part) * split_stride
            store = Store(partial.storage, own_part, Reduce(combine, body))
        shape = {"along_columns": along_columns, "splits": splits, "split_stride": split_stride}
        self.add(Loop(store=store, rows=ordered_rows, columns=ordered_columns, **shape))  # type: ignore[arg-type]
        if splits > 1:
            self.reduce_over(combine, partial, ordered_rows, [part], finish)

    @staticmethod
    def partial_results(part: Var, rows: Sequence[Var], dtype: DType, multiple: int = 1) -> Load:
        """New memory for each part's results."""
        stride = -(-volume(rows) // multiple) * multiple
        return Load(Storage(dtype, part.extent * stride), Affine.of(part) * stride + row_major(rows))

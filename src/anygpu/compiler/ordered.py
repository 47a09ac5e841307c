"""Operations whose elements depend on their order: running totals, and writes through an index."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anygpu.compiler.expressions import Apply, Combine, Expr, Load, Position, Reduce, both, cast, masked, within
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index, dense_strides, in_memory_order, index_of, variables, volume
from anygpu.compiler.steps import Loop, Store
from anygpu.lang.dtypes import bool_
from anygpu.lang.values import Value
from anygpu.tuning import loops as loop_tuning


def _replaced(index: Sequence[Affine], dim: int, entries: Sequence[Affine], count: int = 1) -> Index:
    return (*index[:dim], *entries, *index[dim + count :])


def scan(combine: Combine, node: Node, dim: int) -> Node:
    """Running totals along `dim`. A long axis goes in blocks, each started from the total of those before it."""
    graph, dtype, length = node.graph, node.dtype.computed_as, node.shape[dim]
    if length <= 1 or node.size == 0:
        return graph.cast(node, dtype)
    block = loop_tuning.scan_block(node.size // length, length, graph.capabilities)
    shape = (*node.shape[:dim], -(-length // block), block, *node.shape[dim + 1 :])

    def or_identity(source: Node, index: Index) -> Expr:
        mask = within(index[dim], source.shape[dim])
        return masked(cast(source.at(index, mask), dtype), mask, combine.identity(dtype))

    def unblocked(index: Index) -> Index:
        return _replaced(index, dim, [index[dim] * block + index[dim + 1]], 2)

    blocks = Node(graph, shape, dtype, lambda index: or_identity(node, unblocked(index)), [node])
    loop_variables = variables(shape)
    index = index_of(loop_variables)
    value: Expr = Reduce(combine, blocks.at(index), running=True)
    if block < length:
        totals = scan(combine, graph.reduce(combine, blocks, [dim + 1], keepdim=False), dim)
        value = Apply(combine.function, dtype, or_identity(totals, _replaced(index, dim, [index[dim] - 1], 2)), value)
    result = graph.empty(node.shape, dtype, dense_strides(node.shape, node.strides))
    assert result.placement is not None
    address = result.placement.address(unblocked(index))
    store = Store(result.placement.storage, address, value, within(unblocked(index)[dim], length))
    rows = in_memory_order((v for v in loop_variables if v is not loop_variables[dim + 1]), address)
    graph.add(Loop(store=store, rows=rows, columns=(loop_variables[dim + 1],)))
    return result


def _owns(key: Value, last_owner: Value, owner: Value) -> Value:
    return (key & last_owner).equals(owner)


def scatter(
    target: Node,
    values: Node,
    destination: Callable[[Index], tuple[Index, Expr | None]],
    colliding: Sequence[int],
    combine: Combine | None,
) -> None:
    """Write each element of `values` into the placed node `target`, or combine it with what is there.

    `destination` gives an element's index in `target`, and whether to write it. Elements can meet only if they differ
    in the `colliding` dimensions. Combining visits those in order, so results are the same on every run and need no
    atomics; for parallelism, several owners each scan them and take their own share of the addresses.
    """
    graph = target.graph
    assert target.placement is not None
    if values.size == 0:
        return
    loop_variables = variables(values.shape)
    index, mask = destination(index_of(loop_variables))
    storage, address = target.placement.storage, target.placement.address(index)
    value = values.at(index_of(loop_variables))
    in_order = [loop_variables[dim] for dim in colliding if values.shape[dim] > 1] if combine else []
    rows = in_memory_order((variable for variable in loop_variables if variable not in in_order), address)
    if combine:
        dtype = target.dtype.computed_as
        value = Apply(combine.function, dtype, cast(Load(storage, address, mask), dtype), cast(value, dtype))
    if in_order:
        (owner,) = variables([loop_tuning.owners(volume(rows), volume(in_order), graph.capabilities)])
        key = sum((entry for entry in index if entry.computed_terms), Affine())
        last_owner = Position(Affine(constant=owner.extent - 1))
        mask = both(mask, Apply(_owns, bool_, Position(key), last_owner, Position(Affine.of(owner))))
        rows = (owner, *rows)
    store = Store(storage, address, cast(value, target.dtype), mask)
    graph.add(Loop(store=store, rows=rows, columns=tuple(in_order), overwrites=True))

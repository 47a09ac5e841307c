"""Compiles a graph that Dynamo captured, and guards what AOTAutograd assumes of the memory around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anygpu.backend import aliasing
from anygpu.backend.compiling import instance_norms, nodes
from anygpu.backend.compiling.partition import MAY_CHANGE, VISIBLE_OUTPUTS, partition
from anygpu.backend.compiling.script import CompiledGraph
from anygpu.backend.device import snapshots
from anygpu.backend.device.storage import OFFSET_BITS
from anygpu.backend.library import aten, is_ours
from anygpu.backend.operators import table
from anygpu.backend.overlap import is_dense, may_overlap_itself, strides_may_overlap
from anygpu.backend.patches.registry import IMPORT, wrap
from anygpu.backend.private import compilation

#: Takes its arguments as one list, which it may empty.
Boxed = Callable[[list[Any]], Any]


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _saving_snapshots(run: Boxed, forward: fx.Graph, visible_outputs: int) -> Boxed:
    """Where a saved tensor lies in memory that the program may update, a snapshot of it is saved instead."""
    inputs = {node: position for position, node in enumerate(forward.find_nodes(op="placeholder"))}
    saved = enumerate(nodes.results(forward)[visible_outputs:], visible_outputs)
    owners = {position: nodes.owner(node) for position, node in saved if nodes.is_strided(node)}
    sources = {position: inputs.get(owner) for position, owner in owners.items() if MAY_CHANGE in owner.meta}
    if not sources:
        return run
    changing_inputs = set(sources.values()) - {None}

    def run_and_protect(arguments: list[Any]) -> Any:
        # The graph itself may update an input.
        before = {source: snapshots.take(arguments[source]) for source in changing_inputs if source is not None}
        results = run(arguments)
        for position, source in sources.items():
            frozen = snapshots.take(results[position]) if source is None else before[source]
            results[position] = frozen(results[position])
        return results

    return run_and_protect


def _compile_graph(module: fx.GraphModule) -> Boxed:
    visible_outputs = module.meta.get(VISIBLE_OUTPUTS)
    run = CompiledGraph(module, visible_outputs)
    return run if visible_outputs is None else _saving_snapshots(run, module.graph, visible_outputs)


class _Clashes:
    """Tells whether an argument that a graph updates shares memory with another."""

    def __init__(self, examples: Sequence[Any], updated: set[int]) -> None:
        self._positions = [position for position, example in enumerate(examples) if _is_plain(example)]
        self._updated = {at for at, position in enumerate(self._positions) if position in updated}
        tensors = [examples[position] for position in self._positions]
        # Tensors are apart if their addresses differ above these bits. The host's are mostly single numbers.
        host_bits = 4 if all(is_ours(tensor) or tensor.ndim == 0 for tensor in tensors) else 64
        self._bits = [(at, OFFSET_BITS if is_ours(examples[at]) else host_bits) for at in self._positions]

    def __call__(self, arguments: Sequence[Any]) -> bool:
        if len({(arguments[at].data_ptr() >> bits) for at, bits in self._bits}) == len(self._bits):
            return False
        return any(aliasing.overlapping(tuple(arguments[at] for at in self._positions), self._updated))


def _is_mistaken(traced: compilation.Traced) -> bool:
    """Whether the graph does one of the things that tracing gets wrong."""
    # A view that it makes anew can get the dtype of its base. It knows only the views between complex and real.
    dtypes = ({each.meta["val"].dtype.to_real() for each in (view, nodes.owner(view))} for view in traced.views)
    if any(len(each) > 1 for each in dtypes):
        return True
    # That is how it writes through the windows of `unfold`, and it zeroes whatever lies between them.
    if traced.forward.find_nodes(op="call_function", target=aten.unfold_backward.default):
        return True
    # Written back through a view that overlaps itself, the old value of an element can replace the new one.
    for node in traced.forward.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        geometry: Any = fx.map_arg(node.args[2:4], lambda each: each.meta["val"])
        if strides_may_overlap(*geometry):
            return True
    # The parts that `split` and its like make of an updated input would lie in the new value, and not in the input.
    updates = {nodes.owner(node) for node in traced.updates}
    return any(nodes.owner(node) in updates for node in traced.plain_outputs if nodes.is_strided(node))


def backend(module: fx.GraphModule, examples: Sequence[Any], **settings_for_inductor: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="anygpu")` calls.

    A call whose updated arguments overlap others runs eagerly: in a traced graph, no other would see the update.
    """
    everything = set(range(len(examples)))
    instance_norms.replace_in(module)
    try:
        traced = compilation.through_autograd(module, examples, partition, _compile_graph, table.decomposition)
    except Exception as error:
        # AOTAutograd refuses several kinds of overlap. Subclasses of these errors are signals for Dynamo.
        if type(error) in (AssertionError, RuntimeError) and _Clashes(examples, everything)(examples):
            return compilation.without_compiling(module)
        raise
    if _is_mistaken(traced):
        return compilation.without_compiling(module)
    compiled, is_updated = traced.run, traced.is_updated
    if not any(is_updated):
        return compiled
    # It counts otherwise where it has merged arguments, or taken subclasses apart.
    updated = {at for at in everything if is_updated[at]} if len(is_updated) == len(examples) else everything
    clashes = _Clashes(examples, updated)
    eager = compilation.without_compiling(module)
    targets = [examples[at] for at in updated if _is_plain(examples[at])]
    # A view of an updated input can be made anew with the strides that it had in the new value, which is dense.
    has_gaps = traced.views and not all(map(is_dense, targets))
    if has_gaps or clashes(examples) or any(map(may_overlap_itself, targets)):
        return eager
    return lambda *arguments: eager(*arguments) if clashes(arguments) else compiled(*arguments)


@wrap("torch._TorchCompileInductorWrapper", "__call__", IMPORT, after="torch._dynamo")
def _by_default(
    inductor: Callable[..., Any], wrapper: Any, module: fx.GraphModule, examples: Any, **options: Any
) -> Any:
    """Sends a graph that touches the device to our compiler, since Inductor knows nothing of the device."""
    if any(is_ours(node.meta.get("example_value")) for node in module.graph.nodes):
        return backend(module, examples)
    return inductor(wrapper, module, examples, **options)

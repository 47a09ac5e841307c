"""A call's score and mask functions as graphs of ATen operators, and from those as expressions of a pair.

The graphs go through the usual lowerings, on tensors without dimensions. So a function may use any operator that needs
no memory for what depends on the pair.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from anygpu.backend.library import aten
from anygpu.backend.operators.table import dtype_of, require, torch_dtype
from anygpu.backend.private import dispatcher, flex
from anygpu.backend.private.dispatcher import Operator, tree_map_only
from anygpu.backend.tracing import Tracer
from anygpu.compiler.expressions import Expr, Position, both, cast
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Index
from anygpu.compiler.steps import Step
from anygpu.families.attention.functions import Code, Function, Pair, safe_entry
from anygpu.lang.arguments import Leaves
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import bool_, float32, int32, int64

#: What the attention kernels take in arguments of their own, at most.
_OWN_BYTES = 640
_META = torch.device("meta")
_log = logging.getLogger("anygpu")


class Program(NamedTuple):
    """Each graph takes a score, its gradient, a pair's index, and then the captured tensors and integers."""

    #: None for the identity.
    score: fx.GraphModule | None
    #: Gives the new score and the old one's gradient. None if that is the new one's.
    with_slope: fx.GraphModule | None
    #: None if it hides nothing.
    mask: fx.GraphModule | None


#: Those before the captured ones.
LEADING_ARGUMENTS = 6
#: Operators name them by their place here.
PROGRAMS: list[Program] = []
_numbers: weakref.WeakKeyDictionary[Any, dict[Hashable, int | None]] = weakref.WeakKeyDictionary()


def is_lookup(target: Any, args: Any) -> bool:
    """Whether a graph's call picks one entry in each of a tensor's first dimensions."""
    return target is aten.index.Tensor and all(index is not None and index.ndim == 0 for index in args[1])


class _Lowering(fx.Interpreter):
    """Runs a graph on the tracer's meta tensors."""

    def __init__(self, module: fx.GraphModule, tracer: Tracer, index: Index) -> None:
        super().__init__(module)
        self.extra_traceback, self._tracer = False, tracer
        self.entries = {cast(Position(entry), int32): entry for entry in index}
        self.is_valid: Expr | None = None

    def tensor(self, element: Callable[[Index], Expr], dtype: torch.dtype, shape: Sequence[int] = ()) -> torch.Tensor:
        with dispatcher.plain_dispatch():
            tensor = torch.empty(shape, dtype=dtype, device=_META)
        self._tracer.bind(tensor, Node(self._tracer.graph, shape, dtype_of(dtype), element))
        return tensor

    def scalar(self, expr: Expr) -> torch.Tensor:
        return self.tensor(lambda index: expr, torch_dtype(expr.dtype))

    def expression(self, tensor: torch.Tensor) -> Expr:
        node = self._tracer.read(tensor)
        require(node.size == 1)
        return node.at((Affine(),) * node.rank)

    def _entry(self, index: torch.Tensor, size: int) -> Affine:
        expr = self.expression(index)
        require(expr.dtype in (int32, int64) and size > 0)
        if expr in self.entries and self.entries[expr].stays_below(size):
            return self.entries[expr]
        entry, is_valid = safe_entry(expr, size)
        self.is_valid = both(self.is_valid, is_valid)
        return entry

    def _index(self, table: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stays lazy where it leaves dimensions, as in `table[batch][query]`."""
        source = self._tracer.read(table)
        entries = [self._entry(index, size) for index, size in zip(indices, source.shape, strict=False)]
        return self.tensor(lambda rest: source.at((*entries, *rest)), table.dtype, source.shape[len(entries) :])

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(target, Operator) or target is aten.sym_size.int:
            return target(*args, **kwargs)
        require(torch.Tag.nondeterministic_seeded not in target.tags, "it draws random numbers")
        if is_lookup(target, args):
            return self._index(*args)
        if target is aten.lift_fresh_copy.default:
            return self.scalar(self.expression(args[0]))
        args, kwargs = tree_map_only(torch.device, lambda _: _META, (args, kwargs))
        result = self._tracer.call(target, *args, **kwargs)
        if isinstance(result, torch.Tensor) and result.ndim == 0 and not result.is_complex():
            # A node without sources weighs nothing, so that no long chain is sent to memory.
            return self.scalar(self.expression(result))
        return result


def lowered(module: fx.GraphModule, tracer: Tracer, pair: Pair, index: Index, captured: Sequence[Any]) -> Function:
    """`index` is what the function takes for the pair's."""
    lowering, steps = _Lowering(module, tracer, index), len(tracer.graph.steps)
    given = lowering.scalar(pair.score), tracer.constant(1.0, torch.float32), *map(lowering.scalar, lowering.entries)
    results = [lowering.expression(result) for result in lowering.run(*given, *captured)]
    stored = (step for step in tracer.graph.steps[steps:] if isinstance(step, Step))
    require(not any(map(pair.is_used_by, stored)), "it needs memory for each pair")
    value, *slope = (each if each.dtype is bool_ else cast(each, float32) for each in results)
    return Function(value, slope[0] if slope else None, lowering.is_valid)


def _check_fusing(program: Program, examples: Sequence[flex.Example | int], capabilities: Capabilities) -> None:
    tracer, pair = Tracer(Graph(capabilities)), Pair((2, 2, 2, 2))

    def stand_in(example: flex.Example | int) -> Any:
        if isinstance(example, int):
            return example
        if example.device.type == "cpu":
            require(not example.shape, "it captures a tensor on the CPU")
            return tracer.constant(1, example.dtype)
        tensor = torch.empty(example.shape, dtype=example.dtype, device=_META)
        tracer.bind(tensor, tracer.graph.empty(example.shape, dtype_of(example.dtype)))
        return tensor

    with dispatcher.plain_dispatch():
        captured, modules = (
            [*map(stand_in, examples)],
            filter(None, (program.with_slope or program.score, program.mask)),
        )
        codes = tuple(Code.of(lowered(m, tracer, pair, pair.index, captured), pair, by_key=False) for m in modules)
    require(Leaves.of(codes).argument_bytes + _OWN_BYTES <= capabilities.argument_bytes, "it has too many arguments")


def _results(module: fx.GraphModule) -> list[Any]:
    return dispatcher.tree_leaves(module.graph.output_node().args)


def _program(arguments: flex.Arguments, order: Sequence[int], examples: Sequence[flex.Example | int]) -> Program:
    count = len(arguments.score_captured)

    def as_captured(given: Sequence[Any]) -> list[Any]:
        return [given[order.index(place)] for place in range(len(order))]

    def score(old: torch.Tensor, upstream: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        return [arguments.score_function(old, *rest[:4], *as_captured(rest[4:])[:count]).to(torch.float32)]

    def with_slope(old: torch.Tensor, upstream: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        (new,) = score(old := old.detach().requires_grad_(), upstream, *rest)
        return [new, *(torch.autograd.grad(new, old, upstream) if new.requires_grad else [upstream * 0])]

    def mask(old: torch.Tensor, upstream: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
        return [arguments.mask_function(*rest[:4], *as_captured(rest[4:])[count:]).to(torch.bool)]

    scalars = [flex.Example((), dtype, arguments.query.device) for dtype in [torch.float32] * 2 + [torch.int32] * 4]
    graphs = [flex.traced(function, [*scalars, *examples]) for function in (score, with_slope, mask)]
    is_trivial = (
        _results(graphs[0])[0] is next(iter(graphs[0].graph.nodes)),
        _results(graphs[1])[1].op == "placeholder",
        _results(graphs[2])[0].target is aten.new_ones.default,
    )
    return Program(*(None if skipped else graph for graph, skipped in zip(graphs, is_trivial, strict=True)))


def _added(arguments: flex.Arguments, order: Sequence[int], examples: Any, capabilities: Capabilities) -> int | None:
    try:
        program = _program(arguments, order, examples)
        _check_fusing(program, examples, capabilities)
    except Exception as obstacle:
        # Either a function is wrong, and PyTorch's own path will say how, or it is beyond tracing or fusing.
        _log.warning("anygpu cannot fuse the functions of this flex_attention, and stores its scores: %s", obstacle)
        return None
    PROGRAMS.append(program)
    return len(PROGRAMS) - 1


def find(arguments: flex.Arguments, capabilities: Capabilities) -> tuple[int | None, list[Any]]:
    """The number of the call's program, if it can be fused, and what that captures: the tensors first."""
    captured = [*arguments.score_captured, *arguments.mask_captured]
    order = sorted(range(len(captured)), key=lambda place: not isinstance(captured[place], torch.Tensor))
    captured = [captured[place] for place in order]
    known = _numbers.setdefault(arguments.score_function, {})
    kinds = ((each.dtype, each.ndim, each.device) if isinstance(each, torch.Tensor) else int for each in captured)
    if (key := (arguments.mask_function, arguments.query.device, *kinds)) not in known:
        examples = [*map(flex.example_of, captured)]
        known[key] = flex.apart(functools.partial(_added, arguments, order, examples, capabilities))
    return known[key], captured

"""Puts attention into a loop graph: its kernels, and the steps that bring their operands into shape.

Tensors have batches, heads, positions and a head size, and none is empty. Capabilities come from `record.proven_for`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anygpu.compiler import combines
from anygpu.compiler.expressions import Apply, Expr, Position, cast, masked, within
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index
from anygpu.compiler.instructions import index_type
from anygpu.compiler.steps import Handwritten
from anygpu.families.attention import masks, passes, settings, space
from anygpu.families.attention.block import AttentionSchedule
from anygpu.families.attention.functions import Code, Functions, mask_with_blocks
from anygpu.families.attention.operands import SIZE_MULTIPLE, SUMMARY_SIZE, Heads
from anygpu.families.attention.problem import DROPOUT_BITS, Dropout, Grid, Problem, Report, Share
from anygpu.families.launching import flattened
from anygpu.families.matmul import three_pieces
from anygpu.lang.arguments import FAULT, Buffer, Divisor, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, bool_, float32, int32, int64
from anygpu.lang.formulas import gcd
from anygpu.lang.kernel import KernelCall
from anygpu.lang.streams.staged import VECTOR_BYTES
from anygpu.lang.values import Value, call, decode_half, where
from anygpu.runtime.errors import fault_code
from anygpu.runtime.findings import BLOCK_MAPS

#: Operands that are split stay below this. A term of a gradient has three of them as factors, and must not overflow
#: though it is `three_pieces.LIFT` times too large.
_LARGEST_SPLIT = 2.0**24
_BAD_INDEX = "a score or mask function of attention indexed a tensor out of range"


#: Replaces some of the default schedules of a problem.
Tune = Callable[[settings.Schedules, settings.Sizes, DType, Capabilities], settings.Schedules]


class Options(NamedTuple):
    mask: Node | None
    #: One int64, if there is dropout.
    seed: Node | None
    dropout: float
    is_causal: bool
    #: Above zero, unless a function changes the scores.
    scale: float
    #: In place of a mask, causality and dropout.
    functions: Functions | None = None

    @property
    def to_exponent(self) -> float:
        """From a peak of the softmax to an exponent of two."""
        is_scaled = (self.mask and self.mask.dtype is not bool_) or (self.functions and self.functions.score)
        return math.log2(math.e) * (1 if is_scaled else self.scale)


def _rounded_up(size: int) -> int:
    return -(-size // SIZE_MULTIPLE) * SIZE_MULTIPLE


def _padded_shape(node: Node) -> tuple[int, ...]:
    return (*node.shape[:3], _rounded_up(node.shape[3]))


def _has_vector_rows(node: Node) -> bool:
    place = node.graph.realize(node)
    steps = (stride for stride, extent in zip(place.strides[:3], node.shape, strict=False) if extent > 1)
    alignment = gcd(place.storage.alignment, node.dtype.size * gcd(place.offset, *steps))
    return place.strides[3] == 1 and alignment % VECTOR_BYTES == 0


def _padded(node: Node) -> Node:
    def element(index: Index) -> Expr:
        mask = within(index[3], node.shape[3])
        return cast(masked(cast(node.at(index, mask), float32), mask, 0), node.dtype)

    return Node(node.graph, _padded_shape(node), node.dtype, element, [node])


def _as_rows(node: Node) -> Node:
    """The node as the kernels read it: a padded copy, unless it lies so already."""
    return node if node.shape == _padded_shape(node) and _has_vector_rows(node) else _padded(node)


def _room_for(result: Node) -> Node:
    fits = result.shape == _padded_shape(result) and _has_vector_rows(result)
    return result if fits else result.graph.empty(_padded_shape(result), result.dtype)


def _trimmed(room: Node, result: Node) -> Node:
    return result if room is result else room.graph.reindex(room, result.shape, lambda index: index)


def _piece(x: Value, number: Value) -> Value:
    first, second, third = (decode_half(bits, bfloat16) for bits in three_pieces.of_operand(x))
    return where(number.equals(0), first, where(number.equals(1), second, third))


def _in_pieces(node: Node) -> Node:
    """Each row as its three bfloat16 pieces, one after another."""
    whole = _padded(node)
    *outer, size = whole.shape

    def element(index: Index) -> Expr:
        number = cast(Position(index[3]), int32)
        return cast(Apply(_piece, float32, whole.at((*index[:3], index[4])), number), bfloat16)

    place = node.graph.realize(Node(node.graph, (*outer, 3, size), bfloat16, element, [whole]))
    return node.graph.placed(place.storage, (*outer, 3 * size), (*place.strides[:3], 1))


def _defies_splitting(x: Value) -> Value:
    return three_pieces.underflows(x) | ~(call("fabs", x) < _LARGEST_SPLIT)


def _extreme_heads(nodes: Sequence[Node], key_heads: int) -> Node:
    """For each batch and key head, whether any of its numbers cannot be split."""
    graph = nodes[0].graph

    def of(node: Node) -> Node:
        batch, heads, *rest = node.shape
        group = heads // key_heads

        def ungrouped(index: Index) -> list[Affine]:
            return [index[0], index[1] * group + index[2], *index[3:]]

        grouped = graph.reindex(node, (batch, key_heads, group, *rest), ungrouped)
        return graph.reduce(combines.MAXIMUM, graph.map(_defies_splitting, bool_, grouped), (2, 3, 4), keepdim=False)

    return functools.reduce(functools.partial(graph.map, combines.larger, bool_), [of(node) for node in nodes])


def _heads(node: Node) -> Heads:
    place = node.graph.realize(node)
    # A block's rows run past the end before they are tested.
    dtype = index_type(place.storage.length + settings.LARGEST_HEAD * 2 * place.strides[2])
    origin, *strides = (Parameter(number, dtype, "stride") for number in (place.offset, *place.strides[:3]))
    buffer = Buffer(place.storage, node.dtype, "heads")
    return Heads(buffer, origin, strides[0], strides[1], strides[2], Parameter(node.shape[2]), node.shape[3])


def _dropout(seed: Node, probability: float) -> Dropout:
    place = seed.graph.realize(seed)
    threshold = Parameter(round(probability * 2**DROPOUT_BITS), float32.bits, "threshold")
    gain = Parameter(1 / (1 - probability) if probability < 1 else 0, float32, "gain")
    return Dropout(Buffer(place.storage, seed.dtype, "seed"), Parameter(place.offset), threshold, gain)


def sizes_of(query: Node, value: Node, options: Options) -> settings.Sizes:
    (batch, heads, queries, key_size), (_, key_heads, keys, value_size) = map(_padded_shape, (query, value))
    score = options.functions and options.functions.score
    is_crowded = bool(options.seed or (score and score.slope))
    return settings.Sizes(batch, heads, key_heads, queries, keys, key_size, value_size, is_crowded)


class _Attention:
    def __init__(self, query: Node, value: Node, options: Options, capabilities: Capabilities, tune: Tune) -> None:
        self._graph, self._options, self._dtype = query.graph, options, query.dtype
        self._sizes, self._capabilities = sizes_of(query, value, options), capabilities
        self._tuned = lambda schedules: tune(schedules, self._sizes, self._dtype, capabilities)
        self._lookahead = 0 if options.is_causal else self._sizes.keys

    def _problem(self, share: Share | None) -> Problem:
        sizes, options = self._sizes, self._options
        return Problem(
            queries=Parameter(sizes.queries, name="queries"),
            keys=Parameter(sizes.keys, name="keys"),
            key_heads=Parameter(sizes.key_heads, name="key_heads"),
            group=Divisor.of(sizes.heads // sizes.key_heads),
            lookahead=Parameter(self._lookahead, name="lookahead"),
            scale=Parameter(options.scale, float32, "scale"),
            to_exponent=Parameter(options.to_exponent, float32, "to_exponent"),
            mask=masks.Mask.of(options.mask) if options.mask else None,
            dropout=_dropout(options.seed, options.dropout) if options.seed else None,
            share=share,
        )

    def routes(self, *operands: Node) -> Iterator[tuple[settings.Schedules, Problem, list[Heads]]]:
        """Usually one. For float32 on matrix units, a second takes the heads that the first cannot."""
        graph, sizes = self._graph, self._sizes
        plain = settings.plain(sizes, graph.capabilities)
        fast = settings.on_matrix_units(sizes, self._dtype, self._capabilities)
        rows = [_heads(_as_rows(node)) for node in operands]
        if fast is None or getattr(fast.forward, "pieces", 1) == 1:
            yield self._tuned(fast or plain), self._problem(None), rows
            return
        pieces = [_heads(_in_pieces(node)) for node in operands]
        flags = Buffer(graph.realize(_extreme_heads(operands, sizes.key_heads)).storage, bool_, "is_extreme")
        yield self._tuned(fast), self._problem(Share(flags, wanted=False)), pieces
        yield plain, self._problem(Share(flags, wanted=True)), rows

    def _visits(self, schedule: AttentionSchedule, *, by_key: bool) -> masks.Visits | None:
        mask, blocks = self._options.mask, self._options.functions and self._options.functions.blocks
        if blocks and BLOCK_MAPS not in self._graph.capabilities.turned_off:
            states = masks.listed_map(blocks)
        elif mask and settings.maps_masks(self._sizes, self._graph.capabilities):
            states = masks.block_map(mask)
        else:
            return None
        sides = self._sides(schedule, by_key=by_key)
        return masks.visits(masks.visit_lists(states, *sides, self._lookahead, by_key=by_key))

    def _sides(self, schedule: AttentionSchedule, *, by_key: bool) -> tuple[masks.Side, masks.Side]:
        """The one that a pass owns, and the other."""
        blocks, order = self._options.functions and self._options.functions.blocks, -1 if by_key else 1
        own, other = (self._sizes.queries, self._sizes.keys)[::order]
        own_cell, other_cell = blocks.size[::order] if blocks else (None, None)
        return masks.Side(own, schedule.rows, own_cell), masks.Side(other, schedule.step, other_cell)

    def _for_pass(self, problem: Problem, schedule: AttentionSchedule, kernel: Callable[..., None]) -> Problem:
        by_key, functions = kernel in (passes.key_gradients, passes.all_gradients), self._options.functions
        problem = problem._replace(visits=self._visits(schedule, by_key=by_key))
        if functions is None:
            return problem
        mask, sides = functions.mask, self._sides(schedule, by_key=by_key)
        straddles = any(cell and cell < length and cell % part for length, part, cell in sides)
        if functions.blocks and (straddles or not problem.visits):
            mask = mask_with_blocks(functions)
        # The forward pass alone reports bad indices, and alone needs no slope.
        unused: dict[str, Any] = {"slope" if kernel is passes.attend else "is_valid": None}
        codes = [f and Code.of(f._replace(**unused), functions.pair, by_key=by_key) for f in (mask, functions.score)]
        if any(code and code.is_checked for code in codes):
            problem = problem._replace(report=Report(Buffer(FAULT, int64, "fault"), Parameter(fault_code(_BAD_INDEX))))
        return problem._replace(mask_function=codes[0], score_function=codes[1])

    def add(
        self,
        kernel: Callable[..., None],
        schedule: AttentionSchedule,
        inputs: Sequence[Any],
        results: Sequence[Node | None],
        turns: int | None = None,
        *,
        also_writes: Sequence[Node] = (),
    ) -> None:
        """For each head of the first result, `turns` workgroups: by default one for each block of its rows.

        The `inputs` begin with the problem.
        """
        graph, sizes, written = self._graph, self._sizes, [result for result in results if result]
        batch, heads, rows, _ = written[0].shape
        turns = turns or -(-rows // schedule.rows)
        head_bytes = sizes.keys * (sizes.key_size + sizes.value_size) * self._dtype.size
        band = settings.band(batch * heads, head_bytes, graph.capabilities)
        grid = Grid(*map(Divisor.of, (heads, turns, band)))
        problem = self._for_pass(inputs[0], schedule, kernel)
        arguments = schedule, grid, problem, *inputs[1:], *(result and _heads(result) for result in results)
        launch = KernelCall(kernel, arguments, batch * heads * turns, schedule.group_size)
        storages = tuple(graph.realize(result).storage for result in (*written, *also_writes))
        # Counts every score, masked or not, and one product over the keys' size and one over the values'.
        operations = 2 * batch * sizes.heads * sizes.queries * sizes.keys * (sizes.key_size + sizes.value_size)
        graph.add(Handwritten(launch, storages, operations))

    def add_single_pass(self, schedule: AttentionSchedule, inputs: Sequence[Any], of_key: Node, of_value: Node) -> Node:
        """Returns the queries' gradient, with padding."""
        graph, sizes = self._graph, self._sizes
        turns = settings.sharers(sizes, schedule, graph.capabilities)
        head_shape = sizes.heads, _rounded_up(sizes.queries), sizes.key_size
        sums = graph.copy(graph.constant(0, float32, (sizes.batch * turns, *head_shape)))
        self.add(passes.all_gradients, schedule, inputs, (of_key, of_value, sums), turns)
        if turns > 1:
            by_turn = graph.reindex(sums, (sizes.batch, turns, *head_shape), lambda i: (i[0] * turns + i[1], *i[2:]))
            sums = graph.reduce(combines.SUM, by_turn, [1], keepdim=False)
        return graph.map(combines.multiply, float32, sums, graph.constant(self._options.scale, float32))


def _summary_entry(place: Value, peak: Value, log_total: Value, delta: Value) -> Value:
    return where(place.equals(0), peak, where(place.equals(1), log_total, delta))


def _summaries(upstream: Node, output: Node, softmax: Node, of_totals: Node | None) -> Node:
    graph = upstream.graph
    products = graph.map(combines.multiply, float32, graph.cast(upstream, float32), graph.cast(output, float32))
    delta = graph.reduce(combines.SUM, products, [3], keepdim=False)
    if of_totals:
        delta = graph.map(Value.__sub__, float32, delta, of_totals)

    def element(index: Index) -> Expr:
        of_softmax = (softmax.at((*index[:3], Affine(constant=column))) for column in range(2))
        return Apply(_summary_entry, float32, cast(Position(index[3]), int32), *of_softmax, delta.at(index[:3]))

    return Node(graph, (*delta.shape, SUMMARY_SIZE), float32, element, [softmax, delta])


def attend(
    query: Node,
    key: Node,
    value: Node,
    options: Options,
    like: Node,
    capabilities: Capabilities,
    tune: Tune = space.tuned,
) -> tuple[Node, Node]:
    """The output, in the empty node `like` if that suits the kernel, and the two numbers of each row's softmax."""
    attention = _Attention(query, value, options, capabilities, tune)
    output, softmax = _room_for(like), query.graph.empty((*query.shape[:3], 2), float32)
    for schedules, problem, operands in attention.routes(query, key, value):
        attention.add(passes.attend, schedules.forward, (problem, passes.Inputs(*operands)), (output, softmax))
    return _trimmed(output, like), softmax


def gradients(
    upstream: Node,
    inputs: Sequence[Node],
    output: Node,
    softmax: Node,
    options: Options,
    like: Sequence[Node],
    capabilities: Capabilities,
    tune: Tune = space.tuned,
    of_totals: Node | None = None,
) -> list[Node]:
    """Of the query, key and value in `inputs`, in the empty nodes `like` if those suit the kernels.

    `of_totals` is the gradient of each row's log-sum-exp.
    """
    query, key, value = inputs
    attention = _Attention(query, value, options, capabilities, tune)
    routes = list(attention.routes(query, key, value, upstream))
    first = routes[0][0].by_query
    # Where the pass for the queries finds the summaries, it spares a launch that reads the upstream gradient once more.
    finds_summaries = first and first.overlaps and not of_totals
    saved = passes.Saved(_heads(_as_rows(output)), _heads(flattened(softmax))) if finds_summaries else None
    summaries = (
        query.graph.empty((*query.shape[:3], SUMMARY_SIZE), float32)
        if saved
        else _summaries(upstream, output, softmax, of_totals)
    )
    of_query, of_key, of_value = (_room_for(result) for result in like)
    for schedules, problem, (*operands, gradient) in routes:
        given = problem, passes.Inputs(*operands), passes.Upstream(gradient, _heads(summaries))
        if schedules.by_query is None:
            of_query = attention.add_single_pass(schedules.by_key, given, of_key, of_value)
            continue
        found = [summaries] if saved else []
        attention.add(passes.query_gradient, schedules.by_query, (*given, saved), [of_query], also_writes=found)
        for results in [(of_key, of_value)] if schedules.joint else [(of_key, None), (None, of_value)]:
            attention.add(passes.key_gradients, schedules.by_key, given, results)
    return [_trimmed(room, result) for room, result in zip((of_query, of_key, of_value), like, strict=True)]

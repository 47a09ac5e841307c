"""Attention and its gradients, a chunk of scores at a time.

With P = softmax(scale · Q Kᵀ + mask) and O = P V, and δ the sum of dO ∘ O along each row:

    dV = Pᵀ dO        dS = P ∘ (dO Vᵀ - δ)        dQ = scale · dS K        dK = scale · dSᵀ Q

Where a function changes the scores, dS also takes its slope as a factor.

No two workgroups add to the same result. So GPUs make one pass that sums over the keys and another over the queries,
while a CPU's few cores each take whole heads in one pass. P is rebuilt from a summary of its row: the peak, the
logarithm of the total, and δ. The first two are kept apart, since a huge peak would swallow the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from anygpu.families.attention.block import (
    AddingBlock,
    AttentionSchedule,
    Cell,
    OpaqueSheet,
    OverlappingBlock,
    RowBlock,
    Sheet,
    Total,
    Visit,
)
from anygpu.families.attention.operands import Heads
from anygpu.families.attention.problem import Chain, Grid, Pairs, Problem
from anygpu.lang.control import Variable, loop
from anygpu.lang.dtypes import float32
from anygpu.lang.streams.rows import Matrix
from anygpu.lang.values import Value, as_value, call, literal, minimum, multiply_add, where

#: Peaks start here and not at minus infinity, so that a fully masked row gets weights of zero and not NaN.
LOWEST = -(2 - 2.0**-23) * 2.0**127


class Inputs(NamedTuple):
    query: Heads
    key: Heads
    value: Heads


class Upstream(NamedTuple):
    """The output's gradient, and each query's summary in a vector of four."""

    gradient: Heads
    summaries: Heads


class Saved(NamedTuple):
    """The forward pass's results."""

    output: Heads
    softmax: Heads


class _Queries:
    """A workgroup's block of queries."""

    def __init__(self, schedule: AttentionSchedule, grid: Grid, problem: Problem) -> None:
        batch, head, turn = grid.place()
        self.head, self.key_head = (batch, head), (batch, problem.group.divide(head)[0])
        # A workgroup with nothing to do takes the block past the end.
        number = grid.blocks.value - where(problem.is_mine(*self.key_head), turn + 1, 0)
        self.block = schedule.block(number * schedule.rows)
        self.pairs = Pairs(problem, schedule, self.block, number * schedule.rows, self.head, by_key=False)
        self._overlaps = schedule.overlaps

    def total(self, size: int) -> Total:
        return cast(OverlappingBlock, self.block).late_total(size) if self._overlaps else Total(self.block, size)

    def chunks(self, inputs: Inputs) -> Iterator[tuple[Visit, Sequence[Any]]]:
        """Of the keys and the values."""
        return self.block.stream(self.pairs.route(), inputs.key.of(*self.key_head), inputs.value.of(*self.key_head))


def _for_each_row(block: RowBlock, number: float, name: str) -> list[Variable]:
    return [Variable(literal(number, float32, row.width), name) for row in block.rows]


def _column(block: RowBlock, matrix: Matrix, column: int) -> list[Value]:
    return [matrix.pointer.gather(matrix.address(minimum(row, matrix.rows - 1), column)) for row in block.rows]


def _larger(first: Value, second: Value) -> Value:
    """Passes over NaN, which reaches the result through its weight."""
    return call("fmax", first, second)


def _scale_rows(sheet: Sheet, factors: list[Value]) -> None:
    if isinstance(sheet, OpaqueSheet):
        sheet.scale_rows(factors)
        return
    for cell in sheet.cells():
        sheet[cell] *= factors[cell.row]


def attend(
    schedule: AttentionSchedule, grid: Grid, problem: Problem, inputs: Inputs, output: Heads, softmax: Heads
) -> None:
    """`softmax` receives each query's peak and the logarithm of its total."""
    own = _Queries(schedule, grid, problem)
    block, pairs = own.block, own.pairs
    query, weighted = block.hold(inputs.query.of(*own.head)), own.total(output.size)
    peaks, totals = _for_each_row(block, LOWEST, "peak"), _for_each_row(block, 0, "total")
    for visit, (key, value) in own.chunks(inputs):
        scores = block.dots(query, key)
        weighted.catch_up(value)
        block.wait(scores)
        pairs.apply_masks(scores, visit)
        old_peaks = [peak.get() for peak in peaks]
        for cell in scores.cells():
            peaks[cell.row].set(_larger(peaks[cell.row].get(), scores[cell]))
        new_peaks = block.across([peak.get() for peak in peaks], _larger)
        decays = [block.exp2((old - new) * problem.to_exponent) for old, new in zip(old_peaks, new_peaks, strict=True)]
        for peak, new_peak, total, decay in zip(peaks, new_peaks, totals, decays, strict=True):
            peak.set(new_peak)
            total.set(total.get() * decay)
        added = _for_each_row(block, 0, "added")
        for cell in scores.cells():
            weight = block.exp2((scores[cell] - new_peaks[cell.row]) * problem.to_exponent)
            added[cell.row].set(added[cell.row].get() + weight)
            scores[cell] = where(pairs.is_kept(cell, visit.start), weight, 0)
        for total, more in zip(totals, added, strict=True):
            total.set(total.get() + more.get())
        block.wait(weighted.sums)
        _scale_rows(weighted.sums, decays)
        weighted.add(scores, value)
    sums = weighted.finished()
    whole = [where(total.equals(0), 1, total) for total in block.across([t.get() for t in totals], Value.__add__)]
    _scale_rows(sums, [pairs.gain / total for total in whole])
    block.write(output.of(*own.head), sums)
    block.write_columns(softmax.of(*own.head), [peak.get() for peak in peaks], [call("log2", t) for t in whole])


def _probability(block: RowBlock, problem: Problem, score: Value, peak: Value, log_total: Value) -> Value:
    return block.exp2(multiply_add(score - peak, problem.to_exponent, -log_total))


def _score_gradient(pairs: Pairs, probability: Value, is_kept: Value, weight_gradient: Value, delta: Value) -> Value:
    if pairs.has_slope:
        # `Chain` has done the rest, while the scores were as the function takes them.
        return probability * weight_gradient
    return probability * multiply_add(where(is_kept, weight_gradient, 0), pairs.gain, -delta)


def _summaries(own: _Queries, upstream: Upstream, saved: Saved | None) -> list[list[Value]]:
    """The block's peaks, logarithms and δ. If they come from what was `saved`, they are stored for the keys' pass."""
    block, summaries = own.block, upstream.summaries.of(*own.head)
    if saved is None:
        return [_column(block, summaries, column) for column in range(3)]
    peaks, log_totals = (_column(block, saved.softmax.of(*own.head), column) for column in range(2))
    deltas = cast(OverlappingBlock, block).row_dots(upstream.gradient.of(*own.head), saved.output.of(*own.head))
    block.write_columns(summaries, peaks, log_totals, deltas, deltas)
    return [peaks, log_totals, deltas]


def query_gradient(
    schedule: AttentionSchedule,
    grid: Grid,
    problem: Problem,
    inputs: Inputs,
    upstream: Upstream,
    saved: Saved | None,
    result: Heads,
) -> None:
    own = _Queries(schedule, grid, problem)
    block, pairs = own.block, own.pairs
    query, gradient = block.hold(inputs.query.of(*own.head)), block.hold(upstream.gradient.of(*own.head))
    chunks, weighted = own.chunks(inputs), own.total(result.size)
    peaks, log_totals, deltas = _summaries(own, upstream, saved)
    for visit, (key, value) in chunks:
        scores, changes = block.dots(query, key), block.dots(gradient, value)
        weighted.catch_up(key)
        block.wait(scores if schedule.overlaps and not pairs.has_slope else changes)
        with_deltas = ((cell, deltas[cell.row]) for cell in scores.cells())
        pairs.apply_masks(scores, visit, Chain(changes, with_deltas) if pairs.has_slope else None)
        for cell in scores.cells():
            scores[cell] = _probability(block, problem, scores[cell], peaks[cell.row], log_totals[cell.row])
        block.wait(changes)
        for cell in scores.cells():
            is_kept = pairs.is_kept(cell, visit.start)
            changes[cell] = _score_gradient(pairs, scores[cell], is_kept, changes[cell], deltas[cell.row])
        block.wait(weighted.sums)
        weighted.add(changes, key)
    sums = weighted.finished()
    _scale_rows(sums, [problem.scale] * len(block.rows))
    block.write(result.of(*own.head), sums)


def _with_summaries(block: RowBlock, scores: Sheet, summaries: Any) -> Iterator[tuple[Cell, Value]]:
    """Each cell, with the summary of its column's query."""
    for cell in scores.cells():
        if cell.row == 0:
            entries = block.row_of(summaries, cell.column)
        yield cell, entries


def _key_block(
    schedule: AttentionSchedule,
    problem: Problem,
    inputs: Inputs,
    upstream: Upstream,
    place: tuple[Value, Value, Value],
    of_key: Heads | None,
    of_value: Heads | None,
    of_query: Callable[[Value], Matrix] | None = None,
) -> None:
    """`place` is the batch, the key head and the first key. `of_query` gives each head's running sum of dS K."""
    batch, key_head, first_row = place
    block = schedule.block(first_row)
    add_to_queries = cast(AddingBlock, block).adder(inputs.key.of(batch, key_head)) if of_query else None
    key = block.hold(inputs.key.of(batch, key_head))
    value = block.hold(inputs.value.of(batch, key_head)) if of_key else None
    key_sums, value_sums = (block.zeros(result.size) if result else None for result in (of_key, of_value))
    for head in loop(key_head * problem.group.value, (key_head + 1) * problem.group.value, name="head"):
        pairs = Pairs(problem, schedule, block, first_row, (batch, head), by_key=True)
        matrices = (heads.of(batch, head) for heads in (inputs.query, *upstream))
        for visit, (query, gradient, summary) in block.stream(pairs.route(), *matrices):
            scores = block.dots(key, query)
            changes = block.dots(value, gradient) if key_sums else None
            # An overlapping schedule finds the weights during the second product, and their gradients during the third.
            overlaps = schedule.overlaps and not (problem.dropout or pairs.has_slope)
            early, late = (None, changes) if overlaps else (changes, None)
            block.wait(early or scores)
            with_deltas = ((cell, entries[2]) for cell, entries in _with_summaries(block, scores, summary))
            pairs.apply_masks(scores, visit, Chain(early, with_deltas) if early and pairs.has_slope else None)
            for cell, entries in _with_summaries(block, scores, summary):
                probability = _probability(block, problem, scores[cell], entries[0], entries[1])
                is_kept = pairs.is_kept(cell, visit.start)
                scores[cell] = where(is_kept, probability, 0)
                if early:
                    early[cell] = _score_gradient(pairs, probability, is_kept, early[cell], entries[2])
            if value_sums:
                block.add_product(value_sums, scores, gradient)
            if late:
                block.wait(late)
                for cell, entries in _with_summaries(block, scores, summary):
                    late[cell] = _score_gradient(pairs, scores[cell], as_value(True), late[cell], entries[2])
            if key_sums:
                block.add_product(key_sums, changes, query)
            if of_query and add_to_queries:
                add_to_queries(of_query(head), visit.start, changes)
    for result, sums, factor in ((of_key, key_sums, problem.scale), (of_value, value_sums, pairs.gain)):
        if result and sums:
            _scale_rows(sums, [factor] * len(block.rows))
            block.write(result.of(batch, key_head), sums)


def key_gradients(
    schedule: AttentionSchedule,
    grid: Grid,
    problem: Problem,
    inputs: Inputs,
    upstream: Upstream,
    of_key: Heads | None,
    of_value: Heads | None,
) -> None:
    """The gradients of the keys, of the values, or of both."""
    batch, key_head, turn = grid.place()
    first_row = where(problem.is_mine(batch, key_head), turn, grid.blocks.value) * schedule.rows
    _key_block(schedule, problem, inputs, upstream, (batch, key_head, first_row), of_key, of_value)


def all_gradients(
    schedule: AttentionSchedule,
    grid: Grid,
    problem: Problem,
    inputs: Inputs,
    upstream: Upstream,
    of_key: Heads,
    of_value: Heads,
    query_sums: Heads,
) -> None:
    """A head's workgroups take its blocks of keys in turn. Each adds dS K to a batch of `query_sums` of its own."""
    batch, key_head, turn = grid.place()
    of_query = functools.partial(query_sums.of, batch * grid.blocks.value + turn)
    for first_row in loop(turn * schedule.rows, problem.keys, grid.blocks.value * schedule.rows, name="first_key"):
        _key_block(schedule, problem, inputs, upstream, (batch, key_head, first_row), of_key, of_value, of_query)

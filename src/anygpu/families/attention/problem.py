"""Which pairs of queries and keys count: lengths, causality, masks and dropout. And what changes their scores."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from anygpu.families.attention.block import AttentionSchedule, Cell, Route, RowBlock, Sheet, Visit
from anygpu.families.attention.functions import KEY, QUERY, Code
from anygpu.families.attention.masks import Mask, Visits, is_triangle, needs_reading
from anygpu.families.elementwise import random
from anygpu.lang.arguments import Divisor, split_index
from anygpu.lang.control import Variable, group_id, otherwise, when
from anygpu.lang.dtypes import bool_, int32, int64, uint32, uint64
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, as_value, fold_lanes, literal, minimum, multiply_add, unify, where
from anygpu.lang.view import Span

#: One call of the generator serves two queries by two keys, with this many bits for each pair.
DROPOUT_BITS = 16


class Dropout(NamedTuple):
    seed: Pointer
    seed_index: Value
    #: A pair is dropped if its random bits are below this.
    threshold: Value
    #: What the others are multiplied by.
    gain: Value


class Share(NamedTuple):
    """Leaves part of the work to another kernel: this one takes the key heads whose flag equals `wanted`."""

    flags: Pointer
    wanted: bool


class Report(NamedTuple):
    """Of a function that followed an index out of range."""

    fault: Pointer
    code: Value


class Chain(NamedTuple):
    """A sheet of dO Vᵀ, which is to take on the slope of the scores' function. Its cells come with their δ."""

    changes: Sheet
    cells: Iterable[tuple[Cell, Value]]


class Problem(NamedTuple):
    queries: Value
    keys: Value
    key_heads: Value
    #: How many query heads share a key head.
    group: Divisor
    #: A query sees the keys up to this far past its own position: zero if causal.
    lookahead: Value
    scale: Value
    #: Turns a difference of scores into an exponent of two. It includes the scale, unless a mask or function did that.
    to_exponent: Value
    mask: Mask | None
    dropout: Dropout | None
    share: Share | None
    #: Where the mask has a map of blocks.
    visits: Visits | None = None
    mask_function: Code | None = None
    score_function: Code | None = None
    report: Report | None = None

    def is_mine(self, batch: Value, key_head: Value) -> Value:
        if self.share is None:
            return as_value(True)
        flag = self.share.flags[batch * self.key_heads + key_head]
        return flag if self.share.wanted else ~flag


class Grid(NamedTuple):
    """Workgroups take a band of heads at a time, which then shares the cache, and its longest blocks first."""

    heads: Divisor
    blocks: Divisor
    band: Divisor

    def place(self) -> tuple[Value, Value, Value]:
        """This workgroup's batch, head and turn within the head."""
        band, turn, within = split_index(group_id(), (self.blocks, self.band))
        return *self.heads.divide(band * self.band.value + within), turn


class Pairs:
    """One head's pairs, as seen from a block of queries or, if `by_key`, of keys."""

    def __init__(
        self,
        problem: Problem,
        schedule: AttentionSchedule,
        block: RowBlock,
        first_row: Value,
        head: tuple[Value, Value],
        by_key: bool,
    ) -> None:
        self._problem, self._schedule, self._rows = problem, schedule, block.rows
        self._first_row, self._head, self._by_key = first_row, head, by_key
        self.has_slope = bool(problem.score_function and problem.score_function.has_slope)
        if problem.dropout:
            self._seed = problem.dropout.seed[problem.dropout.seed_index].view(uint64)

    def route(self) -> Route:
        """The part of the other side that the block meets."""
        visits, schedule = self._problem.visits, self._schedule
        line = visits.line(*self._head, self._first_row // schedule.rows) if visits else None
        return Route(self._span(), schedule.step, line)

    def _span(self) -> Span:
        problem, first = self._problem, self._first_row
        if self._by_key:
            start = first - minimum(first, problem.lookahead)
            return Span(start, where(first < problem.keys, problem.queries, 0))
        stop = minimum(first + self._schedule.rows, problem.keys - problem.lookahead) + problem.lookahead
        return Span(as_value(0), where(first < problem.queries, stop, 0))

    def _pair(self, cell: Cell, start: Value) -> tuple[Value, Value]:
        own, other = self._rows[cell.row], start + cell.column
        return (other, own) if self._by_key else (own, other)

    def _entry(self, mask: Mask, cell: Cell, start: Value) -> Value:
        """Any number for a pair beyond the lengths."""
        problem, (query, key) = self._problem, self._pair(cell, start)
        query, key = minimum(query, problem.queries - 1), minimum(key, problem.keys - 1)
        if self._rows[cell.row].width > 1:
            return mask.at(*self._head, query, key)
        first = start + cell.first_column
        if self._by_key:
            return mask.beside((*self._head, first, key), 2, cell.offset, problem.queries - first > cell.offset)
        return mask.beside((*self._head, query, first), 3, cell.offset, problem.keys - first > cell.offset)

    def _add_mask(self, mask: Mask, scores: Sheet, visit: Visit) -> None:
        problem, is_boolean = self._problem, mask.pointer.dtype is bool_
        with when(needs_reading(visit.state)):
            for cell in scores.cells():
                added = self._entry(mask, cell, visit.start)
                scores[cell] = scores[cell] + added if is_boolean else multiply_add(scores[cell], problem.scale, added)
        if problem.visits and not is_boolean:
            with otherwise():
                for cell in scores.cells():
                    scores[cell] *= problem.scale

    def _through(
        self, function: Code, scores: Sheet, start: Value, chain: Chain | None = None
    ) -> Iterator[tuple[Cell, Value, Value]]:
        """Each cell, whether it is hidden already, and the function's value there."""
        problem, report = self._problem, self._problem.report if function.is_checked else None
        own, other = (KEY, QUERY) if self._by_key else (QUERY, KEY)
        last = {QUERY: problem.queries - 1, KEY: problem.keys - 1}
        rows = [function.along(self._head, own, minimum(row, last[own])) for row in self._rows]
        has_failed = Variable(literal(0, int32, self._rows[0].width), "has_failed") if report else None
        for cell, delta in chain.cells if chain else ((cell, None) for cell in scores.cells()):
            column, score = minimum(start + cell.column, last[other]), scores[cell]
            value, slope, is_valid = function.at(rows[cell.row], other, column, score * problem.scale)
            is_hidden = score.equals(-math.inf)
            if has_failed:
                has_failed.set(where(is_valid | is_hidden, has_failed.get(), 1))
            if chain and delta is not None:
                chain.changes[cell] = where(is_hidden, 0, (chain.changes[cell] - delta) * slope)
            yield cell, is_hidden, value
        if report and has_failed:
            with when(fold_lanes(has_failed.get(), operator.or_).differs(0)):
                report.fault[0] = report.code.to(int64)

    def apply_masks(self, scores: Sheet, visit: Visit, chain: Chain | None = None) -> None:
        """Hides pairs, and changes the scores of the others."""
        problem = self._problem
        if problem.mask:
            self._add_mask(problem.mask, scores, visit)
        if problem.mask_function:
            with when(needs_reading(visit.state)):
                for cell, _, is_seen in self._through(problem.mask_function, scores, visit.start):
                    scores[cell] = where(is_seen, scores[cell], -math.inf)
        self._hide_by_position(scores, visit)
        if problem.score_function:
            for cell, is_hidden, score in self._through(problem.score_function, scores, visit.start, chain):
                scores[cell] = where(is_hidden, -math.inf, score)

    def _hide_by_position(self, scores: Sheet, visit: Visit) -> None:
        problem, schedule, start = self._problem, self._schedule, visit.start
        lookahead = where(is_triangle(visit.state), 0, problem.lookahead) if problem.visits else problem.lookahead
        length = problem.queries if self._by_key else problem.keys
        if self._by_key:
            first_query, last_key = start, self._first_row + (schedule.rows - 1)
        else:
            first_query, last_key = self._first_row, start + (schedule.chunk - 1)
        with when((start + schedule.chunk > length) | (last_key - first_query > lookahead)):
            for cell in scores.cells():
                query, key = self._pair(cell, start)
                if self._by_key:
                    is_seen = (key - query <= lookahead) & (query < length)
                else:
                    # Against the cell's own column, each column would take a register throughout the stream.
                    last = minimum(query, length - 1 - lookahead) + lookahead
                    is_seen = last - start - cell.first_column >= cell.offset
                scores[cell] = where(is_seen, scores[cell], float("-inf"))

    def is_kept(self, cell: Cell, start: Value) -> Value:
        """Whether dropout spares the pair. That depends on its position alone, so every pass finds the same."""
        problem, (batch, head) = self._problem, self._head
        if problem.dropout is None:
            return as_value(True)
        # Chunks start at even rows. Saying so lets the compiler share the generator's work between neighbours.
        query, key = (index.view(uint32) for index in self._pair(cell, start & -2))
        head_number = (batch * problem.key_heads * problem.group.value + head).view(uint32)
        line = head_number * problem.queries.view(uint32) + (self._seed >> 32).to(uint32) + (query >> 1)
        low, high = unify(key >> 1, line)
        words = random.philox(low, high, self._seed.to(uint32))
        bits = where((query & 1).equals(0), *words) >> (key & 1) * DROPOUT_BITS
        return (bits & (1 << DROPOUT_BITS) - 1) >= problem.dropout.threshold

    @property
    def gain(self) -> Value:
        return self._problem.dropout.gain if self._problem.dropout else as_value(1.0)

"""Functions of a pair, which hide it or change its score. They come as the loop graph's expressions.

Their constants and tensors reach the kernel as arguments, so that other values compile nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from anygpu.compiler.evaluation import Point
from anygpu.compiler.expressions import Apply, Constant, Expr, Position, Sums, cast, computed_index, walk
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Shape, dot, variables
from anygpu.compiler.instructions import Flattener, Instruction, index_type
from anygpu.compiler.steps import Step
from anygpu.families.attention.masks import ANY_STATE, SHOWS, BlockLists, listed_map
from anygpu.lang.dtypes import DType, bool_, float32, int32
from anygpu.lang.values import Value, as_value, maximum, minimum, where

#: The places of the query and the key in a pair's index, after the batch and the head.
QUERY, KEY = 2, 3


class Pair:
    """Any one pair of an attention whose scores have this shape."""

    def __init__(self, shape: Shape) -> None:
        self.variables = variables(shape)
        # `Affine.of` would drop a dimension of size one, which would then need a program of its own.
        self.index = tuple(Affine(((variable, 1),)) for variable in self.variables)
        #: Scaled.
        self.score = Sums(float32)
        self.score.operands = (Position(dot(self.index, (1,) * len(shape))),)

    def is_used_by(self, step: Step) -> bool:
        forms = (expr.form for expr in step.expressions if isinstance(expr, Position))
        return any(form.coefficient(variable) for form in forms for variable in self.variables)


def _wrapped(index: Value, size: Value) -> Value:
    return minimum(maximum(where(index < 0, index + size, index), 0), size - 1)


def _is_in_range(index: Value, size: Value) -> Value:
    return (index >= -size) & (index < size)


def safe_entry(index: Expr, size: int) -> tuple[Affine, Expr]:
    """An entry that exists, and whether it is the one that was meant. A function also runs on pairs that are hidden."""
    limit = Constant(size, index.dtype)
    return Affine.of(Apply(_wrapped, index.dtype, index, limit)), Apply(_is_in_range, bool_, index, limit)


class Function(NamedTuple):
    value: Expr
    #: Of the value by the score. None if that is one.
    slope: Expr | None = None
    #: Whether every index that it followed was in range.
    is_valid: Expr | None = None


class Functions(NamedTuple):
    pair: Pair
    score: Function | None
    #: Whether a pair is seen. Only the partial blocks ask it.
    mask: Function | None
    blocks: BlockLists | None


def _is_shown(state: Value, is_seen: Value) -> Value:
    return state.equals(SHOWS) | (state.equals(ANY_STATE) & is_seen)


def _is_excused(state: Value, is_valid: Value) -> Value:
    return state.differs(ANY_STATE) | is_valid


def _state_at(states: Node, pair: Pair, block_size: Sequence[int]) -> Expr:
    blocks = (computed_index(operator.floordiv, *each) for each in zip(pair.index[QUERY:], block_size, strict=True))
    entries = zip((*pair.index[:QUERY], *blocks), states.shape, strict=True)
    return cast(states.at([entry if extent > 1 else Affine() for entry, extent in entries]), int32)


def mask_with_blocks(functions: Functions) -> Function:
    """The mask for steps that cover several blocks, whose pairs must each look up their own."""
    assert functions.blocks is not None
    state = _state_at(listed_map(functions.blocks), functions.pair, functions.blocks.size)
    is_seen, _, is_valid = functions.mask or Function(Constant(True, bool_))
    return Function(
        Apply(_is_shown, bool_, state, is_seen), None, is_valid and Apply(_is_excused, bool_, state, is_valid)
    )


class Code(NamedTuple):
    """A function as a kernel's argument."""

    instructions: tuple[Instruction, ...]
    index_type: DType
    #: Where the fields of `Function` are among the instructions.
    results: tuple[int | None, ...]
    score: int | None

    @classmethod
    def of(cls, function: Function, pair: Pair, *, by_key: bool) -> Code:
        flattener = Flattener([pair.variables[QUERY if by_key else KEY]])
        results = tuple(flattener.add_value(expr) if expr else None for expr in function)
        score = flattener.add_value(pair.score) if pair.score in walk(*function) else None
        dtype = index_type(flattener.largest_index())
        instructions, _ = flattener.finish(pair.variables, (), 1, dtype, on_gpu=True)
        return cls(instructions, dtype, results, score)

    @property
    def has_slope(self) -> bool:
        return self.results[1] is not None

    @property
    def is_checked(self) -> bool:
        return self.results[2] is not None

    def along(self, head: tuple[Value, Value], place: int, row: Value) -> Point:
        """What stays the same along a row of the sheet, which is the pair's entry at `place`."""
        digits = {at: digit.to(self.index_type) for at, digit in (*enumerate(head), (place, row))}
        point = Point(self.instructions, self.index_type, False, digits)
        point.hoist(number for number in self.results if number is not None)
        return point

    def at(self, row: Point, place: int, column: Value, score: Value) -> tuple[Value, Value, Value]:
        """The fields of `Function`."""
        given = {} if self.score is None else {self.score: score}
        point = replace(row, digits=row.digits | {place: column.to(self.index_type)}, values=row.values | given)
        value, slope, is_valid = (None if number is None else point.value(number) for number in self.results)
        assert value is not None
        return value, as_value(1.0) if slope is None else slope, as_value(True) if is_valid is None else is_valid

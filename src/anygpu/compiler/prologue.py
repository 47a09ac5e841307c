"""A matrix that a kernel computes as it loads it: the recipe in a graph, and its instructions in a kernel's arguments.

Formats repeat along the matrix's fast axis, in blocks whose lengths are mostly powers of two. So an element is named
by its batch, its line, its *cell* of up to 256 neighbours, and the binary digits of its place in that cell. Small steps
are baked into the program, which thus knows what neighbours share. Sizes stay parameters.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from anygpu.compiler.expressions import Apply, Constant, Expr, Load, Position, Storage, walk
from anygpu.compiler.graph import Graph, Node
from anygpu.compiler.index import Affine, Index, Var, dense_strides, dot, index_of, variables, volume
from anygpu.compiler.inlining import Code, Division, Inliner, Opaque, Piece, is_element_wise
from anygpu.compiler.instructions import ALIGNED_BYTES, Form, index_type
from anygpu.compiler.prologue_reading import Instruction, Prologue, Source, Tabulated
from anygpu.lang.arguments import Buffer, Divisor, Late, Parameter, stride_argument
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bool_, float32
from anygpu.lang.values import Int

#: A smaller matrix stays in the caches.
LEAST_ELEMENTS = 1 << 16
_LONGEST_CELL = 256
#: These leave room for the rest of a product's arguments.
_MOST_STORAGES, _MOST_INSTRUCTIONS = 10, 200
#: How many storages back the search for packed memory goes.
_FARTHEST = 48
_LARGEST_TABLE = 16


def _is_packed(dtype: DType) -> bool:
    """Whether quantised weights may be held in this type."""
    return dtype is not bool_ and dtype.size <= (1 if dtype.is_float else 4)


class Recipe(NamedTuple):
    value: Expr
    #: The binary digits of the place in a cell, the lowest first; then the cell, the line and the batch.
    digits: tuple[Var, ...]
    #: The load that reads the most packed memory.
    main: Load

    @property
    def storages(self) -> set[Storage]:
        return {expr.storage for expr in walk(self.value) if isinstance(expr, Load)}

    @property
    def period(self) -> int:
        return volume(self.digits[:-3])

    @property
    def spread(self) -> float:
        """How far apart the main load's neighbours in a cell are."""
        reach = sum(abs(self.main.form.coefficient(bit)) for bit in self.digits[:-3])
        return reach / (self.period - 1) if reach else math.inf


def may_be_packed(node: Node) -> bool:
    """A quick test, which spares ordinary products the inlining."""
    storages = [*node.storages()]
    for storage in storages:
        if _is_packed(storage.dtype) and 16 * storage.length * storage.dtype.size >= node.size:
            return True
        for step in filter(is_element_wise, node.graph.writers(storage) if len(storages) < _FARTHEST else ()):
            storages += step.reads.difference(storages)
    return False


def _moves(exprs: Sequence[Expr], digits: Sequence[Var]) -> dict[Expr, int]:
    """For each expression, a mask of the digits that it changes with."""
    masks: dict[Expr, int] = {}
    for expr in exprs:
        own = (
            1 << at for at, digit in enumerate(digits) if isinstance(expr, Position) and expr.form.coefficient(digit)
        )
        masks[expr] = functools.reduce(operator.or_, (masks[each] for each in expr.inputs), sum(own))
    return masks


def _along(graph: Graph, element: Expr, dtype: DType, batch: Var, line: Var, fast: Var) -> Recipe | None:
    length = int(fast.extent)
    period = math.gcd(length, _LONGEST_CELL)
    digits = variables([*[2] * (period.bit_length() - 1), length // period, int(line.extent), int(batch.extent)])
    *places, own_line, own_batch = index_of(digits)
    names = {fast: dot(places, [1 << at for at in range(len(places))]), line: own_line, batch: own_batch}
    try:
        value = Inliner(graph).value(element, names)
    except Opaque:
        return None
    exprs = [*walk(value)]
    moves, size = _moves(exprs, digits), volume(digits)

    def bytes_read(load: Load) -> int:
        visits = volume(digit for at, digit in enumerate(digits) if moves[load] >> at & 1)
        return min(load.storage.length * load.storage.dtype.size, visits * load.dtype.size)

    loads = {expr: bytes_read(expr) for expr in exprs if isinstance(expr, Load)}
    main = max((load for load in loads if _is_packed(load.dtype)), key=loads.__getitem__, default=None)
    if main is None or 16 * loads[main] < size // batch.extent or 5 * sum(loads.values()) > 4 * size * dtype.size:
        return None
    recipe = Recipe(value, digits, main)
    return recipe if len(exprs) <= _MOST_INSTRUCTIONS and len(recipe.storages) <= _MOST_STORAGES else None


def recipe_of(node: Node, index: Index, batch: Var, lines: Var, depth: Var) -> tuple[Recipe, Var] | None:
    """How to compute `node[index]` from much smaller packed memory, if it comes from such; and its fast axis."""
    element = node.at(index)
    found = (
        (_along(node.graph, element, node.dtype, batch, line, fast), fast)
        for line, fast in ((lines, depth), (depth, lines))
    )
    best = None
    for recipe, fast in found:
        if recipe and (best is None or recipe.spread < best[0].spread):
            best = recipe, fast
        if best and best[0].spread <= 1:
            break
    return best


def as_if_stored(dtype: DType, batch: Var, line: Var, fast: Var) -> tuple[Storage, Affine]:
    """The memory that the matrix would take, from which a product learns how it lies."""
    order = batch, line, fast
    return Storage(dtype, volume(order)), dot(index_of(order), dense_strides([each.extent for each in order]))


def _tabulated(exprs: Sequence[Expr], digits: Sequence[Var]) -> Iterator[tuple[Expr, Code]]:
    """The floats that depend on nothing but one small code, each with that code."""
    causes: dict[Expr, set[object]] = {}
    for expr in exprs:
        own = {digit for digit in digits if isinstance(expr, Position) and expr.form.coefficient(digit)}
        causes[expr] = {expr} if isinstance(expr, Code) else own.union(*map(causes.__getitem__, expr.inputs))
        match [*causes[expr]]:
            case [Code() as code] if code.largest < _LARGEST_TABLE and expr.dtype.computed_as is float32:
                yield expr, code


def _apart_from_its_code(expr: Expr) -> Hashable:
    """Equal for expressions that make the same table."""
    match expr:
        case Code():
            return Code, expr.largest
        case Apply():
            return expr.function, expr.dtype, *map(_apart_from_its_code, expr.operands)
        case Load():
            terms = ((_apart_from_its_code(term), factor) for term, factor in expr.form.terms)  # type: ignore[arg-type]
            return expr.storage, expr.dtype, expr.form.constant, *terms
    return expr


def _lane_step(recipe: Recipe, width: int, in_words: bool) -> int:
    """How many elements apart a vector's lanes are best, so that they read neighbouring bytes or words."""
    steps = [recipe.main.form.coefficient(bit) for bit in recipe.digits[:-3]]
    count = width.bit_length() - 1
    options = {1 << first: steps[first : first + count] for first in range(min(len(steps) - count, 4) + 1)}

    def cost(step: int) -> float:
        is_in_words = in_words and recipe.main.dtype.size == 1 and options[step] == [4 << at for at in range(count)]
        return 0 if is_in_words else sum(each if each > 0 else _LONGEST_CELL for each in options[step])

    return min(options, key=cost)


def prologue_of(recipe: Recipe, capabilities: Capabilities) -> Prologue:
    exprs, digits = [*walk(recipe.value)], recipe.digits
    numbers, moves = {expr: number for number, expr in enumerate(exprs)}, _moves(exprs, digits)
    dtype = index_type(2 * max(volume(digits), *(each.length * each.dtype.size for each in recipe.storages)))
    buffer_of = functools.cache(lambda storage: Buffer(storage, storage.dtype, "packed"))

    def small(number: int) -> Int:
        return number if abs(number) <= _LONGEST_CELL else Parameter(number, dtype, "step")

    def to_form(form: Affine) -> Form:
        steps = [*map(form.coefficient, digits)]
        computed = tuple((numbers[term], small(factor)) for term, factor in form.terms if isinstance(term, Expr))
        outer = (stride_argument(step, dtype) for step in steps[-3:])
        return Form((*map(small, steps[:-3]), *outer), computed, small(form.constant))

    def source(load: Load) -> Source:
        baked = [load.form.constant, *map(load.form.coefficient, digits[:-3])]
        others = [factor for term, factor in load.form.terms if term not in digits[:-3]]
        common = math.gcd(*others, *(each for each in baked if abs(each) > _LONGEST_CELL)) * load.dtype.size
        alignment = math.gcd(common, int(load.storage.alignment), ALIGNED_BYTES)
        return Source(buffer_of(load.storage), alignment if capabilities.parallel_groups else 1)

    def described(expr: Expr) -> tuple[Any, Any]:
        match expr:
            case Apply():
                return "apply", expr.function
            case Constant(number=number) if expr.dtype.is_float or isinstance(number, Late) or abs(number) > 256:
                return "constant", Parameter(number, expr.dtype, "constant")
            case Constant():
                return "literal", int(expr.number)  # type: ignore[arg-type]
            case Code():
                return "code", int(expr.largest)
            case Load():
                return "load", source(expr)
            case Piece():
                return "piece", small(expr.count)
            case Division(divisor=divisor):
                kind = "remainder" if expr.is_remainder else "quotient"
                shift = Parameter(divisor.bit_length() - 1, dtype, "shift")
                return kind, shift if divisor.bit_count() == 1 else Divisor.of(divisor, dtype)
        return "position", None

    instructions = tuple(
        Instruction(
            *described(expr),
            expr.dtype,
            tuple(numbers[each] for each in expr.operands),
            to_form(expr.form) if isinstance(expr, Position) else None,
            moves[expr],
        )
        for expr in exprs
    )
    tabulated = dict(_tabulated(exprs, digits))
    used = {recipe.value, *(each for expr in exprs if expr not in tabulated for each in expr.inputs)}
    firsts: dict[Hashable, int] = {}
    tables = tuple(
        Tabulated(numbers[expr], numbers[code], firsts.setdefault(_apart_from_its_code(expr), numbers[expr]))
        for expr, code in tabulated.items()
        if expr in used
    )
    permutes = bool(tables) and capabilities.byte_permutes and recipe.period >= 8
    width = 1 if capabilities.parallel_groups else 8 if permutes else min(capabilities.vector_bytes // 4, recipe.period)
    return Prologue(instructions, tables, recipe.period, dtype, width, _lane_step(recipe, width, permutes), permutes)

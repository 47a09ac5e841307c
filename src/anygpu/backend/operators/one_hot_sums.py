"""Sums along lines in which all elements but one are equal, without a loop.

The gradient of a cross-entropy has such a sum over all classes. It reads no memory, yet takes half as long as a pass.
"""

from __future__ import annotations

from anygpu.backend.operators.indexing import replace_at
from anygpu.compiler.expressions import Apply, Cast, Constant, Expr, Position, cast, position_of, walk
from anygpu.compiler.graph import Node
from anygpu.compiler.index import Affine, Index, index_of, variables
from anygpu.lang.dtypes import int64
from anygpu.lang.values import Value, maximum, minimum

#: No index equals this, not even the -1 that stands for a bad one.
_NOWHERE = Affine(constant=-2)


def _replacements(element: Expr) -> list[Apply]:
    return [each for each in walk(element) if isinstance(each, Apply) and each.function is replace_at]


def _is_one_hot(x: Node, dim: int) -> bool:
    """Whether an element's place along `dim` matters only to a single `replace_at`."""
    loop_variables = variables(x.shape)
    element, along = x.at(index_of(loop_variables)), loop_variables[dim]
    if len(replacements := _replacements(element)) != 1:
        return False
    place = replacements[0].operands[2]
    moving = [each for each in walk(element) if isinstance(each, Position) and each.form.coefficient(along)]
    return (
        isinstance(place, Apply)
        and place.function == Cast(int64)
        and moving == list(place.operands)
        and (type(moving[0]), moving[0].form) == (Position, Affine.of(along))
        and sum(each.inputs.count(place) for each in walk(element)) == 1
    )


def _nearest(index: Value, count: Value) -> Value:
    return minimum(maximum(index, 0), count.to(index.dtype) - 1)


def _total(odd: Value, usual: Value, others: Value) -> Value:
    # A loop would start from zero, and so never end at its negative.
    return odd + usual * others + 0


def one_hot_sum(x: Node, dim: int) -> Node | None:
    """The sum of floats along `dim`, which it keeps; or None if the lines are of another kind."""
    if not (x.dtype.is_float and x.shape[dim] > 1 and _is_one_hot(x, dim)):
        return None
    dtype, count = x.dtype.computed_as, x.shape[dim]

    def total(index: Index) -> Expr:
        usual = x.at((*index[:dim], _NOWHERE, *index[dim + 1 :]))
        # In a slice of the lines the index may lie outside. Then the nearest element is a usual one too.
        place = Apply(_nearest, int64, _replacements(usual)[0].operands[3], position_of(count))
        odd = x.at((*index[:dim], Affine.of(place), *index[dim + 1 :]))
        return Apply(_total, dtype, cast(odd, dtype), cast(usual, dtype), Constant(count - 1, dtype))

    # At once, since a part of `x` may go to memory later.
    return x.graph.copy(Node(x.graph, (*x.shape[:dim], 1, *x.shape[dim + 1 :]), dtype, total, [x], cost=1))

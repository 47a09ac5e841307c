"""Puts the CPU's product of a large matrix with a few vectors into a loop graph, as generating a token needs it."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.compiler.combines import SUM
from anygpu.compiler.expressions import Expr, Load, Storage, cast, renamed
from anygpu.compiler.index import Affine, Var, ceil_div, in_memory_order, row_major, variables, volume
from anygpu.compiler.instructions import index_type
from anygpu.compiler.loop_settings import LONGEST_CHAIN
from anygpu.compiler.prologue import prologue_of
from anygpu.compiler.steps import Handwritten, Loop, Store
from anygpu.families.matmul import matvec
from anygpu.families.matmul.computed_vectors import Pass, dot_computed_lines
from anygpu.families.matmul.matvec import Lines, Problem
from anygpu.families.matmul.operands import Axes, Operand
from anygpu.families.matmul.packing import Factor
from anygpu.lang.arguments import Buffer, Divisor, Parameter
from anygpu.lang.dtypes import float32
from anygpu.lang.kernel import KernelCall

#: With more, packing the matrix for the general product pays.
_MOST_VECTORS = 8
#: A smaller matrix stays in the cache, and is better off in a loop that can fuse.
_LEAST_ELEMENTS = 1 << 16
_SHORTEST_LINE = 64
#: The sums of a piece stay in the first cache.
_PIECE_SUMS = 4096
_GROUPS_PER_CORE = 4


def _suits(vectors: Operand, matrix: Operand, few: tuple[Var, ...], many: tuple[Var, ...], depth: Var) -> bool:
    if len(few) > 1 or len(many) != 1 or volume(few) > _MOST_VECTORS or vectors.address.coefficient(depth) != 1:
        return False
    along = next((each for each in (depth, *many) if matrix.address.coefficient(each) == 1), None)
    return bool(along and along.extent >= _SHORTEST_LINE and volume((depth, *many)) >= _LEAST_ELEMENTS)


def try_matrix_vectors(left: Factor, right: Factor, axes: Axes, finish: Callable[[Expr], Store]) -> bool:
    """Adds the product if it is of this kind, and says whether it did. The axes hold no variable of extent one."""
    graph = left.node.graph
    if graph.capabilities.parallel_groups or axes.batch or len(axes.depth) != 1 or left.bounded or right.bounded:
        return False
    a, b = left.operand(), right.operand()
    (vectors, few), (matrix, many) = sorted([(a, axes.rows), (b, axes.columns)], key=lambda side: volume(side[1]))
    depth, dtype = axes.depth[0], a.storage.dtype.computed_as
    if not (dtype.is_float and _suits(vectors, matrix, few, many, depth)):
        return False
    width, is_dot = graph.capabilities.vector_bytes // dtype.size, matrix.address.coefficient(depth) == 1
    if is_dot and depth.extent > LONGEST_CHAIN * width:
        return False
    vector, output = few[0] if few else Var(1), many[0]
    lines, along = (output, depth) if is_dot else (depth, output)
    pieces = 1 if is_dot else ceil_div(along.extent * vector.extent, _PIECE_SUMS)
    wanted = min(_GROUPS_PER_CORE * graph.capabilities.compute_units, volume((depth, output)) * 2 // _LEAST_ELEMENTS)
    share = ceil_div(lines.extent, ceil_div(wanted, pieces) * matvec.STREAMS) * matvec.STREAMS
    share = share if is_dot else min(share, LONGEST_CHAIN)
    shares, padded = ceil_div(lines.extent, share), ceil_div(output.extent, width) * width
    part = Var(1 if is_dot else shares)
    sums = Storage(dtype, part.extent * vector.extent * padded)
    index = index_type(2 * max(a.storage.length, b.storage.length, sums.length))

    def lines_of(storage: Storage, origin: int, stride: int, count: int) -> Lines:
        return Lines(Buffer(storage, storage.dtype), *(Parameter(each, index) for each in (origin, stride, count)))

    problem = Problem(
        matrix=lines_of(matrix.storage, matrix.address.constant, matrix.address.coefficient(lines), lines.extent),
        length=Parameter(along.extent, index, "length"),
        share=Parameter(share, index, "share"),
        vectors=lines_of(vectors.storage, vectors.address.constant, vectors.address.coefficient(vector), vector.extent),
        height=min(vector.extent, 2),
        width=width,
    )
    arguments = problem, lines_of(sums, 0, padded, part.extent * vector.extent)
    if is_dot:
        call = KernelCall(matvec.dot_lines, arguments, shares, 1)
    else:
        piece_length = Parameter(ceil_div(along.extent, pieces * width) * width, index, "piece_length")
        call = KernelCall(matvec.sum_lines, (*arguments, Divisor.of(pieces), piece_length), shares * pieces, 1)
    graph.add(Handwritten(call, (sums,), 2 * volume((vector, output, depth))))
    total = Load(sums, (Affine.of(part) * vector.extent + Affine.of(vector)) * padded + Affine.of(output))
    graph.reduce_over(SUM, total, (*few, output), [part], finish)
    return True


def try_computed_vectors(matrix: Operand, vectors: Factor, axes: Axes, finish: Callable[[Expr], Store]) -> bool:
    """The same for a computed matrix whose neighbours lie along the depth. The axes' rows are the vectors."""
    graph, recipe = vectors.node.graph, matrix.recipe
    assert recipe
    if graph.capabilities.parallel_groups or axes.batch or volume(axes.rows) > _MOST_VECTORS:
        return False
    prologue, (output,), (depth,) = prologue_of(recipe, graph.capabilities), axes.columns, axes.depth
    vector, width, step = axes.rows[0] if axes.rows else Var(1), prologue.width, prologue.lane_step
    count, length, index = vector.extent, depth.extent, prologue.index_type
    given = vectors.node.at(vectors.index)
    run, lane, turn = variables((length // (width * step), width, step))
    names = {depth: row_major((run, lane, turn))}
    ordered, sums = Storage(float32, count * length), Storage(float32, count * output.extent)
    loops = vector, run, turn, lane
    store = Store(ordered, row_major(loops), cast(renamed(given, names), float32))
    graph.add(Loop(store=store, rows=in_memory_order(loops, store.address)))

    def lines_of(storage: Storage, stride: int) -> Lines:
        return Lines(Buffer(storage, float32), *(Parameter(each, index) for each in (0, stride, count)))

    wanted = min(_GROUPS_PER_CORE * graph.capabilities.compute_units, volume((depth, output)) * 2 // _LEAST_ELEMENTS)
    share = ceil_div(output.extent, wanted)
    sizes = (Parameter(each, index) for each in (output.extent, length, share))
    arguments = prologue, *sizes, lines_of(ordered, length), lines_of(sums, output.extent), Pass.of(count, prologue)
    call = KernelCall(dot_computed_lines, arguments, ceil_div(output.extent, share), 1)
    graph.add(Handwritten(call, (sums,), 2 * volume((vector, output, depth))))
    graph.reduce_over(SUM, Load(sums, row_major((vector, output))), (*axes.rows, output), [], finish)
    return True

"""Longer code for a GPU's large loops, which keeps enough bytes in flight to reach the memory's bandwidth.

That takes about 32 bytes for each work-item that the device can hold. A plain loop in half precision, or one whose
registers leave room for few work-items, asks for a half or a quarter of that before it waits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from anygpu.compiler.expressions import Storage
from anygpu.compiler.index import Affine, Var
from anygpu.compiler.instructions import ALIGNED_BYTES, Flattener, Instruction, is_aligned
from anygpu.compiler.loop_kernel import Pass, Program, batched, fused
from anygpu.lang.kernel import KernelCall

#: The most that a work-item asks for before it waits: in bytes, which take registers, and in turns, which take code.
_BYTES_IN_FLIGHT = 96
_MOST_UNROLLED = 4
#: Vectors that follow the store's alignment waste up to one in each row, so rows must have at least this many.
_VECTORS_FOR_A_GRID = 16


class Vectors(NamedTuple):
    width: int
    #: As in `Flattener.finish`.
    grid: Affine | None = None
    #: Whether a work-item takes one vector from each half of the slowest loop, which share their broadcast operands.
    twice: bool = False


def are_in(call: KernelCall) -> bool:
    """Whether a call has any of this code."""
    if call.function not in (fused, batched):
        return False
    program: Program = call.arguments[0] if call.function is fused else call.arguments[0][0]
    return program.rows.is_whole or program.rows.grid is not None or any(work.unrolled for work in program.passes)


def _is_streamed(storage: Storage, elements: int) -> bool:
    """Otherwise the loop comes back to each element so often that the cache serves it."""
    return 8 * storage.length > elements


def vectors(
    flattener: Flattener,
    elements: int,
    loops: Sequence[Var],
    vector_loops: Sequence[Var],
    element_loops: Sequence[tuple[Var, int]] | None,
) -> Vectors:
    """Chooses vectors to suit what is streamed. `element_loops` are an element-wise kernel's, with their extents."""
    contiguous = [place for place in flattener.places if 1 in map(place.address.coefficient, vector_loops)]
    streams = [place for place in contiguous if _is_streamed(place.storage, elements)]
    sizes = [place.dtype.size for place in streams or contiguous]
    if not sizes:
        return Vectors(1)
    # Beside int64, half precision would otherwise come in single words.
    width = max(min(8, ALIGNED_BYTES // max(sizes)), 4 if 2 in sizes else 1)

    def aligned_count(lanes: int) -> int:
        return sum(is_aligned(place, loops, vector_loops, lanes) for place in streams)

    if width == 8 and aligned_count(4) > aligned_count(8):
        width = 4
    stores = flattener.stored_places
    if element_loops is None or len(element_loops) == 1 or not stores:
        return Vectors(width)
    # An unaligned store goes to memory lane by lane, where an unaligned load is put together in the cache.
    grid = stores[0].address
    has_grid = (
        element_loops[-1][1] >= _VECTORS_FOR_A_GRID * width
        and not grid.computed_terms
        and not is_aligned(stores[0], loops, vector_loops, width)
        and all(is_aligned(place, loops, vector_loops, width, grid) for place in stores)
    )
    loads = flattener.loaded_places
    streamed = [place for place in loads if _is_streamed(place.storage, elements)]
    twice = (
        width == 8
        and len(streamed) < len(loads)
        and all(place in contiguous for place in streamed)
        and 2 * width * sum(place.dtype.size for place in streamed) <= _BYTES_IN_FLIGHT
        and element_loops[0][1] % 2 == 0
    )
    return Vectors(width, grid if has_grid else None, twice)


def unrolled(
    passes: Sequence[Pass], turns: Sequence[int], instructions: Sequence[Instruction], elements: int, width: int
) -> list[Pass]:
    """The passes, unrolled where they wait for memory. `turns` are the fewest that a work-item takes in each."""
    result, cached = [], set[int]()
    for work, count in zip(passes, turns, strict=True):
        columns, loads = work.columns, set(work.loads(instructions))
        accesses = [instructions[number].detail[0] for number in loads - cached]
        streams = [each for each in accesses if _is_streamed(cast(Storage, each.buffer.handle), elements)]
        if columns and streams and (columns.is_whole or not columns.axis.inner):
            fitting = _BYTES_IN_FLIGHT // (width * sum(each.dtype.size for each in streams))
            at_once = min(count, _MOST_UNROLLED, max(fitting, 1))
            # With one vector at a time, the loop only spares the masks of a row's end.
            work = work._replace(unrolled=0 if at_once == 1 and columns.is_whole else at_once)
        if columns and count <= _MOST_UNROLLED:
            cached |= loads
        result.append(work)
    return result

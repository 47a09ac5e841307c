"""Tiles for loops that transpose, which would otherwise fetch a whole cache line for each element."""

from __future__ import annotations

from anygpu.compiler.index import Affine, Var, volume
from anygpu.compiler.steps import Loop

_TILE = 16
#: Smaller loops stay in the cache anyway.
_SMALLEST_TILED = 1 << 16


def tiled_loops(loop: Loop) -> tuple[dict[Var, Affine], list[Var]] | None:
    """If a load runs across the store: what to put for the two variables concerned, and the new order of loops."""
    if volume(loop.rows) < _SMALLEST_TILED:
        return None
    stored_along = loop.rows[-1]
    crossing = (load for load in loop.loads if abs(load.form.coefficient(stored_along)) >= _TILE)
    loaded_along = next((row for load in crossing for row in loop.rows if load.form.coefficient(row) == 1), None)
    if loaded_along is None:
        return None
    replacements, outer, inner = {}, {}, []
    for variable, longest in ((loaded_along, _TILE), (stored_along, 4 * _TILE)):
        length = max(length for length in range(1, longest + 1) if variable.extent % length == 0)
        if 2 * length < min(_TILE, variable.extent):
            return None
        outer[variable], within = Var(variable.extent // length), Var(length)
        replacements[variable] = Affine.of(outer[variable]) * length + Affine.of(within)
        inner.append(within)
    loops = [*(outer.get(row, row) for row in loop.rows), *inner]
    return replacements, [variable for variable in loops if variable.extent > 1]

"""The matrix instruction of Vulkan and Metal, after VK_KHR_cooperative_matrix. The driver names its shape."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.cooperative_twins import TwinFragment
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.control import loop, thread_id, when
from anygpu.lang.dtypes import DType, float32, uint16
from anygpu.lang.fragments import Fragment, FragmentType
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.streams.staged import Split, Staging
from anygpu.lang.tile import RegisterTile, Tile
from anygpu.lang.values import Int, as_value

#: As `anygpu.runtime.instructions.cooperative_instructions` writes it.
_NAME = re.compile(r"cooperative(\d+)\.(\d+)x(\d+)x(\d+)\.(\w+)")
_MOST_TEAMS = 32


@dataclass(frozen=True)
class CooperativeAtom(Atom):
    """Its operands and sums are `Fragment`s. Its layouts give only their shapes, and the number of lanes."""

    dtype: DType = float32
    emulated: bool = False
    is_opaque = True

    @property
    def _fragments(self) -> type[Fragment]:
        return cast(type[Fragment], TwinFragment) if self.emulated else Fragment

    def fragment(self, role: Literal["a", "b", "sums"], tile: Tile | None = None) -> Fragment:
        """The one at the tile's corner, or else zeros."""
        layout, dtype = {"a": (self.a, self.dtype), "b": (self.b, self.dtype), "sums": (self.c, float32)}[role]
        return self._fragments(FragmentType(role, dtype, *layout.shape, layout.lane_count), tile)

    def meet(self) -> None:
        """Orders a team's accesses to local memory. For the twin's sake, all teams must come."""
        self._fragments.meet()

    def staging(self, rows: int, depth: int, row_major: bool, planes: int = 1, split: Split | None = None) -> Staging:
        return Staging(rows, depth, self.operand, row_major, planes, split, skips_lines=True)

    def sums(self, grid: Layout, dtype: DType, unroll: int | None) -> RegisterTile:
        return FragmentTile(self, grid)

    def check(self, grid: Layout, depth: int) -> None:
        super().check(grid, depth)
        if grid.lane_count > _MOST_TEAMS:
            raise ValueError(f"drivers may allow only {_MOST_TEAMS} subgroups in a workgroup")


class FragmentTile(RegisterTile):
    """Each of its `registers` is a whole fragment, which serves as a variable for work on all elements alike."""

    def __init__(self, atom: CooperativeAtom, grid: Layout) -> None:
        self._unit, self.layout = atom, atom.c.repeated(grid)
        self.least_rows, breadth = atom.c.shape
        row, column = grid.lane_offset(thread_id() // atom.c.lane_count)
        self._corner = row * self.least_rows, column * breadth
        places = ((row * self.least_rows, column * breadth) for row, column in grid.register_offsets())
        self._sums = {place: atom.fragment("sums") for place in places}
        self.registers = cast(Any, list(self._sums.values()))

    def add_product(self, a: Tile, b: Tile, *, afresh: bool = False) -> None:
        atom, a, b = self._unit, a.at(self._corner[0], 0), b.at(self._corner[1], 0)
        steps = range(0, cast(int, a.columns), atom.depth)
        if afresh:
            self._step(a, b, 0, afresh=True)
            steps = steps[1:]
        for k in loop(steps.start, steps.stop, steps.step, name="k", unroll=1) if atom.emulated and steps else steps:
            self._step(a, b, k, afresh=False)

    def _step(self, a: Tile, b: Tile, k: Int, *, afresh: bool) -> None:
        left = functools.cache(lambda row: self._unit.fragment("a", a.at(row, k)))
        right = functools.cache(lambda column: self._unit.fragment("b", b.at(column, k)))
        for (row, column), sums in self._sums.items():
            sums.add_product(left(row), right(column), afresh=afresh)

    def store_rows(self, tile: Tile, first_row: Int, row_count: int) -> None:
        for row in dict.fromkeys(row for row, _ in self._sums):
            target = as_value(self._corner[0] + row - first_row)
            with when((target >= 0) & (target < row_count)):
                line = tile.at(target, self._corner[1])
                for column in (column for top, column in self._sums if top == row):
                    self._sums[row, column].store(line.at(0, column))


def _issue(a: Sequence[Any], b: Sequence[Any], c: Sequence[Any]) -> None:
    c[0].add_product(a[0], b[0])


@functools.cache
def _atom(name: str, lanes: int, m: int, n: int, k: int, dtype: DType, emulated: bool) -> CooperativeAtom:
    sides = (m, k), (n, k), (m, n)
    a, b, c = (Layout((Digit(lanes),), (Digit(columns, columns=1), Digit(rows, rows=1))) for rows, columns in sides)
    return CooperativeAtom(name, uint16 if dtype.is_half else dtype, a, b, c, _issue, dtype=dtype, emulated=emulated)


def offered(dtype: DType, capabilities: Capabilities) -> CooperativeAtom | None:
    """The device's atom for operands of this type."""
    for name in sorted(capabilities.instructions):
        if (found := _NAME.fullmatch(name)) and found[5] == dtype.name:
            return _atom(name, *map(int, found.groups()[:4]), dtype, capabilities.emulated)
    return None

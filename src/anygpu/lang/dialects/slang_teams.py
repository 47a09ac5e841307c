"""How Slang spells pools whose cells are vectors, and the cooperative matrices that are loaded from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from anygpu.lang import ir
from anygpu.lang.dialects.pools import Pool
from anygpu.lang.dtypes import bfloat16, float16, float32
from anygpu.lang.fragments import Fragment
from anygpu.lang.tile import Tile

_ELEMENTS = {float16: "half", bfloat16: "BFloat16", float32: "float"}
_USES = {"a": "MatrixA", "b": "MatrixB", "sums": "MatrixAccumulator"}


def _spelled(role: str, element: str, shape: str) -> str:
    return f"linalg.CoopMat<{element}, MemoryScope.Subgroup, {shape}, linalg.CoopMatMatrixUse.{_USES[role]}>"


def _for_each_target(signature: str, on_metal: str, elsewhere: str) -> list[str]:
    switch = f'  __target_switch {{ case metal: __intrinsic_asm "{on_metal}"; default: {elsewhere}; }}'
    return [f"[ForceInline] {signature} {{", switch, "}"]


def helpers(suffix: str) -> dict[str, list[str]]:
    """The functions that the lines from here may call, by their names.

    Metal would store one lane by rewriting its whole vector, and so undo what other work-items store there. And Slang
    gives no access to the elements of Metal's matrices. It would also repeat a loop's last products after the loop,
    when their tiles are gone, unless the sums change in place.
    """
    sums, a, b = _spelled("sums", "float", "M, N"), _spelled("a", "T", "M, K"), _spelled("b", "T", "K, N")
    forms = {
        "add_product": (
            f"void {{}}<T : ICoopElement, let M : int, let N : int, let K : int>(inout {sums} sums, {a} a, {b} b)",
            "simdgroup_multiply_accumulate(*($0), $1, $2, *($0))",
            "sums = linalg.coopMatMulAdd<float, false>(a, b, sums)",
        ),
        "store_lane": (
            "void {}<T, let W : int, let N : int>(__ref groupshared vector<T, W>[N] pool, int cell, int lane, T value)",
            "((threadgroup $T3*)&(*($0))[$1])[$2] = $3",
            "pool[cell][lane] = value",
        ),
        "get_element": (
            f"float {{}}<let M : int, let N : int>({sums} sums, int at)",
            "($0).thread_elements()[$1]",
            "return sums[at]",
        ),
        "set_element": (
            f"void {{}}<let M : int, let N : int>(inout {sums} sums, int at, float value)",
            "($0)->thread_elements()[$1] = $2",
            "sums[at] = value",
        ),
    }
    return {name + suffix: _for_each_target(head.format(name + suffix), *rest) for name, (head, *rest) in forms.items()}


class Place(NamedTuple):
    """A byte of a pool: `start` elements of `size` bytes in, and then `offset` bytes on.

    The offset stays outside of the shifts where it can, since compilers would not take it out. Accesses that differ
    only in it then share their arithmetic.
    """

    pool: Pool
    name: str
    start: str
    size: int
    offset: int

    def _count(self, unit: int, offset: int) -> str:
        """The whole units before a byte that is `offset` on from the start."""
        if unit >= self.size and offset % self.size == 0:
            elements = f"({self.start} + {offset // self.size})" if offset else self.start
            shift = (unit // self.size).bit_length() - 1
            return f"({elements} >> {shift})" if shift else elements
        return f"(({self.start} * {self.size} + {offset}) >> {unit.bit_length() - 1})"

    def after(self, byte_count: int) -> Place:
        return self._replace(offset=self.offset + byte_count)

    @property
    def cell(self) -> str:
        whole, rest = divmod(self.offset, self.pool.cell_bytes)
        return self._count(self.pool.cell_bytes, rest) + f" + {whole}" * bool(whole)

    @property
    def lane(self) -> str:
        return f"{self._count(self.pool.cell.size, self.offset % self.pool.cell_bytes)} & {self.pool.cell_width - 1}"

    @property
    def bit(self) -> str:
        """Within its lane."""
        return f"(({self._count(1, self.offset)} & {self.pool.cell.size - 1}) * 8)"

    def cells(self, byte_count: int) -> list[str]:
        return [f"{self.name}[{self.after(at).cell}]" for at in range(0, byte_count, self.pool.cell_bytes)]

    def lanes(self, byte_count: int) -> list[str]:
        places = map(self.after, range(0, byte_count, self.pool.cell.size))
        return [f"{self.name}[{place.cell}][{place.lane}]" for place in places]

    def stores(self, lanes: Sequence[str], cell_type: str, aligned: bool, suffix: str) -> Iterator[str]:
        size, width = self.pool.cell.size, self.pool.cell_width
        if aligned and len(lanes) >= width:
            for at, cell in enumerate(self.cells(len(lanes) * size)):
                yield f"{cell} = {cell_type}({', '.join(lanes[at * width : (at + 1) * width])});"
            return
        for at, lane in enumerate(lanes):
            place = self.after(at * size)
            yield f"store_lane{suffix}({self.name}, {place.cell}, {place.lane}, {lane});"


def _type(fragment: ir.Symbol) -> str:
    role, dtype, rows, columns, _ = cast(Fragment, fragment).kind
    return _spelled(role, _ELEMENTS[dtype], f"{columns}, {rows}" if role == "b" else f"{rows}, {columns}")


def transfer(statement: ir.Cooperation, name: str, place: Place, cell_type: str) -> str:
    """Loads the fragment of this name, or stores it. Slang's second operand is the transpose of ours."""
    tile, pool = cast(Tile, statement.detail), place.pool
    fragment = cast(Fragment, statement.result or statement.operands[1])
    order = "RowMajor" if tile.row_major != (fragment.kind.role == "b") else "ColumnMajor"
    stride = tile.pitch * tile.pointer.dtype.size // pool.cell_bytes
    how = f"<linalg.CoopMatMatrixLayout.{order}, {cell_type}, {pool.cell_count}>"
    call = f"{how}({place.name}, uint({place.cell}), {stride}u);"
    return f"var {name} = {_type(fragment)}.Load{call}" if statement.result else f"{name}.Store{call}"


def operation(statement: ir.Cooperation, result: str, operands: Sequence[str], suffix: str) -> str:
    """Any but a transfer."""
    match statement.action:
        case "zeros":
            return f"var {result} = {_type(cast(Fragment, statement.result))}(0.0f);"
        case "multiply":
            clearing = f"{operands[0]}.fill(0.0f); " if statement.detail else ""
            return f"{clearing}add_product{suffix}({', '.join(operands)});"
        case "get":
            return f"const float {result} = get_element{suffix}({', '.join(operands)});"
        case "set":
            return f"set_element{suffix}({', '.join(operands)});"
    return "GroupMemoryBarrierWithWaveSync();"

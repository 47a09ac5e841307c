"""How Slang spells pointers, and the loads, stores and atomic operations through them.

A pointer to global memory is a 64-bit address, and any other is a position in a pool.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anygpu.lang import ir
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects import slang_teams
from anygpu.lang.dialects.pools import Pool, pools_of
from anygpu.lang.dialects.slang_values import SlangValues
from anygpu.lang.dtypes import DType, int32, uint32


class SlangMemory(SlangValues):
    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        super().__init__(trace, capabilities, suffix)
        # Mesa's driver for CPUs is slower with cells that are vectors.
        self._pools = pools_of(trace, in_vectors=not capabilities.in_software)
        self._pool_names: dict[Pool, str] = {}

    def _declare_pools(self) -> Iterator[str]:
        """Gives the declarations that stand outside the kernel."""
        for number, pool in enumerate(dict.fromkeys(self._pools.values())):
            name = self._pool_names[pool] = f"{next(iter(pool.starts)).name}_pool{number}{self._suffix}"
            declaration = f"{self._cell_type(pool)} {name}[{pool.cell_count}];"
            if pool.space == "local":
                yield f"groupshared {declaration}"
            else:
                self._before.append(declaration)
            self._lanes |= {pointer: [str(start // pointer.dtype.size)] for pointer, start in pool.starts.items()}

    def _cell_type(self, pool: Pool) -> str:
        lane = self._type(pool.cell)
        return lane if pool.cell_width == 1 else f"vector<{lane}, {pool.cell_width}>"

    def _pointer_arithmetic(self, let: ir.Let) -> str:
        result, source = let.result, let.operands[0]
        if let.operation == "+":
            return self._moved(source, let.operands[1])
        if let.operation not in ("cast_pointer", "convert", "address"):
            raise ir.KernelError(f"Slang has no operation {let.operation} on pointers")
        if "global" in (source.space, result.space):
            return f"{self._type_of(result)}({self._text(source)})"
        old, new = (each.dtype.size if each.space else 1 for each in (source, result))
        return f"{self._type_of(result)}({self._rescaled(self._text(source), old, new)})"

    def _moved(self, pointer: ir.Symbol, index: ir.Symbol) -> str:
        start, count = self._text(pointer), self._text(index)
        if index.literal == 0:
            return start
        if pointer.space == "global" and index.literal is not None:
            return f"{start} + {int(index.literal) * pointer.dtype.size % 2**64}ull"
        if pointer.space == "global":
            kind, size = self._type(index.dtype), pointer.dtype.size
            body = f"return a + uint64_t(int64_t(b) * {size})"
            return f"{self._helper(f'moved_{size}_{kind}', 'uint64_t', body, 'uint64_t', kind)}({start}, {count})"
        return f"{start} + int({count})"

    def _rescaled(self, position: str, old_size: int, new_size: int) -> str:
        shift = new_size.bit_length() - old_size.bit_length()
        return f"({position}) {'>>' if shift > 0 else '<<'} {abs(shift)}" if shift else position

    def _element(self, pointer: ir.Symbol, index: ir.Symbol, value: ir.Symbol, aligned: bool) -> str:
        """Names the address, or the position in the pool."""
        return self._named(self._held_as(pointer), self._moved(pointer, index), "at")

    def _pieces(self, value: ir.Symbol, aligned: bool) -> tuple[DType, int, range]:
        """How a value moves in global memory: as which type, how many of that at once, and from which bytes on."""
        byte_count = value.width * value.dtype.size
        unit = uint32 if aligned and value.dtype.size < 4 <= byte_count else value.dtype
        piece = min(byte_count, 16) if aligned else unit.size
        return unit, piece // unit.size, range(0, byte_count, piece)

    def _global_load(self, address: str, value: ir.Symbol, aligned: bool) -> list[str]:
        unit, count, starts = self._pieces(value, aligned)
        kind, lanes = self._type(unit) + str(count) * (count > 1), []
        body = f"return loadAligned<{starts.step}>(({kind} *)a)" if count > 1 else f"return *({kind} *)a"
        load = self._helper(f"load_{kind}", kind, body, "uint64_t")
        for start in starts:
            name = self._fresh("loaded")
            self._before.append(f"let {name} = {load}({address}{f' + {start}ull' * bool(start)});")
            lanes += [f"{name}.{lane}" for lane in "xyzw"[:count]] if count > 1 else [name]
        return self._recut(lanes, unit, value.dtype)

    def _global_store(self, address: str, value: ir.Symbol, aligned: bool) -> Iterator[str]:
        unit, count, starts = self._pieces(value, aligned)
        kind, lanes = self._type(unit) + str(count) * (count > 1), self._recut(self._lanes_of(value), value.dtype, unit)
        body = f"storeAligned<{starts.step}>(({kind} *)a, b)" if count > 1 else f"*({kind} *)a = b"
        store = self._helper(f"store_{kind}", "void", body, "uint64_t", kind)
        for start in starts:
            parts = ", ".join(lanes[start // unit.size :][:count])
            yield f"{store}({address}{f' + {start}ull' * bool(start)}, {f'{kind}({parts})' if count > 1 else parts});"

    def _cells(self, pointer: ir.Symbol, position: str, count: int) -> list[str]:
        pool = self._pools[pointer]
        first = self._rescaled(position, pointer.dtype.size, pool.cell.size)
        return [f"{self._pool_names[pool]}[{f'({first}) + {cell}' if cell else first}]" for cell in range(count)]

    def _parts_of_cells(self, pointer: ir.Symbol, position: str, value: ir.Symbol) -> Iterator[tuple[str, str]]:
        """For lanes that are narrower than the pool's cells: each one's cell, and the first of its bits there."""
        pool = self._pools[pointer]
        size = pool.cell.size
        for lane in range(value.width):
            byte = self._named(int32, f"{position} * {pointer.dtype.size} + {lane * value.dtype.size}", "byte")
            yield f"{self._pool_names[pool]}[{self._rescaled(byte, 1, size)}]", f"(({byte} & {size - 1}) * 8)"

    def _load(self, pointer: ir.Symbol, index: ir.Symbol, value: ir.Symbol, aligned: bool) -> list[str]:
        if self._has_vector_cells(pointer):
            return self._load_from_vectors(self._place(pointer, index), value, aligned)
        place, dtype = self._element(pointer, index, value, aligned), value.dtype
        if pointer.space == "global":
            return self._global_load(place, value, aligned)
        cell = self._pools[pointer].cell
        if dtype.size >= cell.size:
            return self._recut(self._cells(pointer, place, value.width * dtype.size // cell.size), cell, dtype)
        parts = self._parts_of_cells(pointer, place, value)
        return [self._as(dtype, f"{self._type(dtype.bits)}({each} >> {bit})", dtype.bits) for each, bit in parts]

    def _store(self, pointer: ir.Symbol, index: ir.Symbol, value: ir.Symbol, aligned: bool) -> Iterator[str]:
        if self._has_vector_cells(pointer):
            pool = self._pools[pointer]
            words = self._recut(self._lanes_of(value), value.dtype, pool.cell)
            stores = self._place(pointer, index).stores(words, self._cell_type(pool), aligned, self._suffix)
            yield from map(self._with_helper, stores)
            return
        place, dtype, lanes = self._element(pointer, index, value, aligned), value.dtype, self._lanes_of(value)
        if pointer.space == "global":
            yield from self._global_store(place, value, aligned)
            return
        cell = self._pools[pointer].cell
        if dtype.size >= cell.size:
            texts = self._recut(lanes, dtype, cell)
            yield from map("{} = {};".format, self._cells(pointer, place, len(texts)), texts)
            return
        # Another work-item may be storing the rest of the cell.
        kind = self._type(cell)
        for lane, (each, bit) in zip(lanes, self._parts_of_cells(pointer, place, value), strict=True):
            yield f"InterlockedAnd({each}, ~({kind}({dtype.bits.highest}u) << {bit}));"
            yield f"InterlockedOr({each}, {kind}({self._as(dtype.bits, lane, dtype)}) << {bit});"

    def _has_vector_cells(self, pointer: ir.Symbol) -> bool:
        return pointer.space == "local" and self._pools[pointer].cell_width > 1

    def _place(self, pointer: ir.Symbol, index: ir.Symbol | None = None) -> slang_teams.Place:
        pool, size = self._pools[pointer], pointer.dtype.size
        origin, elements = pool.origins.get(pointer, (pointer, 0))
        start = self._text(origin)
        if index is not None and index.literal is None:
            start = self._named(int32, self._moved(origin, index), "at")
        elif index is not None:
            elements += int(index.literal or 0)
        return slang_teams.Place(pool, self._pool_names[pool], start, size, elements * size)

    def _load_from_vectors(self, place: slang_teams.Place, value: ir.Symbol, aligned: bool) -> list[str]:
        pool, dtype, size = place.pool, value.dtype, value.dtype.size * value.width
        if aligned and size >= pool.cell_bytes:
            cells = {self._fresh("cell"): cell for cell in place.cells(size)}
            self._before += [f"let {name} = {cell};" for name, cell in cells.items()]
            words = [f"{name}.{lane}" for name in cells for lane in "xyzw"[: pool.cell_width]]
            return self._recut(words, pool.cell, dtype)
        if dtype.size >= pool.cell.size:
            return self._recut(place.lanes(size), pool.cell, dtype)
        parts = (f"{each.lanes(1)[0]} >> {each.bit}" for each in map(place.after, range(0, size, dtype.size)))
        return [self._as(dtype, f"{self._type(dtype.bits)}({part})", dtype.bits) for part in parts]

    def _with_helper(self, line: str) -> str:
        self._functions |= {name: each for name, each in slang_teams.helpers(self._suffix).items() if name in line}
        return line

    def _cooperation(self, statement: ir.Cooperation) -> str:
        result = ""
        if statement.result is not None:
            self._lanes[statement.result] = [result := self._fresh(statement.result.name)]
        operands = [*map(self._text, statement.operands)]
        if statement.action not in ("load", "store"):
            return self._with_helper(slang_teams.operation(statement, result, operands, self._suffix))
        place = self._place(statement.operands[0])
        return slang_teams.transfer(statement, result or operands[1], place, self._cell_type(place.pool))

    def _atomic(self, name: str, pointer: ir.Symbol, operands: Sequence[ir.Symbol]) -> str:
        if pointer.space == "global":
            dtype = pointer.dtype
            place = f"*({self._type(dtype)} *){self._text(pointer)}"
        else:
            dtype, (place,) = self._pools[pointer].cell, self._cells(pointer, self._text(pointer), 1)
        kind, old = self._type(dtype), self._fresh("old")
        texts = [f"{kind}({text})" for text in [*map(self._text, operands)] or ["1"]]
        function = "Add" if name == "increment" else name.title().replace("_", "")
        self._before += [f"{kind} {old};", f"Interlocked{function}({', '.join([place, *texts, old])});"]
        return self._as(pointer.dtype, old, dtype)

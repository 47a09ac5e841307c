"""The dialect Slang, from which its compiler makes SPIR-V for Vulkan and source for Metal.

Vectors are printed lane by lane, as GPUs compute them, and are whole only in aligned accesses to global memory.
A pointer to global memory is a 64-bit address, and any other is a position in a pool.
Slang is slow to resolve generic functions and casts, so the commonest stand in small functions of the kernel's own.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import cast

from anygpu.lang import intrinsics, ir, library
from anygpu.lang.accesses import accesses_in
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects import slang_teams
from anygpu.lang.dialects.pools import Pool, pools_of
from anygpu.lang.dialects.printer import COMPARISONS, Printer
from anygpu.lang.dtypes import DType, bool_, float32, float64, int32, uint32, uint64
from anygpu.lang.values import Value

#: A launch with more workgroups than this has rows of this many, since drivers may allow only 65,535 in a row.
ROW_GROUPS = 1 << 15

_ON_ANY_FLOAT = {
    **{name: f"{name}({{0}})" for name in ("floor", "ceil")},
    "fabs": "abs({0})",
    "native_divide": "{0} / {1}",
    "native_sqrt": "sqrt({0})",
    "native_rsqrt": "rsqrt({0})",
}
_ON_FLOAT32 = {f"native_{name}": f"{name}({{0}})" for name in ("exp", "exp2", "log", "log2")}
_ON_INTEGERS = {"min": "min({0}, {1})", "max": "max({0}, {1})"}
_WRITTEN = "// It may write to these buffers:"
_FORMS = {
    "group_id": f"int(group.x + group.y * {ROW_GROUPS}u)",
    "thread_id": "int(item.x)",
    # `f16tof32` would need float16 arithmetic, which older GPUs lack.
    "half_to_float": "unpackHalf2x16ToFloat(uint({0})).x",
    "select": "select({0}, {1}, {2})",
}
_LOGIC = {"&": "and({0}, {1})", "|": "or({0}, {1})", "^": "{0} != {1}"}


def _is_power_of_two(symbol: ir.Symbol) -> bool:
    fraction, exponent = math.frexp(symbol.literal or 0)
    return abs(fraction) == 0.5 and abs(exponent) < 100


def written_buffers(source: str) -> frozenset[int]:
    """The positions of the buffers that a printed kernel may write to."""
    return frozenset(map(int, re.findall(r"\d+", source[source.index(_WRITTEN) :].partition("\n")[0])))


class Slang(Printer):
    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        super().__init__(trace, capabilities, suffix)
        self._lanes: dict[ir.Symbol, list[str]] = {}
        self._uncut: dict[ir.Symbol, ir.Symbol] = {}
        self._labels: dict[ir.Escapable, str] = {}
        # Mesa's driver for CPUs is slower with cells that are vectors.
        self._pools = pools_of(trace, in_vectors=not capabilities.in_software)
        self._pool_names: dict[Pool, str] = {}
        #: The source of each function that is called, after those that it calls.
        self._functions: dict[str, list[str]] = {}
        #: The lines that the present statement needs before its own.
        self._before: list[str] = []

    def kernel(self, name: str, buffers: Sequence[ir.Symbol], parameters: Sequence[ir.Symbol]) -> str:
        fields, end = [], 0
        for number, buffer in enumerate(buffers):
            fields.append(f"uint64_t address{number}")
            self._lanes[buffer] = [self._named(uint64, f"address{number}", buffer.name)]
        for parameter in parameters:
            # As words, since narrower fields need features of their own.
            size = parameter.dtype.size
            start = end + -end % size
            end = start + size
            words = [f"word{number}" for number in range(start // 4, -(-end // 4))]
            if parameter.dtype is bool_:
                text = f"({words[0]} >> {start % 4 * 8} & 255u) != 0u"
            else:
                text = self._recut(words, uint32, parameter.dtype)[start % 4 // size]
            self._lanes[parameter] = [self._named(parameter.dtype, text, parameter.name)]
        # Slang gathers these into one struct. Of a struct that is given, it would copy the whole for each field.
        fields += [f"uint word{number}" for number in range(-(-end // 8) * 2)]
        shared = list(self._declare_pools())
        prologue, self._before = self._before, []
        body = self._block(self._trace.body)
        given = ["uint3 group : SV_GroupID", "uint3 item : SV_GroupThreadID", *(f"uniform {each}" for each in fields)]
        lines = [
            " ".join([_WRITTEN, *map(str, sorted(accesses_in(self._trace, buffers).written))]),
            *shared,
            *(line for function in self._functions.values() for line in function),
            f'[shader("compute")] [numthreads({self._trace.group_size}, 1, 1)]',
            f"void {name}{self._suffix}({', '.join(given)}) {{",
            *(f"  {line}" for line in prologue),
            *body,
            "}",
        ]
        return "\n".join(lines) + "\n"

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

    def _type(self, dtype: DType) -> str:
        self.uses_float64 |= dtype is float64
        plain = {bool_: "bool", int32: "int", uint32: "uint", float32: "float", float64: "double"}
        return plain.get(dtype) or f"{dtype.name}_t"

    def _held_as(self, symbol: ir.Symbol) -> DType:
        return uint64 if symbol.space == "global" else int32 if symbol.space else symbol.dtype

    def _type_of(self, symbol: ir.Symbol) -> str:
        return self._type(self._held_as(symbol))

    def _literal(self, symbol: ir.Symbol) -> str:
        number, dtype, kind = cast(float, symbol.literal), symbol.dtype, self._type(symbol.dtype)
        if dtype is bool_:
            return "true" if number else "false"
        if dtype is float32:
            (number,) = struct.unpack("f", struct.pack("f", number))
        if dtype is int32 and number > dtype.lowest:
            return f"({number})" if number < 0 else str(number)
        if dtype is float32 and (1e-30 < abs(number) < 1e30 or repr(number) == "0.0"):
            return f"({number:#.9g}f)" if number < 0 else f"{number:#.9g}f"
        if dtype.is_float:
            bits = int.from_bytes(struct.pack("<d" if dtype is float64 else "<f", number), "little")
            return f"bit_cast<{kind}>({bits:#x}u{'ll' * (dtype is float64)})"
        text = f"{int(number) % (1 << 8 * dtype.size)}u{'ll' * (dtype.size == 8)}"
        return text if dtype in (uint32, uint64) else f"{kind}({text})"

    def _unrolling(self, count: int) -> str:
        return "[loop]" if count == 1 else f"[unroll({count})]" if count else "[unroll]"

    def _lanes_of(self, symbol: ir.Symbol) -> list[str]:
        return self._lanes.get(symbol) or [super()._text(symbol)] * symbol.width

    def _text(self, symbol: ir.Symbol) -> str:
        return self._lanes_of(symbol)[0]

    def _fresh(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}_{self._counts[name] - 1}"

    def _named(self, dtype: DType, text: str, name: str = "t", *, is_constant: bool = True) -> str:
        name = self._fresh(name)
        # Slang would try to evaluate a `const`, and gives up with an error on a long chain of them.
        self._before.append(f"{'let' if is_constant else 'var'} {name}: {self._type(dtype)} = {text};")
        return name

    def _helper(self, name: str, result: str, body: str, *kinds: str, is_opaque: bool = False) -> str:
        """Names a function of `a`, `b` and `c`. Slang inlines it, unless it is opaque; then only the driver does."""
        name, signature = name + self._suffix, ", ".join(map("{} {}".format, kinds, "abc"))
        self._functions[name] = [f"{'' if is_opaque else '[ForceInline] '}{result} {name}({signature}) {{ {body}; }}"]
        return name

    def _on_floats(self, name: str, form: str, dtype: DType, texts: list[str], *, is_opaque: bool = False) -> str:
        kind = self._type(dtype)
        function = self._helper(f"{name}_{kind}", kind, f"return {form}", *[kind] * len(texts), is_opaque=is_opaque)
        return f"{function}({', '.join(texts)})"

    def _as(self, dtype: DType, text: str, source: DType) -> str:
        """Converts between integers, and else keeps the bits."""
        if dtype is source:
            return text
        kind = self._type(dtype)
        return f"bit_cast<{kind}>({text})" if dtype.is_float or source.is_float else f"{kind}({text})"

    def _recut(self, lanes: list[str], source: DType, target: DType) -> list[str]:
        """The same bits in lanes of another type."""
        if source.size == target.size:
            return [self._as(target, lane, source) for lane in lanes]
        lanes, kind = [self._as(source.bits, lane, source) for lane in lanes], self._type(target.bits)
        if source.size > target.size:
            shifts = range(0, 8 * source.size, 8 * target.size)
            cut = [f"{kind}({lane} >> {shift})" for lane in lanes for shift in shifts]
        else:
            count = target.size // source.size
            parts = [f"{kind}({lane}) << {8 * source.size * (at % count)}" for at, lane in enumerate(lanes)]
            cut = [f"{kind}({' | '.join(parts[at : at + count])})" for at in range(0, len(parts), count)]
        return [self._as(target, lane, target.bits) for lane in cut]

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        lines = list(self._own_lines(statement))
        before, self._before = self._before, []
        yield from before + lines

    def _own_lines(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(result, "spread", (value,)):
                self._lanes[result] = self._lanes_of(value) * result.width
            case ir.Let(result, "join", parts):
                self._lanes[result] = [lane for part in parts for lane in self._lanes_of(part)]
            case ir.Let(result, "lanes", (value,), chosen):
                self._lanes[result] = [self._lanes_of(value)[lane] for lane in cast(tuple[int, ...], chosen)]
            case ir.Let(result, "load", (pointer, index, valid), aligned):
                zero = f"{self._type_of(result)}(0)"
                self._lanes[result] = [self._named(result.dtype, zero, is_constant=False) for _ in range(result.width)]
                self._before.append(f"if ({self._text(valid)}) {{")
                loaded = self._load(pointer, index, result, bool(aligned))
                yield from (f"  {name} = {text};" for name, text in zip(self._lanes[result], loaded, strict=True))
                yield "}"
            case ir.Let(result, "function", _, name) if name in intrinsics.ACROSS_LANES:
                lines, self._lanes[result] = self._expanded(library.DEFINITIONS[str(name)], statement, whole=True)
                yield from lines
            case ir.Let(result, _, _, _, mutable):
                named = partial(self._named, self._held_as(result), is_constant=not (mutable or result.space))
                self._lanes[result] = [named(text, result.name) for text in self._values(statement)]
            case ir.Assign(variable, value):
                pairs = zip(self._lanes_of(variable), self._lanes_of(value), strict=True)
                yield from (f"{name} = {text};" for name, text in pairs)
            case ir.Store(pointer, index, value, aligned):
                yield from self._store(pointer, index, value, aligned)
            case ir.Cooperation():
                yield self._cooperation(statement)
            case ir.Escapable(body):
                label = self._labels[statement] = f"end{len(self._labels)}"
                yield from [f"{label}: for (;;) {{", *self._block(body), "  break;", "}"]
            case ir.Escape(target):
                yield f"break {self._labels[target]};"
            case ir.Fence():
                yield "AllMemoryBarrier();"
            case ir.Barrier(orders_global):
                yield f"{'All' if orders_global else 'Group'}MemoryBarrierWithGroupSync();"
            case ir.Prefetch() | ir.FreeRegisters():
                pass
            case _:
                yield from super()._statement(statement)

    def _values(self, let: ir.Let) -> list[str]:
        """The text of each lane."""
        result, operands = let.result, let.operands
        if let.operation == "load":
            return self._load(operands[0], operands[1], result, bool(let.detail))
        if let.operation == "atomic":
            return [self._atomic(str(let.detail), operands[0], operands[1:])]
        if let.operation == "reinterpret":
            # Words that are cut and joined again stay whole, so that nothing waits for their load before their store.
            source = self._uncut[result] = self._uncut.get(operands[0], operands[0])
            return self._recut(self._lanes_of(source), source.dtype, result.dtype)
        if any(each.space for each in (result, *operands)) and let.operation not in ("copy", "select"):
            return [self._pointer_arithmetic(let)]
        lanes = [self._lanes_of(each) * (result.width // each.width) for each in operands]
        return [self._expression(let, [each[lane] for each in lanes]) for lane in range(result.width)]

    def _expression(self, let: ir.Let, texts: list[str]) -> str:
        operation, kind = let.operation, self._type_of(let.result)
        dtype = let.operands[-1].dtype if let.operands else int32
        match operation:
            case "multiply_add" if not dtype.is_float:
                return super()._expression(let, texts)
            case "multiply_add":
                return self._on_floats("fused", "fma(a, b, c)", dtype, texts)
            case _ if operation in _FORMS:
                return _FORMS[operation].format(*texts)
            case "function":
                return self._function(str(let.detail), let, texts)
            case "float_to_half" if self._capabilities.rounds_to_half:
                return f"bit_cast<uint16_t>(half({texts[0]}))"
            case "float_to_half":
                return self._call(operation, library.exact.float_to_half, let, texts)
            case "convert":
                through_word = dtype.is_float and let.result.dtype.size < 4
                return f"{kind}(int({texts[0]}))" if through_word else f"{kind}({texts[0]})"
            case "/" if dtype.is_float and not _is_power_of_two(let.operands[1]):
                return self._call("divide", library.exact.divide, let, texts)
            case "+" | "-" if dtype.is_float:
                # Slang would take x - x for 0, and x + 0 for x. That is wrong for infinities, NaN and -0.
                name = "sum" if operation == "+" else "difference"
                return self._on_floats(name, f"a {operation} b", dtype, texts, is_opaque=True)
            case "%" if dtype.kind == "signed":
                # Vulkan leaves the remainder of a negative number open.
                return "{0} - {0} / {1} * {1}".format(*texts)
            case "<<" | ">>":
                # As in C, narrow numbers are widened first. As in OpenCL, the count wraps around.
                wide, last = ("int", 31) if dtype.size < 4 else (kind, 8 * dtype.size - 1)
                known = let.operands[1].literal
                count = f"(int({texts[1]}) & {last})" if known is None else int(known) & last
                return f"{kind}({wide}({texts[0]}) {operation} {count})"
            case _ if dtype is bool_ and operation in _LOGIC:
                return _LOGIC[operation].format(*texts)
            case _ if dtype is bool_ and operation in COMPARISONS | {"+", "-", "*"}:
                return f"bool(int({texts[0]}) {operation} int({texts[1]}))"
        return super()._expression(let, texts)

    def _function(self, name: str, let: ir.Let, texts: list[str]) -> str:
        dtype = let.operands[0].dtype
        forms = _ON_ANY_FLOAT if dtype.is_float else {} if dtype is bool_ else _ON_INTEGERS
        if form := forms.get(name) or (dtype is float32 and _ON_FLOAT32.get(name)):
            return form.format(*texts)
        if name == "fma" and not self._capabilities.splits_fma:
            return self._on_floats("fused", "fma(a, b, c)", dtype, texts)
        definition = library.DEFINITIONS.get(name) or partial(library.CONVERSIONS[name], let.result.dtype)
        return self._call(name, definition, let, texts)

    def _call(self, name: str, definition: Callable[..., Value], let: ir.Let, texts: list[str]) -> str:
        name = "_".join([name, *dict.fromkeys(each.dtype.name for each in (*let.operands, let.result))]) + self._suffix
        if name not in self._functions:
            body, (result,) = self._expanded(definition, let, whole=False)
            signature = ", ".join(f"{self._type_of(each)} operand{at}" for at, each in enumerate(let.operands))
            self._functions[name] = [f"{self._type_of(let.result)} {name}({signature}) {{", *body]
            self._functions[name] += [f"  return {result};", "}"]
        return f"{name}({', '.join(texts)})"

    def _expanded(self, definition: Callable[..., Value], let: ir.Let, *, whole: bool) -> tuple[list[str], list[str]]:
        """The lines of a definition and its result: for the statement's own operands, or else for one lane's."""
        operands = [Value(each.dtype, each.width if whole else 1) for each in let.operands]
        for at, (operand, given) in enumerate(zip(operands, let.operands, strict=True)):
            self._lanes[operand] = self._lanes_of(given) if whole else [f"operand{at}"]
        with ir.tracing(self._trace.group_size) as trace:
            result = definition(*operands).to(let.result.dtype).spread(let.result.width if whole else 1)
        before, self._before = self._before, []
        lines, self._before = self._block(trace.body), before
        return lines, self._lanes_of(result)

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

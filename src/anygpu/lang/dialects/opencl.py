"""The dialect OpenCL C 1.2."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import cast

from anygpu.lang import ir
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dialects import opencl_builtins
from anygpu.lang.dialects.opencl_builtins import Builtin
from anygpu.lang.dialects.printer import COMPARISONS, Printer
from anygpu.lang.dtypes import DType, bool_, float64

_SIGNED = {1: "char", 2: "short", 4: "int", 8: "long"}
#: Of the operands' texts, the result's type, and its count of lanes if it is a vector.
_FORMS = {
    "group_id": "get_group_id(0)",
    "thread_id": "get_local_id(0)",
    "address": "(uint)(size_t){0}",
    "cast_pointer": "({type}){0}",
    "reinterpret": "as_{type}({0})",
    "half_to_float": "vload_half{lanes}(0, (const __private half *)&{0})",
}


def _suffix(width: int) -> str:
    return str(width) if width > 1 else ""


def _by_f16c(narrows: bool, result: str, value: str, width: int) -> str:
    """A vector register takes nothing shorter than a word."""
    assembly = f'__asm__("{"vcvtps2ph $0," if narrows else "vcvtph2ps"} %1, %0" : "=x"({{}}) : "x"({{}}));'.format
    if width > 1:
        return assembly(result, value)
    if narrows:
        return f"{{ uint word; {assembly('word', value)} {result} = (ushort)word; }}"
    return assembly(result, f"(uint){value}")


def _tail_padding(parameters: Sequence[ir.Symbol]) -> int:
    end = 0
    for parameter in parameters:
        end += -end % parameter.dtype.size + parameter.dtype.size
    return -end % 8


def _negated(let: ir.Let) -> ir.Symbol | None:
    """What the statement negates, in any of the forms that a compiler reduces to a negation."""
    match let.operation, let.operands:
        case "negate", (value,):
            return value
        case "*" | "/", (value, factor) if factor.literal == -1:
            return value
        case "*", (factor, value) if factor.literal == -1:
            return value
    return None


class OpenCL(Printer):
    """A vector of bool is OpenCL's mask: an int vector of 0 and -1."""

    def __init__(self, trace: ir.Trace, capabilities: Capabilities, suffix: str) -> None:
        super().__init__(trace, capabilities, suffix)
        self._negates_bits = capabilities.shares_negations and trace.has_barrier
        self._labels: dict[ir.Escapable, str] = {}
        self._typedefs: dict[str, str] = {}
        self._builtins: list[Builtin] = []

    def kernel(self, name: str, buffers: Sequence[ir.Symbol], parameters: Sequence[ir.Symbol]) -> str:
        fields, signature, prologue = [], [], []
        for buffer in buffers:
            declaration, label = self._declare(buffer), self._names[buffer]
            fields.append(f"long {label}_offset;")
            signature.append(f"__global char *{label}_base")
            prologue.append(f"{declaration} = ({self._type_of(buffer)})({label}_base + given.{label}_offset);")
        for parameter in parameters:
            declaration, label = self._declare(parameter), self._names[parameter]
            fields.append(f"{self._stored_type(parameter.dtype)} {label};")
            prologue.append(f"const {declaration} = given.{label};")
        if self._capabilities.through_spirv:
            # Mesa 22 leaves the padding at a struct's end out of its size.
            fields += [f"char padding_{number};" for number in range(_tail_padding(parameters))]
        for array in self._trace.arrays:
            self._declare(array.pointer)
            element = f"__{array.pointer.space} {self._stored_type(array.pointer.dtype)}"
            alignment = f"__attribute__((aligned({array.alignment})))"
            prologue.append(f"{element} {self._names[array.pointer]}[{array.length}] {alignment};")
        body = self._block(self._trace.body)
        required = dict.fromkeys(builtin.kernel_attribute for builtin in self._builtins if builtin.kernel_attribute)
        lines = [
            *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if self.uses_float64 else []),
            *dict.fromkeys(builtin.preamble for builtin in self._builtins if builtin.preamble),
            *self._typedefs.values(),
            "typedef struct {",
            *(f"  {field}" for field in fields),
            f"}} Given{self._suffix};",
            *(f"__attribute__(({attribute}))" for attribute in required),
            f"__kernel __attribute__((reqd_work_group_size({self._trace.group_size}, 1, 1)))",
            f"void {name}{self._suffix}({', '.join(signature)}, const Given{self._suffix} given) {{",
            *(f"  {line}" for line in prologue),
            *body,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def _stored_type(self, dtype: DType) -> str:
        if dtype.is_float and not dtype.is_narrow:
            self.uses_float64 |= dtype is float64
            return "double" if dtype is float64 else "float"
        return _SIGNED[dtype.size] if dtype.kind == "signed" else "u" + _SIGNED[dtype.size]

    def _type_of(self, symbol: ir.Symbol) -> str:
        if symbol.space:
            return f"__{symbol.space} {self._stored_type(symbol.dtype)} *"
        if symbol.dtype is bool_:
            return f"int{symbol.width}" if symbol.width > 1 else "bool"
        return self._stored_type(symbol.dtype) + _suffix(symbol.width)

    def _literal(self, symbol: ir.Symbol) -> str:
        number, dtype, c_type = cast(float, symbol.literal), symbol.dtype, self._type_of(symbol)
        if dtype is bool_:
            text = str(-int(number) if symbol.width > 1 else int(number))
        elif dtype.is_float:
            if dtype is not float64:
                (number,) = struct.unpack("f", struct.pack("f", number))
            if math.isfinite(number):
                text = repr(number) if dtype is float64 else f"{number:#.9g}f"
            else:
                text = "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
        elif number == dtype.lowest < 0:
            # C reads the lowest integer as the negation of one that does not fit.
            text = f"{number + 1}{'L' * (dtype.size == 8)} - 1"
        else:
            text = f"{number}{'U' * (dtype.kind == 'unsigned')}{'L' * (dtype.size == 8)}"
        plain = c_type in ("int", "uint", "float") and "-" not in text
        return text if plain else f"(({c_type})({text}))"

    def _unrolling(self, count: int) -> str:
        return f"#pragma unroll {count or ''}".rstrip()

    def _has_f16c(self, value: ir.Symbol) -> bool:
        """Every CPU with AVX2 converts float16 in one instruction. PoCL's library takes several times as long."""
        return value.width in (1, 8) and self._capabilities.byte_permutes

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        text = self._text
        match statement:
            case ir.Let(result, "float_to_half" | "half_to_float" as operation, (value,)) if self._has_f16c(value):
                yield f"{self._declare(result)};"
                yield _by_f16c(operation == "float_to_half", text(result), text(value), value.width)
            case ir.Let(result, "float_to_half", (value,)):
                yield f"{self._declare(result)};"
                yield f"vstore_half{_suffix(value.width)}_rte({text(value)}, 0, (__private half *)&{text(result)});"
            case ir.Let(result, "pack_bfloat16", (high, low)):
                # Not volatile, so that the compiler may move it and drop it like any arithmetic.
                yield f"{self._declare(result)};"
                operands = f'"=r"({text(result)}) : "f"({text(high)}), "f"({text(low)})'
                yield f'__asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : {operands});'
            case ir.Let(result, "permute_bytes", (first, second), mnemonic):
                yield f"{self._declare(result)};"
                operands = f'"=x"({text(result)}) : "x"({text(first)}), "x"({text(second)})'
                yield f'__asm__("{mnemonic} %2, %1, %0" : {operands});'
            case ir.Escapable(body):
                label = self._labels[statement] = f"end{len(self._labels)}"
                yield from ["{", *self._block(body), f"}} {label}:;"]
            case ir.Escape(target):
                yield f"goto {self._labels[target]};"
            case ir.Fence():
                yield "mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
            case ir.Prefetch() | ir.FreeRegisters() if not self._gives_hints:
                pass
            case ir.Prefetch(pointer):
                # PoCL ignores OpenCL's own `prefetch`.
                yield "#ifdef __clang__"
                yield f"__builtin_prefetch((const void *)(size_t){text(pointer)}, 0, 2);"
                yield "#endif"
            case ir.FreeRegisters():
                yield "#if defined(__x86_64__) && defined(__AVX__) && !defined(__AVX512F__)"
                yield '__asm__ volatile("" ::: {});'.format(", ".join(f'"xmm{number}"' for number in range(16)))
                yield "#endif"
            case ir.Barrier(orders_global):
                yield f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * orders_global});"
            case ir.Assembly():
                yield from self._assembly(statement)
            case _:
                yield from super()._statement(statement)

    def _element(self, pointer: ir.Symbol, index: ir.Symbol, value: ir.Symbol, aligned: bool) -> str:
        c_type, address = self._type_of(value), f"{self._text(pointer)} + {self._text(index)}"
        if self._trace.puns_types and value.width == 1:
            # Vectors may alias anything as they are.
            alias = f"any_{c_type}{self._suffix}"
            self._typedefs[alias] = f"typedef {c_type} __attribute__((may_alias)) {alias};"
            return f"*(__{pointer.space} {alias} *)({address})"
        if c_type == self._stored_type(pointer.dtype):
            return f"{self._text(pointer)}[{self._text(index)}]"
        if aligned:
            return f"*(__{pointer.space} {c_type} *)({address})"
        # PoCL builds vloadn and vstoren from small pieces, which its optimiser often fails to join again.
        attributes = f"__attribute__((packed, aligned({value.dtype.size})))"
        self._typedefs[c_type] = f"typedef struct {attributes} {{ {c_type} lanes; }} unaligned_{c_type}{self._suffix};"
        return f"((__{pointer.space} unaligned_{c_type}{self._suffix} *)({address}))->lanes"

    def _expression(self, let: ir.Let, texts: list[str]) -> str:
        result, operands, name = let.result, let.operands, cast(str, let.detail)
        c_type, width = self._type_of(result), result.width
        if self._negates_bits and result.dtype.is_float and (negated := _negated(let)) is not None:
            bits = self._stored_type(result.dtype.bits)
            # Launches have one dimension. With a constant, the compiler would see the negation again.
            sign = f"(({bits})get_work_dim() << {8 * result.dtype.size - 1})"
            return f"as_{c_type}(as_{bits}{_suffix(width)}({self._text(negated)}) ^ {sign})"
        match let.operation:
            case operation if operation in _FORMS:
                return _FORMS[operation].format(*texts, type=c_type, lanes=_suffix(width))
            case operation if operation in COMPARISONS and width > 1 and operands[0].dtype.size != 4:
                return f"convert_int{width}({super()._expression(let, texts)})"
            case "function":
                return self._call(opencl_builtins.FUNCTIONS[name], c_type, texts)
            case "atomic":
                return self._call(opencl_builtins.atomic(name, result.dtype.size), c_type, texts)
            case "matrix":
                return self._call(opencl_builtins.MATRIX_INSTRUCTIONS[name], c_type, texts)
            case "convert":
                return f"convert_{c_type}({texts[0]})" if width > 1 else f"({c_type}){texts[0]}"
            case "spread":
                return f"({c_type})({texts[0]} ? -1 : 0)" if result.dtype is bool_ else f"({c_type})({texts[0]})"
            case "join":
                is_flag = [each.dtype is bool_ and each.width == 1 for each in operands]
                parts = (f"-(int){text}" if flag else text for text, flag in zip(texts, is_flag, strict=True))
                return f"({c_type})({', '.join(parts)})"
            case "lanes":
                return f"{texts[0]}.s{''.join(f'{lane:x}' for lane in cast(tuple[int, ...], let.detail))}"
            case "select" if operands[0].width > 1:
                size = 4 if result.dtype is bool_ else result.dtype.size
                mask = texts[0] if size == 4 else f"convert_{_SIGNED[size]}{width}({texts[0]})"
                return f"select({texts[2]}, {texts[1]}, {mask})"
            case "load":
                text = self._element(operands[0], operands[1], result, bool(let.detail))
                return f"{texts[2]} ? {text} : ({c_type})(0)" if len(texts) > 2 else text
        return super()._expression(let, texts)

    def _call(self, builtin: Builtin, c_type: str, texts: list[str]) -> str:
        self._builtins.append(builtin)
        typed = [f"as_{wanted}({text})" for wanted, text in zip(builtin.operand_types, texts, strict=False)]
        arguments = [*typed, *texts[len(typed) :], *map(str, builtin.constants)]
        return f"{builtin.name.format(c_type)}({', '.join(arguments)})"

    def _assembly(self, statement: ir.Assembly) -> Iterator[str]:
        def operand(symbol: ir.Symbol, mode: str = "") -> str:
            wide = symbol.space or symbol.dtype.size == 8
            register = "l" if wide else "f" if symbol.dtype.is_float else "h" if symbol.dtype.size == 2 else "r"
            return f'"{mode}{register}"({"(ulong)" * bool(symbol.space)}{self._text(symbol)})'

        for result in statement.results:
            yield f"{self._declare(result)};"
        outputs = [operand(result, "=") for result in statement.results]
        outputs += [operand(variable, "+") for variable in statement.updated]
        inputs = [operand(value) for value in statement.inputs]
        clobbers = ' : "memory"' * statement.touches_memory
        template = statement.template.replace("\n", "\\n")
        yield f'__asm__ volatile("{template}" : {", ".join(outputs)} : {", ".join(inputs)}{clobbers});'

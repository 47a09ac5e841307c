"""OpenCL C's spelling of the tables in `anygpu.lang.intrinsics`."""

from __future__ import annotations

from typing import NamedTuple

from anygpu.lang import intrinsics


class Builtin(NamedTuple):
    #: `{}` stands for the type of the result.
    name: str
    #: The C types as which it takes the bits of its first operands.
    operand_types: tuple[str, ...] = ()
    #: Arguments that follow the operands.
    constants: tuple[int, ...] = ()
    #: A line that must precede the kernel, and an attribute that the kernel must have.
    preamble: str = ""
    kernel_attribute: str = ""


def _amd(name: str, operand_type: str, constants: tuple[int, ...] = ()) -> Builtin:
    preamble = "#pragma OPENCL EXTENSION cl_khr_fp16 : enable" if operand_type.startswith("half") else ""
    return Builtin(f"__builtin_amdgcn_{name}", (operand_type, operand_type), constants, preamble)


def _intel(kind: str, a_type: str, lanes: int) -> Builtin:
    name = f"intel_sub_group_{kind}_{kind}_matrix_mad_k16"
    # Older compilers have the function but do not declare it.
    declaration = f"float8 __attribute__((overloadable)) {name}({a_type} a, int8 b, float8 sums);"
    return Builtin(name, (a_type, "int8"), (), declaration, f"intel_reqd_sub_group_size({lanes})")


def atomic(name: str, size: int) -> Builtin:
    name = {"increment": "inc", "exchange": "xchg", "compare_exchange": "cmpxchg"}.get(name, name)
    if size == 4:
        return Builtin(f"atomic_{name}")
    return Builtin(f"atom_{name}", preamble="#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable")


FUNCTIONS = {name: Builtin(name) for name in intrinsics.FUNCTIONS} | {
    "convert_saturating": Builtin("convert_{}_sat"),
    "convert_to_nearest": Builtin("convert_{}_rte"),
    "convert_toward_zero": Builtin("convert_{}_rtz"),
}

#: MFMA can pass one lane's operands to others, which these turn off.
_NO_BROADCAST = 0, 0, 0
#: As assembly, since a PoCL that is built for distribution targets a processor for which Clang refuses the built-in.
_BFLOAT16_DOTS = (
    "#define bfloat16_dots(a, b, c) ({ __typeof__((c) + (c)) sums = c; "
    '__asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); sums; })'
)
MATRIX_INSTRUCTIONS = {
    "vdpbf16ps": Builtin("bfloat16_dots", preamble=_BFLOAT16_DOTS),
    "wmma.rdna3.float16": _amd("wmma_f32_16x16x16_f16_w32", "half16"),
    "wmma.rdna3.bfloat16": _amd("wmma_f32_16x16x16_bf16_w32", "short16"),
    "wmma.rdna4.float16": _amd("wmma_f32_16x16x16_f16_w32_gfx12", "half8"),
    "wmma.rdna4.bfloat16": _amd("wmma_f32_16x16x16_bf16_w32_gfx12", "short8"),
    "mfma.16x16x16.float16": _amd("mfma_f32_16x16x16f16", "half4", _NO_BROADCAST),
    "mfma.16x16x16.bfloat16": _amd("mfma_f32_16x16x16bf16_1k", "short4", _NO_BROADCAST),
    "mfma.16x16x8.bfloat16": _amd("mfma_f32_16x16x8bf16", "short2", _NO_BROADCAST),
    "mfma.16x16x4.float32": _amd("mfma_f32_16x16x4f32", "float", _NO_BROADCAST),
    "dpas.8x8x16.float16": _intel("f16", "int8", lanes=8),
    "dpas.8x8x16.bfloat16": _intel("bf16", "int8", lanes=8),
    "dpas.8x16x16.float16": _intel("f16", "short8", lanes=16),
    "dpas.8x16x16.bfloat16": _intel("bf16", "short8", lanes=16),
}

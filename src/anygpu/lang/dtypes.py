"""Element types. float16, bfloat16 and float8 exist only in memory: kernels compute on them as float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from anygpu.lang.formulas import Formula, applied

Number = bool | int | float


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    size: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        """Pickles as its name in this module, since types are compared by identity."""
        return "bool_" if self.kind == "bool" else self.name

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_half(self) -> bool:
        return self.is_float and self.size == 2

    @cached_property
    def is_narrow(self) -> bool:
        """Whether it is a float that exists only in memory."""
        return self.is_float and self.size < 4

    @cached_property
    def computed_as(self) -> DType:
        return float32 if self.is_narrow or self in (tfloat32, float32_pieces) else self

    @cached_property
    def bits(self) -> DType:
        """The unsigned type of the same size."""
        return {1: uint8, 2: uint16, 4: uint32, 8: uint64}[self.size]

    @cached_property
    def lowest(self) -> Number:
        if self.is_float:
            return float("-inf")
        return -(1 << (8 * self.size - 1)) if self.kind == "signed" else 0

    @cached_property
    def highest(self) -> Number:
        if self.is_float:
            return float("inf")
        return 1 if self.kind == "bool" else self.lowest + (1 << 8 * self.size) - 1

    def convert(self, number: Number) -> Number:
        """The Python number that this type holds for `number`; integers wrap around."""
        if self.kind == "bool":
            return bool(number)
        if isinstance(number, Formula):
            return applied(self.convert, number)
        if self.is_float:
            return float(number)
        return (int(number) - self.lowest) % (1 << 8 * self.size) + self.lowest


@dataclass(frozen=True, eq=False, repr=False)
class Float8(DType):
    fraction_bits: int
    bias: int
    #: The code, without its sign, for a number that is too large: the largest one, infinity or NaN.
    overflow: int


bool_ = DType("bool", "bool", 1)
int8 = DType("int8", "signed", 1)
int16 = DType("int16", "signed", 2)
int32 = DType("int32", "signed", 4)
int64 = DType("int64", "signed", 8)
uint8 = DType("uint8", "unsigned", 1)
uint16 = DType("uint16", "unsigned", 2)
uint32 = DType("uint32", "unsigned", 4)
uint64 = DType("uint64", "unsigned", 8)
float16 = DType("float16", "float", 2)
bfloat16 = DType("bfloat16", "float", 2)
float32 = DType("float32", "float", 4)
float64 = DType("float64", "float", 8)
float8_e4m3fn = Float8("float8_e4m3fn", "float", 1, fraction_bits=3, bias=7, overflow=0x7E)
float8_e5m2 = Float8("float8_e5m2", "float", 1, fraction_bits=2, bias=15, overflow=0x7C)
#: These two have one zero, and NaN in the place of the other.
float8_e4m3fnuz = Float8("float8_e4m3fnuz", "float", 1, fraction_bits=3, bias=8, overflow=0x80)
float8_e5m2fnuz = Float8("float8_e5m2fnuz", "float", 1, fraction_bits=2, bias=16, overflow=0x80)
#: Powers of two, without a sign.
float8_e8m0fnu = Float8("float8_e8m0fnu", "float", 1, fraction_bits=0, bias=127, overflow=0xFF)
#: float32 whose products may keep only 11 bits of each operand. It asks for a schedule; no memory has this type.
tfloat32 = DType("tfloat32", "float", 4)
#: float32 that is multiplied in two pieces. It too only names schedules.
float32_pieces = DType("float32_pieces", "float", 4)

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64)
#: Only generated loops take these.
FLOAT8 = (float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, float8_e5m2fnuz, float8_e8m0fnu)

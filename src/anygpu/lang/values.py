"""Scalars and vectors. Python's operators on them record statements in the current trace.

Operands must share a dtype; Python numbers adopt it, and scalars spread over vectors. `//` and `%` are C's:
they truncate, and the caller rules out a zero divisor.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from anygpu.lang import intrinsics, ir
from anygpu.lang.dtypes import DType, Number, bfloat16, bool_, float32, int32, uint16, uint32

WIDTHS = (1, 2, 4, 8, 16)
#: The operations that only move a vector's bits, or need it whole.
_ON_WHOLE_VECTORS = frozenset({"copy", "spread", "join", "lanes", "reinterpret", "load", "matrix", "permute_bytes"})


def _binary(operation: ir.Operation, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = unify(other, self) if reflected else unify(self, other)
        folded = None if left.dtype.is_float else _fold(operation, left, right)
        return let(left.dtype, left.width, operation, left, right) if folded is None else folded

    return method


def _comparison(operation: ir.Operation) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        left, right = unify(self, other)
        return let(bool_, left.width, operation, left, right)

    return method


class Value(ir.Symbol):
    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", reflected=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("/"), _binary("/", reflected=True)
    __mod__, __rmod__ = _binary("%"), _binary("%", reflected=True)
    __and__, __rand__ = _binary("&"), _binary("&", reflected=True)
    __or__, __ror__ = _binary("|"), _binary("|", reflected=True)
    __xor__, __rxor__ = _binary("^"), _binary("^", reflected=True)
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", reflected=True)
    __rshift__, __rrshift__ = _binary(">>"), _binary(">>", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    # `==` keeps its Python meaning, so that values can key dictionaries.
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Value:
        return let(self.dtype, self.width, "negate", self)

    def __invert__(self) -> Value:
        return let(self.dtype, self.width, "not" if self.dtype is bool_ else "invert", self)

    def __bool__(self) -> bool:
        raise ir.KernelError("a kernel value has no truth while tracing; use `when` or `where`")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Value:
        if isinstance(lanes, slice):
            lanes = range(self.width)[lanes]
        chosen = (lanes,) if isinstance(lanes, int) else tuple(lanes)
        if self.width == 1 or chosen == tuple(range(self.width)):
            return self.spread(len(chosen))
        return let(self.dtype, len(chosen), "lanes", self, detail=chosen)

    def spread(self, width: int) -> Value:
        if width == self.width:
            return self
        if self.width != 1:
            raise ir.KernelError(f"cannot combine vectors of {self.width} and {width} lanes")
        if self.literal is not None:
            return literal(self.literal, self.dtype, width)
        return let(self.dtype, width, "spread", self)

    def to(self, dtype: DType) -> Value:
        """Convert. A half-precision `dtype` rounds to it and gives the result as float32."""
        if dtype is bfloat16 and ir.current_trace().packs_bfloat16:
            wide = self.to(float32)
            return vector([_packed_bfloat16(0, wide[lane]) for lane in range(self.width)]).view(float32)
        if dtype.is_half:
            return decode_half(encode_half(self.to(float32), dtype), dtype)
        if dtype is self.dtype:
            return self
        if self.literal is not None and not self.dtype.is_float:
            return literal(self.literal, dtype, self.width)
        if dtype is bool_:
            return self.differs(0)
        if self.dtype is bool_:
            return where(self, literal(1, dtype), 0)
        return let(dtype, self.width, "convert", self)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type, in as many lanes as they fill."""
        if dtype is self.dtype:
            return self
        width, remainder = divmod(self.width * self.dtype.size, dtype.size)
        if remainder:
            raise ir.KernelError(f"{self.width} lanes of {self.dtype} do not fill a {dtype}")
        return let(dtype, width, "reinterpret", self)


Operand = Value | Number
Int = Value | int


def let(dtype: DType, width: int, operation: ir.Operation, *operands: ir.Symbol, detail: object = None) -> Value:
    if width not in WIDTHS:
        raise ir.KernelError(f"vectors have one of {WIDTHS} lanes, not {width}")
    trace = ir.current_trace()
    if operation == "function":
        trace.functions.add((str(detail), dtype))
    if trace.safeguards and ir.Safeguard.NO_VECTORS in trace.safeguards and _has_lanes(width, operation, detail):
        by_lane = ([_lane(operand, lane) for operand in operands] for lane in range(width))
        return vector([let(dtype, 1, operation, *scalars, detail=detail) for scalars in by_lane])
    result = Value(dtype, width)
    trace.emit(ir.Let(result, operation, operands, detail), operands, (result,))
    return result


def _has_lanes(width: int, operation: ir.Operation, detail: object) -> bool:
    return width > 1 and operation not in _ON_WHOLE_VECTORS and detail not in intrinsics.ACROSS_LANES


def _lane(operand: ir.Symbol, lane: int) -> ir.Symbol:
    if operand.literal is not None:
        return literal(operand.literal, operand.dtype)
    return operand if operand.width == 1 else let(operand.dtype, 1, "lanes", operand, detail=(lane,))


def literal(number: Number, dtype: DType, width: int = 1) -> Value:
    value = Value(dtype.computed_as, width)
    value.literal = dtype.convert(number)
    return value


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    if isinstance(operand, Value):
        return operand
    default = bool_ if isinstance(operand, bool) else int32 if isinstance(operand, int) else float32
    if dtype is not None and isinstance(operand, float) and not dtype.is_float:
        raise ir.KernelError(f"cannot combine {dtype} with {operand}; convert with .to()")
    return literal(operand, dtype or default)


def unify(*operands: Operand) -> list[Value]:
    """The operands as values of one dtype and one width."""
    dtype = next((operand.dtype for operand in operands if isinstance(operand, Value)), None)
    values = [as_value(operand, dtype) for operand in operands]
    if any(value.dtype is not values[0].dtype for value in values):
        raise ir.KernelError(f"cannot combine {' and '.join(v.dtype.name for v in values)}; convert with .to()")
    width = max(value.width for value in values)
    return [value.spread(width) for value in values]


def _fold(operation: ir.Operation, left: Value, right: Value) -> Value | None:
    """Applies integer identities: index arithmetic is full of zeros and ones, which would bury the source."""
    neutral = {"+": 0, "-": 0, "|": 0, "^": 0, "<<": 0, ">>": 0, "*": 1, "/": 1}.get(operation)
    absorbing = 0 if operation in "*&" else None
    if operation == "&" and left.dtype is bool_:
        neutral = 1
    for kept, other in ((left, right), (right, left))[: 2 if operation in "+*&|^" else 1]:
        if other.literal is not None and other.literal in (neutral, absorbing):
            return kept if other.literal == neutral else other
    return None


def where(condition: Value | bool, if_true: Operand, if_false: Operand) -> Value:
    first, second = unify(if_true, if_false)
    condition = as_value(condition)
    if condition.literal is not None:
        return first if condition.literal else second
    width = max(condition.width, first.width)
    return let(first.dtype, width, "select", condition, first.spread(width), second.spread(width))


def vector(parts: Sequence[Value]) -> Value:
    """Scalars or vectors, side by side."""
    if len(parts) == 1:
        return parts[0]
    return let(parts[0].dtype, sum(part.width for part in parts), "join", *parts)


def lane_numbers(width: int, dtype: DType = int32) -> Value:
    return vector([literal(lane, dtype) for lane in range(width)])


def call(function: str, *operands: Operand) -> Value:
    """A function of `intrinsics.FUNCTIONS` whose operands and result share one type, such as `exp` or `mul_hi`."""
    values = unify(*operands) if operands else []
    intrinsics.check(intrinsics.FUNCTIONS, function, values)
    return let(values[0].dtype, values[0].width, "function", *values, detail=function)


def call_as(dtype: DType, function: str, *operands: Value) -> Value:
    """A function whose result has a type of its own, such as a conversion."""
    intrinsics.check(intrinsics.FUNCTIONS, function, operands)
    return let(dtype, operands[0].width, "function", *operands, detail=function)


def multiply_matrices(instruction: str, a: Value, b: Value, sums: Value) -> Value:
    intrinsics.check(intrinsics.MATRIX_INSTRUCTIONS, instruction, (a, b, sums))
    return let(sums.dtype, sums.width, "matrix", a, b, sums, detail=instruction)


def minimum(first: Operand, second: Operand) -> Value:
    return call("min", first, second)


def maximum(first: Operand, second: Operand) -> Value:
    return call("max", first, second)


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Value:
    """Fused where the hardware can; OpenCL's `fma` would be emulated, slowly, where it cannot."""
    values = unify(first, second, addend)
    return let(values[0].dtype, values[0].width, "multiply_add", *values)


def fold_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while value.width > 1:
        value = combine(value[: value.width // 2], value[value.width // 2 :])
    return value


def in_any_lane(condition: Value) -> Value:
    return fold_lanes(condition.to(int32), operator.or_).differs(0)


def decode_half(bits: Value, dtype: DType) -> Value:
    if dtype is bfloat16:
        return (bits.to(uint32) << 16).view(float32)
    return let(float32, bits.width, "half_to_float", bits)


def _packed_bfloat16(low: Operand, high: Operand) -> Value:
    """Two float32, rounded into the halves of one word. In plain arithmetic each takes six instructions."""
    return let(uint32, 1, "pack_bfloat16", *unify(high, low))


def encode_half(value: Value, dtype: DType) -> Value:
    """The 16 bits nearest to a float32, ties to even."""
    if dtype is not bfloat16:
        return let(uint16, value.width, "float_to_half", value)
    if ir.current_trace().packs_bfloat16:
        if value.width == 1:
            return _packed_bfloat16(value, 0).to(uint16)
        return vector([_packed_bfloat16(value[at], value[at + 1]) for at in range(0, value.width, 2)]).view(uint16)
    bits = value.view(uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(value.differs(value), 0x7FC0, rounded).to(uint16)

"""Pointers. Loads give float32 for half-precision elements and stores round; bool takes one byte."""

from __future__ import annotations

from anygpu.lang import float8, intrinsics, ir
from anygpu.lang.control import loop, otherwise, when
from anygpu.lang.dtypes import DType, Float8, bool_, uint32
from anygpu.lang.values import (
    Int,
    Operand,
    Value,
    as_value,
    decode_half,
    encode_half,
    let,
    maximum,
    minimum,
    vector,
    where,
)


class Pointer(ir.Symbol):
    space: ir.Space

    def __init__(self, dtype: DType, space: ir.Space, name: str = "p") -> None:
        super().__init__(dtype, 1, name)
        self.space = space

    def _derive(self, dtype: DType, operation: ir.Operation, *operands: ir.Symbol) -> Pointer:
        result = Pointer(dtype, self.space)
        ir.current_trace().emit(ir.Let(result, operation, operands), operands, (result,))
        return result

    def __add__(self, elements: Int) -> Pointer:
        offset = as_value(elements)
        return self if offset.literal == 0 else self._derive(self.dtype, "+", self, offset)

    def view(self, dtype: DType) -> Pointer:
        return self if dtype is self.dtype else self._derive(dtype, "cast_pointer", self)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """`other` where the condition holds, else this pointer."""
        return self._derive(self.dtype, "select", condition, other, self)

    def variable(self) -> Pointer:
        """A copy that `point_at` may change."""
        return self._derive(self.dtype, "copy", self)

    def point_at(self, other: Pointer) -> None:
        ir.current_trace().emit(ir.Assign(self, other), (self, other))

    @property
    def _stored_as(self) -> DType:
        return self.dtype.bits if self.dtype.is_narrow or self.dtype is bool_ else self.dtype

    def _moved_as(self, width: int, aligned: bool) -> DType:
        # NVIDIA's compiler splits vectors of narrow elements into several accesses; words stay whole.
        return uint32 if aligned and self.dtype.size < 4 <= self.dtype.size * width else self._stored_as

    def decode(self, stored: Value) -> Value:
        if isinstance(self.dtype, Float8):
            return float8.decode(stored, self.dtype)
        return decode_half(stored, self.dtype) if self.dtype.is_half else stored.to(self.dtype)

    def _encode(self, value: Value) -> Value:
        if value.dtype is not self.dtype.computed_as:
            raise ir.KernelError(f"cannot store {value.dtype} through a {self.dtype} pointer; convert with .to()")
        if isinstance(self.dtype, Float8):
            return float8.encode(value, self.dtype)
        return encode_half(value, self.dtype) if self.dtype.is_half else value.to(self._stored_as)

    def load(self, index: Int = 0, width: int = 1, *, aligned: bool = False, valid: Value | bool = True) -> Value:
        """`width` neighbours from `index` on, or zeros, with no access, unless `valid`.

        `aligned` promises an address that is a multiple of the vector's size.
        """
        moved = self._moved_as(width, aligned)
        guard = () if as_value(valid).literal else (as_value(valid),)
        lanes = width * self.dtype.size // moved.size
        bits = let(moved, lanes, "load", self, as_value(index), *guard, detail=aligned)
        return self.decode(bits.view(self._stored_as))

    def load_every(self, step: int, index: Int, width: int) -> Value:
        """Every `step`-th element, picked from whole vectors."""
        if width < 2 * step:
            return vector([self.load(index + lane * step) for lane in range(width)])
        return vector([self.load(index + part * width, width)[::step] for part in range(step)])

    def store_every(self, step: Int, index: Value, value: Value, count: Int) -> None:
        """Store the first `count` lanes, `step` apart."""
        stored = self._encode(value)
        if isinstance(step, int) and step == 2:
            # The gradient of a strided convolution stores everything this way, which repays unrolling.
            self._store_first(count, index, stored, False, step)
            return
        lanes = scratch(f"lanes_{stored.dtype}", stored.dtype, stored.width, space="private")
        lanes.store(0, stored)
        for lane in loop(0, minimum(as_value(count).to(index.dtype), stored.width), name="lane", unroll=1):
            self._store(index + lane * step, lanes[lane], False)

    def store_pairs(
        self, index: Int, first: Value, second: Value, *, aligned: bool = False, count: Int | None = None
    ) -> None:
        """Store two values' lanes in turn: all, or the first `count` of each."""
        if first.width == 1:
            self.store(index, vector([first, second]), aligned=aligned)
            return
        half = first.width // 2
        order = [lane + part for lane in range(half) for part in (0, half)]
        for start in (0, half):
            pairs = vector([first[start : start + half], second[start : start + half]])[order]
            left = None if count is None else 2 * (maximum(as_value(count), start) - start)
            self.store(index + 2 * start, pairs, aligned=aligned, count=left)

    def prefetch(self, index: Int) -> None:
        """A hint for CPUs. Any address will do, since nothing is accessed."""
        ahead = self + index
        ir.current_trace().emit(ir.Prefetch(ahead), (ahead,))

    def gather(self, indices: Value) -> Value:
        lanes = [let(self._stored_as, 1, "load", self, indices[lane]) for lane in range(indices.width)]
        return self.decode(vector(lanes))

    def store(self, index: Int, operand: Operand, *, aligned: bool = False, count: Int | None = None) -> None:
        """Store a value's lanes from `index` on: all, or the first `count` where those are fewer."""
        stored, index = self._encode(as_value(operand, self.dtype)), as_value(index)
        if count is None or stored.width == 1:
            self._store(index, stored, aligned)
        else:
            self._store_first(count, index, stored, aligned)

    def _store_first(self, count: Int, index: Value, stored: Value, aligned: bool, step: int = 1) -> None:
        def put(index: Value, lanes: Value, aligned: bool) -> None:
            if step == 1:
                self._store(index, lanes, aligned)
            else:
                for lane in range(lanes.width):
                    (self + index)._store(as_value(lane * step), lanes[lane], False)

        count = as_value(count)
        with when(count >= stored.width):
            put(index, stored, aligned)
        with otherwise():
            # One store for each binary digit of the count.
            while (half := stored.width // 2) > 0:
                digit = count & half
                taken = digit.differs(0)
                with when(taken):
                    put(index, stored[:half], False)
                stored, index = where(taken, stored[half:], stored[:half]), index + digit.to(index.dtype) * step

    def scatter(self, indices: Value, value: Value, valid: Value) -> None:
        stored = self._encode(value)
        for lane in range(indices.width):
            with when(valid[lane]):
                self._store(indices[lane], stored[lane], False)

    def _store(self, index: Value, stored: Value, aligned: bool) -> None:
        bits = stored.view(self._moved_as(stored.width, aligned))
        ir.current_trace().emit(ir.Store(self, index, bits, aligned), (self, index, bits))

    def atomic(self, name: str, *operands: Value) -> Value:
        """Update the first element by one of `intrinsics.ATOMICS`, and give what it was before."""
        intrinsics.check(intrinsics.ATOMICS, name, (self, *operands))
        return let(self.dtype, 1, "atomic", self, *operands, detail=name)

    def increment(self, index: Int) -> None:
        (self + index).atomic("increment")

    def __getitem__(self, index: Int) -> Value:
        return self.load(index)

    def __setitem__(self, index: Int, operand: Operand) -> None:
        self.store(index, operand)


def array(space: ir.Space, dtype: DType, length: int, name: str, alignment: int = 64) -> Pointer:
    """Uninitialised memory of the workgroup ("local") or the work-item ("private")."""
    pointer = Pointer(dtype, space, name)
    ir.current_trace().arrays.append(ir.Array(pointer, length, alignment))
    return pointer


def scratch(name: str, dtype: DType, length: int, *, alignment: int = 64, space: ir.Space = "local") -> Pointer:
    """An array that all users of `name` in one kernel share. It is as large and as aligned as any of them asks."""
    for existing in ir.current_trace().arrays:
        if existing.pointer.name == name and isinstance(existing.pointer, Pointer):
            existing.length = max(existing.length, -(-length * dtype.size // existing.pointer.dtype.size))
            existing.alignment = max(existing.alignment, alignment)
            return existing.pointer.view(dtype)
    return array(space, dtype, length, name, alignment)

"""NVIDIA's warp-wide instructions, after the PTX ISA's "Warp Level Matrix Multiply-Accumulate Instructions"."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.lang.atoms import nvidia_twins
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.control import Variable, assembly, thread_id
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, tfloat32, uint16, uint32
from anygpu.lang.layout import Digit, Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value, let, where

#: All of a warp's operands are made of 8 x 8 blocks, where four lanes share a row and hold two elements each.
_BLOCK_LANES = (Digit(4, columns=2), Digit(8, rows=1))
_PAIR = Digit(2, columns=1)
_DOWN, _ACROSS = Digit(2, rows=8), Digit(2, columns=8)


def shared_address(pointer: Pointer) -> Value:
    """A pointer into local memory is already an offset into PTX's shared space."""
    return let(uint32, 1, "address", pointer)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def _ldmatrix(row: Pointer, transposed: bool, count: int = 4) -> list[Value]:
    instruction = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    template = f"{instruction} {_registers(0, count)}, [%{count}];"
    return assembly(template, shared_address(row), results=[uint32] * count, touches_memory=True)


def _load_blocks(ldmatrix: Callable[[Pointer, bool, int], list[Value]], tile: Tile, layout: Layout) -> list[Value]:
    """Up to four blocks at a time: each lane names one line of one block, and receives its own word from them all."""
    thread = thread_id()
    line, block = thread % 8, thread // 8
    blocks = layout.register_offsets()
    count = math.gcd(len(blocks), 4)
    corner = tile.at(*layout.lane_offset(thread & -32)).at(*((line, 0) if tile.row_major else (0, line)))
    mine = corner.pointer + sum(block // digit % 2 * tile.index(*blocks[digit]) for digit in (1, 2) if digit < count)
    starts = (mine + tile.index(*first) for first in blocks[::count])
    return [word for start in starts for word in ldmatrix(start, not tile.row_major, count)]


def _round_to_tf32(number: Value) -> Value:
    return assembly("cvt.rna.tf32.f32 %0, %1;", number, results=[uint32])[0]


def _load_tf32(emulated: bool, tile: Tile, layout: Layout) -> list[Value]:
    """Rounds, since the instruction would cut the operands off. `ldmatrix` cannot transpose whole words."""
    ldmatrix, rounded = (nvidia_twins.ldmatrix, nvidia_twins.round_to_tf32) if emulated else (_ldmatrix, _round_to_tf32)
    words = _load_blocks(ldmatrix, tile, layout) if tile.row_major else tile.load(layout)
    return [rounded(word.view(float32)) for word in words]


def _mma(shape: str, dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    kind = {float16: "f16", bfloat16: "bf16", tfloat32: "tf32"}[dtype]
    packed = [[register.view(uint32) for register in registers] for registers in (a, b)]
    a, b = ([words[word] for words in side for word in range(words.width)] for side in packed)
    sums = _registers(0, len(c))
    operands = f"{sums}, {_registers(len(c), len(a))}, {_registers(len(c) + len(a), len(b))}, {sums}"
    assembly(f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {operands};", *a, *b, updated=c)


def _mma_m16n8(depth: int, dtype: DType, emulated: bool) -> Atom:
    shape, across = f"m16n8k{depth}", (_ACROSS,) * (depth // 16)
    return Atom(
        name=f"mma.{shape}.{dtype}",
        operand=uint16,
        a=Layout(_BLOCK_LANES, (_PAIR, _DOWN, *across), width=2),
        b=Layout(_BLOCK_LANES, (_PAIR, *across), width=2),
        c=Layout(_BLOCK_LANES, (_PAIR, _DOWN)),
        issue=functools.partial(nvidia_twins.mma_m16n8, dtype) if emulated else functools.partial(_mma, shape, dtype),
        load=functools.partial(_load_blocks, nvidia_twins.ldmatrix if emulated else _ldmatrix),
        lanes=Lanes(emulated) if depth == 16 else None,
    )


@functools.cache
def mma_m16n8k16(dtype: DType, emulated: bool) -> Atom:
    """From Ampere on."""
    return _mma_m16n8(16, dtype, emulated)


@functools.cache
def mma_m16n8k8(dtype: DType, emulated: bool) -> Atom:
    """float16 from Turing on, and TF32 from Ampere on."""
    if dtype is not tfloat32:
        return _mma_m16n8(8, dtype, emulated)
    lanes, across = (Digit(4, columns=1), Digit(8, rows=1)), Digit(2, columns=4)
    return Atom(
        name=f"mma.m16n8k8.{dtype}",
        operand=float32,
        a=Layout(lanes, (_DOWN, across)),
        b=Layout(lanes, (across,)),
        c=Layout(_BLOCK_LANES, (_PAIR, _DOWN)),
        issue=nvidia_twins.mma_tf32 if emulated else functools.partial(_mma, "m16n8k8", dtype),
        load=functools.partial(_load_tf32, emulated),
    )


@functools.cache
def mma_m8n8k4(dtype: DType, emulated: bool) -> Atom:
    """Volta, in float16. The instruction computes four 8 x 8 products, which lie here as the quarters of 16 x 16."""
    quad, high_quad, shared = Digit(4, rows=1), Digit(2, rows=4), Digit(2)
    line = (Digit(4, columns=1),)
    return Atom(
        name=f"mma.m8n8k4.{dtype}",
        operand=uint16,
        a=Layout((quad, _DOWN, shared, high_quad), line, width=4),
        b=Layout((quad, shared, _DOWN, high_quad), line, width=4),
        c=Layout(
            (Digit(2, rows=1), Digit(2, columns=2), _DOWN, _ACROSS, high_quad),
            (_PAIR, Digit(2, rows=2), Digit(2, columns=4)),
        ),
        issue=nvidia_twins.mma_m8n8k4 if emulated else functools.partial(_mma, "m8n8k4", dtype),
    )


class AsyncCopy(NamedTuple):
    """`cp.async`: 16 bytes from global to local memory, past the registers. Its twin copies at once."""

    emulated: bool
    #: Whether the first-level cache keeps what passes, for operands that a workgroup reads several times.
    cached: bool = False

    def start(self, destination: Pointer, source: Pointer, valid: Value) -> None:
        """Zeros arrive unless `valid`."""
        if self.emulated:
            destination.view(uint32).store(0, source.view(uint32).load(0, 4, aligned=True, valid=valid), aligned=True)
        else:
            template = f"cp.async.{'ca' if self.cached else 'cg'}.shared.global [%0], [%1], 16, %2;"
            assembly(template, shared_address(destination), source, where(valid, 16, 0), touches_memory=True)

    def commit(self) -> None:
        """Close the group of copies started since the last commit."""
        if not self.emulated:
            assembly("cp.async.commit_group;", touches_memory=True)

    def wait(self, groups_left: int) -> None:
        if not self.emulated:
            assembly(f"cp.async.wait_group {groups_left};", touches_memory=True)

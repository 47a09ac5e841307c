"""NVIDIA's warp-wide instructions, after the PTX ISA's "Warp Level Matrix Multiply-Accumulate Instructions"."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anygpu.lang.atoms import nvidia_twins
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.control import Variable, assembly, thread_id
from anygpu.lang.dtypes import DType, bfloat16, uint16, uint32
from anygpu.lang.layout import Factor, Layout
from anygpu.lang.memory import Pointer
from anygpu.lang.tile import Tile
from anygpu.lang.values import Value, let, where

#: All of a warp's operands are made of 8 x 8 blocks, where four lanes share a row and hold two elements each.
_BLOCK_LANES = (Factor(4, columns=2), Factor(8, rows=1))
_PAIR = Factor(2, columns=1)
_DOWN, _ACROSS = Factor(2, rows=8), Factor(2, columns=8)


def _shared_address(pointer: Pointer) -> Value:
    """A pointer into local memory is already an offset into PTX's shared space."""
    return let(uint32, 1, "address", pointer)


def _ldmatrix(row: Pointer, transposed: bool) -> list[Value]:
    template = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    return assembly(template, _shared_address(row), results=[uint32] * 4, touches_memory=True)


def _load_blocks(ldmatrix: Callable[[Pointer, bool], list[Value]], tile: Tile, layout: Layout) -> list[Value]:
    """Four blocks at a time: each lane names one line of one block, and receives its own pair from all four."""
    thread = thread_id()
    line, block = thread % 8, thread // 8
    blocks = layout.register_offsets()
    corner = tile.at(*layout.lane_offset(thread & -32)).at(*((line, 0) if tile.row_major else (0, line)))
    mine = corner.pointer + (block % 2 * tile.index(*blocks[1]) + block // 2 % 2 * tile.index(*blocks[2]))
    return [word for first in blocks[::4] for word in ldmatrix(mine + tile.index(*first), not tile.row_major)]


def _mma(dtype: DType, a: Sequence[Value], b: Sequence[Value], c: Sequence[Variable]) -> None:
    kind = "bf16" if dtype is bfloat16 else "f16"
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    assembly(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};", *a, *b, updated=c)


@functools.cache
def mma_m16n8k16(dtype: DType, emulated: bool) -> Atom:
    """From Ampere on. A grid needs an even number of these along n, so that blocks of b come in fours."""
    return Atom(
        name=f"mma.m16n8k16.{dtype}",
        operand=uint16,
        a=Layout(_BLOCK_LANES, (_PAIR, _DOWN, _ACROSS), width=2),
        b=Layout(_BLOCK_LANES, (_PAIR, _ACROSS), width=2),
        c=Layout(_BLOCK_LANES, (_PAIR, _DOWN)),
        issue=functools.partial(nvidia_twins.mma_m16n8k16 if emulated else _mma, dtype),
        load=functools.partial(_load_blocks, nvidia_twins.ldmatrix if emulated else _ldmatrix),
    )


class AsyncCopy(NamedTuple):
    """`cp.async`: 16 bytes from global to local memory, past the registers. Its twin copies at once."""

    emulated: bool

    def start(self, destination: Pointer, source: Pointer, valid: Value) -> None:
        """Zeros arrive unless `valid`."""
        if self.emulated:
            destination.view(uint32).store(0, source.view(uint32).load(0, 4, aligned=True, valid=valid), aligned=True)
        else:
            template = "cp.async.cg.shared.global [%0], [%1], 16, %2;"
            assembly(template, _shared_address(destination), source, where(valid, 16, 0), touches_memory=True)

    def commit(self) -> None:
        """Close the group of copies started since the last commit."""
        if not self.emulated:
            assembly("cp.async.commit_group;", touches_memory=True)

    def wait(self, groups_left: int) -> None:
        if not self.emulated:
            assembly(f"cp.async.wait_group {groups_left};", touches_memory=True)

"""Default schedules for attention. They depend on the dtype and the head sizes, and on lengths only by one class."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from anygpu.compiler.loop_settings import group_size
from anygpu.families.attention.block import AttentionSchedule
from anygpu.families.attention.schedules.cpu import VectorSchedule
from anygpu.families.attention.schedules.fma import FmaSchedule
from anygpu.families.attention.schedules.matrix import MatrixSchedule
from anygpu.families.attention.schedules.warpgroup import WarpgroupSchedule
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.hopper import wgmma
from anygpu.lang.atoms.nvidia import AsyncCopy, mma_m16n8k16
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16
from anygpu.lang.formulas import gcd
from anygpu.runtime.findings import MATRIX_ATTENTION

LARGEST_HEAD = 256
#: Up to this many queries, as in generation, take a CPU's narrowest block.
FEW_QUERIES = 8
#: Beyond this, the sums for keys and values do not fit in registers together.
_LARGEST_JOINT_HEAD = 128
#: Fewer multiply-adds than this in a product do not repay the launches that split float32 into pieces.
LEAST_SPLIT_WORK = 1 << 28
#: Matrix units must be this many times faster than FMA for their six products to beat its one.
_LEAST_SPLIT_SPEEDUP = 12
#: Each twin has two barriers, and PoCL's compile time grows steeply with their number.
_LARGEST_EMULATED_HEAD = 32
_WARP_LANES = 32
#: The local memory in which the lanes of four emulated warps meet.
_TWINS_BYTES = 10 << 10
#: Bounds the memory that the sharers' sums take.
_MOST_SHARERS = 16
#: The part of a GPU's last-level cache that the streamed operands of a band of heads may fill.
_BAND_BYTES = 16 << 20


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    #: Head sizes, after padding.
    key_size: int
    value_size: int


class Schedules(NamedTuple):
    forward: AttentionSchedule
    #: None where the pass over the keys finds the queries' gradient too.
    by_query: AttentionSchedule | None
    by_key: AttentionSchedule
    #: Whether one pass finds the gradients of both the keys and the values.
    joint: bool


def shortest_length(capabilities: Capabilities) -> int:
    """Fewer queries or keys leave much of a CPU's block of rows idle. Plain products serve them in linear memory."""
    return 1 if capabilities.parallel_groups else 96


def plain(sizes: Sizes, capabilities: Capabilities) -> Schedules:
    """With FMA alone."""
    is_narrow = max(sizes.key_size, sizes.value_size) <= _LARGEST_JOINT_HEAD
    if capabilities.parallel_groups:
        by_fma = FmaSchedule(group_size(capabilities))
        return Schedules(by_fma, by_fma, by_fma, is_narrow)
    has_room = is_narrow or capabilities.private_bytes >= 1 << 20
    # AVX-512 has 32 vector registers, and narrower units have 16.
    vectors = 4 if capabilities.vector_bytes == 64 and has_room else 2
    schedule = VectorSchedule(capabilities.vector_bytes // 4, vectors, 4, 64 if has_room else 32)
    forward = replace(schedule, vectors=1, register_columns=8) if sizes.queries <= FEW_QUERIES else schedule
    return Schedules(forward, None, schedule, joint=True)


def sharers(sizes: Sizes, schedule: AttentionSchedule, capabilities: Capabilities) -> int:
    """How many of a CPU's cores share a key head's backward pass. Each needs its own sums for the queries."""
    heads, cores = sizes.batch * sizes.key_heads, capabilities.compute_units
    if heads >= 4 * cores:
        return 1
    return min(cores // gcd(heads, cores), -(-sizes.keys // schedule.rows), _MOST_SHARERS)


class _Shape(NamedTuple):
    """The fields of a `MatrixSchedule` that decide its speed."""

    warps: int
    repeats: int
    chunk: int
    stage_rows: int
    stages: int
    holds_in_registers: bool


#: By the number of pieces and the largest head size, for the forward pass, the queries' and the keys'.
_SHAPES: dict[tuple[int, int], tuple[_Shape, ...]] = {
    (1, 64): (_Shape(4, 2, 64, 64, 2, True), _Shape(4, 2, 32, 64, 2, True), _Shape(4, 2, 16, 64, 2, False)),
    (1, 128): (_Shape(4, 1, 64, 64, 2, True), _Shape(4, 1, 32, 32, 2, True), _Shape(4, 1, 16, 32, 2, False)),
    (1, 256): (_Shape(4, 1, 32, 32, 2, False),) * 3,
    (3, 64): (_Shape(4, 1, 32, 32, 2, True), _Shape(4, 1, 32, 32, 2, False), _Shape(4, 1, 16, 32, 2, False)),
    (3, 128): (_Shape(8, 1, 32, 32, 2, False), _Shape(4, 1, 16, 32, 2, False), _Shape(4, 1, 16, 32, 2, False)),
}
#: The same for `wgmma`.
_WARPGROUP_SHAPES: dict[tuple[int, int], tuple[_Shape, ...]] = {
    (1, 64): (_Shape(4, 1, 128, 128, 2, True), _Shape(4, 1, 64, 64, 3, True), _Shape(4, 1, 64, 64, 2, False)),
    (1, 128): (_Shape(8, 1, 64, 64, 3, True), _Shape(4, 1, 64, 64, 2, True), _Shape(4, 1, 32, 32, 3, False)),
    (3, 64): (_Shape(4, 1, 64, 64, 2, True), _Shape(8, 1, 64, 64, 2, False), _Shape(8, 1, 32, 32, 2, False)),
}
_EMULATED_SHAPES = _Shape(2, 1, 16, 16, 2, True), _Shape(2, 1, 16, 16, 3, False), _Shape(2, 1, 16, 32, 2, True)


class _Instruction(NamedTuple):
    #: Takes the dtype, and whether to emulate.
    atom: Callable[[DType, bool], Atom]
    schedule: type[MatrixSchedule]
    shapes: dict[tuple[int, int], tuple[_Shape, ...]]
    fewest_warps: int


#: The first that the device has, and that takes the head sizes, serves.
_INSTRUCTIONS = (
    _Instruction(wgmma, WarpgroupSchedule, _WARPGROUP_SHAPES, fewest_warps=4),
    _Instruction(mma_m16n8k16, MatrixSchedule, _SHAPES, fewest_warps=2),
)


def has_matrix_units(capabilities: Capabilities) -> bool:
    atoms = (each.atom(dtype, capabilities.emulated) for each in _INSTRUCTIONS for dtype in (float16, bfloat16))
    return any(atom.name in capabilities.instructions for atom in atoms)


def _repays_splitting(sizes: Sizes, capabilities: Capabilities) -> bool:
    work = sizes.batch * sizes.heads * sizes.queries * sizes.keys * max(sizes.key_size, sizes.value_size)
    return work >= LEAST_SPLIT_WORK and capabilities.compensates and capabilities.matrix_speedup >= _LEAST_SPLIT_SPEEDUP


def on_matrix_units(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Schedules | None:
    """float32 goes as three bfloat16 pieces."""
    operand, pieces = (dtype, 1) if dtype.is_half else (bfloat16, 3)
    emulated, head_sizes = capabilities.emulated, (sizes.key_size, sizes.value_size)
    size = max(head_sizes)
    is_worthwhile = (
        size <= _LARGEST_EMULATED_HEAD if emulated else pieces == 1 or _repays_splitting(sizes, capabilities)
    )
    if not is_worthwhile or MATRIX_ATTENTION in capabilities.turned_off:
        return None
    most_warps = group_size(capabilities) // _WARP_LANES
    for instruction in (each for each in _INSTRUCTIONS if each.fewest_warps <= most_warps):
        atom = instruction.atom(operand, emulated)
        shapes = [each for (count, largest), each in instruction.shapes.items() if count == pieces and size <= largest]
        if shapes and atom.name in capabilities.instructions and all(map(atom.reads_lines_of, head_sizes)):
            break
    else:
        return None
    common = atom, operand, pieces, Lanes(emulated), AsyncCopy(emulated), head_sizes
    room, fewest_warps = capabilities.local_bytes - emulated * _TWINS_BYTES, instruction.fewest_warps

    def fitted(shape: _Shape, held: tuple[int, ...]) -> MatrixSchedule | None:
        full = instruction.schedule(*common, *shape._replace(warps=min(max(shape.warps, fewest_warps), most_warps)))
        small = replace(full, chunk=16, stage_rows=16, stages=2)
        candidates = full, replace(full, stage_rows=full.chunk, stages=2), small, replace(small, warps=fewest_warps)
        return next((each for each in candidates if each.local_bytes(held) <= room), None)

    chosen, held = _EMULATED_SHAPES if emulated else shapes[0], (head_sizes[:1], head_sizes, head_sizes)
    forward, by_query, by_key = map(fitted, chosen, held)
    if not (forward and by_query and by_key):
        return None
    return Schedules(forward, by_query, replace(by_key, by_key=True), size <= _LARGEST_JOINT_HEAD)


def band(heads: int, head_bytes: int, capabilities: Capabilities) -> int:
    """How many heads run side by side: a divisor of `heads`."""
    most = min(heads, _BAND_BYTES // head_bytes) if capabilities.parallel_groups else 1
    return next((count for count in range(most, 1, -1) if heads % count == 0), 1)

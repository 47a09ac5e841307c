"""Default schedules for attention. They depend on the dtype and the head sizes, and on lengths only by classes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anygpu.compiler.loop_settings import group_size
from anygpu.families.attention.block import AttentionSchedule
from anygpu.families.attention.operands import SIZE_MULTIPLE
from anygpu.families.attention.schedules.cooperative import CooperativeSchedule
from anygpu.families.attention.schedules.cpu import VectorSchedule
from anygpu.families.attention.schedules.fma import FmaSchedule
from anygpu.families.attention.schedules.matrix import MatrixSchedule
from anygpu.families.attention.schedules.sliced import SlicedSchedule
from anygpu.families.attention.schedules.warpgroup import OverlappingSchedule, WarpgroupSchedule
from anygpu.lang.atoms import amd, cooperative, intel
from anygpu.lang.atoms.atom import Atom
from anygpu.lang.atoms.hopper import wgmma
from anygpu.lang.atoms.nvidia import AsyncCopy, mma_m8n8k4, mma_m16n8k8, mma_m16n8k16
from anygpu.lang.atoms.nvidia_lanes import Lanes
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32
from anygpu.lang.formulas import gcd
from anygpu.runtime.findings import BLOCK_MAPS, MATRIX_ATTENTION, OVERLAPPED_ATTENTION

LARGEST_HEAD = 512
#: Beyond this size FMA serves only where separate products, which tile better, would fill this part of the memory.
LARGEST_QUICK_HEAD, _SCORES_PART = 256, 32
#: From these lengths on, a map of the mask repays its launches, and a large block its longer start.
_SHORTEST_MAPPED, _SHORTEST_LONG = 256, 512
#: Both, on a CPU, whose launches cost less beside its work, and under a profile.
_SHORTEST_ON_CPU = 96
#: Where local memory is slow, plain products are several times faster. From this length on, saving memory counts more.
_SHORTEST_IN_SOFTWARE = 512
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
#: The usual side of a sliced schedule's tiles.
_SLICE = 64
#: Intel's limit on the hardware threads of a workgroup.
_MOST_TEAMS = 64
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
    #: Whether each pair takes much work of its own: for dropout, or for the slope of a function.
    is_crowded: bool = False


class Schedules(NamedTuple):
    forward: AttentionSchedule
    #: None where the pass over the keys finds the queries' gradient too.
    by_query: AttentionSchedule | None
    by_key: AttentionSchedule
    #: Whether one pass finds the gradients of both the keys and the values.
    joint: bool


_ROLES = Schedules._fields[:3]


def _is_joint(sizes: Sizes) -> bool:
    return max(sizes.key_size, sizes.value_size) <= _LARGEST_JOINT_HEAD


def shortest_length(capabilities: Capabilities) -> int:
    """Fewer queries or keys leave much of a CPU's block of rows idle. Plain products serve them in linear memory."""
    if capabilities.in_software:
        return _SHORTEST_IN_SOFTWARE
    return 1 if capabilities.parallel_groups else _SHORTEST_ON_CPU


def _reaches(length: int, sizes: Sizes, capabilities: Capabilities) -> bool:
    return min(sizes.queries, sizes.keys) >= (length if capabilities.is_real_gpu else _SHORTEST_ON_CPU)


def is_long(sizes: Sizes, capabilities: Capabilities) -> bool:
    return _reaches(_SHORTEST_LONG, sizes, capabilities)


def maps_masks(sizes: Sizes, capabilities: Capabilities) -> bool:
    return _reaches(_SHORTEST_MAPPED, sizes, capabilities) and BLOCK_MAPS not in capabilities.turned_off


def fuses_wide_heads(size: int, score_count: int, dtype: DType, capabilities: Capabilities) -> bool:
    """For sizes beyond `LARGEST_QUICK_HEAD`, against separate products that store the scores in float32."""
    saves_memory = 4 * score_count * _SCORES_PART > capabilities.memory_bytes
    return size <= LARGEST_HEAD and (saves_memory or (dtype.is_half and _has_known_layouts(capabilities, (dtype,))))


def plain(sizes: Sizes, capabilities: Capabilities) -> Schedules:
    """With FMA alone."""
    is_narrow = _is_joint(sizes)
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
#: For long sequences.
_OVERLAPPING_SHAPES: dict[tuple[int, int], tuple[_Shape, ...]] = {
    (1, 64): (_Shape(8, 1, 128, 128, 4, True), _Shape(8, 1, 128, 128, 4, False), _Shape(8, 1, 64, 64, 3, True)),
    (1, 128): (_Shape(8, 1, 128, 128, 3, True), _Shape(8, 1, 64, 64, 4, True), _Shape(8, 1, 64, 64, 3, False)),
}
#: Turing copies through its registers, and hides that behind other workgroups, which must fit in 64 KB together.
_TURING_SHAPES: dict[tuple[int, int], tuple[_Shape, ...]] = {
    (1, 64): (_Shape(4, 2, 32, 32, 2, True), _Shape(4, 2, 32, 32, 2, True), _Shape(4, 1, 32, 32, 2, True)),
    (1, 128): (_Shape(8, 1, 32, 32, 2, True), _Shape(4, 1, 16, 16, 2, True), _Shape(4, 1, 16, 16, 2, True)),
}
_EMULATED_SHAPES = _Shape(2, 1, 16, 16, 2, True), _Shape(2, 1, 16, 16, 3, False), _Shape(2, 1, 16, 32, 2, True)
_TINY_COOPERATIVE_SHAPES = (
    _Shape(2, 2, 16, 16, 2, True),
    _Shape(2, 1, 16, 16, 1, False),
    _Shape(2, 1, 16, 32, 2, True),
)
_EMULATED_OVERLAPPING_SHAPES = (
    _Shape(4, 1, 16, 16, 3, True),
    _Shape(4, 1, 16, 16, 4, False),
    _Shape(4, 1, 16, 16, 2, True),
)


def _held(role: str, sizes: Sizes) -> tuple[int, ...]:
    """The head sizes of the operands whose rows a pass owns."""
    return (sizes.key_size,) if role == "forward" else (sizes.key_size, sizes.value_size)


def fits(schedule: AttentionSchedule, role: str, sizes: Sizes, capabilities: Capabilities) -> bool:
    """`role` is a field of `Schedules`."""
    needed = 0
    if isinstance(schedule, MatrixSchedule | SlicedSchedule):
        needed = schedule.local_bytes(_held(role, sizes)) + capabilities.emulated * _TWINS_BYTES
    return needed <= capabilities.local_bytes and schedule.group_size <= capabilities.group_size


#: For each pass, its schedules from the best down. Empty if the instruction does not serve.
_Choices = Sequence[Sequence[AttentionSchedule]]


class _Chained(NamedTuple):
    """An instruction whose results are its next operand as they lie."""

    #: Takes the dtype, and whether to emulate.
    atom: Callable[[DType, bool], Atom]
    schedule: type[MatrixSchedule]
    shapes: dict[tuple[int, int], tuple[_Shape, ...]]
    fewest_warps: int

    def _choices(
        self, atom: Atom, dtype: DType, sizes: Sizes, capabilities: Capabilities
    ) -> Iterator[list[MatrixSchedule]]:
        """For each pass, its schedule and then smaller ones."""
        (operand, pieces), emulated = (dtype, 1) if dtype.is_half else (bfloat16, 3), capabilities.emulated
        head_sizes, most_warps = (sizes.key_size, sizes.value_size), group_size(capabilities) // _WARP_LANES
        shapes = [each for (count, most), each in self.shapes.items() if count == pieces and max(head_sizes) <= most]
        if not (shapes and all(map(atom.reads_lines_of, head_sizes)) and self.fewest_warps <= most_warps):
            return
        # Turing has neither of these instructions, and a copy's twin serves it too.
        is_modern = atom.depth == 16
        common = atom, operand, pieces, Lanes(emulated, is_modern), AsyncCopy(emulated or not is_modern), head_sizes
        tiny = _EMULATED_OVERLAPPING_SHAPES if self.schedule.overlaps else _EMULATED_SHAPES
        for role, shape in zip(_ROLES, tiny if emulated else shapes[0], strict=True):
            shape = shape._replace(warps=min(max(shape.warps, self.fewest_warps), most_warps))
            full = self.schedule(*common, *shape, by_key=role == "by_key")
            if full.overlaps:
                yield [full]
                continue
            small = replace(full, chunk=16, stage_rows=16, stages=2)
            yield [full, replace(full, stage_rows=full.chunk, stages=2), small, replace(small, warps=self.fewest_warps)]

    def choices(self, atom: Atom, dtype: DType, sizes: Sizes, capabilities: Capabilities) -> _Choices:
        # Dropout's generator, like a function's slope, leaves neither the registers nor the time to overlap.
        may_overlap = is_long(sizes, capabilities) and not sizes.is_crowded
        if self.schedule.overlaps and not (may_overlap and OVERLAPPED_ATTENTION not in capabilities.turned_off):
            return []
        return list(self._choices(atom, dtype, sizes, capabilities))


class _Sliced(NamedTuple):
    """Any other instruction, and one whose chained schedule does not fit."""

    atom: Callable[[DType, bool], Atom]
    repeats: int
    #: The registers that a lane can spare for its sums, for its scores, and for its owned rows.
    most_sums: int
    most_scores: int
    most_held: int = 0
    #: For its sums, if there are more than 256 to a row. So many teams share those that each has few scores.
    most_wide_sums: int = 128

    def _schedule(
        self, atom: Atom, dtype: DType, role: str, sizes: Sizes, capabilities: Capabilities
    ) -> SlicedSchedule:
        common = atom, dtype, Lanes(capabilities.emulated) if atom.name.startswith("mma.") else None
        (height, breadth), lanes, held = atom.c.shape, atom.c.lane_count, _held(role, sizes)
        if capabilities.emulated:
            # Between them, the passes take every branch.
            sharers = 2 if role == "by_query" else 1
            side = max(sharers * height, SIZE_MULTIPLE)
            return SlicedSchedule(*common, 2 // sharers, sharers, 1, side, side, role == "forward", role != "by_query")
        of_keys = sum(held) if _is_joint(sizes) else max(held)
        summed = {"forward": sizes.value_size, "by_query": sizes.key_size, "by_key": of_keys}[role]
        most_teams, in_a_lane = min(capabilities.group_size // lanes, _MOST_TEAMS), self.repeats * breadth / lanes
        needed = math.ceil(summed * in_a_lane / (self.most_wide_sums if summed > 256 else self.most_sums))
        sharers = min(1 << (needed - 1).bit_length(), 1 << most_teams.bit_length() - 1)
        # Where many teams share the rows, a larger workgroup keeps enough rows to repay its slices.
        teams = max(group_size(capabilities) // lanes // sharers, min(4, most_teams // sharers))
        least = max(sharers * height, SIZE_MULTIPLE)
        # A pass has a sheet of scores for each operand that it holds.
        chunk = max(min(int(self.most_scores * sharers / in_a_lane) // len(held), _SLICE), least)
        holds = sum(held) // atom.depth * self.repeats * atom.b.element_count // 2 <= self.most_held
        shape = teams, sharers, self.repeats, chunk, max(_SLICE, least)
        return SlicedSchedule(*common, *shape, holds, loads_early=self.most_held > 0)

    def choices(self, atom: Atom, dtype: DType, sizes: Sizes, capabilities: Capabilities) -> _Choices:
        if not dtype.is_half or atom.c.lane_count * (1 + capabilities.emulated) > group_size(capabilities):
            return []
        return [[self._schedule(atom, dtype, role, sizes, capabilities)] for role in _ROLES]


#: The first that the device has, and that takes the head sizes, serves.
_INSTRUCTIONS: tuple[_Chained | _Sliced, ...] = (
    _Chained(wgmma, OverlappingSchedule, _OVERLAPPING_SHAPES, fewest_warps=4),
    _Chained(wgmma, WarpgroupSchedule, _WARPGROUP_SHAPES, fewest_warps=4),
    _Chained(mma_m16n8k16, MatrixSchedule, _SHAPES, fewest_warps=2),
    _Chained(mma_m16n8k8, MatrixSchedule, _TURING_SHAPES, fewest_warps=2),
    _Sliced(mma_m16n8k16, 2, most_sums=64, most_scores=16),
    _Sliced(mma_m16n8k8, 2, most_sums=64, most_scores=16),
    _Sliced(mma_m8n8k4, 1, most_sums=64, most_scores=32, most_held=32),
    _Sliced(amd.wmma_rdna3, 1, most_sums=64, most_scores=32, most_held=32),
    _Sliced(amd.wmma_rdna4, 1, most_sums=64, most_scores=32, most_held=32),
    _Sliced(partial(amd.mfma, 16), 1, most_sums=64, most_scores=16, most_held=16, most_wide_sums=64),
    _Sliced(partial(amd.mfma, 8), 1, most_sums=64, most_scores=16, most_held=16, most_wide_sums=64),
    _Sliced(partial(intel.dpas, 8), 1, most_sums=32, most_scores=16, most_wide_sums=32),
    _Sliced(partial(intel.dpas, 16), 1, most_sums=32, most_scores=16, most_wide_sums=32),
)


def _cooperative(atom: Atom, dtype: DType, sizes: Sizes, capabilities: Capabilities) -> _Choices:
    """A team takes as many rows as leave half of a lane's spare registers to its scores and its owned rows."""
    height, lanes, head_sizes = atom.c.shape[0], atom.c.lane_count, (sizes.key_size, sizes.value_size)
    spare = (64 if capabilities.few_registers else 128) * lanes
    if not _is_joint(sizes) or (height * sum(head_sizes) > spare and not capabilities.identity.profile):
        return []
    common = atom, dtype, 1, Lanes(emulated=True), AsyncCopy(emulated=True), head_sizes

    def choices(role: str, tiny: _Shape) -> list[CooperativeSchedule]:
        summed = max(head_sizes) if role == "forward" else sum(head_sizes)
        rows = max(min(1 << max(spare // 2 // summed, 1).bit_length() - 1, lanes), height)
        warps = min(max(64 // rows, 4), capabilities.group_size // lanes)
        chunk = 32 if 2 * rows * summed <= spare else 16
        shape = _Shape(warps, rows // height, chunk, chunk, 2, True)
        full = CooperativeSchedule(*common, *tiny if capabilities.identity.profile else shape, by_key=role == "by_key")
        small = replace(full, chunk=16, stage_rows=16, stages=1)
        return [full, replace(full, stages=1), small, replace(small, warps=min(2, warps))]

    return list(map(choices, _ROLES, _TINY_COOPERATIVE_SHAPES))


def _first_that_fit(choices: _Choices, sizes: Sizes, capabilities: Capabilities) -> Schedules | None:
    forward, by_query, by_key = (
        next((each for each in schedules if fits(each, role, sizes, capabilities)), None)
        for role, schedules in zip(_ROLES, choices or ((),) * 3, strict=True)
    )
    return Schedules(forward, by_query, by_key, _is_joint(sizes)) if forward and by_query and by_key else None


def has_matrix_units(capabilities: Capabilities) -> bool:
    is_opaque = any(cooperative.offered(dtype, capabilities) for dtype in (float16, bfloat16, float32))
    return is_opaque or _has_known_layouts(capabilities, (float16, bfloat16))


def _has_known_layouts(capabilities: Capabilities, dtypes: tuple[DType, ...]) -> bool:
    atoms = (each.atom(dtype, capabilities.emulated) for each in _INSTRUCTIONS for dtype in dtypes)
    return any(atom.name in capabilities.instructions for atom in atoms)


def _repays_splitting(sizes: Sizes, capabilities: Capabilities) -> bool:
    work = sizes.batch * sizes.heads * sizes.queries * sizes.keys * max(sizes.key_size, sizes.value_size)
    return work >= LEAST_SPLIT_WORK and capabilities.compensates and capabilities.matrix_speedup >= _LEAST_SPLIT_SPEEDUP


def on_matrix_units(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Schedules | None:
    """float32 goes as three bfloat16 pieces, unless the units multiply it as it is."""
    opaque = cooperative.offered(dtype, capabilities)
    if capabilities.emulated or (opaque and capabilities.identity.profile):
        is_worthwhile = max(sizes.key_size, sizes.value_size) <= _LARGEST_EMULATED_HEAD
    else:
        is_worthwhile = dtype.is_half or opaque is not None or _repays_splitting(sizes, capabilities)
    if not (is_worthwhile and capabilities.instructions) or MATRIX_ATTENTION in capabilities.turned_off:
        return None
    if opaque:
        return _first_that_fit(_cooperative(opaque, dtype, sizes, capabilities), sizes, capabilities)
    for instruction in _INSTRUCTIONS:
        atom = instruction.atom(dtype if dtype.is_half else bfloat16, capabilities.emulated)
        if atom.name in capabilities.instructions and (
            found := _first_that_fit(instruction.choices(atom, dtype, sizes, capabilities), sizes, capabilities)
        ):
            return found
    return None


def default(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Schedules:
    return on_matrix_units(sizes, dtype, capabilities) or plain(sizes, capabilities)


def band(heads: int, head_bytes: int, capabilities: Capabilities) -> int:
    """How many heads run side by side: a divisor of `heads`."""
    most = min(heads, _BAND_BYTES // head_bytes) if capabilities.parallel_groups else 1
    return next((count for count in range(most, 1, -1) if heads % count == 0), 1)

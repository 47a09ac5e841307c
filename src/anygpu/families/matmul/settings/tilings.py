"""How a workgroup's block is made of copies of an atom: for each matrix instruction, for FMA and for CPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from anygpu.families.matmul.kernel import Shape
from anygpu.families.matmul.schedules.cpu import CpuSchedule, PairedCpuSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.lang.atoms import amd, cooperative, hopper, intel, nvidia
from anygpu.lang.atoms.atom import Atom, fma
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float32_pieces, tfloat32
from anygpu.lang.layout import Digit, Layout
from anygpu.runtime.findings import NARROW_BLOCKS


def copies(teams: tuple[int, int], repeats: tuple[int, int], team_lanes: int) -> Layout:
    """`teams` down and across, each with `repeats` copies of the atom."""
    down, across = teams
    # Single lanes are gathered 4 down by 8 across, so that 32 neighbours read few distinct vectors.
    near_down, near_across = (min(down, 4), min(across, 8)) if team_lanes == 1 else (1, 1)
    return Layout(
        lanes=(
            Digit(near_across, columns=1),
            Digit(near_down, rows=1),
            Digit(across // near_across, columns=near_across),
            Digit(down // near_down, rows=near_down),
        ),
        elements=(Digit(repeats[1], columns=across), Digit(repeats[0], rows=down)),
    )


class Tiling(NamedTuple):
    teams: tuple[int, int]
    repeats: tuple[int, int]
    depth: int
    stages: int = 2

    def within(self, most_teams: int) -> Tiling:
        """With the grid of teams halved, along its longer side, until there are few enough. The block shrinks too."""
        down, across = self.teams
        while down * across > most_teams:
            down, across = (down // 2, across) if down >= across else (down, across // 2)
        return self._replace(teams=(down, across))


#: From the fastest on large problems to the finest. Of each tier, the first tiling that fits the device serves.
Tiers = list[list[Tiling]]


class Unit(NamedTuple):
    """An atom, ready for one device."""

    atom: Atom
    tiers: Tiers
    copy: nvidia.AsyncCopy | None = None
    in_pieces: Sequence[Tiling] = ()
    overlapped: Sequence[Tiling] = ()

    def schedule(self, tiling: Tiling, kind: type[GpuSchedule] = GpuSchedule) -> GpuSchedule:
        grid = copies(tiling.teams, tiling.repeats, self.atom.c.lane_count)
        return kind(self.atom, grid, tiling.depth, tiling.stages, self.copy)

    def within(self, group_size: int) -> Unit:
        """With no tiling of more work-items than this, which must be enough for one team."""
        most_teams = group_size // self.atom.c.lane_count
        *tiers, in_pieces = ([each.within(most_teams) for each in tier] for tier in (*self.tiers, self.in_pieces))
        overlapped = [each for each in self.overlapped if each.within(most_teams) == each]
        return self._replace(tiers=tiers, in_pieces=in_pieces, overlapped=overlapped)


class _Instruction(NamedTuple):
    #: Takes the dtype, and whether to emulate.
    atom: Callable[[DType, bool], Atom]
    dtypes: tuple[DType, ...]
    tiers: Tiers
    #: Whether every chip that has it also copies asynchronously.
    asynchronous: bool = False
    #: For float32 in pieces: tilings that leave registers for three sets of sums, from the largest block down.
    in_pieces: Sequence[Tiling] = ()
    #: A tier before all others, of `Overlapped` schedules. They need `cp.async`.
    overlapped: Sequence[Tiling] = ()
    #: Whether its blocks leave no registers for operands that arrive element by element.
    needs_whole_vectors: bool = False
    #: The tilings of its twin, for whole numbers and for pieces, if it does not allow the usual tiny one.
    emulated: tuple[Tiling, Tiling] | None = None


_HALVES = float16, bfloat16
#: The columns of a narrow block.
NARROW = 32
_PLAIN = [[Tiling((16, 16), (2, 2), 16), Tiling((16, 16), (2, 2), 8)], [Tiling((16, 16), (1, 1), 16)]]
#: 128 sums a work-item, as many as 255 registers hold, read local memory a quarter less.
_PLAIN_FLOAT32 = [[Tiling((8, 16), (4, 2), 16), *_PLAIN[0]], _PLAIN[1]]
#: The next slice waits in registers, so a shallower one needs fewer.
_PLAIN_IN_FEW_REGISTERS = [[Tiling((16, 16), (2, 2), 8)], _PLAIN[1]]
_TURING = [[Tiling((2, 4), (4, 4), 32)], [Tiling((2, 2), (2, 4), 32)]]
_VOLTA = [[Tiling((2, 4), (4, 2), 32)], [Tiling((2, 2), (2, 2), 32)]]
_ALCHEMIST = [[Tiling((4, 8), (4, 1), 16)], [Tiling((4, 4), (2, 2), 16)]]
_BATTLEMAGE = [[Tiling((4, 4), (4, 1), 32)], [Tiling((4, 4), (2, 1), 32)]]
_RDNA = [[Tiling((4, 2), (2, 4), 32), Tiling((4, 2), (2, 4), 16)], [Tiling((2, 2), (2, 2), 32)]]
_CDNA = [[Tiling((2, 2), (4, 4), 32), Tiling((2, 2), (4, 4), 16)], [Tiling((2, 2), (2, 2), 32)]]
_INSTRUCTIONS = [
    _Instruction(
        hopper.wgmma,
        _HALVES,
        [
            [Tiling((2, 1), (1, 4), 64, 4)],
            [Tiling((2, 1), (1, 2), 64, 3)],
            [Tiling((1, 1), (1, 2), 64, 4)],
            [Tiling((2, 1), (1, 1), 64, 4)],
            [Tiling((1, 1), (1, 1), 64, 4)],
        ],
        asynchronous=True,
        in_pieces=[Tiling((2, 1), (1, 2), 32, 6), Tiling((1, 1), (1, 2), 32, 4), Tiling((2, 1), (1, 1), 32, 4)],
        needs_whole_vectors=True,
        emulated=(Tiling((2, 1), (1, 2), 64, 3), Tiling((1, 1), (1, 1), 32, 3)),
    ),
    _Instruction(
        nvidia.mma_m16n8k16,
        _HALVES,
        [
            [Tiling((2, 2), (4, 8), 64, 3), Tiling((2, 2), (4, 8), 32, 2)],
            [Tiling((2, 2), (2, 4), 64, 3), Tiling((2, 2), (2, 4), 32, 3)],
        ],
        asynchronous=True,
        in_pieces=[Tiling((4, 2), (2, 8), 32, 3), Tiling((2, 2), (2, 4), 32, 2)],
        overlapped=[Tiling((2, 4), (4, 8), 64, 3), Tiling((2, 4), (4, 8), 32, 3)],
    ),
    _Instruction(
        nvidia.mma_m16n8k8,
        (tfloat32,),
        [
            [Tiling((2, 2), (4, 8), 32, 3), Tiling((2, 2), (4, 8), 16, 2)],
            [Tiling((2, 2), (2, 4), 32, 3), Tiling((2, 2), (2, 4), 16, 3)],
        ],
        asynchronous=True,
    ),
    _Instruction(nvidia.mma_m16n8k8, (float16,), _TURING, in_pieces=[Tiling((2, 2), (2, 4), 32)]),
    _Instruction(nvidia.mma_m8n8k4, (float16,), _VOLTA, in_pieces=[Tiling((2, 2), (2, 2), 32)]),
    _Instruction(amd.wmma_rdna3, _HALVES, _RDNA),
    _Instruction(amd.wmma_rdna4, _HALVES, _RDNA),
    _Instruction(partial(amd.mfma, 16), _HALVES, _CDNA, in_pieces=[Tiling((2, 2), (2, 2), 32)]),
    _Instruction(partial(amd.mfma, 8), (bfloat16,), _CDNA),
    _Instruction(partial(amd.mfma, 4), (float32,), [[Tiling((2, 2), (4, 4), 16)], [Tiling((2, 2), (2, 2), 16)]]),
    _Instruction(partial(intel.dpas, 8), _HALVES, _ALCHEMIST, in_pieces=[Tiling((4, 8), (2, 1), 32)]),
    _Instruction(partial(intel.dpas, 16), _HALVES, _BATTLEMAGE, in_pieces=[Tiling((4, 4), (2, 1), 32)]),
]


#: For cooperative matrices. Their shapes vary, so `repeats` counts the elements of a team's part, and not its atoms.
_BY_SUBGROUP: dict[int, Tiers] = {
    8: [[Tiling((4, 8), (32, 8), 32)], [Tiling((4, 4), (16, 16), 32)]],
    16: [[Tiling((4, 4), (32, 16), 32)], [Tiling((4, 4), (16, 16), 32)]],
    32: [[Tiling((4, 2), (32, 64), 32), Tiling((4, 2), (32, 64), 32, 1)], [Tiling((2, 2), (32, 32), 32)]],
    64: [[Tiling((2, 2), (64, 64), 32), Tiling((2, 2), (64, 64), 32, 1)], [Tiling((2, 2), (32, 32), 32)]],
}
_APPLE = [[Tiling((2, 2), (32, 32), 32), Tiling((2, 2), (32, 32), 16)], [Tiling((2, 2), (16, 16), 32)]]
#: Local memory can feed the fastest units only if each fragment is multiplied four times.
_FASTEST = [[Tiling((2, 2), (64, 64), 32)], [Tiling((2, 2), (64, 32), 32)], [Tiling((2, 2), (32, 32), 32)]]
_FASTEST_IN_PIECES = [Tiling((2, 4), (64, 32), 32, 1), Tiling((2, 2), (64, 32), 32, 1), Tiling((2, 2), (32, 32), 32)]


def _cooperative_unit(atom: Atom, capabilities: Capabilities) -> Unit:
    (height, breadth), lanes = atom.c.shape, atom.c.lane_count
    tiers, in_pieces = _APPLE if lanes == 32 and capabilities.few_registers else _BY_SUBGROUP[lanes], []
    if capabilities.emulated or capabilities.identity.profile:
        tiers = [in_pieces := [Tiling((2, 2), (2 * height, breadth), 32, 1)]]
    elif capabilities.matrix_speedup >= 8 and lanes == 32:
        tiers, in_pieces = _FASTEST, _FASTEST_IN_PIECES

    def in_atoms(tier: Sequence[Tiling]) -> list[Tiling]:
        return [each._replace(repeats=(-(-each.repeats[0] // height), -(-each.repeats[1] // breadth))) for each in tier]

    return Unit(atom, [*map(in_atoms, tiers)], in_pieces=in_atoms(in_pieces)).within(capabilities.group_size)


def matrix_unit(dtype: DType, capabilities: Capabilities) -> Unit | None:
    # Staging widens half precision for units that multiply float32.
    widened = float32 if dtype.is_half else dtype
    if opaque := cooperative.offered(dtype, capabilities) or cooperative.offered(widened, capabilities):
        return _cooperative_unit(opaque, capabilities)
    emulated = capabilities.emulated
    for instruction in _INSTRUCTIONS:
        if (
            dtype in instruction.dtypes
            and (atom := instruction.atom(dtype, emulated)).name in capabilities.instructions
            and atom.c.lane_count <= capabilities.group_size
        ):
            copy = nvidia.AsyncCopy(emulated) if instruction.asynchronous else None
            tiers, in_pieces = instruction.tiers, instruction.in_pieces
            if emulated:
                # Each twin has two barriers, and PoCL's compile time grows steeply with their number.
                tiny = Tiling((2, 2), (1, 2), 2 * atom.depth, 3 if copy else 2)
                whole, pieces = instruction.emulated or (tiny, tiny)
                tiers, in_pieces = [[whole]], [pieces] if in_pieces else ()
            overlapped = instruction.overlapped if "cp.async" in capabilities.instructions and not emulated else ()
            return Unit(atom, tiers, copy, in_pieces, overlapped).within(capabilities.group_size)
    return None


def is_narrow(shape: Shape, capabilities: Capabilities) -> bool:
    """Whether it has many rows and few columns, as a convolution with few channels has."""
    has_many_rows = shape.batch * shape.rows >= 256 * capabilities.compute_units
    return shape.columns <= NARROW and has_many_rows and NARROW_BLOCKS not in capabilities.turned_off


def narrow_unit(dtype: DType, capabilities: Capabilities) -> Unit | None:
    """For narrow products, which would leave `wgmma`'s usual 64 columns half empty.

    Reading the rows then takes longer than multiplying them, so they pass through the cache, where windows overlap.
    """
    atom, emulated = hopper.wgmma(dtype, capabilities.emulated, NARROW), capabilities.emulated
    if atom.name not in capabilities.instructions or atom.c.lane_count > capabilities.group_size:
        return None
    whole, pieces = (Tiling((1, 1), (2, 1), depth, 4) for depth in (64, 32))
    return Unit(atom, [[whole]], nvidia.AsyncCopy(emulated, cached=True), [pieces])


def for_single_elements(capabilities: Capabilities) -> Capabilities:
    """Without the instructions whose operands must come in whole vectors."""
    needy = (each for each in _INSTRUCTIONS if each.needs_whole_vectors)
    names = {each.atom(dtype, capabilities.emulated).name for each in needy for dtype in each.dtypes}
    return replace(capabilities, instructions=capabilities.instructions - names - {"cp.async"})


def served_as(dtype: DType, capabilities: Capabilities) -> DType:
    """`tfloat32` allows TF32 products of float32 operands. Where there are none, float32's schedules serve."""
    if dtype is float32_pieces:
        return dtype if capabilities.compensates else float32
    return float32 if dtype is tfloat32 and not matrix_unit(dtype, capabilities) else dtype


def unit_for(dtype: DType, capabilities: Capabilities) -> Unit:
    dtype = served_as(dtype, capabilities)
    width = 16 // dtype.computed_as.size
    # Only chips with NVIDIA's instructions are known to have the registers for it.
    roomy = _PLAIN_FLOAT32 if dtype is float32 and "ldmatrix" in capabilities.instructions else _PLAIN
    tiers = _PLAIN_IN_FEW_REGISTERS if capabilities.few_registers else _PLAIN if capabilities.emulated else roomy
    plain = Unit(fma(dtype.computed_as, width, width), tiers)
    return matrix_unit(dtype, capabilities) or plain.within(capabilities.group_size)


def cpu_schedule(dtype: DType, capabilities: Capabilities) -> CpuSchedule:
    size = dtype.computed_as.size
    # AVX-512 has 32 vector registers, and narrower units have 16.
    register_rows = 8 if capabilities.vector_bytes == 64 else 6
    # Processors without AVX-512 have smaller second-level caches, in which the panel of rows must stay.
    sides = (2048, 1024) if capabilities.vector_bytes == 64 else (1024, 2048)
    rows, columns, depth = (
        (sides[0] // size, sides[1] // size, 192)
        if capabilities.private_bytes >> 20
        else (384 // size, 512 // size, 256)
    )
    rows = -(-rows // register_rows) * register_rows
    settings = capabilities.vector_bytes // size, register_rows, 2, rows, columns, depth
    if dtype is bfloat16 and capabilities.bfloat16_dots:
        return PairedCpuSchedule(*settings, capabilities.emulated)
    return CpuSchedule(*settings)


def fits(schedule: GpuSchedule, capabilities: Capabilities) -> bool:
    """Only large workgroups may take all of a compute unit's local memory, since smaller ones must share the unit."""
    room = max(capabilities.local_bytes, capabilities.large_local_bytes * (schedule.group_size >= 256))
    return schedule.local_bytes <= room and schedule.group_size <= capabilities.group_size

"""The schedules that the tuner tries. A stored result is a name from here, so it cannot describe an impossible one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, astuple, fields, replace

from anygpu.families.matmul.compensated import TwoPieces
from anygpu.families.matmul.kernel import ProductSchedule
from anygpu.families.matmul.schedules.cpu import CpuSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule, Overlapped
from anygpu.families.matmul.settings import persistent
from anygpu.families.matmul.settings.tilings import Tiling, Unit, cpu_schedule, fits, matrix_unit, unit_for
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float32_pieces, float64, tfloat32
from anygpu.lang.streams.packed import padded_pitch
from anygpu.tuning.results import Table

#: Yields the schedules of one kind that suit a device, the most promising first. A name holds every setting.
Kind = Callable[[DType, Capabilities], Iterator[tuple[str, ProductSchedule]]]


def _distance(settings: Sequence[int], others: Sequence[int]) -> float:
    return sum(abs(math.log2(one / other)) for one, other in zip(settings, others, strict=True))


def _flat(tiling: Tiling) -> tuple[int, ...]:
    return *tiling.teams, *tiling.repeats, tiling.depth, tiling.stages


def _halved_and_doubled(number: int) -> list[int]:
    return [each for each in (number // 2, number, 2 * number) if each]


def _staged(dtype: DType, capabilities: Capabilities) -> Iterator[tuple[str, ProductSchedule]]:
    """The default tilings, and those up to two doublings or halvings away."""
    in_pieces = dtype is float32_pieces
    unit = matrix_unit(float16, capabilities) if in_pieces else unit_for(dtype, capabilities)
    if not (capabilities.parallel_groups and unit):
        return
    if in_pieces:
        yield from _near(unit, unit.in_pieces, TwoPieces, capabilities)
        return
    plain = list(_near(unit, list(itertools.chain(*unit.tiers)), GpuSchedule, capabilities))
    larger = _near(unit, [*unit.overlapped, *unit.tiers[0]] if unit.overlapped else [], Overlapped, capabilities)
    overlapped = [(f"{name} overlapped", schedule) for name, schedule in larger]
    yield from filter(None, itertools.chain(*itertools.zip_longest(plain, overlapped)))


def _near(
    unit: Unit, defaults: Sequence[Tiling], kind: type[GpuSchedule], capabilities: Capabilities
) -> Iterator[tuple[str, ProductSchedule]]:
    in_pieces = kind is TwoPieces
    distances: dict[Tiling, float] = {}
    for default in defaults:
        options = [*map(_halved_and_doubled, _flat(default)[:-2])]
        # The bound of float32 in pieces holds for their depth alone.
        options += [[default.depth] if in_pieces else _halved_and_doubled(default.depth)]
        options += [sorted({2, 3, 4, default.stages}) if unit.copy else [1, 2]]
        for settings in itertools.product(*options):
            if (distance := _distance(settings, _flat(default))) <= 2:
                down, across, rows, columns, depth, stages = settings
                tiling = Tiling((down, across), (rows, columns), depth, stages)
                distances[tiling] = min(distance, distances.get(tiling, distance))
    for tiling in sorted(distances, key=distances.__getitem__):
        try:
            schedule = unit.schedule(tiling, kind)
        except ValueError:
            continue
        sums_in_a_lane = math.prod(schedule.shape) // schedule.group_size
        # Pieces keep three sets of sums, and leave some blocks to FMA, which needs four sums in a lane.
        has_room = 4 <= sums_in_a_lane <= 64 if in_pieces else sums_in_a_lane <= 128
        if fits(schedule, capabilities) and has_room and schedule.group_size >= 64:
            yield "{} teams={}x{} repeats={}x{} depth={} stages={}".format(unit.atom.name, *_flat(tiling)), schedule


def _persistent(dtype: DType, capabilities: Capabilities) -> Iterator[tuple[str, ProductSchedule]]:
    for each in persistent.offered(dtype, capabilities):
        yield "persistent crews={} block={}x{} stages={}".format(each.crews, *each.shape, each.stages), each


def _private_elements(schedule: CpuSchedule) -> int:
    """The sums, and for each operand a panel and a transposing strip, whichever way round it lies."""
    sides = schedule.most_rows, schedule.most_columns, schedule.panel_depth
    rows, columns, depth = (padded_pitch(side, schedule.width) for side in sides)
    return rows * columns + (rows + columns + 2 * schedule.width) * depth


def _packed(dtype: DType, capabilities: Capabilities) -> Iterator[tuple[str, ProductSchedule]]:
    if capabilities.parallel_groups:
        return
    default = cpu_schedule(dtype, capabilities)
    # The sums, a line of b and one number of a must stay in the vector registers.
    registers = 32 if capabilities.vector_bytes == 64 else 16
    blocks = [
        (rows, vectors)
        for rows, vectors in itertools.product((4, 6, 8, 12), (2, 3, 4))
        if registers // 2 <= rows * vectors < registers - vectors
    ]
    sides = itertools.product(*map(_halved_and_doubled, (default.most_rows, default.most_columns, default.panel_depth)))
    schedules = []
    for (rows, vectors), (most_rows, most_columns, depth) in itertools.product(blocks, sides):
        columns = vectors * default.width
        most = -(-most_rows // rows) * rows, -(-most_columns // columns) * columns
        schedules.append(CpuSchedule(default.width, rows, vectors, *most, depth))
    usual = [getattr(default, field.name) for field in fields(CpuSchedule)]
    for schedule in sorted(schedules, key=lambda schedule: _distance(astuple(schedule), usual)):
        # The rest is for the tables of a convolution's lines.
        if _private_elements(schedule) * dtype.computed_as.size <= 0.9 * capabilities.private_bytes:
            name = "packed width={} registers={}x{} block={}x{} depth={}".format(*astuple(schedule))
            yield name, replace(default, **asdict(schedule))


#: Searched in this order.
KINDS: list[Kind] = [_persistent, _staged, _packed]


@functools.cache
def candidates(dtype: DType, capabilities: Capabilities) -> dict[str, ProductSchedule]:
    if dtype is float32_pieces and not capabilities.compensates:
        return {}
    return {name: schedule for kind in KINDS for name, schedule in kind(dtype, capabilities)}


TABLE = Table("matmul", (float32, float32_pieces, float16, bfloat16, tfloat32, float64), candidates)

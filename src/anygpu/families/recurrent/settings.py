"""How a pass over a layer's sequences is divided among launches and workgroups.

There are three routes, and rough counts of clock cycles choose between them.

| Route | Suits |
|---|---|
| Many steps in a launch, in which each workgroup reads all the weights at every step | small weights |
| A launch for each stage of a step, whose workgroups share the weights out | steps about as long as a launch |
| The same after a call of the matrix product | longer steps; a single step, which would not repay panels |
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from anygpu.compiler.index import ceil_div
from anygpu.compiler.loop_settings import FULL_GROUP_SIZE, group_size
from anygpu.families.recurrent.cells import Cell
from anygpu.families.recurrent.schedules import Panels
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType

#: Of a launch, to the host or the device, whichever is slower: about 8 µs on a GPU, and 20 µs to wake a CPU's threads.
_GPU_LAUNCH_CYCLES, _CPU_LAUNCH_CYCLES = 14_000, 60_000
#: A GPU's unit multiplies and adds 128 numbers in a cycle and fetches 32 bytes, by these counts. A launch of this many
#: cycles therefore stays within the watchdog's budget for the weakest unit.
_LONGEST_GPU_LAUNCH, _LONGEST_CPU_LAUNCH = 1 << 22, 1 << 28
#: The matrix product and its reductions cost several launches, and it gains little on fewer sequences than these.
_PRODUCT_CYCLES, _PRODUCT_SEQUENCES = 4 * _GPU_LAUNCH_CYCLES, 16
#: The steps of one Plan, where each has its own launches. It is even, so that every Plan starts at the first slot.
_PLANNED_STEPS = 16


class StageShape(NamedTuple):
    depth: int
    units: int
    parts: int


class Pass(NamedTuple):
    """The forward or the backward pass of a layer, over sequences of any length."""

    cell: Cell
    dtype: DType
    directions: int
    batch: int
    size: int
    #: Zero if there is no projection.
    projected_size: int
    is_backward: bool = False

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.projected_size or self.size, self.size)[: self.cell.states]

    @property
    def stages(self) -> tuple[StageShape, ...]:
        gates, size, hidden = self.cell.gates, self.size, self.state_sizes[0]
        if self.is_backward:
            stages = StageShape(gates * size, hidden, 1), StageShape(hidden, size, 1)
        else:
            stages = StageShape(hidden, size, gates), StageShape(size, hidden, 1)
        return stages if self.projected_size else stages[:1]


class Division(NamedTuple):
    """How a stage is divided among workgroups."""

    #: None where the matrix product multiplies.
    panels: Panels | None
    #: The sequences that a work-item takes at once.
    tile_sequences: int
    #: The most that a workgroup takes.
    sequences: int
    units: int
    #: On GPUs, the logarithm of the panels that a workgroup takes at once.
    panel_bits: int = 0
    #: For a step of all workgroups.
    cycles: int = 0


class Route(NamedTuple):
    divisions: tuple[Division, ...]
    #: The most steps that a Plan may take.
    steps: int
    #: Whether they are all one launch.
    is_one_launch: bool = False


#: Takes one of the three routes. Its panels do not depend on the size of a workgroup.
type Router = Callable[[Pass, Capabilities], Route]


def _waves(work: Pass, stage: StageShape, sequences: int, units: int, capabilities: Capabilities) -> int:
    groups = work.directions * ceil_div(work.batch, sequences) * ceil_div(stage.units, units)
    return ceil_div(groups, capabilities.compute_units)


def _on_cpu(work: Pass, stage: StageShape, capabilities: Capabilities, is_whole: bool) -> Iterator[Division]:
    width, cores = capabilities.vector_bytes // work.dtype.computed_as.size, capabilities.compute_units
    panels = Panels(min(4 // stage.parts, ceil_div(stage.units, width)), width, 1)
    strips, count = stage.parts * panels.repeats, ceil_div(stage.units, panels.units)
    tile = 4 if capabilities.vector_bytes == 64 or strips < 4 else 3
    unit_blocks = 1 if is_whole else min(count, ceil_div(cores, work.directions))
    sequences = ceil_div(work.batch, ceil_div(cores, work.directions * unit_blocks))
    units = ceil_div(count, unit_blocks) * panels.units
    multiplying, fetching = ceil_div(sequences, tile) * tile // 2, capabilities.vector_bytes // 16
    cycles = units // panels.units * strips * (stage.depth * (multiplying + fetching) + 40 * sequences)
    yield Division(panels, tile, sequences, units, 0, cycles * _waves(work, stage, sequences, units, capabilities))


def _on_gpu(work: Pass, stage: StageShape, capabilities: Capabilities, is_whole: bool) -> Iterator[Division]:
    panels, size = Panels(4 // stage.parts, 4, 4), work.dtype.computed_as.size
    strips, tile = stage.parts * panels.repeats, 16 // size
    lane_bits = (group_size(capabilities) // panels.width).bit_length()
    for panel_bits, sequence_bits in itertools.product(range(lane_bits), repeat=2):
        if panel_bits + sequence_bits >= lane_bits:
            continue
        sequences, at_once = tile << sequence_bits, panels.units << panel_bits
        depth_lanes = 1 << lane_bits - 1 - panel_bits - sequence_bits
        units = ceil_div(stage.units, at_once) * at_once if is_whole else at_once
        fetched = depth_lanes * panels.run * (sequences * size + at_once * stage.parts * work.dtype.size)
        # Loads from the nearest cache take twice as long as the multiplications that they feed.
        turn = 2 * FULL_GROUP_SIZE * tile * strips * panels.run // 128 + fetched // 32
        finishing = 1500 + 30 * depth_lanes + 2 * sequences * at_once
        cycles = units // at_once * (ceil_div(stage.depth, depth_lanes * panels.run) * turn + finishing)
        waves = _waves(work, stage, sequences, units, capabilities)
        yield Division(panels, tile, sequences, units, panel_bits, cycles * waves)


def _cycles(divisions: Sequence[Division]) -> int:
    return sum(division.cycles for division in divisions)


def _fastest(work: Pass, capabilities: Capabilities, is_whole: bool) -> tuple[Division, ...]:
    """In one launch, a workgroup has the same sequences at every stage."""
    divide = _on_gpu if capabilities.parallel_groups else _on_cpu
    options = itertools.product(*(divide(work, stage, capabilities, is_whole) for stage in work.stages))
    return min((each for each in options if not is_whole or each[0].sequences == each[-1].sequences), key=_cycles)


def in_one_launch(work: Pass, capabilities: Capabilities) -> Route:
    divisions = _fastest(work, capabilities, True)
    longest = _LONGEST_GPU_LAUNCH if capabilities.parallel_groups else _LONGEST_CPU_LAUNCH
    return Route(divisions, max(longest // _cycles(divisions), 1), is_one_launch=True)


def step_by_step(work: Pass, capabilities: Capabilities) -> Route:
    return Route(_fastest(work, capabilities, False), _PLANNED_STEPS)


def after_products(work: Pass, capabilities: Capabilities) -> Route:
    size, sequences = group_size(capabilities), ceil_div(work.batch, capabilities.compute_units)
    divisions = (
        Division(None, 1, 1, size) if capabilities.parallel_groups else Division(None, 1, sequences, stage.units)
        for stage in work.stages
    )
    return Route(tuple(divisions), _PLANNED_STEPS)


def choose(work: Pass, capabilities: Capabilities, is_single_step: bool = False) -> Router:
    if is_single_step:
        return after_products
    whole, stepwise, stages = in_one_launch(work, capabilities), step_by_step(work, capabilities), len(work.stages)
    on_gpu, cycles = capabilities.parallel_groups, _cycles(stepwise.divisions)
    if on_gpu and cycles > stages * _PRODUCT_CYCLES and work.batch >= _PRODUCT_SEQUENCES:
        return after_products
    launching = stages * (_GPU_LAUNCH_CYCLES if on_gpu else _CPU_LAUNCH_CYCLES)
    return in_one_launch if _cycles(whole.divisions) <= cycles + launching else step_by_step

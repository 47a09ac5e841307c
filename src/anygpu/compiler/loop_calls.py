"""Turns fused loops into kernel calls: settles the loops, the vectors and the workgroups."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Container, Hashable, Sequence

from anygpu.compiler import large_loops, loop_kernel, loop_settings
from anygpu.compiler.effects import carried
from anygpu.compiler.expressions import Storage
from anygpu.compiler.fusion import Fused
from anygpu.compiler.index import Var, coalesce, row_major, volume
from anygpu.compiler.instructions import Flattener, index_type
from anygpu.compiler.loop_kernel import Pass, Program, Space, Teams
from anygpu.compiler.steps import Loop
from anygpu.lang.arguments import Divisor, Parameter, replace_leaves
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall
from anygpu.lang.view import Axis

_LINE_ELEMENTS = 16


def _flatten(
    kernel: Fused, kept: Container[Storage]
) -> tuple[Flattener, list[tuple[tuple[Var, ...], Pass, list[int]]]]:
    """Each pass with its column variables and the numbers of its writes. A reduction is stored by a pass of its own."""
    all_columns = [variable for member in kernel.members for variable in member.columns]
    flattener = Flattener(all_columns, carried(member.loop for member in kernel.members))
    passes, read_back = [], kernel.read_back()
    for members in kernel.passes:
        columns, totals = members[0].columns, []
        writes: list[int] = []
        writes_of_totals: list[int] = []
        flattener.forget(read_back)
        for member in members:
            store, first = member.loop.store, flattener.write_count
            totals += flattener.add_store(store, member.names, columns, kept=store.storage in kept)
            (writes_of_totals if member.loop.reduces else writes).extend(range(first, flattener.write_count))
        overwritten = {member.loop.store.storage for member in members if member.loop.overwrites}
        old_values = flattener.loads_from(overwritten) if kernel.columns and not columns else ()
        if totals or writes:
            passes.append((columns, Pass(None, tuple(dict.fromkeys(totals)), (), old_values), writes))
        if writes_of_totals:
            passes.append(((), Pass(None, (), (), ()), writes_of_totals))
    return flattener, passes


def loop_call(
    kernel: Fused, kept: Container[Storage], capabilities: Capabilities, orders: dict[Loop, Hashable] | None = None
) -> KernelCall:
    """The call that runs a kernel of fused loops. Only stores to `kept` storages reach memory.

    `orders` gets, for each reduction, all that decides the order in which it takes its elements.
    """
    leader, on_gpu = kernel.leader, capabilities.parallel_groups
    flattener, passes = _flatten(kernel, kept)
    forms = flattener.forms
    row_loops = coalesce(kernel.rows, forms)
    column_loops = {columns: coalesce(columns, forms) for columns, _, _ in passes if columns}
    vector_loops = [loops[-1][0] for loops in (column_loops.values() if leader.along_columns else [row_loops])]
    steps = [(place.dtype.size, [*map(place.address.coefficient, vector_loops)]) for place in flattener.places]
    contiguous_sizes = [size for size, along in steps if 1 in along]
    # A loop in order has nothing to gain from vectors unless it stores them whole.
    is_scalar = leader.in_order and 1 not in steps[-1][1]
    width = 1 if is_scalar else loop_settings.vector_width(contiguous_sizes, capabilities)
    if leader.reduces and not on_gpu and all(len(work.totals) <= 2 for _, work, _ in passes):
        # A whole cache line at a time: chains of additions overlap, and a walk down columns fetches no line twice.
        width = _LINE_ELEMENTS
    elements = volume(kernel.rows) * max(map(volume, column_loops), default=1)
    dtype = index_type(max(flattener.largest_index(), volume(kernel.rows), *map(volume, column_loops)))
    all_loops = [variable for loops in (row_loops, *column_loops.values()) for variable, _ in loops]
    is_large = loop_settings.is_large(elements, capabilities) and not leader.in_order
    vectors = large_loops.Vectors(width)
    if is_large:
        element_loops = None if leader.reduces else row_loops
        vectors = large_loops.vectors(flattener, elements, all_loops, vector_loops, element_loops)
    width, grid, twice = vectors
    instructions, writes = flattener.finish(all_loops, vector_loops, width, dtype, on_gpu=on_gpu, grid=grid)
    if twice:
        row_loops[0] = row_loops[0][0], row_loops[0][1] // 2

    def units(loops: Sequence[tuple[Var, int]]) -> list[int]:
        *outer, last = (extent for _, extent in loops)
        last += 0 if grid is None else width - 1
        return [*outer, -(-last // width) if on_gpu and loops[-1][0] in vector_loops else last]

    def space(loops: Sequence[tuple[Var, int]], share: int) -> Space:
        lanes = width if loops[-1][0] in vector_loops else 1
        # Element-wise kernels gain next to nothing from knowing it, and so share their programs with small ones.
        is_whole = is_large and (leader.reduces or twice) and grid is None and loops[-1][1] % lanes == 0
        return Space(
            axis=Axis.of(units(loops), dtype),
            first_loop=all_loops.index(loops[0][0]),
            width=lanes,
            last_extent=Parameter(loops[-1][1], dtype, "extent") if on_gpu else None,
            share=Parameter(share, dtype, "share"),
            is_whole=is_whole,
            grid=None if grid is None else writes[0].access.address,
        )

    row_units, teams, group_size = math.prod(units(row_loops)), None, loop_settings.group_size(capabilities)
    bits = 0
    split_share = {
        columns: loop_settings.split_share(math.prod(units(loops)), leader.splits, leader.along_columns)
        for columns, loops in column_loops.items()
    }
    if on_gpu and leader.reduces:
        bits = loop_settings.member_bits(
            row_units, split_share[kernel.columns], leader.along_columns, leader.splits, capabilities
        )
        share, teams = group_size >> bits, Teams(Parameter(bits, name="member_bits"), leader.along_columns)
    else:
        share = loop_settings.row_share(row_units, elements, leader.splits, not leader.along_columns, capabilities)
    groups = -(-row_units // share)
    for loop, names, columns in kernel.members if orders is not None else ():
        if loop.reduces and orders is not None:
            element = row_major(loop.columns).renamed(names)
            walk = tuple((extent, element.coefficient(last)) for last, extent in column_loops[columns])
            lanes = width if leader.along_columns else 1
            orders[loop] = (walk, lanes, split_share[columns], bits) if loop.rounds else ()
    spaces = {columns: space(loops, split_share[columns]) for columns, loops in column_loops.items()}
    works = [
        work._replace(columns=spaces.get(columns), writes=tuple(writes[number] for number in numbers))
        for columns, work, numbers in passes
    ]
    if is_large:
        turns = [split_share.get(columns, 0) >> bits for columns, _, _ in passes]
        works = large_loops.unrolled(works, turns, instructions, elements, width)
    program = Program(
        instructions=instructions,
        rows=space(row_loops, share),
        passes=tuple(works),
        split_groups=Divisor.of(groups) if leader.reduces else None,
        split_stride=Parameter(leader.split_stride, dtype, "split_stride") if leader.reduces else None,
        teams=teams,
        twin_distance=Parameter(row_loops[0][1], dtype, "twin_distance") if twice else None,
    )
    return KernelCall(loop_kernel.fused, (program,), groups * leader.splits, group_size)


def batch_slots(call: KernelCall, count: int, capabilities: Capabilities) -> int:
    """How many of `count` such calls share a launch. Few sizes of batch keep the programs few."""
    slots = count if count <= 2 else 4 if count <= 4 else 16
    if capabilities.most_buffers:
        slots = min(slots, capabilities.most_buffers // len(call.buffers))
    return max(1, min(slots, capabilities.argument_bytes // call.argument_bytes))


def batched_call(calls: Sequence[KernelCall], slots: int) -> KernelCall:
    """One launch for independent calls of one program."""
    programs = [call.arguments[0] for call in calls]
    ends = list(itertools.accumulate(call.groups for call in calls))
    # Spare slots hold copies that no workgroup reaches, so that one program serves any number of calls.
    programs += [replace_leaves(programs[0], functools.cache(copy.copy)) for _ in range(slots - len(calls))]
    first_groups = tuple(Parameter(ends[min(slot, len(calls) - 1)], name="first_group") for slot in range(slots - 1))
    return KernelCall(loop_kernel.batched, (tuple(programs), first_groups), ends[-1], calls[0].group_size)

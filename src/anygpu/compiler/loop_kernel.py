"""The kernel behind every element-wise operator, reduction, scan and scatter, for CPUs and for GPUs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anygpu.compiler.combines import MEAN, SPREAD, SUM
from anygpu.compiler.evaluation import Point
from anygpu.compiler.expressions import Combine
from anygpu.compiler.instructions import Form, Instruction, Write
from anygpu.compiler.totals import Moments, Total, running_total
from anygpu.lang.arguments import Buffer, Divisor, Leaves, replace_leaves
from anygpu.lang.control import Variable, barrier, group_id, group_size, loop, otherwise, thread_id, when
from anygpu.lang.memory import scratch
from anygpu.lang.values import Int, Value, as_value, fold_lanes, maximum, minimum, where
from anygpu.lang.view import Axis

#: The local memory that a work-item may take for the values that its team combines at once.
_CELL_BYTES = 64


class Space(NamedTuple):
    """Nested loops, numbered from `first_loop`, with vectors of `width` along the last.

    On GPUs `axis` counts whole vectors, and `last_extent` is the last loop's extent in elements.
    """

    axis: Axis
    first_loop: int
    width: int
    last_extent: Value | None
    #: How much of the axis one workgroup (of the rows) or one split (of the columns) takes.
    share: Value
    #: On GPUs: whether the last loop is known to consist of whole vectors.
    is_whole: bool = False
    #: On GPUs: if vectors do not begin with their row, the address that is aligned where they do.
    grid: Form | None = None

    def at(self, outer: Point, unit: Value, shift: Int = 0) -> Point:
        """The vector with this number, moved by `shift` in the slowest loop."""
        assert self.last_extent is not None
        digits = self.axis.digits(unit)
        *digits, last = digits[0] + shift, *digits[1:]
        first = last * self.width
        if self.grid is None:
            count = None if self.is_whole else self.last_extent - last * self.width
            return outer.inside(self.first_loop, [*digits, first], self.width, count)
        first -= outer.inside(self.first_loop, [*digits, as_value(0)]).start(self.grid) & (self.width - 1)
        point = outer.inside(self.first_loop, [*digits, first], self.width, self.last_extent - first)
        return replace(point, skipped=maximum(-first, 0))

    def whole_part(self, stop: Value) -> tuple[Space, Value]:
        """The space of the whole vectors before `stop`, and where they end. Only a single loop may have others."""
        assert self.last_extent is not None and (self.is_whole or not self.axis.inner)
        whole_stop = stop if self.is_whole else minimum(stop, self.last_extent // self.width)
        return self._replace(is_whole=True), whole_stop

    def sweep(self, outer: Point, start: Value, stop: Value, step: Int = 1) -> Iterator[Point]:
        if self.last_extent is not None:
            for unit in loop(start, stop, step, name="unit"):
                yield self.at(outer, unit)
            return
        for run in self.axis.runs(start, stop):
            for i in loop(run.first, run.stop, self.width):
                yield outer.inside(self.first_loop, [*run.outer_digits, i], self.width, run.stop - i)

    def part(self, number: Value) -> tuple[Value, Value]:
        start = minimum(number.to(self.share.dtype) * self.share, self.axis.size)
        return start, start + minimum(self.share, self.axis.size - start)


class Pass(NamedTuple):
    columns: Space | None
    #: Reductions and scans.
    totals: tuple[int, ...]
    writes: tuple[Write, ...]
    #: The loads of what a pass without columns overwrites. Later passes may need them, so they come first.
    old_values: tuple[int, ...]
    #: How many whole vectors a work-item takes in one turn of a loop of their own; zero if there is no such loop.
    unrolled: int = 0

    def roots(self, instructions: Sequence[Instruction]) -> list[int]:
        return [instructions[number].operands[0] for number in self.totals] + [write.value for write in self.writes]

    def loads(self, instructions: Sequence[Instruction]) -> list[int]:
        """The loads that each of its turns makes, and that wait for no other value."""
        needed = set(self.roots(instructions))
        for number in reversed(range(len(instructions))):
            if number in needed and instructions[number].kind != "reduce":
                needed.update(instructions[number].operands)
        found = ((number, instructions[number]) for number in sorted(needed))
        return [
            n for n, each in found if each.kind == "load" and not each.operands and (each.varies or not self.columns)
        ]


class Teams(NamedTuple):
    """How a GPU's workgroup divides into teams of one row each. Whichever runs along memory takes the low bits."""

    member_bits: Value
    members_are_adjacent: bool


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]
    rows: Space
    passes: tuple[Pass, ...]
    #: For kernels with columns: the workgroups of one split, and the distance between the splits' results.
    split_groups: Divisor | None
    split_stride: Value | None
    teams: Teams | None
    #: For an element-wise kernel whose work-items take a second vector: how far on that lies in the slowest loop.
    twin_distance: Value | None


class _Team(NamedTuple):
    """The work-items on one row: `size` of them, `spacing` apart in their workgroup."""

    member: Int = 0
    size: Int = 1
    spacing: Int = 1
    bits: Value | None = None

    def combined(self, values: Sequence[tuple[Value, Combine]]) -> list[Value]:
        """Each value, combined over the team. As many as fit into local memory share their barriers."""
        if self.bits is None or not values:
            return [value for value, _ in values]
        count = max(1, _CELL_BYTES // max(value.width * max(value.dtype.size, 4) for value, _ in values))
        return [total for at in range(0, len(values), count) for total in self._tree(values[at : at + count])]

    def _tree(self, values: Sequence[tuple[Value, Combine]]) -> list[Value]:
        assert self.bits is not None
        thread, arrays = thread_id(), []
        for number, (value, combine) in enumerate(values):
            cells = scratch(f"cells{number or ''}", value.dtype, group_size() * value.width)
            cells.store(thread * value.width, value, aligned=True)
            arrays.append((cells, value.width, combine.function))
        barrier()
        # Each barrier that might be skipped doubles PoCL's compile time, so a team of one makes an idle turn.
        for level in loop(0, maximum(self.bits, 1), name="level", never_empty=True):
            distance = as_value(self.size) >> (level + 1)
            with when(distance > self.member):
                for cells, width, function in arrays:
                    places = thread, thread + distance * self.spacing
                    pair = [cells.load(at * width, width, aligned=True) for at in places]
                    cells.store(thread * width, function(*pair), aligned=True)
            barrier()
        totals = [
            cells.load((thread - self.member * self.spacing) * width, width, aligned=True) for cells, width, _ in arrays
        ]
        # The next reduction uses the same cells.
        barrier()
        return totals


class _Totals:
    """The running totals of one pass over a row."""

    def __init__(self, row: Point, work: Pass, columns: Space) -> None:
        self._instructions = {number: row.instructions[number] for number in work.totals}
        self._width, self._lanes = max(row.width, columns.width), columns.width
        self._running: dict[int, Total] = {}
        #: By the number of their operand, which a mean and a spread may share.
        self._moments: dict[int, Moments] = {}
        for number, (_, dtype, operands, combine, _) in self._instructions.items():
            if combine not in (MEAN, SPREAD):
                self._running[number] = running_total(combine, dtype, self._width)
            elif operands[0] not in self._moments:
                has_gaps = self._lanes > 1 and not columns.is_whole
                self._moments[operands[0]] = Moments(dtype, self._width, has_gaps=has_gaps)

    def include(self, point: Point) -> None:
        has_gaps = self._lanes > 1 and point.count is not None
        for number, running in self._running.items():
            total = self._instructions[number]
            value = point.value(total.operands[0])
            if has_gaps:
                value = where(point.live_lanes(), value, total.detail.identity(total.dtype))
            running.include(value.spread(self._width))
            if total.kind == "scan":
                point.values[number] = running.get()
        for operand, moments in self._moments.items():
            moments.include(point.value(operand), point.live_lanes() if has_gaps else True)

    def results(self, team: _Team) -> dict[int, Value]:
        def folded(value: Value, combine: Combine) -> tuple[Value, Combine]:
            return fold_lanes(value, combine.function) if self._lanes > 1 else value, combine

        def add_up(values: Sequence[Value]) -> list[Value]:
            return team.combined([folded(value, SUM) for value in values])

        totals = {number: total for number, total in self._instructions.items() if total.kind == "reduce"}
        own = {n: folded(each.get(), totals[n].detail) for n, each in self._running.items() if n in totals}
        found = dict(zip(own, team.combined([*own.values()]), strict=True))
        moments = {operand: each.joined(add_up, self._lanes) for operand, each in self._moments.items()}
        return found | {n: moments[total.operands[0]][total.detail] for n, total in totals.items() if n not in found}


def _loaded(points: Sequence[Point], work: Pass) -> Sequence[Point]:
    """The points, once all their loads are under way. No compiler would move those ahead of another point's stores."""
    for point in points:
        for number in work.loads(point.instructions):
            point.value(number)
    return points


def _column_pass(row: Point, work: Pass, team: _Team, split: Value) -> None:
    columns = work.columns
    assert columns is not None
    row.hoist(work.roots(row.instructions))
    totals = _Totals(row, work, columns)
    start, stop = columns.part(split)
    member, size = (as_value(number).to(start.dtype) for number in (team.member, team.size))
    first, stop, outer = start + member, where(row.exists, stop, 0), replace(row, exists=True)
    if work.unrolled:
        # Whole vectors, several at a time. The plain loop takes the rest, so the order of the elements is the same.
        resumed, stride = Variable(first, "resumed"), size * work.unrolled
        whole, whole_stop = columns.whole_part(stop)
        for unit in loop(first, whole_stop - (stride - size), stride, name="unit", unroll=1):
            for point in _loaded([whole.at(outer, unit + size * turn) for turn in range(work.unrolled)], work):
                totals.include(point)
                point.write(work.writes)
            resumed.set(unit + stride)
        first = resumed.get()
    for point in columns.sweep(outer, first, stop, size):
        totals.include(point)
        point.write(work.writes)
    row.values.update(totals.results(team))


def _row(program: Program, row: Point, team: _Team, split: Value) -> None:
    for work in program.passes:
        if work.columns:
            _column_pass(row, work, team, split)
            continue
        row.hoist(work.old_values)
        if team.bits is not None:
            row.hoist(write.value for write in work.writes)
            if work.old_values:
                # The whole team must have read the old values before its leader replaces them.
                barrier(orders_global=True)
        shift = 0 if program.split_stride is None else split.to(row.index_type) * program.split_stride
        with when(as_value(row.exists) & as_value(team.member).equals(0) if team.bits is not None else True):
            (row if team.bits is None else row.inside(0, ())).write(work.writes, shift)


def _run(program: Program, group: Value) -> None:
    rows = program.rows
    split, group = program.split_groups.divide(group) if program.split_groups else (as_value(0), group)
    start, stop = rows.part(group)
    origin = Point(program.instructions, start.dtype, overreads=rows.last_extent is None)
    if program.twin_distance is not None:
        (work,), unit = program.passes, start + thread_id().to(start.dtype)
        with when(unit < stop):
            for row in _loaded([rows.at(origin, unit, shift) for shift in (0, program.twin_distance)], work):
                row.write(work.writes)
        return
    if program.teams is None:
        for row in rows.sweep(origin, start + thread_id().to(start.dtype), stop, group_size()):
            _row(program, row, _Team(), split)
        return
    bits, thread = program.teams.member_bits, thread_id()
    size, row_bits = 1 << bits, group_size().bit_length() - 1 - bits
    if program.teams.members_are_adjacent:
        member, spacing, place = thread & (size - 1), as_value(1), thread >> bits
    else:
        member, spacing, place = thread >> row_bits, 1 << row_bits, thread & ((1 << row_bits) - 1)
    unit = start + place.to(start.dtype)
    # Teams beyond the last row still have to reach the barriers.
    row = replace(rows.at(origin, minimum(unit, stop - 1)), exists=unit < stop)
    _row(program, row, _Team(member, size, spacing, bits), split)


def fused(program: Program) -> None:
    _run(program, group_id())


def _selected(leaves: Sequence[Sequence[Any]], group: Value, first_groups: Sequence[Value]) -> tuple[Value, list[Any]]:
    """The first workgroup and the leaves of the slot that `group` falls in, by going through every slot."""
    first, chosen = as_value(0), list(leaves[0])
    for candidates, start in zip(leaves[1:], first_groups, strict=True):
        reached = group >= start
        first = where(reached, start, first)
        chosen = [
            old.unless(reached, new) if isinstance(new, Buffer) else where(reached, new, old)
            for old, new in zip(chosen, candidates, strict=True)
        ]
    return first, chosen


def _bisected(leaves: Sequence[Sequence[Any]], group: Value, first_groups: Sequence[Value]) -> tuple[Value, list[Any]]:
    """Like `_selected`, by branches that reach only one slot. A GPU pays for the search once for each vector."""
    slots = [[first, *own] for first, own in zip((as_value(0), *first_groups), leaves, strict=True)]
    cells = [leaf.variable() if isinstance(leaf, Buffer) else Variable(leaf, "chosen") for leaf in slots[0]]

    def search(among: Sequence[Sequence[Any]]) -> None:
        if half := len(among) // 2:
            with when(group < among[half][0]):
                search(among[:half])
            with otherwise():
                search(among[half:])
            return
        for cell, leaf in zip(cells, among[0], strict=True):
            (cell.set if isinstance(cell, Variable) else cell.point_at)(leaf)

    search(slots)
    first, *chosen = (cell.get() if isinstance(cell, Variable) else cell for cell in cells)
    assert isinstance(first, Value)
    return first, chosen


def batched(programs: tuple[Program, ...], first_groups: tuple[Value, ...]) -> None:
    """Runs programs that differ only in their buffers and parameters, each on its own range of workgroups."""
    group = group_id()
    leaves: list[list[Any]] = [[*found.buffers, *found.parameters] for found in map(Leaves.of, programs)]
    first, chosen = (_bisected if group_size() > 1 else _selected)(leaves, group, first_groups)
    _run(replace_leaves(programs[0], dict(zip(leaves[0], chosen, strict=True)).__getitem__), group - first)

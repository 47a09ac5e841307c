"""The kernel that takes a layer through time, forward or backward, in one direction or in both.

A time step has one stage, or two with a projection. A stage multiplies its *relay*, which the stage before it has
filled, by a matrix of weights, and finishes the sums element by element. Sequences are independent, so a workgroup that
has all the units of its sequences can take many steps in one launch. Otherwise each stage of a step is a launch.

Every array is made of rows, in which the parts of a term, such as the gates, lie side by side.

| Array | Has a row for each |
|---|---|
| those in `ForwardRows` and `BackwardRows` | step, sequence that has the step, and direction |
| a state, which is updated in place | direction and sequence |
| a relay | slot, direction and sequence. Steps take turns with the first two slots, so that none reads what it writes |
| the bias | direction |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from anygpu.families.recurrent.cells import Cell, Term
from anygpu.lang.arguments import Divisor, split_index
from anygpu.lang.control import group_id, loop
from anygpu.lang.dtypes import int32, int64
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Int, Value, as_value, literal, minimum, where

#: Where the backward pass leaves each sequence's last gradients of the gates, from which the initial state's follow.
LAST_SLOT = 2


@dataclass
class _ValueTerm(Term):
    value: Value

    def map(self, function: Callable[..., Value], *others: _ValueTerm, cost: int = 1) -> _ValueTerm:
        return _ValueTerm(function(*(each.value for each in (self, *others))))


class Timeline(NamedTuple):
    """Which rows each time step has."""

    steps: Value
    batch: Value
    directions: Value
    #: For packed sequences: the first row of each step, from an empty one before the first to two after the last.
    starts: Pointer | None

    def first_row(self, time: Value) -> Value:
        return time.to(int64) * self.batch.to(int64) if self.starts is None else self.starts[time + 1]

    def sequences(self, time: Value) -> Value:
        """How many have this step, which may lie just outside the timeline. They are always the first ones."""
        if self.starts is None:
            return where((time >= 0) & (time < self.steps), self.batch, 0)
        return (self.starts[time + 2] - self.starts[time + 1]).to(int32)


class Block(NamedTuple):
    """A workgroup's part of a stage. It may have no sequences."""

    direction: Value
    first_sequence: Value
    stop_sequence: Value
    first_unit: Value
    stop_unit: Value


class Grid(NamedTuple):
    """The most sequences and units that a workgroup takes, and how many blocks that makes of each."""

    sequences: Value
    units: Value
    blocks: tuple[Divisor, Divisor]


class StepSchedule(Protocol):
    def sums(self, stage: Stage, block: Block, rows: Value) -> Iterator[tuple[Value, Value, list[Value]]]:
        """A loop over a sequence, a unit, and each part's sums from that unit on. It ends with the workgroup in step.

        `rows` is the row of the relay that the block's direction begins at.
        """


class Stage(NamedTuple):
    schedule: StepSchedule
    relay: Pointer
    #: What the schedule takes beside the relay: the weights, or the finished sums.
    operand: Pointer
    #: The length of the relay's rows, which end in zeros if they are padded.
    depth: Value
    units: Value
    parts: int


class _Place(NamedTuple):
    """Neighbouring units of one sequence at one step."""

    timeline: Timeline
    direction: Value
    sequence: Value
    #: In the arrays that have one for each step.
    row: Value
    unit: Value
    units: Value
    width: int

    def state_row(self, slot: Int = 0) -> Value:
        return _first_state_row(self.timeline, slot, self.direction) + self.sequence.to(int64)

    def _line(self, array: Pointer, row: Value, length: Value) -> Pointer:
        return array + (row.to(int64) * length.to(int64) + self.unit.to(int64))

    def load(self, array: Pointer, row: Value, parts: int = 1) -> list[_ValueTerm]:
        line = self._line(array, row, self.units * parts)
        return [_ValueTerm(line.load(self.units * part, self.width)) for part in range(parts)]

    def store(
        self, array: Pointer | None, row: Value, terms: Sequence[_ValueTerm], length: Value | None = None
    ) -> None:
        if array is not None:
            line = self._line(array, row, self.units * len(terms) if length is None else length)
            for part, term in enumerate(terms):
                line.store(self.units * part, term.value, count=self.units - self.unit)

    def hand_on(self, stage: Stage, slot: Value, terms: Sequence[_ValueTerm]) -> None:
        self.store(stage.relay, self.state_row(slot), terms, stage.depth)


def _first_state_row(timeline: Timeline, slot: Int, direction: Value) -> Value:
    return (as_value(slot) * timeline.directions + direction).to(int64) * timeline.batch.to(int64)


class ForwardRows[Array](NamedTuple):
    inputs: Array
    outputs: Array
    #: The rest is for the backward pass: the cell's terms, the hidden state before each step, and that before its
    #: projection.
    kept: Array | None = None
    previous: Array | None = None
    unprojected: Array | None = None

    @property
    def written(self) -> Sequence[Array | None]:
        return self[1:]


class BackwardRows[Array](NamedTuple):
    of_outputs: Array
    kept: Array
    of_inputs: Array
    #: The gradients of the hidden state's gates, if they differ from the input's; and of a projection's results.
    of_hiddens: Array | None = None
    of_projected: Array | None = None

    @property
    def written(self) -> Sequence[Array | None]:
        return self[2:]


class Forward(NamedTuple):
    """The cell, and then any projection."""

    cell: Cell
    stages: tuple[Stage, ...]
    states: tuple[Pointer, ...]
    rows: ForwardRows[Pointer]
    bias: Pointer

    def finish(self, number: int, at: _Place, sums: list[_ValueTerm], slot: Value, is_last: Value) -> None:
        """Loads come before all stores, since a compiler cannot tell that they may."""
        cell, rows, own, is_final = self.cell, self.rows, at.state_row(), number + 1 == len(self.stages)
        hidden, previous = sums[0], at.load(self.states[0], own) if is_final else []
        if number == 0:
            others = [term for state in self.states[1:] for term in at.load(state, own)]
            hiddens = [
                total + bias for total, bias in zip(sums, at.load(self.bias, at.direction, cell.gates), strict=True)
            ]
            (hidden, *new), saved = cell.step(
                at.load(rows.inputs, at.row, cell.gates), hiddens, (previous + others)[-1]
            )
            at.store(rows.kept, at.row, saved + others)
            for state, term in zip(self.states[1:], new, strict=True):
                at.store(state, own, [term])
        if is_final:
            at.store(rows.previous, at.row, previous)
            at.store(rows.outputs, at.row, [hidden])
            at.store(self.states[0], own, [hidden])
            at.hand_on(self.stages[0], 1 - slot, [hidden])
        else:
            at.store(rows.unprojected, at.row, [hidden])
            at.hand_on(self.stages[1], slot, [hidden])


class Backward(NamedTuple):
    """The hidden state's gradient, then through any projection, and through the cell.

    The states hold their own gradients, less what reaches the hidden state through its gates. The relay holds that.
    """

    cell: Cell
    stages: tuple[Stage, ...]
    states: tuple[Pointer, ...]
    rows: BackwardRows[Pointer]

    def finish(self, number: int, at: _Place, sums: list[_ValueTerm], slot: Value, is_last: Value) -> None:
        cell, rows, own, of_hidden = self.cell, self.rows, at.state_row(), sums[0]
        zero = _ValueTerm(literal(0, of_hidden.value.dtype, at.width))
        if number == 0:
            of_hidden += at.load(self.states[0], own)[0] + at.load(rows.of_outputs, at.row)[0]
        if number + 1 < len(self.stages):
            at.store(rows.of_projected, at.row, [of_hidden])
            at.hand_on(self.stages[1], slot, [of_hidden])
        else:
            of_others = [term for state in self.states[1:] for term in at.load(state, own)]
            of_inputs, of_hiddens, of_state = cell.gradients(
                [of_hidden, *of_others], at.load(rows.kept, at.row, cell.kept)
            )
            at.store(rows.of_inputs, at.row, of_inputs)
            at.store(rows.of_hiddens, at.row, of_hiddens)
            at.store(self.states[-1], own, [of_state or zero])
            at.hand_on(self.stages[0], where(is_last, LAST_SLOT, 1 - slot), of_hiddens)
        if number == 0 and cell.states > 1:
            at.store(self.states[0], own, [zero])


def recurrence(
    work: Forward | Backward, numbers: range, grid: Grid, timeline: Timeline, first: tuple[Value, Value], count: Value
) -> None:
    """Takes `count` steps, of each the stages with these `numbers`. The two parts of `first` add up to those taken."""
    direction, sequence_block, unit_block = split_index(group_id(), grid.blocks)
    first_sequence, first_unit, start = sequence_block * grid.sequences, unit_block * grid.units, first[0] + first[1]
    descends = direction.equals(int(isinstance(work, Forward)))
    for taken in loop(start, start + count, name="taken", never_empty=True):
        time, slot = where(descends, timeline.steps - 1 - taken, taken), taken & 1
        stop_sequence = minimum(first_sequence + grid.sequences, timeline.sequences(time))
        first_row, going_on = timeline.first_row(time), timeline.sequences(where(descends, time - 1, time + 1))
        for number in numbers:
            stage = work.stages[number]
            block = Block(
                direction, first_sequence, stop_sequence, first_unit, minimum(first_unit + grid.units, stage.units)
            )
            for sequence, unit, sums in stage.schedule.sums(stage, block, _first_state_row(timeline, slot, direction)):
                row = (first_row + sequence.to(int64)) * timeline.directions.to(int64) + direction.to(int64)
                at = _Place(timeline, direction, sequence, row, unit, stage.units, sums[0].width)
                work.finish(number, at, [*map(_ValueTerm, sums)], slot, sequence >= going_on)

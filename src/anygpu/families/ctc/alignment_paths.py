"""The sums over alignments behind CTC, of Graves, Fernández, Gomez and Schmidhuber (2006), in logarithms."""

from __future__ import annotations

import math

from anygpu.families.items import Lanes
from anygpu.lang.control import Variable, barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, call, literal, minimum, where
from anygpu.lang.view import is_below

#: The states of one work-item, where the sums pass through local memory.
MOST_OWN_STATES = 4
#: Steps that take about as long as a load from global memory. It is even, since two rows take turns.
_STEPS_AHEAD = 4


def _log_sum(first: Value, second: Value, third: Value) -> Value:
    peak = call("fmax", call("fmax", first, second), third)
    peak = where(peak > -math.inf, peak, 0)
    return call("log", call("exp", first - peak) + call("exp", second - peak) + call("exp", third - peak)) + peak


def _lengths(layout: Pointer, sequence: Value, like: Value) -> list[Value]:
    return [layout[3 * sequence + side].to(like.dtype) for side in range(2)]


def path_sums(
    emissions: Pointer, labels: Pointer, layout: Pointer, sums: Pointer, steps: Value, states: Lanes, backwards: bool
) -> None:
    """Sums the paths to each state at each step, from the start or from the end. A workgroup takes one sequence.

    `labels` has blanks between and around the targets. `layout` has three numbers for each sequence, and the first two
    are its steps and its states.
    """
    sequence, width = group_id().to(steps.dtype), states.length
    own_steps, own_states = _lengths(layout, sequence, steps)
    labels, way = labels + sequence * width, -1 if backwards else 1
    for turn in loop(0, steps, name="turn", never_empty=True):
        step = steps - 1 - turn if backwards else turn
        line, is_first = (sequence * steps + step) * width, step.equals(own_steps - 1 if backwards else 0)
        for item in loop(thread_id().to(steps.dtype), (width + (states.width - 1)) // states.width, group_size()):
            state = states.places(item)

            def behind(plane: Pointer, distance: int, item: Value = item, turn: Value = turn) -> Value:
                start = item * states.width - way * distance
                return plane.load(start, states.width, valid=(turn > 0) & (is_below(start, width) | (states.width > 1)))

            before = [
                where(
                    is_below(state - way * distance, own_states),
                    behind(sums + (line - way * width), distance),
                    -math.inf,
                )
                for distance in range(3)
            ]
            # A path may skip the blank between two labels that differ.
            before[2] = where(behind(labels, 2).differs(behind(labels, 0)), before[2], -math.inf)
            opening = where(state >= own_states - 2 if backwards else state < 2, 0, literal(-math.inf, sums.dtype))
            total = where(is_first, opening, _log_sum(*before)) + states.load(emissions + line, item)
            states.store(sums + line, item, where((state < own_states) & (step < own_steps), total, -math.inf))
        if group_size() > 1:
            barrier(orders_global=True)


def path_sums_in_local_memory(
    emissions: Pointer,
    labels: Pointer,
    layout: Pointer,
    both_sums: tuple[Pointer, Pointer],
    forward_groups: Value,
    steps: Value,
    width: Value,
    own: range,
) -> None:
    """`path_sums` for a GPU, in both ways at once: the later workgroups go forwards through mirrored sequences.

    No step waits for global memory. The last one's sums lie in local memory, and emissions are fetched steps ahead.
    """
    group, size, nothing = group_id().to(steps.dtype), group_size(), literal(-math.inf, both_sums[0].dtype)
    backwards = group >= forward_groups
    sequence = where(backwards, group - forward_groups, group)
    own_steps, own_states = _lengths(layout, sequence, steps)
    emissions, sums = (
        plane + sequence * steps * width for plane in (emissions, both_sums[0].unless(backwards, both_sums[1]))
    )
    labels, states = labels + sequence * width, [thread_id().to(steps.dtype) + turn * size for turn in own]
    rows = [array("local", sums.dtype, 2 + len(own) * size, "row") + 2 for _ in range(2)]
    ahead = _STEPS_AHEAD if len(own) == 1 else 2

    def mirrored(place: Value, count: Value) -> Value:
        return where(backwards & (place < count), count - 1 - place, place)

    def address(step: Value, state: Value) -> Value:
        return mirrored(step, own_steps) * width + mirrored(state, own_states)

    def fetched(first: Value) -> list[Value]:
        places = ((first + step, state) for step in range(ahead) for state in states)
        return [emissions[address(minimum(step, steps - 1), minimum(state, width - 1))] for step, state in places]

    def label(state: Value) -> Value:
        return labels[mirrored(call("clamp", state, 0, width - 1), own_states)]

    may_skip = [label(state).differs(label(state - 2)) for state in states]
    # Before the first step, one path is in the first state.
    for state in states:
        rows[0][state] = where(state.equals(0), 0, nothing)
    with when(thread_id() < 2):
        for row in rows:
            row[thread_id() - 2] = nothing
    coming = [Variable(emission, "coming") for emission in fetched(literal(0, steps.dtype))]
    for first in loop(0, steps, ahead, name="first", unroll=1, never_empty=True):
        present, following = iter([each.get() for each in coming]), fetched(first + ahead)
        for turn in range(ahead):
            step, old, new = first + turn, rows[turn % 2], rows[1 - turn % 2]
            barrier()
            for state, skips, emission in zip(states, may_skip, present, strict=False):
                with when((state < width) & (step < steps)):
                    total = _log_sum(old[state], old[state - 1], where(skips, old[state - 2], nothing)) + emission
                    new[state] = sums[address(step, state)] = where(
                        (state < own_states) & (step < own_steps), total, nothing
                    )
        for variable, emission in zip(coming, following, strict=True):
            variable.set(emission)

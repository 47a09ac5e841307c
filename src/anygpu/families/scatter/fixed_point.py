"""Adds float32 values into the slots of a line on a GPU, with no sorting and still the same bits on every run.

A workgroup keeps some of one line's slots in local memory, and goes over the line's entries twice. It first finds each
slot's largest term. Then it adds the terms as 64-bit integers in units of about 2⁻⁴³ of that one, and sums of integers
do not depend on their order. Each total is rounded once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from anygpu.lang.control import barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import float32, int32, int64, uint32, uint64
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, maximum, minimum, where
from anygpu.lang.view import Direction, is_below

#: The slots of one workgroup, which take 24 KB.
WINDOW = 2048
_FRACTION_BITS = 23
#: The bits below the last one of a slot's largest term.
_GUARD_BITS = 20
#: So many terms cannot overflow, and together lose less than 2⁻²⁵ of the largest.
MOST_TERMS = 1 << 18
#: The loads that a work-item keeps in flight.
_AHEAD = 8
_INFINITE = 255


class Scattered(NamedTuple):
    """For each line, `entry_count` values and their slots, which are negative for values to leave out."""

    slots: Pointer
    values: Pointer
    entry_count: Value


class Lines(NamedTuple):
    """Where the lines lie in the target."""

    target: Pointer
    origin: Value
    starts: Direction
    slot_count: Value
    step: Value


def _rank(value: Value) -> Value:
    """Unsigned numbers in the order of the magnitudes. Zero stands for -0.0, which changes no sum."""
    bits = value.view(uint32)
    # Written with a subtraction, since Oclgrind cannot run the rotation that compilers make of shifts.
    return (bits << 1 | 1) - (bits >> 31)


def _exponent(rank: Value) -> Value:
    """The biased exponent, which subnormal numbers share with the smallest normal ones."""
    return maximum(rank >> _FRACTION_BITS + 1, 1)


def _in_units(value: Value, peak: Value) -> Value:
    """A term in the units that the rank `peak` sets. Beside an infinity, only one of the other sign counts."""
    bits, exponent = value.view(uint32), _exponent(_rank(value))
    significand = (bits & int32.highest) - (exponent - 1 << _FRACTION_BITS)
    units = significand.to(uint64) << _GUARD_BITS >> minimum(_exponent(peak) - exponent, 63).to(uint64)
    opposes = _rank(value).equals(peak ^ 1).to(uint64)
    return where(_exponent(peak).equals(_INFINITE), opposes, where(bits.view(int32) < 0, 0 - units, units))


def _rounded(total: Value, peak: Value) -> Value:
    scale = (_exponent(peak) << _FRACTION_BITS).view(float32)
    finite = total.view(int64).to(float32) * 2.0 ** -(_FRACTION_BITS + _GUARD_BITS) * scale
    largest = (peak >> 1).view(float32) * where((peak & 1).equals(0), -1.0, 1.0)
    not_finite = where(total.equals(0), largest, math.nan)
    return where(_exponent(peak).equals(_INFINITE), not_finite, finite)


def _in_batches(count: Value) -> Iterator[list[Value]]:
    """A loop over this work-item's share of `count` places, several at a time. Some may lie beyond the end."""
    for first in loop(thread_id(), count, _AHEAD * group_size(), name="first", unroll=1):
        yield [first + ahead * group_size() for ahead in range(_AHEAD)]


def sum_in_fixed_point(scattered: Scattered, lines: Lines) -> None:
    """Adds one line's values to one window of its slots."""
    group, windows = group_id().to(lines.origin.dtype), (lines.slot_count + (WINDOW - 1)) // WINDOW
    line, first_slot = group // windows, group % windows * WINDOW
    used, count = minimum(lines.slot_count - first_slot, WINDOW).to(int32), scattered.entry_count.to(int32)
    slots, values = (plane + line * scattered.entry_count for plane in scattered[:2])
    peaks, lows, highs = (array("local", uint32, WINDOW, name) for name in ("peaks", "lows", "highs"))

    def terms() -> Iterator[tuple[Value, Value]]:
        for entries in _in_batches(count):
            places = [minimum(entry, count - 1) for entry in entries]
            loaded = [(slots[at].to(int32) - first_slot.to(int32), values[at]) for at in places]
            for entry, (slot, value) in zip(entries, loaded, strict=True):
                with when((entry < count) & is_below(slot, used)):
                    yield slot, value

    for slot in loop(thread_id(), used, group_size(), name="slot"):
        peaks[slot], lows[slot], highs[slot] = 0, 0, 0
    barrier()
    for slot, value in terms():
        (peaks + slot).atomic("max", _rank(value))
    barrier()
    for slot, value in terms():
        units = _in_units(value, peaks[slot])
        # Not every GPU has 64-bit atomics. Whichever addition carries, the carries add up to the same.
        low = units.to(uint32)
        carries = (lows + slot).atomic("add", low) + low < low
        (highs + slot).atomic("add", (units >> 32).to(uint32) + carries.to(uint32))
    barrier()
    target = lines.target + (lines.origin + lines.starts.offset(line)[0] + first_slot * lines.step)
    for own in _in_batches(used):
        own_peaks = [peaks.load(slot, valid=slot < used) for slot in own]
        places = [slot.to(group.dtype) * lines.step for slot in own]
        olds = [target.load(place, valid=peak > 0) for place, peak in zip(places, own_peaks, strict=True)]
        for slot, peak, place, old in zip(own, own_peaks, places, olds, strict=True):
            with when(peak > 0):
                target[place] = old + _rounded(highs[slot].to(uint64) << 32 | lows[slot].to(uint64), peak)

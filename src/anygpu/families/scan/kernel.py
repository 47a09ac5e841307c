"""Running totals along contiguous rows on a GPU. A workgroup takes a tile of short rows, or a stretch of a long one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from anygpu.families.items import Tiling
from anygpu.families.scan.workgroup import totals_before
from anygpu.lang.control import Variable, barrier, group_id, group_size, loop, thread_id, when
from anygpu.lang.dtypes import Number, int32
from anygpu.lang.memory import Pointer, array
from anygpu.lang.values import Value, literal, minimum, where

Binary = Callable[[Value, Value], Value]
#: Each work-item totals 2 to this power neighbours by itself.
OWN_BITS = 3


def _cell(slot: Value) -> Value:
    """A slot's place in local memory. A gap after every 32 keeps the work-items' neighbours in different banks."""
    return slot + (slot >> 5)


def _arrays(result: Pointer) -> tuple[Pointer, Pointer]:
    """Local memory for a tile, and for two totals of each work-item."""
    dtype, tile = result.dtype, group_size() << OWN_BITS
    return array("local", dtype, tile + tile // 32, "cells"), array("local", dtype, 2 * group_size(), "totals")


def _slots() -> list[Value]:
    """The slots that this work-item reads and writes, side by side with the others."""
    return [thread_id() + step * group_size() for step in range(1 << OWN_BITS)]


def _own_totals(combine: Binary, cells: Pointer) -> dict[Value, Value]:
    """The cells of the neighbours that this work-item totals, each with its running total."""
    own = [_cell((thread_id() << OWN_BITS) + step) for step in range(1 << OWN_BITS)]
    return dict(zip(own, itertools.accumulate((cells[cell] for cell in own), combine), strict=True))


def scan_tiles(combine: Binary, identity: Callable[..., Number], x: Pointer, result: Pointer, tiling: Tiling) -> None:
    """Makes the running totals of the whole rows in one tile."""
    thread, size, (cells, totals) = thread_id(), group_size(), _arrays(result)
    nothing, locate = literal(identity(result.dtype), result.dtype), tiling.locator()
    for slot in _slots():
        address, exists = locate(slot)
        cells[_cell(slot)] = where(exists, x.load(address, valid=exists), nothing)
    barrier()
    running = _own_totals(combine, cells)
    totals[thread] = next(reversed(running.values()))
    barrier()
    levels = tiling.bits.to(int32) - OWN_BITS
    member = thread & ((1 << levels) - 1)
    for level in loop(0, levels, name="level", never_empty=True):
        old, new, reaches = (level & 1) * size, (~level & 1) * size, member >= 1 << level
        earlier = totals.load(old + thread - (1 << level), valid=reaches)
        totals[new + thread] = combine(where(reaches, earlier, nothing), totals[old + thread])
        barrier()
    before = where(member > 0, totals.load((levels & 1) * size + thread - 1, valid=member > 0), nothing)
    for cell, total in running.items():
        cells[cell] = combine(before, total)
    barrier()
    for slot in _slots():
        address, exists = locate(slot)
        with when(exists):
            result[address] = cells[_cell(slot)]


class Stretches(NamedTuple):
    """Rows of `length`, each cut into `per_row` stretches of `span` elements. There are `in_all` of them."""

    length: Value
    span: Value
    per_row: Value
    in_all: Value

    def bounds(self, number: Value) -> tuple[Value, Value]:
        """The address of a stretch, and its length."""
        skipped = number % self.per_row * self.span
        return number // self.per_row * self.length + skipped, minimum(self.span, self.length - skipped).to(int32)


def _tile(x: Pointer, left: Value, nothing: Value) -> list[Value]:
    """The elements in this work-item's slots, where `left` of the tile's exist."""
    return [where(slot < left, x.load(slot, valid=slot < left), nothing) for slot in _slots()]


def total_stretches(
    combine: Binary, identity: Callable[..., Number], x: Pointer, totals: Pointer, stretches: Stretches
) -> None:
    """Totals one stretch."""
    nothing = literal(identity(totals.dtype), totals.dtype)
    start, length = stretches.bounds(group_id().to(stretches.in_all.dtype))
    own = Variable(nothing, "own")
    for done in loop(0, length, group_size() << OWN_BITS, name="done"):
        own.set(combine(own.get(), functools.reduce(combine, _tile(x + start + done, length - done, nothing))))
    _, total = totals_before(combine, nothing, own.get(), array("local", totals.dtype, 2 * group_size(), "totals"))
    with when(thread_id().equals(0)):
        totals[group_id()] = total


def scan_stretches(
    combine: Binary,
    identity: Callable[..., Number],
    x: Pointer,
    stretch_totals: Pointer | None,
    result: Pointer,
    stretches: Stretches,
) -> None:
    """Makes one stretch's running totals, tile by tile, from the totals of the stretches before it in its row."""
    nothing, tile = literal(identity(result.dtype), result.dtype), group_size() << OWN_BITS
    # The cache still holds what was totalled last.
    number = stretches.in_all - 1 - group_id().to(stretches.in_all.dtype)
    (start, length), (cells, totals) = stretches.bounds(number), _arrays(result)
    x, result, carried = x + start, result + start, Variable(nothing, "carried")
    coming = [Variable(each, "coming") for each in _tile(x, length, nothing)]
    if stretch_totals is not None:
        for earlier in loop(number - number % stretches.per_row + thread_id().to(number.dtype), number, group_size()):
            carried.set(combine(carried.get(), stretch_totals[earlier]))
        carried.set(totals_before(combine, nothing, carried.get(), totals)[1])
    for done in loop(0, length, tile, name="done", never_empty=True):
        for slot, element in zip(_slots(), coming, strict=True):
            cells[_cell(slot)] = element.get()
        for element, following in zip(coming, _tile(x + (done + tile), length - done - tile, nothing), strict=True):
            element.set(following)
        barrier()
        running = _own_totals(combine, cells)
        before, whole = totals_before(combine, nothing, next(reversed(running.values())), totals)
        for cell, total in running.items():
            cells[cell] = combine(carried.get(), combine(before, total))
        carried.set(combine(carried.get(), whole))
        barrier()
        for slot in _slots():
            with when(slot < length - done):
                result[done + slot] = cells[_cell(slot)]

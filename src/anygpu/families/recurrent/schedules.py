"""The ways in which a workgroup comes by a stage's sums.

Two of them multiply, with weights that were laid out in *panels* for all steps. A panel has the weights of a few
neighbouring units, in all their parts, so that whoever computes a unit's gates can also run its cell.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anygpu.families.recurrent.kernel import Block, Stage
from anygpu.lang.control import Variable, barrier, free_registers, group_size, loop, thread_id, when
from anygpu.lang.dtypes import int64
from anygpu.lang.memory import Pointer, scratch
from anygpu.lang.values import Value, literal, minimum, multiply_add, where

type Sums = Iterator[tuple[Value, Value, list[Value]]]


class Panels(NamedTuple):
    """Weights as [direction, panel, depth / run, part, repeat, width, run], padded with zeros.

    A *strip* is `width` neighbouring units of one part. A panel has `repeats` strips of each part.
    """

    repeats: int
    width: int
    run: int

    @property
    def units(self) -> int:
        return self.repeats * self.width

    def start(self, stage: Stage, direction: Value, unit: Value) -> Pointer:
        """The panel that begins at this unit."""
        padded_units = (stage.units + (self.units - 1)) // self.units * self.units
        return stage.operand + (direction * padded_units + unit).to(int64) * (stage.depth * stage.parts).to(int64)


def _line(stage: Stage, rows: Value, sequence: Value) -> Pointer:
    return stage.relay + (rows + sequence.to(int64)) * stage.depth.to(int64)


class InVectors(NamedTuple):
    """For CPUs. A strip is a vector, and the sums of a panel for `sequences` at a time stay in registers."""

    panels: Panels
    sequences: int

    def sums(self, stage: Stage, block: Block, rows: Value) -> Sums:
        (repeats, width, _), dtype = self.panels, stage.relay.dtype
        strips = stage.parts * repeats
        tile = scratch("sums", dtype, self.sequences * strips * width, space="private")
        for first_unit in loop(block.first_unit, block.stop_unit, self.panels.units, name="unit"):
            panel = self.panels.start(stage, block.direction, first_unit)
            for first in loop(block.first_sequence, block.stop_sequence, self.sequences, name="sequence"):
                count = minimum(block.stop_sequence - first, self.sequences)
                lines = [_line(stage, rows, first + minimum(count - 1, row)) for row in range(self.sequences)]
                self._multiply(lines, panel, stage.depth, strips, tile)
                stop_unit = minimum(block.stop_unit - first_unit, self.panels.units)
                # Loops, so that the cell is compiled once.
                for row in loop(0, count, name="row", unroll=1):
                    for unit in loop(0, stop_unit, width, name="unit", unroll=1):
                        mine = tile + (row * (strips * width) + unit)
                        sums = [mine.load(part * self.panels.units, width, aligned=True) for part in range(stage.parts)]
                        yield first + row, first_unit + unit, sums

    def _multiply(self, lines: list[Pointer], panel: Pointer, depth: Value, strips: int, tile: Pointer) -> None:
        width = self.panels.width
        free_registers()
        totals = [[Variable(literal(0, tile.dtype, width), "total") for _ in range(strips)] for _ in lines]
        for k in loop(0, depth.to(int64), name="k"):
            factors = [line[k].spread(width) for line in lines]
            for strip in range(strips):
                weights = panel.load(k * (strips * width) + strip * width, width)
                for factor, own in zip(factors, totals, strict=True):
                    own[strip].set(multiply_add(factor, weights, own[strip].get()))
        for number, total in enumerate(total for own in totals for total in own):
            tile.store(number * width, total.get(), aligned=True)


class InLanes(NamedTuple):
    """For GPUs. A work-item sums one unit of each strip of a panel, for a few sequences and some runs of the depth.

    Work-items are numbered by their unit, their panel, their sequences and then their runs. Dividing the depth is what
    gives so small a product enough of them. They load straight from global memory, and their sums meet in local memory.
    """

    panels: Panels
    sequences: int
    #: The logarithms of how many work-items lie along the panels, and along the sequences.
    panel_bits: Value
    sequence_bits: Value

    def sums(self, stage: Stage, block: Block, rows: Value) -> Sums:
        (repeats, width, run), dtype = self.panels, stage.relay.dtype
        strips, thread, runs = stage.parts * repeats, thread_id(), stage.depth // run
        panel_lane = (thread // width) & ((1 << self.panel_bits) - 1)
        sequence_lane = (thread // width >> self.panel_bits) & ((1 << self.sequence_bits) - 1)
        depth_lane, depth_lanes = (
            each >> (self.panel_bits + self.sequence_bits) for each in (thread // width, group_size() // width)
        )
        unit_bits = self.panel_bits + (self.panels.units.bit_length() - 1)
        items = self.sequences << (self.sequence_bits + unit_bits)
        own_rows = [(row << self.sequence_bits) + sequence_lane for row in range(self.sequences)]
        lines = [_line(stage, rows, minimum(block.first_sequence + row, block.stop_sequence - 1)) for row in own_rows]
        used_runs = where(block.first_sequence < block.stop_sequence, runs, 0)
        partial = scratch("partial_sums", dtype, group_size() * self.sequences * strips)

        for first_unit in loop(block.first_unit, block.stop_unit, 1 << unit_bits, name="unit", never_empty=True):
            unit = first_unit + panel_lane * self.panels.units
            weights = self.panels.start(stage, block.direction, unit) + thread % width * run
            totals = [[Variable(literal(0, dtype), "total") for _ in range(strips)] for _ in lines]
            for k in loop(depth_lane, where(unit < block.stop_unit, used_runs, 0), depth_lanes, name="run", unroll=2):
                factors = [line.load(k * run, run, aligned=True) for line in lines]
                columns = [
                    weights.load((k * strips + strip) * (width * run), run, aligned=True) for strip in range(strips)
                ]
                for lane in range(run):
                    for factor, own in zip(factors, totals, strict=True):
                        for column, total in zip(columns, own, strict=True):
                            total.set(multiply_add(factor[lane], column[lane], total.get()))
            # As [depth lane, part, sequence, unit].
            mine = partial + (depth_lane * stage.parts * items + panel_lane * self.panels.units + thread % width)
            for row, own in zip(own_rows, totals, strict=True):
                for strip, total in enumerate(own):
                    mine[strip // repeats * items + (row << unit_bits) + strip % repeats * width] = total.get()
            barrier()
            for item in loop(thread, items, group_size(), name="item", unroll=1):
                sequence, unit = (
                    block.first_sequence + (item >> unit_bits),
                    first_unit + (item & ((1 << unit_bits) - 1)),
                )
                with when((sequence < block.stop_sequence) & (unit < block.stop_unit)):
                    sums = [Variable(literal(0, dtype), "sum") for _ in range(stage.parts)]
                    for depth in loop(0, minimum(depth_lanes, runs), name="lane"):
                        for part, total in enumerate(sums):
                            total.set(total.get() + partial[(depth * stage.parts + part) * items + item])
                    yield sequence, unit, [total.get() for total in sums]
            barrier(orders_global=True)


class FromProduct(NamedTuple):
    """Loads what the matrix product has just stored, as [direction, sequence, part, unit]."""

    width: int
    batch: Value

    def sums(self, stage: Stage, block: Block, rows: Value) -> Sums:
        for sequence in loop(block.first_sequence, block.stop_sequence, name="sequence"):
            row = (block.direction * self.batch + sequence).to(int64)
            line = stage.operand + row * (stage.units * stage.parts).to(int64)
            first = block.first_unit + thread_id() * self.width
            for unit in loop(first, block.stop_unit, group_size() * self.width, name="unit", unroll=1):
                yield sequence, unit, [line.load(stage.units * part + unit, self.width) for part in range(stage.parts)]

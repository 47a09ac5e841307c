"""Reads the taps of a convolution at places that offsets have moved, and gives the gradients of that reading."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

from anygpu.families.vision.channels import Channels, accumulate
from anygpu.lang.control import Variable, loop
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, call, fold_lanes, literal, multiply_add, where


class Window(NamedTuple):
    """A convolution along one side."""

    pixels: Value
    outputs: Value
    taps: Value
    stride: Value
    padding: Value
    dilation: Value


class Corner(NamedTuple):
    """One of the four pixels around a tap, with its weight and that weight's derivative by each offset."""

    #: Within its image, counting each group of channels as one.
    pixel: Value
    exists: Value
    weight: Value
    slopes: tuple[Value, Value]


class Tap(NamedTuple):
    #: Its place among the columns, among the masks, and that of its first offset.
    number: Value
    mask_place: Value
    offset_place: Value
    mask: Value
    corners: list[Corner]


class Deformation(NamedTuple):
    #: Of the shapes (image, y, x, group, channel), (image, group, tap, 2, y, x) and (image, group, tap, y, x).
    images: Pointer
    offsets: Pointer
    masks: Pointer | None
    down: Window
    across: Window
    groups: Value
    channels: Channels

    @property
    def points(self) -> Value:
        return self.down.outputs * self.across.outputs

    def tap(self, image: Value, y: Value, x: Value, row: Value, column: Value, group: Value) -> Tap:
        down, across, points = self.down, self.across, self.points
        point, tap, taps = y * across.outputs + x, row * across.taps + column, down.taps * across.taps
        plane = (image * self.groups + group) * taps + tap
        mask_place, offset_place = plane * points + point, 2 * plane * points + point
        lines = _neighbours(down, y, row, self.offsets[offset_place])
        columns = _neighbours(across, x, column, self.offsets[offset_place + points])
        corners = [
            Corner((y * across.pixels + x) * self.groups + group, has_y & has_x, of_y * of_x, (dy * of_x, dx * of_y))
            for (y, has_y, of_y, dy), (x, has_x, of_x, dx) in itertools.product(lines, columns)
        ]
        mask = self.masks[mask_place] if self.masks else literal(1, self.offsets.dtype)
        number = ((image * points + point) * taps + tap) * self.groups + group
        return Tap(number, mask_place, offset_place, mask, corners)

    def read(self, image: Value, corner: Corner, block: Value) -> list[Value]:
        first = image * self.down.pixels * self.across.pixels * self.groups
        return self.channels.load(self.images, first + corner.pixel, block, corner.exists)


def _neighbours(window: Window, output: Value, tap: Value, offset: Value) -> list[tuple[Value, Value, Value, int]]:
    """The two pixels around a tap: each one's place, whether it exists, its weight, and that weight's slope."""
    place = (output * window.stride - window.padding + tap * window.dilation).to(offset.dtype) + offset
    low = call("floor", place)
    found = []
    for pixel, weight, slope in ((low, 1 - (place - low), -1), (low + 1, place - low, 1)):
        exists = (pixel >= 0) & (pixel < window.pixels.to(pixel.dtype))
        found.append((where(exists, pixel, 0).to(output.dtype), exists, weight, slope))
    return found


def unfold(
    image: Value,
    y: Value,
    x: Value,
    row: Value,
    column: Value,
    group: Value,
    block: Value,
    deformation: Deformation,
    columns: Pointer,
) -> None:
    tap, channels = deformation.tap(image, y, x, row, column, group), deformation.channels
    totals = channels.variables(0, columns.dtype)
    for corner in tap.corners:
        accumulate(totals, deformation.read(image, corner, block), corner.weight)
    channels.store(columns, tap.number, block, [total.get() * tap.mask for total in totals])


class TapGradients(NamedTuple):
    of_offsets: Pointer
    of_masks: Pointer
    #: For each tap's corners, where its gradient goes in the image, or -1, and with what weight.
    pixels: Pointer
    weights: Pointer


def tap_gradients(
    image: Value,
    y: Value,
    x: Value,
    row: Value,
    column: Value,
    group: Value,
    deformation: Deformation,
    of_columns: Pointer,
    results: TapGradients,
) -> None:
    tap, channels = deformation.tap(image, y, x, row, column, group), deformation.channels
    totals = [Variable(literal(0, of_columns.dtype, len(channels.lanes)), "total") for _ in tap.corners]
    for block in loop(0, channels.blocks, name="block", unroll=1):
        given = channels.load(of_columns, tap.number, block)
        for total, corner in zip(totals, tap.corners, strict=True):
            for value, factor in zip(deformation.read(image, corner, block), given, strict=True):
                total.set(multiply_add(value, factor, total.get()))
    pairs = [(fold_lanes(total.get(), operator.add), each) for total, each in zip(totals, tap.corners, strict=True)]
    results.of_masks[tap.mask_place] = functools.reduce(operator.add, [total * each.weight for total, each in pairs])
    for axis in (0, 1):
        slope = functools.reduce(operator.add, [total * each.slopes[axis] for total, each in pairs])
        results.of_offsets[tap.offset_place + axis * deformation.points] = slope * tap.mask
    for number, corner in enumerate(tap.corners):
        results.pixels[tap.number * 4 + number] = where(corner.exists, corner.pixel, -1).to(results.pixels.dtype)
        results.weights[tap.number * 4 + number] = corner.weight * tap.mask

"""Pools an image over each box's grid of bins, and gives the image's gradient.

The gradient is gathered: each pixel adds up what the boxes over it owe, in their order, so it needs no atomics. A
bin's weights are a product of one for the row and one for the column, and `tabulate` lists both beforehand.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anygpu.families.vision.channels import Channels, accumulate
from anygpu.lang.control import Variable, loop, otherwise, when
from anygpu.lang.dtypes import uint32
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Operand, Value, call, literal, maximum, minimum, where

#: A bin's result: the mean of bilinear samples, or the largest or the mean of its whole pixels.
SAMPLED, LARGEST, MEAN = "sampled", "largest", "mean"
WORD = 32
_MOST_SAMPLES = 2.0**24
_LOWEST = float(np.finfo(np.float32).min)


def _clamped(x: Value, low: Operand, high: Operand) -> Value:
    """NaN gives `low`, so the result can become an integer."""
    return call("fmin", call("fmax", x, low), high)


class Side(NamedTuple):
    """The images' rows or their columns."""

    pixels: Value
    bins: Value
    #: Where a box's first coordinate along this side lies among its five numbers.
    column: Value
    #: Bins of whole pixels end here at the latest.
    limit: Value


class Span(NamedTuple):
    """A box along one side."""

    side: Side
    start: Value
    bin_size: Value
    #: Those of a bin, as a float. A reversed box may have a negative number.
    samples: Value
    is_adaptive: bool

    def sample_places(self, bin_: Value) -> Iterator[Value]:
        """A loop over a bin's samples that count, each moved into the image."""
        real, index = self.start.dtype, bin_.dtype
        begin, pixels = self.start + bin_.to(real) * self.bin_size, self.side.pixels.to(real)
        first, stop = literal(0, real), self.samples
        if self.is_adaptive:
            # A huge box has countless samples outside the image.
            density, are_many = self.samples / self.bin_size, self.samples > 1
            first = where(are_many, _clamped((-2 - begin) * density, 0, stop), 0)
            stop = where(are_many, _clamped((pixels + 2 - begin) * density, 0, stop), stop)
        for sample in loop(first.to(index), stop.to(index), name="sample", unroll=1):
            place = begin + (sample.to(real) + 0.5) * self.bin_size / self.samples
            with when((place >= -1) & (place <= pixels)):
                yield _clamped(place, 0, pixels - 1)

    def neighbours(self, place: Value) -> list[tuple[Value, Value]]:
        """The two pixels around a sample, with their weights."""
        low = place.to(self.side.pixels.dtype)
        fraction = place - low.to(place.dtype)
        return [(low, 1 - fraction), (minimum(low + 1, self.side.pixels - 1), fraction)]

    def whole_pixels(self, bin_: Value) -> tuple[Value, Value]:
        real = self.start.dtype
        ends = call("floor", bin_.to(real) * self.bin_size), call("ceil", (bin_ + 1).to(real) * self.bin_size)
        first, stop = (_clamped(end + self.start, 0, self.side.limit.to(real)).to(bin_.dtype) for end in ends)
        return first, stop


class Boxes(NamedTuple):
    #: For each, its image's number and then x1, y1, x2 and y2.
    numbers: Pointer
    length: Value
    images: Value
    method: str
    scale: Value
    shift: Value
    #: What a box's length is raised to.
    shortest: Value
    #: The samples along a bin's side. Without it, there is about one for each pixel.
    samples: Value | None

    def image(self, box: Value) -> Value:
        """Or -1, if there is no such image."""
        number = self.numbers[box * 5]
        return where((number > -1) & (number < self.images.to(number.dtype)), number, -1).to(box.dtype)

    def span(self, box: Value, side: Side) -> Span:
        start, end = (self.numbers[box * 5 + side.column + step] * self.scale - self.shift for step in (0, 2))
        if self.method != SAMPLED:
            start, end = call("round", start), call("round", end) + int(self.method == LARGEST)
        size = call("fmax", end - start, self.shortest) / side.bins.to(start.dtype)
        samples = _clamped(call("ceil", size), -_MOST_SAMPLES, _MOST_SAMPLES) if self.samples is None else self.samples
        return Span(side, start, size, samples, self.samples is None)


class Regions(NamedTuple):
    boxes: Boxes
    rows: Side
    columns: Side
    channels: Channels
    #: Whether each image has a plane for each bin, which only that bin reads.
    by_position: bool

    def bin_number(self, box: Value, row: Value, column: Value) -> Value:
        return (box * self.rows.bins + row) * self.columns.bins + column

    def pixel_number(self, plane: Value, y: Value, x: Value) -> Value:
        return (plane * self.rows.pixels + y) * self.columns.pixels + x


def pool(
    box: Value,
    row: Value,
    column: Value,
    block: Value,
    regions: Regions,
    images: Pointer,
    output: Pointer,
    places: Pointer | None,
    fault: tuple[Pointer, Value],
) -> None:
    """`places` gets the pixel of each largest value. A box without an image gives zeros, and the fault."""
    boxes, channels, image = regions.boxes, regions.channels, regions.boxes.image(box)
    down, across = boxes.span(box, regions.rows), boxes.span(box, regions.columns)
    plane = regions.bin_number(image, row, column) if regions.by_position else image
    totals, divisor = channels.variables(0, images.dtype), Variable(literal(1, down.start.dtype), "divisor")
    winners = channels.variables(-1, places.dtype) if places else []

    def read(y: Value, x: Value) -> list[Value]:
        return channels.load(images, regions.pixel_number(plane, y, x), block)

    with when(image < 0):
        fault[0][0] = fault[1]
    with otherwise():
        if boxes.method == SAMPLED:
            count = down.samples * across.samples
            divisor.set(count if regions.by_position else maximum(count, 1))
            for height in down.sample_places(row):
                lines = down.neighbours(height)
                for width in across.sample_places(column):
                    for x, of_x in across.neighbours(width):
                        for y, of_y in lines:
                            accumulate(totals, read(y, x), of_y * of_x)
        else:
            (top, bottom), (left, right) = down.whole_pixels(row), across.whole_pixels(column)
            with when((top < bottom) & (left < right)):
                for total in totals if places else ():
                    total.set(_LOWEST)
                if not places:
                    divisor.set(((bottom - top) * (right - left)).to(divisor.dtype))
                for y in loop(top, bottom, name="y"):
                    for x in loop(left, right, name="x", unroll=1):
                        if places:
                            _keep_larger(totals, winners, read(y, x), (y * regions.columns.pixels + x).to(places.dtype))
                        else:
                            accumulate(totals, read(y, x), 1.0)
    at, share = regions.bin_number(box, row, column), 1 / divisor.get()
    channels.store(output, at, block, [total.get() if places else total.get() * share for total in totals])
    if places:
        channels.store(places, at, block, [winner.get() for winner in winners])


def _keep_larger(largest: list[Variable], winners: list[Variable], values: list[Value], pixel: Value) -> None:
    for best, winner, value in zip(largest, winners, values, strict=True):
        wins = value > best.get()
        best.set(where(wins, value, best.get()))
        winner.set(where(wins, pixel, winner.get()))


class Table(NamedTuple):
    """Which boxes reach each row, or each column. `ranges` and `weights` are written only for those that do."""

    #: For each image and line, a bit for each box. The first box has the highest.
    marks: Pointer
    #: For each box and line, the first bin that reads the line, and the one after the last.
    ranges: Pointer
    #: For each box, line and bin.
    weights: Pointer
    words: Value


def _weight(span: Span, method: str, bin_: Value, line: Value) -> Value:
    real = span.start.dtype
    if method != SAMPLED:
        first, stop = span.whole_pixels(bin_)
        return where((first <= line) & (line < stop), 1 / (stop - first).to(real), 0)
    total = Variable(literal(0, real), "weight")
    for place in span.sample_places(bin_):
        total.set(total.get() + maximum(1 - call("fabs", place - line.to(real)), 0))
    return total.get() / maximum(span.samples, 1)


def tabulate(image: Value, word: Value, line: Value, boxes: Boxes, side: Side, table: Table) -> None:
    marks = Variable(literal(0, uint32), "marks")
    for box in loop(word * WORD, minimum((word + 1) * WORD, boxes.length), name="box", unroll=1):
        span, entry = boxes.span(box, side), box * side.pixels + line
        reach = span.bin_size * side.bins.to(span.start.dtype) / 2
        is_near = call("fabs", span.start + reach - line.to(reach.dtype)) <= call("fabs", reach) + 2
        with when(boxes.image(box).equals(image) & is_near):
            first, stop = Variable(side.bins, "first"), Variable(literal(0, line.dtype), "stop")
            for bin_ in loop(0, side.bins, name="bin", unroll=1):
                table.weights[entry * side.bins + bin_] = weight = _weight(span, boxes.method, bin_, line)
                first.set(where(weight > 0, minimum(first.get(), bin_), first.get()))
                stop.set(where(weight > 0, bin_ + 1, stop.get()))
            for end, bound in enumerate((first, stop)):
                table.ranges[2 * entry + end] = bound.get().to(table.ranges.dtype)
            marks.set(marks.get() | ((stop.get() > 0).to(uint32) << (WORD - 1 - box % WORD).to(uint32)))
    table.marks[(image * side.pixels + line) * table.words + word] = marks.get()


def _bins_over(table: Table, side: Side, box: Value, line: Value, only: Value | None) -> Iterator[tuple[Value, Value]]:
    """A loop over the box's bins that read a line, with their weights."""
    entry = box * side.pixels + line
    first, stop = (table.ranges[2 * entry + end].to(box.dtype) for end in (0, 1))
    if only is not None:
        first, stop = maximum(first, only), minimum(stop, only + 1)
    for bin_ in loop(first, stop, name="bin", unroll=1):
        yield bin_, table.weights[entry * side.bins + bin_]


def image_gradient(
    plane: Value,
    y: Value,
    x: Value,
    block: Value,
    regions: Regions,
    tables: tuple[Table, Table],
    gradient: Pointer,
    places: Pointer | None,
    result: Pointer,
) -> None:
    (down, across), rows, columns, channels = tables, regions.rows, regions.columns, regions.channels
    image, own_row, own_column = plane, None, None
    if regions.by_position:
        line, own_column = plane // columns.bins, plane % columns.bins
        image, own_row = line // rows.bins, line % rows.bins
    totals = channels.variables(0, gradient.dtype)
    of_row = down.marks + (image * rows.pixels + y) * down.words
    of_column = across.marks + (image * columns.pixels + x) * across.words
    for word in loop(0, down.words, name="word", unroll=1):
        marks = Variable(of_row[word] & of_column[word], "marks")
        for _ in loop(0, call("popcount", marks.get()), name="mark", unroll=1):
            bit = call("clz", marks.get())
            marks.set(marks.get() & (0x7FFFFFFF >> bit))
            box = word * WORD + bit.to(word.dtype)
            for row, of_y in _bins_over(down, rows, box, y, own_row):
                for column, of_x in _bins_over(across, columns, box, x, own_column):
                    at = regions.bin_number(box, row, column)
                    values = channels.load(gradient, at, block)
                    if places:
                        pixel = (y * columns.pixels + x).to(places.dtype)
                        pairs = zip(channels.load(places, at, block), values, strict=True)
                        values = [where(winner.equals(pixel), value, 0) for winner, value in pairs]
                    accumulate(totals, values, 1.0 if places else of_y * of_x)
    channels.store(result, regions.pixel_number(plane, y, x), block, [total.get() for total in totals])

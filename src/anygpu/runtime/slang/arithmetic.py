"""Finds out by known answers what Vulkan leaves to each driver: whether `fma` is fused, and how float16 is rounded.

Where a chip fails, or cannot be asked, kernels compute these with plainer operations.
"""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from anygpu.lang.arguments import Buffer
from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.lang.control import thread_id
from anygpu.lang.dialects.slang import Slang
from anygpu.lang.dtypes import float16, float32, uint16
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import Pointer
from anygpu.lang.values import call, decode_half, encode_half
from anygpu.runtime import cache
from anygpu.runtime.errors import BuildError
from anygpu.runtime.slang import compiler, spirv, vulkan
from anygpu.runtime.slang.batches import Timeline
from anygpu.runtime.slang.chip import Chip
from anygpu.runtime.slang.context import Context
from anygpu.runtime.slang.kernels import Kernel

#: Ties both ways, near misses of them, subnormal results, and the edge of the range.
_SIZES = 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-23, 0.1, 2**-25, 3 * 2**-25, 1e-6, 65519, 65520, 1e9, np.inf, 0.0
_GIVEN = np.float32([*_SIZES, *(-each for each in _SIZES), np.nan])


class Answers(NamedTuple):
    fuses: bool = False
    rounds_to_half: bool = False


def _questions(numbers: Pointer, errors: Pointer, halves: Pointer) -> None:
    own = thread_id()
    x, half = numbers[own], encode_half(numbers[own], float16)
    errors[own] = call("fma", x, x, -errors[own])
    halves[own], numbers[own] = half, decode_half(half, float16)


def _ask(chip: Chip) -> Answers:
    has_halves, count = (spirv.ROUNDS_TO_EVEN, 16) in chip.float_modes(), len(_GIVEN)
    buffers = Buffer(0, float32), Buffer(1, float32), Buffer(2, uint16)
    source = KernelCall(_questions, buffers, 1, count).source(Capabilities(rounds_to_half=has_halves), Slang)
    (code,) = compiler.compile_kernels(source, "spirv").values()
    timeline = Timeline(Context(chip))
    kernel, memory = Kernel(timeline.context, code, b"", source), timeline.create_buffer(12 * count, on_host=True)
    numbers, errors, halves = np.asarray(memory).view(np.float32).reshape(3, count)
    with np.errstate(all="ignore"):
        numbers[:], errors[:], rounded = _GIVEN, _GIVEN * _GIVEN, _GIVEN.astype(np.float16)
        exact = _GIVEN.astype(np.float64) ** 2 - errors
    arguments = struct.pack("3Q", *(memory.address + 4 * count * row for row in range(3)))
    list(timeline.open_batch(False).dispatches(kernel.pipeline, arguments, 1))
    timeline.finish()
    results = halves.view(np.float16)[:count], numbers
    rounds = all(
        np.array_equal(each, rounded, equal_nan=True) and (np.signbit(each) == np.signbit(rounded))[:-1].all()
        for each in results
    )
    return Answers(np.array_equal(errors, exact, equal_nan=True), has_halves and rounds)


def known_answers(chip: Chip, identity: Identity) -> Answers:
    """Asks each chip once under each driver, which usually falls to the child that tries the driver."""
    key = repr((identity, chip.properties.driverVersion, Answers._fields))
    if stored := cache.read("arithmetic", key):
        return Answers(*map(bool, stored))
    with suppress(OSError, BuildError, vulkan.Error):
        if not chip.missing_features:
            cache.write("arithmetic", key, bytes(answers := _ask(chip)))
            return answers
    return Answers()

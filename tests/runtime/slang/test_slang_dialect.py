"""What Slang lacks and the dialect makes up for, against OpenCL's results for the same kernels."""

import math

import launching
import numpy as np
import pytest

from anygpu.lang import intrinsics, jumps
from anygpu.lang.arguments import Buffer, Parameter
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.control import Variable, barrier, group_id, loop, thread_id, when
from anygpu.lang.dialects.slang import Slang
from anygpu.lang.dtypes import bool_, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array
from anygpu.lang.values import call, call_as, literal, where

WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, 64).astype(np.int32)


def retyped_arrays(words, results):
    first, second, own = array("local", uint8, 64, "a"), array("local", uint32, 16, "b"), thread_id()
    first.view(uint16).store(2 * own, words[own].view(uint16))
    second[own] = words[own + 16].view(uint32)
    barrier()
    chosen = first.view(int32).unless((own & 1).equals(0), second.view(int32))
    private = array("private", int64, 2, "c")
    private.view(int32).store(0, chosen.load((15 - own) & 12, 4, aligned=True), aligned=True)
    results[own] = private.view(int8)[own].to(int32) + (private[own & 1] >> 20).to(int32)
    results[own + 16] = (first + 3).load(own, valid=own < 9).to(int32)


def atomics(words, results):
    cells, own = array("local", int32, 16, "cells"), thread_id()
    for half in range(2):
        cells.view(int16)[own + 16 * half] = words[own + 16 * half].to(int16)
    barrier()
    with when(own.equals(0)):
        for at, (name, kinds) in enumerate(intrinsics.ATOMICS.items()):
            for part, memory in enumerate((cells, words)):
                operands = {1: [], 2: [words[40 + at]], 3: [memory[at], literal(7, int32)]}[len(kinds)]
                results[at + 32 * part] = (memory + at).atomic(name, *operands)
    barrier()
    results[own + 16] = cells[own]


def jumping(words, results):
    own, total = thread_id(), Variable(0)
    with jumps.escapable() as leave, jumps.forever():
        for i in loop(0, 5, never_empty=True):
            total.set(total.get() + (words[own + i] & 15) + 1)
            with when(total.get() > 60):
                leave()
    results[own] = total.get()
    results[own + 16] = words[own] % 7 + words[own] // -5 + (words[own] >> words[own + 1])
    results[own + 32] = (where(own < 8, literal(-0.0, float32), 1) + 0).view(int32)
    results[own + 48] = ((own < 3) ^ ~(own < 9) | (own > 14) & (own < 99)).to(int32)


def parameters(words, results, *given):
    with when(thread_id().equals(0)):
        for at, number in enumerate(given):
            results[at] = number.to(int32) + words[at]


def identities(words, results):
    """Each holds for most floats only."""
    own, zero = thread_id(), Variable(literal(0, float32))
    x = where(own < 5, literal(-0.0, float32), where(own < 10, math.inf, words[own].to(float32) * math.nan))
    for row, result in enumerate((x - x, zero.get() + x, x / x, where(x <= x, x * 0, 1))):
        results[own + 16 * row] = where(result.differs(result), 7, result.view(int32))


def long_chain(words, results):
    mixed = words[thread_id()].view(uint32)
    for turn in range(200):
        mixed = mixed * 69069 + turn
    results[thread_id()] = mixed.view(int32)


def narrow_vectors(words, results):
    with when(thread_id() < 2):
        for start, (dtype, width) in enumerate([(int8, 16), (int16, 8), (int8, 2), (int16, 2)]):
            at = (4 * start + thread_id()) * 16 // dtype.size
            results.view(dtype).store(at, words.view(dtype).load(at, width, aligned=True) >> 1, aligned=True)


NARROW = [Parameter(*each) for each in ((-3, int8), (True, bool_), (-300, int16), (2.5, float32), (200, uint8))]
KERNELS = {
    "retyped arrays": (retyped_arrays,),
    "atomics": (atomics,),
    "jumps": (jumping,),
    "identities": (identities,),
    "long chain": (long_chain,),
    "narrow vectors": (narrow_vectors,),
    "inline arguments": (parameters, *NARROW),
    "long arguments": (parameters, *NARROW, *(Parameter(-number, int64) for number in range(40))),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_gives_what_it_does_on_opencl(run, name):
    (kernel, *more), ours = KERNELS[name], [WORDS.copy(), np.zeros(64, np.int32)]
    expected = launching.run(kernel, *ours, *more, group_size=16)
    run(kernel, *ours, *more, group_size=16)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_prints_as_metal(slang, name):
    kernel, *more = KERNELS[name]
    source = KernelCall(kernel, (Buffer(0, int32), Buffer(1, int32), *more), 1, 16).source(Capabilities(), Slang)
    (metal,) = slang.compile_kernels(source, "metal").values()
    assert b"[[kernel]] void " + kernel.__name__.encode() in metal


def every_function(given, results, names):
    operands = [given.load(4 * (3 * group_id() + n), 4) for n in range(3)]
    for place, name in enumerate(names):
        taken = operands[: len(intrinsics.FUNCTIONS[name])]
        if name == "ldexp":
            taken[1] = (taken[1] * 9).to(int32)
        if name.startswith("shuffle"):
            taken = [each.view(each.dtype.bits) for each in taken]
        result = call_as(int32 if name == "ilogb" or "convert" in name else taken[0].dtype, name, *taken)
        results.store(4 * (group_id() * len(names) + place), result.to(given.dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float32, int32, uint8, int64])
def test_every_function_gives_what_it_does_on_opencl(run, dtype):
    # OpenCL has these only for signed numbers, or for numbers of 24 bits.
    left_out = {"mul24", "mad24", *(["any", "all"] if dtype is uint8 else [])}
    left_out |= {"abs", "abs_diff"} if dtype.kind == "signed" else set()
    names = tuple(
        name for name, kinds in intrinsics.FUNCTIONS.items() if dtype in kinds[0].dtypes and name not in left_out
    )
    random = np.random.default_rng(0)
    given = random.uniform(0.1, 0.9, (16, 3, 4)) if dtype.is_float else random.integers(-(2**63), 2**63, (16, 3, 4))
    given = given.astype(dtype.name)
    given[:, 1:] = np.sort(given[:, 1:], axis=1)
    found = np.zeros((16, len(names), 4), dtype.name)
    _, expected = launching.run(every_function, given, found, names, groups=16)
    run(every_function, given, found, names, groups=16)
    is_same = np.isclose(found, expected, 1e-3, 1e-6, equal_nan=True) if dtype.is_float else found == expected
    assert [name for name, same in zip(names, is_same.all((0, 2)), strict=True) if not same] == []


def test_float64_is_refused_without_the_feature():
    def widening(x):
        x[0] = call("exp", x[0].to(float64)).to(float32)

    with pytest.raises(TypeError, match="no float64"):
        KernelCall(widening, (Buffer(0, float16),), 1, 1).source(Capabilities(), Slang)


def test_atomics_of_two_types_on_one_array_are_refused():
    def mixing(_):
        cells = array("local", int32, 2, "cells")
        cells.atomic("min", literal(1, int32))
        cells.view(uint32).atomic("max", literal(1, uint32))

    with pytest.raises(KernelError, match="must have one type"):
        KernelCall(mixing, (Buffer(0, int32),), 1, 1).source(Capabilities(), Slang)

"""What Slang's compiler prints for Metal, once it is mended: checked by Clang, and run."""

import launching
import numpy as np
import pytest
from runtime.slang.test_slang_dialect import KERNELS, WORDS, every_function

from anygpu.lang import intrinsics, ir
from anygpu.lang.arguments import Buffer
from anygpu.lang.control import group_id, thread_id, when
from anygpu.lang.dtypes import float32, float64, int32, uint8
from anygpu.lang.kernel import KernelCall
from anygpu.lang.memory import array
from anygpu.lang.values import call, literal, where
from anygpu.runtime import programs
from anygpu.runtime.metal import sources


@pytest.fixture(autouse=True)
def _no_second_attempt(monkeypatch):
    monkeypatch.setattr(programs, "_SAFER", ())


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_gives_as_metal_what_it_does_on_opencl(mac, name):
    kernel, *more = KERNELS[name]
    arguments = kernel, WORDS, np.zeros(64, np.int32), *more
    found, expected = (launching.run(*arguments, group_size=16, device=each) for each in (mac, 0))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [float32, int32, uint8])
def test_every_function_gives_as_metal_what_it_does_on_opencl(mac, dtype):
    # OpenCL has these only for some signs or sizes.
    left_out = {"mul24", "mad24", "any", "all", "abs", "abs_diff"}
    names = tuple(
        name for name, kinds in intrinsics.FUNCTIONS.items() if dtype in kinds[0].dtypes and name not in left_out
    )
    random = np.random.default_rng(0)
    given = random.uniform(0.1, 0.9, (16, 3, 4)) if dtype.is_float else random.integers(-(2**63), 2**63, (16, 3, 4))
    given = given.astype(dtype.name)
    given[:, 1:] = np.sort(given[:, 1:], axis=1)
    arguments = every_function, given, np.zeros((16, len(names), 4), dtype.name), names
    found, expected = (launching.run(*arguments, groups=16, device=each)[1] for each in (mac, 0))
    is_same = np.isclose(found, expected, 1e-3, 1e-6, equal_nan=True) if dtype.is_float else found == expected
    assert [name for name, same in zip(names, is_same.all((0, 2)), strict=True) if not same] == []


def narrow(given, results):
    x, y = given[group_id()], given[group_id() + 8]
    found = x + y, x * y, (x - y) >> 1, ~x, call("min", x + y, literal(9, x.dtype)), where(x + y < x, x * y, 7)
    for at, each in enumerate(found):
        results[8 * at + group_id()] = each.to(int32)


@pytest.mark.parametrize("name", ["uint8", *(pytest.param(each, marks=pytest.mark.slow) for each in ("int8", "int16"))])
def test_narrow_integers_wrap(mac, name):
    x, y = given = WORDS[:16].astype(name).reshape(2, 8)
    _, found = launching.run(narrow, given, np.zeros((6, 8), np.int32), groups=8, device=mac)
    expected = x + y, x * y, (x - y) >> 1, ~x, np.minimum(x + y, 9), np.where(x + y < x, x * y, 7)
    np.testing.assert_array_equal(found, expected)


SPECIAL = 0.0, -0.0, np.inf, -np.inf, np.nan, 2.0**-126, 1e-20, 1.1e-5, 1 / 3, 2.0**24 + 2, 3.4028234e38


def special(given, results):
    for at, number in enumerate(SPECIAL):
        results[at] = literal(number, float32)
        results[len(SPECIAL) + at] = given[at] / given[0] + call("exp", given[at])


@pytest.mark.slow
def test_literals_keep_their_bits_and_special_values_follow_numpy(mac):
    given = np.float32(SPECIAL)
    _, (literals, results) = launching.run(special, given, np.zeros((2, len(given)), np.float32), device=mac)
    np.testing.assert_array_equal(literals, given)
    assert np.signbit(literals[:2]).tolist() == [False, True]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results, given / given[0] + np.exp(given))


def publishing(words):
    with when(thread_id().equals(1)):
        words[1] = words[2] + 5
        ir.current_trace().emit(ir.Fence())
        words.atomic("compare_exchange", literal(0, int32), literal(7, int32))


def test_one_work_item_may_fence_and_swap(mac):
    (found,) = launching.run(publishing, np.zeros(3, np.int32), group_size=4, device=mac)
    assert found.tolist() == [7, 5, 0]
    source = KernelCall(publishing, (Buffer(0, int32),), 1, 4).source(mac.capabilities, mac.programs.driver.dialect)
    (text,) = sources.translated(source).values()
    assert text.count("coherent(device) device int*") == text.count("device int*") > 0
    assert "#pragma METAL fp contract(off)" in text


def test_what_metal_lacks_is_refused_before_it_is_compiled(mac):
    def widening(x):
        x[0] = (x[0].to(float64) * 3).to(float32)

    def hoarding(x):
        x[0] = array("local", float32, 8193, "cells")[0]

    with pytest.raises(TypeError, match="no float64"):
        launching.run(widening, np.zeros(1, np.float32), device=mac)
    with pytest.raises(ir.KernelError, match="32772 bytes of local memory, and the device allows 32768"):
        launching.run(hoarding, np.zeros(1, np.float32), device=mac)

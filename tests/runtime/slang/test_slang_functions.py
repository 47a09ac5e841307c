"""The functions that are written in the kernel language, against NumPy and SciPy in a wider type."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from anygpu.lang import intrinsics, library
from anygpu.lang.control import group_id, group_size, thread_id
from anygpu.lang.dtypes import float16
from anygpu.lang.values import call, encode_half, multiply_add
from anygpu.runtime.programs import Programs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
COUNT = 8192


def in_float64(function):
    return lambda x: function(x.astype(np.float64))


def gamma(x):
    # SciPy loses the sign of a zero far below -2³¹.
    signed = np.where(x < 0, np.copysign(special.gamma(x), 0.5 - np.floor(x) % 2), special.gamma(x))
    return np.where((x < 0) & (x == np.floor(x)), np.nan, signed)


#: Each with its reference, and the error that it may have in ulp.
UNARY = {
    **{name: (getattr(np, name), 0) for name in ("floor", "ceil", "trunc", "rint", "fabs")},
    "sqrt": (np.sqrt, 0.501),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    **{name: (getattr(np, name), 1.5) for name in ("exp", "exp2", "log", "log10", "cbrt")},
    **{name: (getattr(np, name), 2) for name in ("expm1", "log2", "log1p", "sin", "cos")},
    **{name: (getattr(np, name), 4) for name in ("tan", "sinh", "cosh", "tanh")},
    **{name: (getattr(np, name), 4) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "exp10": (lambda x: 10**x, 1.5),
    "erf": (in_float64(np.vectorize(math.erf)), 4),
    "erfc": (in_float64(np.vectorize(math.erfc)), 8),
    "tgamma": (in_float64(gamma), 32),
}
BINARY = {
    "divide": (np.divide, 0.501),
    "pow": (np.power, 1.5),
    "atan2": (np.atan2, 3),
    "hypot": (np.hypot, 1.5),
    "fmod": (np.fmod, 0),
    "copysign": (np.copysign, 0),
}


def operands(dtype, seed):
    """Every pair of special values, then numbers near zero, of moderate size, and of any size."""
    info, random = np.finfo(dtype), np.random.default_rng(seed)
    edges = [0, 1, 2, 3, 0.5, 2.5, 10, 88.5, 709.5, np.inf, np.nan, info.max, info.tiny]
    pairs = np.array(list(itertools.product([*edges, *(-each for each in edges)], repeat=2)))[:, seed]
    third = (COUNT - len(pairs)) // 3
    rest = COUNT - len(pairs) - 2 * third
    anywhere = np.ldexp(random.uniform(1, 2, rest), random.integers(info.minexp, info.maxexp, rest))
    parts = pairs, random.normal(0, 1, third), random.normal(0, 30, third), anywhere * random.choice([-1, 1], rest)
    return np.concatenate(parts).astype(dtype)


def applying(first, second, results, names):
    at = group_id() * group_size() + thread_id()
    x, y = first[at], second[at]
    for row, name in enumerate(names):
        given = (x, y)[: 1 + (name in BINARY)]
        results[at + row * COUNT] = x / y if name == "divide" else call(name, *given)


def fuses(run):
    def cancelling(x):
        x[0] = multiply_add(x[0], x[0], x[1])

    run(cancelling, x := np.float32([1 + 2**-13, -1 - 2**-12]))
    return x[0] != 0


def error_in_ulp(found, exact):
    """Results near the subnormal range are not judged, since devices may flush what leads to them."""
    rounded, info = exact.astype(found.dtype), np.finfo(found.dtype)
    unit = np.ldexp(np.longdouble(info.eps) / 2, np.frexp(rounded)[1])
    errors = np.nan_to_num(abs(found - exact) / unit, nan=np.inf)
    is_same = (found == rounded) | np.isnan(found) & np.isnan(rounded)
    errors[is_same | (abs(exact) < info.tiny / info.eps) & (abs(found) < 2 * info.tiny / info.eps)] = 0
    errors[(exact == 0) & (np.signbit(found) != np.signbit(exact))] = np.inf
    return errors


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
@pytest.mark.parametrize("splits_fma", [True, False], ids=["emulated fma", "the device's fma"])
def test_functions_are_accurate_everywhere(run, vulkan, monkeypatch, table, dtype, splits_fma):
    if not splits_fma and not fuses(run):
        pytest.skip("this driver's fma rounds the product")
    capabilities = replace(vulkan.capabilities, splits_fma=splits_fma)
    monkeypatch.setattr(
        vulkan, "programs", Programs(vulkan.programs.driver, replace(vulkan.description, capabilities=capabilities))
    )
    x, y, results = operands(dtype, 0), operands(dtype, 1), np.empty((len(table), COUNT), dtype)
    run(applying, x, y, results, tuple(table), groups=COUNT // 64, group_size=64)
    failures = []
    for found, (name, (reference, allowed)) in zip(results, table.items(), strict=True):
        exact = reference(*(each.astype(np.longdouble) for each in (x, y)[: 1 + (table is BINARY)]))
        errors = error_in_ulp(found, exact)
        if errors[at := errors.argmax()] > allowed:
            count = (errors > allowed).sum()
            failures.append(
                f"{name}({x[at]}, {y[at]}) = {found[at]}, not {exact[at]}: {errors[at]:.2f} ulp, {count} bad"
            )
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lgamma_is_accurate_but_for_the_roots_among_negative_numbers(run, dtype):
    x, found = operands(dtype, 0), np.empty(COUNT, dtype)
    run(applying, x, x, found, ("lgamma",), groups=COUNT // 64, group_size=64)
    exact = np.where(np.isinf(x), np.inf, special.gammaln(x.astype(np.float64))).astype(dtype)
    np.testing.assert_allclose(found, exact, rtol=8 * np.finfo(dtype).eps, atol=16 * np.finfo(dtype).eps)


def test_rounding_to_float16_is_numpys(run):
    def narrowing(source, target):
        at = group_id() * group_size() + thread_id()
        target[at] = encode_half(source[at], float16)

    halves = np.arange(0x7C01, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves[1:], -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), operands(np.float32, 0)])
    found = np.empty(len(x), np.uint16)
    run(narrowing, x, found, groups=len(x) // 64, group_size=64)
    np.testing.assert_array_equal(found.view(np.float16), x.astype(np.float16))


def test_every_float16_widens_exactly(run):
    def widening(source, target):
        at = group_id() * group_size() + thread_id()
        target[at] = source[at]

    halves, found = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.empty(1 << 16, np.float32)
    run(widening, halves, found, groups=1 << 10, group_size=64)
    np.testing.assert_array_equal(found, halves.astype(np.float32))


def test_only_what_vulkan_specifies_lacks_a_definition():
    lacking = intrinsics.FUNCTIONS.keys() - library.DEFINITIONS.keys() - library.CONVERSIONS.keys()
    assert lacking == {"floor", "ceil", "fabs", "native_divide", "native_sqrt", "native_rsqrt"}

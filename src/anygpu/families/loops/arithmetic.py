"""Known answers for single operations, in scalars and in vectors. Every kernel is made of these."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.compiler.expressions import Cast
from anygpu.compiler.graph import Node
from anygpu.families.launching import launch
from anygpu.families.trial import Trial, compare
from anygpu.lang.control import group_id, group_size, thread_id, when
from anygpu.lang.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32, float64, int32, int64, uint8, uint32
from anygpu.lang.memory import Pointer
from anygpu.lang.values import Value, call, multiply_add, where
from anygpu.runtime.device import Device

#: In the kernel language, and in NumPy.
type Operation = tuple[Callable[[Value, Value], Value], Callable[[Any, Any], Any]]

_COUNT = 64
_ALIASES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
_ALIASES |= {"asinh": "arcsinh", "atanh": "arctanh"}
_ONE_OPERAND = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh atanh"


def _function(name: str, reference: Callable[..., Any], operands: int = 1) -> Operation:
    return (lambda *given: call(name, *given[:operands])), (lambda *given: reference(*given[:operands]))


#: Those that a driver's library computes. The operands lie between 0.1 and 0.9.
FUNCTIONS: dict[str, Operation] = {
    **{name: _function(name, getattr(np, _ALIASES.get(name, name))) for name in _ONE_OPERAND.split()},
    **{name: _function(name, getattr(np, _ALIASES.get(name, name)), 2) for name in ("pow", "atan2", "hypot", "fmod")},
    **{name: _function(name, np.vectorize(getattr(math, name))) for name in ("erf", "erfc", "lgamma")},
    "tgamma": _function("tgamma", np.vectorize(math.gamma)),
    "rsqrt": _function("rsqrt", lambda x: x**-0.5),
    "sinpi": _function("sinpi", lambda x: np.sin(np.pi * x)),
    "cospi": _function("cospi", lambda x: np.cos(np.pi * x)),
    "acosh": (lambda x, _: call("acosh", x + 1), lambda x, _: np.arccosh(x + 1)),
}
#: Nearly every model uses these, so they are proven together.
COMMON = frozenset({"exp", "log", "sqrt", "rsqrt"})

_FLOATS: tuple[Operation, ...] = (
    (lambda x, y: multiply_add(x, y, x) / y, lambda x, y: (x * y + x) / y),
    (lambda x, y: where(x < y, -x, call("fabs", -y)), lambda x, y: np.where(x < y, -x, y)),
    (lambda x, y: call("floor", x * 64) + call("rint", y * 64), lambda x, y: np.floor(x * 64) + np.rint(y * 64)),
    (lambda x, _: (x * 1024).to(int32).to(x.dtype), lambda x, _: np.trunc(x * 1024)),
    (lambda x, y: where((x * math.nan).differs(x * math.nan), y, x), lambda x, y: y),
)
#: These give the error of a rounding, in the last places of its type.
_ROUNDINGS: tuple[Operation, ...] = (
    (lambda x, _: (x.to(float16) - x) * 2048, lambda x, _: (x.astype(np.float16) - x) * 2048),
    (lambda x, _: (x.to(bfloat16) - x) * 256, lambda x, _: (_to_bits(x, 8) - x) * 256),
)
#: float8, in a normal and in a subnormal number.
_FLOAT8_ROUNDINGS: tuple[Operation, ...] = (
    (lambda x, _: Cast(float8_e4m3fn)(x), lambda x, _: _to_bits(x, 4)),
    (lambda x, _: Cast(float8_e4m3fn)(x * 2**-6) * 512, lambda x, _: np.rint(x * 8)),
)


def _to_bits(x: np.ndarray, bits: int) -> np.ndarray:
    mantissas, exponents = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(mantissas, bits)), exponents - bits)


def _mixed(a: Any, b: Any) -> Any:
    return ((a >> 3) + (b >> 3)) ^ (a & 15) << 2


def _integers(dtype: DType) -> tuple[Operation, ...]:
    def typed(ours: Callable[..., Value], reference: Callable[..., Any]) -> Operation:
        return (
            lambda a, b: ours(a.to(dtype), b.to(dtype)).to(int64),
            lambda a, b: reference(a.astype(dtype.name), b.astype(dtype.name)).astype(np.int64),
        )

    return (
        typed(lambda a, b: where(a < b, a, b), np.minimum),
        typed(lambda a, b: where(a.to(int32) < 99, a, b), lambda a, b: np.where(a.astype(np.int32) < 99, a, b)),
        typed(_mixed, _mixed),
    )


_INTEGERS: tuple[Operation, ...] = (
    *(operation for dtype in (uint8, int32, int64) for operation in _integers(dtype)),
    (lambda a, b: (a & 2**40 - 1) * (b & 2**20 - 1),) * 2,
    (
        lambda a, b: call("mul_hi", a.to(uint32), b.to(uint32)).to(int64),
        lambda a, b: (operator.mul(*(each.astype(np.uint32).astype(np.uint64) for each in (a, b))) >> 32).view(int),
    ),
)


def operations(first: Pointer, second: Pointer, results: Pointer, functions: Any, widths: Sequence[range]) -> None:
    """Each width has `_COUNT` work-items, of which the first take a vector each."""
    item = group_id() * group_size() + thread_id()
    for number, lanes in enumerate(widths):
        start = (item - number * _COUNT) * len(lanes)
        with when((start >= 0) & (start < _COUNT)):
            operands = first.load(start, len(lanes)), second.load(start, len(lanes))
            for position, function in enumerate(functions):
                results.store(start + (number * len(functions) + position) * _COUNT, function(*operands))


def _added(trial: Trial, chosen: Sequence[Operation], dtype: DType) -> tuple[Node, np.ndarray]:
    """Adds the kernel. Gives its results' node, and what that must hold."""
    capabilities = trial.graph.capabilities
    vectors = (2, 4) if capabilities.parallel_groups else (capabilities.vector_bytes // 4,)
    widths = tuple(map(range, (1, *vectors)))
    operands: np.ndarray
    if dtype.is_float:
        operands = trial.random.uniform(0.1, 0.9, (2, _COUNT)).astype(np.float32).astype(np.float64)
    else:
        operands = trial.random.integers(-(2**62), 2**62, (2, _COUNT))
    exact = np.array([[reference(*operands) for _, reference in chosen]] * len(widths))
    results = trial.given(np.full_like(exact, 77), dtype)
    arguments = *(trial.given(each, dtype) for each in operands), results, tuple(each for each, _ in chosen), widths
    launch(operations, arguments, [results], len(widths) * (1 if capabilities.parallel_groups else _COUNT))
    return results, exact


def in_graph(trial: Trial, dtype: DType) -> list[tuple[Node, np.ndarray]]:
    """The operators and the common functions. The integers go with float32."""
    common = [FUNCTIONS[name] for name in sorted(COMMON)]
    if dtype is float64:
        return [_added(trial, (*_FLOATS, *common), dtype)]
    return [_added(trial, (*_FLOATS, *common), float32), _added(trial, _INTEGERS, int64)]


def checked(trial: Trial, pairs: Sequence[tuple[Node, np.ndarray]], dtype: DType) -> float:
    """Compares line by line, so that large results do not hide the errors of small ones."""
    actual = trial.run(*(node for node, _ in pairs))
    lines = (
        line
        for found, (_, exact) in zip(actual, pairs, strict=True)
        for line in zip(*(each.reshape(-1, each.shape[-1]) for each in (found, exact)), strict=True)
    )
    return compare(*zip(*lines, strict=True), dtype)  # type: ignore[call-arg,arg-type]


def halves(device: Device) -> float:
    trial = Trial(device)
    return checked(trial, [_added(trial, _ROUNDINGS, float32)], float32)


def float8(device: Device) -> float:
    trial = Trial(device)
    return checked(trial, [_added(trial, _FLOAT8_ROUNDINGS, float32)], float32)


def doubles(device: Device) -> float:
    trial = Trial(device)
    return checked(trial, in_graph(trial, float64), float64)


def function(device: Device, name: str, dtype: DType) -> float:
    trial = Trial(device)
    return checked(trial, [_added(trial, [FUNCTIONS[name]], dtype)], dtype)

"""What is asked of the language and of generated loops: the essentials before any launch, the rest when used."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from anygpu.compiler import large_loops
from anygpu.compiler.combines import MAXIMUM, SUM, add
from anygpu.compiler.moments import moments
from anygpu.families.family import Answers, Family
from anygpu.families.loops import arithmetic
from anygpu.families.safeguards import LOOPS
from anygpu.families.trial import KnownAnswer, Trial
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import FLOAT8, DType, float32, float64, int16, int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import LARGE_LOOPS

_RARE_FUNCTIONS = arithmetic.FUNCTIONS.keys() - arithmetic.COMMON


def _essentials(device: Device) -> float:
    """Single operations, and reductions along and across rows, all in one program."""
    trial = Trial(device)
    graph, reals, counts = trial.graph, trial.normal(37, 301), trial.random.integers(-(2**40), 2**40, (67, 45))
    reduced = [
        (graph.reduce(SUM, trial.given(reals), [1], keepdim=False), reals.sum(1)),
        (graph.reduce(MAXIMUM, trial.given(counts, int64), [0], keepdim=False), counts.max(0)),
    ]
    if graph.capabilities.parallel_groups:
        # This shares the first sum's launch, in which a GPU finds its buffers through branches.
        reduced.append((graph.reduce(SUM, trial.given(reals[:5]), [1], keepdim=False), reals[:5].sum(1)))
    return arithmetic.checked(trial, [*arithmetic.in_graph(trial, float32), *reduced], float32)


def _large_loops(device: Device) -> float:
    """Unrolled passes down columns and along ragged rows, and unaligned rows taken two at a time. All are tiny here."""
    trial = Trial(device)
    graph, tall, wide = trial.graph, trial.normal(4100, 8) + 1, trial.normal(3, 4503) + 1
    graph.capabilities = replace(graph.capabilities, large_loop=0)
    mean, spread = moments(trial.given(tall), [0])
    counts, offsets = (trial.random.integers(-999, 999, (6, length)) for length in (133, 1))
    found = [
        (graph.copy(mean), tall.mean(0, keepdims=True)),
        (spread, len(tall) * tall.var(0, keepdims=True)),
        (graph.reduce(SUM, trial.given(wide), [1], keepdim=False), wide.sum(1)),
        (graph.map(add, int16, trial.given(counts, int16), trial.given(offsets, int16)), counts + offsets),
    ]
    return arithmetic.checked(trial, found, float32)


ESSENTIAL = {"arithmetic and loops": KnownAnswer(_essentials)}
DOUBLES, HALVES = "float64 arithmetic", "rounding to half precision"
_HALVES = {HALVES: KnownAnswer(arithmetic.halves, last_resort=HALVES)}
_FLOAT8 = {"rounding to float8": KnownAnswer(arithmetic.float8, last_resort="rounding to float8")}
_DOUBLES = {DOUBLES: KnownAnswer(arithmetic.doubles, last_resort=DOUBLES)}
_LARGE = {"large loops": KnownAnswer(_large_loops, (LARGE_LOOPS,), last_resort=LARGE_LOOPS)}


def answers_for(calls: Iterable[KernelCall], functions: Iterable[tuple[str, DType]]) -> Answers:
    """What kernels of any family need beyond the essentials, given the functions that they call.

    Each is its own last resort: if it fails, only the kernels that need it go.
    """
    dtypes = {buffer.dtype for call in calls for buffer in call.buffers}
    answers = (_DOUBLES if float64 in dtypes else {}) | (_HALVES if any(each.is_half for each in dtypes) else {})
    answers |= _FLOAT8 if dtypes.intersection(FLOAT8) else {}
    for name, dtype in sorted((each for each in functions if each[0] in _RARE_FUNCTIONS), key=str):
        check, label = partial(arithmetic.function, name=name, dtype=dtype), f"{name} in {dtype}"
        answers[label] = KnownAnswer(check, last_resort=label)
    return answers


def _known_answers(capabilities: Capabilities) -> Answers:
    for_doubles, for_gpus = _DOUBLES if capabilities.float64 else {}, _LARGE if capabilities.parallel_groups else {}
    return ESSENTIAL | _HALVES | for_doubles | for_gpus


GENERATED_LOOPS = Family(
    LOOPS, _known_answers, lambda _, call: ESSENTIAL | _LARGE if large_loops.are_in(call) else ESSENTIAL
)

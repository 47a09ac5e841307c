"""What is asked of the language and of generated loops: the essentials before any launch, the rest when used."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from anygpu.compiler.combines import MAXIMUM, SUM
from anygpu.families.family import Answers, Family
from anygpu.families.loops import arithmetic
from anygpu.families.safeguards import LOOPS
from anygpu.families.trial import KnownAnswer, Trial
from anygpu.lang.dtypes import DType, float32, float64, int64
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device

_RARE_FUNCTIONS = arithmetic.FUNCTIONS.keys() - arithmetic.COMMON


def _essentials(device: Device) -> float:
    """Single operations, and reductions along and across rows, all in one program."""
    trial = Trial(device)
    graph, reals, counts = trial.graph, trial.normal(37, 301), trial.random.integers(-(2**40), 2**40, (67, 45))
    reduced = [
        (graph.reduce(SUM, trial.given(reals), [1], keepdim=False), reals.sum(1)),
        (graph.reduce(MAXIMUM, trial.given(counts, int64), [0], keepdim=False), counts.max(0)),
    ]
    return arithmetic.checked(trial, [*arithmetic.in_graph(trial, float32), *reduced], float32)


ESSENTIAL = {"arithmetic and loops": KnownAnswer(_essentials)}
DOUBLES, HALVES = "float64 arithmetic", "rounding to half precision"
_HALVES = {HALVES: KnownAnswer(arithmetic.halves, last_resort=HALVES)}
_DOUBLES = {DOUBLES: KnownAnswer(arithmetic.doubles, last_resort=DOUBLES)}


def answers_for(calls: Iterable[KernelCall], functions: Iterable[tuple[str, DType]]) -> Answers:
    """What kernels of any family need beyond the essentials, given the functions that they call.

    Each is its own last resort: if it fails, only the kernels that need it go.
    """
    dtypes = {buffer.dtype for call in calls for buffer in call.buffers}
    answers = (_DOUBLES if float64 in dtypes else {}) | (_HALVES if any(each.is_half for each in dtypes) else {})
    for name, dtype in sorted((each for each in functions if each[0] in _RARE_FUNCTIONS), key=str):
        check, label = partial(arithmetic.function, name=name, dtype=dtype), f"{name} in {dtype}"
        answers[label] = KnownAnswer(check, last_resort=label)
    return answers


GENERATED_LOOPS = Family(
    LOOPS, lambda capabilities: ESSENTIAL | _HALVES | (_DOUBLES if capabilities.float64 else {}), lambda *_: ESSENTIAL
)

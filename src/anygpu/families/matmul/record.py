"""What the proof at first use, the doctor and the tuner ask of the matrix product."""

from __future__ import annotations

import functools
from dataclasses import replace
from functools import partial

from anygpu.families.family import Answers, Family
from anygpu.families.matmul import known_answer, matvec
from anygpu.families.matmul.kernel import matmul
from anygpu.families.matmul.settings import choice, shape_classes, space
from anygpu.families.matmul.settings.shape_classes import Example
from anygpu.families.matmul.settings.tilings import served_as
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float64
from anygpu.lang.kernel import KernelCall
from anygpu.lang.view import View
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import Fault
from anygpu.runtime.findings import COMPENSATION, TUNED_SCHEDULES
from anygpu.tuning import racing
from anygpu.tuning.search import Tunable

_MOVING_DATA = frozenset({"cp.async", "ldmatrix"})
_MATRIX_VECTORS = {"matrix-vector products": KnownAnswer(known_answer.matrix_vectors)}
_known_product = functools.cache(known_answer.KnownProduct)


def _prove_instruction(device: Device, instruction: str) -> None:
    """By the finest default that goes when the instruction does. It is also tried alone: a better one may hide it."""
    capabilities = device.capabilities
    for present in (capabilities.instructions, frozenset({instruction})):
        for dtype in space.TABLE.dtypes:
            offered, without = (
                choice.gpu_schedules(dtype, replace(capabilities, instructions=names))
                for names in (present, present - {instruction})
            )
            if needing := [schedule for schedule in offered if schedule not in without]:
                known_answer.prove_schedule(device, dtype, needing[-1])
                return


def _prove_tuned(device: Device) -> None:
    for dtype in space.TABLE.dtypes:
        for shape_class in space.TABLE.in_force(dtype, device.capabilities):
            if schedule := space.TABLE.schedule_for(shape_class, dtype, device.capabilities):
                known_answer.prove_schedule(device, dtype, schedule)


def _is_tuned(capabilities: Capabilities) -> bool:
    return any(space.TABLE.in_force(dtype, capabilities) for dtype in space.TABLE.dtypes)


def fast_paths(capabilities: Capabilities, dtype: DType) -> tuple[str, ...]:
    """Those that a product may take. The newest instructions come first, and those that only move data last."""
    multiplying = sorted((each for each in capabilities.instructions if each.endswith(f".{dtype}")), reverse=True)
    moving = sorted(capabilities.instructions & _MOVING_DATA) if multiplying else []
    compensation = [COMPENSATION] * (capabilities.compensates and dtype is float32)
    return (*[TUNED_SCHEDULES] * _is_tuned(capabilities), *compensation, *multiplying, *moving)


def _proofs(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    """Instructions that only move data are proven with the products that use them."""
    names = sorted(capabilities.instructions - _MOVING_DATA)
    answers = {name: KnownAnswer(partial(_prove_instruction, instruction=name), (name,)) for name in names}
    if capabilities.compensates:
        answers[COMPENSATION] = KnownAnswer(known_answer.compensation, (COMPENSATION,))
    return answers


def _known_answers(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    answers = _proofs(capabilities)
    if _is_tuned(capabilities):
        answers[TUNED_SCHEDULES] = KnownAnswer(_prove_tuned, (TUNED_SCHEDULES,))
    # Large sizes reach a GPU's largest tiles. A profile has other tiles, and would take minutes.
    side, channels = (2056, 128) if capabilities.is_real_gpu else (72, 16)
    for dtype in (float32, float16, bfloat16, *[float64] * capabilities.float64):
        paths, size = fast_paths(capabilities, dtype), 72 if dtype is float64 else side
        answers[f"{dtype} products"] = KnownAnswer(partial(known_answer.products, dtype=dtype, side=size), paths)
        if dtype is not float64:
            check = partial(known_answer.convolutions, dtype=dtype, channels=channels)
            answers[f"{dtype} convolutions"] = KnownAnswer(check, paths)
    return answers | _MATRIX_VECTORS


def _first_use(capabilities: Capabilities, call: KernelCall) -> Answers:
    """The answer that is most like the call. It is smaller than the doctor's, since a first step waits for it."""
    if call.function in (matvec.dot_lines, matvec.sum_lines):
        return _MATRIX_VECTORS
    dtype = call.buffers[0].dtype if call.function is matmul else float32
    paths, on_gpu = fast_paths(capabilities, dtype), capabilities.is_real_gpu
    if any(isinstance(argument, View) and argument.limits for argument in call.arguments):
        check = partial(known_answer.convolutions, dtype=dtype, channels=64 if on_gpu else 16)
        return {f"{dtype} convolutions": KnownAnswer(check, paths)}
    return {
        f"{dtype} products": KnownAnswer(partial(known_answer.products, dtype=dtype, side=264 if on_gpu else 72), paths)
    }


def race(device: Device, dtype: DType, candidate: str, example: Example) -> float:
    capabilities, shape = device.capabilities, example.shape
    schedule = space.TABLE.candidates(dtype, capabilities)[candidate]
    choices = choice.default(shape, dtype, capabilities), (schedule, choice.blocks_for(schedule, shape, capabilities))
    if choices[0] == choices[1]:
        return 1
    product = _known_product(device, dtype, *example)
    default, challenger = (product.compile(*each) for each in choices)
    speedup = racing.speedup(device, default, challenger)
    if speedup > 1 and not product.is_computed_by(challenger):
        raise Fault(known_answer.WRONG)
    return speedup


MATMUL = Family(
    "matmul",
    _known_answers,
    _first_use,
    _proofs,
    Tunable(space.TABLE, shape_classes.NAMES, shape_classes.examples, race, served_as),
)

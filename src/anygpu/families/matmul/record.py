"""What the proof at first use, the doctor and the tuner ask of the matrix product."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from functools import partial
from typing import cast

from anygpu.families.family import Answers, Family
from anygpu.families.matmul import known_answer, matvec, splitting
from anygpu.families.matmul.build import Choice
from anygpu.families.matmul.compensated import TwoPieces, Way, compensated_matmul
from anygpu.families.matmul.computed import expand_panel
from anygpu.families.matmul.computed_vectors import dot_computed_lines
from anygpu.families.matmul.kernel import Shape, matmul
from anygpu.families.matmul.persistent import persistent_matmul
from anygpu.families.matmul.schedules.few_vectors import FewVectorsSchedule
from anygpu.families.matmul.schedules.gpu import GpuSchedule
from anygpu.families.matmul.schedules.persistent import Persistent
from anygpu.families.matmul.schedules.small_matrices import SmallMatricesSchedule
from anygpu.families.matmul.settings import choice, persistent, shape_classes, space, thin
from anygpu.families.matmul.settings import float32 as float32_settings
from anygpu.families.matmul.settings.shape_classes import Example
from anygpu.families.matmul.settings.tilings import NARROW, narrow_unit, served_as
from anygpu.families.trial import KnownAnswer
from anygpu.lang.atoms.hopper_copies import TENSOR_COPIES
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32, float32_pieces, float64
from anygpu.lang.kernel import KernelCall
from anygpu.lang.values import Value
from anygpu.lang.view import View
from anygpu.runtime.device import Device
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.runtime.examiner import Fault
from anygpu.runtime.findings import (
    BFLOAT16_DOTS,
    BYTE_PERMUTES,
    COMPENSATION,
    COMPUTED_OPERANDS,
    LARGE_LOCAL_MEMORY,
    NARROW_BLOCKS,
    THIN_PRODUCTS,
    TUNED_SCHEDULES,
)
from anygpu.tuning import racing
from anygpu.tuning.search import Tunable

_MOVING_DATA = frozenset({"cp.async", "ldmatrix"})
_PIECES = {"packing in pieces": KnownAnswer(known_answer.pieces, (COMPENSATION,))}
#: Without these, products still run on the same instructions. Other proofs must not fail with them.
_SPARE_PATHS = frozenset({TENSOR_COPIES, LARGE_LOCAL_MEMORY})
_ROWS_FOR_TILES, _ROWS_FOR_PANELS = 40, 136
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


def _prove_tensor_copies(device: Device) -> None:
    """With one crew and with two, and operands that lie both ways. Each workgroup gets several ragged blocks."""
    capabilities = device.capabilities
    side = 64 * math.isqrt(7 * capabilities.compute_units) + 8
    for dtype, crews, transposed in (bfloat16, 1, (False, True)), (float16, 2, (True, False)):
        if schedule := next((each for each in persistent.schedules(dtype, capabilities) if each.crews == crews), None):
            known_answer.prove_schedule(device, dtype, schedule, Shape(2, side, side + 16, 424), transposed)
    if capabilities.compensates:
        known_answer.compensation(device)


def _prove_persistent(
    device: Device, dtype: DType, tiling: tuple[int, ...], batch: int, transposed: tuple[bool, bool]
) -> None:
    """The schedule with these crews, rows and columns, unless tensor copies are turned off."""
    for schedule in persistent.offered(dtype, device.capabilities):
        if (schedule.crews, *schedule.shape) == tiling:
            known_answer.ragged_blocks(device, dtype, schedule, batch, transposed)


def _persistent(way: Way) -> dict[str, KnownAnswer]:
    """Boxes, maps and descriptors differ with the block and with how the operands lie."""
    schedule = cast(Persistent, way.schedule)
    dtype = float32_pieces if isinstance(schedule, TwoPieces) else way.a.pointer.dtype
    tiling, transposed = (schedule.crews, *schedule.shape), (not way.a.depth_is_fast, not way.b.depth_is_fast)
    batch = 1 + any(isinstance(view.batch.steps[0][0], Value) for view in (way.a, way.b))
    name = "{} products by tensor copies (crews={} block={}x{} batch={} transposed={:d},{:d})"
    check = partial(_prove_persistent, dtype=dtype, tiling=tiling, batch=batch, transposed=transposed)
    return {name.format(dtype, *tiling, batch, *transposed): KnownAnswer(check, (TENSOR_COPIES,))}


def _prove_large_local_memory(device: Device) -> None:
    try:
        known_answer.prove_schedule(device, float16, choice.gpu_schedules(float16, device.capabilities)[0])
    except OutOfDeviceMemory:
        # OpenCL refuses such a launch with the code for a shortage, and this product needs hardly any memory.
        raise Fault("was refused by the driver") from None
    if device.capabilities.compensates:
        known_answer.compensation(device)


def _prove_narrow(device: Device, dtype: DType) -> None:
    unit = narrow_unit(float16 if dtype is float32_pieces else dtype, device.capabilities)
    if unit and NARROW_BLOCKS not in device.capabilities.turned_off:
        in_pieces = dtype is float32_pieces
        schedule = unit.schedule(unit.in_pieces[0], TwoPieces) if in_pieces else unit.schedule(unit.tiers[0][0])
        for is_turned in (False, True):
            known_answer.prove_schedule(device, dtype, schedule, Shape(1, 264, 24, 328), (False, is_turned))
            if in_pieces:
                # One of its blocks goes on to three pieces.
                known_answer.ragged_blocks(device, dtype, schedule, 1, (False, is_turned))


def _narrow(dtype: DType) -> dict[str, KnownAnswer]:
    return {f"{dtype} products in narrow blocks": KnownAnswer(partial(_prove_narrow, dtype=dtype), (NARROW_BLOCKS,))}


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
    spare = [TENSOR_COPIES] * (TENSOR_COPIES in capabilities.instructions)
    spare += [LARGE_LOCAL_MEMORY] * bool(capabilities.large_local_bytes)
    spare += [BFLOAT16_DOTS] * (capabilities.bfloat16_dots and dtype is bfloat16)
    return (*[TUNED_SCHEDULES] * _is_tuned(capabilities), *spare, *compensation, *multiplying, *moving)


def _proofs(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    """Instructions that only move data are proven with the products that use them."""
    names = sorted(capabilities.instructions - _MOVING_DATA - _SPARE_PATHS)
    answers = {name: KnownAnswer(partial(_prove_instruction, instruction=name), (name,)) for name in names}
    if capabilities.compensates:
        answers[COMPENSATION] = KnownAnswer(partial(known_answer.compensation, without=_SPARE_PATHS), (COMPENSATION,))
    if TENSOR_COPIES in capabilities.instructions:
        answers[TENSOR_COPIES] = KnownAnswer(_prove_tensor_copies, (TENSOR_COPIES,))
    if capabilities.large_local_bytes:
        answers[LARGE_LOCAL_MEMORY] = KnownAnswer(_prove_large_local_memory, (LARGE_LOCAL_MEMORY,))
    return answers


def _thin(name: str, dtype: DType, shape: Shape, capabilities: Capabilities) -> dict[str, KnownAnswer]:
    paths = (THIN_PRODUCTS,) * capabilities.parallel_groups
    return {name: KnownAnswer(partial(known_answer.thin_products, dtype=dtype, shape=shape), paths)}


def _matrix_vector(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    """Ragged, but on GPUs in whole vectors, as a layer's weights are."""
    shape = Shape(1, 1, 264, 312) if capabilities.parallel_groups else Shape(1, 1, 263, 301)
    return _thin("matrix-vector products", float32, shape, capabilities)


def _few_rows(dtype: DType, capabilities: Capabilities) -> dict[str, KnownAnswer]:
    return _thin(f"{dtype} products of a few rows", dtype, Shape(1, 7, 264, 312), capabilities)


def _small_matrices(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    shape = Shape(thin.least_batch(capabilities) + 1, 7, 12, 8)
    return _thin("products of small matrices", float32, shape, capabilities)


def _computed(
    capabilities: Capabilities, dtype: DType, vectors: int, *, is_turned: bool = False
) -> dict[str, KnownAnswer]:
    name = f"{dtype} products of {vectors} row{'s' * (vectors > 1)} by {'turned ' * is_turned}packed weights"
    check = partial(known_answer.computed_products, dtype=dtype, vectors=vectors, is_turned=is_turned)
    paths = (*[BYTE_PERMUTES] * capabilities.byte_permutes, COMPUTED_OPERANDS, *fast_paths(capabilities, dtype))
    return {name: KnownAnswer(check, paths)}


def _computed_like(capabilities: Capabilities, call: KernelCall) -> Answers:
    """Empty unless the kernel has a prologue. The number of rows chooses the schedule."""
    if call.function is dot_computed_lines:
        return _computed(capabilities, float32, 1)
    if call.function is expand_panel:
        return _computed(capabilities, call.arguments[1].dtype, _ROWS_FOR_PANELS)
    for view in (each for each in call.arguments if isinstance(each, View) and each.prologue):
        schedule = call.arguments[0]
        vectors = min(schedule.vectors, 7) if isinstance(schedule, FewVectorsSchedule) else _ROWS_FOR_TILES
        return _computed(capabilities, view.pointer.dtype, vectors, is_turned=not view.depth_is_fast)
    return {}


def _known_answers(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    answers = _proofs(capabilities) | (_PIECES if capabilities.compensates else {})
    if capabilities.is_real_gpu and narrow_unit(float16, capabilities):
        answers |= _narrow(float16)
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
            answers |= _few_rows(dtype, capabilities) if capabilities.parallel_groups else {}
    answers |= _small_matrices(capabilities) if capabilities.parallel_groups else {}
    answers |= _computed(capabilities, float32, 1) | _computed(capabilities, bfloat16, _ROWS_FOR_TILES)
    return answers | _matrix_vector(capabilities)


def _first_use(capabilities: Capabilities, call: KernelCall) -> Answers:
    """The answer that is most like the call. It is smaller than the doctor's, since a first step waits for it."""
    if answers := _computed_like(capabilities, call):
        return answers
    if call.function in (matvec.dot_lines, matvec.sum_lines):
        return _matrix_vector(capabilities)
    if call.function in (splitting.measure_chunks, splitting.split_strips):
        return _PIECES
    if call.function is persistent_matmul:
        return _persistent(call.arguments[2][0])
    dtype = call.buffers[0].dtype if call.function is matmul else float32
    if isinstance(schedule := call.arguments[0], FewVectorsSchedule):
        return _matrix_vector(capabilities) if schedule.vectors == 1 else _few_rows(dtype, capabilities)
    if isinstance(schedule, SmallMatricesSchedule):
        return _small_matrices(capabilities)
    if call.function is compensated_matmul:
        schedule = call.arguments[1][0].schedule
    if isinstance(schedule, GpuSchedule) and schedule.atom.lag and schedule.shape[1] == NARROW:
        return _narrow(dtype if dtype.is_half else float32_pieces)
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
    usual: Choice | None
    if dtype is float32_pieces:
        usual = float32_settings.default(shape, capabilities)
    else:
        usual = thin.choose(shape, dtype, (not example.transposed[0], not example.transposed[1]), capabilities)
    choices = (
        usual or choice.default(shape, dtype, capabilities),
        (schedule, choice.blocks_for(schedule, shape, capabilities)),
    )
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

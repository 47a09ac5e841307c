"""What the proof at first use, the doctor and the tuner ask of attention."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, partial

from anygpu.families.attention import known_answer, masks, settings, space
from anygpu.families.attention.settings import Sizes
from anygpu.families.family import Answers, Family
from anygpu.families.matmul.record import MATMUL
from anygpu.families.trial import KnownAnswer
from anygpu.lang.atoms import cooperative
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32
from anygpu.lang.kernel import KernelCall
from anygpu.runtime.device import Device
from anygpu.runtime.findings import (
    BLOCK_MAPS,
    FUSED_ATTENTION,
    MATRIX_ATTENTION,
    OVERLAPPED_ATTENTION,
    PAIR_FUNCTIONS,
    TUNED_SCHEDULES,
)
from anygpu.tuning import racing
from anygpu.tuning.search import Tunable

_USUAL_SIZE = 64
_MAPS = {"maps of masks": KnownAnswer(known_answer.visits, (BLOCK_MAPS,), last_resort=BLOCK_MAPS)}
_FUNCTIONS = {PAIR_FUNCTIONS: KnownAnswer(known_answer.with_functions, (BLOCK_MAPS,), last_resort=PAIR_FUNCTIONS)}


def _answer(dtype: DType, key_size: int, value_size: int, *paths: str, in_pieces: bool = False) -> KnownAnswer:
    is_long = not {TUNED_SCHEDULES, OVERLAPPED_ATTENTION}.isdisjoint(paths)
    case = {"dtype": dtype, "key_size": key_size, "value_size": value_size, "in_pieces": in_pieces, "is_long": is_long}
    return KnownAnswer(partial(known_answer.attend, **case), paths)  # type: ignore[arg-type]


def _paths(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> tuple[str, ...]:
    """The fast paths that a problem takes, from the least to the most costly to lose."""
    default = settings.default(sizes, dtype, capabilities)
    taken = {
        TUNED_SCHEDULES: space.tuned(default, sizes, dtype, capabilities) != default,
        OVERLAPPED_ATTENTION: default.forward.overlaps,
        MATRIX_ATTENTION: default != settings.plain(sizes, capabilities),
    }
    return tuple(path for path in taken if taken[path])


def _proofs(capabilities: Capabilities, dtype: DType, key_size: int, value_size: int, path: str) -> Answers:
    """Attention chains products and uses more instructions than one does, so each of its schedules has its own."""
    name = f"{dtype} attention" if path == MATRIX_ATTENTION else f"long {dtype} attention"
    return {name: _answer(dtype, key_size, value_size, path, in_pieces=dtype is float32)}


def _long_answers(capabilities: Capabilities) -> Answers:
    """For the schedules that only long sequences take."""
    answers = {}
    for dtype in space.TABLE.dtypes:
        for name, (role, size) in space.CLASSES.items():
            paths = _paths(space.examples(name, capabilities)[0].sizes, dtype, capabilities)
            if role == "forward" and set(paths) - {MATRIX_ATTENTION}:
                in_pieces = dtype is float32 and MATRIX_ATTENTION in paths
                answers[f"long {dtype} attention, {size} wide"] = _answer(
                    dtype, size, size, *paths, in_pieces=in_pieces
                )
    return answers


def _known_answers(capabilities: Capabilities) -> Answers:
    if FUSED_ATTENTION in capabilities.turned_off:
        return {}
    size = 16 if capabilities.emulated or capabilities.instructions & capabilities.slow_instructions else _USUAL_SIZE
    on_units = [MATRIX_ATTENTION] * settings.has_matrix_units(capabilities)
    answers = {
        f"{dtype} attention": _answer(dtype, size, size, *on_units, FUSED_ATTENTION)
        for dtype in (float32, float16, bfloat16)
    }
    if on_units and capabilities.compensates and not cooperative.offered(bfloat16, capabilities):
        answers["float32 attention in pieces"] = _answer(float32, size, size, MATRIX_ATTENTION, in_pieces=True)
    if PAIR_FUNCTIONS not in capabilities.turned_off:
        answers |= _FUNCTIONS
    return {**answers, **_long_answers(capabilities), **({} if BLOCK_MAPS in capabilities.turned_off else _MAPS)}


def _first_launch(capabilities: Capabilities, call: KernelCall) -> Answers:
    """The passes are proven before any call exists, since their failure changes which operators serve."""
    return _MAPS if call.function is masks.classify else {}


@lru_cache(maxsize=2)
def _known(device: Device, dtype: DType, heads: int, length: int, size: int, is_causal: bool) -> Callable[..., tuple]:
    return known_answer.KnownAttention(device, dtype, heads, length, (size, size), is_causal).compile


def race(device: Device, dtype: DType, candidate: str, example: space.Example) -> float:
    """A pass for gradients is timed together with the other."""
    chosen = space.candidates(dtype, device.capabilities)[candidate]
    role, size = space.CLASSES[example.shape_class]
    known = _known(device, dtype, example.heads, example.length, size, example.is_causal)
    built = partial(known, forward=role == "forward", backward=role != "forward")
    # Each check keeps its graph's memory alive.
    default, _kept = built(tune=lambda schedules, *_: schedules)
    challenger, check = built(tune=lambda schedules, *_: chosen.applied(schedules))
    if (speedup := racing.speedup(device, default, challenger)) > 1:
        check()
    return speedup


ATTENTION = Family(
    "attention",
    _known_answers,
    _first_launch,
    _proofs,
    Tunable(space.TABLE, tuple(space.CLASSES), space.examples, race, serves=space.serves),
)
#: What must be right before the first attention with score or mask functions.
WITH_FUNCTIONS = ATTENTION.owning(_FUNCTIONS)


@cache
def first_use(dtype: DType, on_units: bool) -> Answers:
    answer = _answer(dtype, _USUAL_SIZE, _USUAL_SIZE, *[MATRIX_ATTENTION] * on_units)
    return ATTENTION.owning({f"{dtype} attention": answer._replace(last_resort=FUSED_ATTENTION)})


def proven_for(sizes: Sizes, dtype: DType, capabilities: Capabilities) -> Capabilities:
    """The capabilities for which this attention may be built. Where a path fails, the next is proven in its place."""
    capabilities = MATMUL.proven(capabilities)
    while capabilities.needs_self_test and (paths := _paths(sizes, dtype, capabilities)):
        capabilities = ATTENTION.proven(capabilities, dtype, sizes.key_size, sizes.value_size, paths[0])
        if paths[0] not in capabilities.turned_off:
            break
    return capabilities

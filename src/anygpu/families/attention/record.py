"""What the proof at first use and the doctor ask of attention."""

from __future__ import annotations

from functools import cache, partial

from anygpu.compiler.graph import Node
from anygpu.families.attention import build, known_answer, settings
from anygpu.families.family import Answers, Family
from anygpu.families.matmul.record import MATMUL
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, bfloat16, float16, float32
from anygpu.runtime.findings import FUSED_ATTENTION, MATRIX_ATTENTION

_USUAL_SIZE = 64


def _answer(dtype: DType, key_size: int, value_size: int, *paths: str, in_pieces: bool = False) -> KnownAnswer:
    check = partial(known_answer.attend, dtype=dtype, key_size=key_size, value_size=value_size, in_pieces=in_pieces)
    return KnownAnswer(check, paths)


def _proofs(capabilities: Capabilities, dtype: DType, key_size: int, value_size: int) -> dict[str, KnownAnswer]:
    """Attention chains products and uses more instructions than one does, so each of its schedules has its own."""
    return {f"{dtype} attention": _answer(dtype, key_size, value_size, MATRIX_ATTENTION, in_pieces=dtype is float32)}


def _known_answers(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    if FUSED_ATTENTION in capabilities.turned_off:
        return {}
    size = 16 if capabilities.emulated else _USUAL_SIZE
    on_units = [MATRIX_ATTENTION] * settings.has_matrix_units(capabilities)
    answers = {
        f"{dtype} attention": _answer(dtype, size, size, *on_units, FUSED_ATTENTION)
        for dtype in (float32, float16, bfloat16)
    }
    if on_units and capabilities.compensates:
        answers["float32 attention in pieces"] = _answer(float32, size, size, MATRIX_ATTENTION, in_pieces=True)
    return answers


# Its first use is proven before any call exists, since a failure changes which operators serve it.
ATTENTION = Family("attention", _known_answers, lambda *_: {}, _proofs)


@cache
def first_use(dtype: DType, on_units: bool) -> Answers:
    answer = _answer(dtype, _USUAL_SIZE, _USUAL_SIZE, *[MATRIX_ATTENTION] * on_units)
    return ATTENTION.owning({f"{dtype} attention": answer._replace(last_resort=FUSED_ATTENTION)})


def proven_for(query: Node, value: Node) -> Capabilities:
    """The capabilities for which attention over these operands may be built."""
    capabilities, sizes = MATMUL.proven(query.graph.capabilities), build.sizes_of(query, value)
    if capabilities.needs_self_test and settings.on_matrix_units(sizes, query.dtype, capabilities):
        return ATTENTION.proven(capabilities, query.dtype, sizes.key_size, sizes.value_size)
    return capabilities

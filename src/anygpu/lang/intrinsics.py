"""Every function that a kernel can call. Tracing checks each call against these tables, and a dialect spells it.

The mathematical functions have the names and meanings that OpenCL C 1.2 gives them.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from anygpu.lang.dtypes import ALL, DType, float32, float64, int32, int64, uint16, uint32, uint64
from anygpu.lang.ir import KernelError, Symbol


class Kind(NamedTuple):
    """What an operand may be."""

    name: str
    dtypes: tuple[DType, ...]


_ANY = Kind("any type", ALL)
_FLOAT = Kind("a float", (float32, float64))
_INTEGER = Kind("an integer", tuple(dtype for dtype in ALL if not dtype.is_float))
_WORD = Kind("a 32-bit integer", (int32, uint32))
_WORD_OR_WIDE = Kind("an integer of 32 or 64 bits", (int32, uint32, int64, uint64))
_FRAGMENT = Kind("a matrix fragment", (uint16, uint32, float32))

type Table = dict[str, tuple[Kind, ...]]


def _taking(*kinds: Kind, names: str) -> Table:
    return dict.fromkeys(names.split(), kinds)


def _approximate(*kinds: Kind, names: str) -> Table:
    return {f"{prefix}_{name}": kinds for prefix in ("native", "half") for name in names.split()}


#: Each with the kinds of its operands.
FUNCTIONS: Table = {
    **_taking(_FLOAT, names="exp exp2 exp10 expm1 log log2 log10 log1p logb ilogb sqrt rsqrt cbrt"),
    **_taking(_FLOAT, names="sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"),
    **_taking(_FLOAT, names="sinpi cospi tanpi asinpi acospi atanpi degrees radians erf erfc lgamma tgamma"),
    **_taking(_FLOAT, names="fabs sign floor ceil trunc round rint length normalize fast_length fast_normalize"),
    **_taking(_FLOAT, _FLOAT, names="pow powr atan2 atan2pi hypot fmod remainder copysign nextafter"),
    **_taking(_FLOAT, _FLOAT, names="fmin fmax minmag maxmag fdim step dot cross distance fast_distance"),
    **_taking(_FLOAT, _FLOAT, _FLOAT, names="fma mad mix smoothstep"),
    **_taking(_FLOAT, _INTEGER, names="ldexp"),
    **_approximate(_FLOAT, names="exp exp2 exp10 log log2 log10 sqrt rsqrt recip sin cos tan"),
    **_approximate(_FLOAT, _FLOAT, names="divide powr"),
    **_taking(_INTEGER, names="abs clz popcount any all"),
    **_taking(_INTEGER, _INTEGER, names="abs_diff add_sat sub_sat hadd rhadd mul_hi mul24 rotate shuffle"),
    **_taking(_INTEGER, _INTEGER, _INTEGER, names="mad_hi mad_sat mad24 select shuffle2"),
    **_taking(_ANY, _ANY, names="min max"),
    **_taking(_ANY, _ANY, _ANY, names="clamp bitselect"),
    # Conversions to the type of the result. The first makes NaN zero.
    **_taking(_FLOAT, names="convert_saturating convert_to_nearest convert_toward_zero"),
}

#: The functions that mean something else for a vector than for each of its lanes.
ACROSS_LANES = frozenset(
    _taking(names="any all select shuffle shuffle2 dot cross length distance normalize")
    | _taking(names="fast_length fast_distance fast_normalize")
)

#: Each takes a pointer first, and gives what that pointed at before.
ATOMICS: Table = {
    **_taking(_WORD, names="increment"),
    **_taking(_WORD, _WORD, names="min max and or xor"),
    **_taking(_WORD_OR_WIDE, _WORD_OR_WIDE, names="add exchange"),
    **_taking(_WORD_OR_WIDE, _WORD_OR_WIDE, _WORD_OR_WIDE, names="compare_exchange"),
}

#: By the names of their atoms. Each takes a lane's share of two operands and of the sums, and gives the new sums.
MATRIX_INSTRUCTIONS: Table = _taking(
    *(_FRAGMENT, _FRAGMENT, _FLOAT),
    names="""
        wmma.rdna3.float16 wmma.rdna3.bfloat16 wmma.rdna4.float16 wmma.rdna4.bfloat16
        mfma.16x16x16.float16 mfma.16x16x16.bfloat16 mfma.16x16x8.bfloat16 mfma.16x16x4.float32
        dpas.8x8x16.float16 dpas.8x8x16.bfloat16 dpas.8x16x16.float16 dpas.8x16x16.bfloat16
        vdpbf16ps
    """,
)


def check(table: Table, name: str, operands: Sequence[Symbol]) -> None:
    if name not in table:
        guesses = "".join(f"; did you mean {guess!r}?" for guess in difflib.get_close_matches(str(name), table, 1))
        raise KernelError(f"the kernel language has no function {name!r}{guesses}")
    if len(operands) != len(kinds := table[name]):
        raise KernelError(f"{name} takes {len(kinds)} operand{'s' * (len(kinds) > 1)}, not {len(operands)}")
    for kind, operand in zip(kinds, operands, strict=True):
        if operand.dtype not in kind.dtypes:
            raise KernelError(f"{name} needs {kind.name}, not {operand.dtype}; convert with .to()")

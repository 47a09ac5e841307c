"""What `anygpu doctor` found wrong with a chip under a driver. It holds for every later process.

Findings lie beside the user's other state, and not in the cache, whose loss must cost only time.
"""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import platformdirs

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.runtime import cache

#: The fast paths that can be turned off, besides each matrix instruction and those in `anygpu.families.safeguards`.
BFLOAT16_DOTS = "bfloat16 dot products"
BLOCK_MAPS = "maps of masks"
BYTE_PERMUTES = "permutes of bytes"
COMPENSATION = "float32 in pieces"
COMPUTED_OPERANDS = "operands computed as they are loaded"
FUSED_ATTENTION = "fused attention"
FUSED_DESCENT = "fused conjugate gradients"
FUSION = "fusion across operators"
HELD_FACTORISATIONS = "factorisations in registers"
LARGE_LOCAL_MEMORY = "large local memory"
LARGE_LOOPS = "schedules of large loops"
LOCAL_ATOMICS = "atomics in local memory"
MATRIX_ATTENTION = "attention on matrix units"
NARROW_BLOCKS = "narrow blocks of products"
OVERLAPPED_ATTENTION = "overlapped attention"
PAIR_FUNCTIONS = "functions inside attention"
SPECTRAL_CONVOLUTION = "convolution by FFT"
STEPS_IN_TURN = "several steps in a launch"
THIN_PRODUCTS = "schedules for thin products"
TUNED_SCHEDULES = "tuned schedules"

_log = logging.getLogger("anygpu")


class Findings(NamedTuple):
    turned_off: frozenset[str] = frozenset()
    #: The checks that fail whatever is turned off.
    failing: frozenset[str] = frozenset()


def directory() -> Path:
    return platformdirs.user_state_path("anygpu") / "doctor"


def path(identity: Identity) -> Path:
    return directory() / f"{hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()[:16]}.json"


def read(identity: Identity) -> Findings:
    try:
        content = json.loads(path(identity).read_bytes())
        return Findings(*(frozenset(map(str, list.copy(content[field]))) for field in Findings._fields))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Findings()
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        _log.warning("anygpu cannot read %s, so failed paths may be in use; run `anygpu doctor`", path(identity))
        return Findings()


def save(identity: Identity, findings: Findings) -> None:
    """Raises OSError."""
    if any(findings):
        content = identity._asdict() | {field: sorted(names) for field, names in findings._asdict().items()}
        cache.replace_file(path(identity), json.dumps(content, indent=2).encode() + b"\n")
    elif path(identity).exists():
        path(identity).unlink()


def without(capabilities: Capabilities, paths: frozenset[str]) -> Capabilities:
    instructions = capabilities.instructions - paths
    return replace(
        capabilities,
        instructions=instructions,
        matrix_speedup=capabilities.matrix_speedup if instructions else 1,
        compensates=capabilities.compensates and COMPENSATION not in paths,
        large_local_bytes=0 if LARGE_LOCAL_MEMORY in paths else capabilities.large_local_bytes,
        bfloat16_dots=capabilities.bfloat16_dots and BFLOAT16_DOTS not in paths,
        byte_permutes=capabilities.byte_permutes and BYTE_PERMUTES not in paths,
        turned_off=paths,
    )


def applied(capabilities: Capabilities) -> Capabilities:
    turned_off, failing = read(capabilities.identity)
    if failing:
        _log.warning(
            "anygpu: on %s, `anygpu doctor` found these to fail: %s. Turned off, with the CPU in place of missing "
            "kernels: %s. Update the driver, or choose another device with ANYGPU_DEVICES.",
            capabilities.identity.chip,
            *(ascii("; ".join(sorted(names))) for names in (failing, turned_off)),
        )
    return without(capabilities, turned_off) if turned_off else capabilities

"""The families of kernels that fail on a chip under a driver whatever is turned off, so that another API can serve."""

from __future__ import annotations

import functools
import hashlib
import json
import sys
from pathlib import Path

from anygpu.lang.capabilities import Identity
from anygpu.runtime import cache, findings

#: The folder of the cache that holds the outcomes of the proof at first use.
CACHE = "self-tests"
#: With a family's name, this is the path that is turned off when all of it fails. Without `loops`, nothing runs.
ALL_KERNELS_IN, LOOPS = "all kernels in ", "loops"


@functools.cache
def kernels_digest() -> str:
    """A verdict holds for the code that earned it."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("lang", "compiler", "families") for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _noted(identity: Identity, digest: str | None = None) -> list[str]:
    if not (entry := cache.read(CACHE, repr(identity))):
        return []
    earned_by, paths = json.loads(entry)
    return paths if earned_by == (digest or kernels_digest()) else []


def note(identity: Identity, turned_off: frozenset[str], digest: str) -> None:
    """Tells later processes what a proof of the kernels with this digest has cost."""
    if lost := {path for path in turned_off if path.startswith(ALL_KERNELS_IN)}:
        cache.write(CACHE, repr(identity), json.dumps([digest, sorted(lost.union(_noted(identity, digest)))]).encode())


def _families(identity: Identity) -> set[str]:
    """Those that have failed their proof or the doctor."""
    paths = findings.read(identity).turned_off.union(_noted(identity))
    return {path.removeprefix(ALL_KERNELS_IN) for path in paths if path.startswith(ALL_KERNELS_IN)}


def described(identity: Identity) -> str:
    """Empty if none has failed."""
    failed = ", ".join(sorted(_families(identity)))
    return failed and f"its kernels in {failed} have failed their test"


def count(identity: Identity) -> int:
    failed = _families(identity)
    return sys.maxsize if LOOPS in failed else len(failed)

"""A matrix instruction is used only once it has computed a known answer on this device, in a child process."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import cache
from anygpu.runtime.findings import COMPENSATION
from anygpu.tuning.examiner import Examiner, Fault, Prove, ProveAttention, Unable

_CACHE = "self-tests"
PATIENCE_SECONDS = 60

_log = logging.getLogger("anygpu")
_lock = threading.Lock()
_proven: dict[Capabilities, Capabilities] = {}


def proven(capabilities: Capabilities) -> Capabilities:
    """The capabilities, less the instructions that fail. Whoever picks a matrix instruction asks this first."""
    if not capabilities.needs_self_test:
        return capabilities
    with _lock:
        if capabilities not in _proven:
            working = _working_instructions(capabilities)
            _proven[capabilities] = replace(
                capabilities,
                instructions=working - {COMPENSATION},
                compensates=COMPENSATION in working,
                needs_self_test=False,
            )
        return _proven[capabilities]


@functools.cache
def attention_is_proven(capabilities: Capabilities, question: ProveAttention) -> bool:
    """Attention chains products and uses more instructions than one does, so each of its schedules has its own test."""
    if not capabilities.needs_self_test:
        return True
    try:
        fault = _faults(proven(capabilities), {"attention": question}).get("attention")
    except Unable as error:
        fault = f"could not be tested ({error})"
    if fault:
        _log.warning(
            "anygpu: on the matrix units of %s, %s attention %s. It stays correct but takes a slower path.",
            capabilities.identity.chip,
            question.dtype,
            fault,
        )
    return not fault


def _paths(capabilities: Capabilities) -> list[str]:
    """float32 in pieces needs more of the matrix units than a plain product does."""
    return sorted(capabilities.instructions) + [COMPENSATION] * capabilities.compensates


def _working_instructions(capabilities: Capabilities) -> frozenset[str]:
    chip = capabilities.identity.chip
    try:
        faults = _faults(capabilities, {path: Prove(path) for path in _paths(capabilities)})
    except Unable as error:
        _log.warning(
            "anygpu could not test the matrix units of %s, so this run is slower without them: %s", chip, error
        )
        return frozenset()
    if faults:
        _log.warning(
            "anygpu: on %s, %s. Matrix products stay correct but take a slower path. The test runs again after a "
            "driver update, or once %s is deleted.",
            chip,
            "; ".join(f"{instruction} {fault}" for instruction, fault in faults.items()),
            cache.directory() / _CACHE,
        )
    return frozenset(_paths(capabilities)).difference(faults)


def _kernels_digest() -> str:
    """A verdict holds for the code that earned it."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("lang", "kernels") for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _faults(capabilities: Capabilities, questions: Mapping[str, Prove | ProveAttention]) -> dict[str, str]:
    key = repr([_kernels_digest(), capabilities.identity, _paths(capabilities), questions])
    if stored := cache.read(_CACHE, key):
        return json.loads(stored)
    faults = {}
    with closing(Examiner(replace(capabilities, needs_self_test=False))) as examiner:
        for subject, question in questions.items():
            try:
                examiner.ask(question, PATIENCE_SECONDS)
            except Fault as fault:
                faults[subject] = str(fault)
    cache.write(_CACHE, key, json.dumps(faults).encode())
    return faults

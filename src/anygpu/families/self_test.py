"""Turns off the matrix instructions that fail their known answers. Each is asked once a driver, in a child process."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from typing import Any

from anygpu.families.trial import KnownAnswer
from anygpu.families.verdicts import CACHE, kernels_digest
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import cache, findings
from anygpu.runtime.examiner import Examiner, Fault, Unable

PATIENCE_SECONDS = 60

_log = logging.getLogger("anygpu")
_lock = threading.Lock()
_proven: dict[Hashable, Capabilities] = {}


def proven(proofs: Callable[..., Mapping[str, KnownAnswer]], capabilities: Capabilities, *case: Any) -> Capabilities:
    key = proofs, capabilities, case
    with _lock:
        if key not in _proven:
            answers = proofs(capabilities, *case)
            lost = {answers[name].paths[0] for name in _failing(answers, capabilities, case)}
            _proven[key] = findings.without(capabilities, capabilities.turned_off | lost) if lost else capabilities
        return _proven[key]


def _failing(answers: Mapping[str, KnownAnswer], capabilities: Capabilities, case: Any) -> list[str]:
    chip = capabilities.identity.chip
    try:
        faults = _faults(answers, capabilities, case)
    except Unable as error:
        _log.warning("anygpu could not test the fast paths of %s, so this run is slower without them: %s", chip, error)
        return list(answers)
    if faults:
        _log.warning(
            "anygpu: on %s, %s. Results stay correct but take a slower path. The test runs again after a driver "
            "update, or once %s is deleted.",
            chip,
            "; ".join(f"{name} {fault}" for name, fault in faults.items()),
            cache.directory() / CACHE,
        )
    return list(faults)


def _faults(answers: Mapping[str, KnownAnswer], capabilities: Capabilities, case: Any) -> dict[str, str]:
    key = repr([kernels_digest(), capabilities.identity, sorted(capabilities.instructions), list(answers), case])
    if stored := cache.read(CACHE, key):
        return json.loads(stored)
    faults = {}
    with closing(Examiner(capabilities)) as examiner:
        for name, answer in answers.items():
            try:
                examiner.ask(answer.check, PATIENCE_SECONDS)
            except Fault as fault:
                faults[name] = str(fault)
    cache.write(CACHE, key, json.dumps(faults).encode())
    return faults

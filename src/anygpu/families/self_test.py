"""Turns off the fast paths that fail their known answers, such as matrix instructions, before a schedule is chosen."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from anygpu.families import verdicts
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import findings
from anygpu.runtime.examiner import Unable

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
    """With those that could not be asked. What has passed by then is kept."""
    prover, chip, failed, untested = verdicts.Prover(capabilities), capabilities.identity.chip, {}, list(answers)
    try:
        for name, answer in answers.items():
            title = f"{name} {case}"
            verdict = prover.stored(title, capabilities)
            verdict = verdict or prover.judge_fast_path(title, answer, capabilities, PATIENCE_SECONDS)
            if verdict.fault:
                failed[name] = verdict
            untested.remove(name)
    except Unable as error:
        _log.warning("anygpu could not test the fast paths of %s, so this run is slower without them: %s", chip, error)
    # A driver that refuses more local memory than it reports has no fault.
    if faults := {name: verdict for name, verdict in failed.items() if name != findings.LARGE_LOCAL_MEMORY}:
        verdicts.warn(chip, faults)
    return [*failed, *untested]

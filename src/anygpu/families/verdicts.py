"""Asks a known answer of a device in a child process, finds what mends a failure, and remembers the outcome."""

from __future__ import annotations

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

from anygpu.families import safeguards
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import cache, compilers, failures, findings
from anygpu.runtime.allocator import Allocator
from anygpu.runtime.description import Description
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import CannotStart, Fault
from anygpu.runtime.failures import kernels_digest

#: For one known answer, whose kernels may all have to be compiled.
PATIENCE_SECONDS = 300
SLOWER = "take a slower path"

_log = logging.getLogger("anygpu")


class Verdict(NamedTuple):
    #: Continues a sentence about the known answer. It is empty if that passed at once.
    fault: str = ""
    #: What must be turned off because of it.
    remedy: frozenset[str] = frozenset()


def paths_of(answer: KnownAnswer, capabilities: Capabilities) -> tuple[str, ...]:
    """All that the answer may be asked without, from the least to the most costly to lose."""
    return *answer.paths, *safeguards.ladder(answer.family, on_gpu=capabilities.parallel_groups)


def last_resort(answer: KnownAnswer) -> str:
    return answer.last_resort or safeguards.everything(answer.family)


def cheapest_remedy(paths: Iterable[str], passes_without: Callable[[frozenset[str]], bool]) -> frozenset[str]:
    """The first path without which an answer passes; else as few of them together as will do; else nothing."""
    singles = [frozenset([path]) for path in paths]
    if single := next(filter(passes_without, singles), None):
        return single
    remedy = frozenset[str]().union(*singles)
    if len(remedy) < 2 or not passes_without(remedy):
        return frozenset()
    for single in reversed(singles):
        if len(remedy) > 2 and passes_without(remedy - single):
            remedy -= single
    return remedy


def answered(answer: KnownAnswer, capabilities: Capabilities, device: Device) -> float | None:
    """Asks the answer of a device that is there only to be examined."""
    if safeguards.needs_small_groups(answer.family, capabilities.turned_off):
        capabilities = replace(capabilities, group_size=min(capabilities.group_size, safeguards.SMALL_GROUP))
    # One child serves all profiles of a chip.
    usual = device.capabilities
    device.capabilities = device.programs.capabilities = replace(capabilities, needs_self_test=False)
    try:
        return answer.check(device)
    finally:
        device.capabilities = device.programs.capabilities = usual


class _Rehearsal:
    """Stands in for a device until a known answer first asks for kernels."""

    def __init__(self, device: Device) -> None:
        self.capabilities, self.tally, self.programs, self._real = device.capabilities, device.tally, self, device
        self.allocator = Allocator(lambda size: None, sys.maxsize, sys.maxsize)

    def write(self, *_: object) -> None:
        pass

    def kernels(self, calls: Sequence[KernelCall]) -> NoReturn:
        self._real.programs.are_at_hand(calls)
        raise KernelError("a rehearsal ends here")


def wish_for_kernels(answer: KnownAnswer, capabilities: Capabilities, device: Device) -> None:
    """So that the child which is asked finds them compiled. It meets any other error again."""
    with suppress(KernelError):
        answered(answer, capabilities, cast(Device, _Rehearsal(device)))


def warn(chip: str, failed: Mapping[str, Verdict], cost: str = SLOWER) -> None:
    _log.warning(
        "anygpu: on %s, %s. Results stay correct, but %s. Turned off: %s. The test runs again after a driver update, "
        "or once %s is deleted.",
        chip,
        "; ".join(f"the test of {name} {verdict.fault}" for name, verdict in failed.items()),
        cost,
        ", ".join(sorted({path for verdict in failed.values() for path in verdict.remedy})),
        cache.directory() / failures.CACHE,
    )


class Prover:
    """Gives the verdicts on one chip under one driver. The children that compile for it are asked."""

    def __init__(self, capabilities: Capabilities, description: Description | None = None) -> None:
        """With a `description`, this process stands in for a child that cannot open the device."""
        self._examiners, self._description = compilers.shared(capabilities).examiners, description
        self._stand_in: Device | None = None

    def _key(self, name: str, capabilities: Capabilities) -> str:
        off, instructions = sorted(capabilities.turned_off), sorted(capabilities.instructions)
        return repr([kernels_digest(), capabilities.identity, instructions, off, name])

    def stored(self, name: str, capabilities: Capabilities) -> Verdict | None:
        if not (entry := cache.read(failures.CACHE, self._key(name, capabilities))):
            return None
        fault, remedy = json.loads(entry)
        return Verdict(fault, frozenset(remedy))

    def _store(self, name: str, capabilities: Capabilities, verdict: Verdict) -> Verdict:
        entry = json.dumps([verdict.fault, sorted(verdict.remedy)])
        cache.write(failures.CACHE, self._key(name, capabilities), entry.encode())
        return verdict

    def judge(self, name: str, answer: KnownAnswer, capabilities: Capabilities) -> Verdict:
        """Finds the cheapest remedy. Raises Unable, and remembers nothing, if the child lacks memory or is stopped."""
        # A signal to the whole job, or a passing shortage, must not decide for good.
        fault = self._fault(answer, capabilities, frozenset()) and self._fault(answer, capabilities, frozenset())
        verdict = Verdict(fault)
        if fault:
            paths = (path for path in paths_of(answer, capabilities) if path not in capabilities.turned_off)
            remedy = cheapest_remedy(paths, lambda off: not self._fault(answer, capabilities, off))
            verdict = Verdict(fault, remedy or frozenset([last_resort(answer)]))
        return self._store(name, capabilities, verdict)

    def judge_fast_path(self, name: str, answer: KnownAnswer, capabilities: Capabilities, seconds: float) -> Verdict:
        """As `judge`, for an answer that is there to prove its first path. That goes at the first fault."""
        fault = self._fault(answer, capabilities, frozenset(), seconds)
        return self._store(name, capabilities, Verdict(fault, frozenset(answer.paths[:1] if fault else ())))

    def _fault(
        self, answer: KnownAnswer, capabilities: Capabilities, off: frozenset[str], seconds: float = PATIENCE_SECONDS
    ) -> str:
        question = functools.partial(answered, answer, findings.without(capabilities, capabilities.turned_off | off))
        try:
            self._ask(question, seconds)
        except Fault as fault:
            return str(fault)
        return ""

    def _ask(self, question: Callable[[Device], object], seconds: float) -> None:
        if self._stand_in is None:
            try:
                self._examiners.ask(question, seconds)
                return
            except CannotStart as error:
                if not (description := self._description):
                    raise
                _log.warning("anygpu proves %s in this process, which a crash would end: %s", description.name, error)
                self._stand_in = Device(description)
        try:
            question(self._stand_in)
        except KernelError as error:
            raise Fault(f"did not run ({error})") from None

"""Asks a known answer of a device in a child process, finds what mends a failure, and remembers the outcome."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

from anygpu.families import safeguards
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import cache, compilers, findings
from anygpu.runtime.allocator import Allocator
from anygpu.runtime.device import Device
from anygpu.runtime.examiner import CannotStart, Fault, Unable

CACHE = "self-tests"
#: For one known answer, whose kernels may all have to be compiled.
PATIENCE_SECONDS = 300

_log = logging.getLogger("anygpu")


class Verdict(NamedTuple):
    #: Continues a sentence about the known answer. It is empty if that passed at once.
    fault: str = ""
    #: What must be turned off because of it.
    remedy: frozenset[str] = frozenset()


@functools.cache
def kernels_digest() -> str:
    """A verdict holds for the code that earned it."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("lang", "compiler", "families") for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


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


class Prover:
    """Gives the verdicts on one device."""

    def __init__(self, device: Device) -> None:
        self._description, self._examiners = (
            device.description,
            compilers.shared(device.programs.driver.target, device.capabilities).examiners,
        )
        self._stand_in: Device | None = None

    def _key(self, name: str, capabilities: Capabilities) -> str:
        off, instructions = sorted(capabilities.turned_off), sorted(capabilities.instructions)
        return repr([kernels_digest(), capabilities.identity, instructions, off, name])

    def stored(self, name: str, capabilities: Capabilities) -> Verdict | None:
        if not (entry := cache.read(CACHE, self._key(name, capabilities))):
            return None
        fault, remedy = json.loads(entry)
        return Verdict(fault, frozenset(remedy))

    def judge(self, name: str, answer: KnownAnswer, capabilities: Capabilities) -> Verdict:
        """Raises RuntimeError, and remembers nothing, if the child lacks memory or is stopped from outside."""
        # A signal to the whole job, or a passing shortage, must not decide for good.
        fault = self._fault(answer, capabilities, frozenset()) and self._fault(answer, capabilities, frozenset())
        verdict = Verdict(fault)
        if fault:
            paths = (path for path in paths_of(answer, capabilities) if path not in capabilities.turned_off)
            remedy = cheapest_remedy(paths, lambda off: not self._fault(answer, capabilities, off))
            verdict = Verdict(fault, remedy or frozenset([last_resort(answer)]))
        cache.write(CACHE, self._key(name, capabilities), json.dumps([fault, sorted(verdict.remedy)]).encode())
        return verdict

    def _fault(self, answer: KnownAnswer, capabilities: Capabilities, off: frozenset[str]) -> str:
        question = functools.partial(answered, answer, findings.without(capabilities, capabilities.turned_off | off))
        try:
            self._ask(question)
        except Fault as fault:
            return str(fault)
        return ""

    def _ask(self, question: Callable[[Device], object]) -> None:
        if self._stand_in is None:
            try:
                self._examiners.ask(question, PATIENCE_SECONDS)
                return
            except CannotStart as error:
                _log.warning(
                    "anygpu proves %s in this process, which a crash would end: %s", self._description.name, error
                )
                self._stand_in = Device(self._description)
            except Unable as error:
                raise RuntimeError(f"anygpu could not prove {self._description.name} before its use: {error}") from None
        try:
            question(self._stand_in)
        except KernelError as error:
            raise Fault(f"did not run ({error})") from None

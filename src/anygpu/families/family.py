"""The record through which the proof at first use, the doctor and the tuner find a family."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anygpu.families import self_test
from anygpu.families.trial import KnownAnswer
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.kernel import KernelCall
from anygpu.tuning.search import Tunable

type Answers = Mapping[str, KnownAnswer]


class Family(NamedTuple):
    #: That of its folder.
    name: str
    #: What the doctor asks of a device with these capabilities, by the names of its checks.
    known_answers: Callable[[Capabilities], Answers]
    #: What must be right before a call's first launch, if that is less than all the known answers.
    first_use: Callable[[Capabilities, KernelCall], Answers] | None = None
    #: What must be right before a schedule is even chosen. It takes whatever `proven` is given.
    proofs: Callable[..., Answers] = lambda capabilities: {}
    tunable: Tunable | None = None

    def owning(self, answers: Answers) -> Answers:
        return {name: answer._replace(family=self.name) for name, answer in answers.items()}

    def needed(self, capabilities: Capabilities, call: KernelCall) -> Answers:
        return self.owning(self.first_use(capabilities, call) if self.first_use else self.known_answers(capabilities))

    def proven(self, capabilities: Capabilities, *case: Any) -> Capabilities:
        """The capabilities, less the fast paths that fail on this device. A family's kernels are chosen for these."""
        is_due = capabilities.needs_self_test and capabilities.instructions
        return self_test.proven(self.proofs, capabilities, *case) if is_due else capabilities

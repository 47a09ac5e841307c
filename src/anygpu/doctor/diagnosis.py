"""Runs the checks, and finds which fast paths must go for those that fail."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from anygpu.doctor.checks import ALSO_RUNS, ask, checks
from anygpu.families import safeguards
from anygpu.families.verdicts import cheapest_remedy, last_resort, paths_of
from anygpu.runtime import children, discovery, findings
from anygpu.runtime.examiner import Examiner, Fault, Unable
from anygpu.runtime.findings import Findings

CHILD = "anygpu.doctor.child"
#: For one check, whose kernels may all have to be compiled.
PATIENCE_SECONDS = 300


class Outcome(NamedTuple):
    status: Literal["ok", "repaired", "FAILED", "not checked"]
    detail: str = ""


@dataclass
class Diagnosis:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    turned_off: frozenset[str] = frozenset()

    def named(self, *statuses: str) -> list[str]:
        return [name for name, outcome in self.outcomes.items() if outcome.status in statuses]


class Doctor:
    """One child serves until a check fails in it, so no check meets a driver that an earlier one has harmed."""

    def __init__(self, index: int) -> None:
        self._capabilities = discovery.describe(index).capabilities
        self.checks = checks(self._capabilities)
        self._examiner: Examiner | None = None
        self._paths_off_in_child = frozenset[str]()

    def diagnose(self, names: Iterable[str], progress: Callable[[str, Outcome], object]) -> Diagnosis:
        diagnosis, due = Diagnosis(), deque(names)
        try:
            while due:
                name = due.popleft()
                outcome, remedy = self._examine(name, diagnosis.turned_off)
                # Those that passed on a path which is now off have yet to pass on the next one.
                due += [each for each in diagnosis.named("ok") if remedy.intersection(self._paths(each))]
                diagnosis.outcomes[name] = outcome
                diagnosis.turned_off |= remedy
                due = deque(dict.fromkeys(due))
                progress(name, outcome)
        finally:
            self._dismiss_child()
        return diagnosis

    def keep(self, diagnosis: Diagnosis) -> Findings:
        """Only a run of all checks turns a path back on. Raises OSError."""
        judged, identity = diagnosis.named("ok", "repaired", "FAILED"), self._capabilities.identity
        earlier = Findings() if len(judged) == len(self.checks) else findings.read(identity)
        failing = earlier.failing.difference(judged).union(diagnosis.named("FAILED"))
        findings.save(identity, found := Findings(earlier.turned_off | diagnosis.turned_off, failing))
        return found

    def _examine(self, name: str, turned_off: frozenset[str]) -> tuple[Outcome, frozenset[str]]:
        try:
            error = self._ask(name, turned_off)
        except Unable as reason:
            return Outcome("not checked", str(reason)), frozenset()
        except Fault as fault:
            if remedy := self._remedy(name, turned_off):
                return Outcome("repaired", f"{fault}; turned off: {', '.join(sorted(remedy))}"), remedy
            is_explained = any(safeguards.is_barred(family, turned_off) for family in ALSO_RUNS.get(name, ()))
            return Outcome("FAILED", str(fault)), frozenset([] if is_explained else [last_resort(self.checks[name])])
        return Outcome("ok", f"error {error:.0e}" if error else ""), frozenset()

    def _remedy(self, name: str, turned_off: frozenset[str]) -> frozenset[str]:
        def passes_without(remedy: frozenset[str]) -> bool:
            try:
                self._ask(name, turned_off | remedy)
            except (Fault, Unable):
                return False
            return True

        return cheapest_remedy((path for path in self._paths(name) if path not in turned_off), passes_without)

    def _paths(self, name: str) -> tuple[str, ...]:
        return paths_of(self.checks[name], self._capabilities)

    def _ask(self, name: str, turned_off: frozenset[str]) -> float | None:
        # A family that has failed still takes its other checks.
        turned_off -= {safeguards.everything(answer.family) for answer in self.checks.values()}
        if self._examiner is None or turned_off != self._paths_off_in_child:
            self._dismiss_child()
            command = children.command(CHILD)
            # No check may pass by running on the CPU.
            self._examiner = Examiner(findings.without(self._capabilities, turned_off), command, ANYGPU_STRICT="1")
            self._paths_off_in_child = turned_off
        return self._examiner.ask(partial(ask, name), PATIENCE_SECONDS)

    def _dismiss_child(self) -> None:
        if self._examiner:
            self._examiner.close()

"""Proof at first use: no kernel is launched until its family has passed a known answer on this chip and driver.

What a failure costs is turned off in the device's capabilities, for the rest of the process.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from anygpu.compiler.scheduling import Scheduled
from anygpu.families import safeguards, verdicts
from anygpu.families.loops import record as loops
from anygpu.families.matmul.record import MATMUL
from anygpu.families.records import FAMILIES
from anygpu.families.safeguards import SMALL_GROUP, family_of
from anygpu.families.trial import KnownAnswer
from anygpu.families.verdicts import Prover, Verdict
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.ir import KernelError
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import failures, findings, watchdog
from anygpu.runtime.device import Device
from anygpu.runtime.errors import Unsuitable
from anygpu.runtime.examiner import Unable
from anygpu.runtime.launch import BoundCalls

_FAMILIES = {family.name: family for family in FAMILIES}

_lock = threading.RLock()


class _Proofs(NamedTuple):
    prover: Prover
    #: The names of the answers whose verdicts are in force, and the answers that a Plan waits for.
    settled: set[str]
    due: dict[str, KnownAnswer]


_proofs: weakref.WeakKeyDictionary[Device, _Proofs] = weakref.WeakKeyDictionary()


class Barred(KernelError):
    """A kernel's family fails on this device, as the user has been told."""


def _enforce(device: Device, name: str, answer: KnownAnswer, verdict: Verdict) -> None:
    capabilities = device.capabilities
    device.capabilities = findings.without(capabilities, capabilities.turned_off | verdict.remedy)
    is_barred = verdicts.last_resort(answer) in verdict.remedy - {findings.FUSED_ATTENTION}
    cost = "some operators run on the CPU, which is slow" if is_barred else verdicts.SLOWER
    verdicts.warn(capabilities.identity.chip, {name: verdict}, cost)
    failures.note(capabilities.identity, verdict.remedy, verdicts.kernels_digest())


def _conditions(device: Device, answer: KnownAnswer) -> Capabilities:
    """An answer with fast paths other than atomics multiplies matrices, whose instructions have a test of their own."""
    multiplies = set(answer.paths) - {findings.LOCAL_ATOMICS}
    return MATMUL.proven(device.capabilities) if multiplies else device.capabilities


def _judged(prover: Prover, device: Device, name: str, answer: KnownAnswer) -> Verdict:
    try:
        return prover.judge(name, answer, _conditions(device, answer))
    except Unable as error:
        raise RuntimeError(f"anygpu could not prove {device.description.name} before its use: {error}") from None


def settle(device: Device, answers: Mapping[str, KnownAnswer], *, waits: bool = True) -> bool:
    """Puts the verdicts on these answers in force, and says whether it has them all.

    Unless it `waits`, it asks no child, but keeps the questions for the next call that does. The answers' kernels are
    compiled along with those that are wished for, many of which are the same.
    """
    if not device.capabilities.needs_self_test:
        return True
    if not (proofs := _proofs.get(device)):
        proofs = _proofs.setdefault(device, _Proofs(Prover(device.capabilities, device.description), set(), {}))
    if proofs.settled and proofs.settled.issuperset(answers):
        return True
    with _lock:
        wanted = {**loops.ESSENTIAL, **(proofs.due if waits else {}), **answers}
        unsettled = {name: answer for name, answer in wanted.items() if name not in proofs.settled}
        for name, answer in unsettled.copy().items():
            if not safeguards.is_barred(answer.family, device.capabilities.turned_off):
                if not (verdict := proofs.prover.stored(name, _conditions(device, answer))):
                    if not waits:
                        proofs.due.update(answers)
                        return False
                    while unsettled:
                        later = unsettled.popitem()[1]
                        verdicts.wish_for_kernels(later, _conditions(device, later), device)
                    device.programs.compile_wished()
                    verdict = _judged(proofs.prover, device, name, answer)
                if verdict.fault:
                    _enforce(device, name, answer, verdict)
            proofs.settled.add(name)
    return True


def can_compute(device: Device) -> bool:
    """Proves now what every kernel needs, which otherwise waits for the first."""
    settle(device, {})
    return not safeguards.is_barred(safeguards.LOOPS, device.capabilities.turned_off)


def may_bar_copies(device: Device) -> bool:
    turned_off = device.capabilities.turned_off
    return safeguards.is_barred(safeguards.LOOPS, turned_off) or not turned_off.isdisjoint(
        (loops.DOUBLES, loops.HALVES)
    )


def _check(calls: Sequence[KernelCall], planned_for: Capabilities, turned_off: frozenset[str]) -> None:
    for call in calls if turned_off else ():
        family = family_of(call)
        if safeguards.is_barred(family, turned_off):
            raise Barred(f"the kernels in {family} fail their test on {planned_for.identity.chip}")
        if safeguards.needs_small_groups(family, turned_off) and call.group_size > SMALL_GROUP:
            raise Unsuitable(f"{call.name} fails its test in large workgroups", SMALL_GROUP)
    if not turned_off <= planned_for.turned_off:
        raise Unsuitable("a path was turned off while its kernels were planned", planned_for.group_size)


def _is_proven(planned_for: Capabilities, device: Device, scheduled: Sequence[Scheduled], *, waits: bool) -> bool:
    calls, capabilities = [call for call, _ in scheduled], device.capabilities
    _check(calls, planned_for, capabilities.turned_off)
    if not (calls and capabilities.needs_self_test):
        return True
    needed = (_FAMILIES.get(family_of(call), loops.GENERATED_LOOPS).needed(capabilities, call) for call in calls)
    answers = {name: answer for each in needed for name, answer in each.items()}
    if not settle(device, answers, waits=False):
        _are_built(device, scheduled)
        if not (waits and settle(device, answers)):
            return False
    _check(calls, planned_for, device.capabilities.turned_off)
    return True


def _are_built(device: Device, scheduled: Sequence[Scheduled]) -> bool:
    """Otherwise they are wished for."""
    safe = safeguards.applied(scheduled, device.capabilities.turned_off)
    parts = (watchdog.in_parts(call, work, device.capabilities) for call, work in safe)
    return device.programs.are_at_hand([call for each in parts for call, _ in each])


def is_at_hand(planned_for: Capabilities, device: Device, scheduled: Sequence[Scheduled]) -> bool:
    """Whether `bind` would wait for no child process. It raises what is known already of what `bind` would."""
    return _is_proven(planned_for, device, scheduled, waits=False) and _are_built(device, scheduled)


def bind(
    planned_for: Capabilities, device: Device, scheduled: Sequence[Scheduled], signature: Sequence[Hashable]
) -> BoundCalls:
    """The calls, proven and in code as safe as they need. Raises Barred, or Unsuitable if another plan may serve."""
    calls, capabilities = [call for call, _ in scheduled], device.capabilities
    _is_proven(planned_for, device, scheduled, waits=True)
    bound = safeguards.bind(device, scheduled, signature)
    used = {function for parts in bound.parts for launch in parts for function in launch.kernel.functions}
    if further := loops.answers_for(calls, used):
        settle(device, further)
        for name in device.capabilities.turned_off.intersection(further):
            raise Barred(f"{name} fails its test on {capabilities.identity.chip}")
        _check(calls, planned_for, device.capabilities.turned_off)
    return bound

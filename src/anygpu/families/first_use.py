"""Proof at first use: no kernel is launched until its family has passed a known answer on this chip and driver.

What a failure costs is turned off in the device's capabilities, for the rest of the process.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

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
from anygpu.runtime import cache, findings
from anygpu.runtime.device import Device
from anygpu.runtime.errors import Unsuitable
from anygpu.runtime.launch import BoundCalls

_FAMILIES = {family.name: family for family in FAMILIES}

_log = logging.getLogger("anygpu")
_lock = threading.RLock()
#: For each device, its prover, and the names of the answers whose verdicts are in force.
_settled: weakref.WeakKeyDictionary[Device, tuple[Prover, set[str]]] = weakref.WeakKeyDictionary()


class Barred(KernelError):
    """A kernel's family fails on this device, as the user has been told."""


def _enforce(device: Device, name: str, answer: KnownAnswer, verdict: Verdict) -> None:
    capabilities = device.capabilities
    device.capabilities = findings.without(capabilities, capabilities.turned_off | verdict.remedy)
    is_barred = verdicts.last_resort(answer) in verdict.remedy - {findings.FUSED_ATTENTION}
    _log.warning(
        "anygpu: on %s, the test of %s %s. Results stay correct, but %s. Turned off: %s. The test runs again after a "
        "driver update, or once %s is deleted.",
        capabilities.identity.chip,
        name,
        verdict.fault,
        "some operators run on the CPU, which is slow" if is_barred else "take a slower path",
        ", ".join(sorted(verdict.remedy)),
        cache.directory() / verdicts.CACHE,
    )


def settle(device: Device, answers: Mapping[str, KnownAnswer], meanwhile: Sequence[KernelCall] = ()) -> None:
    """Puts the verdicts on these answers in force. While a child is asked, the calls are compiled `meanwhile`."""
    if not device.capabilities.needs_self_test:
        return
    prover, names = _settled.get(device) or _settled.setdefault(device, (Prover(device), set()))
    if names and names.issuperset(answers):
        return
    with _lock, ThreadPoolExecutor(1) as pool:
        for name, answer in {**loops.ESSENTIAL, **answers}.items():
            if name not in names and not safeguards.is_barred(answer.family, device.capabilities.turned_off):
                # An answer with fast paths multiplies matrices, whose instructions have a test of their own.
                capabilities = MATMUL.proven(device.capabilities) if answer.paths else device.capabilities
                if not (verdict := prover.stored(name, capabilities)):
                    # An error in there recurs when the calls are bound.
                    pool.submit(device.programs.kernels, meanwhile)
                    verdict = prover.judge(name, answer, capabilities)
                if verdict.fault:
                    _enforce(device, name, answer, verdict)
            names.add(name)


def may_bar_copies(device: Device) -> bool:
    turned_off = device.capabilities.turned_off
    return safeguards.is_barred(safeguards.LOOPS, turned_off) or loops.DOUBLES in turned_off


def _check(calls: Sequence[KernelCall], planned_for: Capabilities, turned_off: frozenset[str]) -> None:
    for call in calls if turned_off else ():
        family = family_of(call)
        if safeguards.is_barred(family, turned_off):
            raise Barred(f"the kernels in {family} fail their test on {planned_for.identity.chip}")
        if safeguards.needs_small_groups(family, turned_off) and call.group_size > SMALL_GROUP:
            raise Unsuitable(f"{call.name} fails its test in large workgroups", SMALL_GROUP)
    if not turned_off <= planned_for.turned_off:
        raise Unsuitable("a path was turned off while its kernels were planned", planned_for.group_size)


def bind(
    planned_for: Capabilities, device: Device, scheduled: Sequence[Scheduled], signature: Sequence[Hashable]
) -> BoundCalls:
    """The calls, proven and in code as safe as they need. Raises Barred, or Unsuitable if another plan may serve."""
    calls, capabilities = [call for call, _ in scheduled], device.capabilities
    if calls and capabilities.needs_self_test:
        needed = (_FAMILIES.get(family_of(call), loops.GENERATED_LOOPS).needed(capabilities, call) for call in calls)
        settle(device, {name: answer for each in needed for name, answer in each.items()}, calls)
    _check(calls, planned_for, device.capabilities.turned_off)
    bound = safeguards.bind(device, scheduled, signature)
    used = {function for parts in bound.parts for launch in parts for function in launch.kernel.functions}
    if further := loops.answers_for(calls, used):
        settle(device, further)
        for name in device.capabilities.turned_off.intersection(further):
            raise Barred(f"{name} fails its test on {capabilities.identity.chip}")
        _check(calls, planned_for, device.capabilities.turned_off)
    return bound

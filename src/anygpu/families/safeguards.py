"""The safer code that a family can be given on a faulty driver, as paths that `Capabilities.turned_off` names."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from anygpu.compiler.scheduling import Scheduled
from anygpu.families.items import each_item
from anygpu.lang.ir import Safeguard
from anygpu.lang.kernel import KernelCall
from anygpu.runtime import failures
from anygpu.runtime.device import Device
from anygpu.runtime.launch import BoundCalls

#: The family of every kernel that belongs to no other. What is turned off for it is off for all.
LOOPS = failures.LOOPS
#: Every schedule can keep to a workgroup of this size.
SMALL_GROUP = 64
CUDA_C = "cuda_c"
_IN_CODE = {"vector arithmetic": Safeguard.NO_VECTORS, "optimisation": Safeguard.NO_OPTIMISATION}


def family_of(call: KernelCall) -> str:
    """The folder that holds the call's kernel."""
    module = (call.arguments[0] if call.function is each_item else call.function).__module__ or ""
    match module.split("."):
        case ["anygpu", "families", folder, _, *_] | ["anygpu", "cuda_c" as folder, *_]:
            return folder
    return LOOPS


def large_groups(family: str) -> str:
    return f"large workgroups in {family}"


def everything(family: str) -> str:
    return failures.ALL_KERNELS_IN + family


def ladder(family: str, *, on_gpu: bool) -> tuple[str, ...]:
    """What the family can do without, in the order to try. It may use generated loops too."""
    in_code = [f"{path} in {each}" for path in _IN_CODE for each in dict.fromkeys((family, LOOPS))]
    return *in_code, *[large_groups(family)] * on_gpu


def is_barred(family: str, turned_off: Collection[str]) -> bool:
    return everything(family) in turned_off or everything(LOOPS) in turned_off


def needs_small_groups(family: str, turned_off: Collection[str]) -> bool:
    return large_groups(family) in turned_off or large_groups(LOOPS) in turned_off


def _safeguarded(call: KernelCall, turned_off: Collection[str]) -> KernelCall:
    safeguards = call.safeguards
    for family in (family_of(call), LOOPS) if turned_off else ():
        for path, safeguard in _IN_CODE.items():
            if f"{path} in {family}" in turned_off:
                safeguards |= safeguard
    return call if safeguards is call.safeguards else replace(call, safeguards=safeguards)


def applied(scheduled: Sequence[Scheduled], turned_off: Collection[str]) -> Sequence[Scheduled]:
    return [Scheduled(_safeguarded(call, turned_off), work) for call, work in scheduled] if turned_off else scheduled


def bind(device: Device, scheduled: Sequence[Scheduled], signature: Sequence[Hashable]) -> BoundCalls:
    """Binds the calls in the code that is not turned off."""
    return BoundCalls(device, applied(scheduled, device.capabilities.turned_off), signature)

"""Which API serves a GPU that two of them reach.

This is decided on sightings, so that a driver which is not needed is never loaded.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections import Counter
from collections.abc import Sequence

from anygpu.runtime import failures, installations
from anygpu.runtime.description import AMD, INTEL, NVIDIA, Sighting

#: The variables with which users keep a maker's GPUs from a job. Its OpenCL driver obeys them, and Vulkan's does not.
_HIDING_VARIABLES = {
    NVIDIA: ("CUDA_VISIBLE_DEVICES",),
    AMD: ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
    INTEL: ("ZE_AFFINITY_MASK",),
}


def _is_restricted(vendor_id: int) -> bool:
    return any(variable in os.environ for variable in _HIDING_VARIABLES.get(vendor_id, ()))


def _demerit(seen: Sighting) -> tuple[int, int]:
    """The API that fails less is better. Then comes the one that reaches the most of the chip.

    On Apple's chips only Metal reaches the matrix units. Other makers' OpenCL drivers reach them with known layouts,
    and generic ones such as Mesa's do not at all.
    """
    order = "metal", "opencl", "vulkan", "generic"
    is_generic = seen.is_generic and seen.identity.api == "opencl"
    return failures.count(seen.identity), order.index("generic" if is_generic else seen.identity.api)


def is_sufficient(in_opencl: Sequence[Sighting]) -> bool:
    """Whether no other API could add a GPU or serve one better. Only Linux tells without a driver."""
    gpus = [each for each in in_opencl if each.kind != "CPU"]
    if sys.platform != "linux" or not in_opencl or any(failures.count(each.identity) for each in gpus):
        return False
    served = Counter(each.vendor_id for each in gpus if not each.is_generic)
    return all(map(_is_restricted, installations.gpu_makers() - served))


def _twins(seen: Sequence[Sighting], in_opencl: list[int], others: list[int]) -> dict[int, int]:
    """For those of `others` that are in OpenCL too, their positions there.

    Two makers' drivers need not give a chip the same UUID or name, so what is left is paired by its size.
    """
    likely = []
    for first, other in itertools.product(in_opencl, others):
        one, two = seen[first], seen[other]
        is_same = bool(one.uuid) and one.uuid == two.uuid
        is_alike = one.identity.chip == two.identity.chip or (one.vendor_id, one.kind) == (two.vendor_id, two.kind)
        if is_same or (is_alike and not _is_restricted(two.vendor_id)):
            likely.append((one.is_generic, not is_same, abs(one.memory_bytes - two.memory_bytes) >> 28, first, other))
    twins: dict[int, int] = {}
    for *_, first, other in sorted(likely):
        if other not in twins and first not in twins.values():
            twins[other] = first
    return twins


def serving(seen: Sequence[Sighting]) -> dict[int, int | None]:
    """The positions of the sightings that serve, each with that of the same GPU under the other API, if there is one.

    A CPU's driver for Vulkan is far slower than one for OpenCL, so it serves only if nothing else does.
    """
    in_opencl = [at for at, each in enumerate(seen) if each.identity.api == "opencl"]
    others = [at for at, each in enumerate(seen) if at not in in_opencl and each.kind != "CPU"]
    chosen: dict[int, int | None] = dict.fromkeys(in_opencl)
    twins = _twins(seen, [at for at in in_opencl if seen[at].kind != "CPU"], others)
    for other in others:
        if other in twins:
            del chosen[twins[other]]
            better, worse = sorted((twins[other], other), key=lambda at: _demerit(seen[at]))
            chosen[better] = worse
        elif not _is_restricted(seen[other].vendor_id):
            chosen[other] = None
    return chosen or dict.fromkeys([at for at, each in enumerate(seen) if each.kind == "CPU"][:1])

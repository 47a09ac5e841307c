"""The checks that suit a device, and how each is judged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from anygpu.backend.library import NAME
from anygpu.backend.private.dispatcher import tree_leaves
from anygpu.doctor import cases
from anygpu.families import verdicts
from anygpu.families.matmul.record import fast_paths
from anygpu.families.records import FAMILIES
from anygpu.families.safeguards import CUDA_C, LOOPS
from anygpu.families.trial import KnownAnswer, compare
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import float32
from anygpu.runtime.device import Device
from anygpu.runtime.errors import DeviceIndexError
from anygpu.runtime.examiner import Fault
from anygpu.runtime.findings import FUSION, SPECTRAL_CONVOLUTION


def _against_cpu(case: Callable[[cases.Given], Any], device: Device) -> float:
    """The CPU gets the same inputs, and computes in float64."""

    def outcome(given: cases.Given) -> list[np.ndarray]:
        torch.manual_seed(0)
        return [each.detach().cpu().numpy() for each in tree_leaves(case(given))]

    exact = outcome(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)
    return compare(outcome(lambda tensor: tensor.to(NAME)), exact, source="the CPU")


def _copies(device: Device) -> None:
    for count in (5, 3_000_017):
        numbers = torch.randint(256, (count,), dtype=torch.uint8)
        if not torch.equal(numbers.to(NAME).clone().cpu(), numbers):
            raise Fault("changed the bytes that it copied")


def _bad_indices(device: Device) -> None:
    try:
        torch.ones(3).to(NAME)[torch.tensor([3]).to(NAME)].cpu()
    except DeviceIndexError:
        return
    raise Fault("did not report an index out of range")


def _random_numbers(device: Device) -> None:
    """The CPU draws other numbers, so these are held to their distributions, and to their seed."""
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append([draw(100_003, device=NAME).cpu() for draw in (torch.rand, torch.randn)])
    if not all(map(torch.equal, *draws)):
        raise Fault("drew other numbers from the same seed")
    for uniform in (draws[0][0], torch.special.ndtr(draws[0][1])):
        distance = (uniform.sort().values - torch.linspace(0, 1, len(uniform))).abs().max()
        correlation = torch.corrcoef(torch.stack([uniform[1:], uniform[:-1]]))[0, 1].abs()
        if not (distance < 0.01 and correlation < 0.02):
            raise Fault("drew numbers from another distribution")


def checks(capabilities: Capabilities) -> dict[str, KnownAnswer]:
    """Each computes on `anygpu:0`, which must be the device that it is given."""

    def case(function: Callable[..., Any], *paths: str, family: str = LOOPS, **sizes: int) -> KnownAnswer:
        return KnownAnswer(partial(_against_cpu, partial(function, **sizes)), paths, family)

    of_products, samples = fast_paths(capabilities, float32), 128 if capabilities.is_real_gpu else 4
    return {
        "copies": KnownAnswer(_copies),
        **{
            name: each
            for family in FAMILIES
            for name, each in family.owning(family.known_answers(capabilities)).items()
        },
        "element-wise": case(cases.elementwise),
        "conversions": case(cases.conversions),
        "integers": case(cases.integers),
        "special functions": case(cases.special_functions),
        "reductions": case(cases.reductions),
        "normalisations": case(cases.normalisations),
        "indexing": case(cases.indexing),
        "bad indices": KnownAnswer(_bad_indices),
        "pooling and resampling": case(cases.pooling),
        "losses": case(cases.losses),
        "random numbers": KnownAnswer(_random_numbers),
        "thin products": case(cases.thin_products, *of_products),
        "long convolutions": case(cases.long_convolution, SPECTRAL_CONVOLUTION, family="matmul", samples=samples),
        "eigenvalues": case(cases.spectra, *of_products, family="dense"),
        "compiled training": case(cases.compiled_training, *of_products, FUSION),
        "CUDA kernels": case(cases.cuda_kernels, family=CUDA_C),
    }


#: The other families that a check runs. Where one of those has failed, the check is not held against its own.
ALSO_RUNS = {
    "indexing": ("scatter", "sort", "scan"),
    "pooling and resampling": ("sampling", "scatter", "sort"),
    "losses": ("ctc", "scatter", "sort"),
    "scatters": ("sort",),
    "radix sort": ("scan",),
    "long convolutions": ("fourier",),
    **dict.fromkeys(("thin products", "factorisations", "eigenvalues", "compiled training"), ("matmul",)),
}


def ask(name: str, device: Device) -> float | None:
    """The check of a fast path goes when the path does."""
    answer = checks(device.capabilities).get(name)
    return verdicts.answered(answer, device.capabilities, device) if answer else None

"""Random state. A CPU generator for each device draws the seed of each random operator's counter-based numbers."""

from __future__ import annotations

from typing import Any

import torch

from anygpu.backend.library import NAME

_defaults: dict[int, torch.Generator] = {}
_seed_of_all = torch.initial_seed()
_CpuGenerator = torch.Generator


def default(index: int) -> torch.Generator:
    if index not in _defaults:
        _defaults.setdefault(index, _CpuGenerator().manual_seed(_seed_of_all))
    return _defaults[index]


def of_call(args: Any, kwargs: dict[str, Any], index: int) -> torch.Generator:
    """The generator among an operator's arguments, or else the device's own."""
    return next((each for each in (*args, *kwargs.values()) if type(each) is _CpuGenerator), None) or default(index)


def seed_all(seed: int) -> None:
    global _seed_of_all
    _seed_of_all = seed
    for generator in list(_defaults.values()):
        generator.manual_seed(seed)


def next_seed(generator: torch.Generator) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class _GeneratorType(type(_CpuGenerator)):  # type: ignore[misc]
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        device = "cpu" if torch.device(device).type == NAME else device
        return _CpuGenerator(device) if cls is Generator else super().__call__(device)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _CpuGenerator) if cls is Generator else super().__subclasscheck__(subclass)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _CpuGenerator) if cls is Generator else super().__instancecheck__(instance)


class Generator(_CpuGenerator, metaclass=_GeneratorType):
    """Stands in for `torch.Generator`, which has no hook for our device: asked for one, it gives a CPU generator."""

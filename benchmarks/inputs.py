"""Seeded inputs that are the same in every process, and cheap at any size."""

from __future__ import annotations

import functools
import math

import torch

# A prime, so that the repetition lines up with no tensor's rows.
_PERIOD = 1_000_003


@functools.cache
def _pool(seed: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(seed), device="cpu").to(dtype)


def normal(
    *shape: int, seed: int = 0, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Normal numbers. Repeating a million of them is many times faster than drawing more."""
    count = math.prod(shape)
    return _pool(seed, dtype)[:count].to(device).repeat(math.ceil(count / _PERIOD))[:count].view(shape)


def integers(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(0), device="cpu")

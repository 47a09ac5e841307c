"""Lays channels out for the kernels of detectors."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from anygpu.families.vision.channels import padded_count


def padded(x: Tensor) -> Tensor:
    """With zeros after the last dimension, up to whole vectors."""
    missing = padded_count(x.size(-1)) - x.size(-1)
    return functional.pad(x, (0, missing)) if missing else x

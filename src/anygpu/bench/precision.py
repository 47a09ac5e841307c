"""The precision that is asked for, and the one that a device is measured to deliver."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch.nn import functional

#: What can be asked for, with the type of a product's operands.
DTYPES = {"float32": torch.float32, "tf32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
#: What can be delivered, finest first, with the bits of its significand.
BITS = {"float32": 24, "16-bit significand": 16, "tf32": 11, "float16": 11, "bfloat16": 8, "below bfloat16": 4}
# Large enough that libraries take the paths that they take in real models.
_PROBES: dict[str, tuple[Callable[..., torch.Tensor], tuple[int, ...], tuple[int, ...]]] = {
    "matmul": (torch.matmul, (512, 512), (512, 512)),
    "convolution": (partial(functional.conv2d, padding=1), (8, 64, 28, 28), (64, 64, 3, 3)),
}
_BEYOND_FLOAT16 = 2.0**20


def allow(precision: str) -> None:
    """Set PyTorch's switches so that float32 means float32, unless TF32 is asked for."""
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = precision == "tf32"


def autocast(device: torch.device, precision: str) -> Callable[[], contextlib.AbstractContextManager]:
    dtype = DTYPES[precision]
    return contextlib.nullcontext if dtype is torch.float32 else partial(torch.autocast, device.type, dtype)


def probe(operation: str, device: torch.device, precision: str) -> tuple[str, float]:
    """What an operation delivers under the present switches, and its relative error against float64."""
    function, *shapes = _PROBES[operation]
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(shape, generator=generator) for shape in shapes)
    exact = function(left.double(), right.double())

    def error(scale: float) -> float:
        with autocast(device, precision)():
            result = function((left * scale).to(device), right.to(device))
        return float(((result.cpu().double() / scale - exact).norm() / exact.norm()).nan_to_num(1.0, 1.0))

    # Rounding both operands to b bits leaves an error of about 0.6 * 2**-b; float32's long sums leave up to 1e-6.
    plain = error(1.0)
    if plain < 2e-6:
        return "float32", plain
    if plain < 1e-4:
        return "16-bit significand", plain
    # TF32 and float16 have the same significand, and differ in range.
    if plain < 1.2e-3:
        return "tf32" if error(_BEYOND_FLOAT16) < 1.2e-3 else "float16", plain
    return "bfloat16" if plain < 1e-2 else "below bfloat16", plain


def coarsest(delivered: Iterable[str]) -> str:
    return max(delivered, key=list(BITS).index)

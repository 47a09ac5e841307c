"""`torch.fft` and `stft` of half precision, which PyTorch's composites allow on CUDA alone. They work in float32.

As on CUDA, float16 gives float16 or complex32, and bfloat16 gives float32 or complex64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anygpu.backend.library import KEY, aten, kernel
from anygpu.backend.private import dispatcher
from anygpu.backend.private.dispatcher import tree_map_only

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_NAMES = [f"fft_{kind}fft{dims}" for kind in ("", "i", "r", "ir", "h", "ih") for dims in ("", "2", "n")]


def _transform(parts: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if x.dtype not in _WIDER:
        return parts(x, *args, **kwargs)
    result = parts(*tree_map_only(Tensor, lambda each: each.to(_WIDER.get(each.dtype)), (x, *args)), **kwargs)
    if x.dtype == torch.bfloat16:
        return result
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


for _op in (*(getattr(aten, name).default for name in (*_NAMES, "stft", "istft")), aten.stft.center):
    kernel(_op, keys=(KEY, "Autograd" + KEY))(functools.partial(_transform, dispatcher.parts(_op)))

"""The two kinds of trouble that a benchmark tells apart from a fault."""

from __future__ import annotations

import re

import torch

# Only CUDA, XPU and anygpu raise PyTorch's class. These are the words of the CPU's allocator, MPS and XLA.
_EXHAUSTED = re.compile("can't allocate memory|not enough memory|out of memory|RESOURCE_EXHAUSTED")


class BadInput(Exception):
    """The user can mend it, and the message says how."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_EXHAUSTED.search(str(error)))
    )

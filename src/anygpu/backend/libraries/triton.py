"""Refuses Triton's kernels on the device's tensors, where Triton would blame a driver or take them for CUDA's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anygpu.backend.library import is_ours
from anygpu.backend.patches.registry import IMPORT, wrap
from anygpu.backend.private.dispatcher import tree_leaves

_JIT, _AUTOTUNER = "triton.runtime.jit", "triton.runtime.autotuner"


@wrap(f"{_AUTOTUNER}.Autotuner", "run", IMPORT, after=_AUTOTUNER, optional=True)
@wrap(f"{_JIT}.JITFunction", "run", IMPORT, after=_JIT, optional=True)
def _run(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Raises an error that names Triton as missing, if an argument is on the device."""
    # Triton's descriptors and reinterpreted tensors hold theirs as `base`.
    if any(is_ours(each) or is_ours(getattr(each, "base", None)) for each in tree_leaves((args, kwargs))):
        name = getattr(kernel, "base_fn", kernel).__name__
        raise NotImplementedError(
            f"anygpu cannot run the Triton kernel {name!r}; choose the library's plain PyTorch path, which "
            "torch.compile fuses, or port the kernel with anygpu.kernel or anygpu.cuda_kernel"
        )
    return run(kernel, *args, **kwargs)

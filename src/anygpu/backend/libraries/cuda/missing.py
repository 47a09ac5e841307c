"""What CUDA has and anygpu lacks. Each says so by name, where PyTorch would blame the installation or use real CUDA."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from anygpu.backend.patches.registry import ALIAS, replace, wrap

_GRAPHS = "CUDA graphs", "torch.compile(model) fuses and replays a model's kernels instead"
_EXTENSIONS = "compiled CUDA extensions", "anygpu.cuda_kernel runs a kernel's source on any device"
_SENSORS = "access to a chip's sensors", "use torch.profiler, torch.cuda.memory_reserved() or your vendor's monitor"
_BUILDER = "torch.utils.cpp_extension"


class MissingCudaFeature(NotImplementedError):
    """The program needs a part of CUDA that anygpu does not have."""


def _refuse(used: str, feature: str, remedy: str) -> NoReturn:
    raise MissingCudaFeature(f"{used}: anygpu stands in for CUDA here, and has no {feature}; {remedy}")


@replace("torch.cuda.graphs", "graph_pool_handle make_graphed_callables", ALIAS)
@replace("torch.cuda", "graph_pool_handle make_graphed_callables", ALIAS)
@replace("torch.cuda.graph", "__new__", ALIAS)
@replace("torch.cuda.CUDAGraph", "__new__", ALIAS)
def _without_graphs(_: object, path: str) -> Callable[..., NoReturn]:
    """Raises an error that names CUDA graphs as missing."""
    return lambda *args, **kwargs: _refuse(path.removesuffix(".__new__"), *_GRAPHS)


@replace("torch.cuda", "clock_rate device_memory_used memory_usage power_draw temperature utilization", ALIAS)
def _without_sensors(_: object, path: str) -> Callable[..., NoReturn]:
    """Raises an error that names the chip's sensors as missing. The original would ask NVIDIA's driver."""
    return lambda *args, **kwargs: _refuse(path, *_SENSORS)


# PyTorch's C++ looks this function up by name before it first touches CUDA.
@wrap("torch.cuda.random", "_lazy_init", ALIAS)
@wrap("torch.cuda.memory", "_lazy_init", ALIAS)
@wrap("torch.cuda", "_lazy_init", ALIAS)
def _refuse_the_rest(_: object) -> NoReturn:
    """Raises an error that names the caller. Whatever was not replaced asks for CUDA's initialisation first."""
    used = "this call"
    # Past this function and its stand-in.
    for frame, _line in traceback.walk_stack(sys._getframe(2)):
        if not frame.f_globals.get("__name__", "").startswith("torch.cuda"):
            break
        used = f"torch.cuda.{frame.f_code.co_qualname}"
    _refuse(used, "counterpart of it", 'if it takes a device, pass "anygpu"')


@replace("torch._C", "__getattr__", ALIAS, optional=True, new=True)
def _with_cudas_bindings(*_: object) -> Callable[[str], Any]:
    """Gives other libraries the `_cuda_` functions that a build without CUDA lacks, as ones that raise an error.
    Some take them at their import, as bitsandbytes does, if CUDA seems to be available.
    """

    def missing(name: str) -> Callable[..., NoReturn]:
        # PyTorch itself looks for them to learn which build it is.
        if not name.startswith("_cuda_") or sys._getframe(1).f_globals.get("__name__", "").split(".")[0] == "torch":
            raise AttributeError(f"module 'torch._C' has no attribute {name!r}")
        return lambda *args, **kwargs: _refuse(f"torch._C.{name}", *_EXTENSIONS)

    return missing


def _is_cuda_source(path: Any) -> bool:
    return os.path.splitext(path)[1] in (".cu", ".cuh")


@wrap(_BUILDER, "load load_inline", ALIAS, after=_BUILDER)
def _build(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Raises an error if the extension has CUDA sources, and builds any other."""
    given = inspect.signature(build).bind(*args, **kwargs).arguments
    sources = given.get("sources", ())
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if given.get("with_cuda") or given.get("cuda_sources") or any(map(_is_cuda_source, sources)):
        _refuse(f"the extension {given['name']!r}", *_EXTENSIONS)
    return build(*args, **kwargs)


@wrap(_BUILDER, "CUDAExtension", ALIAS, after=_BUILDER)
def _without_extensions(*_: object, **__: object) -> NoReturn:
    """Raises an error that names compiled extensions as missing."""
    _refuse("CUDAExtension", *_EXTENSIONS)

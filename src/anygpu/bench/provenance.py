"""Where a result came from, without saying whose it is: no user name, host name or path."""

from __future__ import annotations

import contextlib
import os
import platform
import shlex
from collections.abc import Sequence
from importlib import metadata

import cpuinfo
import psutil

import anygpu
from anygpu.bench import footing
from anygpu.bench.results import Host, Prices, Settings
from anygpu.bench.workloads import Workload

_PACKAGES = "torch", "transformers", "monai", "pyopencl", "slangpy", "triton", "zeus"
_VARIABLES = """ANYGPU_DEVICES MKL_NUM_THREADS NVIDIA_TF32_OVERRIDE OMP_NUM_THREADS ONEDNN_DEFAULT_FPMATH_MODE
    POCL_MAX_PTHREAD_COUNT PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_ENABLE_MPS_FALLBACK PYTORCH_MPS_FAST_MATH
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE XLA_DOWNCAST_BF16 XLA_USE_BF16""".split()  # noqa: SIM905


def host(threads: int) -> Host:
    return Host(
        processor=cpuinfo.get_cpu_info().get("brand_raw") or platform.machine(),
        cores=os.cpu_count() or threads,
        threads=threads,
        memory_bytes=psutil.virtual_memory().total,
        system=f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
    )


def versions() -> dict[str, str]:
    found = {"anygpu": anygpu.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in (*_VARIABLES, *footing.SETTINGS) if name in os.environ}


def command(workloads: Sequence[Workload], settings: Settings, prices: Prices, has_folder: bool) -> str:
    """The command that repeats the run. Model files go by their names alone, and an image folder is FOLDER."""
    words = [f"{name}={shlex.quote(value)}" for name, value in environment().items()]
    words += ["anygpu", "bench", *(shlex.quote(workload.argument) for workload in workloads)]
    for name, setting in (settings.model_dump() | prices.model_dump()).items():
        for value in setting if isinstance(setting, list) else [setting]:
            option = f"--{name.replace('_', '-')}"
            if value is not None and value is not False:
                words += [option] if value is True else [option, shlex.quote(str(value).removesuffix(".0"))]
    return " ".join(words + ["--data", "FOLDER"] * has_folder)

"""Finds OpenCL's driver libraries, and has the ICD loader load only chosen ones."""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pyopencl as cl

from anygpu.runtime import installations
from anygpu.runtime.description import Description
from anygpu.runtime.opencl import pocl, properties

#: Stands for the system's own loader where drivers cannot be listed one by one: on Windows and macOS.
SYSTEM = "the system's OpenCL"
_NVIDIA = "libnvidia-opencl.so.1"
#: How the variables begin that decide which devices a driver offers, or whether they work.
_DRIVER_SETTINGS = (
    *("RUSTICL_", "MESA_", "GALLIUM_", "LP_", "POCL_DEVICES", "CL_CONFIG_", "NEO", "ZE_"),
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_", "HSA_", "GPU_DEVICE_ORDINAL"),
)
_LIBRARY_FOLDERS = (
    f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib",
)


def installed() -> list[str]:
    if sys.platform != "linux":
        return [SYSTEM]
    libraries = list(dict.fromkeys(_registered()))
    return libraries if any("nvidia-opencl" in library for library in libraries) else libraries + _unregistered()


def embedded() -> str | None:
    library = pocl.embedded_driver()
    return str(library) if library else None


def _registered() -> list[str]:
    """The libraries that the ICD loader would load, by the rules in libOpenCL(7)."""
    default = os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors"
    vendors = os.environ.get("OCL_ICD_VENDORS") or default
    libraries = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
    if Path(vendors).is_dir():
        files = sorted(Path(vendors).glob("*.icd"))
    elif vendors.endswith(".icd"):
        files = [Path(default, vendors), Path(vendors)]
    else:
        files, libraries = [], [*libraries, vendors]
    for file in files:
        with suppress(OSError):
            libraries += os.fsdecode(file.read_bytes()).splitlines()[:1]
    return [library.strip() for library in libraries if library.strip() and "\0" not in library]


def _unregistered() -> list[str]:
    """Finds NVIDIA's library, which containers often mount without the nvidia.icd that would announce it.

    Asking the dynamic linker would load the library before its trial, so this looks where the linker does.
    """
    with suppress(OSError):
        if _NVIDIA.encode() in installations.LINKER_INDEX.read_bytes():
            return [_NVIDIA]
    return _files_named(_NVIDIA)[:1]


def _files_named(library: str) -> list[str]:
    folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)), *_LIBRARY_FOLDERS]
    return list(filter(os.path.isfile, dict.fromkeys(os.path.join(folder, library) for folder in folders)))


@contextmanager
def _loader_sees_only(libraries: Sequence[str]) -> Iterator[None]:
    """Has the loader find just these. It reads its settings once, so they are put back for child processes."""
    names = "OCL_ICD_VENDORS", "PYOPENCL_HOME", "OCL_ICD_FILENAMES"
    previous = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        with tempfile.TemporaryDirectory(prefix="anygpu-") as folder:
            for position, library in enumerate(libraries):
                Path(folder, f"{position:02}.icd").write_bytes(os.fsencode(library) + b"\n")
            # pyopencl's loader also searches PYOPENCL_HOME, where the embedded driver lies.
            os.environ.update(OCL_ICD_VENDORS=folder, PYOPENCL_HOME=folder)
            yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(previous)


def load(library: str) -> None:
    if library != SYSTEM:
        ctypes.CDLL(library)


def describe(libraries: Sequence[str]) -> list[Description]:
    pocl.configure()
    platforms, descriptions = [], []
    with nullcontext() if SYSTEM in libraries else _loader_sees_only(libraries), suppress(cl.Error):
        platforms = cl.get_platforms()
    for platform in platforms:
        # A driver whose hardware is absent answers with an error.
        with suppress(cl.Error):
            descriptions += [properties.describe(device) for device in platform.get_devices() if device.available]
    return descriptions


def fingerprint(library: str) -> str:
    return installations.fingerprint(f"{library} {cl.VERSION_TEXT}", _files_named(library), _DRIVER_SETTINGS)

"""Finds Vulkan's drivers, each by its manifest, and has the loader load only chosen ones."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from ctypes import byref, c_uint64
from pathlib import Path

import platformdirs

from anygpu.runtime import installations
from anygpu.runtime.description import Description
from anygpu.runtime.errors import Unsupported
from anygpu.runtime.slang import compiler, properties, vulkan
from anygpu.runtime.slang.chip import Chip

#: Stands for the system's own loader on Windows, where drivers cannot be listed one by one.
SYSTEM = "the system's Vulkan"
#: It comes with the display driver.
_WINDOWS_LOADER = os.path.expandvars(r"$SYSTEMROOT\System32\vulkan-1.dll")
_ONLY_THESE = "VK_DRIVER_FILES", "VK_ICD_FILENAMES"
#: How the variables begin that decide which devices a driver offers, or whether they work.
_DRIVER_SETTINGS = "VK_", "MESA_", "GALLIUM_", "LP_", "RADV_", "ANV_", "NVK_", "DRI_PRIME", "LD_LIBRARY_PATH"


def installed() -> list[str]:
    """The manifests that the loader would read, less those of 32-bit drivers."""
    if sys.platform != "linux":
        return [SYSTEM] if sys.platform == "win32" and os.path.exists(_WINDOWS_LOADER) else []
    if chosen := next(filter(None, map(os.environ.get, _ONLY_THESE)), None):
        places = chosen.split(os.pathsep)
    else:
        folders = platformdirs.PlatformDirs(multipath=True)
        roots = folders.user_config_dir, folders.site_config_dir, "/etc", folders.user_data_dir, folders.site_data_dir
        places = os.environ.get("VK_ADD_DRIVER_FILES", "").split(os.pathsep)
        places += [f"{root}/vulkan/icd.d" for root in os.pathsep.join(roots).split(os.pathsep)]
    paths = [Path(place) for place in places if place]
    files = [file for path in paths for file in ([path] if path.is_file() else sorted(path.glob("*.json")))]
    return list(dict.fromkeys(str(file) for file in files if not file.name.endswith(".i686.json")))


def embedded() -> None:
    return None


def _library_of(manifest: str) -> str:
    try:
        library = json.loads(Path(manifest).read_bytes())["ICD"]["library_path"]
        return str(Path(manifest).parent / library) if os.sep in library else library
    except (ValueError, LookupError, TypeError):
        raise OSError("the file is no manifest of a Vulkan driver") from None


def fingerprint(library: str) -> str:
    files = [library]
    with suppress(OSError):
        files += [str(compiler.path()), _library_of(library)]
    return installations.fingerprint(library, files, _DRIVER_SETTINGS)


def load(library: str) -> None:
    try:
        vulkan.loader()
    except (OSError, AttributeError) as error:
        remedy = "install or update it: Debian's libvulkan1, or on Windows the display driver"
        raise Unsupported(f"it needs the loader of Vulkan 1.2 ({error}); {remedy}") from None
    if library != SYSTEM:
        ctypes.CDLL(_library_of(library))


@contextmanager
def _loader_sees_only(manifests: Sequence[str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in _ONLY_THESE if name in os.environ}
    os.environ.update(dict.fromkeys(_ONLY_THESE, os.pathsep.join(manifests)))
    try:
        yield
    finally:
        for name in _ONLY_THESE:
            del os.environ[name]
        os.environ.update(previous)


def describe(libraries: Sequence[str]) -> list[Description]:
    vk, handles = vulkan.loader(), []
    wanted = vulkan.InstanceCreateInfo(pApplicationInfo=vulkan.ApplicationInfo(apiVersion=vulkan.API_VERSION_1_2))
    # A driver whose hardware is absent answers with an error.
    with nullcontext() if SYSTEM in libraries else _loader_sees_only(libraries), suppress(vulkan.Error):
        instance = vulkan.fetched(vk.vkCreateInstance, byref(wanted), None)
        handles = vulkan.listed(vk.vkEnumeratePhysicalDevices, c_uint64, instance)
    return [properties.describe(Chip(instance, handle)) for handle in handles]

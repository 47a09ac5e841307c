"""What the system tells of its GPUs and drivers, without loading any."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from anygpu.runtime.description import NVIDIA

LINKER_INDEX = Path("/etc/ld.so.cache")
#: What changes with each driver on Windows, and on macOS, whose drivers come with the system.
_DRIVER_RECORDS = (
    os.path.expandvars(r"$SYSTEMROOT\System32\DriverStore\FileRepository"),
    "/System/Library/CoreServices/SystemVersion.plist",
)
_DEVICES, _RENDERERS = Path("/dev"), Path("/sys/class/drm")


def _usable(pattern: str) -> list[Path]:
    return [node for node in _DEVICES.glob(pattern) if os.access(node, os.R_OK | os.W_OK)]


def _maker(renderer: Path) -> int:
    try:
        return int((_RENDERERS / renderer.name / "device" / "vendor").read_bytes(), 16)
    except (OSError, ValueError):
        return 0


def gpu_makers() -> Counter[int]:
    """On Linux, how many GPUs of each maker this user may open. Those that are not on the PCI bus count under 0."""
    others = Counter({NVIDIA: len(_usable("nvidia[0-9]*")), 0: len(_usable("dxg") + _usable("mali[0-9]*"))})
    return Counter(map(_maker, _usable("dri/renderD*"))) | others


def fingerprint(name: str, files: Iterable[str], setting_prefixes: tuple[str, ...]) -> str:
    """Installers rewrite one of the driver's files, or the system's record of it. A card may come or go too."""
    settings = sorted(
        (variable, value) for variable, value in os.environ.items() if variable.startswith(setting_prefixes)
    )
    present = filter(os.path.exists, [str(LINKER_INDEX), *_DRIVER_RECORDS, *files])
    gpus = sorted(gpu_makers().items())
    return repr([name, *settings, *gpus, *((file, os.stat(file).st_mtime_ns) for file in present)])

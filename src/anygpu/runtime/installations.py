"""Tells when a driver may have changed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

LINKER_INDEX = Path("/etc/ld.so.cache")
#: What changes with each driver on Windows, and on macOS, whose drivers come with the system.
_DRIVER_RECORDS = (
    os.path.expandvars(r"$SYSTEMROOT\System32\DriverStore\FileRepository"),
    "/System/Library/CoreServices/SystemVersion.plist",
)


def fingerprint(name: str, files: Iterable[str], setting_prefixes: tuple[str, ...]) -> str:
    """Installers rewrite one of the driver's files, or the system's record of it."""
    settings = sorted(
        (variable, value) for variable, value in os.environ.items() if variable.startswith(setting_prefixes)
    )
    present = filter(os.path.exists, [str(LINKER_INDEX), *_DRIVER_RECORDS, *files])
    return repr([name, *settings, *((file, os.stat(file).st_mtime_ns) for file in present)])

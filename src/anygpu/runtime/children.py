"""How to start one of our modules in a child process, where a driver's crash costs nothing."""

from __future__ import annotations

import os
import sys


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", module, *arguments]


def environment() -> dict[str, str]:
    """The child finds the packages that this process does, and does not import PyTorch."""
    return os.environ | {"ANYGPU_REGISTER": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}

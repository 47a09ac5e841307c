"""The child process in which checks run: `python -m anygpu.doctor.child INDEX`. Each question names one."""

from __future__ import annotations

import sys
import warnings
from dataclasses import replace

from anygpu import backend
from anygpu.compiler import examination
from anygpu.doctor.checks import checks
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import discovery
from anygpu.runtime.device import Device


def _open(capabilities: Capabilities) -> Device:
    """The examined device becomes `anygpu:0`, with these capabilities whatever was found earlier."""
    description, found = replace(discovery.describe(int(sys.argv[1])), capabilities=capabilities), discovery.inventory()
    found.descriptions, found.opened = [description], {0: Device(description)}
    return found.opened[0]


def _answer(device: Device, name: str) -> float | None:
    """The check of a fast path goes when the path does."""
    check = checks(device.capabilities).get(name)
    return check.run() if check else None


def serve() -> None:
    # They would pass for the last words of a child that crashes.
    warnings.simplefilter("ignore")
    backend.register()
    examination.serve(_open, _answer)


if __name__ == "__main__":
    serve()

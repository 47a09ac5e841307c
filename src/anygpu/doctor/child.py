"""The child process in which checks run: `python -m anygpu.doctor.child`."""

from __future__ import annotations

import warnings

from anygpu import backend
from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import discovery, examination
from anygpu.runtime.device import Device


def _open(capabilities: Capabilities) -> Device:
    """The examined device becomes `anygpu:0`, with these capabilities whatever was found earlier."""
    device, found = examination.open_identified(capabilities), discovery.inventory()
    found.descriptions, found.opened = [device.description], {0: device}
    return device


def serve() -> None:
    # They would pass for the last words of a child that crashes.
    warnings.simplefilter("ignore")
    backend.register()
    examination.serve(_open)


if __name__ == "__main__":
    serve()

"""The child process of an `Examiner`. It opens the device, and answers each question by calling it with that."""

from __future__ import annotations

import json
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import discovery
from anygpu.runtime.device import Device
from anygpu.runtime.drivers import Retry
from anygpu.runtime.errors import OutOfDeviceMemory
from anygpu.runtime.examiner import ANSWER_MARK, Fault


def open_identified(capabilities: Capabilities) -> Device:
    """Opens the chip and driver that the capabilities name, and of equal cards the same one if it is found."""
    wanted, found = capabilities.identity._replace(profile=""), discovery.inventory(Retry.NONE)
    every = *found.descriptions, *found.duplicates
    for description in sorted(every, key=lambda each: each.capabilities.card != capabilities.card):
        if description.capabilities.identity._replace(profile="") == wanted:
            return Device(replace(description, capabilities=capabilities))
    raise SystemExit(f"{wanted.chip} was not found")


def _reply(kind: str, content: object) -> None:
    # The line break ends whatever a driver has left unfinished.
    print(f"\n{ANSWER_MARK}{json.dumps([kind, content])}", flush=True)


def serve(opened: Callable[[Capabilities], Device] = open_identified) -> None:
    device = opened(pickle.load(sys.stdin.buffer))
    _reply("answer", None)
    with suppress(EOFError):
        while question := pickle.load(sys.stdin.buffer):
            try:
                _reply("answer", question(device))
            except (OutOfDeviceMemory, MemoryError):
                _reply("unable", "there is too little free memory")
            except Fault as fault:
                _reply("fault", str(fault))
            except Exception as error:
                _reply("fault", f"did not run ({' '.join(str(error).split())[:300]})")


if __name__ == "__main__":
    serve()

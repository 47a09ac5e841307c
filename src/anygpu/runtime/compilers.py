"""Has child processes compile, so that a driver's compiler cannot take this process with it when it crashes.

They also work side by side, which threads do not in every driver.
"""

from __future__ import annotations

import base64
import functools
import logging
import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime.driver_api import Effort
from anygpu.runtime.errors import BuildError
from anygpu.runtime.examiner import CannotStart, Examiners, Fault, Unable

if TYPE_CHECKING:
    from anygpu.runtime.device import Device

PATIENCE_SECONDS = 600
#: Each child holds a context, which takes some of a GPU's memory.
_MOST_CHILDREN = 4

_log = logging.getLogger("anygpu")


def _compile(source: str, names: Sequence[str], effort: Effort, device: Device) -> list[str]:
    """The binary and the compiler's complaint, one of which is empty."""
    driver = device.programs.driver
    try:
        program, binary = driver.compile(source, effort)
    except BuildError as error:
        return ["", str(error)]
    for name in names:
        # Some drivers finish compiling only now. A mere refusal will meet the parent too.
        with suppress(driver.Error):
            driver.kernel(program, name, source)
    return [base64.b64encode(binary).decode(), ""]


class Compilers:
    """The children of one chip under one driver."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._chip, self.examiners = capabilities.identity.chip, Examiners(capabilities)
        #: How many programs are worth compiling at once.
        self.count = min(os.cpu_count() or 1, _MOST_CHILDREN)
        self._can_start = True

    def binary(self, source: str, names: Sequence[str], effort: Effort) -> bytes | None:
        """Raises BuildError. Gives None where a second process cannot use the device, as in NVIDIA's exclusive mode."""
        if not self._can_start:
            return None
        ask = functools.partial(
            self.examiners.ask, functools.partial(_compile, source, names, effort), PATIENCE_SECONDS
        )
        try:
            try:
                binary, complaint = ask()
            except Unable:
                # It was stopped from outside, which says nothing about the source.
                binary, complaint = ask()
        except CannotStart as error:
            _log.warning("anygpu compiles for %s in this process, which a crash would end: %s", self._chip, error)
            self._can_start = False
            return None
        except (Fault, Unable) as error:
            raise BuildError(f"the compiler of {self._chip} failed: {error}") from None
        if complaint:
            raise BuildError(complaint)
        return base64.b64decode(binary)


_shared: dict[Hashable, Compilers] = {}


def shared(capabilities: Capabilities) -> Compilers:
    """Equal cards share their children, as do profiles that build with the same options. Proofs use them too."""
    key = capabilities.identity._replace(profile=""), capabilities.flushes_subnormals
    return _shared.get(key) or _shared.setdefault(key, Compilers(capabilities))

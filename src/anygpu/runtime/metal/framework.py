"""Metal's framework as PyObjC presents it, and the errors of its calls."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any

from anygpu.runtime.errors import Unsupported

#: What went wrong. All are negative, as the status of an aborted command is.
REFUSED, NO_MEMORY, LOST = -1, -2, -3


class Error(Exception):
    def __init__(self, message: str, code: int = REFUSED) -> None:
        super().__init__(message)
        self.code = code


def metal() -> Any:
    """Raises Unsupported if PyObjC is missing."""
    try:
        return importlib.import_module("Metal")
    except ImportError as error:
        raise Unsupported(f"it needs PyObjC ({error}); run `pip install pyobjc-framework-Metal`") from None


def temporaries() -> AbstractContextManager[None]:
    """Frees what Metal creates within, unless Python holds it. A thread without an event loop would keep it all."""
    return importlib.import_module("objc").autorelease_pool()


def made(outcome: tuple[Any, Any]) -> Any:
    """The result of a call that also gives an NSError, which is only a warning if there is a result."""
    result, complaint = outcome
    if result is None:
        raise Error(str(complaint.localizedDescription()) if complaint else "Metal gave no reason")
    return result

"""Work for the very end of the process."""

from __future__ import annotations

import atexit
from collections.abc import Callable


class _Last:
    """`atexit` releases its handlers once it has called them all, and while other threads still run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_due = action, False

    def __call__(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        if self._is_due:
            self._action()


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Other handlers may still use a device, or wait for a thread that does."""
    atexit.register(_Last(action))

"""Work for the very end of the process."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

#: What Python exits with when it cannot flush a standard stream.
_FAILED = 120
_before_checks: list[Callable[[], None]] = []


class _Last:
    """Acts when `atexit` releases it, which is after all handlers, and while other threads still run."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._is_due = action, False

    def __call__(self) -> None:
        self._is_due = True

    def __del__(self) -> None:
        if self._is_due:
            self._action()


def after_exit_handlers(action: Callable[[], None]) -> None:
    """Run `action` last at exit. Other handlers may still use a device, or wait for a thread that does."""
    atexit.register(_Last(action))


class _Unflushable:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        raise OSError("the process is to end with an error")


def fail_for(problems: list[str]) -> None:
    """Print them, and if there are any, make the exit that is under way end with an error.

    A stream that cannot be flushed does that, where `os._exit` would lose what open files still buffer.
    """
    if problems:
        stream, sys.stderr = sys.stderr, _Unflushable(sys.stderr)
        print(*problems, sep="\n", file=stream)


def before_faults_are_checked(action: Callable[[], None]) -> None:
    """At exit, and at the end of a forked worker."""
    atexit.register(action)
    _before_checks.append(action)


def check_forked_worker(find_problems: Callable[[], list[str]]) -> None:
    """Does for a worker that `multiprocessing` has forked what `fail_for` does. It leaves by `os._exit` in any case."""

    def check() -> None:
        for action in _before_checks:
            action()
        if problems := find_problems():
            print(end="", flush=True)
            print(*problems, sep="\n", file=sys.stderr, flush=True)
            os._exit(_FAILED)

    if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) != "spawn":
        # After the worker's queues have sent what they hold.
        multiprocessing.util.Finalize(None, check, exitpriority=-1000)

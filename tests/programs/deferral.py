"""The two extremes of deferred eager mode."""

from contextlib import contextmanager
from unittest import mock

from anygpu.backend.deferring import queue, windows
from anygpu.families import first_use


@contextmanager
def _flushed():
    queue.flush()
    try:
        yield
    finally:
        queue.flush()


@contextmanager
def fusing_at_once():
    """Every window is fused at its first sight."""
    with (
        mock.patch.object(windows, "_is_due", lambda *_: True),
        mock.patch.object(first_use, "is_at_hand", lambda *_: True),
        _flushed(),
    ):
        yield


@contextmanager
def undeferred():
    with _flushed(), mock.patch.object(queue._state, "defers", False):
        yield

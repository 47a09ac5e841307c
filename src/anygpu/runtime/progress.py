"""One line on a terminal that tells how far a long compilation has come, and then goes away."""

from __future__ import annotations

import sys
import threading
from typing import Self

QUIET_SECONDS, _REFRESH_SECONDS = 2.0, 0.25


class Line:
    def __init__(self, total: int) -> None:
        self.done, self._total = 0, total
        self._ended, self._thread = threading.Event(), threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        if self._total and sys.stderr and sys.stderr.isatty() and threading.main_thread().is_alive():
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        text = ""
        while not self._ended.wait(_REFRESH_SECONDS if text else QUIET_SECONDS):
            text = f"anygpu: compiled {self.done} of {self._total} kernels; later runs load them from disk"
            print(f"\r{text}", end="", file=sys.stderr, flush=True)
        if text:
            print(f"\r{' ' * len(text)}\r", end="", file=sys.stderr, flush=True)

"""Runs kernels in a child process, so that one which crashes the driver or hangs harms nothing else.

A question is a function of a device, and goes to the child as a pickle. Drivers print to its output too, so each
answer is a marked line of JSON.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, TYPE_CHECKING, Any

from anygpu.lang.capabilities import Capabilities
from anygpu.runtime import children
from anygpu.runtime.errors import ForkError

if TYPE_CHECKING:
    from anygpu.runtime.device import Device

CHILD = "anygpu.runtime.examination"
ANSWER_MARK = "anygpu answers: "
_START_SECONDS = 120
#: How long a child that has nothing to do is kept, and how long it then gets to end by itself.
IDLE_SECONDS, _ENDING_SECONDS = 20, 2
#: The statuses after SIGINT, SIGKILL and SIGTERM, and Windows' after Ctrl-C: a user's doing, or a shortage of memory.
_STOPPED_FROM_OUTSIDE = (-2, -9, -15, 0xC000013A)


class Fault(Exception):
    """What was examined is wrong, does not build, crashes or hangs. The text continues a sentence about it."""


class Hang(Fault):
    """No answer came in time."""


class Unable(Exception):
    """Nothing could be examined, which says nothing about the kernel."""


class CannotStart(Unable):
    """No child process can open the device."""


def _forward(output: IO[bytes], lines: queue.SimpleQueue[str | None]) -> None:
    with output:
        for line in output:
            lines.put(line.decode(errors="replace").strip())
    lines.put(None)


class Examiner:
    """One child answers until something goes wrong. Its successor then starts with a clean driver."""

    def __init__(self, capabilities: Capabilities, command: list[str] | None = None, **settings: str) -> None:
        """`command` starts another child than the usual one, with `settings` in its environment."""
        self._capabilities = replace(capabilities, needs_self_test=False)
        self._command = command or children.command(CHILD)
        self._settings = {"ANYGPU_DEVICES": capabilities.identity.api} | settings
        self._child: subprocess.Popen[bytes] | None = None

    def ask(self, question: Callable[[Device], object], seconds: float) -> Any:
        if self._child and self._child.poll() is not None:
            # Ctrl-C reaches idle children too.
            self.close()
        try:
            return self._exchange(self._child or self._start(), question, seconds)
        except BaseException:
            self.close()
            raise

    def close(self, seconds: float = 0) -> None:
        """Within these seconds, the child may end by itself and tidy up."""
        if child := self._child:
            self._child = None
            with contextlib.suppress(OSError):
                # A forked worker may hold the pipe too, so closing it would not show.
                pickle.dump(None, child.stdin)  # type: ignore[arg-type]
                child.stdin.close()  # type: ignore[union-attr]
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
            child.kill()
            child.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        try:
            self._child = child = subprocess.Popen(
                self._command,
                env=children.environment() | self._settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            threading.Thread(target=_forward, args=(child.stdout, self._lines), daemon=True).start()
            self._exchange(child, self._capabilities, _START_SECONDS)
        except (OSError, Fault) as error:
            raise CannotStart(f"a child process could not open the device: {error}") from None
        return child

    def _exchange(self, child: subprocess.Popen[bytes], message: object, seconds: float) -> Any:
        assert child.stdin
        # A child that has died shows below, with its last words.
        with contextlib.suppress(OSError):
            pickle.dump(message, child.stdin)
            child.stdin.flush()
        last_words = ""
        for line in self._output(seconds):
            if line.startswith(ANSWER_MARK):
                kind, content = json.loads(line.removeprefix(ANSWER_MARK))
                if kind == "answer":
                    return content
                raise (Unable if kind == "unable" else Fault)(content)
            last_words = f": {line[:200]}" if line else last_words
        if (status := child.wait()) in _STOPPED_FROM_OUTSIDE:
            raise Unable(f"the child process was stopped from outside (status {status})")
        raise Fault(f"crashed its process (status {status}{last_words})")

    def _output(self, seconds: float) -> Iterator[str]:
        deadline = time.monotonic() + seconds
        try:
            while (line := self._lines.get(timeout=max(0, deadline - time.monotonic()))) is not None:
                yield line
        except queue.Empty:
            raise Hang(f"did not finish within {seconds:.0f} s") from None


class Examiners:
    """Answers any number of threads at once, each by a child. Idle children end, since they hold device memory."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities, self._process_id = capabilities, os.getpid()
        self._idle: list[Examiner] = []
        self._timer: threading.Timer | None = None
        atexit.register(self.dismiss)

    def ask(self, question: Callable[[Device], object], seconds: float) -> Any:
        if self._process_id != os.getpid():
            raise ForkError
        try:
            examiner = self._idle.pop()
        except IndexError:
            examiner = Examiner(self._capabilities)
        answer = examiner.ask(question, seconds)
        self._idle.append(examiner)
        earlier, self._timer = self._timer, (timer := threading.Timer(IDLE_SECONDS, self.dismiss))
        if earlier:
            earlier.cancel()
        timer.daemon = True
        # No thread can start once Python is ending.
        with contextlib.suppress(RuntimeError):
            timer.start()
        return answer

    def dismiss(self) -> None:
        with contextlib.suppress(IndexError):
            while self._process_id == os.getpid():
                self._idle.pop().close(_ENDING_SECONDS)

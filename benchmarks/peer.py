"""A long-lived process that runs rows on one engine. After a crash or a hang, the next request starts a new one."""

from __future__ import annotations

import contextlib
import multiprocessing
from multiprocessing.process import BaseProcess
from typing import Any

from benchmarks import worker

_ANSWER_SECONDS = 300


class PeerError(Exception):
    """A peer raised, crashed or hung."""


class Peer:
    def __init__(self, name: str) -> None:
        """`name` is "anygpu", "CLBlast" or a PyTorch device."""
        self.name = name
        self._process: BaseProcess | None = None

    def start(self) -> dict[str, str]:
        """Tells which device and versions run."""
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(far_end,), daemon=True)
        self._process.start()
        far_end.close()
        return self.ask("start", self.name)

    def ask(self, request: str, *arguments: object) -> Any:
        """Call a method of the process's `Worker`."""
        if self._process is None:
            self.start()
        try:
            self._connection.send((request, *arguments))
            if not self._connection.poll(_ANSWER_SECONDS):
                raise TimeoutError
            answer, failure = self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            fate = f"gave no answer within {_ANSWER_SECONDS} s" if isinstance(error, TimeoutError) else "crashed"
            raise PeerError(f"{self.name} {fate}") from None
        if failure:
            raise PeerError(f"{self.name} raised {failure}")
        return answer

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError):
                self._connection.send(None)
            self._process.join(5)
            self._process.kill()
            self._process = None

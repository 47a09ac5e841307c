"""A long-lived process for one device. After a crash or a hang, the next request starts a new one."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Literal

from anygpu.bench import footing
from anygpu.bench.errors import BadInput, is_out_of_memory

Fate = Literal["failed", "out of memory", "crashed"]
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "KINETO_LOG_LEVEL": "9"}
_starting = threading.Lock()


class ProcessError(Exception):
    """A process raised, crashed or hung."""

    def __init__(self, message: str, fate: Fate = "failed") -> None:
        super().__init__(message)
        self.fate = fate


def _failure(name: str, error: BaseException) -> tuple[str, Fate]:
    if isinstance(error, BadInput):
        return str(error), "failed"
    if is_out_of_memory(error):
        return f"{name} ran out of memory: {error}", "out of memory"
    traceback.print_exception(error)
    return f"{name} raised {type(error).__name__}: {error}", "failed"


def _serve(connection: Connection, name: str, create: Callable[[str], object]) -> None:
    # An interrupt ends this process at once and in silence; the parent reports it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Data loaders start their workers as they would in a user's script.
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(None, force=True)
    worker = None
    reply: tuple[Any, tuple[str, Fate] | None]
    with contextlib.suppress(EOFError, ConnectionError):
        for request, *arguments in iter(connection.recv, None):
            try:
                worker = worker or create(name)
                reply = getattr(worker, request)(*arguments), None
            except (Exception, SystemExit) as error:
                reply = None, _failure(name, error)
            connection.send(reply)
    # Collecting PyTorch's and transformers' objects would delay the exit by a second.
    gc.freeze()
    # Triton would list them all as leaks. Every failure has been sent to the parent by now.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    with _starting:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def device_type(name: str) -> str:
    """A device's name without its index or variant: "cuda" for "cuda:1" and for "cuda+tf32"."""
    return re.split("[:+]", name)[0]


def _death(process: BaseProcess) -> str:
    code = process.exitcode or 0
    if code >= 0:
        return f"crashed with status {code}"
    name = signal.Signals(-code).name
    return f"crashed by {name}" + ", which the system sends when its memory runs out" * (name == "SIGKILL")


class Process:
    def __init__(self, name: str, create: Callable[[str], object], patience: float) -> None:
        """Starts nothing yet. In the process, `create(name)` will answer, each time within `patience` seconds."""
        self.name, self._create, self.patience = name, create, patience
        self._process: BaseProcess | None = None
        self._busy = False
        # Registering makes anygpu the process's accelerator, which breaks the backward pass on other accelerators.
        # The child imports anygpu before any code of ours runs, so the setting must be in its environment.
        self._settings = _QUIET | {"ANYGPU_REGISTER": str(int(device_type(name) == "anygpu"))}
        #: What else it will start with.
        self.footing = footing.environment(device_type(name))

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    def _start(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, self.name, self._create), daemon=True)
        with _environment(self._settings | self.footing):
            process.start()
        far_end.close()
        return process

    def send(self, request: str, *arguments: object) -> None:
        """Begin a call of one of the object's methods."""
        self._process = self._process or self._start()
        self._busy = True
        # `receive` reports a death.
        with contextlib.suppress(ConnectionError):
            self._connection.send((request, *arguments))

    def receive(self) -> Any:
        process = self._process
        assert process is not None
        try:
            # A loader's forked workers hold the pipe open, so it alone does not tell of a death.
            for _ in range(int(self.patience)):
                if self._connection.poll(1):
                    break
                if not process.is_alive():
                    raise EOFError
            else:
                self.close()
                raise ProcessError(f"{self.name} gave no answer within {self.patience:.0f} s")
            answer, failure = self._connection.recv()
        except (EOFError, OSError):
            process.join(5)
            self.close()
            raise ProcessError(f"{self.name} {_death(process)}", "crashed") from None
        self._busy = False
        if failure:
            raise ProcessError(*failure)
        return answer

    def ask(self, request: str, *arguments: object) -> Any:
        self.send(request, *arguments)
        return self.receive()

    def close(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        try:
            if not self._busy:
                with contextlib.suppress(OSError):
                    self._connection.send(None)
                process.join(5)
        finally:
            process.kill()
            process.join(5)
            self._connection.close()

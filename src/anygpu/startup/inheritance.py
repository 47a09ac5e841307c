"""How the CUDA alias reaches child processes, and how they tell `anygpu run` that they used the device."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import tempfile
from pathlib import Path

_ALIAS = "ANYGPU_ALIAS_CUDA"
#: Names an empty file, which the first process to put a tensor on the device removes.
_UNUSED = "ANYGPU_RUN_UNUSED"
#: Only the process that `anygpu run` starts sees this.
_IS_FIRST = "ANYGPU_RUN_FIRST"
_FOLDER = str(Path(__file__).with_name("site"))
_NOTICE = (
    "anygpu: nothing reached the device, so this program ran on the CPU alone. "
    'Look for the option or the line that chooses its device, and make it "cuda".'
)


def is_alias_inherited() -> bool:
    return os.environ.get(_ALIAS) == "1"


def pass_alias_on() -> None:
    """Python imports `sitecustomize` at its start, from `PYTHONPATH` before anywhere else."""
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != _FOLDER]
    os.environ.update({_ALIAS: "1", "ANYGPU_REGISTER": "1", "PYTHONPATH": os.pathsep.join([_FOLDER, *others])})


def ask_for_notice() -> None:
    """The next Python that starts says at its exit if neither it nor a descendant used the device."""
    descriptor, path = tempfile.mkstemp(prefix="anygpu-run-")
    os.close(descriptor)
    os.environ.update({_UNUSED: path, _IS_FIRST: "1"})


def arrange_notice() -> None:
    if os.environ.pop(_IS_FIRST, None):
        atexit.register(_give_notice, Path(os.environ[_UNUSED]), os.getpid())


def _give_notice(unused: Path, process_id: int) -> None:
    # Forked children inherit this handler.
    if os.getpid() == process_id and unused.exists():
        unused.unlink(missing_ok=True)
        # Not after a traceback, nor if Python never found the module.
        if not hasattr(sys, "last_value") and sys.argv[:1] != ["-m"]:
            print(_NOTICE, file=sys.stderr)


@functools.cache
def note_use() -> None:
    """At once and not at exit, since pools kill their workers."""
    if path := os.environ.get(_UNUSED):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

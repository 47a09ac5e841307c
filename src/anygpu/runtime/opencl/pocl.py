"""Corrections for PoCL, the CPU driver."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import pyopencl as cl

from anygpu.runtime.opencl import pocl_cache

_MESSAGE_COUNT = re.compile(rb"(\d+ warnings? and )?\d+ (warning|error)s? generated\.\n")
_standard_error_lock = threading.Lock()


def configure() -> None:
    """Set PoCL's options. It reads them from the environment, once."""
    # PoCL would compile each kernel again for small and for large grids, so a new batch size would stall.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # Generated code never divides by zero, and this handler would hide such faults in the rest of the process.
    os.environ.setdefault("POCL_SIGFPE_HANDLER", "0")
    if sys.platform == "linux":
        _choose_cache_folder()


@functools.cache
def _choose_cache_folder() -> None:
    """Sets POCL_CACHE_DIR. A folder that the user names is theirs to trim; one that a parent took stays its own."""
    folder = os.environ.get("POCL_CACHE_DIR", "")
    if not folder or Path(folder).parent == pocl_cache.directory():
        folder = ""
        with suppress(OSError):
            folder = str(pocl_cache.take_folder())
    # PoCL offers no device unless it can write its own cache, and containers often have a read-only home.
    if not _is_writable(folder):
        folder = tempfile.mkdtemp(prefix="anygpu-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ["POCL_CACHE_DIR"] = folder


def _is_writable(folder: str) -> bool:
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    return os.access(folder, os.W_OK)


def embedded_driver() -> Path | None:
    """The library that the pocl-binary-distribution wheel puts beside pyopencl's loader."""
    return next((Path(cl.__file__).parent / ".libs").glob("libpocl*.so"), None)


def is_embedded(device: cl.Device) -> bool:
    """Whether the embedded PoCL serves it. A system's may have the same version, but then ours is not loaded."""
    library = embedded_driver()
    if library is None or f"PoCL {metadata.version('pocl-binary-distribution')} " not in device.platform.version:
        return False
    return os.fsencode(library.resolve()) in Path("/proc/self/maps").read_bytes()


def release(device: cl.Device) -> int:
    """PoCL's major version, or 0 for another driver."""
    version = re.search(r"PoCL (\d+)", device.platform.version)
    return int(version[1]) if version else 0


def let_forked_children_exit(device: cl.Device) -> None:
    """Makes a forked child skip the C++ destructors at its exit. One would wait for PoCL 7's linker threads."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" and release(device) >= 7 else None
    if libc and hasattr(libc, "on_exit"):
        # The last handler runs first, and gets the exit status. Python has flushed its files by then.
        os.register_at_fork(after_in_child=functools.partial(libc.on_exit, libc._exit, None))


@contextmanager
def hiding_message_counts(device: cl.Device) -> Iterator[None]:
    """Holds standard error back during a build, and then passes on all but Clang's "3 warnings generated."

    PoCL 7 heeds neither `-w` nor pragmas, and warns of each vector that is wider than the processor's registers.
    Errors are counted too, also those of a first attempt.
    """
    if not release(device) or sys.__stderr__ is None:
        yield
        return
    with _standard_error_lock, tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as real:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(real.fileno(), 2)
            held.seek(0)
            real.write(_MESSAGE_COUNT.sub(b"", held.read()))

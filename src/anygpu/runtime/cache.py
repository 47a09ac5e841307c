"""The cache on disk. It only ever saves time: an entry that cannot be read or written is treated as absent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs

if sys.platform != "win32":
    import fcntl

_LIMIT_BYTES = 1 << 30
#: The folders whose entries make way, least recently used first. Others hold a small file for each device.
_EVICTED = "programs", "kernels", "verdicts", "self-tests"
_DIGEST_BYTES = hashlib.sha256().digest_size
_DISK_BLOCK_BYTES = 4096
_DRAFT = "draft-"
#: Only such files are ever deleted, since the folder may be one that holds the user's own.
_OWN_NAME = re.compile(f"[0-9a-f]{{40}}|{_DRAFT}[a-z0-9_]{{8}}")
_DRAFT_SECONDS = 3600
#: How long a process waits for an entry that another has claimed, which may have been suspended since.
_CLAIM_SECONDS = 60

#: What this process may still write before it measures the cache.
_unmeasured_room = 0


def directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("ANYGPU_CACHE_DIR") or platformdirs.user_cache_dir("anygpu")))


def _path(kind: str, key: str) -> Path:
    return directory() / kind / hashlib.sha256(key.encode()).hexdigest()[:40]


def _is_trusted(status: os.stat_result) -> bool:
    """Whether no other user can have written an entry, which is code. Windows guards each user's folders itself."""
    return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


def read(kind: str, key: str) -> bytes | None:
    path = _path(kind, key)
    try:
        with path.open("rb") as file:
            entry = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    # Drivers crash on a cut-off binary, so each entry starts with its own checksum.
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in a folder of one of our folders, so that no reader meets half of it. Raises OSError."""
    path.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def write(kind: str, key: str, content: bytes) -> None:
    global _unmeasured_room
    with contextlib.suppress(OSError):
        replace_file(_path(kind, key), hashlib.sha256(content).digest() + content)
    _unmeasured_room -= len(content) + _DISK_BLOCK_BYTES
    if _unmeasured_room < 0:
        _unmeasured_room = _LIMIT_BYTES // 16
        _shrink_to(_LIMIT_BYTES - _unmeasured_room)


@functools.cache
def _claims(folder: Path) -> int:
    """A file whose bytes are locked for keys. It stays open, since closing it would end all of this process's locks."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.open(folder / "claims.lock", os.O_RDWR | os.O_CREAT, 0o600)


@contextlib.contextmanager
def claimed(key: str) -> Iterator[None]:
    """Waits while another process makes this entry, as the ranks of a job all would at once. Not on Windows."""
    with contextlib.ExitStack() as claim:
        deadline, place = time.monotonic() + _CLAIM_SECONDS, int(hashlib.sha256(key.encode()).hexdigest()[:7], 16)
        with contextlib.suppress(OSError):
            claims = _claims(directory())
            while sys.platform != "win32" and time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.lockf(claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
                    claim.callback(fcntl.lockf, claims, fcntl.LOCK_UN, 1, place)
                    break
                time.sleep(0.02)
        yield


def _shrink_to(room: int) -> None:
    """Delete the oldest entries. Takes no lock: a process that loses an entry to this compiles it again."""
    entries = []
    for kind in _EVICTED:
        with contextlib.suppress(OSError), os.scandir(directory() / kind) as files:
            for file in filter(lambda file: _OWN_NAME.fullmatch(file.name), files):
                with contextlib.suppress(OSError):
                    entries.append((file.stat().st_mtime, file.stat().st_size, file.name, file.path))
    for used, size, name, path in sorted(entries, reverse=True):
        room -= size + -size % _DISK_BLOCK_BYTES
        # A draft stays behind when its writer is killed.
        if room < 0 or (name.startswith(_DRAFT) and used < time.time() - _DRAFT_SECONDS):
            with contextlib.suppress(OSError):
                os.remove(path)

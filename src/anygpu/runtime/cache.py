"""The cache on disk. It only ever saves time: an entry that cannot be read or written is treated as absent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.path.expanduser(os.environ.get("ANYGPU_CACHE_DIR") or platformdirs.user_cache_dir("anygpu")))


def _path(kind: str, key: str) -> Path:
    return directory() / kind / hashlib.sha256(key.encode()).hexdigest()[:40]


def read(kind: str, key: str) -> bytes | None:
    try:
        entry = _path(kind, key).read_bytes()
    except OSError:
        return None
    # Drivers crash on a cut-off binary, so each entry starts with its own checksum.
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def replace_file(path: Path, content: bytes) -> None:
    """Write a file in a folder of the cache, so that no reader meets half of it. Raises OSError."""
    directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def write(kind: str, key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        replace_file(_path(kind, key), hashlib.sha256(content).digest() + content)

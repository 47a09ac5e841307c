"""Writing outputs so that nothing is lost: neither a file that was there, nor a long run's results."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from anygpu.bench.errors import BadInput


def check_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise BadInput(f"Cannot write {path}: it is not a plain file")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}") from None


def write(path: Path, text: str) -> None:
    """The file is whole at every moment."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(target)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)

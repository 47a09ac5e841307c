"""Stores what Slang's compiler made of a program, as an archive."""

from __future__ import annotations

import io
import zipfile

from anygpu.runtime.errors import BuildError

#: The code of each kernel, by its name.
type Program = dict[str, bytes]


def packed(program: Program) -> bytes:
    binary = io.BytesIO()
    with zipfile.ZipFile(binary, "w") as archive:
        for name, code in program.items():
            archive.writestr(zipfile.ZipInfo(name), code)
    return binary.getvalue()


def unpacked(binary: bytes) -> Program:
    try:
        with zipfile.ZipFile(io.BytesIO(binary)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise BuildError(f"a stored program is damaged: {error}") from None

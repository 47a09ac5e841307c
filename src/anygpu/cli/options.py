"""What `anygpu tune` and `anygpu doctor` share."""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn

import typer

from anygpu.runtime import discovery
from anygpu.runtime.errors import NoDeviceError


def fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)


def checked(names: list[str] | None, known: Collection[str], option: str) -> list[str]:
    for name in names or ():
        if name not in known:
            raise typer.BadParameter(f"{name!r} is none of {', '.join(known)}", param_hint=option)
    return list(dict.fromkeys(names or ()))


def device_index(device: str) -> int:
    index = device.removeprefix("anygpu:")
    if not (index.isdecimal() and len(index) < 10):
        raise typer.BadParameter(f"{device!r} is not like 1 or anygpu:1", param_hint="--device")
    try:
        discovery.describe(int(index))
    except NoDeviceError as error:
        fail(str(error))
    return int(index)

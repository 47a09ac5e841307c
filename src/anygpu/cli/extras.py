"""What `anygpu bench` and `anygpu compare` share: libraries that may be missing, and errors without a traceback."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import NoReturn

import typer

_DISTRIBUTIONS = {"PIL": "pillow", "cpuinfo": "py-cpuinfo"}


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(2)


def require(*modules: str) -> None:
    missing = [_DISTRIBUTIONS.get(each, each) for each in dict.fromkeys(modules) if not importlib.util.find_spec(each)]
    if missing:
        _fail(
            f"""This needs {", ".join(missing)}, from the extra "bench". In anygpu's clone: pip install ".[bench]\""""
        )


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    from anygpu.bench.errors import BadInput

    try:
        yield
    except BadInput as error:
        _fail(str(error))

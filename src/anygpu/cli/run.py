"""`anygpu run`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from typing import Annotated

import typer

from anygpu.startup import inheritance

#: Whatever follows the script is its own.
CONTEXT = {"allow_interspersed_args": False}


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on unchanged.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a program written for CUDA, with "cuda" meaning anygpu in it and in its child processes."""
    if not (is_module or os.path.exists(script)):
        typer.echo(f"anygpu run: there is no file {script!r}. For a module, use `anygpu run -m MODULE`.", err=True)
        raise typer.Exit(2)
    inheritance.pass_alias_on()
    inheritance.ask_for_notice()
    command = [sys.executable, "-m" if is_module else "--", script, *(arguments or ())]
    if os.name == "posix":
        # The program becomes this process, so its signals and its exit status are its own.
        os.execv(sys.executable, command)
    # On Windows, Ctrl-C reaches every process of the console.
    signal.signal(signal.SIGINT, lambda *_: None)
    raise typer.Exit(subprocess.call(command))

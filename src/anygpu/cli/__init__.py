"""The `anygpu` command. Each subcommand is a module."""

from __future__ import annotations

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import anygpu
from anygpu.cli import output
from anygpu.cli.bench import bench
from anygpu.cli.compare import compare
from anygpu.cli.devices import devices
from anygpu.cli.doctor import doctor
from anygpu.cli.run import CONTEXT, run
from anygpu.cli.tune import tune


class _Commands(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """On Windows, typer expands `*`, `~` and variables as a Unix shell would. `run` must pass them on as typed."""
        options["windows_expand_args"] = sys.argv[1:2] != ["run"]
        return super().main(*arguments, **options)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(devices)
app.command(context_settings=CONTEXT)(run)
app.command()(bench)
app.command()(compare)
app.command()(tune)
app.command()(doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"anygpu {anygpu.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """PyTorch training on any GPU, with nothing installed but its driver."""
    output.tolerate_any_encoding()

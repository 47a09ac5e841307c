"""`anygpu compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from anygpu.cli.extras import refusing_bad_input, require


def compare(
    files: Annotated[list[Path], typer.Argument(help="Results of `anygpu bench --json`. Ratios are to the first.")],
    html: Annotated[Path | None, typer.Option(metavar="OUT", help="Write one self-contained page with charts.")] = None,
    csv: Annotated[Path | None, typer.Option(metavar="OUT", help="Write every figure, for a spreadsheet.")] = None,
    svg: Annotated[Path | None, typer.Option(metavar="OUT", help="Write one chart of the throughputs.")] = None,
) -> None:
    """Compare results of `anygpu bench`, ranking only like with like."""
    require("pydantic", *["matplotlib"] * bool(html or svg))
    from anygpu.bench import report

    with refusing_bad_input():
        report.publish(files, html=html, csv=csv, svg=svg)

"""`anygpu doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from anygpu.cli import options
from anygpu.runtime import discovery, findings


def _reserve(path: Path, heading: str) -> None:
    """Finds an unwritable place before any time is spent, and a file that is no earlier report."""
    try:
        with path.open("a+b") as file:
            file.seek(0)
            start = file.read(len(heading))
    except OSError as error:
        raise typer.BadParameter(f"cannot write {path}: {error.strerror}", param_hint="--report") from None
    if start not in (b"", heading.encode()):
        raise typer.BadParameter(f"{path} exists, and is no report; name another file", param_hint="--report")


def doctor(
    device: Annotated[str, typer.Option(help="A device as `anygpu devices` lists it.")] = "anygpu:0",
    check: Annotated[list[str] | None, typer.Option(help="Only these checks, by the names that a run prints.")] = None,
    path: Annotated[Path, typer.Option("--report", help="Where to write the report.")] = Path("anygpu-doctor.md"),
) -> None:
    """Check that a device computes correctly, turn off the fast paths that do not, and write a report."""
    # The other commands need not load PyTorch.
    from anygpu.doctor import report
    from anygpu.doctor.diagnosis import Doctor

    index = options.device_index(device)
    description, examining = discovery.describe(index), Doctor(index)
    names = options.checked(check, examining.checks, "--check") or list(examining.checks)
    _reserve(path, report.HEADING)
    typer.echo(f"Checking {description.name} against the CPU. A first run compiles for a few minutes.")
    diagnosis = examining.diagnose(names, lambda *each: typer.echo(report.line(*each)))
    typer.echo(f"\n{report.verdict(diagnosis)}")
    troubles = []
    try:
        if earlier := examining.keep(diagnosis).turned_off - diagnosis.turned_off:
            typer.echo(f"Still off until all checks run again: {', '.join(sorted(earlier))}.")
    except OSError as error:
        troubles += [f"Cannot write in {findings.directory()} ({error.strerror}), so NOTHING IS TURNED OFF."]
    try:
        path.write_text(report.markdown(description, diagnosis, discovery.inventory().problems), encoding="utf-8")
        typer.echo(f"The report is in {path}")
    except OSError as error:
        troubles += [f"Cannot write {path} ({error.strerror})."]
    if troubles:
        options.fail("\n".join(troubles))
    raise typer.Exit(bool(diagnosis.named("FAILED", "not checked")))

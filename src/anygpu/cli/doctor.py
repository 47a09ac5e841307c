"""`anygpu doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from anygpu.cli import options
from anygpu.runtime import discovery, findings


def _check_report(path: Path, heading: str) -> None:
    """Finds an unwritable place before any time is spent, and a file that is no earlier report."""
    from anygpu.bench import errors, files

    try:
        files.check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(heading)) not in (b"", heading.encode()):
                    raise errors.BadInput(f"{path} exists, and is no report; name another file")
    except (errors.BadInput, OSError) as error:
        raise typer.BadParameter(str(error), param_hint="--report") from None


def doctor(
    device: Annotated[str, typer.Option(help="A device as `anygpu devices` lists it.")] = "anygpu:0",
    check: Annotated[list[str] | None, typer.Option(help="Only these checks, by the names that a run prints.")] = None,
    path: Annotated[Path, typer.Option("--report", help="Where to write the report.")] = Path("anygpu-doctor.md"),
) -> None:
    """Check that a device computes correctly, turn off the fast paths that do not, and write a report."""
    # The other commands need not load PyTorch.
    from anygpu.bench import errors, files
    from anygpu.doctor import report
    from anygpu.doctor.diagnosis import Doctor

    index = options.device_index(device)
    description, examining = discovery.describe(index), Doctor(index)
    names = options.checked(check, examining.checks, "--check") or list(examining.checks)
    _check_report(path, report.HEADING)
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
        files.write(path, report.markdown(description, diagnosis, discovery.inventory().all_problems))
        typer.echo(f"The report is in {path}")
    except errors.BadInput as error:
        troubles += [str(error)]
    if troubles:
        options.fail("\n".join(troubles))
    raise typer.Exit(bool(diagnosis.named("FAILED", "not checked")))

"""`anygpu tune`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Annotated, NamedTuple

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from anygpu.cli.options import checked, device_index, fail
from anygpu.families.matmul.record import MATMUL
from anygpu.families.records import FAMILIES
from anygpu.lang.capabilities import Capabilities
from anygpu.lang.dtypes import DType, float64
from anygpu.runtime import discovery, findings
from anygpu.tuning import results
from anygpu.tuning.results import Result
from anygpu.tuning.search import Event, Tunable, search

_FAMILIES = {family.name: family.tunable for family in FAMILIES if family.tunable}
_DTYPES = {dtype.name: dtype for tunable in _FAMILIES.values() for dtype in tunable.table.dtypes}
#: No two families have a class of the same name.
_CLASSES = [name for tunable in _FAMILIES.values() for name in tunable.classes]


class _Job(NamedTuple):
    """What is searched of one family."""

    tunable: Tunable
    capabilities: Capabilities
    dtypes: list[DType]
    classes: list[str]

    def candidate_count(self) -> int:
        names = (name for dtype in self.dtypes for name in self.tunable.table.candidates(dtype, self.capabilities))
        return sum(any(self.tunable.serves(name, each) for each in self.classes) for name in names)


def _capabilities(device: str) -> Capabilities:
    index = device_index(device)
    capabilities = findings.applied(discovery.describe(index).capabilities)
    if capabilities.emulated:
        fail(f"anygpu:{index} emulates its matrix instructions, so timing them says nothing")
    return capabilities


def _jobs(families: list[str], names: list[str], classes: list[str], capabilities: Capabilities) -> list[_Job]:
    """An empty list selects the usual ones."""
    wanted = [_DTYPES[name] for name in names] or [each for each in _DTYPES.values() if each is not float64]
    if float64 in wanted and not capabilities.float64:
        fail(f"{capabilities.identity.chip} has no float64")
    jobs = []
    for name in families or _FAMILIES:
        tunable = _FAMILIES[name]
        own_classes = [each for each in classes or tunable.classes if each in tunable.classes]
        own_dtypes = [each for each in wanted if each in tunable.table.dtypes]
        if own_classes and own_dtypes:
            # Every family's kernels multiply with instructions that the matrix product proves.
            proven = MATMUL.proven(capabilities)
            served = dict.fromkeys(tunable.served_as(each, proven) for each in own_dtypes)
            jobs.append(_Job(tunable, proven, list(served), own_classes))
    if not jobs:
        fail("No family has both such a dtype and such shapes; `anygpu tune --help` lists them")
    return jobs


def _add_rows(table: Table, job: _Job, found: dict[DType, dict[str, Result]]) -> None:
    for dtype, by_class in found.items():
        for name in job.classes:
            result = by_class.get(name)
            cells = (result.schedule, f"{result.speedup:.2f}x") if result else ("not measured", "")
            table.add_row(job.tunable.table.name, dtype.name, name, *cells)


def _listed(names_of: Callable[[Tunable], Iterable[object]]) -> str:
    return "; ".join(f"{name}: {', '.join(map(str, names_of(each)))}" for name, each in _FAMILIES.items())


_DTYPE_HELP = f"Only these. By default all but float64. Of {_listed(lambda tunable: tunable.table.dtypes)}."
_SHAPES_HELP = f"Only these. Of {_listed(lambda tunable: tunable.classes)}."


def tune(
    seconds: Annotated[int, typer.Option(min=1, max=10**6, help="How long to search at most.")] = 300,
    device: Annotated[str, typer.Option(help="A device as `anygpu devices` lists it.")] = "anygpu:0",
    family: Annotated[list[str] | None, typer.Option(help=f"Only these, of {', '.join(_FAMILIES)}.")] = None,
    dtype: Annotated[list[str] | None, typer.Option(help=_DTYPE_HELP)] = None,
    shapes: Annotated[list[str] | None, typer.Option(help=_SHAPES_HELP)] = None,
) -> None:
    """Search for faster settings of the matrix product and of attention on this chip, and keep them."""
    classes, names = checked(shapes, _CLASSES, "--shapes"), checked(dtype, _DTYPES, "--dtype")
    families, capabilities = checked(family, _FAMILIES, "--family"), _capabilities(device)
    jobs, file = _jobs(families, names, classes, capabilities), results.path(capabilities.identity)
    # Drivers put square brackets in names and messages, which rich would read as markup.
    console = Console(markup=False, highlight=False)
    console.print(f"Tuning {capabilities.identity.chip} for up to {seconds} s. Keep other work off it meanwhile.")
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    table = Table("Family", "Type", "Shapes", "Schedule", "Speed", box=box.SIMPLE_HEAD, show_edge=False)
    start, tried = time.monotonic(), set()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("starting", total=seconds)

        def report(event: Event) -> None:
            if event.trouble:
                console.print(event.trouble, soft_wrap=True)
            if not console.is_terminal and (event.dtype, event.candidate) not in tried:
                console.print(f"{time.monotonic() - start:4.0f} s  {event.dtype}  {event.candidate}", soft_wrap=True)
            tried.add((event.dtype, event.candidate))
            description = f"{event.dtype} {event.shape_class}, candidate {len(tried)}"
            progress.update(task, completed=time.monotonic() - start, description=description)

        try:
            # Saving nothing finds an unwritable folder before any time is spent.
            jobs[0].tunable.table.save({}, jobs[0].dtypes[0], jobs[0].capabilities)
            for position, job in enumerate(jobs):
                part = len(job.dtypes) / sum(len(each.dtypes) for each in jobs[position:])
                _add_rows(table, job, search(*job, part * (start + seconds - time.monotonic()), report))
        except OSError as error:
            fail(f"Cannot write {file} ({error.strerror}); set ANYGPU_CACHE_DIR to a writable folder")
    console.print(table)
    total = sum(job.candidate_count() for job in jobs)
    console.print(f"Tried {len(tried)} of {total} candidates. New processes use {file}", soft_wrap=True)

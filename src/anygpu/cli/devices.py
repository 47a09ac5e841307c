"""`anygpu devices`."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anygpu.runtime import discovery, failures, findings
from anygpu.runtime.description import API_TITLES, Description
from anygpu.runtime.drivers import Retry
from anygpu.runtime.errors import NoDeviceError


def _record(index: int, description: Description) -> dict[str, Any]:
    return {
        "device": f"anygpu:{index}",
        "name": description.name,
        "kind": description.kind,
        "vendor": description.vendor,
        "api": description.api,
        "platform": description.platform,
        "driver": description.driver,
        "embedded": description.embedded,
        "profile": description.profile,
        "capabilities": dataclasses.asdict(description.capabilities),
    }


def _abilities(description: Description) -> list[str]:
    limits = description.capabilities
    local_memory, vectors = f"{limits.local_bytes >> 10} KiB local memory", f"{8 * limits.vector_bytes}-bit vectors"
    return [
        f"{limits.compute_units} compute units",
        f"{limits.memory_bytes / 2**30:.1f} GiB, {limits.buffer_bytes / 2**30:.1f} a tensor",
        local_memory if limits.parallel_groups else vectors,
        "float64" if limits.float64 else "no float64",
        *(f"{name} (emulated)" if limits.emulated else name for name in sorted(limits.instructions)),
        *["bfloat16 dot products" + " (emulated)" * limits.emulated] * limits.bfloat16_dots,
        *(f"turned off: {name}" for name in sorted(limits.turned_off)),
    ]


def _table(descriptions: list[Description]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, leading=1, show_edge=False)
    table.add_column("Device", no_wrap=True)
    table.add_column("Name and driver", overflow="fold")
    table.add_column("Kind and API")
    table.add_column("Offers", no_wrap=True)
    for index, description in enumerate(descriptions):
        driver = f"{description.platform} {description.driver}" + (" (embedded)" if description.embedded else "")
        kind = f"{description.kind}\n{API_TITLES[description.api]}"
        kind += f"\n@{description.profile}" if description.profile else ""
        cells = f"anygpu:{index}", f"{description.name}\n{driver}", kind, "\n".join(_abilities(description))
        # Drivers put square brackets in names, which rich would read as markup.
        table.add_row(*map(Text, cells))
    return table


def _notes(descriptions: list[Description], duplicates: list[Description]) -> list[str]:
    if setting := os.environ.get("ANYGPU_DEVICES"):
        return [f"These are the devices that ANYGPU_DEVICES={setting} selects; unset it to see all."]
    notes = []
    for position, each in enumerate(duplicates, len(descriptions)):
        failed = failures.described(each.capabilities.identity)
        note = f"{each.title} is one of these under another driver. ANYGPU_DEVICES={position} selects it"
        notes.append(f"{note}, but {failed}." if failed else f"{note}.")
    if descriptions[0].kind == "CPU":
        notes += [discovery.cpu_notice(descriptions[0]), discovery.GPU_ADVICE]
    return notes


def _fail(error: NoDeviceError, as_json: bool, problems: list[str]) -> NoReturn:
    if as_json:
        print(json.dumps({"devices": [], "problems": problems, "notes": [str(error)]}, indent=2))
    typer.echo(str(error), err=True)
    raise typer.Exit(1)


def devices(as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False) -> None:
    """List the devices that anygpu can use, best first."""
    problems: list[str] = []
    try:
        found = discovery.inventory(Retry.SPARE_TOO)
        problems = found.all_problems
        discovery.describe(0)
    except NoDeviceError as error:
        _fail(error, as_json, problems)
    descriptions = [dataclasses.replace(d, capabilities=findings.applied(d.capabilities)) for d in found.descriptions]
    notes = _notes(descriptions, found.duplicates)
    if as_json:
        records = [_record(index, description) for index, description in enumerate(descriptions)]
        print(json.dumps({"devices": records, "problems": problems, "notes": notes}, indent=2, default=sorted))
    else:
        Console().print(_table(descriptions))
        for paragraph in [*problems, *notes]:
            print(f"\n{paragraph}")

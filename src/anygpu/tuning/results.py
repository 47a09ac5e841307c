"""Tuning results: a JSON file for each chip and driver in the cache folder, and those that ship with the package.

A result that cannot be read, or that names no schedule of this device, counts as absent.
"""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from anygpu.lang.capabilities import Capabilities, Identity
from anygpu.lang.dtypes import DType
from anygpu.runtime import cache
from anygpu.runtime.findings import TUNED_SCHEDULES

VERSION = 1
SHIPPED = Path(__file__).parent / "shipped"
#: Stands where the search found nothing better, which overrules a shipped result.
DEFAULT = "default"

_log = logging.getLogger("anygpu")


class Result(NamedTuple):
    schedule: str
    #: Over the default, when it was measured.
    speedup: float


#: By family, then by dtype's name, then by shape class.
Results = dict[str, dict[str, dict[str, Result]]]


def _converted(tables: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        family: {dtype: {name: convert(each) for name, each in row.items()} for dtype, row in table.items() if row}
        for family, table in tables.items()
    }


def _stem(identity: Identity) -> str:
    return "-".join(re.findall("[a-z0-9]+", f"{identity.chip} {identity.profile}".lower()))


def path(identity: Identity) -> Path:
    return (
        cache.directory()
        / "tuning"
        / f"{_stem(identity)}.{hashlib.sha256(identity.driver.encode()).hexdigest()[:8]}.json"
    )


def _read(file: Path, identity: Identity, *, any_driver: bool = False) -> Results:
    try:
        content = json.loads(file.read_bytes())
        measured_on = Identity(content["chip"], content["driver"], content["profile"])
        if any_driver and measured_on.api == identity.api:
            measured_on = measured_on._replace(driver=identity.driver)
        if content["version"] != VERSION or measured_on != identity:
            return {}
        tables = {name: table for name, table in content.items() if name not in ("version", *Identity._fields)}
        return _converted(tables, lambda entry: Result(str(entry["schedule"]), float(entry["speedup"])))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        _log.warning("anygpu ignores the damaged tuning file %s; `anygpu tune` writes it anew", file)
        return {}


@functools.cache
def _sources(identity: Identity) -> list[Results]:
    """The shipped results, then the user's own."""
    if not identity.chip:
        return []
    shipped = sorted(SHIPPED.glob(f"{_stem(identity)}.*.json"))
    return [*(_read(file, identity, any_driver=True) for file in shipped), _read(path(identity), identity)]


class Table(NamedTuple):
    """One family's part of the results."""

    name: str
    dtypes: tuple[DType, ...]
    #: The schedules that a device can run, by name, the most promising first. A result holds only such a name.
    candidates: Callable[[DType, Capabilities], Mapping[str, Any]]

    def _possible(self, source: Results, dtype: DType, capabilities: Capabilities) -> dict[str, Result]:
        return {
            name: result
            for name, result in source.get(self.name, {}).get(dtype.name, {}).items()
            if result.schedule == DEFAULT or result.schedule in self.candidates(dtype, capabilities)
        }

    def in_force(self, dtype: DType, capabilities: Capabilities) -> dict[str, Result]:
        """By shape class."""
        sources = [] if TUNED_SCHEDULES in capabilities.turned_off else _sources(capabilities.identity)
        return {name: each for source in sources for name, each in self._possible(source, dtype, capabilities).items()}

    def schedule_for(self, shape_class: str | None, dtype: DType, capabilities: Capabilities) -> Any:
        """None where the default serves."""
        name = self.in_force(dtype, capabilities).get(shape_class or "", Result(DEFAULT, 1)).schedule
        return None if name == DEFAULT else self.candidates(dtype, capabilities)[name]

    def save(self, found: dict[str, Result], dtype: DType, capabilities: Capabilities) -> None:
        """Adds to what is sound in the user's file. Raises OSError."""
        identity = capabilities.identity
        own = _sources(identity)[-1]
        table = {each.name: self._possible(own, each, capabilities) for each in self.dtypes}
        table[dtype.name] |= found
        tables = _converted(own | {self.name: table}, Result._asdict)
        content = {"version": VERSION, **identity._asdict(), **tables}
        cache.replace_file(path(identity), json.dumps(content, indent=2).encode() + b"\n")
        _sources.cache_clear()

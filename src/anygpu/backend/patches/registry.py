"""The one place that replaces an attribute of another library, and the list of all that it may replace.

A decorator declares a patch: what it replaces and when, with the decorated function's docstring as the reason.
Nothing changes until `reach` is told that the moment has come.
"""

from __future__ import annotations

import enum
import functools
import pkgutil
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from anygpu.backend.patches.stand_ins import stand_in_for
from anygpu.backend.private.compilation import hide_from_dynamo
from anygpu.backend.private.names import lacking
from anygpu.startup.imports import after_import


class Moment(enum.Enum):
    #: Only for what a program may call, or import by name, before it has a tensor on the device.
    IMPORT = enum.auto()
    #: When a device is first opened.
    FIRST_USE = enum.auto()
    ALIAS = enum.auto()


IMPORT, FIRST_USE, ALIAS = Moment.IMPORT, Moment.FIRST_USE, Moment.ALIAS


class Patch(NamedTuple):
    #: The dotted name of a module or class.
    owner: str
    name: str
    when: Moment
    #: A module whose import the patch also waits for. If it has a wildcard, it must be the owner.
    after: str | None
    #: Whether some releases lack the name, and do without the patch.
    is_optional: bool
    why: str
    #: Takes the original and its dotted name, and gives the replacement.
    make: Callable[[Any, str], Any]
    #: Whether the name is a new one. Its original is then None.
    is_new: bool = False

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}"


PATCHES: list[Patch] = []
applied: set[Patch] = set()
_waiting: dict[Moment, list[Patch]] = {moment: [] for moment in Moment}
_lock = threading.Lock()


def replace(
    owner: str, names: str, when: Moment, *, after: str | None = None, optional: bool = False, new: bool = False
) -> Any:
    """Declare that each of `names` becomes what the decorated function makes of the original and its dotted name."""

    def declare(make: Callable[[Any, str], Any]) -> Any:
        for name in names.split():
            PATCHES.append(Patch(owner, name, when, after, optional, make.__doc__ or "", make, new))
            _waiting[when].append(PATCHES[-1])
        return make

    return declare


def wrap(owner: str, names: str, when: Moment, **options: Any) -> Any:
    """Declare that calls of each of `names` go to the decorated function, with the original before the arguments."""

    def declare(call: Callable[..., Any]) -> Any:
        def make(original: Any, path: str) -> Any:
            return stand_in_for(original, path, call)

        make.__doc__ = call.__doc__
        replace(owner, names, when, **options)(make)
        return call

    return declare


def _apply(patch: Patch, imported: ModuleType | None = None) -> None:
    try:
        owner = imported if patch.owner == patch.after else pkgutil.resolve_name(patch.owner)
        original = None if patch.is_new else getattr(owner, patch.name)
    except AttributeError:
        if patch.is_optional:
            return
        raise lacking(patch.path) from None
    setattr(owner, patch.name, patch.make(original, patch.path))
    applied.add(patch)


def reach(moment: Moment) -> None:
    """Apply the patches that waited for this moment. A second thread returns only once they are all in place."""
    if waiting := _waiting[moment]:
        with _lock:
            while waiting:
                if (patch := waiting[0]).after:
                    after_import(patch.after, functools.partial(_apply, patch))
                else:
                    _apply(patch)
                del waiting[0]


hide_from_dynamo(reach)

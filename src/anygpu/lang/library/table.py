"""Where the definitions are listed by name."""

from __future__ import annotations

from collections.abc import Callable

from anygpu.lang.values import Value

type Definition = Callable[..., Value]

#: Each takes the function's operands. Only those in `intrinsics.ACROSS_LANES` are given vectors.
DEFINITIONS: dict[str, Definition] = {}
#: Each takes the type of the result first.
CONVERSIONS: dict[str, Definition] = {}


def defines(*names: str, table: dict[str, Definition] = DEFINITIONS) -> Callable[[Definition], Definition]:
    def listed(definition: Definition) -> Definition:
        table.update(dict.fromkeys(names, definition))
        return definition

    return listed

"""The rows that a command line asks for."""

from __future__ import annotations

import importlib

from benchmarks.groups import GROUPS, memory
from benchmarks.worker import Address

HELP = f"a group ({', '.join(GROUPS)}), or part of GROUP/ROW; default: all"


def select(filters: list[str], large: bool) -> list[Address]:
    chosen = []
    for group in GROUPS:
        module = importlib.import_module(f"benchmarks.groups.{group}")
        names = [row.name for row in module.rows(large)]
        words = [f"{word}/" if word in GROUPS else word for word in filters or [""]]
        wanted = {name for name in names if any(word in f"{group}/{name}" for word in words)}
        if wanted and module is memory:
            wanted.add(memory.COPY)
        chosen += [Address(module.__name__, name, large) for name in names if name in wanted]
    return chosen

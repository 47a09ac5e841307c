"""Corrects a module when something else imports it, since importing it ourselves would be slow or impossible."""

from __future__ import annotations

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, pattern: str, correct: Callable[[Any], object]) -> None:
        self._pattern, self._correct = pattern, correct

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if not fnmatchcase(name, self._pattern):
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_correct(module: ModuleType) -> None:
                execute(module)
                self._correct(module)

            spec.loader.exec_module = execute_and_correct  # type: ignore[method-assign]
        return spec


def after_import(pattern: str, correct: Callable[[Any], object]) -> None:
    """Call `correct` with each module whose name matches, whether it is imported already or later."""
    for name, module in list(sys.modules.items()):
        if fnmatchcase(name, pattern):
            correct(module)
    sys.meta_path.insert(0, _Watcher(pattern, correct))

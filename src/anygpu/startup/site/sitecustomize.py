"""Runs first in each Python under the CUDA alias, and imports anygpu as soon as the program has imported PyTorch.

Not sooner: programs set environment variables before that import, and many children never make it.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent


def _load(name: str) -> Any:
    """A module of anygpu without the package, which would import PyTorch."""
    spec: Any = importlib.util.spec_from_file_location(f"anygpu_{name}", _HERE.with_name(f"{name}.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_anygpu(torch: object) -> None:
    # A child may be the Python of another environment.
    if "anygpu" not in sys.modules and importlib.util.find_spec("anygpu"):
        importlib.import_module("anygpu")


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_load("inheritance").arrange_notice()
_load("imports").after_import("torch", _import_anygpu)
_run_the_hidden_sitecustomize()
